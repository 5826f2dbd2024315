"""Fidelity: how much of the dense model's signal another model keeps. 1 is identical, 0 is a constant."""

import numpy as np


def signal_variance(dense: np.ndarray) -> float:
    """The squared distance of a signal from the mean signal, averaged over windows (the first axis)."""
    return float(np.var(dense, axis=0, dtype=np.float64).sum())


def fidelity(signals: np.ndarray, dense: np.ndarray, variance: float | None = None) -> float:
    """Live ticks are few and alike, so pass the bundle's `variance` for them instead of their own."""
    error = float(np.square(signals - dense, dtype=np.float64).sum()) / len(dense)
    if not np.isfinite(error):
        return -np.inf
    if error == 0:
        return 1.0
    variance = signal_variance(dense) if variance is None else variance
    return 1 - error / variance if variance > 0 else -np.inf
