"""Rough estimates of the step's time. They size the slices of catch-up, and weigh the step against onnxruntime."""

from collections.abc import Sequence

import numpy as np

from ticktrim.engine.kernels.cpu import CACHE_BYTES, FETCHED_BYTES_PER_NS, PRODUCTS_PER_NS, TILE_ROWS
from ticktrim.engine.kernels.tables import LANES, Kernel, Slot, ceil_div
from ticktrim.engine.planner.placement import Batch

_SERIES_NS = 10  # to find a series' rows and call its kernel
_CHANNEL_NS = 0.05  # to write a channel, and again for each function of the epilogue
_CELL_CHANNEL_NS = 0.7
_FULL_RATE_ROWS = 4  # a product of fewer rows waits for its weights to arrive,
_FEW_ROWS_SLOWDOWN = 4  # and is this many times slower
_INT8_SPEEDUP = 3
_MOST_PREFETCH_SHARE = 0.05  # of a tick's whole work

# An answer's estimate helps to choose the engine, so its rates are the same on every machine.
_ADDRESS_NS = 2.5
_ANSWER_PRODUCTS_PER_NS = 40
_LONE_ROW_PRODUCTS_PER_NS = 16
_EPILOGUE_VECTOR_NS = 3
_VECTOR_NS = {Kernel.GATHER: 8, Kernel.CELL: 20}  # for each vector of each segment; the other kernels take about 1


def answer_ns(batches: Sequence[Batch], layer_count: int) -> list[float]:
    """For each layer, the time that an answer waits for it. Joining the results counts for the last."""
    times = [0.0] * layer_count
    for op, taps, batch_series in batches:
        waiting = [series for series in batch_series if series.slack == 0]
        rows = len(waiting) * op.positions
        segments = len(taps) * op.segments_per_tap
        vectors = ceil_div(op.channels, LANES)
        row_ns = (Slot.SEGMENTS + segments) * _ADDRESS_NS + len(op.epilogue) * vectors * _EPILOGUE_VECTOR_NS
        products = float(sum(series.products for series in waiting))
        if op.kernel != Kernel.NARROW_PRODUCT:
            products *= vectors * LANES / op.channels  # the padding is multiplied too
        if not products:
            row_ns += max(segments, 1) * vectors * _VECTOR_NS.get(op.kernel, 1)
        is_lone = rows == 1 and op.weights is not None
        products_ns = products / (_LONE_ROW_PRODUCTS_PER_NS if is_lone else _ANSWER_PRODUCTS_PER_NS)
        if times:
            times[min(op.layer, layer_count - 1)] += rows * row_ns + products_ns
    return times


def cumulative_ns(batches: Sequence[Batch], levels: int) -> np.ndarray:
    """(levels + 1,): the time for one tick's work below each level of slack."""
    costs = np.zeros(levels + 1)
    for batch in batches:
        np.add.at(costs, [series.slack + 1 for series in batch.series], _series_ns(batch))
    return costs.cumsum().astype(np.int64)


def _series_ns(batch: Batch) -> float:
    op = batch.op
    products_per_ns = float(PRODUCTS_PER_NS)
    if len(batch.series) * op.positions < _FULL_RATE_ROWS:
        products_per_ns /= _FEW_ROWS_SLOWDOWN
    if op.kernel == Kernel.INT8_PRODUCT:
        products_per_ns *= _INT8_SPEEDUP
    channel_ns = _CELL_CHANNEL_NS if op.kernel == Kernel.CELL else _CHANNEL_NS * (1 + len(op.epilogue))
    return _SERIES_NS + batch.series[0].products / products_per_ns + channel_ns * op.positions * op.channels


def least_levels(batches: Sequence[Batch]) -> int:
    """The fewest levels worth a pass: enough to fill a tile's rows, if any product has that many series."""
    tiled = [batch.series for batch in batches if len(batch.series) >= TILE_ROWS and batch.series[0].products]
    rows_per_level = [len(each) // len({series.slack for series in each}) for each in tiled]
    return ceil_div(TILE_ROWS, min(rows_per_level, default=TILE_ROWS))


def prefetch_size(answer_weight_bytes: int, working_bytes: int, tick_ns: int) -> int:
    """How much of an answer's weights to fetch again when catch-up ends.

    That pays if catch-up, which reads `working_bytes`, may push them out of the cache, and if it adds little time.
    """
    size = min(answer_weight_bytes, CACHE_BYTES)
    may_evict = working_bytes > CACHE_BYTES // 2
    is_cheap = size / FETCHED_BYTES_PER_NS < _MOST_PREFETCH_SHARE * tick_ns
    return size if may_evict and is_cheap else 0
