"""The asyncio client."""

import asyncio
from collections import deque
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, Self

import grpc
from numpy.typing import ArrayLike

from ticktrim.client.channel import Tls, addresses, cause, open_channel
from ticktrim.client.request_log import ReplicaError, Request
from ticktrim.client.session import FAILOVER_S, TIMEOUT_S, Answer, ClientSession
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import DESCRIBE, STREAM


class AsyncClient:
    """`Client` for asyncio: use it in `async with`.

    Concurrent calls share one stream, and none waits for another's reply before it is sent.
    A cancelled call's tick still counts, as after a timeout.
    """

    def __init__(
        self,
        targets: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout_s: float = TIMEOUT_S,
        failover_s: float = FAILOVER_S,
        tls: Tls | None = None,
    ) -> None:
        self._link = _AsyncLink(tls)
        self._session = ClientSession(self._link, addresses(targets), timeout_s, failover_s)
        self._reading = asyncio.Lock()

    @property
    def model(self) -> pb.Description:
        """How the replica in use described its model when the client reached it."""
        return self._session.log.model

    @property
    def address(self) -> str:
        """The replica in use."""
        return self._session.address

    async def push(self, symbol: str, tick: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> Answer:
        """Appends one tick to the symbol's window. A tick that raises `InputError` did not enter it."""
        return await self._answer(self._session.push(symbol, tick, sequence, event_time_ns))

    async def predict(self, window: ArrayLike) -> Answer:
        """The signal for one whole window, oldest tick first."""
        return await self._answer(self._session.predict(window))

    async def prime(self, symbol: str, ticks: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> None:
        """Replaces the symbol's window. `sequence` and `event_time_ns` are those of the last tick."""
        await self._answer(self._session.prime(symbol, ticks, sequence, event_time_ns))

    async def reset(self, symbol: str) -> None:
        """Forgets the symbol, here and on the server."""
        await self._answer(self._session.reset(symbol))

    async def close(self) -> None:
        self._session.close()
        for channel in self._link.channels.values():
            await channel.close()

    async def __aenter__(self) -> Self:
        try:
            await self._session.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _answer(self, request: Request) -> Answer:
        async with self._reading:
            return await self._session.answer(request)


class _Stream:
    """One call, written and read apart from its callers: cancelling a wait on the call itself would end it."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._outbox: deque[bytes] = deque()
        self._writing: Coroutine[asyncio.Future, None, None] | None = None
        self._inbox: deque[bytes] = deque()
        self._failure: str | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reader = asyncio.create_task(self._read())

    async def receive(self, timeout_s: float) -> bytes | None:
        loop = self._loop
        until_s = loop.time() + timeout_s
        while not self._inbox:
            if self._failure is not None:
                raise ReplicaError(self._failure)
            if loop.time() >= until_s:
                return None
            # Setting a timer costs as much as encoding a tick. So an earlier one is kept, and the loop waits again.
            if self._timer is None or self._timer.when() > until_s:
                if self._timer:
                    self._timer.cancel()
                self._timer = loop.call_at(until_s, self._on_timer)
            self._waiter = loop.create_future()
            await self._waiter
        return self._inbox.popleft()

    def end(self, failure: str) -> None:
        self._failure = failure
        self._wake()
        self._call.cancel()
        self._reader.cancel()

    def send(self, message: bytes) -> None:
        self._outbox.append(message)
        if self._writing is None:
            self._writing = self._write()
            self._advance_writer()

    def _advance_writer(self, _: object = None) -> None:
        """Runs the writer as a task would, except that it starts at once, and not a turn of the loop later."""
        assert self._writing
        try:
            self._writing.send(None).add_done_callback(self._advance_writer)
        except (StopIteration, asyncio.CancelledError):
            self._writing = None

    async def _write(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader learns why
            while self._outbox:
                await self._call.write(self._outbox.popleft())

    async def _read(self) -> None:
        with suppress(grpc.RpcError):
            while (message := await self._call.read()) is not grpc.aio.EOF:
                self._inbox.append(message)
                self._wake()
                await asyncio.sleep(0)  # its caller goes on before the next read is set up
        self.end(await self._call.details() or "it ended the stream")

    def _on_timer(self) -> None:
        self._timer = None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class _AsyncLink:
    """A `Link` over grpc.aio."""

    def __init__(self, tls: Tls | None) -> None:
        self._tls = tls
        self.channels: dict[str, Any] = {}
        self._describing: asyncio.Task[pb.Description | str] | None = None
        self._stream: _Stream | None = None

    async def describe(self, address: str, timeout_s: float, wait_s: float) -> pb.Description | None:
        if address not in self.channels:
            self.channels[address] = open_channel(grpc.aio, address, self._tls)
        if self._describing is None:
            self._describing = asyncio.create_task(self._ask(address, timeout_s))
        describing = self._describing
        done, _ = await asyncio.wait([describing], timeout=wait_s)
        if not done or describing.cancelled():
            return None
        self._describing = None
        if isinstance(answer := describing.result(), str):
            raise ReplicaError(answer)
        return answer

    async def _ask(self, address: str, timeout_s: float) -> pb.Description | str:
        """The description, or why there is none. asyncio would log an exception that no caller came back for."""
        try:
            return pb.Description.FromString(await self.channels[address].unary_unary(DESCRIBE)(b"", timeout=timeout_s))
        except grpc.RpcError as error:
            return cause(error)

    def open(self, address: str) -> None:
        self._stream = _Stream(self.channels[address].stream_stream(STREAM)())
        # The stream's methods become the link's, which saves a call for each tick.
        self.send = self._stream.send
        self.receive = self._stream.receive

    def drop(self) -> None:
        if self._describing:
            self._describing.cancel()
            self._describing = None
        if self._stream:
            self._stream.end("dropped")
            self._stream = None

    async def sleep(self, duration_s: float) -> None:
        await asyncio.sleep(duration_s)
