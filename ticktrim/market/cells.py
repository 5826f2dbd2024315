"""Turns a table's columns into rows, checking each cell on the way."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.book import FIELDS
from ticktrim.market.roles import ColumnRoles
from ticktrim.market.table import ROW, Table

_BLOCK_CELLS = 320_000  # checked and transposed at a time, while they are in the cache
_PENDING_BLOCKS = 16  # enough to keep the threads busy while the next batch is fetched
_RESERVED_CELLS = 1 << 29  # at most, before any row is read: an estimate may exceed what the system would grant
_JUDGED_ROWS = 1000  # spread over the file, to see whether a book's sides are what their names say

Fault = tuple[int, int, str]  # row, column, what is wrong


def read_cells(table: Table, roles: ColumnRoles, stored: list[int]) -> tuple[np.ndarray, pl.DataFrame]:
    """The ticks' rows, and beside them ROW and the `stored` columns as the file has them."""
    types = table.sample.dtypes
    single = not roles.is_book and all(types[at] == pl.Float32 for at in roles.values)
    width = len(roles.values)
    block_rows = _BLOCK_CELLS // width | 8  # never a power of two, whose columns would share cache sets
    # Pages past the last row are never touched, so too high an estimate costs no memory.
    rows = np.empty((min(table.expected_rows, _RESERVED_CELLS // width), width), np.float32 if single else np.float64)
    done, others = 0, list[pl.DataFrame]()
    pending: deque[tuple[Future[Fault | None], pl.Series]] = deque()

    def settle(leaving: int) -> None:
        while len(pending) > leaving:
            block, places = pending.popleft()
            if fault := block.result():
                raise table.bad_cell(places[fault[0]], roles.values[fault[1]], fault[2])

    with ThreadPoolExecutor(pl.thread_pool_size()) as threads:
        for frame in table.batches(roles.values, stored):
            if frame is None:
                wait([block for block, _ in pending])
                pending.clear()
                done, others = 0, []
                continue
            if done + len(frame) > len(rows):
                settle(0)  # the rows may move
                rows.resize(((done + len(frame)) * 9 // 8, width), refcheck=False)
            columns = [frame.get_column(str(at)).to_numpy() for at in roles.values]
            fill = partial(_fill, roles, columns, rows[done : done + len(frame)], block_rows)
            pending.extend((threads.submit(fill, start), frame[ROW]) for start in range(0, len(frame), block_rows))
            done += len(frame)
            others.append(pl.DataFrame([frame.get_column(name) for name in (ROW, *map(str, stored))]))
            settle(_PENDING_BLOCKS)
        settle(0)
    if not done:
        raise InputError(f"{table.path} has 0 rows: give a file with one row per tick")
    rows.resize((done, width), refcheck=False)
    if roles.is_book:
        _check_sides(table, rows)
    return rows, pl.concat(others)


def _fill(roles: ColumnRoles, columns: list[np.ndarray], rows: np.ndarray, block_rows: int, start: int) -> Fault | None:
    block = slice(start, start + block_rows)
    cells = np.concatenate([column[block] for column in columns], dtype=rows.dtype).reshape(len(columns), -1)
    if fault := _tidy_book(cells, roles.layout.empty_price) if roles.is_book else _check_features(cells):
        return start + fault[0], *fault[1:]
    if roles.price_unit != 1:
        cells[0::2] /= roles.price_unit  # a division rounds to the same float as the decimal text would
    rows[block] = cells.T
    return None


def _first(bad: np.ndarray) -> tuple[int, int]:
    row, column = np.argwhere(bad.T)[0]
    return int(row), int(column)


def _check_features(cells: np.ndarray) -> Fault | None:
    finite = np.isfinite(cells)
    if finite.all():
        return None
    row, column = _first(~finite)
    state = "empty or NaN" if np.isnan(cells[column, row]) else "infinite"
    return row, column, f"the feature is {state}: fill it in or drop the row, as you would when serving"


def _tidy_book(cells: np.ndarray, empty_price: float) -> Fault | None:
    """Writes every empty level as price 0 and size 0, or returns the first fault."""
    if cells.min() > 0 and cells.max() < empty_price:
        return None
    prices, sizes = cells[0::2], cells[1::2]
    empty = (sizes == 0) | (np.isnan(sizes) & (np.isnan(prices) | (prices == 0)))
    if np.isfinite(empty_price):
        empty |= np.abs(prices) == empty_price
    prices[empty] = sizes[empty] = 0
    bad = ~np.isfinite(cells)
    bad[1::2] |= sizes < 0
    if not bad.any():
        return None
    row, column = _first(bad)
    value = cells[column, row]
    if np.isnan(value):
        return row, column, "empty or NaN, unlike the rest of its level: give a price and a size, or neither"
    if np.isinf(value):
        return row, column, f"{value} is not a price or a size: correct the cell"
    return row, column, f"the size {value:g} is negative: correct it, or say --columns '*=feature' for features"


def _check_sides(table: Table, rows: np.ndarray) -> None:
    """Some crossed rows are ordinary. A book that is mostly crossed or inside out has mislabelled columns."""
    levels = rows[:: max(1, len(rows) // _JUDGED_ROWS)].reshape(-1, rows.shape[1] // len(FIELDS), 2, 2)
    prices, filled = levels[..., 0], levels[..., 1] > 0
    crossed = (prices[:, 0, 0] < prices[:, 0, 1])[filled[:, 0].all(axis=1)]
    inward = (np.diff(prices, axis=1) * [1, -1] < 0)[filled[:, 1:] & filled[:, :-1]]
    for wrong, fault in ((crossed, "the bid is above the ask"), (inward, "deeper levels have better prices")):
        if len(wrong) >= 10 and wrong.mean() > 0.9:
            raise InputError(
                f"{table.path}: {fault} in {wrong.mean():.0%} of the book, so its columns are mislabelled: "
                "map them with --columns THEIRS=OURS, or say --columns '*=feature' for features"
            )
