"""Rules for kernels that slide: convolution, pooling and reduction."""

import math

import numpy as np

from ticktrim.graph.layers import Conv, Int8, Pool, Span
from ticktrim.graph.lowering import dense, elementwise
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, ElementMap, Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Rule

_REDUCTIONS = {
    "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max",
    "ReduceL2": "sum",
    "ReduceMax": "max",
    "ReduceMean": "mean",
    "ReduceSum": "sum",
    "ReduceSumSquare": "sum",
}


def changes_along(elements: ElementMap, view: np.ndarray) -> list[str]:
    """For each axis, the outermost of step, place and channel that changes along it, or "" if none does."""
    location = elements.locate(view)
    own = view != OTHER_WINDOW
    fields = {"step": location.step, "place": location.place, "channel": location.channel}
    changes = []
    for axis in range(view.ndim):
        # Neighbours along the axis are compared only if both lie in the first window and in one value.
        comparable = np.delete(own, 0, axis) & np.delete(own, -1, axis) & (np.diff(location.source, axis=axis) == 0)
        changing = (name for name, field in fields.items() if np.diff(field, axis=axis)[comparable].any())
        changes.append(next(changing, ""))
    return changes


class SlidingAxes:
    """Sorts the axes of a view that slide into time and width. The others make up the channels."""

    def __init__(self, elements: ElementMap, view: np.ndarray, sliding: list[int]) -> None:
        if len(sliding) > 2:
            raise Unsupported("it slides along more than two axes")
        self._elements = elements
        own = view != OTHER_WINDOW
        others = [tuple(other for other in range(view.ndim) if other != axis) for axis in range(view.ndim)]
        self._own = [own.any(axes) for axes in others]  # for each axis, where along it the first window lies
        view = view[np.ix_(*self._own)]
        self.time = _time_axis(sliding, changes_along(elements, view))  # each is a list of one axis or none
        self.across = [axis for axis in sliding if axis not in self.time]
        self._perm = self.time + self.across + [axis for axis in range(view.ndim) if axis not in sliding]
        steps, width = (math.prod(view.shape[axis] for axis in axes) for axes in (self.time, self.across))
        self.grid = view.transpose(self._perm).reshape(steps, width, -1)

    def spans(self, by_axis: dict[int, Span]) -> tuple[Span, Span]:
        """The spans along time and across the width."""
        time, across = (by_axis.get(axes[0], Span()) if axes else Span() for axes in (self.time, self.across))
        return time, across

    def view(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The layer's value with the axes of the view that it read."""
        kept = [
            np.arange(size) if own.all() else np.flatnonzero(own) for own, size in zip(self._own, shape, strict=True)
        ]
        positions = np.arange(math.prod(shape)).reshape(shape)[np.ix_(*kept)]
        return self._elements.view(name, positions.transpose(self._perm), shape)


def _time_axis(sliding: list[int], changes: list[str]) -> list[int]:
    """The sliding axis to take for time, as a list of one or none."""
    if "step" in changes:
        candidates = [axis for axis in sliding if changes[axis] == "step"] or sliding
    else:  # a single step: any axis along which nothing changes, or the first of two
        candidates = [axis for axis in sliding if not changes[axis]] or sliding[:-1]
    return candidates[:1]


def conv(context: NodeContext) -> np.ndarray:
    weight = context.constant(1)
    view = context.view(0, channel_axis=1)
    return convolve(context, view, weight, context.constant(2, np.zeros(len(weight), weight.dtype)))


def convolve(
    context: NodeContext, view: np.ndarray, weight: np.ndarray, bias: np.ndarray, int8: Int8 | None = None
) -> np.ndarray:
    """`weight` is in ONNX's order: (outputs, inputs of one group, *kernel)."""
    outputs, group_inputs = weight.shape[:2]
    spans = _spans(context, view, weight.shape[2:])
    axes = _kernel_axes(context, view, spans)
    time, across = axes.spans(spans)
    sliding = [axis for axis in axes.time + axes.across if axis in spans]
    still = [axis for axis in spans if axis not in sliding]
    weight = weight.transpose([*sliding, *still, 1, 0]).reshape(time.taps, across.taps, group_inputs, outputs)

    grid = axes.grid
    groups = context.attributes.get("group", 1)
    depthwise = groups > 1 and group_inputs == 1
    if depthwise:
        grid = grid.repeat(outputs // groups, axis=2)
    elif groups > 1:  # a dense kernel with zeros between the groups
        input_group = np.arange(grid.shape[2]) * groups // grid.shape[2]
        output_group = np.arange(outputs) * groups // outputs
        weight = np.tile(weight, (1, 1, groups, 1)) * (input_group[:, None] == output_group)
    weight = np.ascontiguousarray(weight)
    name = context.elements.add(Conv, (context.value(grid),), weight, bias, time, across, depthwise, int8)
    return axes.view(context.label(name, "conv"), context.shape)


def pool(context: NodeContext) -> np.ndarray:
    if any(context.node.output[1:]):
        raise Unsupported("it returns positions")
    view = context.view(0, channel_axis=1)
    spans = _spans(context, view, context.attributes["kernel_shape"])
    count_padding = bool(context.attributes.get("count_include_pad")) and any(span.padded for span in spans.values())
    for axis, span in spans.items():
        if span.length(view.shape[axis]) < context.shape[axis]:  # ceil_mode: the last window hangs over the end
            if count_padding:
                raise Unsupported("it counts only some of its padding")
            end = (context.shape[axis] - 1) * span.stride + span.reach
            spans[axis] = span._replace(after=end - span.before - view.shape[axis])
    axes = _kernel_axes(context, view, spans)
    kind = "max" if context.operator == "MaxPool" else "mean"
    name = context.elements.add(Pool, (context.elements.value(axes.grid),), kind, *axes.spans(spans), count_padding)
    return axes.view(name, context.shape)


def reduce(context: NodeContext) -> np.ndarray:
    """The Reduce operators and global pooling."""
    is_global = context.operator.startswith("Global")
    view = context.view(0, channel_axis=1 if is_global else None)
    listed = range(2, view.ndim) if is_global else context.setting("axes", 1, [])
    if not len(listed) and context.attributes.get("noop_with_empty_axes"):
        raise Unsupported("it reduces no axis")
    axes = [int(axis) % view.ndim for axis in listed] or list(range(view.ndim))
    if context.operator in ("ReduceSumSquare", "ReduceL2"):
        view = elementwise.combine(context, "mul", view, view)
    count = math.prod(view.shape[axis] for axis in axes)
    rows = np.moveaxis(view, axes, range(-len(axes), 0)).reshape(-1, count)
    result = reduce_rows(context, rows, _REDUCTIONS[context.operator]).reshape(context.shape)
    return elementwise.activate(context, result, "sqrt") if context.operator == "ReduceL2" else result


def reduce_rows(context: NodeContext, rows: np.ndarray, reduction: str) -> np.ndarray:
    """One number for each row: by a `Pool` over all steps or the whole width, and otherwise by a product."""
    elements = context.elements
    count = rows.shape[1]
    kind = "max" if reduction == "max" else "mean"
    order = elements.order(rows)
    row = order // count  # which row each (step, place, channel) belongs to
    time_taps, width_taps = (row.shape[axis] if (row == row.take([0], axis)).all() else 1 for axis in (0, 1))
    if time_taps * width_taps == count:
        name = elements.add(Pool, (elements.value(rows.ravel()[order]),), kind, Span(time_taps), Span(width_taps))
        result = elements.view(name, row[::time_taps, ::width_taps], (len(rows),))
        return elementwise.affine(context, result, scale=count) if reduction == "sum" else result
    if reduction == "max":  # with the channels laid across the width, their maximum is a Pool too
        order = elements.row_order(rows)
        name = elements.add(Pool, (elements.value(rows[order].swapaxes(1, 2)),), kind, Span(), Span(count))
        return elements.view(name, order, (len(rows),))
    weight = np.full((count, 1), 1 if reduction == "sum" else 1 / count, context.example(0).dtype)
    return dense.product(context, rows, weight, stem="sum").ravel()


def _spans(context: NodeContext, view: np.ndarray, kernel: tuple[int, ...]) -> dict[int, Span]:
    """By axis of the view. A kernel's axes follow the batch and the channels."""
    rank = len(kernel)
    mode = context.attributes.get("auto_pad", "NOTSET")
    strides = context.attributes.get("strides", [1] * rank)
    dilations = context.attributes.get("dilations", [1] * rank)
    pads = context.attributes.get("pads", [0] * 2 * rank)
    spans = {}
    for i, taps in enumerate(kernel):
        axis = 2 + i
        span = Span(taps, strides[i], dilations[i] if taps > 1 else 1, pads[i], pads[rank + i])
        if mode.startswith("SAME"):
            total = max((context.shape[axis] - 1) * span.stride + span.reach - view.shape[axis], 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            span = span._replace(before=before, after=total - before)
        spans[axis] = span
    return spans


def _kernel_axes(context: NodeContext, view: np.ndarray, spans: dict[int, Span]) -> SlidingAxes:
    """The batch axis slides too where it holds the steps, as when one kernel is applied to every tick."""
    stacked = (view.reshape(len(view), -1)[:, 0] != OTHER_WINDOW).sum() > 1
    axes = [axis for axis, span in spans.items() if view.shape[axis] > 1 or span != Span()]
    return SlidingAxes(context.elements, view, [0, *axes] if stacked else axes)


RULES: dict[str, Rule] = {
    "Conv": conv,
    **dict.fromkeys(("MaxPool", "AveragePool"), pool),
    **dict.fromkeys(_REDUCTIONS, reduce),
}
