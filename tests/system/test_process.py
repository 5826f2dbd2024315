"""However `compress` or `demo` is stopped, its children stop too, and leave nothing behind."""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from testkit import bundles
from ticktrim.system.process import Child

COMPRESS = """
from ticktrim.engine.model import load
from ticktrim.measure.server_process import timed_server
with timed_server(load("bundle")) as server:
    print(server.address, flush=True)
    input()
"""
DEMO = """
from pathlib import Path
from ticktrim.demo.server_process import serving
with serving(Path("bundle"), 1000.0) as address:
    print(address, flush=True)
    input()
"""


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough to hold sockets
        yield Path(folder)


def test_a_child_runs_its_function_and_is_gone_after_close():
    with Child(Connection.send, {"any": "value"}) as child:
        assert child.connection.recv() == {"any": "value"}
    with pytest.raises(ProcessLookupError):
        os.kill(child.pid, 0)


@pytest.mark.parametrize("script", [COMPRESS, DEMO], ids=["compress", "demo"])
def test_kill_9_leaves_no_server_and_no_file(tmp_path, temporary, script):
    bundles.write(tmp_path / "bundle")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment, **pipes) as parent:
        assert parent.stdout.readline(), parent.stderr.read()
        assert list(temporary.glob("ticktrim-*"))
        parent.kill()
        _, messages = parent.communicate(timeout=120)  # stderr ends only when every descendant has
    assert b"Traceback" not in messages and not list(temporary.glob("ticktrim-*"))
