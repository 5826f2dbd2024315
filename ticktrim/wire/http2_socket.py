"""An HTTP/2 session on a non-blocking socket, with or without TLS."""

import socket
import ssl
from contextlib import suppress

from ticktrim.wire.http2 import Http2Session

_TLS_RECORD_BYTES = 16 * 1024


class TlsLayer:
    """TLS in memory. The socket stays a plain one, which can be polled and can say when its bytes arrived."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """A client gives the name that the server's certificate must hold, and a server gives none."""
        self.established = False
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)

    def shake_hands(self, received: bytes) -> bytes:
        """One step of the handshake. Returns what to send. Repeat it until `established`."""
        self._incoming.write(received)
        with suppress(ssl.SSLWantReadError):
            self._tls.do_handshake()
            self.established = True
        return self._outgoing.read()

    def decrypt(self, received: bytes) -> bytes:
        self._incoming.write(received)
        plain = b""
        try:
            while self._incoming.pending:
                if not (record := self._tls.read(_TLS_RECORD_BYTES)):
                    self._incoming.read()  # the peer has closed its side, and the socket's end follows
                plain += record
        except ssl.SSLWantReadError:
            pass  # the rest of a record is still to come
        return plain

    def encrypt(self, plain: bytes) -> bytes:
        if plain:
            self._tls.write(plain)
        return self._outgoing.read()


class Http2Socket:
    """Its owner reads the socket and calls `receive`. Any `OSError` means that the connection is lost."""

    def __init__(self, connected: socket.socket, tls: TlsLayer | None, session: Http2Session) -> None:
        connected.setblocking(False)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket = connected
        self.session = session
        self.unsent = b""  # what the socket had no room for: call `flush` once it is writable
        self._tls = tls

    def receive(self, received: bytes) -> None:
        self.session.receive(self._tls.decrypt(received) if self._tls else received)

    def flush(self) -> None:
        """Takes more from the session only when all before it has left, so a deaf peer holds up its streams."""
        if self.unsent:
            self._write(self.unsent)
            if self.unsent:
                return
        output = self.session.output()
        if self._tls:
            output = self._tls.encrypt(output)
        if output:
            self._write(output)

    def close(self) -> None:
        self.socket.close()
        self.session.close()

    def _write(self, output: bytes) -> None:
        try:
            self.unsent = output[self.socket.send(output, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            self.unsent = output
