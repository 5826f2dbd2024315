"""The polled transport's listening sockets, and its clients from their first byte to the server's stop."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ticktrim.errors import InputError
from ticktrim.server.certificates import Certificates
from ticktrim.server.listen import Address
from ticktrim.server.polled.arrivals import READ_BYTES, SO_TIMESTAMPNS
from ticktrim.server.polled.call import Port
from ticktrim.server.polled.client import ConnectedClient
from ticktrim.server.polled.poller import Poller
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.server.transport import KEEPALIVE_S, STOP_GRACE_S, Services
from ticktrim.system.cores import Cores, may_spin
from ticktrim.wire.http2_socket import TlsLayer

_KEEPALIVE_CHECKS = 80  # in each `KEEPALIVE_S`
_ACCEPT_PAUSE_S = 1.0  # when the process has run out of files
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Listener:
    address: Address
    socket: socket.socket
    tls: Certificates | None
    port: Port


class PolledTransport:
    """A `Transport`."""

    def __init__(self, serving: ServingLoop, cores: Cores, stay_hot: bool) -> None:
        may_poll = may_spin(cores)
        habit = "" if may_poll or stay_hot else ", asleep between ticks under this CPU quota"
        self.description = f"poll{habit}; tick latency counts from arrival"
        self._serving = serving
        self._poller = Poller(serving, may_poll=may_poll, stay_hot=stay_hot)
        self._listeners: list[_Listener] = []
        self._clients: set[ConnectedClient] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def listen(self, addresses: list[Address], tls: Certificates | None, services: Services) -> list[Address]:
        paths = {f"/{service}/{name}": each for service, methods in services.items() for name, each in methods.items()}
        port = Port(self._serving, self._poller, paths)
        listeners = [_Listener(*_bind(address), tls, port) for address in addresses]
        self._listeners += listeners
        return [listener.address for listener in listeners]

    async def start(self) -> None:
        for listener in self._listeners:
            self._run(self._accept(listener))
        self._run(self._keep_alive())
        self._serving.background.resume()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for listener in self._listeners:
            if listener.address.port is None:
                Path(listener.address.host).unlink(missing_ok=True)
            listener.socket.close()
        for client in list(self._clients):
            client.say_goodbye()
        if self._clients:
            await asyncio.sleep(STOP_GRACE_S)
        for client in list(self._clients):
            client.close()
        self._poller.close()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: _Listener) -> None:
        while True:
            try:
                connected, _ = await asyncio.get_running_loop().sock_accept(listener.socket)
            except ConnectionError:
                continue  # it left while it waited
            except OSError as error:
                _log.warning("cannot accept a client on %s: %s", listener.address, error)
                await asyncio.sleep(_ACCEPT_PAUSE_S)
            else:
                self._run(self._admit(listener, connected))

    async def _admit(self, listener: _Listener, connected: socket.socket) -> None:
        try:
            async with asyncio.timeout(KEEPALIVE_S):
                tls = await _shake_hands(connected, listener.tls) if listener.tls else None
            client = ConnectedClient(listener.port, connected, tls, self._clients.discard)
        except OSError:  # it hung up, fell silent, or had no certificate
            connected.close()
            return
        self._clients.add(client)
        client.start()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEPALIVE_S / _KEEPALIVE_CHECKS)
            for client in list(self._clients):
                client.keep_alive()


async def _shake_hands(connected: socket.socket, certificates: Certificates) -> TlsLayer:
    """The files and the key exchange take a millisecond or so, which ticks must not wait for."""
    loop = asyncio.get_running_loop()
    tls = TlsLayer((await asyncio.to_thread(certificates.current)).context)
    while not tls.established:
        if not (received := await loop.sock_recv(connected, READ_BYTES)):
            raise ConnectionResetError
        await loop.sock_sendall(connected, await asyncio.to_thread(tls.shake_hands, received))
    return tls


def _bind(address: Address) -> tuple[Address, socket.socket]:
    """Returns the address with the port that it got. `Endpoints.check` has made sure that nobody listens there."""
    try:
        if address.port is None:
            bound = socket.socket(socket.AF_UNIX)
            if Path(address.host).is_socket():  # left by a server that was killed
                Path(address.host).unlink()
            bound.bind(address.host)
        else:
            both = ipaddress.ip_address(address.host).is_unspecified and socket.has_dualstack_ipv6()  # as in grpcio
            host = "::" if both else address.host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            bound = socket.create_server((host, address.port), family=family, dualstack_ipv6=both)
            with suppress(OSError):  # a sandbox may have no stamps, and then the polls bound the arrivals
                bound.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, True)
            address = replace(address, port=bound.getsockname()[1])
        bound.listen(socket.SOMAXCONN)
    except OSError as error:
        raise InputError(f"cannot listen on {address} ({error}): choose another address") from None
    bound.setblocking(False)
    return address, bound
