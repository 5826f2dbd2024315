"""What the market did after each test window: the number to predict, and what a trade would have earned."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Trades:
    """By window, the profit of entering on its last tick and leaving `horizon` ticks later. NaN where unknown.

    Both orders cross the spread, at the best price.
    """

    horizon: int
    long_bp: np.ndarray  # buy at the ask, sell at the later bid
    short_bp: np.ndarray  # sell at the bid, buy at the later ask


@dataclass(frozen=True, eq=False)
class Realised:
    """What signals are scored against, besides class labels."""

    targets: np.ndarray | None = None  # by window, NaN where unknown
    is_own_target: bool = False  # whether the model predicts these very numbers, so that R² means something
    trades: Trades | None = None  # for a book
