"""Market data in memory, whatever file it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from string import digits
from typing import NamedTuple

import numpy as np

from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning, Signature
from ticktrim.market import book
from ticktrim.market.labels import classify, moves
from ticktrim.market.layouts import CHOSEN_FEATURES, FEATURES, name_key
from ticktrim.tick_rules import BREAK_S, is_break, longest_pause_ns


class Run(NamedTuple):
    """Rows `start` to `stop`: consecutive ticks of one symbol."""

    symbol: str
    start: int
    stop: int


@dataclass(frozen=True)
class TickSchema:
    """What data must match, for a model whose ONNX file is not at hand, such as a server's. Fields as in Signature."""

    window: int
    features: int
    dtype: str
    signal_shape: tuple[int, ...]
    meaning: Meaning


@dataclass(frozen=True, eq=False)
class Ticks:
    """Rows of market data, with their symbols and, where the files have them, their times and labels."""

    rows: np.ndarray  # (n, F), contiguous; each series' rows lie together, oldest first
    names: tuple[str, ...]  # empty for a bare array
    series: tuple[Run, ...]  # one per file, symbol and value of a run column
    times_ns: np.ndarray | None = None  # (n,) int64
    labels: np.ndarray | None = None  # (n,) int8 class numbers, -1 where unknown
    horizon: int | None = None  # how many ticks ahead the labels look, where that is known
    break_s: float = BREAK_S
    order: np.ndarray | None = None  # the rows' indices in time order; None if they are in time order
    file_order: np.ndarray | None = None  # likewise for the order of a single file's own rows
    labels_by_horizon: Mapping[int, np.ndarray] = field(default_factory=dict)  # FI-2010 has five sets
    source: str = "the data"  # for messages
    layout: str = "array"
    notes: tuple[str, ...] = ()  # what the user should be told about how it was read
    targets: np.ndarray | None = None  # (n,) float64: the label column's own numbers, NaN where unknown
    roles: Mapping[str, str] = field(default_factory=dict)  # of each of the files' columns
    columns: Mapping[str, str] = field(default_factory=dict)  # the --columns choices that it was read with

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_book(self) -> bool:
        return book.is_book(self.names) and self.layout != CHOSEN_FEATURES.name

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        """The stretches that no window or label may leave: the series, cut at each trading break."""
        if self.times_ns is None:
            return self.series
        runs = []
        for symbol, start, stop in self.series:
            times_ns = self.times_ns[start:stop]
            breaks = is_break(times_ns[:-1], times_ns[1:], longest_pause_ns(self.break_s))
            cuts = (np.flatnonzero(breaks) + start + 1).tolist()
            runs += [Run(symbol, *edges) for edges in pairwise([start, *cuts, stop])]
        return tuple(runs)

    def labelled(self, horizon: int, threshold: float) -> "Ticks":
        """The same book, labelled by its own mid-prices."""
        labels = classify(moves(self.rows, self.runs, horizon), threshold)
        return replace(self, labels=labels, horizon=horizon)

    def for_model(self, signature: Signature | TickSchema) -> "Ticks":
        """The model's columns in its order and type, cut by its break rule and labelled as it was trained."""
        meaning = signature.meaning
        if meaning.break_s and self.break_s not in (BREAK_S, meaning.break_s):
            raise InputError(
                f"the model restarts its window after {meaning.break_s:g} s, and is served that way: leave out --break"
            )
        ticks = replace(self, break_s=meaning.break_s or self.break_s, horizon=meaning.horizon or self.horizon)
        columns = self._columns_for(signature)
        if meaning.horizon and meaning.threshold is not None and self.is_book:
            ticks = ticks.labelled(meaning.horizon, meaning.threshold)
        elif meaning.horizon and meaning.horizon in self.labels_by_horizon:
            ticks = replace(ticks, labels=self.labels_by_horizon[meaning.horizon])
        elif self.labels is not None and self.labels.max() >= max(signature.signal_shape[-1:], default=1) > 1:
            ticks = replace(ticks, labels=None)  # they have more classes than the model

        rows = self.rows if columns == list(range(self.rows.shape[1])) else self.rows.take(columns, axis=1)
        with np.errstate(over="raise"):
            try:
                rows = rows.astype(signature.dtype, copy=False)
            except FloatingPointError:
                raise InputError(
                    f"{self.source} has values too large for the model's {signature.dtype} input: "
                    "give the features that it was trained on"
                ) from None
        return replace(ticks, rows=rows, names=meaning.inputs or self.names)

    def _columns_for(self, signature: Signature | TickSchema) -> list[int]:
        inputs = signature.meaning.inputs
        features = signature.features
        width = self.rows.shape[1]
        has = f"{self.source} has {width} columns" + (f" ({abridged(self.names)})" if self.names else "")
        takes = f"the model takes {features}" + (f" ({abridged(inputs)})" if inputs else "")
        if not inputs or not self.names:
            if features != width == signature.window:
                raise InputError(
                    f"{has} but {takes} over {width} ticks: if its axes are the other way round, record its "
                    "layout in its metadata; otherwise give the features that it was trained on"
                )
            if width != features or "ask_quoted_1" in self.names:  # only `train` makes models for that row
                raise InputError(
                    f"{has} but {takes}: give the features that it was trained on, or pick them with --features"
                )
            if self.layout == FEATURES.name and book.is_book(inputs):
                raise InputError(
                    f"{has} with no header, and their values do not fit a book, but {takes}: name them in a "
                    "header, or confirm that they are in the model's order with --columns '*=feature'"
                )
            if self.layout == FEATURES.name and _misnumbered(self.names):
                raise InputError(
                    f"{has}, out of their numbers' order, and the model does not name its inputs: put them in "
                    "the order that it was trained on, or confirm this one with --columns '*=feature'"
                )
            return list(range(width))
        positions = {name_key(name): position for position, name in enumerate(self.names)}
        missing = [name for name in inputs if name_key(name) not in positions]
        if missing:
            raise InputError(
                f"{has} but {takes}, and {abridged(missing)} cannot be found: give the kind of data that "
                "it was trained on, or rename columns with --columns THEIRS=OURS"
            )
        return [positions[name_key(name)] for name in inputs]


def _misnumbered(names: Sequence[str]) -> bool:
    """Whether f0, f1, f2 and so on have been shuffled, as sorting them alphabetically does."""
    stems = {name.rstrip(digits) for name in names}
    if len(stems) != 1 or stems & set(names):
        return False
    numbers = [int(name[len(name.rstrip(digits)) :]) for name in names]
    return numbers != sorted(numbers)


def abridged(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 6 else [*names[:4], "...", names[-1]])
