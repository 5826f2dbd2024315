"""Rules for operators that only move numbers. They run on the ids, and make no layer."""

from dataclasses import replace

import numpy as np
import onnx

from ticktrim.graph.builder import Builder
from ticktrim.graph.layers import Conv, Span
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import Result, Rule, Site
from ticktrim.graph.lowering.sliding import Grid, moves
from ticktrim.graph.session import session

_RESHAPING = ("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVING = (
    "Transpose", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Expand", "Tile", "ReverseSequence",
    "DepthToSpace", "SpaceToDepth",
)  # fmt: skip


def move(site: Site) -> list[Result]:
    name, partial = site.node.input[0], site.partial()
    if not site.varies(0):
        raise Unsupported("it looks up a table")
    if partial is None and name not in site.lowering.views:
        return []  # it joins the wall before it
    view = site.view() if partial is None else partial.view
    moved = [view.reshape(site.shape)] if site.operator in _RESHAPING else _run(site, {0: view})
    return [each if partial is None else replace(partial, view=each) for each in moved]


def concat(site: Site) -> Result:
    varying = [position for position in range(len(site.node.input)) if site.varies(position)]
    axis = site.attributes["axis"] % len(site.shape)
    joined = np.concatenate([site.view(position) for position in varying], axis)
    if joined.shape == site.shape:
        return joined
    fixed = [position for position in range(len(site.node.input)) if position not in varying]
    if any(site.constant(each).any() or varying[0] < each < varying[-1] for each in fixed):
        raise Unsupported("it joins constants to computed values")
    pads = np.zeros((2, joined.ndim), int)
    pads[0, axis] = sum(site.example(position).shape[axis] for position in range(varying[0]))
    pads[1, axis] = site.shape[axis] - joined.shape[axis] - pads[0, axis]
    return _zero_padded(site, joined, pads)


def scatter(site: Site) -> list[Result]:
    if site.attributes.get("reduction", "none") != "none":
        raise Unsupported("it accumulates")
    return [*_run(site, {0: site.view(0), 2: site.view(2)})]


def pad(site: Site) -> Result:
    view = site.view()
    if site.attributes.get("mode", "constant") != "constant" or np.any(site.setting("value", 2, 0)):
        raise Unsupported("it pads with something other than zeros")
    pads = np.zeros((2, view.ndim), int)
    pads[:, site.constant(3, np.arange(view.ndim))] = np.reshape(site.setting("pads", 1), (2, -1))
    cuts = np.maximum(-pads, 0)
    view = view[tuple(map(slice, cuts[0], view.shape - cuts[1]))]
    return _zero_padded(site, view, pads + cuts) if pads.max() > 0 else view


def _zero_padded(site: Site, view: np.ndarray, pads: np.ndarray) -> np.ndarray:
    """Padding is a depthwise convolution by 1, which later folds into the convolution that reads it."""
    changes = moves(site.ledger, view)
    sliding = [axis for axis in range(view.ndim) if pads[:, axis].any() or changes[axis] in ("step", "place")]
    grid = Grid(site.ledger, view, sliding)
    time, across = grid.spans({axis: Span(1, 1, 1, *pads[:, axis].tolist()) for axis in sliding})
    ones = np.ones((1, 1, 1, grid.ids.shape[2]), site.lowering.trace.values[site.node.output[0]].dtype)
    name = site.ledger.add(Conv, (site.value(grid.ids),), ones, 0 * ones.ravel(), time, across, depthwise=True)
    return grid.view(site.label(name, "pad"), site.shape)


def _run(site: Site, views: dict[int, np.ndarray]) -> list[np.ndarray]:
    """Has onnxruntime apply the node to ids. They travel as float64, which all of these operators take."""
    if site.operator == "Transpose":
        return [views[0].transpose(site.attributes.get("perm"))]
    out, node = Builder(1), onnx.NodeProto()
    out.opsets[""] = site.opset
    node.CopyFrom(site.node)
    for position in filter(site.has, range(len(node.input))):
        node.input[position] = f"in{position}" if position in views else out.constant(site.constant(position))
    node.output[:] = [f"out{position}" for position in range(len(node.output))]
    out.nodes.append(node)
    feed = {f"in{position}": view.astype(np.float64) for position, view in views.items()}
    model = out.model(
        [out.declare(name, np.float64, ids.shape) for name, ids in feed.items()],
        [(name, out.declare(f"{name}.", np.float64, None)) for name in node.output],
    )
    return [ids.astype(int) for ids in session(model.SerializeToString(), optimize=False).run(None, feed)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPING + _MOVING, move),
    **dict.fromkeys(("ScatterND", "ScatterElements"), scatter),
    "Concat": concat,
    "Pad": pad,
}
