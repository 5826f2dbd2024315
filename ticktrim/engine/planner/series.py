"""A window's columns as series over ticks.

Each step of each value in a window is a column: some series, as it stood some ticks ago. Two columns that
are computed alike from the same series, one tick apart, are one series at two lags, and so cost one
computation per tick. Columns that padding, a position embedding or a recurrent state tie to the window's
edge are series of their own. Nothing else about time needs a rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ticktrim.engine.kernels.tables import Kernel, whole_vectors

PIECE_BYTES = 2**19  # of weights in one partial sum: a few microseconds, so that slices stay short


@dataclass(eq=False)
class Recipe:
    """How a kernel computes a column from its operands: the first, and then one per tap."""

    kernel: Kernel
    layer: int  # its position in the network
    positions: int
    channels: int
    pitch: int  # bytes from one position to the next
    variant: int = 0
    double: bool = False
    inner: int = 1  # channels read from each segment of a product
    sources: np.ndarray | None = None  # (positions, segments per tap): the position read, or -1 for `padding`
    padding: "Series | None" = None
    targets: np.ndarray | None = None  # (taps, 2): a join's offsets and sizes
    weights: np.ndarray | None = None
    weight_rows: int = 0
    scales: np.ndarray | None = None
    accumulates: bool = False  # its result may stand as the first operand of more taps
    finishes: list[tuple[int, np.ndarray]] = field(default_factory=list)

    @property
    def products_per_tap(self) -> int:
        across = 1 if self.sources is None else self.sources.shape[1]
        return self.positions * across * self.inner * self.channels


class Column(NamedTuple):
    series: "Series"
    lag: int  # ticks before the window's newest, or for an operand before its reader's


@dataclass(eq=False, slots=True)
class Series:
    pitch: int
    size: int
    recipe: Recipe | None = None  # None for the ticks and for constants
    taps: tuple[int, ...] = ()
    operands: tuple[Column, ...] = ()
    constant: np.ndarray | None = None
    slack: int = -1  # the least lag at which an answer depends on it; -1 if none does
    reach: int = -1  # and the greatest


Term = tuple[int, Column]  # of a sum: a tap, and what it reads


def padded(rows: np.ndarray) -> np.ndarray:
    """A copy whose last axis fills whole vectors."""
    length = rows.shape[-1]
    wide = np.zeros((*rows.shape[:-1], whole_vectors(length * rows.itemsize) // rows.itemsize), rows.dtype)
    wide[..., :length] = rows
    return wide


def constant(rows: np.ndarray) -> Column:
    """From (positions, channels). A single position serves all."""
    wide = padded(rows)
    return Column(Series(wide[0].nbytes if len(wide) > 1 else 0, wide.nbytes, constant=wide), 0)


def _seen_from(lag: int, columns: Sequence[Column]) -> tuple[Column, ...]:
    return tuple([Column(series, own - lag if series.constant is None else 0) for series, own in columns])


class SeriesSet:
    """Every distinct series, each after those that it reads."""

    def __init__(self) -> None:
        self._known: dict[object, Series] = {}

    def column(
        self, recipe: Recipe, operands: Sequence[Column], taps: tuple[int, ...] = (), lag: int | None = None
    ) -> Column:
        """Computed as soon as its newest operand exists, or at the later `lag`."""
        if lag is None:
            lag = min([own for series, own in operands if series.constant is None], default=0)
        relative = _seen_from(lag, operands)
        key = (recipe, taps, relative)
        if key not in self._known:
            self._known[key] = Series(recipe.pitch, recipe.positions * recipe.pitch, recipe, taps, relative)
        return Column(self._known[key], lag)

    def demanded(self, results: Sequence[Series]) -> list[Series]:
        """The series that `results` need, with their slack, and with all that can leave the answer moved out."""
        known = list(self._known.values())
        _mark_demand(known, results)
        needed = [piece for series in known if series.slack >= 0 for piece in _split(series)]
        _mark_demand(needed, results)
        return needed


def _mark_demand(ordered: list[Series], results: Sequence[Series]) -> None:
    for series in ordered:
        series.slack = series.reach = 0 if series in results else -1
    for reader in reversed(ordered):
        if reader.slack >= 0:
            for series, lag in reader.operands:
                series.slack = reader.slack + lag if series.slack < 0 else min(series.slack, reader.slack + lag)
                series.reach = max(series.reach, reader.reach + lag)


def _split(series: Series) -> list[Series]:
    """Leaves a sum in the answer with its newest taps. Earlier ticks sum the others, a piece each."""
    recipe = series.recipe
    if series.slack or recipe is None or not recipe.accumulates:
        return [series]
    terms = sorted(zip(series.taps, series.operands[1:], strict=True), key=lambda term: term[1].lag)
    unfinished, pieces, total = replace(recipe, finishes=[]), [], series.operands[0]
    per_piece = max(1, PIECE_BYTES * recipe.positions // (4 * recipe.products_per_tap))
    for lag, part in reversed(_parts([term for term in terms if term[1].lag], per_piece, series.size)):
        taps, columns = zip(*sorted(part), strict=True)
        pieces.append(Series(series.pitch, series.size, unfinished, taps, _seen_from(lag, [total, *columns])))
        total = Column(pieces[-1], lag)
    newest = [term for term in terms if not term[1].lag]
    series.taps, series.operands = tuple(tap for tap, _ in newest), (total, *(column for _, column in newest))
    return [*pieces, series]


def _parts(terms: list[Term], per_piece: int, size: int) -> list[tuple[int, list[Term]]]:
    """The terms of a sum of `size` bytes in parts, each with the lag at which to add it. Newest first."""
    # A column that only one window reads, like a recurrent output, would wait in a ring as deep as its lag.
    # Added at once, it leaves only a running sum, and a stream's memory grows with T and not with T².
    soon = -(-len(terms) // per_piece)
    own = {tap: column for tap, column in terms if column.series.slack == column.series.reach and column.lag > soon}
    waiting = sum(column.lag * column.series.size for column in own.values())
    if waiting <= size * (len(own) + max((column.lag for column in own.values()), default=0)):
        own = {}
    shared = [term for term in terms if term[0] not in own]
    parts = [shared[start : start + per_piece] for start in range(0, len(shared), per_piece)]
    late = [(min(index + 1, part[0][1].lag), part) for index, part in enumerate(parts)]
    return late + [(column.lag, [(tap, column)]) for tap, column in own.items()]
