"""Moves training windows to market regimes that the training rows happen not to contain.

A book's depth and spread wander over hours, so later rows lie where no training row does, and that is where a
student parts from its teacher. The dense model can label any window, so the student is shown those too.
"""

import numpy as np

OFFSET_SCALE = 0.8  # the offsets' standard deviation, relative to that of the windows' means
KEEP_EVERY = 4  # one window in this many is left as it was


def shift_regimes(windows: np.ndarray) -> np.ndarray:
    """A copy of (N, T, F) windows of features, not of raw books, most of them offset by a constant per column.

    Offsets are Gaussian with the covariance of the windows' means, so columns that move together in the data
    move together here. Each column stays within its range, so a model that takes its logarithm still can.
    """
    known = np.ma.masked_invalid(windows) if np.isnan(windows).any() else windows  # a missing value stays missing
    means = known.mean(axis=1, dtype=np.float64)  # (N, F)
    covariance_root = np.linalg.qr(np.ma.filled(means - means.mean(axis=0), 0), mode="r") / np.sqrt(len(means))
    noise = np.random.default_rng(0).standard_normal((len(means), len(covariance_root)))
    offsets = OFFSET_SCALE * noise @ covariance_root
    offsets[::KEEP_EVERY] = 0
    moved = windows + offsets[:, None].astype(windows.dtype)
    return moved.clip(np.fmin.reduce(windows, axis=(0, 1)), np.fmax.reduce(windows, axis=(0, 1)), out=moved)
