"""The logic of both clients: timeouts, failover, and what a caller gets back.

It is written as coroutines over a `Link`. The blocking client's link never suspends, so there the same
coroutines run to their end in one step, with no event loop.
"""

import math
from collections.abc import Sequence
from time import monotonic, time_ns
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ticktrim.arrays import Dimensions, as_array, as_numbers
from ticktrim.client.request_log import ReplicaError, Request, RequestLog
from ticktrim.errors import InputError, TicktrimError
from ticktrim.flags import FLAGS
from ticktrim.wire import signals_pb2 as pb

TIMEOUT_S = 5.0
FAILOVER_S = 1.0
NO_SERVER = "no server answers ({}): start `ticktrim serve`, or check the address and TLS"
_RETRY_PAUSE_S = 0.02  # before a replica that failed is asked again
_LONGEST_DEADLINE_S = 2**63 / 1e9
_REFUSED = pb.STATUS_REFUSED
_EXPIRED = pb.STATUS_EXPIRED
_FLOAT32 = np.dtype(np.float32)
_NO_ROWS = np.empty(0, _FLOAT32)


class ReplyTimeoutError(TicktrimError, TimeoutError):
    """No reply came in time. The tick still counts: go on with the next one."""


class Answer:
    """The reply to one tick or window."""

    __slots__ = ("_reply", "signal", "version", "version_changed")

    def __init__(self, reply: Any, shape: tuple[int, ...], last_version: str) -> None:
        self._reply = reply
        values = reply.signal
        #: None while the symbol's window is not full, and if the tick has `expired`.
        self.signal: np.ndarray | None = np.ndarray(shape, _FLOAT32, bytearray(values)) if values else None
        #: The content hash of the model that answered.
        self.version: str = reply.version
        #: Another model gave this symbol's previous answer.
        self.version_changed: bool = last_version not in (self.version, "")

    @property
    def latency_us(self) -> float:
        """Tick latency, as the server measured it."""
        return self._reply.latency_ns / 1e3

    @property
    def gap(self) -> bool:
        """Ticks are missing from the window: sequence numbers were skipped within it."""
        return self._reply.gap

    @property
    def restarted(self) -> bool:
        """The window began again: after a trading break, or because the feed restarted its numbers."""
        return self._reply.restarted

    @property
    def out_of_range(self) -> bool:
        """A value in the window lies far outside what the model was calibrated on."""
        return self._reply.out_of_range

    @property
    def stale(self) -> bool:
        """The tick waited longer than the server's `--max-age`."""
        return self._reply.stale

    @property
    def burning_in(self) -> bool:
        """The model carries state, and that state has seen less than a window of ticks."""
        return self._reply.burning_in

    @property
    def expired(self) -> bool:
        """The tick was past its deadline, so it entered the window and got no signal."""
        return self._reply.status == _EXPIRED

    def __repr__(self) -> str:
        flags = [flag for flag in ("version_changed", *FLAGS, "expired") if getattr(self, flag)]
        return f"Answer({', '.join([f'signal={self.signal}', f'version={self.version!r}', *flags])})"


def choose_model(server: pb.Description, name: str | None) -> pb.Description:
    """Of the models that a server has described, the one with this name, or else its only one."""
    models = server.models or [server]
    found = [model for model in models if not name or model.name == name]
    if len(found) != 1:
        names = ", ".join(repr(model.name) for model in models)
        cause = f"no model {name!r}" if name else "several models"
        raise InputError(f"the server has {cause}: name one of {names} with model= or --model")
    return found[0]


class Link(Protocol):
    """At most one open stream, to one replica. Its methods raise `ReplicaError` when that replica fails."""

    async def describe(self, address: str, timeout_s: float, wait_s: float) -> pb.Description | None:
        """None after `wait_s`. The question then stays open for the next call, until `timeout_s` or `drop`."""

    def open(self, address: str) -> None: ...
    def send(self, message: bytes, /) -> None: ...
    async def receive(self, timeout_s: float) -> bytes | None: ...
    def drop(self) -> None: ...
    async def sleep(self, duration_s: float) -> None: ...


class ClientSession:
    """One client's conversation with a list of replicas, of which one at a time is in use.

    `push`, `predict`, `prime` and `reset` send a request and return at once; `answer` waits for its reply.
    """

    def __init__(
        self,
        link: Link,
        addresses: Sequence[str],
        timeout_s: float,
        failover_s: float,
        model: str | None = None,
        deadline_s: float | None = None,
    ) -> None:
        if not (timeout_s > 0 and failover_s > 0):
            raise InputError("timeout_s and failover_s must be positive numbers of seconds")
        if deadline_s is not None and not 0 < deadline_s < _LONGEST_DEADLINE_S:
            raise InputError("deadline_s must be a positive number of seconds, or None")
        self._model_name = model
        self._has_deadline = deadline_s is not None
        options = pb.Tick(model=model)
        if deadline_s is not None:
            options.timeout_ns = math.ceil(deadline_s * 1e9)
        elif timeout_s < failover_s:  # its ticks can pile up, so the server must not answer those that it gave up on
            options.timeout_ns = math.ceil(timeout_s * 1e9)
            options.timeout_from_arrival = True
        self._options = options.SerializeToString()
        self._link = link
        self._addresses = addresses
        self._timeout_s = timeout_s
        self._failover_s = failover_s
        self._turn = 0  # counts the replicas tried; picks the address
        self._streaming = False
        self._closed = False
        self._silent_since_s = 0.0  # since when the replica has owed a reply
        self._failures: dict[str, str] = {}  # by address, why it was last left
        self._retry_s: dict[str, float] = {}  # by address, when it may be asked again
        self._log: RequestLog | None = None
        self._dtype: np.dtype | None = None
        self._tick_shape: tuple[int, ...] = ()
        self._signal_shape: tuple[int, ...] = ()

    @property
    def address(self) -> str:
        return self._addresses[self._turn % len(self._addresses)]

    @property
    def log(self) -> RequestLog:
        if self._log is None or self._closed:
            raise InputError("the client is not open: use it inside its `with` or `async with` block")
        return self._log

    @property
    def search_s(self) -> float:
        """Long enough to reach the last replica, even if all before it are silent."""
        return max(self._timeout_s, self._failover_s * len(self._addresses))

    async def connect(self, like: pb.Description | None = None) -> None:
        """With `like`, a replica whose model reads or writes something else is passed over."""
        if like is not None:
            self._log = RequestLog(like, self._options)
        if not await self.find_replica(monotonic() + self.search_s):
            raise InputError(NO_SERVER.format(self.failures()))
        self._link.open(self.address)
        self._streaming = True
        self._dtype = self.log.dtype
        self._tick_shape = (self.log.model.features,)
        self._signal_shape = tuple(self.log.model.signal_shape)

    def close(self) -> None:
        self._closed = True
        self._streaming = False
        self._link.drop()

    def push(self, symbol: str, tick: ArrayLike, sequence: int, event_time_ns: int) -> Request:
        if type(tick) is not np.ndarray or tick.dtype is not self._dtype or tick.shape != self._tick_shape:
            tick = self.numbers(tick, "the tick", self._tick_shape)
        return self._submit(pb.ACTION_PUSH, symbol, tick, sequence, event_time_ns)

    def predict(self, window: ArrayLike) -> Request:
        rows = self.numbers(window, "the window", (self.log.model.window, *self._tick_shape))
        return self._submit(pb.ACTION_WINDOW, "window", rows, 0, 0)

    def prime(self, symbol: str, ticks: ArrayLike, sequence: int, event_time_ns: int) -> Request:
        length = self.log.model.window
        rows = self.numbers(ticks, "the history", (None, *self._tick_shape))
        if not len(rows):
            return self.reset(symbol)
        return self._submit(pb.ACTION_PRIME, symbol, rows[-length:], sequence, event_time_ns)

    def reset(self, symbol: str) -> Request:
        return self._submit(pb.ACTION_RESET, symbol, _NO_ROWS, 0, 0)

    async def find_replica(self, deadline_s: float) -> bool:
        """Asks the replicas in turn, until the one at `address` has described a model that fits.

        The search goes on where the last one stopped, so it ends even if each may take only microseconds.
        """
        while (now_s := monotonic()) < deadline_s and not self._closed:
            if now_s < (retry_s := self._retry_s.get(self.address, 0)):
                await self._link.sleep(min(retry_s, deadline_s) - now_s)
                continue
            try:
                if server := await self._link.describe(self.address, self._failover_s, deadline_s - now_s):
                    model = self._choose_model(server)
                    self._log = self._log or RequestLog(model, self._options)
                    self._log.accept(model)
                    return True
            except ReplicaError as error:
                self.leave_replica(str(error))
        return False

    def _choose_model(self, server: pb.Description) -> pb.Description:
        try:
            return choose_model(server, self._model_name)
        except InputError as error:
            if self._log is None and len(self._addresses) == 1:
                raise
            raise ReplicaError(str(error)) from None

    def leave_replica(self, reason: str) -> None:
        """Drops the stream and moves on to the next address. Unanswered requests will be sent again."""
        self._failures[self.address] = reason
        self._retry_s[self.address] = monotonic() + _RETRY_PAUSE_S
        self._turn += 1
        self._streaming = False
        self._link.drop()
        if self._log:
            self._log.stream_lost()

    def failures(self) -> str:
        """What went wrong with each replica, for an error message."""
        reasons = {self.address: "silent"} | self._failures
        return "; ".join(f"{address}: {reason}" for address, reason in reasons.items())

    def _submit(self, action: int, symbol: str, rows: np.ndarray, sequence: int, event_time_ns: int) -> Request:
        log = self.log
        now_s = monotonic()
        request = log.request(action, symbol, rows, sequence, event_time_ns, time_ns(), now_s + self._timeout_s)
        log.unsent.append(request)
        if self._streaming:
            if not log.in_flight:
                self._silent_since_s = now_s
            log.flush(self._link.send)
        return request

    async def answer(self, request: Request) -> Answer:
        """Reads replies until this request has its own. One caller at a time, the oldest request first."""
        log = self.log
        deadline_s = request.deadline_s
        while request.reply is None:
            if not (self._streaming or await self._reopen(log, deadline_s)):
                raise self._timeout(self.failures())
            try:
                give_up_s = self._silent_since_s + self._failover_s
                wait_s = (give_up_s if give_up_s < deadline_s else deadline_s) - monotonic()
                message = await self._link.receive(wait_s if wait_s > 0 else 0)
                if message is not None:
                    self._silent_since_s = monotonic()
                    log.receive(message)
                elif give_up_s <= deadline_s:
                    raise ReplicaError(f"silent for {self._failover_s:g} s")
                elif (oldest := log.oldest) and oldest.deadline_s + self._failover_s < deadline_s:
                    raise ReplicaError(f"more than {self._failover_s:g} s behind")  # or its queue would only grow
                else:
                    raise self._timeout(f"{self.address} is slow")
            except ReplicaError as error:
                self.leave_replica(str(error))
        reply = request.reply
        if reply.status >= _REFUSED:
            if reply.status != _EXPIRED:
                error_type = InputError if reply.status == _REFUSED else TicktrimError
                raise error_type(reply.error.message)
            if not self._has_deadline:
                raise self._timeout(f"{self.address} is slow")
        window = request.window
        answer = Answer(reply, self._signal_shape, window.version)
        if answer.signal is not None or not window.version:
            window.version = answer.version
        return answer

    async def _reopen(self, log: RequestLog, deadline_s: float) -> bool:
        """Opens a stream to the next replica that answers. Returns whether that happened before the deadline."""
        log.expire(monotonic())  # before the search too, since a caller that cancels never gets past it
        found = await self.find_replica(deadline_s)
        now_s = monotonic()
        log.expire(now_s)
        if found:
            self._link.open(self.address)
            self._streaming = True
            self._silent_since_s = now_s
            log.flush(self._link.send, time_ns())
        return found and now_s < deadline_s

    def _timeout(self, reason: str) -> TicktrimError:
        if self._closed:
            return TicktrimError("the client was closed before the reply came")
        return ReplyTimeoutError(f"no reply within {self._timeout_s:g} s ({reason})")

    def numbers(self, values: ArrayLike, what: str, shape: Dimensions) -> np.ndarray:
        """`values` as a checked array of the model's type. `what` names them in errors."""
        dtype = self.log.dtype
        given = as_array(values, shape, what)
        if dtype == np.float64 and given.dtype.kind == "f" and given.itemsize < dtype.itemsize:
            raise InputError(f"{what} is {given.dtype}, which rounds prices: give this model float64")
        return as_numbers(given, dtype, shape, what, self.log.model.missing)
