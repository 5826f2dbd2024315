"""The gate on deploys: whether a new model's signals run against those of the model in service."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model

WINDOWS = 256  # that the two models are compared on
LEAST_LIVE_WINDOWS = 64  # with fewer, the bundle's calibration windows make up the number
LOWEST_CORRELATION = -0.5  # a retrained model may differ a lot, but it does not say the opposite
_LEAST_SHARE = 0.02  # of the signals' variance: directions with less are mostly noise


def reason_to_hold(new: Model, serving: Model, windows: Sequence[np.ndarray]) -> str | None:
    """Runs both models, so call it off the serving thread."""
    old_signals = _signals(serving, windows)
    usable = np.isfinite(old_signals).all(axis=1)
    old_signals = old_signals[usable]
    new_signals = _signals(new, windows)[usable]
    if failures := int((~np.isfinite(new_signals)).any(axis=1).sum()):
        return f"it has no finite signal for {failures} of {len(new_signals)} windows that {serving.version} answers"
    if len(old_signals) < 2 or not np.ptp(old_signals, axis=0).any():
        return None  # there is nothing to run against
    if not np.ptp(new_signals, axis=0).any():
        return f"its signal is the same for all {len(new_signals)} windows, and that of {serving.version} is not"
    correlation = least_correlation(new_signals, old_signals)
    if correlation < LOWEST_CORRELATION:
        return (
            f"its signals run against those of {serving.version}: "
            f"correlation {correlation:.2f} on {len(new_signals)} windows"
        )
    return None


def least_correlation(one: np.ndarray, other: np.ndarray) -> float:
    """The lowest correlation of two sets of signals, (windows, columns), along any mix of columns that varies.

    Column by column would not do: with "up" and "down" swapped, both still fall when "flat" rises. Only their
    difference is reversed.
    """
    one = _standardised(one)
    other = _standardised(other)
    variances, directions = np.linalg.eigh((one.T @ one + other.T @ other) / 2)
    varies = variances >= min(_LEAST_SHARE, variances.max())
    whitening = directions[:, varies] / np.sqrt(variances[varies])
    covariance = (one @ whitening).T @ (other @ whitening)
    return float(np.linalg.eigvalsh((covariance + covariance.T) / 2).min())


def _standardised(signals: np.ndarray) -> np.ndarray:
    """Centred, and with a sum of squares of 1."""
    centred = signals - signals.mean(axis=0)
    return centred / np.linalg.norm(centred)


def _signals(model: Model, windows: Sequence[np.ndarray]) -> np.ndarray:
    """A flat row for each window, with NaN where the model fails."""
    signals = np.full((len(windows), np.prod(model.signature.signal_shape, dtype=int)), np.nan)
    for row, window in zip(signals, windows, strict=True):
        with suppress(SignalError):
            row[:] = model.predict_aside(window).ravel()
    return signals
