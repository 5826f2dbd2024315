"""Finds the columns that are about a tick and not part of it: its time, symbol, label and index."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ticktrim.market import layouts, times
from ticktrim.market.layouts import FileLayout, letters, words
from ticktrim.market.roles import ColumnRoles
from ticktrim.market.table import Table
from ticktrim.market.ticks import abridged

Columns = dict[int, str]  # position: name, after --columns
_KEEP = "(--columns NAME=feature keeps a column as a feature)"


def take_meta_columns(table: Table, roles: ColumnRoles, free: Columns, vendor: FileLayout | None) -> None:
    """Moves such columns from `free` to `roles`. Where several could serve, one that the user named wins."""
    _take_clock(table, roles, free, vendor)
    roles.symbols = _pop(free, _spelt(table, free, layouts.SYMBOLS))
    if not (vendor and vendor.consolidated):
        roles.venues = _pop(free, (at for at in _spelt(table, free, layouts.VENUES) if _is_venue(table, free, at)))
    labels = _spelt(table, free, layouts.LABELS) or _mentioning(free, layouts.LABEL_WORDS)
    if labels and (len(labels) == 1 or free[labels[0]].lower() in layouts.LABELS):
        roles.labels = _pop(free, labels[:1])
    if vendor:
        return  # its other columns are known, and only its book is used
    suspects = {
        "labels": _mentioning(free, layouts.LABEL_WORDS),
        "times": _mentioning(free, layouts.TIME_WORDS),
        "an index": [at for at, name in free.items() if is_index(name, table.numbers.get(at))],
    }
    for kind, positions in suspects.items():
        if left := _pop(free, positions):
            roles.notes.append(f"left out, as {kind}: {abridged([table.title(at) for at in left])} {_KEEP}")


def _take_clock(table: Table, roles: ColumnRoles, free: Columns, vendor: FileLayout | None) -> None:
    roles.date = next(iter(_pop(free, _spelt(table, free, layouts.DATES))), None)
    spellings = [vendor.time, *layouts.TIMES] if vendor and vendor.time else layouts.TIMES
    clocks = _spelt(table, free, spellings, _without_unit)
    if not clocks:
        unknown = (at for at, name in free.items() if not layouts.book_cell(name))
        clocks = [at for at in unknown if times.looks_like_times(table, at)][:1]
        roles.notes += [f"{table.title(at)} is taken for the time {_KEEP}" for at in clocks]
    if clocks:
        roles.time, roles.time_unit_ns = clocks[0], times.unit_in_name(free[clocks[0]])
    _pop(free, clocks)


def _without_unit(name: str) -> str:
    return "".join(words(name)[:-1]) if times.unit_in_name(name) and len(words(name)) > 1 else name


def _spelt(table: Table, free: Columns, spellings: Sequence[str], stem: Callable[[str], str] = str) -> list[int]:
    """The columns that have one of these names, best first."""
    ranked = list(map(letters, spellings))
    stems = {at: letters(stem(name)) for at, name in free.items() if not re.search(r"\d", stem(name))}
    found = [at for at in stems if stems[at] in ranked]
    return sorted(found, key=lambda at: (free[at] == table.names[at], ranked.index(stems[at])))


def _mentioning(free: Columns, telling: set[str]) -> list[int]:
    return [at for at, name in free.items() if telling.intersection(words(name))]


def _pop(free: Columns, positions: Iterable[int]) -> list[int]:
    return [at for at in list(positions) if free.pop(at, None) is not None]


def _is_venue(table: Table, free: Columns, at: int) -> bool:
    """Beside a book, whole numbers are venues' codes. Elsewhere a `market` of numbers is a feature."""
    if at not in table.numbers:
        return True
    return sum(bool(layouts.book_cell(name)) for name in free.values()) >= 4 and not np.nansum(table.numbers[at] % 1)


def is_index(name: str, values: np.ndarray | None) -> bool:
    """By its name or, whatever it is called, by being a row counter or a sequence number."""
    if layouts.INDEX.fullmatch(name.strip()):
        return True
    if values is None or len(values) < 3 or layouts.book_cell(name):
        return False
    steps = np.diff(values)
    counts_rows = values[0] in (0, 1) and (steps == 1).all()
    return bool(counts_rows or (len(steps) >= 30 and (steps > 0).all() and (values % 1 == 0).all()))
