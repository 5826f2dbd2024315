"""The streaming engine against onnxruntime on the whole window: `python -m benchmarks.streaming`."""

import argparse
import gc
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, perf_counter_ns

import numpy as np
import polars as pl

from benchmarks.publish import publish, real_data, table
from benchmarks.shapes import SHAPES, lstm_shape, random_rows
from ticktrim.engine.kernels.tables import MAX_BEHIND
from ticktrim.engine.model import Model
from ticktrim.engine.window import WindowRunner
from ticktrim.graph.session import denormals_off
from ticktrim.graph.source import read_model

MODELS = ("deeplob", "lstm", "A", "B", "tcn", "mlp", "transformer")
ROWS = 4000
PAUSE_S = 0.02
BURSTS = 15
BURST_TICKS = 40


@dataclass
class Subject:
    """A model, onnxruntime on its whole window, and ticks for both."""

    model: Model
    baseline: WindowRunner
    rows: np.ndarray

    @classmethod
    def named(cls, name: str) -> "Subject":
        if name in SHAPES:
            onnx = lstm_shape(name)
            rows = random_rows(name, ROWS)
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


def against_window(subject: Subject, seconds: float, count: int) -> tuple[float, float, float]:
    """Median µs of a bound onnxruntime call, an answer, and a tick with its catch-up, in turns of `count` calls."""
    stream = subject.primed()
    baseline = subject.baseline
    window = subject.model.signature.window
    ticks = list(subject.rows)
    rounds = []
    deadline = perf_counter() + seconds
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
    """Each tick goes to a random stream, after `pause`, as the server would give it."""
    random = np.random.default_rng(0)
    times = []
    deadline = perf_counter() + seconds
    for tick, index in zip(subject.rows, random.integers(len(streams), size=ROWS).tolist(), strict=True):
        stream = streams[index]
        message = tick.tobytes()
        pause()
        began = perf_counter_ns()
        stream.push_bytes(message, False)
        times.append(perf_counter_ns() - began)
        stream.prepare()
        if perf_counter() > deadline:
            break
    return np.array(times) / 1000


def as_times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def headline(subject: Subject, seconds: float) -> list[str]:
    count = 30 if subject.model.name == "B" else 200  # B's calls take milliseconds
    window_us, answer_us, tick_us = against_window(subject, seconds, count)
    answer = [f"{answer_us:.1f}", as_times(window_us / answer_us)]
    rates = [f"{1e6 / window_us:,.0f}", f"{1e6 / tick_us:,.0f}", as_times(window_us / tick_us)]
    return [subject.model.name, f"{window_us:.0f}", *answer, *rates]


def interleaved(subject: Subject, symbols: int, seconds: float) -> list[str]:
    streams = [subject.primed() for _ in range(symbols)]
    began = perf_counter()
    times = answers_us(subject, streams, seconds, lambda: None)
    rate = len(times) / (perf_counter() - began)
    p50, p99 = np.percentile(times, [50, 99])
    figures = [f"{p50:.1f}", f"{p99:.1f}", f"{rate:,.0f}", f"{subject.model.state_bytes / 1024:.0f}"]
    return [subject.model.name, str(symbols), *figures]


def quiet(subject: Subject, seconds: float) -> list[str]:
    def stay_hot() -> None:
        until = perf_counter() + PAUSE_S
        while perf_counter() < until:
            subject.model.touch()

    pauses = (lambda: None, lambda: time.sleep(PAUSE_S), stay_hot)
    streams = [subject.primed()]
    return [subject.model.name, *(f"{np.median(answers_us(subject, streams, seconds, p)):.1f}" for p in pauses)]


def bursts(subject: Subject) -> list[str]:
    """Pushes with no pause and no `prepare()` between them."""
    stream = subject.primed()
    times = np.zeros((BURSTS, BURST_TICKS))
    for burst, ticks in zip(times, subject.rows.reshape(-1, BURST_TICKS, subject.rows.shape[1]), strict=False):
        for index, tick in enumerate(ticks):
            began = perf_counter_ns()
            stream.push(tick)
            burst[index] = (perf_counter_ns() - began) / 1000
        stream.prepare()
    typical = np.median(times, axis=0)
    return [subject.model.name, *(f"{part.mean():.1f}" for part in np.split(typical, [1, 2, MAX_BEHIND]))]


def start_up(name: str) -> list[str]:
    """From launching `ticktrim serve` to its "ready", with the kernels in their cache."""
    path = real_data() / "models" / f"{name}.onnx"
    command = [sys.executable, "-m", "ticktrim", "serve", path, "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    began = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        is_ready = any(line.strip() == "ready" for line in server.stdout)
        seconds = perf_counter() - began
        server.terminate()
    if not is_ready:
        raise SystemExit(f"the server did not start on {path}")
    return [name, f"{seconds:.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="per model and figure")
    parser.add_argument("--symbols", type=int, default=500)
    options = parser.parse_args()
    subjects = [Subject.named(name) for name in MODELS]
    gc.disable()

    def report(name: str, header: list[str], row: Callable[[Subject], list[str]]) -> None:
        with denormals_off():
            publish("benchmarks.md", name, table(["model", *header], [row(subject) for subject in subjects]))

    header = ["window, µs", "answer, µs", "sooner", "windows/s", "ticks/s", "more"]
    report("headline", header, lambda subject: headline(subject, options.seconds))
    header = ["symbols", "answer p50, µs", "answer p99, µs", "ticks/s", "KiB per symbol"]
    report("symbols", header, lambda subject: interleaved(subject, options.symbols, options.seconds))
    report("bursts", ["1st tick, µs", "2nd", f"3rd to {MAX_BEHIND}th", "later ones"], bursts)
    header = ["back to back, µs", "after 20 ms asleep", "after 20 ms of `touch()`"]
    report("quiet", header, lambda subject: quiet(subject, options.seconds / 2))
    starts = [start_up(name) for name in MODELS if name not in SHAPES]
    publish("benchmarks.md", "start", table(["model", "launch to ready"], starts))


if __name__ == "__main__":
    main()
