"""ONNX for a `Trees` layer."""

import numpy as np

from ticktrim.graph.builder import ROWS, Builder, Tensor
from ticktrim.graph.layers import Trees

_DOMAIN = "ai.onnx.ml"
_DOMAIN_VERSION = 1


def trees(out: Builder, layer: Trees, x: Tensor) -> Tensor:
    nodes = np.arange(len(layer.children))
    if_low, if_high, if_missing = layer.children.T
    is_leaf = if_low == nodes
    tree = np.searchsorted(layer.roots, nodes, side="right") - 1
    root = layer.roots[tree]
    outputs = layer.votes.shape[1]
    has_vote = (layer.votes != 0) | (np.arange(outputs) == 0)  # every leaf needs one, if only of 0
    leaf, target = np.nonzero(has_vote & is_leaf[:, None])
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": nodes - root,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": layer.features,
        "nodes_values": layer.thresholds,
        "nodes_truenodeids": np.where(is_leaf, 0, if_low - root),
        "nodes_falsenodeids": np.where(is_leaf, 0, if_high - root),
        "nodes_missing_value_tracks_true": ((if_missing == if_low) & ~is_leaf).astype(int),
        "target_treeids": tree[leaf],
        "target_nodeids": leaf - root[leaf],
        "target_ids": target,
        "target_weights": layer.votes[leaf, target],
    }
    attributes = {name: values.tolist() for name, values in lists.items()}
    out.opsets.setdefault(_DOMAIN, _DOMAIN_VERSION)
    return out.apply("TreeEnsembleRegressor", out.arranged(x, ROWS), domain=_DOMAIN, n_targets=outputs, **attributes)
