"""Copies a table's columns into rows, checking each cell on the way."""

import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.book import is_book
from ticktrim.market.columns import Plan
from ticktrim.market.table import ROW, Table

_BLOCK_BYTES = 1 << 19  # columns are checked and turned into rows in blocks that stay in the cache
_JUDGED_ROWS = 2000  # spread over the file, for what holds of a whole book: its units and its sides


def read_cells(table: Table, plan: Plan, stored: list[int]) -> tuple[np.ndarray, pl.DataFrame]:
    """The ticks' rows, and beside them ROW and the `stored` columns as the file has them."""
    book = is_book(plan.names) and plan.layout.name != "features"
    single = not book and all(table.sample.dtypes[at] == pl.Float32 for at in plan.values)
    width, dtype = len(plan.values), np.dtype(np.float32 if single else np.float64)
    rows = np.empty((table.expected_rows, width), dtype)  # pages past the last row are never touched
    block = np.empty((width, max(64, _BLOCK_BYTES // (width * dtype.itemsize)) | 8), dtype)
    done, others = 0, []
    for frame in table.batches(plan.values, stored):
        if done + len(frame) > len(rows):
            rows.resize(((done + len(frame)) * 9 // 8, width), refcheck=False)
        columns = [frame[str(at)].to_numpy() for at in plan.values]
        for start in range(0, len(frame), block.shape[1]):
            stop = min(start + block.shape[1], len(frame))
            cells = block[:, : stop - start]
            for line, column in zip(cells, columns, strict=True):
                line[:] = column[start:stop]
            if fault := (_tidy_book if book else _check_features)(cells):
                row, column_at, problem = fault
                raise table.bad_cell(frame[ROW][start + row], plan.values[column_at], problem)
            rows[done + start : done + stop] = cells.T
        done += len(frame)
        others.append(frame.select(ROW, *map(str, stored)))
    if not done:
        raise InputError(f"{table.path} has 0 rows: give a file with one row per tick")
    rows.resize((done, width), refcheck=False)
    if book:
        _to_currency(plan, rows)
        _check_sides(table, rows)
    return rows, pl.concat(others)


def _first(bad: np.ndarray) -> tuple[int, int]:
    row, column = np.argwhere(bad.T)[0]
    return int(row), int(column)


def _check_features(cells: np.ndarray) -> tuple[int, int, str] | None:
    finite = np.isfinite(cells)
    if finite.all():
        return None
    row, column = _first(~finite)
    state = "empty or NaN" if np.isnan(cells[column, row]) else "infinite"
    return row, column, f"the feature is {state}: fill it in or drop the row, as you would when serving"


def _tidy_book(cells: np.ndarray) -> tuple[int, int, str] | None:
    """Writes every empty level as price 0 and size 0, or returns the first fault."""
    prices, sizes = cells[0::2], cells[1::2]
    if sizes.min() > 0 and np.isfinite(cells).all():
        return None
    empty = (sizes == 0) | (np.isnan(sizes) & (np.isnan(prices) | (prices == 0)))
    prices[empty] = sizes[empty] = 0
    bad = ~np.isfinite(cells)
    bad[1::2] |= sizes < 0
    if not bad.any():
        return None
    row, column = _first(bad)
    value = cells[column, row]
    if np.isnan(value):
        return row, column, "half of a level is missing: give its price and its size, or neither"
    if np.isinf(value):
        return row, column, f"{value} is not a price or a size: correct the cell"
    return (
        row,
        column,
        f"the size {value:g} is negative: correct it, or say --columns '*=feature' for features",
    )


def _judged(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(1, len(rows) // _JUDGED_ROWS)]


def _to_currency(plan: Plan, rows: np.ndarray) -> None:
    layout = plan.layout
    if layout.empty_price is None:
        return
    prices = rows.reshape(-1, 2)[:, 0]
    if max(prices.max(), -prices.min()) >= layout.empty_price:
        rows.reshape(-1, 2)[np.abs(prices) >= layout.empty_price] = 0
    seen = np.abs(_judged(rows)[:, 0::2])
    seen = seen[seen > 0]
    if len(seen) and (seen % 1 == 0).mean() > 0.99 and np.median(seen) >= layout.scaled_from:
        prices /= layout.price_unit  # a division rounds to the same float as the decimal text would


def _check_sides(table: Table, rows: np.ndarray) -> None:
    """Some crossed rows are ordinary. A book that is mostly crossed or inside out has mislabelled columns."""
    levels = _judged(rows).reshape(-1, rows.shape[1] // 4, 2, 2)
    prices, filled = levels[..., 0], levels[..., 1] > 0
    crossed = (prices[:, 0, 0] < prices[:, 0, 1])[filled[:, 0].all(axis=1)]
    inward = (np.diff(prices, axis=1) * [1, -1] < 0)[filled[:, 1:] & filled[:, :-1]]
    for wrong, fault in ((crossed, "the bid is above the ask"), (inward, "deeper levels have better prices")):
        if len(wrong) >= 10 and wrong.mean() > 0.9:
            raise InputError(
                f"{table.path}: {fault} in {wrong.mean():.0%} of the book, so its columns are mislabelled: "
                "map them with --columns THEIRS=OURS, or say --columns '*=feature' for features"
            )
