"""IC, rank IC and R², as `train` and the report give them.

Each is a function of sums over windows, so that a bootstrap need only weigh those sums anew.
"""

from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

RETURN_BP = "return_bp"  # the output of a model that predicts a book's move, in basis points
TARGET = "target"  # and of one that predicts the data's own target column
BP = 1e4  # basis points in a relative move of 1
_LEAST_VARIANCE = 1e-12  # of the target's, or of a rank's: keeps a constant's scores finite


def moments(predicted: np.ndarray, target: np.ndarray) -> np.ndarray:
    """(windows, 6): 1, x, y, x², y² and xy, in units of the target's standard deviation about its mean."""
    x, y = (np.array([predicted, target], np.float64) - target.mean()) / (target.std() or 1.0)
    return np.column_stack([np.ones_like(x), x, y, x * x, y * y, x * y])


def rank_moments(predicted: np.ndarray, target: np.ndarray) -> np.ndarray:
    return moments(rankdata(predicted), rankdata(target))


def correlation(sums: np.ndarray) -> np.ndarray:
    """Pearson's, for each row of summed `moments`. A constant has none."""
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    return (xy - x * y) / np.sqrt(((xx - x * x) * (yy - y * y)).clip(min=_LEAST_VARIANCE))


def r_squared(sums: np.ndarray) -> np.ndarray:
    """1 − the squared error over the target's variance, for each row of summed `moments`."""
    _, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    return 1 - (xx - 2 * xy + yy) / (yy - y * y).clip(min=_LEAST_VARIANCE)


# By name: each window's terms, and the score from their sums.
MEASURES: dict[str, tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], Callable[[np.ndarray], np.ndarray]]] = {
    "IC": (moments, correlation),
    "Rank IC": (rank_moments, correlation),
    "R²": (moments, r_squared),
}


def regression_scores(predicted: np.ndarray, target: np.ndarray) -> dict[str, float]:
    return {
        name: float(score(terms(predicted, target).sum(axis=0, keepdims=True))[0])
        for name, (terms, score) in MEASURES.items()
    }
