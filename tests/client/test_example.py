import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.client.tiny import ROWS, T, assert_same, expected

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("grpc_cpp_plugin"), reason="needs gRPC for C++")
@pytest.mark.parametrize("transport", ["poll", "grpcio"])
def test_the_cpp_client_prints_the_signals(start, transport, monkeypatch):
    monkeypatch.setenv("TICKTRIM_TRANSPORT", transport)
    server = start()
    subprocess.run(["make", "examples"], cwd=ROOT, check=True, capture_output=True)
    ticks = [" ".join(map(repr, row)) for row in ROWS[:20].tolist()]
    command = [ROOT / "build/examples/client", server.address]
    lines = subprocess.run(
        command, input="\n".join(["1 2", *ticks]), capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[0].startswith("error: ") and lines[1:T] == ["warming up"] * (T - 1)
    assert_same(np.loadtxt(lines[T:]), expected(ROWS[:20])[T - 1 :])
