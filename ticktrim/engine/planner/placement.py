"""In which order series are computed, and how long each must be kept."""

from collections import defaultdict
from collections.abc import Sequence

from ticktrim.engine.kernels.tables import MAX_BEHIND, Kernel
from ticktrim.engine.planner.series import Series

Batch = list[Series]  # computed by one kernel call with one set of weights, least slack first


def batches(ordered: Sequence[Series]) -> list[Batch]:
    """Each after those that it reads on the same tick."""
    ranks: dict[Series, tuple[int, int]] = {}
    found: dict[tuple, Batch] = defaultdict(list)
    for series in ordered:
        assert series.recipe
        rank = (series.recipe.layer, 0)
        for source, lag in series.operands:
            if not lag and source in ranks:
                rank = max(rank, (ranks[source][0], ranks[source][1] + 1))
        ranks[series] = rank
        found[rank, series.recipe, series.taps].append(series)
    return [sorted(found[key], key=lambda series: series.slack) for key in sorted(found, key=lambda key: key[0])]


def ring_depths(ordered: Sequence[Batch]) -> dict[Series, int]:
    """How many columns a stream keeps of each series that outlives the pass that computes it."""
    place = {series: index for index, batch in enumerate(ordered) for series in batch}
    depths: dict[Series, int] = {}
    for reader, reader_place in place.items():
        for series, lag in reader.operands:
            if series not in place:
                continue
            later = reader.slack - series.slack  # a reader with more slack may fall that many ticks behind
            if not lag and not later:
                continue
            in_cell = series.recipe is not None and series.recipe.kernel == Kernel.CELL
            read_first = reader_place < place[series] or (reader_place == place[series] and in_cell and later < 0)
            spare = 0 if later <= 0 and read_first else min(max(later, 1), MAX_BEHIND)
            depths[series] = max(depths.get(series, 1), lag + spare)
    return depths


def last_readers(ordered: Sequence[Batch]) -> list[list[Series]]:
    """For each batch, the series that no later one reads."""
    last = {series: index for index, batch in enumerate(ordered) for reader in batch for series, _ in reader.operands}
    finished: list[list[Series]] = [[] for _ in ordered]
    for series, index in last.items():
        finished[index].append(series)
    return finished
