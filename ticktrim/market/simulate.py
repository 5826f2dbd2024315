"""A seeded simulated market whose next move can be learnt from its book.

A hidden pressure wanders slowly. It tilts the queue sizes at once, under heavy noise, and drives the price
over the following ticks, so a model that averages the imbalance over levels and time predicts well.
"""

import numpy as np

from ticktrim.market.book import book_names
from ticktrim.market.ticks import Run, Ticks

_START_NS = 1_704_205_800 * 10**9  # 2024-01-02 14:30 UTC
_MEAN_GAP_NS = 1_000_000
_DRIFT = 0.12  # of the price, in ticks for each unit of pressure
_PRICE_NOISE = 0.2  # in ticks
_TILT = 0.35  # of the best sizes' logarithm, for each unit of pressure
_TILT_DECAY = 0.8  # from one level to the next
_LOG_SIZE = 3.5  # at the best level,
_LOG_SIZE_STEP = 0.1  # and this much more at each deeper one
_SIZE_NOISE = 0.6  # in the logarithm
_CHUNK = 1 << 14  # rows generated at a time, which bounds the temporaries


def simulate(rows: int, seed: int = 0, levels: int = 5) -> Ticks:
    """A book near 100.00 with a tick size of 0.01 and Poisson arrivals at 1,000 ticks a second."""
    pressures, prices, spreads, gaps, sizes = np.random.default_rng(seed).spawn(5)
    pressure = _wander(pressures, rows, memory_ticks=25)
    path = np.cumsum(_DRIFT * pressure + _PRICE_NOISE * prices.standard_normal(rows))
    best_bid = np.round(10_000 * np.exp(path / 10_000))  # in ticks; the exponential keeps it positive
    best_ask = best_bid + 1 + (_wander(spreads, rows, memory_ticks=5) > 1)

    book = np.empty((rows, levels, 2, 2))  # level, side (ask, bid), (price, size)
    depth = np.arange(levels)
    tilt = _TILT * _TILT_DECAY ** depth[:, None] * [-1, 1]  # buying pressure thins the asks and thickens the bids
    log_sizes = _LOG_SIZE + _LOG_SIZE_STEP * depth[:, None]
    for start in range(0, rows, _CHUNK):
        part = slice(start, start + _CHUNK)
        chunk = book[part]
        chunk[:, :, 0, 0] = (best_ask[part, None] + depth) / 100
        chunk[:, :, 1, 0] = (best_bid[part, None] - depth) / 100
        noise = _SIZE_NOISE * sizes.standard_normal(chunk.shape[:3], dtype=np.float32)
        chunk[..., 1] = np.ceil(np.exp(log_sizes + tilt * pressure[part, None, None] + noise))

    times_ns = _START_NS + np.cumsum(gaps.exponential(_MEAN_GAP_NS, rows).astype(np.int64))
    return Ticks(
        book.reshape(rows, -1),
        book_names(levels),
        (Run("SIM", 0, rows),),
        times_ns,
        source="the simulated market",
        layout="simulated",
    )


def _wander(random: np.random.Generator, rows: int, memory_ticks: int) -> np.ndarray:
    """Noise of unit variance that forgets its past exponentially."""
    kernel = np.exp(-np.arange(8 * memory_ticks) / memory_ticks)
    shocks = random.standard_normal(rows + len(kernel) - 1)
    return np.convolve(shocks, kernel / np.linalg.norm(kernel), mode="valid")
