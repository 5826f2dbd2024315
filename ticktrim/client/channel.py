"""Where the replicas are, and how a channel to one is set up."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from ticktrim.errors import InputError

_OPTIONS = [
    # gRPC would wait up to two minutes before it tried a restarted server again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),
    # Its retries copy every message, and cannot refill a window.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    # Ticks go straight to the server, whatever https_proxy says.
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the system's roots vouch for the server. `cert` and `key` make it mutual."""

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None

    def check(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InputError("mutual TLS needs the client's certificate and its key: give both")
        try:
            self.context()
        except OSError as error:
            raise InputError(
                f"cannot use the TLS files ({error}): give PEM certificates and the matching, unencrypted key"
            ) from None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca:
            context.load_verify_locations(self.ca)
        else:
            context.load_default_certs()
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password="")
        context.set_alpn_protocols(["h2"])
        return context

    def credentials(self) -> grpc.ChannelCredentials:
        ca, key, cert = (Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)


def addresses(targets: str | Sequence[str]) -> list[str]:
    """One target or several, as a list."""
    listed = [targets] if isinstance(targets, str) else list(targets)
    if not listed or not all(listed):
        raise InputError("a server's address is missing: give HOST:PORT or unix:PATH")
    return listed


def open_channel(api: Any, address: str, tls: Tls | None) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if tls is None:
        return api.insecure_channel(address, _OPTIONS)
    return api.secure_channel(address, tls.credentials(), _OPTIONS)
