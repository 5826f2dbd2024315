"""One served model: its symbols, the one road from a tick to its signal, and the work between ticks."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from ticktrim.arrays import as_numbers
from ticktrim.bundle.manifest import Calls
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.stream import SLICE_US
from ticktrim.errors import InputError
from ticktrim.flags import GAP, OUT_OF_RANGE, RESTARTED, gap_lasts
from ticktrim.graph.signature import Meaning, Signature
from ticktrim.runtime.counters import Counters
from ticktrim.runtime.limits import Limits, Refusal
from ticktrim.runtime.ranges import InputRanges
from ticktrim.runtime.recording.recorder import Recorder
from ticktrim.runtime.scheduler import Scheduler
from ticktrim.runtime.sequences import Sequences
from ticktrim.runtime.swap import Swap
from ticktrim.runtime.symbol import Symbol
from ticktrim.tick_rules import (
    BREAK_S,
    HeldTick,
    hold_or_restart,
    is_gap,
    is_live_break,
    is_repeat,
    longest_pause_ns,
    rows_after_gap,
)

LONGEST_REBUILD_S = 10.0  # after a swap; whatever is left by then is the loop's ordinary work


class Runtime:
    """One thread makes it and calls it: `push` or `predict` for each tick, and `work` whenever no tick is waiting.

    Rows come as the bytes in which they travel: float64 if `doubles`, and float32 otherwise.
    """

    def __init__(
        self,
        model: Model,
        limits: Limits,
        slice_us: float = SLICE_US,
        clock: Callable[[], float] = time.monotonic,
        break_s: float | None = BREAK_S,
        recorder: Recorder | None = None,
    ) -> None:
        """`break_s` is the trading break for a model that states none. With None, no pause is one."""
        self.name = model.name
        self.limits = limits
        self.budget_us: float | None = None
        self.counters = Counters(limits.max_age_s)
        self.symbols: dict[Symbol, None] = {}  # an ordered set
        self.sequences = Sequences(self.open_symbol, self.close_symbol, clock)
        self.recorder = recorder
        self._clock = clock
        self._default_break_s = break_s
        self.scheduler = Scheduler(slice_us)
        self._ranges: InputRanges | None = None
        self._swap: Swap | None = None  # whose model does not answer yet
        self._last_swap: Swap | None = None  # whose model answers, while symbols have yet to move to it
        self._unmoved: dict[Symbol, None] = {}  # whose streams are an earlier model's
        self._rebuild_ends_s = -math.inf
        self._newest: Symbol | tuple[bytes, bool] | None = None  # a whole window is its values and `doubles`
        self._newest_call: Calls = "stream"
        self._answered: Symbol | None = None  # the newest symbol to be pushed, until its window next changes
        self._answer: bytes | None = None  # and its signal
        self._adopt(model)

    # Ticks

    def push(
        self, symbol: Symbol, row: bytes, doubles: bool, sequence: int, event_time_ns: int, expired: bool = False
    ) -> bytes | None:
        """The float32 signal for one whole row. Sets `symbol.flags`.

        There is none while the window fills, and none for an `expired` tick, which only enters the window.
        """
        if symbol.outdated:
            self._update(symbol)
        flags = 0
        if symbol.sequence and (sequence != symbol.sequence + 1 or symbol.held):
            flags = self._admit(symbol, row, doubles, sequence, event_time_ns)
        if event_time_ns and is_live_break(symbol.event_time_ns, event_time_ns, self._longest_pause_ns):
            self._replace_window(symbol, self.checked_rows(row, doubles)[:0])  # a refused tick must restart nothing
            flags |= RESTARTED
        failure = None
        try:
            if expired or symbol.rebuilding:
                signal = symbol.push_lazily(row, doubles, expired, self._spare, self.model.signature)
            else:
                signal = symbol.stream.push_bytes(row, doubles)
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None
        except SignalError as error:  # the tick has entered the window all the same
            signal = None
            failure = str(error)
        if self._ranges is not None and self._ranges.last_far(row, doubles):
            symbol.far_left = self._window
        if flags or symbol.filling or symbol.gap_left or symbol.far_left:
            flags = symbol.next_flags(flags, self._window, answered=signal is not None)
            if flags:
                self.counters.count_flags(flags)
        symbol.sequence = sequence
        symbol.event_time_ns = event_time_ns
        symbol.flags = flags
        self._newest = self._answered = symbol
        self._newest_call = "stream"
        self._answer = signal
        self._changed(symbol)
        if failure:
            self._note_failure(symbol, row)
            raise Refusal("signal_not_finite", failure)
        return signal

    def _note_failure(self, symbol: Symbol, row: bytes) -> None:
        """After a signal that is not finite, a model with carried state begins again."""
        symbol.restarts += 1
        symbol.filling = True
        self.record(symbol, row, None)
        if self.recorder is not None and self.model.signature.carried:
            self.recorder.end_run(symbol)

    def _admit(self, symbol: Symbol, row: bytes, doubles: bool, sequence: int, event_time_ns: int) -> int:
        """For a tick whose number is not simply the next: refuses it, or returns the flags that it causes."""
        flags = 0
        if symbol.held or is_repeat(symbol.sequence, sequence):
            flags = self._hold_or_restart(symbol, row, doubles, sequence, event_time_ns)
        return flags | GAP if is_gap(symbol.sequence, sequence) else flags

    def record(self, symbol: Symbol, row: bytes, signal: bytes | None) -> None:
        """Call it after each `push` that returns, once `symbol.flags` are all that the reply has."""
        if self.recorder is not None:
            self.recorder.add(symbol, row, signal or b"")

    def _hold_or_restart(self, symbol: Symbol, row: bytes, doubles: bool, sequence: int, event_time_ns: int) -> int:
        """Refuses a repeat, unless it shows that the feed has restarted. Returns the flag `RESTARTED` or no flag."""
        checked = self.checked_rows(row, doubles)
        held = symbol.held
        restarts = hold_or_restart(
            held,
            HeldTick(checked.tobytes(), sequence, event_time_ns),
            symbol.sequence,
            symbol.event_time_ns,
            lambda: [each.tobytes() for each in symbol.stream.ticks()],
            self._window,
            self._longest_pause_ns,
        )
        if not restarts:
            symbol.check_order(sequence)
            return 0
        rows = np.frombuffer(b"".join(each.row for each in held), checked.dtype).reshape(-1, checked.size)
        self._replace_window(symbol, rows, rows_after_gap([each.sequence for each in held]))
        _, symbol.sequence, symbol.event_time_ns = held[-1] if held else (b"", 0, 0)
        held.clear()
        return RESTARTED

    def predict(self, window: bytes, doubles: bool, model: Model) -> tuple[bytes, int]:
        """The float32 signal for one whole window, and its flags.

        The caller names the model, so that all of a batch is answered by the one that was in service at its start.
        """
        try:
            signal = model.predict_bytes(window, doubles)
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None
        except SignalError as error:
            raise Refusal("signal_not_finite", str(error)) from None
        self._newest = (window, doubles)
        self._newest_call = "window"
        if self._ranges is not None and self._ranges.last_far(window, doubles):
            self.counters.count_flags(OUT_OF_RANGE)
            return signal, OUT_OF_RANGE
        return signal, 0

    def prime(
        self, symbol: Symbol, rows: np.ndarray, sequence: int, event_time_ns: int, after_gap: int | None = None
    ) -> None:
        """Replaces a symbol's window. `sequence` and `event_time_ns` are those of the last row.

        If ticks are missing from this history, `after_gap` says how many rows came after the last such place.
        """
        if symbol.outdated:
            self._update(symbol)
        self._replace_window(symbol, rows[-self._window :], after_gap)
        symbol.sequence = sequence
        symbol.event_time_ns = event_time_ns
        symbol.held.clear()
        self.counters.actions["prime"] += 1
        self._changed(symbol)

    def _replace_window(self, symbol: Symbol, rows: np.ndarray, after_gap: int | None = None) -> None:
        symbol.stream.prime(rows)
        symbol.restarts += 1
        symbol.rebuilding = True
        symbol.filling = True
        if self.recorder is not None:
            self.recorder.end_run(symbol)
        symbol.gap_left = 0 if after_gap is None else max(0, gap_lasts(self._window) - after_gap)
        symbol.far_left = self._far_left(rows)
        self._answered = None

    def _far_left(self, rows: np.ndarray) -> int:
        """How many more signals the last far tick among a window's rows will flag."""
        number = self._ranges.last_far(rows.tobytes(), rows.dtype == np.float64) if self._ranges else 0
        return self._window - 1 - (len(rows) - number) if number else 0

    def checked_rows(self, values: bytes, doubles: bool) -> np.ndarray:
        """Whole rows as the model takes them, or a refusal."""
        signature = self.model.signature
        given = np.frombuffer(values, np.float64 if doubles else np.float32).reshape(-1, signature.features)
        try:
            return as_numbers(given, np.dtype(signature.dtype), given.shape, "the input", signature.missing)
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None

    def _changed(self, symbol: Symbol) -> None:
        self.scheduler.add(symbol.stream)
        if self._swap is not None:
            self._swap.follow(symbol)

    def sample_window(self) -> np.ndarray | None:
        """A copy of the newest full window, unless it has been sampled already."""
        newest = self._newest
        self._newest = None
        if isinstance(newest, Symbol):
            return newest.stream.ticks() if newest.stream.seen >= self.model.signature.window else None
        return None if newest is None else self.checked_rows(*newest).copy()

    def sample_answer(self) -> tuple[np.ndarray, bytes, Model] | None:
        """The newest streamed signal, with its window and its model, unless it has been sampled already."""
        symbol = self._answered
        self._answered = None
        return (symbol.stream.ticks(), self._answer, self.model) if symbol and self._answer else None

    # Symbols

    @property
    def symbol_bytes(self) -> int:
        """The memory that one symbol counts for. During a swap, that is the larger of the two models'."""
        return max(self.model.state_bytes, self._swap.model.state_bytes if self._swap else 0)

    @property
    def most_symbols(self) -> int:
        return min(self.limits.symbols, self.limits.state_bytes // self.symbol_bytes)

    def open_symbol(self, name: str = "") -> Symbol:
        if len(self.symbols) >= self.most_symbols:
            self.sequences.evict_one(self.limits.sequence_idle_s)
        if len(self.symbols) >= self.most_symbols:
            option = "--max-symbols" if self.most_symbols == self.limits.symbols else "--max-state-mb"
            raise Refusal(
                "limit", f"the server holds its limit of {len(self.symbols)} symbols: reset one, or raise {option}"
            )
        symbol = Symbol(self.model.stream(), name)
        self.symbols[symbol] = None
        if self._swap is not None:
            self._swap.follow(symbol)
        return symbol

    def close_symbol(self, symbol: Symbol) -> None:
        del self.symbols[symbol]
        self._unmoved.pop(symbol, None)
        if self.recorder is not None:
            self.recorder.end_run(symbol)
        self.scheduler.discard(symbol.stream)
        for swap in (self._swap, self._last_swap):
            if swap is not None:
                swap.forget(symbol)
        if self._newest is symbol:
            self._newest = None

    def _update(self, symbol: Symbol) -> None:
        """Moves an outdated symbol to the model in service, and judges its window by the ranges in force."""
        symbol.outdated = False
        if self._last_swap is not None and symbol in self._unmoved:
            del self._unmoved[symbol]
            symbol.stream = self._last_swap.take(symbol)
            symbol.restarts += 1
            symbol.rebuilding = True
            symbol.lone_answers = 0
            self._changed(symbol)
        symbol.far_left = self._far_left(symbol.stream.ticks())

    # Between ticks

    def work(self, away_s: float) -> bool:
        """Does one slice of catch-up and one of a swap, `away_s` after the last call. Returns whether work is left."""
        more = self.scheduler.run_slice()
        if self._swap is not None:
            self._advance(self._swap, away_s)
            return True
        if self._last_swap is not None:
            if self._unmoved:
                self._update(next(reversed(self._unmoved)))
            else:
                self._last_swap = None
            return True
        return more or (self.recorder is not None and self.recorder.send())

    @property
    def rebuilding(self) -> bool:
        """Whether a swap has left symbols whose answers cost a window's work, and so say little of the new model."""
        if not (self._unmoved or self.scheduler.rebuilding):
            self._rebuild_ends_s = -math.inf
        return self._clock() < self._rebuild_ends_s

    @property
    def backlog(self) -> int:
        """Ticks whose catch-up is not done, over all symbols."""
        return self.scheduler.backlog

    def touch(self) -> None:
        """Runs what an answer would, to keep it in the caches, and changes nothing."""
        self.model.touch(self._newest_call)
        if self._ranges is not None:
            self._ranges.last_far(self._zero_row, True)

    # Changing the model

    def set_budget(self, budget_us: float, calls: Calls = "stream") -> None:
        self.budget_us = budget_us
        self.counters.set_budget(budget_us, calls)

    def set_ranges(self, low: Sequence[float], high: Sequence[float]) -> None:
        self.check_ranges(low, high)
        self._ranges = InputRanges(low, high)
        for symbol in self.symbols:
            symbol.outdated = True

    def check_ranges(self, low: Sequence[float], high: Sequence[float]) -> None:
        if not len(low) == len(high) == self.model.signature.features:
            raise InputError("the bundle's input ranges do not fit its model: rerun compress")

    def check_signature(self, signature: Signature) -> None:
        """Refuses a model that clients could not take for the one in service."""
        if _as_clients_see(signature) != _as_clients_see(self.model.signature):
            raise InputError("the new model has other inputs or outputs: serve it as a new server")

    def check_model(self, model: Model) -> None:
        """`check_signature`, and what a manifest's signature may not say."""
        self.check_signature(model.signature)
        if self.model.signature.missing and not model.signature.missing:
            raise InputError("the new model takes no missing values, which clients may send: serve it as a new server")

    @property
    def swapping(self) -> bool:
        return self._swap is not None or self._last_swap is not None

    def begin_swap(self, model: Model) -> Future[None]:
        """Has `work` move every symbol to the warmed `model`. The future is done once that model answers.

        Cancelling the future before then changes nothing.
        """
        assert self._swap is None or self._swap.result.cancelled(), "one swap at a time"
        self.check_model(model)
        while len(self.symbols) * model.state_bytes > self.limits.state_bytes:
            if not self.sequences.evict_one(self.limits.sequence_idle_s):
                raise InputError("the new model's state for the open symbols does not fit: raise --max-state-mb")
        self._swap = Swap(model, self.symbols, self._clock)
        return self._swap.result

    def _advance(self, swap: Swap, away_s: float) -> None:
        try:
            if not swap.result.cancelled() and swap.advance(away_s):
                self._take_over(swap)
                swap.result.set_result(None)
        except Exception as error:  # whoever asked for the swap hears of it, and the old model serves on
            swap.result.set_exception(error)
        if swap.result.done():
            self._swap = None

    def _take_over(self, swap: Swap) -> None:
        """From now on the new model answers. Each symbol moves to it at its next tick, or earlier in `work`."""
        self._adopt(swap.model)
        self._last_swap = swap
        self._unmoved = dict(self.symbols)
        for symbol in self.symbols:
            symbol.outdated = True
        self.scheduler = Scheduler(self.scheduler.slice_us)
        self._rebuild_ends_s = self._clock() + LONGEST_REBUILD_S
        self._answered = None

    def _adopt(self, model: Model) -> None:
        self._spare = model.stream()  # for the answers of symbols that are being rebuilt
        self.model = model
        self.break_s = model.signature.meaning.break_s or self._default_break_s
        self._longest_pause_ns = longest_pause_ns(self.break_s)
        if self.recorder is not None:
            self.recorder.set_version(model.version)
        self._window = model.signature.window
        self._zero_row = np.zeros(model.signature.features).tobytes()


def warmed(model: bytes, name: str, calibration: np.ndarray | None = None) -> Model:
    """A model that its first tick will not wait for, checked on the `calibration` windows if there are any."""
    loaded = Model(model, name, calibration=calibration)
    loaded.warm()
    return loaded


def _as_clients_see(signature: Signature) -> Signature:
    return replace(signature, meaning=Meaning(signature.meaning.inputs, signature.meaning.outputs))
