"""What a client must remember to survive a server: each symbol's window, and what is still unanswered.

No I/O and no clock. The server answers each message once and in order, so a reply belongs to the oldest
request in flight, however late it comes.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ticktrim.errors import InputError, TicktrimError
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import PackedReply, encode_tick

_PUSH, _PRIME, _RESET, _REFUSED = pb.ACTION_PUSH, pb.ACTION_PRIME, pb.ACTION_RESET, pb.STATUS_REFUSED
_SYMBOL_BYTES = 128


class ReplicaError(TicktrimError):
    """This replica cannot go on serving the client. Another may."""


class Window:
    """One symbol's ticks, as the server of an unbroken run would hold them."""

    __slots__ = ("event_time_ns", "rows", "sequence", "stream", "version")

    def __init__(self, length: int, version: str) -> None:
        self.rows: deque[bytes] = deque(maxlen=length)
        self.sequence = self.event_time_ns = 0
        self.stream = 0  # the last stream that was given these rows
        self.version = version  # the last one that the caller saw


class Request:
    __slots__ = ("action", "deadline_s", "event_time_ns", "message", "reply", "rows", "sequence", "symbol", "window")

    def __init__(
        self,
        action: int,
        symbol: str,
        window: Window,
        rows: np.ndarray,
        sequence: int,
        event_time_ns: int,
        send_time_ns: int,
    ) -> None:
        self.action, self.symbol, self.window = action, symbol, window
        self.sequence, self.event_time_ns = sequence, event_time_ns
        self.rows = rows.tobytes()
        self.message = encode_tick(symbol, sequence, rows, event_time_ns, send_time_ns, action)
        self.deadline_s = np.inf  # nobody waits for the reply after this
        self.reply: Any = None


class Ledger:
    def __init__(self, model: pb.Description) -> None:
        self.model = model
        self.dtype = np.dtype(model.dtype)
        self.unsent: deque[Request] = deque()
        self.in_flight: deque[Request | None] = deque()  # None is a refill
        self._windows: dict[str, Window] = {}
        self._stateless = Window(0, model.version)
        self._stream = 1

    def request(
        self,
        action: int,
        symbol: str,
        rows: np.ndarray,
        sequence: int = 0,
        event_time_ns: int = 0,
        send_time_ns: int = 0,
    ) -> Request:
        """To be appended to `unsent` in the order of these calls. `rows` are in the model's shape and type."""
        window = self._windows.get(symbol)
        if action == pb.ACTION_WINDOW:
            window = self._stateless
        elif window is None:
            if not 0 < len(symbol.encode()) <= _SYMBOL_BYTES:
                raise InputError(f"the symbol {symbol[:20]!r} is no good: give 1 to {_SYMBOL_BYTES} bytes")
            window = self._windows[symbol] = Window(self.model.window, self.model.version)
        if action == _RESET:
            # Requests that came earlier keep the old window, in case they must be sent again.
            del self._windows[symbol]
        return Request(action, symbol, window, rows, sequence, event_time_ns, send_time_ns)

    def messages(self) -> Iterator[bytes]:
        """What to send now. A symbol is refilled just before its next tick, so no tick waits for the others."""
        while self.unsent:
            request = self.unsent.popleft()
            window = request.window
            if window.stream != self._stream:
                window.stream = self._stream
                if window.rows and request.action != _RESET:
                    self.in_flight.extend((None, request))
                    rows = np.frombuffer(b"".join(window.rows), self.dtype)
                    yield encode_tick(request.symbol, window.sequence, rows, window.event_time_ns, 0, _PRIME)
                    yield request.message
                    continue
            self.in_flight.append(request)
            yield request.message

    def receive(self, message: bytes) -> Request | None:
        """The request that this message answers, with its `reply` set; None if it answers a refill."""
        reply = PackedReply.FromString(message)
        request = self.in_flight.popleft()
        if request is None:
            if reply.status == _REFUSED:
                raise ReplicaError(reply.error.message)
            return None
        request.reply = reply
        if reply.status != _REFUSED:
            self._enter(request, reply.restarted)
        return request

    def stream_lost(self) -> None:
        """Whatever is unanswered will be sent again."""
        self.unsent.extendleft(request for request in reversed(self.in_flight) if request)
        self.in_flight.clear()
        self._stream += 1

    def expire(self, now_s: float) -> None:
        """Between streams, enters the ticks that nobody waits for any more, by the server's own rules.

        An outage of any length thus costs one window per symbol, and later signals are still right.
        """
        while self.unsent and self.unsent[0].deadline_s <= now_s:
            request = self.unsent.popleft()
            window, pushed = request.window, request.action == _PUSH
            with np.errstate(over="ignore"):
                finite = np.isfinite(np.frombuffer(request.rows, self.dtype).astype(np.float32)).all()
            if finite and not (pushed and window.sequence and request.sequence <= window.sequence):
                timed = request.event_time_ns and window.event_time_ns and self.model.HasField("break_s")
                pause_s = (request.event_time_ns - window.event_time_ns) / 1e9
                self._enter(request, bool(timed) and pause_s > self.model.break_s)

    def accept(self, model: pb.Description) -> None:
        """Goes on with another replica's model, which may be another version but must mean the same."""
        for field in ("window", "features", "dtype", "inputs", "signal_shape", "outputs"):
            if getattr(model, field) != getattr(self.model, field):
                raise ReplicaError(f"its model {model.name} differs from {self.model.name} in `{field}`")
        self.model = model

    def _enter(self, request: Request, restarted: bool) -> None:
        window, rows = request.window, request.rows
        if request.action == _PUSH:
            if restarted:
                window.rows.clear()
            window.rows.append(rows)
        elif request.action == _PRIME:
            size = self.model.features * self.dtype.itemsize
            window.rows.clear()
            window.rows.extend(rows[start : start + size] for start in range(0, len(rows), size))
        window.sequence, window.event_time_ns = request.sequence, request.event_time_ns
