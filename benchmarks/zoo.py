"""Every ONNX file in a folder against onnxruntime: `python -m benchmarks.zoo FOLDER [NAME...]`.

With names it prints only those models' rows, and leaves the docs alone.
"""

import argparse
import gc
from pathlib import Path

import numpy as np

import ticktrim
from benchmarks.carried import checked_subject
from benchmarks.publish import publish, table
from benchmarks.streaming import ROWS, Subject, against_window, as_times
from ticktrim.engine.model import Model
from ticktrim.engine.window import WindowRunner
from ticktrim.errors import InputError
from ticktrim.graph.agreement import agrees
from ticktrim.graph.files import read_file
from ticktrim.graph.session import denormals_off

HEADER = ("model", "runs in", "onnxruntime, µs", "windows/s", "answer, µs", "ticks/s", "sooner")
CHECKED_TICKS = 100
CALLS_PER_ROUND = 25
TICK_RANGE = (0.1, 2.9)  # every number has a logarithm, and its whole part is an id in the smallest embedding


def subject_of(path: Path) -> Subject:
    model = ticktrim.load(path)
    signature = model.signature
    rows = np.random.default_rng(0).uniform(*TICK_RANGE, (ROWS, signature.features)).astype(signature.dtype)
    if signature.carried:
        return checked_subject(model, read_file(path), rows)
    model.warm()
    subject = Subject(model, WindowRunner(model.onnx, signature), rows)
    check_signals(subject)
    return subject


def check_signals(subject: Subject) -> None:
    """Ends the run unless a stream's signals are those of onnxruntime on the whole window."""
    model = subject.model
    window = model.signature.window
    stream = model.stream()
    stream.prime(subject.rows[: window - 1])
    ends = range(window, window + CHECKED_TICKS)
    streamed = np.array([stream.push(subject.rows[end - 1]) for end in ends])
    expected = np.array([subject.baseline.predict(subject.rows[end - window : end]) for end in ends])
    if not agrees(streamed, expected, int8=False):
        raise SystemExit(
            f"{model.name}: a signal differs from onnxruntime's by {np.abs(streamed - expected).max():.2g}"
        )


def runs_in(model: Model) -> str:
    if model.streaming.fallback:
        return "onnxruntime"
    return "both" if model.streaming.windowed else "kernels"


def row(path: Path, seconds: float) -> list[str]:
    try:
        subject = subject_of(path)
    except InputError as error:
        print(error)
        return [path.stem, "refused", *[""] * (len(HEADER) - 2)]
    gc.collect()
    with denormals_off():
        window_us, answer_us, tick_us = against_window(subject, seconds, CALLS_PER_ROUND)
    theirs = [f"{window_us:.1f}", f"{1e6 / window_us:,.0f}"]
    ours = [f"{answer_us:.1f}", f"{1e6 / tick_us:,.0f}"]
    return [path.stem, runs_in(subject.model), *theirs, *ours, as_times(window_us / answer_us)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="files in the folder, without .onnx")
    parser.add_argument("--seconds", type=float, default=0.4, help="of timing for each model")
    options = parser.parse_args()
    paths = [options.folder / f"{name}.onnx" for name in options.names] or sorted(options.folder.glob("*.onnx"))
    if not paths:
        raise SystemExit(f"{options.folder} holds no ONNX files")
    gc.disable()
    print(table(HEADER, []))
    rows = []
    for path in paths:
        rows.append(row(path, options.seconds))
        print("|", " | ".join(rows[-1]), "|", flush=True)
    if not options.names:
        publish("benchmarks.md", "zoo", table(HEADER, rows))


if __name__ == "__main__":
    main()
