"""`ticktrim compress`, run as a user runs it, and its model measured from outside."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import ticktrim
from benchmarks.pruning.subject import SPEEDUPS, Subject, medians_us
from ticktrim.units import format_us

BUNDLES = Path(__file__).parents[2] / "build" / "pruning"  # kept, so that their reports can be read

WINDOW_HEADER = ("model", "dense", "compressed", "speed-up", "fidelity", "run time", "peak memory")
STREAM_HEADER = ("model", "dense window", "time to answer", "sooner", "fidelity")


class NoBundle(Exception):
    """`compress` ended without one. The message is its last line."""


@dataclass(frozen=True)
class Run:
    """One finished command."""

    bundle: Path
    seconds: float
    peak_gb: float

    @property
    def onnx(self) -> bytes:
        return (self.bundle / "model.onnx").read_bytes()


@cache
def compress(subject: Subject, calls: str, speedup: float, *options: str) -> Run:
    bundle = BUNDLES / "-".join([subject.name, calls, f"{speedup:g}x", *(each.strip("-") for each in options)])
    command = [sys.executable, "-m", "ticktrim", "compress", subject.path, "--data", subject.data]
    command += ["--calls", calls, "--speedup", f"{speedup:g}", "--out", bundle, "--replace", *options]
    BUNDLES.mkdir(parents=True, exist_ok=True)
    log = Path(f"{bundle}.log")
    peak_bytes = 0
    start = time.monotonic()
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _peak_bytes(process.pid))
            time.sleep(0.25)
    if process.returncode:
        raise NoBundle(log.read_text("utf-8").splitlines()[-1])
    return Run(bundle, time.monotonic() - start, peak_bytes / 1e9)


def _peak_bytes(pid: int) -> int:
    """The high-water marks of a process and of its living descendants, added up."""
    total = 0
    with suppress(OSError, IndexError):  # it has just ended
        total += 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(_peak_bytes(int(child)) for child in (task / "children").read_text().split())
    return total


def _window_row(subject: Subject, speedup: float, *options: str) -> list[str]:
    run = compress(subject, "window", speedup, *options)
    dense_us, time_us = subject.times_us(run.onnx)
    return [
        format_us(dense_us),
        format_us(time_us),
        f"{dense_us / time_us:.2f}×",
        f"{subject.fidelity(subject.signals(run.onnx)):.4f}",
        f"{run.seconds:.0f} s",
        f"{run.peak_gb:.2f} GB",
    ]


def window(subject: Subject) -> list[str]:
    return _window_row(subject, SPEEDUPS[subject.name])


def refit_only(subject: Subject) -> list[str]:
    return _window_row(subject, 3, "--finetune-steps", "0")


def twice(subject: Subject) -> list[str]:
    return _window_row(subject, 2)


def stream(subject: Subject) -> list[str]:
    run = compress(subject, "stream", 2, "--min-fidelity", "0.97", "--no-ladder")
    ticks = ticktrim.load(run.bundle).stream()
    fidelity = subject.fidelity(np.array([ticks.push(row) for row in subject.test_rows][subject.window - 1 :]))
    rows = iter(subject.test_rows)

    def answer() -> float:
        row = next(rows)
        ticks.prepare()
        start_ns = time.perf_counter_ns()
        ticks.push(row)
        return time.perf_counter_ns() - start_ns

    dense_us, answer_us = medians_us([subject.timer(subject.onnx), answer])
    return [
        format_us(dense_us),
        f"{answer_us:.2f} µs",
        f"{dense_us / answer_us:.0f}×",
        f"{fidelity:.4f}",
    ]
