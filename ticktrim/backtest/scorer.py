"""One file after another through a model, with the server's rules for symbols, breaks and flags."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ticktrim.engine.model import Model
from ticktrim.engine.scoring import Report, push_runs
from ticktrim.engine.stream import Stream
from ticktrim.flags import BURNING_IN, OUT_OF_RANGE, RESTARTED, lasting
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

    rows: np.ndarray  # those that the next signal's window holds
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
        self._streams: dict[str, Stream] = {}  # by symbol, if the model carries state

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

        if self._model.signature.carried:
            runs = self._runs_by_stream(ticks, continues=lengths > 0)
            signals, is_burning_in = push_runs(runs, self._model.signature, ticks.rows, self._threads, report)
            flags[is_burning_in] |= BURNING_IN
        else:
            signals = self._model.score_runs(rows, starts, self._threads, report)[is_own]
        if self._ranges:
            far_by_run = np.split(self._ranges.are_far(rows), starts[1:])
            is_flagged = np.concatenate([lasting(far, self._window) for far in far_by_run])
            flags[is_flagged[is_own]] |= OUT_OF_RANGE
        return Scored(ticks, signals, flags)

    def _runs_by_stream(self, ticks: Ticks, continues: np.ndarray) -> dict[Stream, list[range]]:
        """A run that continues an earlier one gets its stream, with the state that it carries."""
        runs: dict[Stream, list[range]] = {}
        for run, is_continued in zip(ticks.runs, continues, strict=True):
            if not is_continued:
                self._streams[run.symbol] = self._model.stream()
            runs.setdefault(self._streams[run.symbol], []).append(range(run.start, run.stop))
        return runs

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
        kept = self._window if self._model.signature.carried else self._window - 1  # never none, if state is carried
        newest = np.concatenate([history, ticks.rows[max(run.start, run.stop - kept) : run.stop]])
        self._tails[run.symbol] = _Tail(newest[max(len(newest) - kept, 0) :], int(ticks.times_ns[run.stop - 1]))
        return follows_break, history
