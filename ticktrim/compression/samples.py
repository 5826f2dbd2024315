"""The bounded samples of market data that compression works on, with the dense model's signals."""

from dataclasses import dataclass

import numpy as np

from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity

_MAX_BYTES = 192 << 20  # in one sample of windows
_MIN_WINDOWS = 256  # however large each one is
WORST_FIDELITY = -1e3  # what is stored for anything lower: JSON has no infinity


def evenly(available: int, wanted: int, window_bytes: int = 1) -> np.ndarray:
    """Up to `wanted` positions, spread over all that are available. Large windows get fewer, to bound memory."""
    count = min(available, wanted, max(_MIN_WINDOWS, _MAX_BYTES // window_bytes))
    return np.linspace(0, available - 1, count).astype(int)


def predictions(model: Model, windows: np.ndarray) -> np.ndarray:
    """One window at a time, as in service."""
    return np.array([model.predict(window) for window in windows])


@dataclass(frozen=True, eq=False)
class Sample:
    """Windows with the dense model's signals for them, which other models are scored against."""

    windows: np.ndarray  # (n, T, F), oldest first
    signals: np.ndarray  # the dense model's
    labels: np.ndarray | None = None
    variance: float | None = None  # fidelity's denominator, if not these signals' own: live windows are too alike

    @classmethod
    def of(cls, dense: Model, windows: np.ndarray, labels: np.ndarray | None = None) -> "Sample":
        try:
            return cls(windows, predictions(dense, windows), labels)
        except SignalError:
            raise InputError(
                "the dense model's signal is not finite on this data: give the features that it was trained on"
            ) from None

    def thinned(self, count: int) -> "Sample":
        kept = evenly(len(self.windows), count)
        labels = None if self.labels is None else self.labels[kept]
        return Sample(self.windows[kept], self.signals[kept], labels, self.variance)

    def fidelity_of(self, model: Model) -> float:
        """Minus infinity for a model whose signal is not finite."""
        try:
            return fidelity(predictions(model, self.windows), self.signals, self.variance)
        except SignalError:
            return -np.inf
