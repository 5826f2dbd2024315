"""A pipe to one replica over grpcio, which runs anywhere."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

import grpc

from ticktrim.client.channel import Tls, open_channel
from ticktrim.client.request_log import ReplicaError
from ticktrim.wire.codec import DESCRIBE, STREAM


class GrpcioPipe:
    """A `Pipe`. Each has a channel of its own, so each looks its name up and reads its TLS files afresh."""

    def __init__(self, address: str, tls: Tls | None, timeout_s: float) -> None:
        try:
            self._channel = open_channel(grpc, address, tls)
        except OSError as error:  # a TLS file, in the middle of its renewal
            raise ReplicaError(str(error)) from None
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()  # None ends it
        self._inbox: SimpleQueue[bytes | ReplicaError] = SimpleQueue()
        self._call: grpc.Call | None = None
        self._notify: Callable[[], object] = lambda: None
        try:
            self.description: bytes = self._channel.unary_unary(DESCRIBE)(b"", timeout_s)
        except grpc.RpcError as error:
            self._channel.close()
            raise _failure(error) from None

    def open(self) -> None:
        # gRPC cannot read with a timeout, and a hand-over from a reading thread would put one more wake-up on each
        # round trip. So that thread only asks for replies, and gRPC's own delivers them as it deserializes.
        call = self._call = self._channel.stream_stream(STREAM, None, self._deliver)(iter(self._outbox.get, None))
        Thread(target=self._ask_for_replies, args=(call,), name="ticktrim-reader", daemon=True).start()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def take(self, timeout_s: float) -> bytes | None:
        try:
            message = self._inbox.get(True, timeout_s)
        except Empty:
            return None
        if isinstance(message, ReplicaError):
            self._inbox.put(message)
            raise message
        return message

    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], None]) -> None:
        self._notify = lambda: loop.call_soon_threadsafe(wake)

    def close(self) -> None:
        """Closing a channel waits for gRPC's threads, which are gone if Python is exiting. So the reader does that."""
        self._outbox.put(None)
        if self._call is None:
            self._channel.close()
        else:
            self._call.cancel()

    def _ask_for_replies(self, call: grpc.Call) -> None:
        with suppress(grpc.RpcError):
            for _ in call:
                pass
        self._deliver(_failure(call))
        self._channel.close()

    def _deliver(self, message: bytes | ReplicaError) -> bool:
        self._inbox.put(message)
        with suppress(RuntimeError):  # the loop is closed
            self._notify()
        return True


def _failure(call: grpc.Call) -> ReplicaError:
    return ReplicaError(call.details() or f"it ended the call with {call.code().name}")
