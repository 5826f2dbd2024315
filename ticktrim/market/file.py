"""One file as Ticks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from msgspec import structs

from ticktrim.errors import InputError
from ticktrim.market import layouts
from ticktrim.market.cells import read_cells
from ticktrim.market.choices import Choices
from ticktrim.market.columns import assign_roles, is_index, refuse_doubtful_features
from ticktrim.market.formats import open_table
from ticktrim.market.labels import CLASSES
from ticktrim.market.notation import is_empty
from ticktrim.market.roles import ColumnRoles
from ticktrim.market.series import find_keys, possible_keys, split_series
from ticktrim.market.table import ROW, Table
from ticktrim.market.ticks import Ticks, abridged
from ticktrim.market.times import dates_ns, day_in_name_ns, is_time_of_day, nanoseconds

_CLASS_NUMBERS = {name: str(number) for number, name in enumerate(CLASSES)} | {"stationary": "1", "neutral": "1"}
_MOVED_COLUMNS = 8  # at a time, when rows are reordered, so that no second copy is held


def read_file(path: Path, choices: Choices, inputs: Sequence[str], allow_nan: bool) -> Ticks:
    """The ticks, with the label column in `targets`: its classes are numbered once every file is read."""
    with open_table(path, choices.encoding) as table, np.errstate(invalid="ignore", over="ignore"):
        if table.sample.is_empty():
            raise InputError(f"{path} has 0 rows: give a file with one row per tick")
        choices = structs.replace(choices, columns={**table.stated_columns, **choices.columns})
        roles = assign_roles(table, choices, inputs)
        stored = roles.having("time", "date", "milliseconds", "symbol", "venue", "run", "label", "flags")
        stored += [at for at in possible_keys(table, roles) if at not in [*stored, *roles.values]]
        rows, others = read_cells(table, roles, stored, allow_nan)
        times_ns = _times(table, roles, others) if roles.having("time", "date") else _message_times(path, len(rows))
        find_keys(table, roles, rows, others, times_ns)
        refuse_doubtful_features(table, roles)
        targets = [_targets(table, others, at) for at in roles.having("label")]
        lobster = layouts.LOBSTER_FILE.match(path.name)
        series, grouping = split_series(table, roles, others, lobster[1] if lobster else path.name.partition(".")[0])

    left_out = [table.title(at) for at in sorted(set(roles.having("unused", "index")) - roles.stated)]
    if left_out and roles.layout == layouts.FEATURES:
        roles.notes.append(f"left out: {abridged(left_out)} (--columns NAME=feature keeps a column of numbers)")
    kept = [place for place, at in enumerate(roles.values) if roles.decided[at] in ("book", "feature")]
    ticks = Ticks(
        rows if len(kept) == len(roles.values) else rows.take(kept, axis=1),
        tuple(roles.names[place] for place in kept) if roles.names else (),
        series,
        times_ns,
        targets=targets[0] if targets else None,
        source=str(path),
        layout=roles.layout.name,
        notes=tuple(roles.notes),
        roles={table.title(at): role for at, role in sorted(roles.decided.items())},
    )
    if roles.layout == layouts.FI2010:  # 1 is up, 2 flat and 3 down
        labels = dict(zip(layouts.FI2010_HORIZONS, (3 - np.array(targets)).astype(np.int8), strict=True))
        ticks = replace(ticks, targets=3 - targets[0], horizon=min(labels), labels_by_horizon=labels)
    if grouping is not None:
        ticks = _grouped(ticks, grouping)
    if roles.layout.blank_is_unchanged:
        ticks.rows[:] = pl.DataFrame(ticks.rows).select(pl.all().replace(0, None).forward_fill().fill_null(0))
    _check_direction(ticks)
    return ticks


def _grouped(ticks: Ticks, grouping: np.ndarray) -> Ticks:
    for first in range(0, ticks.rows.shape[1], _MOVED_COLUMNS):
        columns = slice(first, first + _MOVED_COLUMNS)
        ticks.rows[:, columns] = ticks.rows[grouping, columns]
    order = np.empty_like(grouping)
    order[grouping] = np.arange(len(grouping))
    times_ns, targets = (None if values is None else values[grouping] for values in (ticks.times_ns, ticks.targets))
    return replace(ticks, times_ns=times_ns, targets=targets, order=order, file_order=order)


def _times(table: Table, roles: ColumnRoles, others: pl.DataFrame) -> np.ndarray | None:
    times_ns = None
    for at in roles.having("time"):
        times_ns = nanoseconds(table, others, at, roles.time_unit)
        if times_ns is None:
            roles.give("index", [at])
            roles.notes.append(
                f"{table.title(at)} has no known unit, so trading breaks cannot be found from it: "
                f"say --columns {table.names[at]}=time_s, time_ms, time_us, time_ns or time_hhmmss"
            )
    if times_ns is None:
        return next((dates_ns(table, others, at) for at in roles.having("date")), None)
    for at in roles.having("milliseconds"):
        times_ns = times_ns + nanoseconds(table, others, at, "ms")
    if not is_time_of_day(times_ns):
        return times_ns
    days_ns = next((dates_ns(table, others, at) for at in roles.having("date")), day_in_name_ns(table.path.name))
    return times_ns if days_ns is None else times_ns + days_ns


def message_file(path: Path) -> Path | None:
    """The LOBSTER message file beside an orderbook file, packed or not."""
    file = layouts.LOBSTER_FILE.match(path.name)
    if not file or file[3] != "orderbook":
        return None
    stem = file[0][: file.start(3)] + "message" + file[0][file.end(3) :]
    suffixes = (path.name[file.end() :], ".csv", ".csv.gz", ".csv.zst")
    return next(filter(Path.is_file, (path.with_name(stem + suffix) for suffix in suffixes)), None)


def _message_times(path: Path, rows: int) -> np.ndarray | None:
    messages = message_file(path)
    if messages is None:
        return None
    with open_table(messages) as table:
        at = 1 if len(table.names) > 1 and is_index(table.names[0], table.numbers.get(0)) else 0
        frame = pl.concat(table.frames([], [at]))
        if len(frame) != rows:
            raise InputError(
                f"{path} has {rows:,} rows but its message file {messages.name} has {len(frame):,}: "
                "use the pair as LOBSTER delivered it, or move the message file away"
            )
        seconds_ns = nanoseconds(table, frame, at, "s")
    return None if seconds_ns is None else seconds_ns + day_in_name_ns(path.name)


def _check_direction(ticks: Ticks) -> None:
    """A clock that now and then steps back is ordinary. Rows that are reversed or shuffled are not."""
    if ticks.times_ns is None:
        return
    for symbol, start, stop in ticks.series:
        steps = np.diff(ticks.times_ns[start:stop])
        back = np.count_nonzero(steps < 0)
        if back > 1 and 2 * back > np.count_nonzero(steps > 0):
            raise InputError(
                f"{ticks.source}: time runs backwards at {back:,} of the {stop - start:,} rows of {symbol}: sort them "
                "oldest first or, if they are several symbols, say which with --columns NAME=symbol"
            )


def _targets(table: Table, others: pl.DataFrame, at: int) -> np.ndarray:
    column = others[str(at)]
    text = column if column.dtype.is_numeric() else column.cast(pl.String)
    numbers = table.notation.parse(text)
    if numbers.count() < text.count():
        numbers = table.notation.parse(text.str.strip_chars().str.to_lowercase().replace(_CLASS_NUMBERS))
        bad = (numbers.is_null() & ~is_empty(text)).arg_true()
        if 0 < len(bad) < len(text) / 2:
            problem = f"{text[bad[0]][:40]!r} is not a label: write 0, 1, 2 or down, flat, up"
            raise table.bad_cell(others[ROW][bad[0]], at, problem)
    return numbers.to_numpy()
