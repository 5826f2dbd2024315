"""Rules for products with a constant matrix. Whichever numbers a row holds, the result is one `Conv`."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ticktrim.graph.layers import Conv, Int8, Span
from ticktrim.graph.lowering import elementwise
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, Unsupported
from ticktrim.graph.lowering.node_context import NodeContext
from ticktrim.graph.lowering.time_map import as_time_map


class _Kernel(NamedTuple):
    """A matrix product as a convolution."""

    order: np.ndarray  # (steps, width): which row of the product each output position is
    source: str
    weight: np.ndarray
    time: Span
    across: Span


def gemm(context: NodeContext) -> np.ndarray:
    """alpha × A @ B + beta × C"""
    rows = context.view(0, channel_axis=-1)
    rows = rows.T if context.attributes.get("transA") else rows
    weight = context.constant(1)
    weight = weight.T if context.attributes.get("transB") else weight
    alpha = context.attributes.get("alpha", 1)
    beta = context.attributes.get("beta", 1)
    result = product(context, rows, weight * alpha)
    if context.has(2) and context.varies(2):
        return elementwise.combine(context, "add", result, elementwise.affine(context, context.view(2), scale=beta))
    return elementwise.affine(context, result, shift=context.constant(2, 0) * beta)


def with_weight(context: NodeContext, view: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """view @ weight, flat, for a weight of any rank."""
    if weight.ndim > 2 and math.prod(weight.shape[:-2]) > 1:
        raise Unsupported("each row has its own weights")
    return product(context, view.reshape(-1, view.shape[-1]), weight.reshape(view.shape[-1], -1))


def product(
    context: NodeContext,
    rows: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    int8: Int8 | None = None,
    stem: str | None = None,
) -> np.ndarray:
    """A view of rows @ weight + bias, for a (rows, inputs) view and an (inputs, outputs) weight."""
    elements = context.elements
    outputs = weight.shape[1]
    bias = np.zeros(outputs, weight.dtype) if bias is None else bias
    if int8 is None and (mapped := as_time_map(elements, rows, weight)) is not None:
        return elementwise.affine(context, mapped, shift=bias)
    own = np.flatnonzero(rows[:, 0] != OTHER_WINDOW)
    kept = rows[own]
    with suppress(Unsupported):
        if int8 is None or not _has_repeats(kept):
            _, kept = elements.consolidate(kept)
        else:  # a number that is read twice keeps two weights, whose sum would round differently
            places = elements.order(kept)
            kept = elements.view(elements.value(kept.ravel()[places]), places, kept.shape)

    # Columns from values that cannot be joined get a product each, and the products are added.
    sources = elements.locate(kept).source
    from_first = sources[0] == sources[0, 0]
    if (sources == sources[0]).all() and not from_first.all() and int8 is None:
        left = product(context, rows[:, from_first], weight[from_first], bias)
        right = product(context, rows[:, ~from_first], weight[~from_first])
        return elementwise.combine(context, "add", left, right)

    try:
        if int8 is not None and _has_repeats(kept):
            raise Unsupported("two int8 weights meet")
        kernel = _as_kernel(context, kept, weight)
        order = own[kernel.order]
    except Unsupported:  # move each row's numbers into one place, and multiply there
        order = elements.row_order(rows)
        kernel = _Kernel(order, context.value(rows[order]), weight[None, None], Span(), Span())
    taps = np.ascontiguousarray(kernel.weight)
    name = elements.add(Conv, (kernel.source,), taps, bias, kernel.time, kernel.across, int8=int8)
    context.label(name, stem)
    return elements.view(name, order[..., None] * outputs + np.arange(outputs), (len(rows), outputs))


def _has_repeats(rows: np.ndarray) -> bool:
    return len(np.unique(rows[0])) < rows.shape[1]


def _as_kernel(context: NodeContext, rows: np.ndarray, weight: np.ndarray) -> _Kernel:
    """Finds the kernel of which the rows are the patches."""
    elements = context.elements
    source, step, place, channel = elements.locate(rows)
    if (source != source[0, 0]).any() or (channel != channel[0]).any():
        raise Unsupported("rows read different channels")
    time, output_step, time_tap = _span(step)
    across, output_place, width_tap = _span(place)
    order = np.full((output_step.max() + 1, output_place.max() + 1), -1)
    order[output_step, output_place] = np.arange(len(rows))
    if order.size != len(rows) or order.min() < 0:
        raise Unsupported("rows do not cover a grid")
    whole = elements.ids(elements.first_source(rows))
    covered = whole[step.min() : step.max() + 1, place.min() : place.max() + 1]
    taps = np.zeros((time.taps, across.taps, covered.shape[2], weight.shape[1]), weight.dtype)
    np.add.at(taps, (time_tap, width_tap, channel[0]), weight)
    return _Kernel(order, elements.value(covered), taps, time, across)


def _span(positions: np.ndarray) -> tuple[Span, np.ndarray, np.ndarray]:
    """From each number's position along one axis: the span, each row's output position, each column's tap."""
    origins = positions.min(axis=1)
    offsets = positions - origins[:, None]
    if (offsets != offsets[0]).any():
        raise Unsupported("rows have different shapes")
    origins = origins - origins.min()
    stride = int(np.gcd.reduce(origins)) or 1
    dilation = int(np.gcd.reduce(offsets[0])) or 1
    taps = int(offsets.max()) // dilation + 1
    return Span(taps, stride, dilation), origins // stride, offsets[0] // dilation
