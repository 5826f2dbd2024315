"""One small book, and ways to write it."""

import numpy as np
import polars as pl

from ticktrim.market.book import book_names

START_NS = 1_340_271_000 * 10**9  # 2012-06-21 09:30


def book_rows(rows=40, levels=3, seed=0):
    """Prices near 585 in whole cents. Row 3 lacks its deepest ask, row 5 all bids, and row 7 everything."""
    random = np.random.default_rng(seed)
    bid_cents = 58_500 + random.integers(-1, 2, rows).cumsum()
    book = np.empty((rows, levels, 4))
    book[..., 0] = (bid_cents[:, None] + 2 + np.arange(levels)) / 100
    book[..., 2] = (bid_cents[:, None] - np.arange(levels)) / 100
    book[..., 1::2] = random.integers(1, 3000, (rows, levels, 2))
    book[3, -1, :2] = book[5, :, 2:] = book[7] = 0
    return book.reshape(rows, -1)


def times_ns(rows=40):
    return START_NS + 125_000_000 * np.arange(rows)


def book_frame(rows, names=None):
    """Empty levels are nulls, and sizes are integers."""
    names = names or book_names(rows.shape[1] // 4)
    columns = [pl.Series(name, column) for name, column in zip(names, rows.T, strict=True)]
    return pl.DataFrame(
        [column.replace(0, None).cast(pl.Int64 if at % 2 else pl.Float64) for at, column in enumerate(columns)]
    )


def timed(frame, name="time"):
    return frame.select(pl.Series(name, times_ns(len(frame))).cast(pl.Datetime("ns")), pl.all())


def feature_frame(rows=40, seed=0):
    random = np.random.default_rng(seed)
    values = random.standard_normal((rows, 3)).round(4)
    frame = pl.DataFrame(values, schema=["spread", "imbalance", "momentum"])
    return timed(frame.with_columns(label=pl.Series(np.arange(rows) % 3)))


def write_fi2010(path, samples=60):
    """Returns the 149 lines."""
    random = np.random.default_rng(0)
    lines = np.vstack([random.standard_normal((144, samples)).round(4), random.integers(1, 4, (5, samples))])
    np.savetxt(path, lines, fmt="%15.7e")
    return lines
