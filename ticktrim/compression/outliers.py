"""Extreme ticks, made up: a bad print or a fat finger, which a day of data may not hold."""

import numpy as np

from ticktrim.compression.samples import Sample
from ticktrim.engine.checks import SignalError, signal_or_nan
from ticktrim.engine.model import Model

OUTLIER_SIZE = 1000  # times a column's usual size


def with_outliers(windows: np.ndarray, per_window: int = 1) -> np.ndarray:
    """A copy of (n, T, F) windows, in each of which up to `per_window` numbers are extreme. It is seeded.

    A column that is never negative, such as a price or a size, gets only positive outliers.
    """
    count, window, features = windows.shape
    random = np.random.default_rng(0)
    usual = np.sqrt(np.square(np.nan_to_num(windows), dtype=np.float64).mean(axis=(0, 1)))
    is_signed = np.nan_to_num(windows).min(axis=(0, 1)) < 0
    ticks = random.integers(window, size=(count, per_window))
    columns = random.integers(features, size=ticks.shape)
    signs = np.where(is_signed[columns], random.choice([-1, 1], ticks.shape), 1)
    changed = windows.copy()
    changed[np.arange(count)[:, None], ticks, columns] = OUTLIER_SIZE * signs * usual[columns]
    return changed


def with_usable_outliers(model: Model, windows: np.ndarray) -> np.ndarray:
    """An outlier for each tick of a window, but none in a column of ids, which the model's table would lack."""
    changed = with_outliers(windows, per_window=windows.shape[1])
    for column, peak in enumerate(np.nan_to_num(changed).max(axis=(0, 1))):
        trial = windows[0].copy()
        trial[:, column] = peak
        try:
            model.predict_aside(trial)
        except SignalError:
            changed[..., column] = windows[..., column]
    return changed


def outlier_sample(model: Model, windows: np.ndarray) -> Sample | None:
    """The windows with an outlier in each, less those for which the model then has no signal. None if that is all."""
    changed = with_outliers(windows)
    signals = np.array([signal_or_nan(model.predict, window, model.signature.signal_shape) for window in changed])
    finite = np.isfinite(signals).reshape(len(signals), -1).all(axis=1)
    return Sample(changed[finite], signals[finite]) if finite.any() else None
