"""What a client must remember to survive a server: each symbol's window, and what is still unanswered.

No I/O and no clock. The server answers each message once and in order, so a reply belongs to the oldest
request in flight, however late it comes.
"""

import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrim.arrays import all_allowed
from ticktrim.errors import InputError, TicktrimError
from ticktrim.tick_rules import (
    HeldTick,
    hold_or_restart,
    is_gap,
    is_live_break,
    is_repeat,
    longest_pause_ns,
    rows_after_gap,
    symbol_fault,
)
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import PackedReply, encode_tick, tick_tail

# Looked up once, since they are read for every tick.
_PUSH = pb.ACTION_PUSH
_PRIME = pb.ACTION_PRIME
_RESET = pb.ACTION_RESET
_WINDOW = pb.ACTION_WINDOW
_REFUSED = pb.STATUS_REFUSED
_parse_reply = PackedReply.FromString


class ReplicaError(TicktrimError):
    """This replica cannot go on serving the client. Another may."""


def check_symbol(symbol: str) -> None:
    """The server would refuse it too, but a huge one would end the stream."""
    if not isinstance(symbol, str):
        raise InputError(f"the symbol is of type {type(symbol).__name__}: give a str")
    if fault := symbol_fault(symbol):
        raise InputError(fault)


class SymbolWindow:
    """One symbol's ticks, as the server of an unbroken run would hold them."""

    __slots__ = ("after_gap", "event_time_ns", "head", "held", "rows", "sequence", "stream", "symbol", "version")

    def __init__(self, symbol: str, model: pb.Description) -> None:
        check_symbol(symbol)
        self.symbol = symbol
        row = np.zeros(model.features, model.dtype)
        self.head = encode_tick(symbol, 0, row)[: -row.nbytes]  # a tick's message, up to its values
        self.rows: deque[bytes] = deque(maxlen=model.window)
        self.sequence = 0  # of the newest tick; 0 if it had none
        self.event_time_ns = 0  # likewise
        self.after_gap: int | None = None  # how many of its ticks came after a gap that is still in the window
        self.held: list[HeldTick] = []  # see `tick_rules.hold_or_restart`
        self.stream: int | None = None  # the number of the last stream that was given these rows
        self.version = ""  # of the last signal that the caller saw, or else of its first answer


@dataclass(slots=True)
class Request:
    """One message to the server, kept until it is answered so that it can be sent again."""

    action: int
    window: SymbolWindow
    rows: bytes
    sequence: int
    event_time_ns: int
    message: bytes
    deadline_s: float  # nobody waits for the reply after this
    reply: Any = None


class RequestLog:
    """The requests that are unsent or unanswered, and the windows that the answered ones have built.

    After a failover, a symbol's window is sent to the new replica, which is called a refill.
    """

    def __init__(self, model: pb.Description, options: bytes = b"") -> None:
        """`options` are the fields that every message carries, as a serialized `Tick`."""
        self.model = model
        self._options = options
        self.dtype = np.dtype(model.dtype)
        self.unsent: deque[Request] = deque()
        self.in_flight: deque[Request | None] = deque()  # None is a refill
        self._windows: dict[str, SymbolWindow] = {}
        self._stateless = SymbolWindow("window", model)  # stands in for a symbol in window calls
        self._stream = 1  # the current stream's number

    @property
    def oldest(self) -> Request | None:
        """What the next reply will answer, unless that is a refill or nothing is in flight."""
        return self.in_flight[0] if self.in_flight else None

    def request(
        self,
        action: int,
        symbol: str,
        values: np.ndarray,
        sequence: int,
        event_time_ns: int,
        send_time_ns: int,
        deadline_s: float,
    ) -> Request:
        """To be appended to `unsent` in the order of these calls. `values` are in the model's shape and type."""
        window = self._windows.get(symbol) if action != _WINDOW else self._stateless
        if window is None:
            window = self._windows[symbol] = SymbolWindow(symbol, self.model)
        rows = values.tobytes()
        try:
            tail = tick_tail(sequence, event_time_ns, send_time_ns)
        except struct.error:
            raise InputError("sequence and event_time_ns must be 64-bit integers, and sequence not negative") from None
        # Serialized messages merge when joined, so a tick needs no call to protobuf.
        body = window.head + rows if action == _PUSH else encode_tick(symbol, 0, values, action=action)
        if action == _RESET:
            del self._windows[symbol]  # earlier requests keep the old one, in case they must be sent again
        return Request(action, window, rows, sequence, event_time_ns, body + tail + self._options, deadline_s)

    def flush(self, send: Callable[[bytes], None], now_ns: int = 0) -> None:
        """A symbol is refilled just before its own next tick, so that no tick waits for all the others.

        On a new stream, give the time: refills carry it, and so the replica sees how old the ticks after them are.
        """
        while self.unsent:
            request = self.unsent.popleft()
            window = request.window
            if window.stream != self._stream:
                window.stream = self._stream
                if window.rows and request.action != _RESET:
                    for message in self._refill(window, now_ns):
                        self.in_flight.append(None)
                        send(message + self._options)
            self.in_flight.append(request)
            send(request.message)

    def _refill(self, window: SymbolWindow, now_ns: int) -> list[bytes]:
        """The window, and then the held ticks, which the new replica will refuse and hold as the old one did."""
        rows = np.frombuffer(b"".join(window.rows), self.dtype)
        prime = encode_tick(window.symbol, window.sequence, rows, window.event_time_ns, now_ns, _PRIME)
        if window.after_gap:
            prime += pb.Tick(rows_after_gap=window.after_gap).SerializeToString()
        return [prime, *(window.head + row + tick_tail(number, time_ns, 0) for row, number, time_ns in window.held)]

    def receive(self, message: bytes) -> Request | None:
        """The request that this message answers, with its `reply` set; None if it answers a refill."""
        reply = _parse_reply(message)
        request = self.in_flight.popleft()
        if request is None:
            if reply.status == _REFUSED and reply.error.reason != "sequence":
                raise ReplicaError(reply.error.message)
            return None
        request.reply = reply
        if reply.status != _REFUSED or reply.error.reason == "sequence":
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
            if all_allowed(np.frombuffer(request.rows, self.dtype), self.model.missing):
                self._enter(request, restarted=None)

    def accept(self, model: pb.Description) -> None:
        """Goes on with another replica's model, which may be another version but must mean the same."""
        for field in ("window", "features", "dtype", "inputs", "signal_shape", "outputs"):
            if getattr(model, field) != getattr(self.model, field):
                raise ReplicaError(f"its model {model.name} differs from {self.model.name} in `{field}`")
        if self.model.missing and not model.missing:  # a deploy may begin to take them, but never stop
            raise ReplicaError(f"its model {model.name} takes no missing values, and {self.model.name} does")
        self.model = model

    def _enter(self, request: Request, restarted: bool | None) -> None:
        """Does to the client's copy of the window what the request did to the server's.

        `restarted` is the reply's flag, if there was a reply. It outranks the break that the client knows of,
        which a deploy may have changed.
        """
        window = request.window
        rows = request.rows
        sequence = request.sequence
        if request.action == _PUSH:
            renumbered = False
            if window.sequence and (sequence != window.sequence + 1 or window.held):
                renumbered = self._hold_or_restart(window, HeldTick(rows, sequence, request.event_time_ns))
                if not renumbered and is_repeat(window.sequence, sequence):
                    return
                if is_gap(window.sequence, sequence):
                    window.after_gap = 0
            if restarted is None or renumbered:
                restarted = is_live_break(window.event_time_ns, request.event_time_ns, self._longest_pause_ns)
            if restarted:
                window.rows.clear()
            window.rows.append(rows)
            if window.after_gap is not None:
                window.after_gap = window.after_gap + 1 if window.after_gap + 1 < len(window.rows) else None
        elif request.action == _PRIME:
            size = self.model.features * self.dtype.itemsize
            window.rows.clear()
            window.rows.extend(rows[start : start + size] for start in range(0, len(rows), size))
            window.after_gap = None
            window.held.clear()
        window.sequence = sequence
        window.event_time_ns = request.event_time_ns

    def _hold_or_restart(self, window: SymbolWindow, tick: HeldTick) -> bool:
        """Whether a tick that is out of order shows that its feed has restarted. If so, the window is replaced."""
        held = window.held
        newest = (window.sequence, window.event_time_ns)
        if not hold_or_restart(held, tick, *newest, lambda: window.rows, self.model.window, self._longest_pause_ns):
            return False
        window.rows.clear()
        window.rows.extend(each.row for each in held)
        window.after_gap = rows_after_gap([each.sequence for each in held])
        _, window.sequence, window.event_time_ns = held[-1] if held else (b"", 0, 0)
        held.clear()
        return True

    @property
    def _longest_pause_ns(self) -> int:
        return longest_pause_ns(self.model.break_s)
