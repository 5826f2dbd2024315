"""The tables from which the kernel walks a `Trees` layer."""

import numpy as np

from ticktrim.engine.kernels.tables import TREE_GROUP, TREE_NODE, TREES_AT_ONCE
from ticktrim.engine.planner.series import Op
from ticktrim.graph.layers import Trees


def complete(op: Op, layer: Trees) -> Op:
    """Gives `op`, which has only its output's shape, the layer's trees."""
    blank = len(layer.children)  # one more tree, a leaf with no votes, fills the last group
    nodes = np.zeros(blank + 1, TREE_NODE)
    nodes["feature"][:blank] = layer.features * 4
    nodes["threshold"][:blank] = layer.thresholds
    nodes["children"] = np.vstack([layer.children, [blank] * 3]) * TREE_NODE.itemsize
    votes = np.pad(layer.votes.astype(np.float32), [(0, 1), (0, 0)])
    nodes["votes"] = nodes.nbytes + np.arange(len(nodes)) * votes[0].nbytes

    spare = (0, -len(layer.roots) % TREES_AT_ONCE)
    roots = np.pad(layer.roots, spare, constant_values=blank).reshape(-1, TREES_AT_ONCE)
    groups = np.zeros(len(roots), TREE_GROUP)
    groups["roots"] = roots * TREE_NODE.itemsize
    groups["depth"] = np.pad(layer.depths(), spare).reshape(roots.shape).max(axis=1)

    op.weights = np.concatenate([nodes.view(np.uint8), votes.view(np.uint8).ravel()])
    op.scales = groups
    op.weight_rows = len(groups)
    return op
