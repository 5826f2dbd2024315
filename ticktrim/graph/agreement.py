"""When two forms of a model count as giving the same signals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Both are shares of the largest reference signal. One int8 rounding that falls the other way moves a signal by
# far more than float error does.
FLOAT_TOLERANCE = 1e-4
_INT8_TOLERANCE = 3e-2
_ABSOLUTE_TOLERANCE = 1e-6  # for signals near zero

# Moving each input by a few roundings shows how much rounding alone changes a signal. A multiple of that is allowed.
_NUDGE_ROUNDINGS = 4
_NUDGE_MARGIN = 20


def nudged(numbers: np.ndarray) -> np.ndarray:
    """Each number moved up or down by a few roundings. Whole numbers, which may be ids, move only away from zero."""
    directions = np.random.default_rng(1).choice([-1, 1], numbers.shape)
    steps = np.where(numbers == np.round(numbers), directions + 1, directions)
    return (numbers * (1 + _NUDGE_ROUNDINGS * np.finfo(numbers.dtype).eps * steps)).astype(numbers.dtype)


@dataclass(frozen=True)
class Reference:
    """The true signals for some windows, a flat row each, and how far rounding alone moves each of them."""

    signals: np.ndarray
    slack: np.ndarray

    @classmethod
    def of(cls, signals: Sequence[np.ndarray], nudged_signals: Sequence[np.ndarray]) -> "Reference":
        """From the signals for each window, and for the same window `nudged`."""
        given, moved = (np.array(each, np.float64).reshape(len(each), -1) for each in (signals, nudged_signals))
        with np.errstate(invalid="ignore"):
            return cls(given, _NUDGE_MARGIN * np.abs(given - moved).max(axis=1))

    @property
    def is_finite(self) -> np.ndarray:
        """By window. Only these can be compared."""
        return np.isfinite(self.slack)

    def is_matched_by(self, signals: np.ndarray, *, int8: bool = False) -> bool:
        """Whether `signals`, one for each window that `is_finite`, differ by no more than rounding."""
        true = self.signals[self.is_finite]
        errors = np.abs(signals.reshape(len(true), -1) - true).max(axis=1)
        return bool((errors <= self.allowed_errors(int8=int8, usual_size=np.median(np.abs(true).max(axis=1)))).all())

    def allowed_errors(self, *, int8: bool, usual_size: float) -> np.ndarray:
        """For each window that `is_finite`.

        A signal near zero is a difference of larger numbers, so none counts as smaller than `usual_size`.
        """
        finite = self.is_finite
        sizes = np.maximum(np.abs(self.signals[finite]).max(axis=1), usual_size)
        tolerance = _INT8_TOLERANCE if int8 else FLOAT_TOLERANCE
        return tolerance * sizes + _ABSOLUTE_TOLERANCE + self.slack[finite]


def agrees(signals: np.ndarray, reference: np.ndarray, *, int8: bool, slack: float = 0.0) -> bool:
    """Whether `signals` differ from `reference` by no more than rounding and `slack`. A NaN never agrees."""
    tolerance = _INT8_TOLERANCE if int8 else FLOAT_TOLERANCE
    allowed = tolerance * np.abs(reference).max() + _ABSOLUTE_TOLERANCE + slack
    return bool(np.abs(signals - reference).max() <= allowed)
