"""What only the polled transport does: it knows when a tick arrived, and it polls only while that pays."""

import signal
import socket
import time
from contextlib import contextmanager

import psutil
import pytest

from testkit.harness import serving, wait_until
from testkit.models import FEATURES
from testkit.talk import Conversation, connect, describe, random_rows
from ticktrim.errors import InputError
from ticktrim.server.transport import choose_transport
from ticktrim.wire import nghttp2
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import DESCRIBE
from ticktrim.wire.framing import framed
from ticktrim.wire.http2 import Http2Session

ROWS = random_rows(3, FEATURES)


@pytest.fixture(scope="module")
def served(lstm_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("polled") / "s"
    with serving(lstm_path, "--listen", "127.0.0.1:0", "--listen", f"unix:{path}") as served:
        served.addresses = {"tcp": served.address, "unix": f"unix:{path}"}
        yield served


@contextmanager
def stopped(served):
    served.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(served.process.pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        served.process.send_signal(signal.SIGCONT)


def test_it_is_the_default_and_says_so(served):
    assert "transport: poll" in served.output()


def test_the_option_chooses_grpcio_which_says_what_it_counts(lstm_path):
    with serving(lstm_path, "--transport", "grpcio") as served:
        assert "transport: grpcio; tick latency counts from the handler" in served.output()


def test_without_the_library_grpcio_serves_unless_poll_was_asked_for(monkeypatch):
    monkeypatch.setattr(nghttp2, "library", lambda: None)
    assert choose_transport("auto") == "grpcio"
    with pytest.raises(InputError, match="install libnghttp2"):
        choose_transport("poll")


@pytest.mark.parametrize("kind", ["tcp", "unix"])
@pytest.mark.parametrize("later_ticks", [0, 2])
def test_a_tick_that_sat_in_the_socket_says_so(served, kind, later_ticks):
    with connect(served.addresses[kind]) as channel, Conversation(channel) as talk:
        talk.ask(symbol="A", floats=ROWS[0])
        with stopped(served):
            talk.send(pb.Tick(symbol="A", floats=ROWS[0]))
            time.sleep(0.35)
            for row in ROWS[:later_ticks]:
                talk.send(pb.Tick(symbol="A", floats=row))
            time.sleep(0.05)
        first, *later = [next(talk.call).latency_ns for _ in range(1 + later_ticks)]
    assert first > 300e6 and all(latency_ns < first for latency_ns in later)


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_a_quiet_spell_is_not_charged_to_the_burst_that_ends_it(served, kind):
    with connect(served.addresses[kind]) as channel, Conversation(channel) as talk:
        describe(channel)
        time.sleep(1.2)
        assert max(reply.latency_ns for reply in talk.push_all("A", ROWS)) < 0.6e9


def test_a_flood_that_came_first_does_not_hold_up_another_client(served):
    with connect(served.address) as flooding, Conversation(flooding) as flood, connect(served.address) as other:
        flood.ask(symbol="A", floats=ROWS[0])
        ticks_before = describe(other).activity.ticks
        with stopped(served):
            for _ in range(500):
                flood.send(pb.Tick(symbol="A", floats=ROWS[0]))
            time.sleep(0.3)
            described = other.unary_unary(DESCRIBE, None, pb.Description.FromString).future(b"", 60)
            time.sleep(0.3)
        assert described.result().activity.ticks - ticks_before < 100


def test_it_sleeps_once_the_market_is_quiet(served):
    with connect(served.address) as channel, Conversation(channel) as talk:
        talk.push_all("A", ROWS)
        process = psutil.Process(served.process.pid)
        wait_until(lambda: all(time.sleep(0.01) or process.status() == psutil.STATUS_SLEEPING for _ in range(5)))


def exchange(served, headers, body):
    """One request as no stock client would send it. Returns the headers and trailers of the response."""
    session = Http2Session(server=False, window_bytes=65535, most_streams=0)
    usual = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": "/ticktrim.v1.SignalService/Stream"}
    stream = session.request({**usual, "content-type": "application/grpc", **headers})
    stream.outbox += body
    session.send(stream, nghttp2.FLAG_NONE if "grpc-timeout" in headers else nghttp2.FLAG_END_STREAM)
    host, port = served.address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connected:
        while not stream.closed:
            connected.sendall(session.output())
            received = connected.recv(65536)
            assert received
            session.receive(received)
    return stream.headers


@pytest.mark.parametrize(
    ("headers", "body", "field", "wanted"),
    [
        ({}, framed(b""), "grpc-status", "0"),
        ({"content-type": "text/plain"}, b"hello", ":status", "415"),
        ({}, framed(b"cut short")[:-1], "grpc-status", "13"),
        ({":path": "/ticktrim.v1.SignalService/Describe"}, b"", "grpc-status", "13"),
        ({"grpc-encoding": "snappy"}, b"\1\0\0\0\1a", "grpc-status", "12"),
        ({"grpc-timeout": "soon"}, b"", "grpc-status", "13"),
        ({"grpc-timeout": "20m"}, framed(b""), "grpc-status", "4"),
    ],
)
def test_odd_requests_get_the_status_that_grpc_specifies(served, headers, body, field, wanted):
    assert exchange(served, headers, body)[field] == wanted
    wait_until(lambda: served.metric("ticktrim_streams") == 0)
    assert "Traceback" not in served.output()
