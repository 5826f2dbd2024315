"""Turns a table's columns into rows, checking each cell on the way."""

import numpy as np
import polars as pl
from databento_dbn import F_LAST

from ticktrim.errors import InputError
from ticktrim.market.book import FIELDS
from ticktrim.market.roles import ColumnRoles
from ticktrim.market.table import ROW, Frames, Table

_CELLS_PER_BYTE = 4  # of a well-packed file
_RESERVED_CELLS = 1 << 29  # at most, before any row is read: more may exceed what the system would grant
_BLOCK_CELLS = 1 << 21  # copied at a time, however large a batch is
_MOSTLY = 0.9
_LEAST_JUDGED = 10  # fewer books may all be crossed by chance
_JUDGED_ROWS = 1000  # spread over the file, to learn what its book is usually like
_FAR_SPREADS = 20  # a market is far from zero if it is this many usual spreads away


def read_cells(table: Table, roles: ColumnRoles, stored: list[int], allow_nan: bool) -> tuple[np.ndarray, pl.DataFrame]:
    """The ticks' rows, and beside them ROW and the `stored` columns as the file has them."""
    single = not roles.is_book and all(table.sample.to_series(at).dtype == pl.Float32 for at in roles.values)
    width = len(roles.values)
    # Pages past the last row are never touched, so reserving too many costs no memory.
    reserved = min(_CELLS_PER_BYTE * table.path.stat().st_size, _RESERVED_CELLS)
    rows = np.empty((reserved // width, width), np.float32 if single else np.float64)
    others = []
    done = 0
    for frame in _blocks(roles, table.frames(roles.values, stored)):
        cells = np.stack([table.parsed(frame, at) for at in roles.values], dtype=rows.dtype)  # (columns, rows)
        if roles.is_book:
            _tidy_book(table, roles, cells, frame[ROW])
        else:
            _check_features(table, roles, cells, frame[ROW], allow_nan)
        rows.resize((max(len(rows), done + len(frame)), width), refcheck=False)
        rows[done : done + len(frame)] = cells.T
        done += len(frame)
        others.append(frame[[ROW, *map(str, stored)]])
    if not others:
        raise InputError(f"{table.path} has 0 rows: give a file with one row per tick")
    rows.resize((done, width), refcheck=False)
    if roles.is_book:
        _check_sides(table, rows)
        _empty_market_orders(roles, rows)
    return rows, pl.concat(others)


def _blocks(roles: ColumnRoles, frames: Frames) -> Frames:
    """The ticks, which Databento's rows without F_LAST are not: they show a book in the middle of an event."""
    flags = [pl.col(str(at)).cast(pl.Int64) & F_LAST > 0 for at in roles.having("flags")]
    dropped = 0
    for frame in frames:
        ends = frame.filter(flags) if flags else frame
        dropped += len(frame) - len(ends)
        yield from ends.iter_slices(_BLOCK_CELLS // len(roles.values))
    if dropped:
        roles.notes.append(f"left out {dropped:,} rows without F_LAST (--columns flags=ignore keeps them)")


def _check_features(table: Table, roles: ColumnRoles, cells: np.ndarray, places: pl.Series, allow_nan: bool) -> None:
    good = ~np.isinf(cells) if allow_nan else np.isfinite(cells)
    if not good.all():
        row, column = np.argwhere(~good.T)[0].tolist()
        state = "empty or NaN" if np.isnan(cells[column, row]) else "infinite"
        problem = f"the feature is {state}: treat it as you would when serving, or say --columns NAME=ignore"
        raise table.bad_cell(places[row], roles.values[column], problem)


def _tidy_book(table: Table, roles: ColumnRoles, cells: np.ndarray, places: pl.Series) -> None:
    """Writes every empty level as price 0 and size 0, and prices in currency units."""
    prices = cells[0::2]
    sizes = cells[1::2]
    if roles.values[0] == roles.values[1]:  # quotes without sizes
        sizes[:] = ~np.isnan(prices)
    if not 0 < cells.min() <= cells.max() < roles.layout.empty_price:
        empty = (sizes == 0) | (np.isnan(sizes) & (np.isnan(prices) | (prices == 0)))
        empty |= np.isfinite(prices) & (np.abs(prices) == roles.layout.empty_price)
        prices[empty] = sizes[empty] = 0
        bad = ~np.isfinite(cells)
        bad[1::2] |= sizes < 0
        if bad.any():
            row, column = np.argwhere(bad.T)[0].tolist()
            raise table.bad_cell(places[row], roles.values[column], _book_problem(cells[column, row]))
    if roles.price_unit != 1:
        prices /= roles.price_unit  # a division rounds to the same float as the decimal text would


def _book_problem(value: float) -> str:
    if np.isnan(value):
        return "empty or NaN, unlike the rest of its level: give a price and a size, or neither"
    if np.isinf(value):
        return f"{value} is not a price or a size: correct the cell"
    return f"the size {value:g} is negative: correct it, or say --columns '*=feature' for features"


def _check_sides(table: Table, rows: np.ndarray) -> None:
    """Some crossed rows are ordinary. A book that is mostly crossed or inside out has mislabelled columns."""
    levels = rows[:: max(1, len(rows) // _JUDGED_ROWS)].reshape(-1, rows.shape[1] // len(FIELDS), 2, 2)
    prices = levels[..., 0]
    filled = (levels[..., 1] > 0) & (prices != 0)
    crossed = (prices[:, 0, 0] < prices[:, 0, 1])[filled[:, 0].all(axis=1)]
    inward = (np.diff(prices, axis=1) * [1, -1] < 0)[filled[:, 1:] & filled[:, :-1]]
    for wrong, fault in ((crossed, "the bid is above the ask"), (inward, "deeper levels have better prices")):
        if len(wrong) >= _LEAST_JUDGED and wrong.mean() > _MOSTLY:
            raise InputError(
                f"{table.path}: {fault} in {wrong.mean():.0%} of the book, so its columns are mislabelled: "
                "map them with --columns THEIRS=OURS, or say --columns '*=feature' for features"
            )


def _empty_market_orders(roles: ColumnRoles, rows: np.ndarray) -> None:
    """A best price of 0 far from the market stands for an auction's market orders. Near it, 0 is a price."""
    at, side = np.nonzero(rows[:, 0:4:2] == 0)  # side 0 is the ask
    usual = rows[:: max(1, len(rows) // _JUDGED_ROWS), 0:4:2]
    usual = usual[(usual != 0).all(axis=1)]
    if not len(at) or not len(usual):
        return
    facing = rows[at, 2 - 2 * side]
    market = np.abs(np.where(facing != 0, facing, np.median(usual)))
    far = (rows[at, 2 * side + 1] > 0) & (market > _FAR_SPREADS * np.median(np.abs(np.diff(usual))))
    rows[at[far], 2 * side[far] + 1] = 0
    if far.any():
        roles.notes.append(f"read {far.sum():,} best prices of 0, far from the market, as empty levels")
