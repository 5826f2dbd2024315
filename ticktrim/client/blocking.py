"""The blocking client."""

import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, Self, TypeVar

import grpc
from numpy.typing import ArrayLike

from ticktrim.client.channel import Tls, addresses, cause, open_channel
from ticktrim.client.request_log import ReplicaError, Request
from ticktrim.client.session import FAILOVER_S, TIMEOUT_S, Answer, ClientSession
from ticktrim.errors import TicktrimError
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import DESCRIBE, STREAM

_Returned = TypeVar("_Returned")


class Client:
    """Sends ticks to one of `targets` and returns their signals.

    When that replica dies, or is silent for `failover_s`, the client moves to the next and refills it.
    A call with no reply after `timeout_s` raises `ReplyTimeoutError`. Threads may share a client: they take turns.
    """

    def __init__(
        self,
        targets: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout_s: float = TIMEOUT_S,
        failover_s: float = FAILOVER_S,
        tls: Tls | None = None,
    ) -> None:
        self._link = BlockingLink(addresses(targets), tls)
        self._session = ClientSession(self._link, addresses(targets), timeout_s, failover_s)
        self._lock = Lock()
        try:
            run_sync(self._session.connect())
        except BaseException:
            self.close()
            raise

    @property
    def model(self) -> pb.Description:
        """How the replica in use described its model when the client reached it."""
        return self._session.log.model

    @property
    def address(self) -> str:
        """The replica in use."""
        return self._session.address

    def push(self, symbol: str, tick: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> Answer:
        """Appends one tick to the symbol's window. A tick that raises `InputError` did not enter it."""
        return self._call(self._session.push, symbol, tick, sequence, event_time_ns)

    def predict(self, window: ArrayLike) -> Answer:
        """The signal for one whole window, oldest tick first."""
        return self._call(self._session.predict, window)

    def prime(self, symbol: str, ticks: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> None:
        """Replaces the symbol's window. `sequence` and `event_time_ns` are those of the last tick."""
        self._call(self._session.prime, symbol, ticks, sequence, event_time_ns)

    def reset(self, symbol: str) -> None:
        """Forgets the symbol, here and on the server."""
        self._call(self._session.reset, symbol)

    def close(self) -> None:
        with self._lock:
            self._session.close()
            self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, submit: Callable[..., Request], *arguments: Any) -> Answer:
        with self._lock:
            try:
                return run_sync(self._session.answer(submit(*arguments)))
            except TicktrimError:
                raise
            except BaseException:
                # Ctrl-C can strike between taking a reply and recording it, which would pair all later ones wrongly.
                self._session.leave_replica("the client was interrupted")
                raise

    def __del__(self) -> None:
        # gRPC's threads would keep a forgotten client's stream, and its state on the server, for ever.
        if hasattr(self, "_lock"):
            self._link.drop()


def run_sync(steps: Coroutine[Any, Any, _Returned]) -> _Returned:
    """Runs a coroutine that never suspends."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("a blocking link suspended")


class BlockingLink:
    """A `Link` over gRPC's blocking API. Its coroutines block the thread and never suspend."""

    def __init__(self, targets: Sequence[str], tls: Tls | None) -> None:
        self.channels = {address: open_channel(grpc, address, tls) for address in targets}
        self._describing: Any = None
        self._call: Any = None

    async def describe(self, address: str, timeout_s: float, wait_s: float) -> pb.Description | None:
        if self._describing is None:
            self._describing = self.channels[address].unary_unary(DESCRIBE).future(b"", timeout_s)
        try:
            message = self._describing.result(wait_s)
        except grpc.FutureTimeoutError:
            return None
        except grpc.RpcError as error:
            raise ReplicaError(cause(error)) from None
        self._describing = None
        return pb.Description.FromString(message)

    def open(self, address: str) -> None:
        # Each stream has queues of its own, so nothing from a dropped one is ever read.
        outbox: SimpleQueue[Any] = SimpleQueue()
        inbox: SimpleQueue[Any] = SimpleQueue()

        def deliver(message: bytes) -> bool:
            inbox.put(message)
            return True

        def exchange() -> Iterator[bytes]:
            # gRPC cannot read with a timeout, and a reader thread would put one more wake-up on each round
            # trip. So its own sending thread asks for the reply, and its polling thread delivers it.
            call = outbox.get()  # the call itself comes first, then messages, then None to end
            try:
                for message in iter(outbox.get, None):
                    yield message
                    next(call)
            except (grpc.RpcError, StopIteration):
                return

        self._outbox = outbox
        self._inbox = inbox
        self._call = self.channels[address].stream_stream(STREAM, None, deliver)(exchange())
        outbox.put(self._call)
        self._call.add_done_callback(lambda _: inbox.put(None))  # tells `receive` that the stream has ended

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    async def receive(self, timeout_s: float) -> bytes | None:
        try:
            message = self._inbox.get(True, timeout_s)
        except Empty:
            return None
        if message is None:
            raise ReplicaError(cause(self._call))
        return message

    def drop(self) -> None:
        self._describing = None  # gRPC cancels a call that nobody holds
        if self._call is not None:
            self._call.cancel()
            self._outbox.put(None)
            self._call = None

    async def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def close(self) -> None:
        for channel in self.channels.values():
            channel.close()
