"""ticktrim.v1.SignalService: decoding its messages, and encoding its replies."""

import math
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ticktrim.flags import FLAGS
from ticktrim.runtime.counters import is_expired
from ticktrim.runtime.limits import Refusal, check_symbol
from ticktrim.runtime.runtime import Runtime
from ticktrim.runtime.runtimes import Runtimes
from ticktrim.runtime.sender_clock import SenderClock
from ticktrim.runtime.sequences import Connection
from ticktrim.runtime.symbol import Symbol
from ticktrim.server.description import describe
from ticktrim.server.methods import Bidirectional, Methods, Unary
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.tick_rules import SYMBOL_BYTES
from ticktrim.wire import codec
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import LATENCY_TAG, SEQUENCE_TAG, reply_head, reply_tail

_parse_tick = codec.PackedTick.FromString
_ENCODED_FLAGS = [  # for each set of flags
    pb.Reply(**{name: bool(flags & bit) for name, bit in FLAGS.items()}).SerializeToString()  # type: ignore[arg-type]
    for flags in range(sum(FLAGS.values()) + 1)
]


def signal_methods(serving: ServingLoop, describe_control: Callable[[str], pb.Control | None]) -> Methods:
    """`describe_control` takes a model's name."""
    stateless = TickConversation(serving.runtimes, sender=None)  # all clients share it

    def predict(message: bytes, received_ns: int, _: Connection) -> bytes:
        try:
            window = codec.PackedWindow.FromString(message)
        except DecodeError:
            raise _malformed("Window") from None
        return stateless.ticks_of(window.model).predict(window, received_ns)

    def description(message: bytes, *_: object) -> bytes:
        try:
            name = pb.DescribeRequest.FromString(message).model
        except DecodeError:
            raise _malformed("DescribeRequest") from None
        runtimes = [serving.runtimes.find(name)] if name else serving.runtimes.all
        models = [describe(runtime, serving.calls, describe_control(runtime.name)) for runtime in runtimes]
        return (models[0] if len(models) == 1 else pb.Description(models=models)).SerializeToString()

    return {
        "Stream": Bidirectional(lambda _: TickConversation(serving.runtimes, SenderClock())),
        "Predict": Unary(predict),
        "Describe": Unary(description),
    }


class _Open(NamedTuple):
    symbol: Symbol
    reply_head: bytes  # the part of its replies that never changes


class TickConversation:
    """One client's stream. It may send ticks to any of the server's models."""

    def __init__(self, runtimes: Runtimes, sender: SenderClock | None) -> None:
        self._runtimes = runtimes
        self._sender = sender
        self._by_name: dict[str, _ModelTicks] = {}  # also under "", for a server's only model

    def answer(self, message: bytes, received_ns: int) -> bytes:
        try:
            tick = _parse_tick(message)
        except DecodeError:
            return _refused(self._runtimes.all[0], codec.PackedTick(), _malformed("Tick"))
        try:
            ticks = self._by_name.get(tick.model) or self.ticks_of(tick.model)
        except Refusal as refusal:
            return _refused(self._runtimes.all[0], tick, refusal)
        return ticks.answer(tick, received_ns)

    def ticks_of(self, name: str) -> "_ModelTicks":
        runtime = self._runtimes.find(name)
        ticks = self._by_name.get(runtime.name) or _ModelTicks(runtime, self._sender)
        self._by_name[name] = self._by_name[runtime.name] = ticks
        return ticks

    def close(self) -> None:
        for ticks in self._by_name.values():
            ticks.close()


class _ModelTicks:
    """One stream's ticks for one model, and the symbols that they have opened."""

    def __init__(self, runtime: Runtime, sender: SenderClock | None) -> None:
        self._runtime = runtime
        self._sender = sender
        self._count_answer = runtime.counters.count_answer
        self._is_recording = runtime.recorder is not None
        self._signature = runtime.model.signature  # a swap keeps every name and shape
        features = self._signature.features
        self._tick_sizes = {(0, 8 * features)}  # of a good tick's floats and doubles, in bytes
        if self._signature.dtype == "float32":
            self._tick_sizes.add((4 * features, 0))
        self._open: dict[str, _Open] = {}
        self._window_symbol = ""  # of the last window call
        self._window_head = b""
        self._version = ""  # of the model that gave the last signal
        self._signal_head = b""

    def answer(self, tick: Any, received_ns: int) -> bytes:
        try:
            action = tick.action
            if action == pb.ACTION_PUSH and (known := self._open.get(tick.symbol)):
                return self._push(known, tick, received_ns)
            if action == pb.ACTION_WINDOW:
                return self.predict(tick, received_ns)
            check_symbol(tick.symbol)
            if action == pb.ACTION_RESET:
                return self._reset(tick)
            if action in (pb.ACTION_PUSH, pb.ACTION_PRIME):
                return self._begin(tick, received_ns)
            raise Refusal("malformed", f"action {action} is unknown: use one from signals.proto")
        except Refusal as refusal:
            if refusal.reason == "signal_not_finite" and tick.action == pb.ACTION_PUSH:
                flags = self._open[tick.symbol].symbol.flags
                return _refused(self._runtime, tick, refusal, pb.STATUS_FAILED) + _ENCODED_FLAGS[flags]
            return _refused(self._runtime, tick, refusal)

    def close(self) -> None:
        for name in list(self._open):
            self._forget(name)

    def _push(self, known: _Open, tick: Any, received_ns: int) -> bytes:
        symbol, head = known
        sequence = tick.sequence
        floats = tick.floats
        doubles = tick.doubles
        if (len(floats), len(doubles)) not in self._tick_sizes:
            self._values(tick, 1)  # says what is wrong
        row = floats or doubles
        expired = tick.timeout_ns != 0 and _has_expired(tick, received_ns)
        signal = self._runtime.push(symbol, row, not floats, sequence, tick.event_time_ns, expired)
        body = self._no_signal(expired) if signal is None else self._encoded(signal)
        latency_ns, stale = self._count_answer(received_ns, tick.send_time_ns, self._sender)
        symbol.flags |= stale
        if self._is_recording:
            self._runtime.record(symbol, row, signal)
        return head + body + _ENCODED_FLAGS[symbol.flags] + reply_tail(SEQUENCE_TAG, sequence, LATENCY_TAG, latency_ns)

    def predict(self, tick: Any, received_ns: int) -> bytes:
        name = tick.symbol
        if name != self._window_symbol:
            if name:
                check_symbol(name)
            self._window_symbol = name
            self._window_head = reply_head(name)
        window, doubles = self._values(tick, self._signature.window)
        if tick.timeout_ns and _has_expired(tick, received_ns):
            body = self._no_signal(expired=True)
            flags = 0
        else:
            signal, flags = self._runtime.predict(window, doubles, self._runtime.model)
            body = self._encoded(signal)
        latency_ns, stale = self._count_answer(received_ns, tick.send_time_ns, self._sender, "window")
        tail = reply_tail(SEQUENCE_TAG, tick.sequence, LATENCY_TAG, latency_ns)
        return self._window_head + body + _ENCODED_FLAGS[flags | stale] + tail

    def _no_signal(self, expired: bool) -> bytes:
        self._runtime.counters.expired += expired
        status = pb.STATUS_EXPIRED if expired else pb.STATUS_WARMING_UP
        return pb.Reply(status=status, version=self._runtime.model.version).SerializeToString()

    def _encoded(self, signal: bytes) -> bytes:
        """A good reply's status, version and signal."""
        version = self._runtime.model.version
        if version is not self._version:
            self._version = version
            self._signal_head = codec.signal_head(version, math.prod(self._signature.signal_shape))
        return self._signal_head + signal

    def _values(self, tick: Any, rows: int | None) -> tuple[bytes, bool]:
        """This many whole rows, or with None any number of them, and whether they are doubles."""
        floats, doubles = tick.floats, tick.doubles
        if floats and (doubles or self._signature.dtype != "float32"):
            cause = "the message has both floats and doubles" if doubles else "floats would round raw prices"
            raise Refusal("dtype", f"{cause}: send only doubles")
        values = floats or doubles
        value_bytes = 4 if floats else 8
        row_bytes = value_bytes * self._signature.features
        expected_rows = rows or max(1, len(values) // row_bytes)
        if len(values) != expected_rows * row_bytes:
            raise self._wrong_count(len(values) / value_bytes, rows)
        return values, not floats

    def _wrong_count(self, count: float, rows: int | None) -> Refusal:
        features = self._signature.features
        if rows is None:
            what, wanted = "history", f"rows of {features}"
        elif rows == 1:
            what, wanted = "tick", str(features)
        else:
            what, wanted = "window", f"{rows} rows of {features}"
        return Refusal("shape", f"the {what} has {count:.10g} values and the model takes {wanted}")

    def _begin(self, tick: Any, received_ns: int) -> bytes:
        """A symbol's first tick, or a priming."""
        name = tick.symbol
        is_new = name not in self._open
        if is_new:
            self._open[name] = _Open(self._runtime.open_symbol(name), reply_head(name))
        known = self._open[name]
        try:
            if tick.action == pb.ACTION_PUSH:
                return self._push(known, tick, received_ns)
            rows = self._runtime.checked_rows(*self._values(tick, None))
            self._runtime.prime(known.symbol, rows, tick.sequence, tick.event_time_ns, tick.rows_after_gap or None)
            if self._sender and tick.send_time_ns:  # after a failover, the ticks that follow are older than this
                self._sender.wait_ns(tick.send_time_ns, perf_counter_ns())
            return self._done(tick)
        finally:
            if is_new and not known.symbol.stream.seen:  # refused messages must not use up room
                self._forget(name)

    def _reset(self, tick: Any) -> bytes:
        if tick.floats or tick.doubles:
            raise Refusal("shape", "a reset takes no values: to replace the window, prime it")
        if tick.symbol in self._open:
            self._forget(tick.symbol)
        self._runtime.counters.actions["reset"] += 1
        return self._done(tick)

    def _forget(self, name: str) -> None:
        self._runtime.close_symbol(self._open.pop(name).symbol)

    def _done(self, tick: Any) -> bytes:
        version = self._runtime.model.version
        reply = pb.Reply(symbol=tick.symbol, sequence=tick.sequence, status=pb.STATUS_DONE, version=version)
        return reply.SerializeToString()


def _has_expired(tick: Any, received_ns: int) -> bool:
    return is_expired(tick.timeout_ns, received_ns, 0 if tick.timeout_from_arrival else tick.send_time_ns)


def _refused(runtime: Runtime, tick: Any, refusal: Refusal, status: pb.Status = pb.STATUS_REFUSED) -> bytes:
    runtime.counters.errors[refusal.reason] += 1
    reply = pb.Reply(
        symbol=tick.symbol[:SYMBOL_BYTES],
        sequence=tick.sequence,
        status=status,
        version=runtime.model.version,
        error=pb.Error(reason=refusal.reason, message=str(refusal)),
    )
    return reply.SerializeToString()


def _malformed(what: str) -> Refusal:
    return Refusal("malformed", f"the bytes are not a whole {what}: encode them as signals.proto says")
