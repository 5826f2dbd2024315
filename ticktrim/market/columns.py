"""Gives each of a table's columns a role, by the user's choices, its name and its first values."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import polars as pl
from databento_dbn import F_LAST

from ticktrim.errors import InputError
from ticktrim.market import layouts, times
from ticktrim.market.book import book_names
from ticktrim.market.book_columns import find_vendor, take_book
from ticktrim.market.choices import Choices, matches
from ticktrim.market.layouts import letters, name_key, words
from ticktrim.market.roles import ColumnRoles, Role
from ticktrim.market.table import Table
from ticktrim.market.ticks import abridged

_STATED_ROLES: dict[str, Role] = {"ignore": "unused", "run": "run", "date": "date", "label": "label", "target": "label"}
_LABEL_SETS = ({0, 1}, {0, 1, 2}, {-1, 1}, {-1, 0, 1})
_LEAST_ROWS = 30  # a pattern in fewer could be chance


def assign_roles(table: Table, choices: Choices, inputs: Sequence[str]) -> ColumnRoles:
    """`inputs` are the model's names for its columns. They choose the features, if the table has them all."""
    given = {at: new for at, name in enumerate(table.names) if (new := choices.renamed(name))}
    as_features = [at for at in given if given[at] == "feature"]
    renamed = {at: given[at] for at in given if at not in as_features}
    spelt = dict(enumerate(table.names)) | renamed
    patterns = choices.features or _inputs_present(inputs, list(spelt.values()))
    picked = _picked(table, spelt, patterns)

    roles = ColumnRoles(dict(enumerate(layouts.plain_names(table.names))) | renamed, stated={*given, *picked})
    for at in given:
        if given[at] in _STATED_ROLES:
            roles.give(_STATED_ROLES[given[at]], [at])
    # A pattern spares what is plainly something else. A whole name spares nothing.
    whole_names = {name_key(name) for name in [*patterns, *choices.columns] if "*" not in name}
    roles.give("feature", (at for at in [*picked, *as_features] if name_key(spelt[at]) in whole_names))
    vendor = None if as_features or picked else find_vendor(table, list(roles.undecided.values()))
    _take_clock(table, roles, vendor)
    _take_keys_and_label(table, roles, vendor)
    if not vendor:  # a vendor's other columns are known, and only its book is used
        _leave_out_bookkeeping(table, roles, kept=[] if "*" in patterns else picked)

    numeric = [at for at in roles.undecided if at in table.numbers]
    if not table.named and _is_fi2010(table, numeric):
        _take_fi2010(roles, numeric)
    elif as_features or picked or not take_book(table, roles, vendor):
        roles.layout = layouts.CHOSEN_FEATURES if as_features or picked else layouts.FEATURES
        usable = sorted([*numeric, *roles.having("feature")])
        _take_features(table, roles, [at for at in picked if at in usable] if picked else usable, spelt)
    roles.give("unused", roles.undecided)
    return roles


def _inputs_present(inputs: Sequence[str], names: list[str]) -> Sequence[str]:
    """A book's columns are not picked by name, for they may need scaling and tidying."""
    if set(inputs) <= set(book_names(len(names))):
        return ()
    return inputs if set(map(name_key, inputs)) <= set(map(name_key, names)) else ()


def _picked(table: Table, names: dict[int, str], patterns: Sequence[str]) -> list[int]:
    """The columns that --features names, in its order."""
    keys = {at: name_key(name) for at, name in names.items()}
    picked = []
    for pattern in patterns:
        key = name_key(pattern)
        found = [at for at in names if (matches(pattern, names[at]) if "*" in pattern else keys[at] == key)]
        if not found:
            raise InputError(f"--features names {pattern!r}, but {table.path} has {abridged(table.names)}: correct it")
        picked += found
    return list(dict.fromkeys(picked))


def _take_clock(table: Table, roles: ColumnRoles, vendor: layouts.FileLayout | None) -> None:
    clocks = _named(roles, [vendor.time, *layouts.TIMES] if vendor and vendor.time else layouts.TIMES)
    clocks = clocks or [at for at in _named(roles, layouts.SHORT_TIMES) if times.mostly_rises(table, at)]
    if not clocks:
        unknown = {at: name for at, name in roles.undecided.items() if not layouts.book_cell(name)}
        clocks = times.likely_clocks(table, unknown)[:1]
        if clocks and times.may_be_total(table, clocks[0]):
            raise table.doubt(clocks[0], "is the clock or a running total", "time", "feature", "ignore")
    for clock in clocks[:1]:
        roles.time_unit = times.unit_in_name(roles.undecided[clock])
        roles.give("unused", clocks)
        roles.give("time", [clock])
        if "milli" in letters(roles.undecided.get(clock + 1, "")) and times.fills_seconds(table, clock + 1):
            roles.give("milliseconds", [clock + 1])
    if not (clocks and times.has_date(table, clocks[0], or_epoch=True)):
        beside = [at - 1 for at in clocks[:1] if at - 1 in roles.undecided and times.has_date(table, at - 1)]
        roles.give("date", [*_named(roles, [*layouts.DATES, "day"]), *beside][:1])


def _take_keys_and_label(table: Table, roles: ColumnRoles, vendor: layouts.FileLayout | None) -> None:
    roles.give("symbol", filter(table.could_be_key, _named(roles, layouts.SYMBOLS)))
    roles.give("run", _named(roles, layouts.RUNS))
    if not (vendor and vendor.consolidated):
        # Beside a book, whole numbers are venues' codes. Elsewhere a `market` of numbers is a feature.
        beside_book = any(map(layouts.book_cell, roles.undecided.values()))
        venues = filter(table.could_be_key, _named(roles, layouts.VENUES))
        roles.give("venue", (at for at in venues if beside_book or at not in table.numbers or at in roles.stated))
    if vendor and vendor.marks_event_ends and _flags_events(table, roles):
        roles.give("flags", _named(roles, ["flags"]))
    labels = _named(roles, layouts.LABELS) or _mentioning(roles, layouts.LABEL_WORDS)
    is_clear = len(labels) == 1 or any(roles.undecided[at].lower() in layouts.LABELS for at in labels[:1])
    if is_clear and not roles.having("label"):
        roles.give("label", labels[:1])


def _flags_events(table: Table, roles: ColumnRoles) -> bool:
    """Whether Databento's F_LAST is in use. Its schemas of sampled books or of trades alone hold no whole events."""
    actions = (table.sample.to_series(at).cast(pl.String) for at in _named(roles, ["action"]))
    flags = (table.numbers.get(at, np.zeros(1)) for at in _named(roles, ["flags"]))
    return any((action != "T").any() for action in actions) and any((flag >= F_LAST).any() for flag in flags)


def _leave_out_bookkeeping(table: Table, roles: ColumnRoles, kept: list[int]) -> None:
    roles.give("unused", _mentioning(roles, layouts.LABEL_WORDS))
    clocks = _mentioning(roles, layouts.TIME_WORDS) + _named(roles, layouts.DATES)
    roles.give("unused", (at for at in clocks if at not in kept))
    indices = (at for at, name in roles.undecided.items() if is_index(name, table.numbers.get(at)))
    roles.give("index", (at for at in indices if at not in kept))


def _named(roles: ColumnRoles, spellings: Sequence[str]) -> list[int]:
    """The undecided columns that have one of these names, with or without a unit. The user's own come first."""
    ranked = list(map(letters, spellings))
    stems = {at: times.without_unit(name) for at, name in roles.undecided.items()}
    found = [at for at, stem in stems.items() if letters(stem) in ranked and not re.search(r"\d", stem)]
    return sorted(found, key=lambda at: (at not in roles.stated, ranked.index(letters(stems[at]))))


def _mentioning(roles: ColumnRoles, telling: set[str]) -> list[int]:
    return [at for at, name in roles.undecided.items() if telling.intersection(words(name))]


def is_index(name: str, values: np.ndarray | None) -> bool:
    """By its name or, whatever it is called, by being a row counter or a sequence number."""
    if layouts.INDEX.fullmatch(name.strip()):
        return True
    if values is None or len(values) < 3 or layouts.book_cell(name):
        return False
    steps = np.diff(values)
    counts_rows = values[0] in (0, 1) and (steps == 1).all()
    return bool(counts_rows or (len(steps) >= _LEAST_ROWS and (steps > 0).all() and (values % 1 == 0).all()))


def _take_features(table: Table, roles: ColumnRoles, columns: list[int], names: dict[int, str]) -> None:
    if not columns:
        raise InputError(f"{table.path} has no column of numbers to use: give book snapshots or features")
    roles.give("feature", columns)
    roles.values = columns
    seen = set()
    for at in columns:
        if name_key(names[at]) in seen:
            raise InputError(f"{table.path} has two columns named {names[at]!r}: give each its own name")
        seen.add(name_key(names[at]))
    roles.names = tuple(names[at].strip() for at in columns) if table.named else ()


def refuse_doubtful_features(table: Table, roles: ColumnRoles) -> None:
    """Stops where a column could as well be a target as an input, and the user has not said which."""
    features = roles.having("feature")
    declared = [at for at in features if re.match(r"feat(ure)?[_\d]", table.names[at], re.IGNORECASE)]
    doubts = {at: "named like a future value or an id" for at in features if layouts.is_doubtful(table.names[at])}
    if len(declared) > 1:
        doubts |= {at: "not named as a feature, unlike others" for at in features if at not in declared}
    for at in [] if roles.having("label") else features[:1] + features[-1:]:
        classes = set(np.unique(table.numbers.get(at, [])))
        if len(table.sample) >= _LEAST_ROWS and classes in _LABEL_SETS:
            doubts.setdefault(at, "holds classes, as a label would")
    if doubtful := sorted(set(doubts) - roles.stated):
        groups = groupby(doubtful, doubts.get)
        listed = "; ".join(f"{', '.join(map(table.title, columns))} ({reason})" for reason, columns in groups)
        example = re.sub(r"(?<=_).*|\d.*", "*", table.names[declared[0]], count=1) if declared else "NAME,..."
        raise InputError(
            f"{table.path}: in doubt whether these are inputs: {listed}. Pick the inputs with --features '{example}', "
            f"or settle each, as in --columns {table.names[doubtful[0]]}=label, =feature, =symbol or =ignore"
        )


def _is_fi2010(table: Table, columns: list[int]) -> bool:
    labels = columns[-len(layouts.FI2010_HORIZONS) :]
    return len(columns) == layouts.FI2010_WIDTH and all(np.isin(table.numbers[at], (1, 2, 3)).all() for at in labels)


def _take_fi2010(roles: ColumnRoles, columns: list[int]) -> None:
    # Its book is already normalised, so it must never pass for raw prices by name.
    roles.names = tuple(f"normalised_{name}" for name in book_names(layouts.FI2010_LEVELS))
    roles.layout = layouts.FI2010
    roles.values = columns[: len(roles.names)]
    roles.give("feature", roles.values)
    roles.give("label", columns[-len(layouts.FI2010_HORIZONS) :])
