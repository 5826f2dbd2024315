"""The one order-book row: per level, ask price, ask size, bid price, bid size. An empty level is 0 and 0."""

import numpy as np

FIELDS = ("ask_price", "ask_size", "bid_price", "bid_size")
# Quotes without sizes have 1 in a size's place. It has its own name, so that no model takes it for a size.
SIZELESS_FIELDS = ("ask_price", "ask_quoted", "bid_price", "bid_quoted")


def book_names(levels: int, fields: tuple[str, ...] = FIELDS) -> tuple[str, ...]:
    return tuple(f"{field}_{level}" for level in range(1, levels + 1) for field in fields)


def is_book(names: tuple[str, ...]) -> bool:
    levels = len(names) // len(FIELDS)
    return levels > 0 and names in (book_names(levels), book_names(levels, SIZELESS_FIELDS))


def mids(rows: np.ndarray) -> np.ndarray:
    """Each row's mid-price, NaN where a side is empty."""
    return np.where((rows[:, 1] > 0) & (rows[:, 3] > 0), (rows[:, 0] + rows[:, 2]) / 2, np.nan)
