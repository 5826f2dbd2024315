"""The state that every protocol shares, and the one road from a tick to its signal."""

import asyncio
import gc
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import monotonic, perf_counter_ns, time_ns

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric

from ticktrim.arrays import as_numbers
from ticktrim.bundle.manifest import Calls
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning, Signature
from ticktrim.runtime.counters import GAP, OUT_OF_RANGE, RESTARTED, Counters
from ticktrim.runtime.limits import Limits, Refusal
from ticktrim.runtime.ranges import Ranges
from ticktrim.runtime.scheduler import Scheduler
from ticktrim.runtime.swap import Rebuild
from ticktrim.runtime.symbol import Symbol
from ticktrim.server.background import BackgroundWork
from ticktrim.system import host
from ticktrim.wire import codec
from ticktrim.wire import signals_pb2 as pb

HEARTBEAT_S = 0.05


class Runtime:
    """Make it and use it on the serving loop."""

    def __init__(self, model: Model, limits: Limits, scheduler: Scheduler, stay_hot: bool = False) -> None:
        self.name = model.name
        self.limits = limits
        self.budget_us: float | None = None
        self.metrics = Counters()
        self.idle = BackgroundWork(scheduler, self.metrics, self._touch, stay_hot)
        self.symbols: dict[Symbol, None] = {}
        self.streams = 0
        self.writing = 0  # replies under way: a batch's, or one that its client has yet to make room for
        self.draining = False
        self.make_room: Callable[[], bool] = lambda: False  # frees one symbol, if any may go
        self.describe_control: Callable[[], pb.Control] | None = None
        self._scheduler = scheduler
        self._ranges: Ranges | None = None
        self._rebuild: Rebuild | None = None
        self._swapping = asyncio.Lock()
        self._newest: Symbol | tuple[bytes, bool] | None = None  # a window is its values and `doubles`
        self._calls: Calls = "stream"  # the newest call's kind
        self._state_bytes: int = 0  # per symbol
        self._adopt(model)
        self.registry = CollectorRegistry()
        for collector in (self, self.metrics, ProcessCollector(registry=None)):
            self.registry.register(collector)

    # Ticks

    def push(self, symbol: Symbol, row: bytes, doubles: bool, sequence: int, event_time_ns: int) -> bytes | None:
        """The float32 signal for one whole row, or None while the window fills. Sets `symbol.flags`."""
        flags, stream, overflow = 0, symbol.stream, None
        if symbol.sequence and sequence != symbol.sequence + 1:
            symbol.check_order(sequence)
            flags = GAP
        try:
            if event_time_ns and symbol.event_time_ns and abs(event_time_ns - symbol.event_time_ns) > self._break_ns:
                self.rows(row, doubles)  # a refused tick must restart nothing
                stream.reset()
                symbol.restarts += 1
                flags |= RESTARTED
            signal = stream.push_bytes(row, doubles)
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None
        except SignalError as error:
            overflow = str(error)
        if self._ranges is not None and self._ranges.is_far(row, doubles):
            flags |= OUT_OF_RANGE
        if flags:
            self.metrics.count_flags(flags)
        symbol.sequence, symbol.event_time_ns, symbol.flags = sequence, event_time_ns, flags
        self._newest, self._calls = symbol, "stream"
        self._scheduler.add(stream)
        if self._rebuild is not None:
            self._rebuild.stale[symbol] = None
        if overflow:
            raise Refusal("signal_not_finite", overflow)
        return signal

    def predict(self, window: bytes, doubles: bool, model: Model) -> tuple[bytes, int]:
        """The float32 signal for one whole window, and the flags of its newest tick."""
        try:
            signal = model.predict_bytes(window, doubles)
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None
        except SignalError as error:
            raise Refusal("signal_not_finite", str(error)) from None
        self._newest, self._calls = (window, doubles), "window"
        if self._ranges is not None and self._ranges.is_far(window, doubles):
            self.metrics.count_flags(OUT_OF_RANGE)
            return signal, OUT_OF_RANGE
        return signal, 0

    def rows(self, values: bytes, doubles: bool) -> np.ndarray:
        """Whole rows as the model takes them, or a refusal."""
        signature = self.model.signature
        given = np.frombuffer(values, np.float64 if doubles else np.float32).reshape(-1, signature.features)
        try:
            return as_numbers(given, np.dtype(signature.dtype), given.shape, "the input")
        except InputError as error:
            raise Refusal("not_finite", str(error)) from None

    def prime(self, symbol: Symbol, rows: np.ndarray, sequence: int, event_time_ns: int) -> None:
        symbol.stream.prime(rows)
        symbol.sequence, symbol.event_time_ns = sequence, event_time_ns
        symbol.restarts += 1
        self.metrics.actions["prime"] += 1
        self._scheduler.add(symbol.stream)
        if self._rebuild is not None:
            self._rebuild.stale[symbol] = None

    def answered(self, received_ns: int, send_time_ns: int) -> int:
        """Counts a tick whose reply is ready, and returns its tick latency."""
        metrics = self.metrics
        metrics.ticks += 1
        if send_time_ns:
            metrics.age.observe(max(0, time_ns() - send_time_ns))  # the client's clock may run ahead
        latency_ns = perf_counter_ns() - received_ns
        metrics.latency.observe(latency_ns)
        return latency_ns

    # Room

    @property
    def most_symbols(self) -> int:
        return min(self.limits.symbols, self.limits.state_bytes // self._state_bytes)

    def open_symbol(self, head: bytes = b"") -> Symbol:
        if len(self.symbols) >= self.most_symbols:
            self.make_room()
        if len(self.symbols) >= self.most_symbols:
            option = "--max-symbols" if self.most_symbols == self.limits.symbols else "--max-state-mb"
            raise Refusal(
                "limit", f"the server holds its limit of {len(self.symbols)} symbols: reset one, or raise {option}"
            )
        symbol = Symbol(self.model.stream(), head)
        self.symbols[symbol] = None
        if self._rebuild is not None:
            self._rebuild.stale[symbol] = None
        return symbol

    def close_symbol(self, symbol: Symbol) -> None:
        del self.symbols[symbol]
        self._scheduler.discard(symbol.stream)
        if self._rebuild is not None:
            self._rebuild.forget(symbol)
        if self._newest is symbol:
            self._newest = None

    # What the control loop uses

    def set_budget(self, budget_us: float) -> None:
        self.budget_us = budget_us
        self.metrics.set_budget(budget_us)

    def check_ranges(self, low: Sequence[float], high: Sequence[float]) -> None:
        if not len(low) == len(high) == self.model.signature.features:
            raise InputError("the bundle's input ranges do not fit its model: rerun compress")

    def set_ranges(self, low: Sequence[float], high: Sequence[float]) -> None:
        self.check_ranges(low, high)
        self._ranges = Ranges(low, high)

    def sample_window(self) -> np.ndarray | None:
        """A copy of the newest full window, unless it has been sampled already."""
        newest, self._newest = self._newest, None
        if isinstance(newest, Symbol):
            return newest.stream.ticks() if newest.stream.seen >= self.model.signature.window else None
        return None if newest is None else self.rows(*newest).copy()

    async def load(self, model: bytes) -> Model:
        """Builds and warms a model on a helper thread."""
        return await asyncio.to_thread(warmed, model, self.name)

    def check(self, signature: Signature) -> None:
        """Refuses a model that clients could not take for the one in service."""
        if _as_clients_see(signature) != _as_clients_see(self.model.signature):
            raise InputError("the new model has other inputs or outputs: serve it as a new server")

    async def swap(self, model: Model) -> None:
        """Returns once the warmed `model` answers. If cancelled before it does, nothing has changed."""
        async with self._swapping:
            self.check(model.signature)
            while len(self.symbols) * model.state_bytes > self.limits.state_bytes:
                if not self.make_room():
                    raise InputError("the new model's state for the open symbols does not fit: raise --max-state-mb")
                await asyncio.sleep(0)
            taken_over: asyncio.Future[list] = asyncio.get_running_loop().create_future()
            rebuild = self._rebuild = Rebuild(model, self.symbols)
            self._state_bytes = max(self._state_bytes, model.state_bytes)

            def turn(away_s: float) -> None:
                try:
                    if not taken_over.done() and rebuild.advance(away_s):
                        self._adopt(model)
                        self._rebuild = None
                        taken_over.set_result(rebuild.take_over())
                except Exception as error:
                    taken_over.set_exception(error)

            self.idle.job = turn
            self.idle.resume()
            try:
                await taken_over
            finally:
                self.idle.job = self._rebuild = None
                self._state_bytes = self.model.state_bytes
            old_streams = taken_over.result()
            while old_streams:
                self._scheduler.discard(old_streams.pop())
                await asyncio.sleep(0)
            gc.collect()  # loading leaves cycles that hold whole weight arrays

    def _adopt(self, model: Model) -> None:
        signature = model.signature
        self.model = model
        self.signal_head = codec.signal_head(model.version, math.prod(signature.signal_shape))
        self._state_bytes = model.state_bytes
        self._break_ns = round((signature.meaning.break_s or 1e12) * 1e9)
        self._made_up = codec.encode_tick("A", 1, np.zeros(signature.features), 1, 1)

    def _touch(self) -> None:
        """Runs what an answer would, and changes nothing."""
        row = codec.PackedTick.FromString(self._made_up).doubles
        self.model.touch(self._calls)
        if self._ranges is not None:
            self._ranges.is_far(row, True)

    async def heartbeat(self) -> None:
        """Measures the loop and collects garbage, for ever, and always between ticks."""
        second_s = monotonic()
        while True:
            # Whole milliseconds, as timers keep them; uneven, so as not to keep step with a periodic load.
            pause_s = round(HEARTBEAT_S * random.uniform(0.5, 1.5), 3)
            due_s = monotonic() + pause_s
            await asyncio.sleep(pause_s)
            self.metrics.lag.observe(max(0, round((monotonic() - due_s) * 1e9)))
            if due_s >= second_s + 1:
                second_s = due_s
                self.metrics.close_second()
            host.collect_garbage()
            self.idle.resume()  # in case the last reply is stuck with a client that does not read

    def collect(self) -> Iterator[Metric]:
        model = {"name": self.name, "version": self.model.version}
        yield InfoMetricFamily("ticktrim_model", "The model in service.", model)
        if self.budget_us is not None:
            yield GaugeMetricFamily("ticktrim_budget_seconds", "The bound on p99.", self.budget_us / 1e6)
        yield GaugeMetricFamily("ticktrim_backlog_ticks", "Ticks with catch-up left.", self._scheduler.backlog)
        yield GaugeMetricFamily("ticktrim_streams", "Open streams.", self.streams)
        yield GaugeMetricFamily("ticktrim_symbols", "Symbols and sequences held.", len(self.symbols))
        state_bytes = len(self.symbols) * self._state_bytes
        yield GaugeMetricFamily("ticktrim_state_bytes", "Memory that symbols hold.", state_bytes)


def warmed(model: bytes, name: str) -> Model:
    loaded = Model(model, name)
    loaded.warm()
    return loaded


def _as_clients_see(signature: Signature) -> Signature:
    return replace(signature, meaning=Meaning(signature.meaning.inputs, signature.meaning.outputs))
