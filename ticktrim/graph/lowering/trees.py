"""Rules for the tree ensembles of LightGBM, XGBoost and scikit-learn."""

from typing import Any

import numpy as np

from ticktrim.graph.layers import Softmax, Trees
from ticktrim.graph.lowering import elementwise
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Rule

_LEAF = b"LEAF"
# x < t is x <= the number before t, and the other two comparisons are the opposites of those.
_BELOW_THRESHOLD = (b"BRANCH_LT", b"BRANCH_GTE")
_TRUE_IF_HIGH = (b"BRANCH_GT", b"BRANCH_GTE")
_MODES = {_LEAF, b"BRANCH_LEQ", *_BELOW_THRESHOLD, *_TRUE_IF_HIGH}


def regressor(context: NodeContext) -> np.ndarray:
    aggregate = context.attributes.get("aggregate_function", "SUM")
    if aggregate not in ("SUM", "AVERAGE"):
        raise Unsupported("it takes the least or the greatest of its trees")
    votes = _votes(context, "target")
    tree_count = len(set(context.attributes["nodes_treeids"]))
    scale = 1 / tree_count if aggregate == "AVERAGE" else 1
    return _scores(context, votes, scale, np.array(context.attributes.get("base_values", 0), np.float32))


def classifier(context: NodeContext) -> list[np.ndarray | None]:
    """Only its scores get a view, and not its label."""
    settings = context.attributes
    votes = _votes(context, "class")
    base = np.array(settings.get("base_values", 0), np.float32)
    if votes.shape[1] == 2 and len(set(settings["class_ids"])) == 1:
        # Trees for two classes vote on the second alone. The first gets the rest of 1, or the opposite score.
        if base.size > 1:
            raise Unsupported("it has one class's votes and two base values")
        are_shares = votes.min() >= 0 and settings.get("post_transform", "NONE") == "NONE"
        signs = np.array([-1, 1], np.float32)
        votes = votes.sum(axis=1, keepdims=True) * signs
        base = base * signs + np.array([are_shares, 0], np.float32)
    return [None, _scores(context, votes, 1, base)]


def _scores(context: NodeContext, votes: np.ndarray, scale: float, base: np.ndarray) -> np.ndarray:
    """The view of transform(scale × Σ over trees of a leaf's votes + base)."""
    transform = context.attributes.get("post_transform", "NONE")
    if transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise Unsupported(f"it transforms its result by {transform}")
    if context.example(0).dtype != np.float32:
        raise Unsupported(f"its trees read {context.example(0).dtype}")
    elements = context.elements
    rows = context.view(0, channel_axis=-1).reshape(-1, context.example(0).shape[-1])
    order = elements.row_order(rows)
    outputs = votes.shape[1]
    name = elements.add(Trees, (context.value(rows[order]),), *_splits(context.attributes), votes)
    sums = elements.view(name, order[..., None] * outputs + np.arange(outputs), (len(rows), outputs))
    scores = elementwise.affine(context, sums, scale, base)
    if transform == "SOFTMAX":
        return elementwise.over_channels(context, scores, outputs, Softmax, False)
    return elementwise.activate(context, scores, "sigmoid") if transform == "LOGISTIC" else scores


def _splits(settings: dict[str, Any]) -> tuple[np.ndarray, ...]:
    """The `roots`, `features`, `thresholds` and `children` of a `Trees` layer."""
    if not _MODES.issuperset(settings["nodes_modes"]):
        raise Unsupported("its trees split by category")
    modes = np.array(settings["nodes_modes"])
    is_leaf = modes == _LEAF
    trees = settings["nodes_treeids"]
    roots = np.sort(np.unique(trees, return_index=True)[1])  # each tree's first node
    features = np.where(is_leaf, 0, settings["nodes_featureids"])
    thresholds = np.array(settings["nodes_values"], np.float32)
    # A denormal counts as zero when a model runs, so the number before 0 is the first that is normal.
    before = np.where(thresholds == 0, -np.finfo(np.float32).tiny, np.nextafter(thresholds, np.float32(-np.inf)))
    thresholds = np.where(np.isin(modes, _BELOW_THRESHOLD), before, thresholds)

    if_true, if_false = (
        _numbered(settings, trees, np.where(is_leaf, settings["nodes_nodeids"], settings[f"nodes_{branch}nodeids"]))
        for branch in ("true", "false")
    )
    true_if_high = np.isin(modes, _TRUE_IF_HIGH)
    if_low = np.where(true_if_high, if_false, if_true)
    if_high = np.where(true_if_high, if_true, if_false)
    if_missing = np.where(settings.get("nodes_missing_value_tracks_true") or False, if_true, if_false)
    return roots, features, thresholds, np.stack([if_low, if_high, if_missing], axis=1)


def _votes(context: NodeContext, prefix: str) -> np.ndarray:
    """(nodes, outputs): what each leaf adds to each output."""
    settings = context.attributes
    outputs = context.lowering.trace.values[context.node.output[-1]].shape[1]
    votes = np.zeros((len(settings["nodes_nodeids"]), outputs), np.float32)
    leaves = _numbered(settings, settings[f"{prefix}_treeids"], settings[f"{prefix}_nodeids"])
    np.add.at(votes, (leaves, settings[f"{prefix}_ids"]), np.float32(settings[f"{prefix}_weights"]))
    return votes


def _numbered(settings: dict[str, Any], trees: Any, nodes: Any) -> np.ndarray:
    """The positions, among all nodes, of these nodes of these trees."""
    per_tree = max(settings["nodes_nodeids"]) + 1
    keys = np.multiply(settings["nodes_treeids"], per_tree) + settings["nodes_nodeids"]
    order = np.argsort(keys)
    return order[np.searchsorted(keys, np.multiply(trees, per_tree) + nodes, sorter=order)]


RULES: dict[str, Rule] = {"TreeEnsembleClassifier": classifier, "TreeEnsembleRegressor": regressor}
