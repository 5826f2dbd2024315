"""However `compress` or `demo` is stopped, it stops, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from testkit import bundles
from testkit.harness import serving
from ticktrim.client import replay
from ticktrim.measure.served import replay_all

REHEARSAL = """
from types import SimpleNamespace
from ticktrim.measure.served import rehearsing
from ticktrim.engine.model import load
with rehearsing(SimpleNamespace(goal=None)) as rehearsal:
    print(rehearsal._serve(load("bundle")), flush=True)
    input()
"""
DEMO = """
from pathlib import Path
from ticktrim.demo.tour import _serving
with _serving(Path("bundle"), "--reprune", "off") as address:
    print(address, flush=True)
    input()
"""


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough to hold sockets
        yield Path(folder)


@pytest.mark.parametrize("script", [REHEARSAL, DEMO], ids=["compress", "demo"])
def test_kill_9_leaves_no_server_and_no_file(tmp_path, temporary, script):
    bundles.write(tmp_path / "bundle")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment, **pipes) as parent:
        assert parent.stdout.readline(), parent.stderr.read()
        assert list(temporary.glob("ticktrim-*"))
        parent.kill()
        _, messages = parent.communicate(timeout=60)  # stderr ends only when every descendant has
    assert b"Traceback" not in messages and not list(temporary.glob("ticktrim-*"))


def test_ctrl_c_during_a_measurement_is_not_swallowed(tmp_path, monkeypatch):
    record = replay._Load._record

    def interrupting(load, reply, now_ns):
        record(load, reply, now_ns)
        if load._answered == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(replay._Load, "_record", interrupting)
    (tmp_path / "m.onnx").write_bytes(bundles.mlp(8))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with serving(tmp_path / "m.onnx") as server, pytest.raises(KeyboardInterrupt):
            replay_all(server.address, np.zeros((3000, bundles.FEATURES)), rate_hz=100)
    finally:
        signal.signal(signal.SIGINT, handler)
