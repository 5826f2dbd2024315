"""Rules for products with a constant matrix. Whichever numbers a row holds, the result is one `Conv`."""

import math
from contextlib import suppress

import numpy as np

from ticktrim.graph.layers import Conv, Int8, Span
from ticktrim.graph.lowering import elementwise
from ticktrim.graph.lowering.element_map import FOREIGN, Unsupported
from ticktrim.graph.lowering.node_context import Site


def gemm(site: Site) -> np.ndarray:
    rows, weight = site.view(0, channel_axis=-1), site.constant(1)
    weight = weight.T if site.attributes.get("transB") else weight
    alpha, beta = site.attributes.get("alpha", 1), site.attributes.get("beta", 1)
    result = product(site, rows.T if site.attributes.get("transA") else rows, weight * alpha)
    if site.has(2) and site.varies(2):
        return elementwise.combine(site, "add", result, elementwise.affine(site, site.view(2), scale=beta))
    return elementwise.affine(site, result, shift=site.constant(2, 0) * beta)


def with_weight(site: Site, view: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """view @ weight, flat, for a weight of any rank."""
    if weight.ndim > 2 and math.prod(weight.shape[:-2]) > 1:
        raise Unsupported("each row has its own weights")
    return product(site, view.reshape(-1, view.shape[-1]), weight.reshape(view.shape[-1], -1))


def product(
    site: Site,
    rows: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    int8: Int8 | None = None,
    stem: str | None = None,
) -> np.ndarray:
    """A view of rows @ weight + bias."""
    ledger, shape = site.ledger, (len(rows), weight.shape[1])
    bias = np.zeros(shape[1], weight.dtype) if bias is None else bias
    own = np.flatnonzero(rows[:, 0] != FOREIGN)
    kept = rows[own]
    with suppress(Unsupported):
        if int8 is None or len(np.unique(kept[0])) == kept.shape[1]:
            kept = ledger.settle(kept)[1]
        else:  # a number that is read twice keeps two weights, whose sum would round differently
            places = ledger.order(kept)
            kept = ledger.view(ledger.value(kept.ravel()[places]), places, kept.shape)
    sources = ledger.locate(kept).source
    first = sources[0] == sources[0, 0]
    if (sources == sources[0]).all() and not first.all() and int8 is None:  # unlike values, side by side
        left, right = product(site, rows[:, first], weight[first], bias), product(site, rows[:, ~first], weight[~first])
        return elementwise.combine(site, "add", left, right)
    try:
        if int8 is not None and len(np.unique(kept[0])) < kept.shape[1]:
            raise Unsupported("two int8 weights meet")
        order, source, kernel, time, across = _as_kernel(site, kept, weight)
        order = own[order]
    except Unsupported:
        order = ledger.row_order(rows)
        source, kernel, time, across = site.value(rows[order]), weight[None, None], Span(), Span()
    name = ledger.add(Conv, (source,), np.ascontiguousarray(kernel), bias, time, across, int8=int8)
    return ledger.view(site.label(name, stem), order[..., None] * shape[1] + np.arange(shape[1]), shape)


def _as_kernel(site: Site, rows: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, str, np.ndarray, Span, Span]:
    """Finds the kernel of which the rows are the patches: row numbers, the input, weights and both spans."""
    source, step, place, channel = site.ledger.locate(rows)
    if (source != source[0, 0]).any() or (channel != channel[0]).any():
        raise Unsupported("rows read different channels")
    (time, down, time_taps), (across, along, width_taps) = _span(step), _span(place)
    order = np.full((down.max() + 1, along.max() + 1), -1)
    order[down, along] = np.arange(len(rows))
    if order.size != len(rows) or order.min() < 0:
        raise Unsupported("rows do not cover a grid")
    ids = site.ledger.ids(site.ledger.names[source[0, 0]])
    ids = ids[step.min() : step.max() + 1, place.min() : place.max() + 1]
    kernel = np.zeros((time.taps, across.taps, ids.shape[2], weight.shape[1]), weight.dtype)
    np.add.at(kernel, (time_taps, width_taps, channel[0]), weight)
    return order, site.ledger.value(ids), kernel, time, across


def _span(positions: np.ndarray) -> tuple[Span, np.ndarray, np.ndarray]:
    """From each number's position along one axis: the span, each row's output position, each column's tap."""
    origins = positions.min(axis=1)
    offsets = positions - origins[:, None]
    if (offsets != offsets[0]).any():
        raise Unsupported("rows have different shapes")
    origins = origins - origins.min()
    stride, dilation = (int(np.gcd.reduce(each)) or 1 for each in (origins, offsets[0]))
    return Span(int(offsets.max()) // dilation + 1, stride, dilation), origins // stride, offsets[0] // dilation
