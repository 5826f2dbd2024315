"""Where the server listens, and who may connect."""

import ipaddress
import os
import socket
import ssl
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ticktrim.errors import InputError


@dataclass(frozen=True)
class Address:
    """Somewhere to listen."""

    host: str  # an IP address, or a Unix socket's path
    port: int | None  # None for a Unix socket

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return self.port is None or ipaddress.ip_address(self.host).is_loopback


def parse_address(text: str) -> Address:
    """A name becomes one IP address: given several, gRPC would settle for whichever is free."""
    if text.startswith("unix:"):
        return Address(os.path.abspath(text.removeprefix("unix:").removeprefix("//")), None)
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"{text!r} is not an address: give HOST:PORT, like 127.0.0.1:50051, or unix:PATH")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot resolve {host!r} ({error}): give an IP address") from None
    return Address(str(min(found, key=lambda entry: entry[0])[4][0]), int(port))  # IPv4 first


def check_free(address: Address, option: str) -> None:
    """gRPC would take a live Unix socket from its owner, and reports a busy port over many lines."""
    try:
        if address.port is not None:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.create_server((address.host, address.port), family=family).close()
            return
        with socket.socket(socket.AF_UNIX) as probe:
            if not os.path.lexists(address.host):
                probe.bind(address.host)
                os.unlink(address.host)
            elif not stat.S_ISSOCK(os.lstat(address.host).st_mode):
                raise OSError("a file is in the way")
            else:
                probe.setblocking(False)
                try:
                    probe.connect(address.host)
                except ConnectionRefusedError:
                    return  # left by a server that was killed
                raise OSError("another server listens there")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot listen on {address} ({cause}): choose another {option}") from None


@dataclass(frozen=True)
class ServerTls:
    """The files by which a server proves who it is, and checks its clients."""

    certificate: Path
    key: Path
    client_ca: Path | None  # clients must show a certificate that this authority signed

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise InputError(
                f"cannot use the TLS files ({error}): give PEM certificates and the matching, unencrypted key"
            ) from None
        return context


class _Port(NamedTuple):
    address: Address
    option: str  # that names it
    waiver: str  # the option that opens it to other hosts without authentication
    waived: bool


@dataclass(frozen=True)
class Endpoints:
    """Every port that a server opens."""

    grpc: tuple[Address, ...]
    metrics: Address | None
    health: Address | None = None  # plaintext, and health checks alone: Kubernetes probes cannot do TLS
    tls: ServerTls | None = None
    insecure: bool = False
    insecure_metrics: bool = False

    @property
    def metrics_tls(self) -> ServerTls | None:
        """Metrics are plain HTTP on loopback and where the operator said so, and mutual TLS elsewhere."""
        if self.metrics is None or self.metrics.is_local or self.insecure or self.insecure_metrics:
            return None
        return self.tls

    def check(self) -> None:
        """Refuses ports that are unsafe or taken."""
        authenticates = self.tls is not None and self.tls.client_ca is not None
        ports = self._ports()
        for port in ports:
            if not (port.address.is_local or authenticates or port.waived):
                raise InputError(
                    f"{port.option} {port.address} is open to other hosts and nothing authenticates them: "
                    f"pass --tls-cert, --tls-key and --tls-client-ca, or {port.waiver}"
                )
        named = [port.address for port in ports if port.address.port != 0]
        if len(set(named)) < len(named):
            raise InputError("the same address is given twice: give each option its own")
        for port in ports:
            check_free(port.address, port.option)

    def _ports(self) -> list[_Port]:
        ports = [_Port(address, "--listen", "--insecure", self.insecure) for address in self.grpc]
        if self.health:
            ports.append(_Port(self.health, "--health", waiver="", waived=True))
        if self.metrics:
            if self.metrics.port is None:
                raise InputError("Prometheus cannot scrape a Unix socket: give --metrics HOST:PORT, or off")
            ports.append(_Port(self.metrics, "--metrics", "--insecure-metrics", self.insecure or self.insecure_metrics))
        return ports
