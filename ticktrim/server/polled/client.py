"""One client's connection to the polled transport."""

import socket
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter_ns

from grpc import StatusCode

from ticktrim.runtime.sequences import Connection
from ticktrim.server.polled.arrivals import TimedReader
from ticktrim.server.polled.call import Call, Port
from ticktrim.server.transport import KEEPALIVE_S, WINDOW_BYTES
from ticktrim.wire.http2 import Http2Session, Http2Stream
from ticktrim.wire.http2_socket import Http2Socket, TlsLayer

_ACKNOWLEDGE_ONCE = 2  # Linux takes an even value to mean: now, and then delay acknowledgements again


class ConnectedClient:
    """Reads the socket when the poller says so, and hands what came to the calls that it belongs to."""

    def __init__(
        self, port: Port, connected: socket.socket, tls: TlsLayer | None, on_close: Callable[["ConnectedClient"], None]
    ) -> None:
        self._port = port
        self._on_close = on_close
        self._connection = Connection()
        self._session = Http2Session(server=True, window_bytes=WINDOW_BYTES, most_streams=port.most_calls)
        self._wire = Http2Socket(connected, tls, self._session)
        self._reader = TimedReader(connected)
        self._descriptor = connected.fileno()
        self._is_tcp = connected.family != socket.AF_UNIX
        self._calls: dict[Http2Stream, Call] = {}
        self._blocked = False  # the socket has no room for what is unsent, and is not read until it has
        self._dispatching = False
        self._pinged_ns = 0
        self._closed = False

    def start(self) -> None:
        self._port.poller.watch(self._descriptor, self._on_ready)
        try:
            self._wire.receive(b"")  # whatever came along with the end of the TLS handshake
        except OSError:
            self.close()
        self._dispatch()

    def keep_alive(self) -> None:
        """Call it often. Pings a client that has gone silent, and closes the connection if that gets no answer."""
        now_ns = perf_counter_ns()
        _, heard_ns, _ = self._reader.span
        if self._pinged_ns > heard_ns:
            if now_ns - self._pinged_ns > KEEPALIVE_S * 1e9:
                self.close()
        elif now_ns - heard_ns > KEEPALIVE_S * 1e9:
            self._pinged_ns = now_ns
            self._session.ping()
            self._flush()

    def say_goodbye(self) -> None:
        for call in self._calls.values():
            call.end(StatusCode.UNAVAILABLE, "the server is shutting down: use another")
        self._session.say_goodbye()
        self._dispatch()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        while self._calls:
            self._calls.popitem()[1].release()
        self._connection.close()
        self._port.poller.forget(self._descriptor)
        # Closing a socket with unread bytes resets it. This first sends what was written, and an orderly end.
        with suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_WR)
        self._wire.close()
        self._on_close(self)

    def _on_ready(self, polled_ns: int) -> None:
        if not self._blocked:
            try:
                received = self._reader.read(polled_ns)
                if not received:
                    raise ConnectionResetError
                self._wire.receive(received)
                if self._is_tcp and not self._session.changed:
                    self._acknowledge()
            except BlockingIOError:
                return
            except OSError:
                self.close()
                return
        self._dispatch()

    def _acknowledge(self) -> None:
        """grpc++ follows each reply with a window update, which gets no answer that could carry TCP's acknowledgement.

        The kernel would send that while the next tick is read, which takes as long as writing its reply.
        """
        self._wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, _ACKNOWLEDGE_ONCE)

    def _dispatch(self) -> None:
        """Tells each call whose stream has changed, and sends whatever else the session has to say."""
        changed = self._session.changed
        span = self._reader.span
        self._dispatching = True
        while not self._closed:
            if not changed:
                self._flush()
                if not changed:
                    break
            stream = next(iter(changed))
            del changed[stream]
            call = self._calls.get(stream)
            if stream.closed:
                if call:
                    self._calls.pop(stream).release()
                continue
            if call is None:
                call = self._calls[stream] = Call(self._port, self._connection, self._session, stream, self._flush)
            call.on_change(span)
        self._dispatching = False
        if not (self._calls or self._closed or self._blocked) and self._session.is_over:
            self.close()

    def _flush(self) -> None:
        if self._closed:
            return
        try:
            self._wire.flush()
        except OSError:
            self.close()
            return
        if self._blocked != bool(self._wire.unsent):
            self._blocked = not self._blocked
            self._reader.behind = True
            self._port.poller.wait_for(self._descriptor, writing=self._blocked)
        if self._session.changed and not self._dispatching:
            self._port.poller.queue(self._dispatch)
