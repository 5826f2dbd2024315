"""Timing models in the real server."""

import signal
import threading

import numpy as np
import pytest

from testkit import bundles
from testkit.harness import serving
from ticktrim.client import replay
from ticktrim.engine.model import Model
from ticktrim.measure import served
from ticktrim.measure.engine import EngineTimer
from ticktrim.measure.served import ServerTimer, replay_all
from ticktrim.measure.server_process import timed_server


@pytest.mark.parametrize("calls", ["stream", "window"])
def test_each_model_gets_its_own_figures_from_one_server(calls, monkeypatch):
    monkeypatch.setattr(served, "MEASURED_TICKS", 100)
    models = [Model(bundles.mlp(width), "m") for width in (8, 16)]
    engine = EngineTimer(models[0], np.random.default_rng(0).normal(size=(200, bundles.FEATURES)), calls)
    answered = []

    def noting_version(*arguments, **options):
        sent = replay_all(*arguments, **options)
        answered.append(set(sent.versions))
        return sent

    monkeypatch.setattr(served, "replay_all", noting_version)
    with timed_server(models[0]) as server:
        times = ServerTimer(server, engine, rate_hz=1000).time(models)
    assert answered == [{model.version} for model in models] * 5
    assert all(0 < time.latency.p50_us <= time.latency.p99_us and time.load > 0 for time in times)


def test_ctrl_c_during_a_measurement_is_not_swallowed(tmp_path, monkeypatch):
    record = replay._Replayer._record

    def interrupting(load, reply, now_ns):
        record(load, reply, now_ns)
        if load._answered == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(replay._Replayer, "_record", interrupting)
    (tmp_path / "m.onnx").write_bytes(bundles.mlp(8))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with serving(tmp_path / "m.onnx") as server, pytest.raises(KeyboardInterrupt):
            replay_all(server.address, np.zeros((3000, bundles.FEATURES)), rate_hz=100)
    finally:
        signal.signal(signal.SIGINT, handler)
