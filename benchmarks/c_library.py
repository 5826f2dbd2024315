"""The exported library against onnxruntime, with ticks spaced as in life: `python -m benchmarks.c_library [NAME...]`.

With names it prints only those models' rows, and leaves the docs alone.
"""

import argparse
import gc
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter_ns

import numpy as np

from benchmarks.carried import OUTPUTS, OneTick, in_int8
from benchmarks.publish import publish, table
from benchmarks.streaming import ROWS, Subject, as_times
from testkit.stateful import fed_back, stateful_lstm
from ticktrim.c_library.export import PROGRAM_FILE, STATIC_LIBRARY, export
from ticktrim.engine.model import Model
from ticktrim.fidelity import fidelity
from ticktrim.graph.session import denormals_off
from ticktrim.graph.source import adapt

HEADER = ("model", "fidelity", "onnxruntime p50 / p99, µs", "C p50 / p99, µs", "sooner at p50", "at p99")
CARRIED = "carried LSTM"
MODELS = ("deeplob", "lstm", "tcn", "mlp", "transformer", CARRIED, f"{CARRIED}, int8")
RATE_HZ = 1000
TICKS_PER_ROUND = 1000
UNITS = 128  # of the carried LSTM's tick and of each of its two layers


@dataclass
class Case:
    """A model to export, its ticks, and onnxruntime on the file as it was given."""

    model: Model
    rows: np.ndarray
    expected: np.ndarray  # onnxruntime's signals for the last `TICKS_PER_ROUND` rows
    baseline: Callable[[], None]  # answers one tick, with its buffers bound


def windowed_case(name: str) -> Case:
    subject = Subject.named(name)
    window = subject.model.signature.window
    rows = subject.rows[: window + TICKS_PER_ROUND]
    expected = [subject.baseline.predict(rows[start + 1 : start + 1 + window]) for start in range(TICKS_PER_ROUND)]
    return Case(subject.model, rows, np.array(expected), subject.baseline.run)


def carried_case(is_int8: bool) -> Case:
    given = stateful_lstm(UNITS, UNITS, layers=2, outputs=OUTPUTS)
    model = Model(adapt(given), CARRIED)
    rows = np.random.default_rng(0).standard_normal((ROWS, UNITS)).astype(np.float32)
    expected = fed_back(given, rows)[-TICKS_PER_ROUND:]
    return Case(in_int8(model) if is_int8 else model, rows, expected, OneTick(given).run)


def spaced_calls_ns(call: Callable[[], None], gaps_ns: np.ndarray) -> list[int]:
    spent_ns = []
    with denormals_off():
        for gap_ns in gaps_ns.tolist():
            arrival_ns = perf_counter_ns() + gap_ns
            while (began_ns := perf_counter_ns()) < arrival_ns:
                pass
            call()
            spent_ns.append(perf_counter_ns() - began_ns)
    return spent_ns


def row(name: str, rounds: int, folder: Path) -> list[str]:
    case = carried_case(is_int8=name != CARRIED) if name.startswith(CARRIED) else windowed_case(name)
    export(case.model, folder)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-I.", source, STATIC_LIBRARY, "-lm", "-o", "timer"], cwd=folder, check=True)
    case.rows.tofile(folder / "ticks")
    theirs_ns, ours_ns = [], []
    for seed in range(rounds):
        gaps_ns = np.random.default_rng(seed).exponential(1e9 / RATE_HZ, TICKS_PER_ROUND).astype(np.int64)
        gaps_ns.tofile(folder / "gaps")
        theirs_ns += spaced_calls_ns(case.baseline, gaps_ns)
        printed = subprocess.check_output(["./timer", PROGRAM_FILE, "ticks", "gaps"], cwd=folder, text=True)
        results = np.loadtxt(printed.splitlines())
        ours_ns += results[:, 0].tolist()
    theirs, ours = (np.percentile(each, [50, 99]) / 1000 for each in (theirs_ns, ours_ns))
    times = [f"{p50:.1f} / {p99:.1f}" for p50, p99 in (theirs, ours)]
    return [name, f"{fidelity(results[:, 1:], case.expected):.4f}", *times, *map(as_times, theirs / ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {'; '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    gc.disable()
    rows = []
    for name in options.names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row(name, options.rounds, Path(folder)))
        print("|", " | ".join(rows[-1]), "|", flush=True)
    if not options.names:
        publish("benchmarks.md", "c-library", table(HEADER, rows))


if __name__ == "__main__":
    main()
