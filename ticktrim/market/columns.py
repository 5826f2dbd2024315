"""Decides what each of a table's columns is, from its name and its first values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ticktrim.errors import InputError
from ticktrim.market import layouts, times
from ticktrim.market.book import FIELDS, book_names
from ticktrim.market.layouts import Layout, letters, words
from ticktrim.market.table import Table
from ticktrim.market.ticks import abridged, name_key

_AS_FEATURES = "if these are your own model's features, say --columns '*=feature'"


@dataclass
class Plan:
    """Columns are given by position."""

    layout: Layout = layouts.FEATURES
    values: list[int] = field(default_factory=list)  # a tick's columns, in order
    names: tuple[str, ...] = ()
    is_book: bool = False
    price_unit: float = 1.0  # how many of the file's prices make a currency unit
    time: int | None = None
    time_unit_ns: int | None = None  # where the column's name gives it
    date: int | None = None
    symbols: list[int] = field(default_factory=list)
    venues: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # one, or FI-2010's five
    notes: list[str] = field(default_factory=list)


def plan_columns(table: Table, mapping: Mapping[str, str]) -> Plan:
    names = [_mapped(name, mapping) for name in table.names]
    forced = [at for at, name in enumerate(names) if name == "feature"]
    free = {at: name for at, name in enumerate(names) if name not in ("feature", "ignore")}
    vendor = None if forced else _vendor(table, free.values())
    plan = Plan()
    _take_bookkeeping(table, plan, free, vendor, chosen={at for at in free if names[at] != table.names[at]})
    # A pattern such as '*=feature' means the features, so it spares what is plainly something else.
    spared = {at: table.names[at] for at in forced if not _is_named(table.names[at], mapping)}
    by_pattern = set(spared)
    _take_bookkeeping(table, plan, spared, vendor, chosen=set())
    forced = [at for at in forced if at not in by_pattern or (at in spared and at in table.numbers)]

    numeric = {at: name for at, name in free.items() if at in table.numbers}
    if not table.named and _is_fi2010(table, list(numeric)):
        return _fi2010(list(numeric))
    plan.values = [] if forced else _named_book(table, free) or _bare_book(table, numeric)
    if plan.values:
        plan.names = book_names(len(plan.values) // len(FIELDS))
        _take_book(table, plan, vendor)
    else:
        if not forced and _marked(layouts.EVENTS, free.values()):
            raise _refusal(table, layouts.EVENTS)
        _take_features(table, plan, numeric, forced)
    unused = [table.names[at] for at in free if at not in plan.values and _holds_something(table, at)]
    if unused and not vendor:
        kind = "not part of the book" if plan.is_book else "not numbers"
        plan.notes.append(f"left out, as {kind}: {abridged(unused)}")
    return plan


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


def _marked(layout: Layout, names: Iterable[str]) -> bool:
    return set(map(name_key, layout.marks)) <= set(map(name_key, names))


def _refusal(table: Table, layout: Layout) -> InputError:
    return InputError(f"{table.path} holds {layout.name}, not book snapshots: give {layout.export_instead}")


def _vendor(table: Table, names: Iterable[str]) -> Layout | None:
    names = list(names)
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


def _take_bookkeeping(table: Table, plan: Plan, free: dict[int, str], vendor: Layout | None, chosen: set[int]) -> None:
    """Moves the time, symbol, label and index columns out of `free`. The user's own choices come first."""

    def take(spellings: Iterable[str], digits: bool = False) -> list[int]:
        rank = {letters(spelling): place for place, spelling in reversed(list(enumerate(spellings)))}
        found = [at for at, name in free.items() if letters(name) in rank and (digits or not re.search(r"\d", name))]
        found.sort(key=lambda at: (at not in chosen, rank[letters(free[at])]))
        return found

    def drop(positions: Iterable[int]) -> list[int]:
        return [at for at in list(positions) if free.pop(at, None) is not None]

    preferred = [vendor.time] if vendor and vendor.time else []
    spelt = [*preferred, *layouts.TIMES]
    clocks = take(f"{name}{unit}" for name in spelt for unit in ("", *times.UNITS_NS))
    clocks = [at for at in clocks if letters(free[at]) in spelt or times.unit_in_name(free[at])]
    dates = take(layouts.DATES)
    clocks = clocks or [at for at in free if at not in dates and not layouts.book_cell(free[at]) and times.looks_like_times(table, at)]
    if clocks and plan.time is None:
        plan.time, plan.time_unit_ns = clocks[0], times.unit_in_name(free[clocks[0]])
    if dates and plan.date is None:
        plan.date = dates[0]
    drop(clocks + dates)
    plan.symbols += drop(take(layouts.SYMBOLS))
    plan.venues += drop(at for at in take(layouts.VENUES) if at not in table.numbers or vendor)

    labels = take(layouts.LABELS)
    labels += [at for at, name in free.items() if at not in labels and layouts.LABEL_WORDS & set(words(name))]
    if labels and not plan.labels and (len(labels) == 1 or letters(free[labels[0]]) == free[labels[0]].lower()):
        plan.labels = drop(labels[:1])
    timing = [at for at, name in free.items() if layouts.TIME_WORDS & set(words(name)) and not vendor]
    indexes = [at for at in take(layouts.INDEXES, digits=True) if _is_index_name(free[at])]
    indexes += [at for at in free if not vendor and not layouts.book_cell(free[at]) and _only_rises(table, at)]
    for kind, positions in (("labels", labels), ("times", timing), ("an index", indexes)):
        left = [table.names[at] or f"column {at + 1}" for at in drop(positions) if _holds_something(table, at)]
        if left and not vendor:
            plan.notes.append(f"left out, as {kind}: {abridged(left)} (--columns NAME=feature keeps one)")


def _is_index_name(name: str) -> bool:
    return not re.search(r"\d", name) or letters(name) in ("unnamed", "indexlevel")


def _holds_something(table: Table, at: int) -> bool:
    return bool(table.names[at]) or table.sample.to_series(at).count() > 0


def _only_rises(table: Table, at: int) -> bool:
    """A row counter or a sequence number, whatever it is called."""
    values = table.numbers.get(at, np.empty(0))
    steps = np.diff(values)
    if len(steps) >= 2 and (steps == 1).all() and values[0] in (0, 1):
        return True
    return len(steps) >= 30 and bool((steps > 0).all() and (values % 1 == 0).all())


def _named_book(table: Table, free: dict[int, str]) -> list[int]:
    cells = {at: cell for at, name in free.items() if (cell := layouts.book_cell(name))}
    numbered = {level for level, _ in cells.values() if level is not None}
    first = min(numbered, default=2)
    found: dict[tuple[int, int], int] = {}
    for at, (level, place) in cells.items():
        if level is None and first != 2:
            continue  # beside levels 0 or 1 and up, an unnumbered column repeats the top or sums the side
        twin = found.setdefault((1 if level is None else level, place), at)
        if twin != at:
            raise InputError(
                f"{table.path}: columns {twin + 1} ({table.names[twin]}) and {at + 1} ({table.names[at]}) are "
                f"both a level's {FIELDS[place]}: rename one, or leave it out with --columns NAME=ignore"
            )
    if not found:
        return []
    top = min(first, 1)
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


def _bare_book(table: Table, numeric: dict[int, str]) -> list[int]:
    """Without a header, only LOBSTER's order of columns is taken for a book, and only if the values fit it."""
    positions = [at for at in numeric if table.named or not np.isnan(table.numbers[at]).all()]
    if not positions or len(positions) % len(FIELDS):
        return []
    if layouts.LOBSTER_FILE.match(table.path.name):
        return positions
    cells = np.stack([table.numbers[at] for at in positions], axis=1).reshape(len(table.sample), -1, 2, 2)
    prices, sizes = cells[..., 0], cells[..., 1]
    both = (sizes > 0).all(axis=2)
    if table.named or (sizes < 0).any() or not both[:, 0].any():
        return []
    ask, bid = prices[both[:, 0], 0].T
    outward = (np.diff(prices, axis=1) * [1, -1] > 0).all(axis=2)[both[:, 1:]]
    fits = np.concatenate([(ask >= bid) & (ask - bid < 0.1 * bid), outward])
    return positions if fits.mean() > 0.9 else []


def _take_book(table: Table, plan: Plan, vendor: Layout | None) -> None:
    prices = np.abs(np.concatenate([table.numbers.get(at, []) for at in plan.values[::2]]))
    prices = prices[(prices > 0) & np.isfinite(prices)]
    plan.is_book, plan.layout = True, vendor or _book_layout(table, plan, prices)
    if len(prices) and (prices % 1 == 0).mean() > 0.99 and np.median(prices) >= plan.layout.scaled_from:
        plan.price_unit = plan.layout.price_unit


def _book_layout(table: Table, plan: Plan, prices: np.ndarray) -> Layout:
    """LOBSTER by the file's name or, once renamed, by its column order and whole cents times 100."""
    if layouts.LOBSTER_FILE.match(table.path.name) or layouts.LOBSTER.empty_price in prices:
        return layouts.LOBSTER
    in_cents = len(prices) and prices.min() >= 1e4 and (prices % 100 == 0).mean() > 0.9
    if in_cents and plan.values == sorted(plan.values) and not plan.symbols and plan.time is None:
        plan.notes.append("read as LOBSTER, whose prices are dollars × 10,000")
        return layouts.LOBSTER
    return layouts.BOOK


def _take_features(table: Table, plan: Plan, numeric: dict[int, str], forced: list[int]) -> None:
    features = {**numeric, **{at: table.names[at] for at in forced}}
    plan.values = sorted(at for at in features if table.named or not np.isnan(table.numbers.get(at, 0)).all())
    if not plan.values:
        raise InputError(f"{table.path} has no column of numbers to use: give book snapshots or features")
    names = [features[at].strip() for at in plan.values]
    keys = list(map(name_key, names))
    if len(set(keys)) < len(keys):
        twice = next(name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1)
        raise InputError(f"{table.path} has two columns named {twice!r}: give each its own name")
    plan.names = tuple(names) if table.named else ()
    plan.layout = layouts.CHOSEN_FEATURES if forced else layouts.FEATURES
    for at in {plan.values[0], plan.values[-1]} - set(forced):
        classes = set(np.unique(table.numbers[at]))
        if not plan.labels and len(classes) > 1 and (classes <= {0, 1, 2} or classes <= {-1, 0, 1}):
            name = table.names[at]
            plan.notes.append(f"{name} is used as a feature; if it is the label, say --columns {name}=label")


def _is_fi2010(table: Table, positions: list[int]) -> bool:
    labels = positions[-len(layouts.FI2010_HORIZONS) :]
    return len(positions) == layouts.FI2010_WIDTH and all(np.isin(table.numbers[at], (1, 2, 3)).all() for at in labels)


def _fi2010(positions: list[int]) -> Plan:
    # Its book is already normalised, so it must never pass for raw prices by name.
    names = tuple(f"normalised_{name}" for name in book_names(layouts.FI2010_LEVELS))
    labels = positions[-len(layouts.FI2010_HORIZONS) :]
    return Plan(layouts.FI2010, positions[: len(names)], names, labels=labels)
