"""The rule for numbers that move between time and the other axes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ticktrim.engine.kernels.tables import ACCUMULATIONS, Kernel, whole_vectors
from ticktrim.engine.planner import products
from ticktrim.engine.planner.series import Column, Op, SeriesSet, constant
from ticktrim.graph.layers import Conv, Shape, Span, TimeMap


class Rearranged(NamedTuple):
    """Some numbers of a value, in a new order."""

    columns: list[Column]
    shape: Shape  # of that value
    positions: np.ndarray  # (steps, width, channels), in the flattened value


def rearrange(known: SeriesSet, gather: Op, source: Rearranged) -> list[Column]:
    """The columns in the new order, which `gather` writes.

    The steps that a column reads are first joined into one block, as soon as the newest of them exists.
    """
    x, shape, index = source
    itemsize = 8 if gather.is_float64 else 4
    row_size = whole_vectors(shape.channels * itemsize)
    # Equal ops and constants must be the same objects, for columns that are computed alike to be one series.
    joins: dict[int, Op] = {}
    tables: dict[bytes, Column] = {}
    columns = []
    for positions in index:
        step, place, channel = np.unravel_index(positions, shape)
        steps, nth_step = np.unique(step, return_inverse=True)
        count = len(steps)
        parts = [x[each] for each in steps]
        block = parts[0]  # (width, steps, channels)
        if count > 1:
            if count not in joins:
                targets = np.stack([np.arange(count) * row_size, np.full(count, row_size)], axis=1)
                pitch = count * row_size
                joins[count] = Op(Kernel.JOIN, gather.layer, shape.width, shape.channels, pitch, join_targets=targets)
            block = known.column(joins[count], [parts[-1], *parts], tuple(range(count)))
        offsets = place * block.series.pitch + nth_step.reshape(step.shape) * row_size + channel * itemsize
        table = tables.setdefault(offsets.tobytes(), constant(offsets.astype(np.int32)))
        columns.append(known.column(gather, [table, block], taps=(0,)))
    return columns


def old_and_new(known: SeriesSet, product: Op, layer: Conv, source: Rearranged) -> list[list[Column]] | None:
    """A dense layer over time as two parts that add up to it: Σ w[k]·x[t − k] for k > 0, and w[0]·x[t].

    Only the second waits for the tick. `product` has the layer's shape. None if there are not two such parts.
    """
    x, shape, index = source
    if layer.depthwise or layer.int8 or (layer.time, layer.across) != (Span(), Span()):
        return None
    lags = np.array([column.lag for column in x])[index // (shape.width * shape.channels)]
    is_new = (lags == 0).any(axis=(0, 1))  # for each channel
    if is_new.all() or not is_new.any():
        return None
    parts = []
    for channels, bias in ((~is_new, layer.bias), (is_new, np.zeros_like(layer.bias))):
        picked = index[..., channels]
        part = replace(layer, weight=layer.weight[:, :, channels], bias=bias)
        columns = rearrange(known, _gather_like(product, picked.shape[2]), Rearranged(x, shape, picked))
        op = replace(product, epilogue=[])
        parts.append(products.conv(known, op, part, columns, Shape(*picked.shape), is_sparse=False))
    return parts


def time_map(known: SeriesSet, gather: Op, layer: TimeMap, x: list[Column]) -> list[Column]:
    """A product with the steps as its channels, between two transpositions. `gather` writes the second."""
    steps, outputs = layer.weight.shape
    shape = Shape(steps, gather.positions, gather.channels)
    rows = shape.width * shape.channels
    by_channel = Rearranged(x, shape, np.arange(steps * rows).reshape(steps, rows).T[None])
    dense = Conv(layer.name, layer.inputs, layer.weight[None, None], np.zeros(outputs, np.float32))
    product = Op(Kernel.ACCUMULATE, gather.layer, rows, outputs, whole_vectors(4 * outputs))
    if parts := old_and_new(known, product, dense, by_channel):
        [old], [new] = parts
        mapped = [known.column(replace(product, variant=ACCUMULATIONS.index("add")), [old, new], taps=(0,))]
    else:
        columns = rearrange(known, _gather_like(product, steps), by_channel)
        mapped = products.conv(known, product, dense, columns, Shape(1, rows, steps), is_sparse=False)
    by_step = np.arange(rows * outputs).reshape(shape.width, shape.channels, outputs).transpose(2, 0, 1)
    return rearrange(known, gather, Rearranged(mapped, Shape(1, rows, outputs), by_step))


def _gather_like(op: Op, channels: int) -> Op:
    pitch = whole_vectors(channels * (8 if op.is_float64 else 4))
    from_column_start = np.zeros((op.positions, 1), int)
    return replace(op, kernel=Kernel.GATHER, channels=channels, pitch=pitch, sources=from_column_start, epilogue=[])
