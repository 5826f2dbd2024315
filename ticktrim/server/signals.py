"""ticktrim.v1.SignalService."""

import time
from time import perf_counter_ns
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext

from ticktrim.runtime.counters import FLAGS
from ticktrim.runtime.limits import Refusal, check_symbol
from ticktrim.runtime.runtime import Runtime
from ticktrim.runtime.symbol import Symbol
from ticktrim.server.calls import refuse, serve_stream
from ticktrim.wire import codec
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import LATENCY_TAG, SEQUENCE_TAG, SYMBOL_BYTES, reply_head, reply_tail

_parse_tick = codec.PackedTick.FromString
_FLAGGED = [  # the encoded fields of each set of flags
    pb.Reply(**{name: bool(flags & bit) for name, bit in FLAGS.items()}).SerializeToString()  # type: ignore[arg-type]
    for flags in range(sum(FLAGS.values()) + 1)
]


class Session:
    """The symbols of one client's stream."""

    def __init__(self, core: Runtime) -> None:
        self._core = core
        self._symbols: dict[str, Symbol] = {}
        signature = core.model.signature
        self._window, self._features = signature.window, signature.features
        self._row_bytes = (4 * signature.features if signature.dtype == "float32" else -1, 8 * signature.features)
        self._window_symbol, self._window_head = "", b""  # of the last window call

    def answer(self, message: bytes) -> bytes:
        received_ns = perf_counter_ns()
        try:
            tick = _parse_tick(message)
        except DecodeError:
            return self._refused(codec.PackedTick(), _malformed("Tick"))
        try:
            if not (action := tick.action) and (symbol := self._symbols.get(tick.symbol)):
                return self._push(symbol, tick, received_ns)
            return self.predict(tick, received_ns) if action == pb.ACTION_WINDOW else self._act(tick, received_ns)
        except Refusal as refusal:
            return self._refused(tick, refusal)

    def _push(self, symbol: Symbol, tick: Any, received_ns: int) -> bytes:
        core, sequence, (row, doubles) = self._core, tick.sequence, self._values(tick, 1)
        signal = core.push(symbol, row, doubles, sequence, tick.event_time_ns)
        if signal is None:
            body = pb.Reply(status=pb.STATUS_WARMING_UP, version=core.model.version).SerializeToString()
        else:
            body = core.signal_head + signal
        tail = reply_tail(SEQUENCE_TAG, sequence, LATENCY_TAG, core.answered(received_ns, tick.send_time_ns))
        return symbol.head + body + _FLAGGED[symbol.flags] + tail

    def predict(self, tick: Any, received_ns: int) -> bytes:
        core, name = self._core, tick.symbol
        if name != self._window_symbol:
            if name:
                check_symbol(name)
            self._window_symbol, self._window_head = name, reply_head(name)
        signal, flags = core.predict(*self._values(tick, self._window), core.model)
        tail = reply_tail(SEQUENCE_TAG, tick.sequence, LATENCY_TAG, core.answered(received_ns, tick.send_time_ns))
        return self._window_head + core.signal_head + signal + _FLAGGED[flags] + tail

    def _values(self, tick: Any, rows: int | None) -> tuple[bytes, bool]:
        """This many whole rows, or any number of them, and whether they are doubles."""
        floats, doubles = tick.floats, tick.doubles
        values, wide = doubles or floats, not floats
        row_bytes = self._row_bytes[wide]
        if row_bytes < 0 or (floats and doubles):
            cause = "the message has both floats and doubles" if doubles else "floats would round raw prices"
            raise Refusal("dtype", f"{cause}: send only doubles")
        if len(values) != (rows or len(values) // row_bytes or 1) * row_bytes:
            what, wanted = {1: ("tick", ""), None: ("history", "rows of ")}.get(rows, ("window", f"{rows} rows of "))
            count = len(values) / (8 if wide else 4)
            raise Refusal("shape", f"the {what} has {count:.10g} values and the model takes {wanted}{self._features}")
        return values, wide

    def _act(self, tick: Any, received_ns: int) -> bytes:
        """A symbol's first tick, a priming or a reset."""
        core, name = self._core, tick.symbol
        check_symbol(name)
        if tick.action == pb.ACTION_RESET:
            if tick.floats or tick.doubles:
                raise Refusal("shape", "a reset takes no values: to replace the window, prime it")
            if name in self._symbols:
                core.close_symbol(self._symbols.pop(name))
            core.metrics.actions["reset"] += 1
            return self._done(tick)
        if tick.action not in (pb.ACTION_PUSH, pb.ACTION_PRIME):
            raise Refusal("malformed", f"action {tick.action} is unknown: use one from signals.proto")
        known = name in self._symbols
        if not known:
            self._symbols[name] = core.open_symbol(reply_head(name))
        symbol = self._symbols[name]
        try:
            if tick.action == pb.ACTION_PUSH:
                return self._push(symbol, tick, received_ns)
            core.prime(symbol, core.rows(*self._values(tick, None)), tick.sequence, tick.event_time_ns)
            return self._done(tick)
        finally:
            if not known and not symbol.stream.seen:  # refused messages must not use up room
                core.close_symbol(self._symbols.pop(name))

    def _done(self, tick: Any) -> bytes:
        version = self._core.model.version
        reply = pb.Reply(symbol=tick.symbol, sequence=tick.sequence, status=pb.STATUS_DONE, version=version)
        return reply.SerializeToString()

    def _refused(self, tick: Any, refusal: Refusal) -> bytes:
        self._core.metrics.errors[refusal.reason] += 1
        entered = refusal.reason == "signal_not_finite" and tick.action == pb.ACTION_PUSH
        reply = pb.Reply(
            symbol=tick.symbol[:SYMBOL_BYTES],
            sequence=tick.sequence,
            status=pb.STATUS_FAILED if entered else pb.STATUS_REFUSED,
            version=self._core.model.version,
            error=pb.Error(reason=refusal.reason, message=str(refusal)),
        )
        return reply.SerializeToString() + _FLAGGED[self._symbols[tick.symbol].flags if entered else 0]

    def close(self) -> None:
        while self._symbols:
            self._core.close_symbol(self._symbols.popitem()[1])


def _malformed(what: str) -> Refusal:
    return Refusal("malformed", f"the bytes are not a whole {what}: encode them as signals.proto says")


def describe(core: Runtime) -> pb.Description:
    signature, metrics = core.model.signature, core.metrics
    return pb.Description(
        name=core.name,
        version=core.model.version,
        window=signature.window,
        features=signature.features,
        dtype=signature.dtype,
        signal_shape=signature.signal_shape,
        inputs=signature.meaning.inputs,
        outputs=signature.meaning.outputs,
        break_s=signature.meaning.break_s,
        budget_us=core.budget_us,
        limits=pb.Limits(
            message_bytes=core.limits.message_bytes, streams=core.limits.streams, symbols=core.most_symbols
        ),
        activity=pb.Activity(
            uptime_s=time.monotonic() - metrics.started_s,
            ticks=metrics.ticks,
            errors=sum(metrics.errors.values()),
            streams=core.streams,
            symbols=len(core.symbols),
            p50_us=metrics.recent_us(0.5),
            p99_us=metrics.recent_us(0.99),
            load=metrics.load,
        ),
        control=core.describe_control() if core.describe_control else None,
    )


def signal_service(core: Runtime) -> dict[str, grpc.RpcMethodHandler]:
    """The handlers take and give bytes, so that undecodable ones get an answer like any other fault."""
    stateless = Session(core)

    async def stream(_: object, context: ServicerContext) -> None:
        session = Session(core)
        try:
            await serve_stream(core, context, session.answer)
        finally:
            session.close()

    async def predict(message: bytes, context: ServicerContext) -> bytes:
        received_ns = perf_counter_ns()
        try:
            return stateless.predict(codec.PackedWindow.FromString(message), received_ns)
        except DecodeError:
            await refuse(core, context, _malformed("Window"))
        except Refusal as refusal:
            await refuse(core, context, refusal)

    async def description(_: bytes, context: ServicerContext) -> bytes:
        return describe(core).SerializeToString()

    return {
        "Stream": grpc.stream_stream_rpc_method_handler(stream),
        "Predict": grpc.unary_unary_rpc_method_handler(predict),
        "Describe": grpc.unary_unary_rpc_method_handler(description),
    }
