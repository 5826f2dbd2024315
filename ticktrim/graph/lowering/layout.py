"""Rules for operators that only move numbers. They run on the ids, and make no layer."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from ticktrim.graph.builder import Builder
from ticktrim.graph.layers import Conv, Span
from ticktrim.graph.lowering import elementwise
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Result, Rule
from ticktrim.graph.lowering.sliding import SlidingAxes, changes_along
from ticktrim.graph.session import session

_RESHAPING = ("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVING = (
    "Transpose", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Expand", "Tile", "ReverseSequence",
    "DepthToSpace", "SpaceToDepth",
)  # fmt: skip
_LEAST_LOOP_STEPS = 5  # fewer results side by side are likelier to be an ensemble's members


def move(context: NodeContext) -> list[Result]:
    partial = context.partial()
    if not context.varies(0):
        raise Unsupported("it picks from a constant by computed positions")
    if partial is None and context.node.input[0] not in context.lowering.views:
        return []  # it joins the opaque layer before it
    view = context.view() if partial is None else partial.view
    moved = [view.reshape(context.shape)] if context.operator in _RESHAPING else _run(context, {0: view})
    return [each if partial is None else replace(partial, view=each) for each in moved]


def concat(context: NodeContext) -> Result:
    """Joins views. Zeros before or after them are padding."""
    varying = [position for position in range(len(context.node.input)) if context.varies(position)]
    axis = context.attributes["axis"] % len(context.shape)
    joined = np.concatenate([context.view(position) for position in varying], axis)
    if joined.shape == context.shape:
        return _joined(context, [context.view(position) for position in varying], axis)
    fixed = [position for position in range(len(context.node.input)) if position not in varying]
    if any(context.constant(each).any() or varying[0] < each < varying[-1] for each in fixed):
        return _joined(context, [_part(context, each, joined, axis) for each in range(len(context.node.input))], axis)
    pads = np.zeros((2, joined.ndim), int)  # before and after, for each axis
    pads[0, axis] = sum(context.example(position).shape[axis] for position in range(varying[0]))
    pads[1, axis] = context.shape[axis] - joined.shape[axis] - pads[0, axis]
    return _zero_padded(context, joined, pads)


def _part(context: NodeContext, position: int, computed: np.ndarray, axis: int) -> np.ndarray:
    """The view of one input of a Concat. A constant is laid out like as many of the computed numbers."""
    if context.varies(position):
        return context.view(position)
    constant = context.constant(position)
    return elementwise.fill(context, computed.take(range(constant.shape[axis]), axis, mode="wrap"), constant)


def _joined(context: NodeContext, parts: list[np.ndarray], axis: int) -> np.ndarray:
    """Parts that are joined along time become one value. So do the results of a loop over the window's steps."""
    elements = context.elements
    joined = np.concatenate(parts, axis)
    is_loop = len(parts) == joined.shape[axis] and len(parts) in {shape.steps for shape in elements.shapes.values()}
    is_loop = is_loop and len(parts) >= _LEAST_LOOP_STEPS and joined.size > len(parts)
    if is_loop or any(elements.runs_over_time(part, axis) for part in parts):
        with suppress(Unsupported):
            return elements.stacked(joined, axis)
    return joined


def scatter(context: NodeContext) -> list[Result]:
    if context.attributes.get("reduction", "none") != "none":
        raise Unsupported("it accumulates")
    return [*_run(context, {0: context.view(0), 2: context.view(2)})]


def pad(context: NodeContext) -> Result:
    view = context.view()
    mode = context.attributes.get("mode", "constant")
    if mode == "constant" and np.any(context.setting("value", 2, 0)):
        raise Unsupported("it pads with a constant other than zero")
    pads = np.zeros((2, view.ndim), int)  # before and after, for each axis
    pads[:, context.constant(3, np.arange(view.ndim))] = np.reshape(context.setting("pads", 1), (2, -1))
    cuts = np.maximum(-pads, 0)  # negative padding crops
    view = view[tuple(map(slice, cuts[0], view.shape - cuts[1]))]
    pads += cuts
    if mode == "constant":
        return _zero_padded(context, view, pads) if pads.any() else view
    padded = np.pad(view, pads.T, mode)  # numpy's names for edge, reflect and wrap are ONNX's
    in_time = [axis for axis in range(view.ndim) if pads[:, axis].any() and context.elements.runs_over_time(view, axis)]
    return context.elements.stacked(padded, in_time[0]) if in_time else padded


def _zero_padded(context: NodeContext, view: np.ndarray, pads: np.ndarray) -> np.ndarray:
    """Padding is a depthwise convolution by 1, which later folds into the convolution that reads it."""
    changes = changes_along(context.elements, view)
    sliding = [axis for axis in range(view.ndim) if pads[:, axis].any() or changes[axis] in ("step", "place")]
    axes = SlidingAxes(context.elements, view, sliding)
    time, across = axes.spans({axis: Span(before=int(pads[0, axis]), after=int(pads[1, axis])) for axis in sliding})
    ones = np.ones((1, 1, 1, axes.grid.shape[2]), context.dtype)
    name = context.elements.add(Conv, (context.value(axes.grid),), ones, 0 * ones.ravel(), time, across, depthwise=True)
    return axes.view(context.label(name, "pad"), context.shape)


def _run(context: NodeContext, views: dict[int, np.ndarray]) -> list[np.ndarray]:
    """Has onnxruntime apply the node to ids. They travel as float64, which all of these operators take."""
    if context.operator == "Transpose":
        return [views[0].transpose(context.attributes.get("perm"))]
    out = Builder(1)
    out.opsets[""] = context.opset
    node = onnx.NodeProto()
    node.CopyFrom(context.node)
    for position in filter(context.has, range(len(node.input))):
        node.input[position] = f"in{position}" if position in views else out.constant(context.constant(position))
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
