"""Runs the tutorial and the worked example, exactly as their pages give them."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl

from testkit.harness import serving
from tests.manual.pages import DOCS, code_blocks

DEFAULT_ADDRESS = "127.0.0.1:50051"
PROGRAMS = {"python": [sys.executable], "ticktrim": [sys.executable, "-m", "ticktrim"]}


def run(command):
    program, *arguments = shlex.split(command)
    done = subprocess.run([*PROGRAMS[program], *arguments], capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def follow(page):
    """Saves each Python block under the name in its first line, and runs each command. Returns what each printed.

    The only departure from the page is that the server takes a free port.
    """
    address = DEFAULT_ADDRESS
    printed = {}
    with ExitStack() as stack:
        for language, text in code_blocks(page):
            if language == "python":
                name = re.match(r"# (\w+\.py)\n", text)[1]
                Path(name).write_text(text.replace(DEFAULT_ADDRESS, address), "utf-8")
                continue
            for command in text.splitlines():
                if command.startswith("ticktrim serve "):
                    address = stack.enter_context(serving(*shlex.split(command)[2:])).address
                else:
                    printed[command] = run(command.replace(DEFAULT_ADDRESS, address))
    return printed


def test_the_tutorial_ends_in_the_compressed_models_signals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = follow(DOCS / "tutorial.md")

    assert "50 ticks × 3" in printed["ticktrim inspect dense.onnx"]
    assert "per tick" in printed["ticktrim inspect dense.onnx"]
    live = np.array(re.findall(r"down (\S+) flat (\S+) up (\S+)", printed["python trade.py"]), float)
    rows = pl.read_parquet("features.parquet").drop("label").tail(60).to_numpy().astype(np.float32)
    stock = onnxruntime.InferenceSession("signal/model.onnx")
    wanted = [stock.run(None, {"window": rows[None, start : start + 50]})[0][0] for start in range(11)]
    np.testing.assert_allclose(live, wanted, atol=0.02)  # a stream rounds dynamic int8 a little differently


def test_the_worked_example_prints_the_pages_numbers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = code_blocks(DOCS / "streaming.md")
    [at] = [at for at, (_, text) in enumerate(blocks) if text.startswith("# example.py")]
    exec(blocks[at][1], {})
    assert capsys.readouterr().out.endswith(blocks[at + 1][1])
