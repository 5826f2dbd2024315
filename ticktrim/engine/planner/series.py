"""A window's columns as series over ticks.

A *column* is one time step of one layer's value. A *series* gains one column with every tick, and each
column of a window is some series as it stood `lag` ticks ago. For a window of 4 and a convolution of 2 taps:

    x = [ticks at lag 3, ticks at lag 2, ticks at lag 1, ticks at lag 0]
    y = [s at lag 2, s at lag 1, s at lag 0],  where s[t] = w0·ticks[t − 1] + w1·ticks[t]

The three columns of y are computed alike, so they are one series, and cost one computation per tick. A column
that padding, a position embedding or a recurrent state ties to the window's edge is a series of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ticktrim.engine.kernels.tables import Kernel, ceil_div, whole_vectors

PIECE_BYTES = 2**19  # of weights in one partial sum: a few microseconds, so that slices stay short


@dataclass(eq=False)
class Op:
    """How a kernel computes a column from its operands: the first, and then one for each tap in time."""

    kernel: Kernel
    layer: int  # its layer's position in the network
    positions: int  # across the book
    channels: int
    pitch: int  # bytes from one position to the next
    variant: int = 0
    is_float64: bool = False
    inner: int = 1  # channels that a product reads from each segment
    sources: np.ndarray | None = None  # (positions, segments per tap): the position read, or -1 for `padding`
    padding: "Series | None" = None
    join_targets: np.ndarray | None = None  # (taps, 2): each tap's offset in the output, and its size
    weights: np.ndarray | None = None
    weight_rows: int = 0
    scales: np.ndarray | None = None
    unweighted_products: int = 0  # in one column, multiplications of one operand by another
    is_splittable: bool = False  # its result for some taps may stand as the first operand for the others
    epilogue: list[tuple[str, np.ndarray]] = field(default_factory=list)  # functions, with their parameters

    @property
    def segments_per_tap(self) -> int:
        return 1 if self.sources is None else self.sources.shape[1]

    @property
    def products_per_tap(self) -> int:
        return self.positions * self.segments_per_tap * self.inner * self.channels


class Column(NamedTuple):
    """A series as it stood `lag` ticks before the window's newest, or for an operand before its reader's tick."""

    series: "Series"
    lag: int


@dataclass(eq=False, slots=True)
class Series:
    """The ticks themselves, a constant, or what an op computes from other series at every tick."""

    pitch: int  # bytes from one position to the next
    size: int  # of a column, in bytes
    op: Op | None = None
    taps: tuple[int, ...] = ()  # which of the op's taps each operand after the first is for
    operands: tuple[Column, ...] = ()
    constant: np.ndarray | None = None
    first_column: np.ndarray | None = None  # of carried state: what it holds before the first tick
    # The least and the greatest lag at which an answer depends on it. `SeriesSet.needed_for` sets them.
    slack: int = 0
    reach: int = 0

    @property
    def products(self) -> int:
        """The multiplications in one column's matrix products."""
        if self.op is None:
            return 0
        if self.op.weights is None:
            return self.op.unweighted_products
        return self.op.products_per_tap * len(self.taps)


def padded(rows: np.ndarray) -> np.ndarray:
    """A copy whose last axis fills whole vectors."""
    length = rows.shape[-1]
    wide_length = whole_vectors(length * rows.itemsize) // rows.itemsize
    wide = np.zeros((*rows.shape[:-1], wide_length), rows.dtype)
    wide[..., :length] = rows
    return wide


def constant(rows: np.ndarray) -> Column:
    """From (positions, channels). A single position serves all."""
    wide = padded(rows)
    pitch = wide[0].nbytes if len(wide) > 1 else 0
    return Column(Series(pitch, wide.nbytes, constant=wide), 0)


def _relative_to(lag: int, columns: Sequence[Column]) -> tuple[Column, ...]:
    """The columns as the operands of a reader that is computed at `lag`."""
    return tuple([Column(series, own - lag if series.constant is None else 0) for series, own in columns])


class SeriesSet:
    """Every distinct series, each after those that it reads."""

    def __init__(self) -> None:
        self._known: dict[object, Series] = {}

    def column(self, op: Op, operands: Sequence[Column], taps: tuple[int, ...] = (), lag: int | None = None) -> Column:
        """The op's result on these operands: computed as soon as the newest of them exists, or later, at `lag`."""
        if lag is None:
            lag = min([own for series, own in operands if series.constant is None], default=0)
        relative = _relative_to(lag, operands)
        key = (op, taps, relative)
        if key not in self._known:
            self._known[key] = Series(op.pitch, op.positions * op.pitch, op, taps, relative)
        return Column(self._known[key], lag)

    def close_loop(self, series: Series, op: Op, operands: Sequence[Column], taps: tuple[int, ...]) -> Column:
        """Defines a series whose previous column these operands already read, as carried state does."""
        series.op = op
        series.taps = taps
        series.operands = _relative_to(0, operands)
        self._known[series] = series
        return Column(series, 0)

    def needed_for(self, results: Sequence[Series]) -> list[Series]:
        """The series that `results` need, with their slack and reach. Sums are split so that answers wait least."""
        needed = _mark_needed(list(self._known.values()), results)
        return _mark_needed([piece for series in needed for piece in _split(series)], results)


def _mark_needed(ordered: list[Series], results: Sequence[Series]) -> list[Series]:
    """Those that `results` depend on, with their slack and reach set."""
    needed = set(results)
    for result in results:
        result.slack = result.reach = 0
    for reader in reversed(ordered):
        if reader not in needed:
            continue
        for series, lag in reader.operands:
            if series in needed:
                series.slack = min(series.slack, reader.slack + lag)
                series.reach = max(series.reach, reader.reach + lag)
            else:
                needed.add(series)
                series.slack = reader.slack + lag
                series.reach = reader.reach + lag
    return [series for series in ordered if series in needed]


class _Term(NamedTuple):
    """One term of a sum: a tap's weights times a column."""

    tap: int
    column: Column


class _Piece(NamedTuple):
    """Terms that are added to a running sum together, `lag` ticks before the answer."""

    lag: int
    terms: list[_Term]


def _split(series: Series) -> list[Series]:
    """y[t] = w0·x[t] + Σ wk·x[t − k]. Only w0·x[t] waits for the new tick; the sum is computed ahead, in pieces.

    Returns a series for each piece, and then this one, which now adds the newest terms to the last piece.
    """
    op = series.op
    if series.slack > 0 or op is None or not op.is_splittable:
        return [series]
    total, *columns = series.operands
    terms = [_Term(tap, column) for tap, column in zip(series.taps, columns, strict=True)]
    newest = [term for term in terms if term.column.lag == 0]
    older = sorted([term for term in terms if term.column.lag > 0], key=lambda term: term.column.lag)

    partial_op = replace(op, epilogue=[])
    weight_bytes_per_tap = 4 * op.products_per_tap // op.positions
    partial_sums = []
    for piece in reversed(_pieces(older, max(1, PIECE_BYTES // weight_bytes_per_tap), series.size)):
        taps, operands = zip(*sorted(piece.terms), strict=True)
        partial_sum = Series(series.pitch, series.size, partial_op, taps, _relative_to(piece.lag, [total, *operands]))
        partial_sums.append(partial_sum)
        total = Column(partial_sum, piece.lag)
    series.taps = tuple(term.tap for term in newest)
    series.operands = (total, *(term.column for term in newest))
    return [*partial_sums, series]


def _pieces(terms: list[_Term], per_piece: int, sum_size: int) -> list[_Piece]:
    """Groups the terms of a sum of `sum_size` bytes. Terms and pieces both come newest first."""
    at_once = _added_at_once(terms, ceil_div(len(terms), per_piece), sum_size)
    others = [term for term in terms if term.tap not in at_once]
    pieces = []
    for index, start in enumerate(range(0, len(others), per_piece)):
        group = others[start : start + per_piece]
        # One piece a tick, as late as possible, and never before its newest column exists.
        pieces.append(_Piece(min(index + 1, group[0].column.lag), group))
    return pieces + [_Piece(term.column.lag, [term]) for term in at_once.values()]


def _added_at_once(terms: list[_Term], piece_count: int, sum_size: int) -> dict[int, _Term]:
    """By tap, the terms to add on the tick that computes their column, if that makes the state smaller.

    A column that only one window reads, like a recurrent layer's output, would wait in a ring as deep as its
    lag. Added at once, it leaves only a running sum, and the state grows with T and not with T².
    """
    read_once = [term for term in terms if term.column.series.slack == term.column.series.reach]
    early = [term for term in read_once if term.column.lag > piece_count]
    ring_bytes = sum(term.column.lag * term.column.series.size for term in early)
    running_sum_bytes = sum_size * (len(early) + max((term.column.lag for term in early), default=0))
    return {term.tap: term for term in early} if ring_bytes > running_sum_bytes else {}
