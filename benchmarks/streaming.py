"""The streaming engine against onnxruntime on the whole window: `python -m benchmarks.streaming`."""

import argparse
import gc
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, perf_counter_ns

import numpy as np
import polars as pl

from benchmarks.publish import publish, real_data, table
from benchmarks.shapes import lstm_shape, random_rows
from ticktrim.engine.model import Model
from ticktrim.engine.window import WindowRunner
from ticktrim.graph.source import read_model

# How many times sooner the answer, and how many times more ticks per second.
TARGETS = {"deeplob": (25, 4), "lstm": (40, 2), "A": (40, 2), "B": (100, 2), "tcn": (12, 8), "mlp": (3, 1)}
SYMBOLS = 500
ROWS = 4000


@dataclass
class Subject:
    model: Model
    baseline: WindowRunner
    rows: np.ndarray

    @classmethod
    def named(cls, name: str) -> "Subject":
        if name in ("A", "B"):
            onnx, rows = lstm_shape(name), random_rows(name, ROWS)
        else:
            folder = real_data() / "models"
            onnx = read_model(folder / f"{name}.onnx")
            rows = pl.read_parquet(folder / "xet_features.parquet").select(r"^f\d+$").tail(ROWS).to_numpy()
        model = Model(onnx, name)
        model.warm()
        return cls(model, WindowRunner(onnx, model.signature), np.ascontiguousarray(rows, np.float32))

    def primed(self):
        stream = self.model.stream()
        stream.prime(self.rows[-self.model.signature.window :])
        stream.prepare()
        return stream


def against_window(subject: Subject, seconds: float) -> tuple[float, float, float]:
    """Median µs of a bound onnxruntime call, of an answer, and of a tick with its catch-up. They take turns."""
    stream, baseline, window = subject.primed(), subject.baseline, subject.model.signature.window
    ticks, rounds, deadline = list(subject.rows), [], perf_counter() + seconds
    count = 30 if subject.model.name == "B" else 200
    while perf_counter() < deadline:
        start = len(rounds) * count % (len(ticks) - count - window)
        baseline.predict(subject.rows[start : start + window])
        windows, answers = [], []
        for _ in range(count):
            began = perf_counter_ns()
            baseline.run()
            windows.append(perf_counter_ns() - began)
        for tick in ticks[start : start + count]:
            began = perf_counter_ns()
            stream.push(tick)
            answers.append(perf_counter_ns() - began)
            stream.prepare()
        began = perf_counter_ns()
        for tick in ticks[start : start + count]:
            stream.push(tick)
            stream.prepare()
        rounds.append((np.median(windows), np.median(answers), (perf_counter_ns() - began) / count))
    return tuple(np.median(rounds, axis=0) / 1000)


def answers_us(subject: Subject, streams: list, seconds: float, pause: Callable[[], None]) -> np.ndarray:
    """Each tick goes to a random stream, after `pause`."""
    random, times, deadline = np.random.default_rng(0), [], perf_counter() + seconds
    for tick, index in zip(subject.rows, random.integers(len(streams), size=ROWS).tolist(), strict=True):
        stream = streams[index]
        pause()
        began = perf_counter_ns()
        stream.push(tick)
        times.append(perf_counter_ns() - began)
        stream.prepare()
        if perf_counter() > deadline:
            break
    return np.array(times) / 1000


def verdict(ratio: float, target: float | None) -> str:
    figure = f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"
    return figure if target is None else f"{figure} (target {target}×: {'met' if ratio >= target else 'missed'})"


def headline(subject: Subject, seconds: float) -> list[str]:
    window_us, answer_us, tick_us = against_window(subject, seconds)
    sooner, more = TARGETS.get(subject.model.name, (None, None))
    answer = [f"{answer_us:.1f}", verdict(window_us / answer_us, sooner)]
    rates = [f"{1e6 / window_us:,.0f}", f"{1e6 / tick_us:,.0f}", verdict(window_us / tick_us, more)]
    return [subject.model.name, f"{window_us:.0f}", *answer, *rates]


def interleaved(subject: Subject, seconds: float) -> list[str]:
    streams = [subject.primed() for _ in range(SYMBOLS)]
    began = perf_counter()
    times = answers_us(subject, streams, seconds, lambda: None)
    rate = len(times) / (perf_counter() - began)
    p50, p99 = np.percentile(times, [50, 99])
    return [subject.model.name, f"{p50:.1f}", f"{p99:.1f}", f"{rate:,.0f}", f"{subject.model.state_bytes / 1024:.0f}"]


def quiet(subject: Subject, seconds: float) -> list[str]:
    def stay_hot() -> None:
        until = perf_counter() + 0.02
        while perf_counter() < until:
            subject.model.touch()

    pauses = (lambda: None, lambda: time.sleep(0.02), stay_hot)
    streams = [subject.primed()]
    return [subject.model.name, *(f"{np.median(answers_us(subject, streams, seconds, p)):.1f}" for p in pauses)]


def start_up() -> list[list[str]]:
    """Seconds from launching Python to a warm model, with the kernels in their cache."""
    lines = []
    for name in ("deeplob", "lstm", "tcn", "mlp"):
        path, began = real_data() / "models" / f"{name}.onnx", perf_counter()
        program = "import sys, ticktrim; ticktrim.load(sys.argv[1]).warm()"
        subprocess.run([sys.executable, "-c", program, path], check=True)
        lines.append([name, f"{perf_counter() - began:.2f}"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="per model and figure")
    seconds = parser.parse_args().seconds
    subjects = [Subject.named(name) for name in (*TARGETS, "transformer")]
    gc.disable()
    with open("/proc/cpuinfo") as file:
        found = re.search(r"cpu family\s*: (\d+).*?model name\s*: (.*?)\n", file.read(), re.DOTALL)
    publish("streaming.md", "cpu", f"Measured on one core of: {found[2]}, family {found[1]}." if found else "")
    header = ["model", "window, µs", "answer, µs", "sooner", "windows/s", "ticks/s", "more"]
    publish("streaming.md", "headline", table(header, [headline(subject, seconds) for subject in subjects]))
    # Priming 500 streams of B takes longer than all the rest together.
    many = [subject for subject in subjects if subject.model.name not in ("B", "transformer")]
    header = ["model", "answer p50, µs", "answer p99, µs", "ticks/s", "KiB per symbol"]
    publish("streaming.md", "symbols", table(header, [interleaved(subject, seconds) for subject in many]))
    header = ["model", "back to back, µs", "after 20 ms asleep, µs", "after 20 ms of `touch()`, µs"]
    publish("streaming.md", "quiet", table(header, [quiet(subject, seconds / 2) for subject in many]))
    publish("streaming.md", "start", table(["model", "seconds"], start_up()))


if __name__ == "__main__":
    main()
