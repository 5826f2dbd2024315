"""The link of both clients and of `replay`: one pipelined stream to one replica at a time.

It runs over libnghttp2 where that is installed, and over grpcio elsewhere. The two kinds of link differ only in how
they wait.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent import futures
from threading import Thread
from typing import Protocol

from ticktrim.client.channel import Tls
from ticktrim.client.grpcio_pipe import GrpcioPipe
from ticktrim.client.polled_pipe import PolledPipe, is_plain_address
from ticktrim.client.request_log import ReplicaError
from ticktrim.wire import nghttp2
from ticktrim.wire import signals_pb2 as pb


class Pipe(Protocol):
    """A connection to one replica. Once that has failed, and its replies are taken, taking raises `ReplicaError`."""

    description: bytes  # its answer to `Describe`

    def open(self) -> None:
        """Opens the stream of ticks."""

    def send(self, message: bytes, /) -> None:
        """Never waits."""

    def take(self, timeout_s: float, /) -> bytes | None:
        """The next reply, or None if there is none in time."""

    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], None]) -> None:
        """Has the loop call `wake` whenever there may be something to take."""

    def close(self) -> None: ...


class _Link:
    """Connects and asks for the description on a thread, so that a caller can stop waiting and come back."""

    def __init__(self, tls: Tls | None) -> None:
        if tls:
            tls.check()
        self._tls = tls
        self._polled = nghttp2.is_default()
        self._connecting: futures.Future[Pipe] | None = None
        self._pipe: Pipe | None = None

    def open(self, address: str) -> None:
        """To the replica that has just described itself."""
        assert self._pipe
        self._pipe.open()
        self.send = self._pipe.send  # which saves a call for each tick

    def drop(self) -> None:
        if self._connecting:
            self._connecting.add_done_callback(_close_if_connected)
            self._connecting = None
        if self._pipe:
            self._pipe.close()
            self._pipe = None

    def _connect(self, address: str, timeout_s: float) -> futures.Future[Pipe]:
        if self._connecting is None:
            self.drop()
            connecting = self._connecting = futures.Future()
            connecting.set_running_or_notify_cancel()
            kind = PolledPipe if self._polled and is_plain_address(address) else GrpcioPipe

            def connect() -> None:
                try:
                    connecting.set_result(kind(address, self._tls, timeout_s))
                except Exception as error:
                    connecting.set_exception(error)

            Thread(target=connect, name="ticktrim-connect", daemon=True).start()
        return self._connecting

    def _description(self) -> pb.Description | None:
        connecting = self._connecting
        if connecting is None or not connecting.done():
            return None
        self._connecting = None
        self._pipe = connecting.result()
        return pb.Description.FromString(self._pipe.description)


def _close_if_connected(connecting: futures.Future[Pipe]) -> None:
    if connecting.exception() is None:
        connecting.result().close()


class BlockingLink(_Link):
    """A `Link` whose coroutines block the thread and never suspend."""

    async def describe(self, address: str, timeout_s: float, wait_s: float) -> pb.Description | None:
        futures.wait([self._connect(address, timeout_s)], wait_s)
        return self._description()

    def open(self, address: str) -> None:
        super().open(address)
        assert self._pipe
        self.take = self._pipe.take

    async def receive(self, timeout_s: float) -> bytes | None:
        return self.take(timeout_s)

    async def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)


class AsyncLink(_Link):
    """A `Link` on the running event loop. Cancelling a wait loses nothing."""

    def __init__(self, tls: Tls | None) -> None:
        super().__init__(tls)
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def describe(self, address: str, timeout_s: float, wait_s: float) -> pb.Description | None:
        connected = asyncio.wrap_future(self._connect(address, timeout_s))
        try:
            await asyncio.wait([connected], timeout=wait_s)
        finally:
            if not connected.cancel():
                connected.exception()  # or asyncio would log it, though it is raised below
        return self._description()

    def open(self, address: str) -> None:
        super().open(address)
        assert self._pipe
        self._loop = asyncio.get_running_loop()
        self._pipe.watch(self._loop, self._wake)

    async def receive(self, timeout_s: float) -> bytes | None:
        loop = self._loop
        pipe = self._pipe
        until_s = loop.time() + timeout_s
        while pipe and pipe is self._pipe:
            if (message := pipe.take(0)) is not None or loop.time() >= until_s:
                return message
            # Setting a timer costs as much as encoding a tick. So an earlier one is kept, and the loop waits again.
            if self._timer is None or self._timer.when() > until_s:
                if self._timer:
                    self._timer.cancel()
                self._timer = loop.call_at(until_s, self._on_timer)
            self._waiter = loop.create_future()
            await self._waiter
        raise ReplicaError("dropped")

    def drop(self) -> None:
        super().drop()
        self._wake()

    async def sleep(self, duration_s: float) -> None:
        await asyncio.sleep(duration_s)

    def _on_timer(self) -> None:
        self._timer = None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
