"""`model.score` against onnxruntime's batches, on all cores: `python -m benchmarks.scoring [FOLDER [NAME...]]`.

With a folder it prints its rows, and leaves the docs alone.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view

import ticktrim
from benchmarks.publish import publish, real_data, table
from benchmarks.streaming import as_times
from benchmarks.zoo import TICK_RANGE, runs_in
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.graph.agreement import agrees
from ticktrim.graph.session import ERRORS, denormals_off, session
from ticktrim.system.cores import usable_cores

HEADER = ("model", "runs in", "onnxruntime, rows/s", "at batch size", "score, rows/s", "faster")
BATCH_SIZES = (1, 4, 16, 64, 256, 1024, 4096)
ROUNDS = 3
SIZING_RUNS = 3  # each estimates better how many rows fill a round
LEAST_WINDOWS = 4  # of rows in a round
LONGEST_BATCH_S = 0.1  # no larger size is tried: the gain has long since levelled off
Timing = Callable[[float], float]  # runs for about so many seconds, and gives rows per second


def random_rows(model: Model, count: int) -> np.ndarray:
    shape = (count + model.signature.window - 1, model.signature.features)
    return np.random.default_rng(0).uniform(*TICK_RANGE, shape).astype(model.signature.dtype)


def batch_of(model: Model, size: int) -> dict[str, np.ndarray]:
    signature = model.signature
    windows = sliding_window_view(random_rows(model, size), signature.window, axis=0).transpose(0, 2, 1)
    return {signature.input_name: np.ascontiguousarray(signature.arrange(windows))}


def batch_timing(runner: onnxruntime.InferenceSession, batch: dict[str, np.ndarray], size: int, callers: int) -> Timing:
    def call_for(seconds: float) -> float:
        began_s = time.perf_counter()
        calls = 0
        with denormals_off():
            while not calls or time.perf_counter() - began_s < seconds:
                runner.run(None, batch)
                calls += 1
        return calls * size / (time.perf_counter() - began_s)

    def timing(seconds: float) -> float:
        with ThreadPoolExecutor(callers) as pool:
            return sum(pool.map(call_for, [seconds] * callers))

    timing(0)  # the first run allocates
    return timing


def best_baseline(model: Model, seconds: float) -> tuple[Timing, int]:
    """onnxruntime's fastest way to use all cores, and its batch size."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its pool would spin on in our turn
    ways = [(session(model.onnx), usable_cores()), (onnxruntime.InferenceSession(model.onnx, options), 1)]
    fixed = model.signature.batch
    tried = []
    for size in [fixed] if isinstance(fixed, int) else BATCH_SIZES:
        try:
            timings = [batch_timing(runner, batch_of(model, size), size, callers) for runner, callers in ways]
        except ERRORS:  # its batch axis is dynamic only in name
            break
        tried += [(timing(seconds), timing, size) for timing in timings]
        if size / tried[-1][0] > LONGEST_BATCH_S:
            break
    return max(tried, key=lambda each: each[0])[1:]


def score_rate(model: Model, rows: np.ndarray) -> float:
    began_s = time.perf_counter()
    model.score(rows)
    return (len(rows) - model.signature.window + 1) / (time.perf_counter() - began_s)


def row(model: Model, seconds: float) -> list[str]:
    if model.signature.carried:
        raise InputError(f"{model.name} carries state, so onnxruntime cannot batch its ticks: see benchmarks.carried")
    window = model.signature.window
    rows = random_rows(model, 200)
    if not agrees(model.score(rows[-window:])[-1], model.predict(rows[-window:]), int8=False):
        raise SystemExit(f"{model.name}: a signal differs from onnxruntime's")
    for _ in range(SIZING_RUNS):
        rows = random_rows(model, max(round(seconds * score_rate(model, rows)), LEAST_WINDOWS * window))
    baseline, size = best_baseline(model, seconds / 10)
    theirs, ours = np.median([(baseline(seconds), score_rate(model, rows)) for _ in range(ROUNDS)], axis=0)
    return [model.name, runs_in(model), f"{theirs:,.0f}", f"{size:,}", f"{ours:,.0f}", as_times(ours / theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("names", nargs="*", help="files in the folder, without .onnx")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each round")
    options = parser.parse_args()
    folder = options.folder or real_data() / "models"
    rows = []
    for path in [folder / f"{name}.onnx" for name in options.names] or sorted(folder.glob("*.onnx")):
        try:
            rows.append(row(ticktrim.load(path), options.seconds))
        except InputError as error:
            print(error)
            continue
        print("|", " | ".join(rows[-1]), "|", flush=True)
    if not options.folder:
        publish("benchmarks.md", "scoring", table(HEADER, rows))


if __name__ == "__main__":
    main()
