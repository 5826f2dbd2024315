"""Rules for kernels that slide: convolution, pooling and reduction."""

import math

import numpy as np

from ticktrim.graph.layers import Conv, Int8, Pool, Span
from ticktrim.graph.lowering import dense, elementwise
from ticktrim.graph.lowering.element_map import FOREIGN, Ledger, Unsupported
from ticktrim.graph.lowering.node_context import Rule, Site


def moves(ledger: Ledger, view: np.ndarray) -> list[str]:
    """For each axis, the outermost of step, place and channel that changes along it, or "" if none does."""
    location, own = ledger.locate(view), view != FOREIGN
    changes = []
    for axis in range(view.ndim):
        comparable = np.delete(own, 0, axis) & np.delete(own, -1, axis) & (np.diff(location.source, axis=axis) == 0)
        names = ("step", "place", "channel")
        changes.append(next((n for n in names if np.diff(getattr(location, n), axis=axis)[comparable].any()), ""))
    return changes


class Grid:
    """A view as (steps, width, channels), given the axes that slide. The others make up the channels."""

    def __init__(self, ledger: Ledger, view: np.ndarray, sliding: list[int]) -> None:
        own = view != FOREIGN
        others = [tuple(other for other in range(view.ndim) if other != axis) for axis in range(view.ndim)]
        self._own = [own.any(axes) for axes in others]
        view = view[np.ix_(*self._own)]
        if len(sliding) > 2:
            raise Unsupported("it slides along more than two axes")
        changes = moves(ledger, view)
        timed = [axis for axis in sliding if changes[axis] == "step"]
        if not timed and "step" not in changes:  # a single step: any axis along which nothing changes
            timed = [axis for axis in sliding if not changes[axis]]
        self.time = (timed or (sliding if "step" in changes or len(sliding) == 2 else []))[:1]
        self.across = [axis for axis in sliding if axis not in self.time]
        self._perm = self.time + self.across + [axis for axis in range(view.ndim) if axis not in sliding]
        sizes = [math.prod(view.shape[axis] for axis in axes) for axes in (self.time, self.across)]
        self.ids = view.transpose(self._perm).reshape(*sizes, -1)
        self._ledger = ledger

    def spans(self, by_axis: dict[int, Span]) -> tuple[Span, Span]:
        time, across = (by_axis.get(axes[0], Span()) if axes else Span() for axes in (self.time, self.across))
        return time, across

    def view(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The layer's value with the axes of the view that it read."""
        kept = [
            np.arange(size) if own.all() else np.flatnonzero(own) for own, size in zip(self._own, shape, strict=True)
        ]
        elements = np.arange(math.prod(shape)).reshape(shape)[np.ix_(*kept)]
        return self._ledger.view(name, elements.transpose(self._perm), shape)


def conv(site: Site) -> np.ndarray:
    weight = site.constant(1)
    return convolve(site, site.view(0, channel_axis=1), weight, site.constant(2, np.zeros(len(weight), weight.dtype)))


def convolve(
    site: Site, view: np.ndarray, weight: np.ndarray, bias: np.ndarray, int8: Int8 | None = None
) -> np.ndarray:
    spans = _spans(site, view, weight.shape[2:])
    grid, groups = _kernel_grid(site, view, spans), site.attributes.get("group", 1)
    time, across = grid.spans(spans)
    kernel = [axis for axis in grid.time + grid.across if axis > 1]
    rest = [axis for axis in spans if axis not in kernel]
    weight = weight.transpose([*kernel, *rest, 1, 0]).reshape(time.taps, across.taps, *weight.shape[1::-1])
    depthwise = groups > 1 and weight.shape[2] == 1
    ids = grid.ids.repeat(len(bias) // groups, axis=2) if depthwise else grid.ids
    if groups > 1 and not depthwise:  # a dense kernel with zeros between the groups
        member = np.arange(ids.shape[2])[:, None] * groups // ids.shape[2] == np.arange(len(bias)) * groups // len(bias)
        weight = np.tile(weight, (1, 1, groups, 1)) * member
    name = site.ledger.add(Conv, (site.value(ids),), np.ascontiguousarray(weight), bias, time, across, depthwise, int8)
    return grid.view(site.label(name, "conv"), site.shape)


def pool(site: Site) -> np.ndarray:
    if any(site.node.output[1:]):
        raise Unsupported("it returns positions")
    view = site.view(0, channel_axis=1)
    spans = _spans(site, view, site.attributes["kernel_shape"])
    counted = bool(site.attributes.get("count_include_pad")) and any(s.before or s.after for s in spans.values())
    for axis, span in spans.items():
        if span.length(view.shape[axis]) < site.shape[axis]:  # ceil_mode: the last window hangs over the end
            if counted:
                raise Unsupported("it counts only some of its padding")
            end = (site.shape[axis] - 1) * span.stride + span.reach
            spans[axis] = span._replace(after=end - span.before - view.shape[axis])
    grid, kind = _kernel_grid(site, view, spans), "max" if site.operator == "MaxPool" else "mean"
    return grid.view(
        site.ledger.add(Pool, (site.ledger.value(grid.ids),), kind, *grid.spans(spans), counted), site.shape
    )


def reduce(site: Site) -> np.ndarray:
    """Over all steps or the whole width, a `Pool`. Over anything else, a sum is a product with ones."""
    whole = site.operator.startswith("Global")
    view, ledger = site.view(0, channel_axis=1 if whole else None), site.ledger
    listed = range(2, view.ndim) if whole else site.setting("axes", 1, [])
    if not len(listed) and site.attributes.get("noop_with_empty_axes"):
        raise Unsupported("it reduces no axis")
    axes = [int(axis) % view.ndim for axis in listed] or list(range(view.ndim))
    if site.operator in ("ReduceSumSquare", "ReduceL2"):
        view = elementwise.combine(site, "mul", view, view)
    count = math.prod(view.shape[axis] for axis in axes)
    rows = np.moveaxis(view, axes, range(-len(axes), 0)).reshape(-1, count)
    kind = "max" if "Max" in site.operator else "mean"
    summed = kind == "mean" and not site.operator.endswith(("Mean", "AveragePool"))
    order = ledger.order(rows)
    owner = order // count
    taps = [size if (owner == owner.take([0], axis)).all() else 1 for axis, size in enumerate(owner.shape[:2])]
    if math.prod(taps) == count:
        name = ledger.add(Pool, (ledger.value(rows.ravel()[order]),), kind, *map(Span, taps))
        result = ledger.view(name, owner[:: taps[0], :: taps[1]], site.shape)
        result = elementwise.affine(site, result, scale=count) if summed else result
    elif kind == "mean":
        weight = np.full((count, 1), 1 if summed else 1 / count, site.example(0).dtype)
        result = dense.product(site, rows, weight, stem="sum").reshape(site.shape)
    else:  # with the channels laid across the width, their maximum is a Pool too
        order = ledger.row_order(rows)
        name = ledger.add(Pool, (ledger.value(rows[order].swapaxes(1, 2)),), kind, Span(), Span(count))
        result = ledger.view(name, order, site.shape)
    return elementwise.activate(site, result, "sqrt") if site.operator == "ReduceL2" else result


def _spans(site: Site, view: np.ndarray, kernel: tuple[int, ...]) -> dict[int, Span]:
    """By axis of the view."""
    rank, mode = len(kernel), site.attributes.get("auto_pad", "NOTSET")
    strides, dilations = (site.attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = site.attributes.get("pads", [0] * 2 * rank)
    spans = {}
    for i, taps in enumerate(kernel):
        span = Span(taps, strides[i], dilations[i] if taps > 1 else 1, pads[i], pads[rank + i])
        if mode.startswith("SAME"):
            total = max((site.shape[2 + i] - 1) * span.stride + span.reach - view.shape[2 + i], 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            span = span._replace(before=before, after=total - before)
        spans[2 + i] = span
    return spans


def _kernel_grid(site: Site, view: np.ndarray, spans: dict[int, Span]) -> Grid:
    """The batch axis slides too where it holds the steps, as when one kernel is applied to every tick."""
    stacked = (view.reshape(len(view), -1)[:, 0] != FOREIGN).sum() > 1
    axes = [axis for axis, span in spans.items() if view.shape[axis] > 1 or span != Span()]
    return Grid(site.ledger, view, [0, *axes] if stacked else axes)


_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceSumSquare", "ReduceL2")
RULES: dict[str, Rule] = {
    "Conv": conv,
    **dict.fromkeys(("MaxPool", "AveragePool"), pool),
    **dict.fromkeys((*_REDUCTIONS, "GlobalAveragePool", "GlobalMaxPool"), reduce),
}
