"""The link on each of its pipes, against a real server."""

import asyncio
import socket
import subprocess
import sys

import numpy as np
import pytest

from testkit.tls import self_signed
from tests.client.tiny import ROWS, assert_same, expected, frozen, kill
from ticktrim import Client, InputError
from ticktrim.client.channel import Tls
from ticktrim.client.link import AsyncLink, BlockingLink
from ticktrim.client.replay import replay
from ticktrim.client.request_log import ReplicaError
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import encode_tick
from ticktrim.wire.http2 import Http2Session


@pytest.fixture(params=["poll", "grpcio"])
def _either_pipe(request, monkeypatch):
    monkeypatch.setenv("TICKTRIM_TRANSPORT", request.param)


async def opened(kind, address, tls=None):
    link = kind(tls)
    assert (await link.describe(address, 30, 30)).name == "tiny"
    link.open(address)
    return link


@pytest.mark.usefixtures("_either_pipe")
@pytest.mark.parametrize("kind", [BlockingLink, AsyncLink])
def test_far_more_than_the_window_and_the_socket_hold_is_sent_without_waiting_and_answered_in_order(server, kind):
    async def story():
        link = await opened(kind, server.address)
        with frozen(server):
            for number in range(1, 301):
                link.send(encode_tick("A", number, ROWS, action=pb.ACTION_PRIME))
            assert await link.receive(0.01) is None
        sequences = [pb.Reply.FromString(await link.receive(30)).sequence for _ in range(300)]
        link.drop()
        return sequences

    assert asyncio.run(story()) == list(range(1, 301))


def test_on_either_pipe_tls_is_checked_and_a_dead_server_is_an_error(start, tmp_path, monkeypatch):
    for name in ("server", "stranger"):
        self_signed(tmp_path, name)
    served = start("--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.key")
    trusting = Tls(tmp_path / "server.pem")

    async def story():
        links = []
        for pipe in ("poll", "grpcio"):
            monkeypatch.setenv("TICKTRIM_TRANSPORT", pipe)
            links += [await opened(kind, served.address, trusting) for kind in (BlockingLink, AsyncLink)]
            with pytest.raises(ReplicaError):
                await opened(BlockingLink, served.address, Tls(tmp_path / "stranger.pem"))
        monkeypatch.delenv("TICKTRIM_TRANSPORT")
        with pytest.raises(ReplicaError, match="mismatch"):
            await opened(BlockingLink, served.address.replace("127.0.0.1", "localhost"), trusting)
        kill(served)
        for link in links:
            with pytest.raises(ReplicaError):
                await link.receive(30)
            link.drop()

    asyncio.run(story())


def test_tls_files_that_cannot_be_used_are_explained(tmp_path):
    with pytest.raises(InputError, match="cannot use the TLS files"):
        BlockingLink(Tls(tmp_path / "missing.pem"))


def test_a_name_is_looked_up_again_at_each_reconnection(server, start, monkeypatch):
    first = start()
    ports = [int(each.address.split(":")[1]) for each in (first, server)]
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _name, _port, *more: look_up("127.0.0.1", ports[0], *more))
    with Client("localhost:1", timeout_s=60, failover_s=30) as client:
        signals = [client.push("A", row).signal for row in ROWS[:20]]
        del ports[0]
        kill(first)
        signals += [client.push("A", row).signal for row in ROWS[20:40]]
    assert_same(signals, expected(ROWS[:40]))


def test_ctrl_c_inside_the_librarys_callback_reaches_the_caller_and_loses_no_tick(server, monkeypatch):
    take_chunk = Http2Session._on_data_chunk
    interrupts = []

    def interruptible(*arguments):
        if interrupts:
            raise interrupts.pop()
        return take_chunk(*arguments)

    monkeypatch.setattr(Http2Session, "_on_data_chunk", interruptible)
    with Client(server.address, timeout_s=60, failover_s=30) as client:
        client.prime("A", ROWS[:20])
        interrupts.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            client.push("A", ROWS[20])
        assert_same([client.push("A", ROWS[21]).signal], expected(ROWS[:22])[-1:])


def test_a_target_that_only_grpc_can_resolve_goes_over_grpcio(server):
    result = replay(f"ipv4:{server.address}", ROWS[:200], rate_hz=5000, timeout_s=60)
    np.testing.assert_allclose(result.signals, expected(ROWS[:200]), atol=1e-5)


def test_the_client_needs_nothing_that_windows_lacks(server):
    program = f"""
import asyncio, select, socket, sys, grpc, numpy
sys.modules.update(dict.fromkeys(["uvloop", "fcntl", "resource", "termios"]))
del select.poll, select.epoll, socket.AF_UNIX, socket.MSG_NOSIGNAL
sys.platform = "win32"
import ticktrim.client.replay
from ticktrim import AsyncClient, Client
client = Client({server.address!r}, timeout_s=60, failover_s=30)  # left open, which must not hold up the exit
print(client.predict(numpy.ones((client.model.window, client.model.features))).signal.shape)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "(3,)\n"
