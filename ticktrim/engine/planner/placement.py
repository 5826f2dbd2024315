"""In which order series are computed, and how long each must be kept."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ticktrim.engine.kernels.tables import MAX_BEHIND, Kernel
from ticktrim.engine.planner.series import Op, Series


class Batch(NamedTuple):
    """The series that one kernel call computes, with one set of weights."""

    op: Op
    taps: tuple[int, ...]
    series: list[Series]  # least slack first


class _Rank(NamedTuple):
    """Batches run in order of rank."""

    layer: int
    depth: int  # how many series of that layer must be computed before this one on the same tick


def in_batches(ordered: Sequence[Series]) -> list[Batch]:
    """Each batch comes after those that it reads on the same tick."""
    ranks: dict[Series, _Rank] = {}
    groups: dict[tuple[_Rank, Op, tuple[int, ...]], list[Series]] = defaultdict(list)
    for series in ordered:
        assert series.op
        rank = _Rank(series.op.layer, 0)
        for source, lag in series.operands:
            if lag == 0 and source in ranks:
                rank = max(rank, _Rank(ranks[source].layer, ranks[source].depth + 1))
        ranks[series] = rank
        groups[rank, series.op, series.taps].append(series)
    batches = [Batch(op, taps, sorted(group, key=lambda each: each.slack)) for (_, op, taps), group in groups.items()]
    return sorted(batches, key=lambda batch: ranks[batch.series[0]])


def ring_depths(batches: Sequence[Batch]) -> dict[Series, int]:
    """How many columns the state keeps of each series that outlives the pass that computes it."""
    turns = {series: turn for turn, batch in enumerate(batches) for series in batch.series}
    depths: dict[Series, int] = {}
    for reader in turns:
        for series, lag in reader.operands:
            is_computed = series in turns  # not the ticks or a constant
            in_same_pass = lag == 0 and reader.slack == series.slack
            if is_computed and not in_same_pass:
                depths[series] = max(depths.get(series, 1), lag + _spare_columns(series, reader, turns))
    return depths


def _spare_columns(series: Series, reader: Series, turns: dict[Series, int]) -> int:
    """How many columns a ring needs beyond the reader's lag, so that none is overwritten before it is read."""
    if reader.slack > series.slack:  # the reader may fall this many ticks behind
        return min(reader.slack - series.slack, MAX_BEHIND)
    if turns[reader] < turns[series]:  # the oldest column is read before the newest takes its place
        return 0
    # So it is within one call of a cell, which computes its rows one by one, least slack first.
    in_one_cell = turns[reader] == turns[series] and series.op is not None and series.op.kernel == Kernel.CELL
    return 0 if in_one_cell and reader.slack < series.slack else 1


def last_read(batches: Sequence[Batch]) -> list[list[Series]]:
    """For each batch, the series that it reads and no later one does."""
    last_turns: dict[Series, int] = {}
    for turn, batch in enumerate(batches):
        for reader in batch.series:
            for series, _ in reader.operands:
                last_turns[series] = turn
    by_turn: list[list[Series]] = [[] for _ in batches]
    for series, turn in last_turns.items():
        by_turn[turn].append(series)
    return by_turn
