"""A dense model with its test rows, and the measurements on them. Only stock onnxruntime takes part in these."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnxruntime
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.publish import real_data

SPEEDUPS = {"deeplob": 5, "lstm": 5, "tcn": 6, "mlp": 3, "transformer": 2}  # asked for, with window calls
_ROUNDS = 25
_CALLS = 40  # in a row, so that each model has the caches as it would alone

Timer = Callable[[], float]  # makes one call and says how many nanoseconds it took


class Subject:
    """One of the real dense models, by name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = real_data() / "models" / f"{name}.onnx"
        self.data = real_data() / "models" / "xet_features.parquet"
        self.onnx = self.path.read_bytes()
        self.window = _session(self.onnx).get_inputs()[0].shape[1]
        rows = pl.read_parquet(self.data, columns=[f"f{index:02}" for index in range(20)]).to_numpy()
        self.test_rows = np.ascontiguousarray(rows[len(rows) * 85 // 100 :], np.float32)
        self.test_windows = sliding_window_view(self.test_rows, self.window, axis=0).transpose(0, 2, 1)

    @cached_property
    def dense_signals(self) -> np.ndarray:
        return self.signals(self.onnx)

    def signals(self, model: bytes) -> np.ndarray:
        session = _session(model)
        name = session.get_inputs()[0].name
        return np.array([session.run(None, {name: window[None]})[0][0] for window in self.test_windows], float)

    def fidelity(self, signals: np.ndarray) -> float:
        """Written out again here, so that no figure rests on the code under test."""
        dense = self.dense_signals
        return float(1 - np.square(signals - dense).sum() / np.square(dense - dense.mean(axis=0)).sum())

    def timer(self, model: bytes) -> Timer:
        session = _session(model)
        feed = {session.get_inputs()[0].name: self.test_windows[:1].copy()}

        def call() -> float:
            start_ns = time.perf_counter_ns()
            session.run(None, feed)
            return time.perf_counter_ns() - start_ns

        return call

    def times_us(self, model: bytes, rounds: int = _ROUNDS) -> list[float]:
        """The dense model's time and this one's."""
        return medians_us([self.timer(self.onnx), self.timer(model)], rounds)

    def speedup(self, model: bytes, rounds: int = _ROUNDS) -> float:
        dense_us, time_us = self.times_us(model, rounds)
        return dense_us / time_us


def medians_us(timers: Sequence[Timer], rounds: int = _ROUNDS) -> list[float]:
    """Takes turns between the timers, so that a noisy moment hits them all."""
    times_ns = [[[timer() for _ in range(_CALLS)] for timer in timers] for _ in range(rounds)]
    return (np.median(times_ns, axis=(0, 2)) / 1e3).tolist()


def _session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
