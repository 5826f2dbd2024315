import json
import os
import shutil
import signal
import subprocess
import sys
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from testkit.harness import serving, wait_until
from testkit.models import FEATURES, WINDOW, lstm
from testkit.talk import Conversation, connect, expected, random_rows, same
from ticktrim.wire import signals_pb2 as pb

ROWS = random_rows(2000, FEATURES)


def test_sigterm_fails_health_answers_what_was_received_and_exits(lstm_path, transport):
    with serving(lstm_path, env=transport) as served, connect(served.address) as channel, Conversation(channel) as talk:
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        talk.ask(symbol="A", floats=ROWS[0])
        served.process.send_signal(signal.SIGSTOP)  # so that the ticks are queued, and none answered
        for row in ROWS[1:]:
            talk.send(pb.Tick(symbol="A", floats=row))
        time.sleep(0.2)
        served.process.terminate()
        served.process.send_signal(signal.SIGCONT)
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        with Conversation(channel) as late, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            late.ask(symbol="A", floats=ROWS[0])
        replies = [next(talk.call) for _ in ROWS[1:]]
        assert same([reply.signal for reply in replies[WINDOW - 2 :]], expected(lstm(), ROWS, WINDOW))
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            next(talk.call)
        assert served.process.wait(60) == 0
        assert served.output().endswith("ready\n")


def test_reflection_describes_the_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"ticktrim.v1.SignalService", "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol("ticktrim.v1.SignalService").service
    assert [method.name for method in service.method] == ["Stream", "Predict", "Describe"]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl(lstm_server):
    def call(method, request):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), lstm_server.address, method]
        return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)

    assert call("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
    reply = call("ticktrim.v1.SignalService/Predict", {"floats": ROWS[:WINDOW].ravel().tolist()})
    assert same(reply["signal"], expected(lstm(), ROWS[:WINDOW], WINDOW)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="pins a core")
def test_staying_hot_spins_on_its_core_changes_no_signal_and_is_not_load(lstm_path, transport):
    core = max(os.sched_getaffinity(0))
    with (
        serving(lstm_path, "--cpu", core, "--stay-hot", env=transport) as served,
        connect(served.address) as channel,
        Conversation(channel) as talk,
    ):
        assert os.sched_getaffinity(served.process.pid) == {core}
        replies = [talk.ask(symbol="A", floats=row) for row in ROWS[:50]]
        assert same([reply.signal for reply in replies[WINDOW - 1 :]], expected(lstm(), ROWS[:50], WINDOW))
        wait_until(lambda: served.metric("ticktrim_loop_lag_seconds_count") > 30)
        wait_until(lambda: served.metric("ticktrim_loop_load") < 0.2)
        with open(f"/proc/{served.process.pid}/stat") as status:
            wait_until(lambda: status.seek(0) or status.read().split(") ")[1][0] == "R")
