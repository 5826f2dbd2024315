"""The rule for attention. A query is answered once the last key that it may see exists.

Under a causal mask that leaves only the newest query for the tick. The older ones cannot be kept from earlier
windows, since those began with ticks that this one has dropped. So they are computed for each window, ahead of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ticktrim.engine.kernels.tables import ATTENTION, LANES, VECTOR_BYTES, Kernel, ceil_div
from ticktrim.engine.planner.series import Column, Op, SeriesSet, constant
from ticktrim.graph.layers import HIDDEN, Attention

_MOST_STAGES = 8  # more would shorten the slices of catch-up, and each adds half a window of keys to the state


def staged(columns: Sequence[Column]) -> list[int]:
    """The lag at which to compute what depends on each column and on its place in the window.

    At the column's own lag, T windows would be open at once and the state would grow with T². So each window's
    steps are computed in a few stages, on the last ticks before it ends.
    """
    per_stage = LANES * ceil_div(len(columns), LANES * _MOST_STAGES)
    newest = columns[-1].lag
    return [
        min(column.lag, newest + ceil_div(len(columns) - 1 - step, per_stage)) for step, column in enumerate(columns)
    ]


class Operands(NamedTuple):
    """What an attention layer reads."""

    queries: list[Column]
    keys: list[Column]
    values: list[Column]
    key_channels: int


def attention(known: SeriesSet, gather: Op, layer: Attention, operands: Operands, wanted: range) -> list[Column]:
    """The layer's columns, which `gather` writes. Those of steps that are not `wanted` hold no meaning."""
    queries, keys, values, _ = operands
    mask = np.zeros((len(queries), len(keys)), np.float32) if layer.mask is None else layer.mask
    visible = mask > HIDDEN
    key_lags = np.minimum(staged(keys), staged(values))
    query_lags = staged(queries)
    blocks: dict[int, list[int]] = defaultdict(list)  # the steps that are answered together, by lag
    for step in wanted:
        blocks[min(query_lags[step], int(key_lags[visible[step]].min()))].append(step)

    columns = [constant(np.zeros((1, gather.channels), np.float32))] * len(queries)
    for lag, steps in blocks.items():
        seen = np.flatnonzero(visible[steps].any(axis=0))
        block_mask = mask[steps][:, seen]
        op = _attend(gather, layer, block_mask, operands.key_channels)
        segments = [*(queries[step] for step in steps), *(keys[key] for key in seen), *(values[key] for key in seen)]
        block = known.column(op, [_by_lane(block_mask), *segments], tuple(range(len(segments))), lag)
        for index, step in enumerate(steps):
            group, lane = divmod(index, LANES)
            offsets = (group * gather.channels + np.arange(gather.channels)) * VECTOR_BYTES + lane * 4
            columns[step] = known.column(gather, [constant(offsets[None].astype(np.int32)), block], taps=(0,))
    return columns


def _attend(gather: Op, layer: Attention, mask: np.ndarray, key_channels: int) -> Op:
    """The op for the block of queries and keys that `mask` covers."""
    queries, keys = mask.shape
    channels = gather.channels
    mask_stride = keys * VECTOR_BYTES if mask.any() else 0
    key_size = key_channels // layer.heads
    settings = np.array([(layer.heads, queries, keys, key_size, mask_stride, layer.scale)], ATTENTION)
    groups = ceil_div(queries, LANES)
    vectors = groups * channels + key_channels + keys
    return Op(
        Kernel.ATTEND,
        gather.layer,
        positions=1,
        channels=channels,
        pitch=vectors * VECTOR_BYTES,
        scales=settings,
        unweighted_products=queries * keys * (key_channels + channels),
    )


def _by_lane(mask: np.ndarray) -> Column:
    """A (queries, keys) mask as (groups, keys, LANES). If it is all zeros, one group serves all."""
    queries, keys = mask.shape
    if not mask.any():
        return constant(np.zeros((1, keys * LANES), np.float32))
    whole_groups = np.pad(mask.astype(np.float32), [(0, -queries % LANES), (0, 0)])
    return constant(whole_groups.reshape(-1, LANES, keys).swapaxes(1, 2).reshape(1, -1))
