"""A tiny model, its true signals, and ways to hurt its server."""

import os
import signal
from contextlib import contextmanager

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from testkit import bundles
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import with_meaning

T, F = bundles.WINDOW, bundles.FEATURES
BREAK_S = 60
MEANING = Meaning(("f0", "f1", "f2", "f3"), ("down", "flat", "up"), BREAK_S)
MODEL = with_meaning(bundles.mlp(16), MEANING)
ROWS = np.random.default_rng(0).normal(size=(2000, F)).astype(np.float32)


def expected(rows, model=MODEL):
    """By onnxruntime alone: each row's signal, NaN until a window is full."""
    signals = np.full((len(rows), 3), np.nan, np.float32)
    if len(rows) >= T:
        signals[T - 1 :] = bundles.signals(model, sliding_window_view(rows, T, axis=0).transpose(0, 2, 1))
    return signals


def assert_same(signals, wanted):
    filled = [np.full(3, np.nan) if signal is None else signal for signal in signals]
    np.testing.assert_allclose(filled, wanted, atol=1e-5, rtol=1e-5)


@contextmanager
def frozen(served):
    served.process.send_signal(signal.SIGSTOP)
    os.waitpid(served.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        served.process.send_signal(signal.SIGCONT)


def kill(served):
    served.process.kill()
    served.process.wait()
