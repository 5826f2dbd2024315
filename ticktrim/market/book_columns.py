"""Finds an order book among a table's columns, and whose conventions it follows."""

import re

import numpy as np

from ticktrim.errors import InputError
from ticktrim.market import layouts
from ticktrim.market.book import FIELDS, SIZELESS_FIELDS, book_names
from ticktrim.market.layouts import FileLayout
from ticktrim.market.roles import ColumnRoles
from ticktrim.market.table import Table
from ticktrim.market.ticks import abridged
from ticktrim.market.times import is_seconds_of_day

_MOST = 0.9  # the share of the sample that must fit a rule
_ALL_BUT_STRAYS = 0.99
_NEAR_PRICE = 0.002
_WIDEST_SPREAD = 0.1  # relative to the bid, for unnamed columns to pass for quotes
# Where a top of book without a header may have its first price and size, then its second. A price's
# own column in a size's place means that there are no sizes.
_BARE_QUOTES = {4: ((0, 1, 2, 3), (0, 2, 1, 3)), 3: ((0, 0, 1, 1),), 2: ((0, 0, 1, 1),)}


def find_vendor(table: Table, names: list[str]) -> FileLayout | None:
    """Refuses a vendor's file that holds no snapshots."""
    layout = next((layout for layout in layouts.VENDORS if layout.fits(names)), None)
    if any(map(layouts.book_cell, names)):  # events joined to the book that they led to are snapshots
        return None if layout and layout.export_instead else layout
    if _is_lobster_messages(table):
        layout = layouts.LOBSTER_MESSAGES
    if layout and layout.export_instead:
        raise InputError(f"{table.path} holds {layout.name}, not book snapshots: give {layout.export_instead}")
    return None


def _is_lobster_messages(table: Table) -> bool:
    if file := layouts.LOBSTER_FILE.match(table.path.name):
        return file[3].lower() == "message"
    if table.named or len(table.names) not in (6, 7) or not {0, 1, 5} <= set(table.numbers):
        return False
    time, kind, direction = (table.numbers[at] for at in (0, 1, 5))
    return bool((np.diff(time) >= 0).all() and np.isin(kind, range(1, 8)).all() and (abs(direction) == 1).all())


def take_book(table: Table, roles: ColumnRoles, vendor: FileLayout | None) -> bool:
    """Whether there is a book. If so, its columns get their role."""
    roles.values = _named_book(table, roles) or _bare_book(table, roles)
    if not roles.values:
        return False
    roles.give("book", roles.values)
    has_sizes = roles.values[0] != roles.values[1]
    roles.names = book_names(len(roles.values) // len(FIELDS), FIELDS if has_sizes else SIZELESS_FIELDS)
    prices = np.abs(np.concatenate([table.numbers.get(at, []) for at in roles.values[::2]]))
    prices = prices[(prices > 0) & np.isfinite(prices)]
    roles.layout = vendor or _book_layout(table, roles, prices)
    whole = len(prices) and (prices % 1 == 0).mean() > _ALL_BUT_STRAYS and np.median(prices) >= roles.layout.scaled_from
    if whole or table.sample.dtypes[roles.values[0]].is_integer():
        roles.price_unit = roles.layout.price_unit
    return True


def _named_book(table: Table, roles: ColumnRoles) -> list[int]:
    cells = {at: cell for at, name in roles.undecided.items() if (cell := layouts.book_cell(name))}
    unnumbered = _unnumbered_level(table, cells)
    found: dict[tuple[int, int], int] = {}
    for at, (number, place) in cells.items():
        level = unnumbered if number is None else number
        if level is not None and (twin := found.setdefault((level, place), at)) != at:
            raise InputError(
                f"{table.path}: columns {twin + 1} ({table.names[twin]}) and {at + 1} ({table.names[at]}) are "
                f"both a level's {FIELDS[place]}: rename one, or leave it out with --columns NAME=ignore"
            )
    if not found:
        return []
    top = min(1, *(level for level, _ in found))
    levels = range(top, min(max(level for level, _ in found), top + len(found)) + 1)
    wanted = [(level, place) for level in levels for place in range(len(FIELDS))]
    others = [at for at in roles.undecided if at not in cells and np.isfinite(table.numbers.get(at, np.nan)).any()]
    quotes = table.numbers.get(min(found.values()), np.nan)
    unpriced = [at for at in others if np.isclose(table.numbers[at], quotes, rtol=_NEAR_PRICE).mean() < _MOST]
    if all(place % 2 == 0 for _, place in found) and len(unpriced) < len(found) and not roles.having("label"):
        found |= {(level, place + 1): at for (level, place), at in found.items()}  # too few columns to hide sizes
    missing = [f"{FIELDS[place]}_{level}" for level, place in wanted if (level, place) not in found]
    if not missing:
        return [found[cell] for cell in wanted]
    sided = sum(bool(re.search(r"(bid|ask|offer).*\d", roles.undecided[at], re.IGNORECASE)) for at in others)
    if len(found) + sided < len(others) - sided:
        return []  # a few features that are named after the book
    raise InputError(
        f"{table.path} looks like a book but has no column for {abridged(missing)}: name it with --columns "
        f"THEIRS={missing[0]}, or, if these are your own model's features, say --columns '*=feature'"
    )


def _unnumbered_level(table: Table, cells: dict[int, tuple[int | None, int]]) -> int | None:
    """The level of book columns without a number. None if they only repeat the top, or sum a side."""
    first = min((level for level, _ in cells.values() if level is not None), default=2)
    asks = {level: table.numbers[at] for at, (level, place) in cells.items() if place == 0 and at in table.numbers}
    # pandas renames repeated columns to ask, ask.1, ask.2 and so on.
    is_better = None in asks and first in asks and (asks[None] < asks[first]).mean() > 0.5
    return first - 1 if first == 2 or is_better else None


def _bare_book(table: Table, roles: ColumnRoles) -> list[int]:
    """Without a header the values must fit: LOBSTER's order of columns or, beside a clock, a top of book."""
    columns = [at for at in roles.undecided if at in table.numbers]
    orders = [columns] if columns and len(columns) % len(FIELDS) == 0 else []
    if orders and layouts.LOBSTER_FILE.match(table.path.name):
        return columns
    for places in _BARE_QUOTES.get(len(columns), ()) if roles.having("time") else ():
        order = [columns[place] for place in places]
        orders += [order, order[2:] + order[:2]]  # either side may come first
    return [] if table.named else next((order for order in orders if _fits_book(table, order)), [])


def _fits_book(table: Table, columns: list[int]) -> bool:
    cells = np.stack([table.numbers[at] for at in columns], axis=1)
    levels = cells.reshape(len(cells), -1, 2, 2)  # row, level, side (ask, bid), (price, size)
    prices, sizes = np.moveaxis(levels, -1, 0)
    both = (sizes > 0).all(axis=2)
    if (sizes < 0).any() or not both[:, 0].any():
        return False
    ask, bid = prices[both[:, 0], 0].T
    if columns[0] != columns[1] and np.isclose(sizes, prices, rtol=_NEAR_PRICE).mean(axis=0).max() > _MOST:
        return False  # that is one more price, not a size
    outward = (np.diff(prices, axis=1) * [1, -1] > 0)[both[:, 1:]].ravel()
    return bool(np.concatenate([(ask >= bid) & (ask - bid < _WIDEST_SPREAD * bid), outward]).mean() > _MOST)


def _book_layout(table: Table, roles: ColumnRoles, prices: np.ndarray) -> FileLayout:
    """LOBSTER by the file's name or, once renamed, by its column order and whole cents times 100."""
    if layouts.LOBSTER_FILE.match(table.path.name) or layouts.LOBSTER.empty_price in prices:
        return layouts.LOBSTER
    in_cents = len(prices) and prices.min() >= layouts.LOBSTER.price_unit and (prices % 100 == 0).mean() > _MOST
    own_clock = any(is_seconds_of_day(table.numbers[at]) for at in roles.having("time") if at in table.numbers)
    with_messages = own_clock or layouts.LOBSTER_MESSAGES.fits(table.names)
    alone = not roles.having("symbol", "time")
    if in_cents and roles.values == sorted(set(roles.values)) and (alone or with_messages):
        roles.notes.append("read as LOBSTER, whose prices are dollars × 10,000")
        return layouts.LOBSTER
    return layouts.BOOK
