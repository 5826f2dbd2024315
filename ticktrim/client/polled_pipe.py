"""A pipe to one replica over libnghttp2. The caller's own thread writes and reads the socket."""

import asyncio
import re
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Thread
from time import monotonic

from ticktrim.client.channel import Tls
from ticktrim.client.request_log import ReplicaError
from ticktrim.system.timers import wait_for_socket
from ticktrim.wire import nghttp2
from ticktrim.wire.codec import DESCRIBE, STREAM
from ticktrim.wire.framing import CONTENT_TYPE, MessageReader, StatusError, details_of, framed
from ticktrim.wire.http2 import Http2Session, Http2Stream
from ticktrim.wire.http2_socket import Http2Socket, TlsLayer

SPIN_S = 200e-6  # a reply is polled for this long before the thread sleeps: waking costs as much as the round trip
TEND_EVERY_S = 2.0  # an idle client must still answer the server's pings
_MOST_WAITS_UNSPUN = 64  # after spins that were in vain, as they are with a distant or slow server
_READ_BYTES = 64 * 1024
_WINDOW_BYTES = 16 * 2**20
_LONGEST_REPLY_BYTES = 4 * 2**20  # as in grpcio
_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})")


def is_plain_address(address: str) -> bool:
    """HOST:PORT or unix:PATH, and none of the other schemes that gRPC's resolvers know."""
    return address.startswith("unix:") or bool(_HOST_AND_PORT.fullmatch(address))


class PolledPipe:
    """A `Pipe`. A thread of its own looks after the connection while the caller is away, and closes it."""

    def __init__(self, address: str, tls: Tls | None, timeout_s: float) -> None:
        deadline_s = monotonic() + timeout_s
        try:
            self._connection = _connect(address, tls, timeout_s)
        except (OSError, UnicodeError) as error:
            raise ReplicaError(f"failed to connect: {error}") from None
        self._session = self._connection.session
        self._descriptor = self._connection.socket.fileno()
        readable = select.poll()
        readable.register(self._descriptor, select.POLLIN)
        self._poll = readable.poll
        self._headers = {
            ":scheme": "https" if tls else "http",
            ":authority": "localhost" if address.startswith("unix:") else address,
            "te": "trailers",
            "content-type": CONTENT_TYPE,
        }
        self._lock = Lock()
        self._closing = Event()
        self._failure: str | None = None
        self._stream = Http2Stream(0)  # stands in until a call is made
        self._loop: asyncio.AbstractEventLoop | None = None
        self._unspun_waits = 0  # still to come
        self._next_unspun_waits = 1
        Thread(target=self._tend_until_closed, name="ticktrim-keepalive", daemon=True).start()
        try:
            self.description = self._describe(deadline_s)
        except BaseException:
            self.close()
            raise

    def open(self) -> None:
        self._call(STREAM)

    def send(self, message: bytes, flags: int = nghttp2.FLAG_NONE) -> None:
        with self._lock:
            if self._failure is None and not self._stream.closed:
                self._stream.outbox += framed(message)
                try:
                    self._session.send(self._stream, flags)
                    self._connection.flush()
                except OSError as error:
                    self._failure = str(error)
                if self._loop and self._connection.unsent:
                    self._loop.add_writer(self._descriptor, self._on_ready)

    def take(self, timeout_s: float) -> bytes | None:
        with self._lock:
            message = self._next_reply()
            if message is not None or self._loop:
                return message
            now_s = monotonic()
            until_s = now_s + timeout_s
            spin_until_s = now_s if self._unspun_waits else now_s + SPIN_S
            slept = False
            while True:
                if self._poll(0):
                    self._read()
                    if (message := self._next_reply()) is not None:
                        if self._stream.outbox or self._connection.unsent:
                            self._flush()
                        self._learn(slept)
                        return message
                    self._flush()
                elif now_s >= spin_until_s:
                    self._flush()
                    writing = select.POLLOUT if self._connection.unsent else 0
                    wait_for_socket(self._descriptor, select.POLLIN | writing, until_s - now_s)
                    slept = True
                now_s = monotonic()
                if now_s >= until_s:
                    return None

    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._loop = loop
        loop.add_reader(self._descriptor, self._on_ready)

    def close(self) -> None:
        self._unwatch()
        self._failure = self._failure or "closed"
        self._closing.set()

    def _describe(self, deadline_s: float) -> bytes:
        self._call(DESCRIBE)
        self.send(b"", nghttp2.FLAG_END_STREAM)
        if (description := self.take(deadline_s - monotonic())) is None:
            raise ReplicaError("Deadline Exceeded")
        return description

    def _call(self, path: str) -> None:
        with self._lock:
            try:
                self._stream = self._session.request({":method": "POST", ":path": path, **self._headers})
            except OSError as error:
                self._failure = str(error)
                return
            self._reader = MessageReader(self._stream.inbox, _LONGEST_REPLY_BYTES)
            self._flush()

    def _next_reply(self) -> bytes | None:
        stream = self._stream
        if stream.inbox:
            try:
                message = self._reader.take()
            except StatusError as error:
                raise ReplicaError(str(error)) from None
            if message is not None:
                if self._failure is None:
                    self._session.credit(stream, self._reader.taken)
                return message
        if stream.peer_ended or stream.closed:
            raise ReplicaError(details_of(stream.headers) or "it ended the stream")
        if self._failure is not None:
            raise ReplicaError(self._failure)
        return None

    def _learn(self, slept: bool) -> None:
        """Each spin that was in vain doubles the number of waits that go without one."""
        if self._unspun_waits:
            self._unspun_waits -= 1
        elif slept:
            self._unspun_waits = self._next_unspun_waits
            self._next_unspun_waits = min(2 * self._next_unspun_waits, _MOST_WAITS_UNSPUN)
        else:
            self._next_unspun_waits = 1

    def _read(self) -> None:
        try:
            if not (received := self._connection.socket.recv(_READ_BYTES)):
                raise ConnectionResetError("it closed the connection")
            self._connection.receive(received)
        except BlockingIOError:
            pass
        except OSError as error:
            self._failure = str(error)
        except BaseException:  # Ctrl-C may have lost what was read
            self._failure = "the client was interrupted"
            raise

    def _flush(self) -> None:
        try:
            if self._failure is None:
                self._connection.flush()
        except OSError as error:
            self._failure = str(error)

    def _tend(self) -> None:
        if self._failure is None:
            self._read()
            self._flush()

    def _on_ready(self) -> None:
        assert self._loop
        with self._lock:
            was_blocked = bool(self._connection.unsent)
            self._tend()
            if self._failure is not None:
                self._unwatch()
            elif self._connection.unsent:
                self._loop.add_writer(self._descriptor, self._on_ready)
            elif was_blocked:
                self._loop.remove_writer(self._descriptor)
        self._wake()

    def _unwatch(self) -> None:
        if self._loop and not self._loop.is_closed() and not self._closing.is_set():
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)

    def _tend_until_closed(self) -> None:
        while not self._closing.wait(TEND_EVERY_S):
            if self._loop:
                with suppress(RuntimeError):  # the loop is closed
                    self._loop.call_soon_threadsafe(self._on_ready)
            elif not self._lock.locked():  # a caller that holds it is reading anyway
                with self._lock:
                    self._tend()
        with self._lock:
            self._connection.close()


def _connect(address: str, tls: Tls | None, timeout_s: float) -> Http2Socket:
    """Looks the name up and reads the TLS files each time, so that new addresses and renewals are seen at once."""
    if address.startswith("unix:"):
        host = "localhost"
        connected = socket.socket(socket.AF_UNIX)
    else:
        host, _, port = address.rpartition(":")
        host = host.strip("[]")
        connected = socket.create_connection((host, int(port)), timeout_s)
    try:
        if connected.family == socket.AF_UNIX:
            connected.settimeout(timeout_s)
            connected.connect(address.removeprefix("unix:").removeprefix("//"))
        layer = _shake_hands(connected, TlsLayer(tls.context(), host)) if tls else None
        session = Http2Session(server=False, window_bytes=_WINDOW_BYTES, most_streams=0)
        connection = Http2Socket(connected, layer, session)
        connection.receive(b"")  # whatever came along with the end of the TLS handshake
        return connection
    except BaseException:
        connected.close()
        raise


def _shake_hands(connected: socket.socket, tls: TlsLayer) -> TlsLayer:
    connected.sendall(tls.shake_hands(b""))
    while not tls.established:
        if not (received := connected.recv(_READ_BYTES)):
            raise ConnectionResetError("it closed the connection during the TLS handshake")
        connected.sendall(tls.shake_hands(received))
    return tls
