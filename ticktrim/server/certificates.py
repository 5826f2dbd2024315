"""TLS files that are renewed in place while the server runs."""

import logging
import ssl
import threading
from dataclasses import dataclass

from ticktrim.errors import InputError
from ticktrim.server.listen import ServerTls

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Credentials:
    """One consistent set of the files: as PEM for grpcio, and as a context for everything else."""

    pem: tuple[bytes, bytes, bytes | None]  # the certificate chain, its key, and the clients' authority
    context: ssl.SSLContext


class Certificates:
    """Ask it for each new connection. Connections that are open keep what they began with."""

    def __init__(self, files: ServerTls, protocol: str) -> None:
        """`protocol` is what ALPN offers. Refuses files that cannot be used."""
        self._files = files
        self._protocol = protocol
        self._lock = threading.Lock()
        self._complaint = ""
        context = self._new_context()
        self._credentials = Credentials(self._read(), context)

    def current(self) -> Credentials:
        """Reads the files, so call it off the serving thread. Half-renewed ones leave the last good set in use."""
        with self._lock:
            try:
                pem = self._read()
                if pem != self._credentials.pem:
                    context = self._new_context()
                    if pem == self._read():  # or else they changed again meanwhile
                        self._credentials = Credentials(pem, context)
                        _log.info("the TLS files were renewed")
                self._complaint = ""
            except (OSError, InputError) as error:
                if str(error) != self._complaint:
                    self._complaint = str(error)
                    _log.warning("keeping the last good TLS files: %s", error)
            return self._credentials

    def _read(self) -> tuple[bytes, bytes, bytes | None]:
        files = self._files
        client_ca = files.client_ca.read_bytes() if files.client_ca else None
        return files.certificate.read_bytes(), files.key.read_bytes(), client_ca

    def _new_context(self) -> ssl.SSLContext:
        context = self._files.context()
        context.set_alpn_protocols([self._protocol])
        context.options |= ssl.OP_NO_RENEGOTIATION  # HTTP/2 forbids it
        return context
