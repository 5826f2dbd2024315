"""The one order-book row: per level, ask price, ask size, bid price, bid size. An empty level is 0 and 0."""

import numpy as np

FIELDS = ("ask_price", "ask_size", "bid_price", "bid_size")


def book_names(levels: int) -> tuple[str, ...]:
    return tuple(f"{field}_{level}" for level in range(1, levels + 1) for field in FIELDS)


def is_book(names: tuple[str, ...]) -> bool:
    return bool(names) and names == book_names(len(names) // len(FIELDS))


def mids(rows: np.ndarray) -> np.ndarray:
    """Each row's mid-price, NaN where a side is empty."""
    return np.where((rows[:, 1] > 0) & (rows[:, 3] > 0), (rows[:, 0] + rows[:, 2]) / 2, np.nan)
