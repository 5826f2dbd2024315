"""Decides what each of a table's columns is, from its name and its first values."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from ticktrim.errors import InputError
from ticktrim.market import layouts
from ticktrim.market.book import FIELDS, book_names
from ticktrim.market.layouts import FileLayout
from ticktrim.market.meta_columns import take_meta_columns
from ticktrim.market.roles import ColumnRoles
from ticktrim.market.table import Table
from ticktrim.market.ticks import abridged, name_key
from ticktrim.market.times import is_seconds_of_day

_AS_FEATURES = "if these are your own model's features, say --columns '*=feature'"


def assign_roles(table: Table, mapping: Mapping[str, str]) -> ColumnRoles:
    free, kept = {}, []
    names = [_mapped(name, mapping) for name in table.names]
    for at, (own, name) in enumerate(zip(table.names, names, strict=True)):
        if name == "feature" and _is_named(own, mapping):
            kept.append(at)
        elif name != "ignore":  # a pattern such as '*=feature' spares what is plainly something else
            free[at] = own if name == "feature" else name
    as_features = "feature" in names
    vendor = None if as_features else _vendor(table, list(free.values()))
    roles = ColumnRoles()
    take_meta_columns(table, roles, free, vendor)

    numeric = {at: name for at, name in free.items() if at in table.numbers}
    if not table.named and _is_fi2010(table, list(numeric)):
        return _fi2010(list(numeric))
    roles.values = [] if as_features else _named_book(table, free) or _bare_book(table, numeric)
    if roles.values:
        _take_book(table, roles, vendor)
    elif not as_features and _marked(layouts.EVENTS, free.values()):
        raise _refusal(table, layouts.EVENTS)
    else:
        roles.layout = layouts.CHOSEN_FEATURES if as_features else layouts.FEATURES
        _take_features(table, roles, numeric | {at: table.names[at] for at in kept})
    unused = [table.title(at) for at in free if at not in roles.values and table.sample.to_series(at).count()]
    if unused and not vendor:
        roles.notes.append(f"left out, as not {'part of the book' if roles.is_book else 'numbers'}: {abridged(unused)}")
    return roles


def matches(theirs: str, name: str) -> re.Match[str] | None:
    """Whether a --columns name or pattern applies to a column."""
    return re.fullmatch("(.*)".join(map(re.escape, theirs.split("*"))), name.strip(), re.IGNORECASE)


def _is_named(name: str, mapping: Mapping[str, str]) -> bool:
    return any("*" not in theirs and matches(theirs, name) for theirs in mapping)


def _mapped(name: str, mapping: Mapping[str, str]) -> str:
    """The most specific entry wins."""
    for theirs in sorted(mapping, key=lambda theirs: ("*" in theirs, -len(theirs))):
        if match := matches(theirs, name):
            return mapping[theirs].replace("*", "".join(match.groups()))
    return name


def _marked(layout: FileLayout, names: Iterable[str]) -> bool:
    return set(map(name_key, layout.marks)) <= set(map(name_key, names))


def _refusal(table: Table, layout: FileLayout) -> InputError:
    return InputError(f"{table.path} holds {layout.name}, not book snapshots: give {layout.export_instead}")


def _vendor(table: Table, names: list[str]) -> FileLayout | None:
    layout = next((layout for layout in layouts.VENDORS if _marked(layout, names)), None)
    if any(map(layouts.book_cell, names)):  # events joined to the book that they led to are snapshots
        return None if layout and layout.export_instead else layout
    if _is_lobster_messages(table):
        layout = layouts.LOBSTER_MESSAGES
    if layout and layout.export_instead:
        raise _refusal(table, layout)
    return None


def _is_lobster_messages(table: Table) -> bool:
    if file := layouts.LOBSTER_FILE.match(table.path.name):
        return file[3].lower() == "message"
    if table.named or len(table.names) not in (6, 7) or not {0, 1, 5} <= set(table.numbers):
        return False
    time, kind, direction = (table.numbers[at] for at in (0, 1, 5))
    return bool((np.diff(time) >= 0).all() and np.isin(kind, range(1, 8)).all() and (abs(direction) == 1).all())


def _named_book(table: Table, free: dict[int, str]) -> list[int]:
    cells = {at: cell for at, name in free.items() if (cell := layouts.book_cell(name))}
    unnumbered = _unnumbered_level(table, cells)
    found: dict[tuple[int, int], int] = {}
    for at, (number, place) in cells.items():
        level = unnumbered if number is None else number
        if level is None:
            continue
        twin = found.setdefault((level, place), at)
        if twin != at:
            raise InputError(
                f"{table.path}: columns {twin + 1} ({table.names[twin]}) and {at + 1} ({table.names[at]}) are "
                f"both a level's {FIELDS[place]}: rename one, or leave it out with --columns NAME=ignore"
            )
    if not found:
        return []
    top = min(1, *(level for level, _ in found))
    levels = range(top, min(max(level for level, _ in found), top + len(found)) + 1)
    wanted = [(level, place) for level in levels for place in range(len(FIELDS))]
    missing = [f"{FIELDS[place]}_{level}" for level, place in wanted if (level, place) not in found]
    if not missing:
        return [found[cell] for cell in wanted]
    if 2 * len(found) < sum(at in table.numbers for at in free):
        return []  # a few features that are named after the book
    raise InputError(
        f"{table.path} looks like a book but has no column for {abridged(missing)}: name it with "
        f"--columns THEIRS={missing[0]}, or, {_AS_FEATURES}"
    )


def _unnumbered_level(table: Table, cells: dict[int, tuple[int | None, int]]) -> int | None:
    """The level of book columns without a number. None if they only repeat the top, or sum a side."""
    first = min((level for level, _ in cells.values() if level is not None), default=2)
    asks = {level: table.numbers[at] for at, (level, place) in cells.items() if place == 0 and at in table.numbers}
    # pandas renames repeated columns to ask, ask.1, ask.2 and so on.
    is_better = None in asks and first in asks and (asks[None] < asks[first]).mean() > 0.5
    return first - 1 if first == 2 or is_better else None


def _bare_book(table: Table, numeric: dict[int, str]) -> list[int]:
    """Without a header, only LOBSTER's order of columns is taken for a book, and only if the values fit it."""
    positions = list(numeric)
    if not positions or len(positions) % len(FIELDS):
        return []
    if layouts.LOBSTER_FILE.match(table.path.name):
        return positions
    cells = np.stack([table.numbers[at] for at in positions], axis=1).reshape(len(table.sample), -1, 2, 2)
    prices, sizes = cells[..., 0], cells[..., 1]
    both = (sizes[..., 0] > 0) & (sizes[..., 1] > 0)
    if table.named or (sizes < 0).any() or not both[:, 0].any():
        return []
    ask, bid = prices[both[:, 0], 0].T
    outward = (np.diff(prices, axis=1) * [1, -1] > 0)[both[:, 1:]].ravel()
    fits = np.concatenate([(ask >= bid) & (ask - bid < 0.1 * bid), outward])
    return positions if fits.mean() > 0.9 else []


def _take_book(table: Table, roles: ColumnRoles, vendor: FileLayout | None) -> None:
    prices = np.abs(np.concatenate([table.numbers.get(at, []) for at in roles.values[::2]]))
    prices = prices[(prices > 0) & np.isfinite(prices)]
    roles.names = book_names(len(roles.values) // len(FIELDS))
    roles.is_book, roles.layout = True, vendor or _book_layout(table, roles, prices)
    whole = len(prices) and (prices % 1 == 0).mean() > 0.99 and np.median(prices) >= roles.layout.scaled_from
    if whole or table.sample.dtypes[roles.values[0]].is_integer():
        roles.price_unit = roles.layout.price_unit


def _book_layout(table: Table, roles: ColumnRoles, prices: np.ndarray) -> FileLayout:
    """LOBSTER by the file's name or, once renamed, by its column order and whole cents times 100."""
    if layouts.LOBSTER_FILE.match(table.path.name) or layouts.LOBSTER.empty_price in prices:
        return layouts.LOBSTER
    in_cents = len(prices) and prices.min() >= 1e4 and (prices % 100 == 0).mean() > 0.9
    own_clock = roles.time in table.numbers and is_seconds_of_day(table.numbers[roles.time])
    with_messages = own_clock or _marked(layouts.LOBSTER_MESSAGES, table.names)
    alone = not roles.symbols and roles.time is None
    if in_cents and roles.values == sorted(roles.values) and (alone or with_messages):
        roles.notes.append("read as LOBSTER, whose prices are dollars × 10,000")
        return layouts.LOBSTER
    return layouts.BOOK


def _take_features(table: Table, roles: ColumnRoles, features: dict[int, str]) -> None:
    roles.values = sorted(features)
    if not roles.values:
        raise InputError(f"{table.path} has no column of numbers to use: give book snapshots or features")
    names = [features[at].strip() for at in roles.values]
    keys = list(map(name_key, names))
    if len(set(keys)) < len(keys):
        twice = next(name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1)
        raise InputError(f"{table.path} has two columns named {twice!r}: give each its own name")
    roles.names = tuple(names) if table.named else ()
    if roles.labels or roles.layout == layouts.CHOSEN_FEATURES:
        return
    for at in sorted({roles.values[0], roles.values[-1]}):
        classes = set(np.unique(table.numbers[at]))
        if len(classes) > 1 and (classes <= {0, 1, 2} or classes <= {-1, 0, 1}):
            name = table.names[at]
            roles.notes.append(f"{name} is used as a feature; if it is the label, say --columns {name}=label")


def _is_fi2010(table: Table, positions: list[int]) -> bool:
    labels = positions[-len(layouts.FI2010_HORIZONS) :]
    return len(positions) == layouts.FI2010_WIDTH and all(np.isin(table.numbers[at], (1, 2, 3)).all() for at in labels)


def _fi2010(positions: list[int]) -> ColumnRoles:
    # Its book is already normalised, so it must never pass for raw prices by name.
    names = tuple(f"normalised_{name}" for name in book_names(layouts.FI2010_LEVELS))
    labels = positions[-len(layouts.FI2010_HORIZONS) :]
    return ColumnRoles(layouts.FI2010, positions[: len(names)], names, labels=labels)
