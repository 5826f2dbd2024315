"""One served model: its symbols, the one road from a tick to its signal, and the work between ticks."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from ticktrim.arrays import as_numbers
from ticktrim.bundle.manifest import Calls
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.stream import SLICE_US, Stream
from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning, Signature
from ticktrim.runtime.counters import Counters
from ticktrim.runtime.limits import Limits, Refusal
from ticktrim.runtime.ranges import InputRanges
from ticktrim.runtime.scheduler import Scheduler
from ticktrim.runtime.sequences import Sequences
from ticktrim.runtime.swap import Swap
from ticktrim.runtime.symbol import GAP, OUT_OF_RANGE, RESTARTED, Symbol
from ticktrim.tick_rules import is_gap, is_live_break, longest_pause_ns


class Runtime:
    """One thread makes it and calls it: `push` or `predict` for each tick, and `work` whenever no tick is waiting.

    Rows come as the bytes in which they travel: float64 if `doubles`, and float32 otherwise.
    """

    def __init__(
        self, model: Model, limits: Limits, slice_us: float = SLICE_US, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.name = model.name
        self.limits = limits
        self.budget_us: float | None = None
        self.counters = Counters()
        self.symbols: dict[Symbol, None] = {}  # an ordered set
        self.sequences = Sequences(self.open_symbol, self.close_symbol, clock)
        self._scheduler = Scheduler(slice_us)
        self._ranges: InputRanges | None = None
        self._swap: Swap | None = None
        self._retired: list[Stream] = []  # the last model's streams, which are freed one at a time
        self._newest: Symbol | tuple[bytes, bool] | None = None  # a whole window is its values and `doubles`
        self._newest_call: Calls = "stream"
        self._adopt(model)

    # Ticks

    def push(self, symbol: Symbol, row: bytes, doubles: bool, sequence: int, event_time_ns: int) -> bytes | None:
        """The float32 signal for one whole row, or None while the window fills. Sets `symbol.flags`."""
        flags = 0
        if sequence != symbol.sequence + 1:
            symbol.check_order(sequence)
            if is_gap(symbol.sequence, sequence):
                flags = GAP
        if event_time_ns and is_live_break(symbol.event_time_ns, event_time_ns, self._longest_pause_ns):
            self.checked_rows(row, doubles)  # a refused tick must restart nothing
            symbol.stream.reset()
            symbol.restarts += 1
            flags |= RESTARTED
        failure = None
        try:
            signal = symbol.stream.push_bytes(row, doubles)
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None
        except SignalError as error:  # the tick has entered the window all the same
            failure = str(error)
        if self._ranges is not None and self._ranges.is_far(row, doubles):
            flags |= OUT_OF_RANGE
        if flags:
            self.counters.count_flags(flags)
        symbol.sequence = sequence
        symbol.event_time_ns = event_time_ns
        symbol.flags = flags
        self._newest = symbol
        self._newest_call = "stream"
        self._changed(symbol)
        if failure:
            raise Refusal("signal_not_finite", failure)
        return signal

    def predict(self, window: bytes, doubles: bool, model: Model) -> tuple[bytes, int]:
        """The float32 signal for one whole window, and the flags of its newest tick.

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
        if self._ranges is not None and self._ranges.is_far(window, doubles):
            self.counters.count_flags(OUT_OF_RANGE)
            return signal, OUT_OF_RANGE
        return signal, 0

    def prime(self, symbol: Symbol, rows: np.ndarray, sequence: int, event_time_ns: int) -> None:
        """Replaces a symbol's window. `sequence` and `event_time_ns` are those of the last row."""
        symbol.stream.prime(rows)
        symbol.sequence = sequence
        symbol.event_time_ns = event_time_ns
        symbol.restarts += 1
        self.counters.actions["prime"] += 1
        self._changed(symbol)

    def checked_rows(self, values: bytes, doubles: bool) -> np.ndarray:
        """Whole rows as the model takes them, or a refusal."""
        signature = self.model.signature
        given = np.frombuffer(values, np.float64 if doubles else np.float32).reshape(-1, signature.features)
        try:
            return as_numbers(given, np.dtype(signature.dtype), given.shape, "the input")
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None

    def _changed(self, symbol: Symbol) -> None:
        self._scheduler.add(symbol.stream)
        if self._swap is not None:
            self._swap.follow(symbol)

    def sample_window(self) -> np.ndarray | None:
        """A copy of the newest full window, unless it has been sampled already."""
        newest = self._newest
        self._newest = None
        if isinstance(newest, Symbol):
            return newest.stream.ticks() if newest.stream.seen >= self.model.signature.window else None
        return None if newest is None else self.checked_rows(*newest).copy()

    # Symbols

    @property
    def symbol_bytes(self) -> int:
        """The memory that one symbol counts for. During a swap, that is the larger of the two models'."""
        return max(self.model.state_bytes, self._swap.model.state_bytes if self._swap else 0)

    @property
    def most_symbols(self) -> int:
        return min(self.limits.symbols, self.limits.state_bytes // self.symbol_bytes)

    def open_symbol(self) -> Symbol:
        if len(self.symbols) >= self.most_symbols:
            self.sequences.evict_one(self.limits.sequence_idle_s)
        if len(self.symbols) >= self.most_symbols:
            option = "--max-symbols" if self.most_symbols == self.limits.symbols else "--max-state-mb"
            raise Refusal(
                "limit", f"the server holds its limit of {len(self.symbols)} symbols: reset one, or raise {option}"
            )
        symbol = Symbol(self.model.stream())
        self.symbols[symbol] = None
        if self._swap is not None:
            self._swap.follow(symbol)
        return symbol

    def close_symbol(self, symbol: Symbol) -> None:
        del self.symbols[symbol]
        self._scheduler.discard(symbol.stream)
        if self._swap is not None:
            self._swap.forget(symbol)
        if self._newest is symbol:
            self._newest = None

    # Between ticks

    def work(self, away_s: float) -> bool:
        """Does one slice of catch-up and one of a swap, `away_s` after the last call. Returns whether work is left."""
        more = self._scheduler.run_slice()
        if self._swap is not None:
            self._advance(self._swap, away_s)
            return True
        if self._retired:
            self._scheduler.discard(self._retired.pop())
            return True
        return more

    @property
    def backlog(self) -> int:
        """Ticks whose catch-up is not done, over all symbols."""
        return self._scheduler.backlog

    def touch(self) -> None:
        """Runs what an answer would, to keep it in the caches, and changes nothing."""
        self.model.touch(self._newest_call)
        if self._ranges is not None:
            self._ranges.is_far(self._zero_row, True)

    # Changing the model

    def set_budget(self, budget_us: float) -> None:
        self.budget_us = budget_us
        self.counters.set_budget(budget_us)

    def set_ranges(self, low: Sequence[float], high: Sequence[float]) -> None:
        self.check_ranges(low, high)
        self._ranges = InputRanges(low, high)

    def check_ranges(self, low: Sequence[float], high: Sequence[float]) -> None:
        if not len(low) == len(high) == self.model.signature.features:
            raise InputError("the bundle's input ranges do not fit its model: rerun compress")

    def check_signature(self, signature: Signature) -> None:
        """Refuses a model that clients could not take for the one in service."""
        if _as_clients_see(signature) != _as_clients_see(self.model.signature):
            raise InputError("the new model has other inputs or outputs: serve it as a new server")

    @property
    def swapping(self) -> bool:
        return self._swap is not None or bool(self._retired)

    def begin_swap(self, model: Model) -> Future[None]:
        """Has `work` move every symbol to the warmed `model`. The future is done once that model answers.

        Cancelling the future before then changes nothing.
        """
        assert self._swap is None or self._swap.result.cancelled(), "one swap at a time"
        self.check_signature(model.signature)
        while len(self.symbols) * model.state_bytes > self.limits.state_bytes:
            if not self.sequences.evict_one(self.limits.sequence_idle_s):
                raise InputError("the new model's state for the open symbols does not fit: raise --max-state-mb")
        self._swap = Swap(model, self.symbols)
        return self._swap.result

    def _advance(self, swap: Swap, away_s: float) -> None:
        try:
            if not swap.result.cancelled() and swap.advance(away_s):
                self._retired += swap.take_over()
                self._adopt(swap.model)
                swap.result.set_result(None)
        except Exception as error:  # whoever asked for the swap hears of it, and the old model serves on
            swap.result.set_exception(error)
        if swap.result.done():
            self._swap = None

    def _adopt(self, model: Model) -> None:
        self.model = model
        self._longest_pause_ns = longest_pause_ns(model.signature.meaning.break_s)
        self._zero_row = np.zeros(model.signature.features).tobytes()


def warmed(model: bytes, name: str) -> Model:
    """A model that its first tick will not wait for."""
    loaded = Model(model, name)
    loaded.warm()
    return loaded


def _as_clients_see(signature: Signature) -> Signature:
    return replace(signature, meaning=Meaning(signature.meaning.inputs, signature.meaning.outputs))
