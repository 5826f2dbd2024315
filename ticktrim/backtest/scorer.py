"""One file after another through a model, with the server's rules for symbols, breaks and flags."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ticktrim.engine.model import Model
from ticktrim.engine.scoring import Report
from ticktrim.flags import OUT_OF_RANGE, RESTARTED, lasting
from ticktrim.market.ticks import Run, Ticks
from ticktrim.runtime.ranges import InputRanges
from ticktrim.tick_rules import is_break, longest_pause_ns


@dataclass(frozen=True)
class Scored:
    """A file's ticks, with a signal and flags for each. A signal is NaN where the server would have given none."""

    ticks: Ticks
    signals: np.ndarray
    flags: np.ndarray


class _Tail(NamedTuple):
    """How a symbol's latest run ended."""

    rows: np.ndarray  # up to T − 1
    time_ns: int


class Scorer:
    """Remembers each symbol's last ticks, since to a server the end of a file is no break."""

    def __init__(self, model: Model, threads: int | None) -> None:
        self._model = model
        manifest = model.manifest
        self._ranges = InputRanges(manifest.input_low, manifest.input_high) if manifest else None
        self._threads = threads
        self._window = model.signature.window
        self._tails: dict[str, _Tail] = {}

    def score(self, ticks: Ticks, report: Report) -> Scored:
        """`ticks` are as from `Ticks.for_model`."""
        flags = np.zeros(len(ticks), np.uint8)
        histories = []  # for each run, the rows of earlier files that are still in its window
        for run in ticks.runs:
            follows_break, history = self._follow(ticks, run)
            flags[run.start] = RESTARTED if follows_break else 0
            histories.append(history)

        lengths = np.array([len(history) for history in histories])
        own_starts = np.array([run.start for run in ticks.runs])
        starts = (own_starts + lengths.cumsum() - lengths).tolist()
        rows = ticks.rows
        is_own = np.insert(np.ones(len(rows), bool), own_starts.repeat(lengths), False)
        if lengths.any():
            rows = np.insert(rows, own_starts.repeat(lengths), np.concatenate(histories), axis=0)

        signals = self._model.score_runs(rows, starts, self._threads, report)[is_own]
        if self._ranges:
            far_by_run = np.split(self._ranges.are_far(rows), starts[1:])
            is_flagged = np.concatenate([lasting(far, self._window) for far in far_by_run])
            flags[is_flagged[is_own]] |= OUT_OF_RANGE
        return Scored(ticks, signals, flags)

    def _follow(self, ticks: Ticks, run: Run) -> tuple[bool, np.ndarray]:
        """Whether a trading break comes before the run, and the rows that it continues from."""
        history = ticks.rows[:0]
        tail = self._tails.pop(run.symbol, None)
        if ticks.times_ns is None:  # nothing then says that one file follows another
            return False, history
        follows_break = False
        if tail:
            first_ns = int(ticks.times_ns[run.start])
            follows_break = is_break(tail.time_ns, first_ns, longest_pause_ns(ticks.break_s))
            has_own_runs = "run" in ticks.roles.values()
            if not follows_break and not has_own_runs and first_ns >= tail.time_ns:
                history = tail.rows
        kept = self._window - 1
        newest = np.concatenate([history, ticks.rows[max(run.start, run.stop - kept) : run.stop]])
        self._tails[run.symbol] = _Tail(newest[max(len(newest) - kept, 0) :], int(ticks.times_ns[run.stop - 1]))
        return follows_break, history
