"""What the market did after each test window: the number to predict, and what a trade would have earned."""

from dataclasses import dataclass

import numpy as np

from ticktrim.market.book import mids
from ticktrim.market.labels import moves
from ticktrim.market.ticks import Ticks
from ticktrim.models.labelling import DEFAULT_HORIZON
from ticktrim.regression import BP, RETURN_BP, TARGET

_ASK, _BID = 0, 2  # the best prices' columns in a book row
_WIDEST_SPREAD = 2  # times the median: nobody crosses the stub quotes of a closed market


@dataclass(frozen=True, eq=False)
class Trades:
    """By window, the profit of entering on its last tick and leaving `horizon` ticks later. NaN where unknown.

    Both orders cross the spread, at the best price. No trade begins on a crossed book or a wide spread.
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


def realised_after(ticks: Ticks, ends: np.ndarray, outputs: tuple[str, ...]) -> Realised:
    """For the windows that end at these rows. The data's own target comes before a book's move."""
    horizon = ticks.horizon or DEFAULT_HORIZON
    trades = _trades(ticks, ends, horizon) if ticks.is_book else None
    predicts_return = outputs == (RETURN_BP,)
    if ticks.targets is not None and (outputs == (TARGET,) or (ticks.labels is None and not predicts_return)):
        return Realised(ticks.targets[ends], is_own_target=True, trades=trades)
    if ticks.is_book:
        return Realised(BP * moves(ticks.rows, ticks.runs, horizon)[ends], predicts_return, trades)
    return Realised()


def _trades(ticks: Ticks, ends: np.ndarray, horizon: int) -> Trades:
    stops = np.sort([run.stop for run in ticks.runs])
    in_run = ends + horizon < stops[np.searchsorted(stops, ends, side="right")]
    entry = ticks.rows[ends].astype(np.float64)
    later = ticks.rows[np.where(in_run, ends + horizon, ends)].astype(np.float64)
    mid = np.abs(mids(entry))
    spread = entry[:, _ASK] - entry[:, _BID]
    is_tradable = (spread >= 0) & (spread <= _WIDEST_SPREAD * np.median(spread))
    mid[~in_run | ~is_tradable | np.isnan(mids(later)) | (mid == 0)] = np.nan
    long_bp = BP * (later[:, _BID] - entry[:, _ASK]) / mid
    short_bp = BP * (entry[:, _BID] - later[:, _ASK]) / mid
    return Trades(horizon, long_bp, short_bp)
