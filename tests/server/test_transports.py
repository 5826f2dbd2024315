"""What any gRPC server owes its clients, on each transport."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from testkit.harness import serving, wait_until
from testkit.models import FEATURES, WINDOW, lstm
from testkit.talk import Conversation, connect, describe, expected, random_rows, same
from ticktrim import Client
from ticktrim.client import polled_pipe
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import STREAM, encode_tick

ROOT = Path(__file__).parents[2]
ROWS = random_rows(60, FEATURES)
SIGNALS = expected(lstm(), ROWS, WINDOW)


def stream_of(channel):
    return channel.stream_stream(STREAM, None, pb.Reply.FromString)


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_a_stream_that_the_client_ends_is_answered_whole_and_ends_well(channel, compression):
    call = stream_of(channel)((encode_tick("A", 0, row) for row in ROWS), compression=compression)
    assert same([reply.signal for reply in call][WINDOW - 1 :], SIGNALS)
    assert call.code() == grpc.StatusCode.OK


def test_a_message_longer_than_the_flow_control_window(talk):
    history = np.tile(ROWS, (2**20 // ROWS.nbytes, 1))
    assert talk.ask(encode_tick("A", 0, history[:-1], action=pb.ACTION_PRIME)).status == pb.STATUS_DONE
    assert same(talk.ask(symbol="A", floats=ROWS[-1]).signal, SIGNALS[-1])


def test_a_stream_that_is_not_read_holds_up_no_other_and_loses_nothing(lstm_server):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with connect(lstm_server.address, *small_window) as channel, Conversation(channel) as other:
        unread = stream_of(channel)(encode_tick("A", number, ROWS[0]) for number in range(1, 3001))
        assert same([other.ask(symbol="A", floats=row).signal for row in ROWS][WINDOW - 1 :], SIGNALS)
        assert [reply.sequence for reply in unread] == list(range(1, 3001))


def test_a_deadline_or_a_cancellation_frees_the_stream(lstm_server, channel):
    def endless():
        yield encode_tick("A", 0, ROWS[0])
        time.sleep(5)

    late = stream_of(channel)(endless(), timeout=0.2)
    cancelled = stream_of(channel)(endless())
    next(cancelled)
    cancelled.cancel()
    assert late.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: lstm_server.metric("ticktrim_streams") == 0, 4)


def test_many_unary_calls_share_a_connection(channel):
    with ThreadPoolExecutor(8) as callers:
        assert set(callers.map(lambda _: describe(channel).name, range(200))) == {"lstm"}


def test_unknown_methods_and_services(channel):
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        channel.unary_unary("/ticktrim.v1.SignalService/Trade")(b"", 30)
    health = health_pb2_grpc.HealthStub(channel)
    unknown = health_pb2.HealthCheckRequest(service="other")
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(unknown, 30)
    assert next(health.Watch(unknown, 30)).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN


def test_a_caller_that_speaks_no_http2_is_hung_up_on(lstm_server, channel):
    host, port = lstm_server.address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as caller, suppress(ConnectionResetError):
        caller.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while caller.recv(4096):
            pass
    assert describe(channel).name == "lstm"


def test_a_vanished_client_is_found_and_an_idle_one_is_kept(lstm_path, transport, monkeypatch):
    # The shortest keepalive that grpcio allows, in place of 20 s.
    hasty = "import ticktrim.server.transport as t; t.KEEPALIVE_S = 1.0; import ticktrim.__main__"
    with serving(lstm_path, command=(sys.executable, "-c", hasty, "serve"), env=transport) as served:
        monkeypatch.setattr(polled_pipe, "TEND_EVERY_S", 0.1)
        idle = Client(served.address)
        idle.push("A", ROWS[0])
        monkeypatch.setattr(polled_pipe.PolledPipe, "_tend_until_closed", lambda pipe: None)  # it answers no ping
        vanished = Client(served.address)
        vanished.push("A", ROWS[0])
        wait_until(lambda: served.metric("ticktrim_streams") < 2, 20)
        time.sleep(0.5)
        assert served.metric("ticktrim_streams") == 1
        idle.push("A", ROWS[1])
        assert served.metric("ticktrim_actions_total", action="prime") == 0  # so it never had to reconnect


@pytest.mark.skipif(not (ROOT / "build/node").exists(), reason="needs `make build/node`")
def test_grpc_js(lstm_server):
    command = ["node", Path(__file__).with_name("peer.js"), ROOT / "proto/signals.proto", lstm_server.address]
    environment = {**os.environ, "NODE_PATH": str(ROOT / "build/node/node_modules")}
    told = json.loads(subprocess.check_output(command, input=json.dumps(ROWS.tolist()).encode(), env=environment))
    assert same(told["signals"], SIGNALS) and told["name"] == "lstm"
    assert told["code"] == grpc.StatusCode.INVALID_ARGUMENT.value[0] and "the window has 1 values" in told["details"]
