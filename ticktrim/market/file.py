"""One file as Ticks."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market import layouts
from ticktrim.market.cells import read_cells
from ticktrim.market.columns import assign_roles
from ticktrim.market.formats import open_table
from ticktrim.market.labels import CLASSES
from ticktrim.market.meta_columns import is_index
from ticktrim.market.roles import ColumnRoles
from ticktrim.market.table import ROW, Table
from ticktrim.market.ticks import Run, Ticks
from ticktrim.market.times import dates_ns, day_in_name_ns, is_time_of_day, nanoseconds

NO_LABEL = -128  # stands for a missing label until every file is read and their numbering is known


def read_file(path: Path, mapping: Mapping[str, str]) -> tuple[Ticks, tuple[str, ...]]:
    """The ticks, with labels still numbered as the file has them, and the file's own column names."""
    with open_table(path) as table, np.errstate(invalid="ignore", over="ignore"):  # bad cells get errors instead
        if table.sample.is_empty():
            raise InputError(f"{path} has 0 rows: give a file with one row per tick")
        roles = assign_roles(table, mapping)
        clocks = [at for at in (roles.time, roles.date) if at is not None]
        rows, others = read_cells(table, roles, [*clocks, *roles.symbols, *roles.venues, *roles.labels])
        times_ns = _times(table, roles, others) if clocks else _message_times(path, len(rows))
        label_sets = [found for at in roles.labels if (found := _labels(table, roles, others, at)) is not None]
        series, grouping = _series(table, roles, others)

    order = None
    if grouping is not None:
        for first in range(0, rows.shape[1], 8):  # a few columns at a time, so no second copy is held
            rows[:, first : first + 8] = rows[grouping, first : first + 8]
        times_ns = None if times_ns is None else times_ns[grouping]
        label_sets = [labels[grouping] for labels in label_sets]
        order = np.empty_like(grouping)
        order[grouping] = np.arange(len(grouping))
    if times_ns is not None:
        _check_direction(path, times_ns, series)
    by_horizon = {}
    if roles.layout == layouts.FI2010:  # 1 is up, 2 flat and 3 down
        label_sets = [3 - labels for labels in label_sets]
        by_horizon = dict(zip(layouts.FI2010_HORIZONS, label_sets, strict=True))
    ticks = Ticks(
        rows,
        roles.names,
        series,
        times_ns,
        labels=label_sets[0] if label_sets else None,
        horizon=min(by_horizon, default=None),
        order=order,
        labels_by_horizon=by_horizon,
        source=str(path),
        layout=roles.layout.name,
        notes=tuple(roles.notes),
    )
    return ticks, table.names


def _times(table: Table, roles: ColumnRoles, others: pl.DataFrame) -> np.ndarray | None:
    times_ns = None if roles.time is None else nanoseconds(table, others, roles.time, roles.time_unit_ns)
    if roles.time is not None and times_ns is None:
        name = table.names[roles.time]
        roles.notes.append(
            f"{name} has no known unit, so trading breaks cannot be found from it: "
            f"say --columns {name}=time_s, time_ms, time_us or time_ns"
        )
    if times_ns is not None and not is_time_of_day(times_ns):
        return times_ns
    days_ns = day_in_name_ns(table.path.name) if roles.date is None else dates_ns(table, others, roles.date)
    if times_ns is None:
        return days_ns if isinstance(days_ns, np.ndarray) else None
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
        frames: list[pl.DataFrame] = []
        for batch in table.batches([at], []):
            frames = [] if batch is None else [*frames, batch]
        frame = pl.concat(frames)
        if len(frame) != rows:
            raise InputError(
                f"{path} has {rows:,} rows but its message file {messages.name} has {len(frame):,}: "
                "use the pair as LOBSTER delivered it, or move the message file away"
            )
        seconds_ns = nanoseconds(table, frame, at, unit_ns=10**9)
    return None if seconds_ns is None else seconds_ns + day_in_name_ns(path.name)


def _check_direction(path: Path, times_ns: np.ndarray, series: tuple[Run, ...]) -> None:
    """A clock that now and then steps back is ordinary. Rows that are reversed or shuffled are not."""
    for symbol, start, stop in series:
        later, earlier = times_ns[start + 1 : stop], times_ns[start : stop - 1]
        back = np.count_nonzero(later < earlier)
        if back > 1 and 2 * back > np.count_nonzero(later > earlier):
            raise InputError(
                f"{path}: time runs backwards at {back:,} of the {stop - start:,} rows of {symbol}: sort them "
                "oldest first or, if they are several symbols, say which with --columns NAME=symbol"
            )


def _labels(table: Table, roles: ColumnRoles, others: pl.DataFrame, at: int) -> np.ndarray | None:
    column = others[str(at)]
    if not column.dtype.is_numeric():
        text = column.cast(pl.String).str.strip_chars().str.to_lowercase()
        words = {**{name: str(number) for number, name in enumerate(CLASSES)}, "false": "0", "true": "1"}
        text = text.replace({**words, "stationary": "1", "neutral": "1", "": None, "na": None, "null": None})
        column = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        bad = (column.is_null() & text.is_not_null()).arg_true()
        if 0 < len(bad) < len(column) / 2:
            problem = f"{text[bad[0]][:40]!r} is not a label: write 0, 1, 2 or down, flat, up"
            raise table.bad_cell(others[ROW][bad[0]], at, problem)
    values = column.cast(pl.Float64).to_numpy()
    missing = np.isnan(values)
    labels = np.where(missing, NO_LABEL, values.clip(-1, 127)).astype(np.int8)
    if missing.all() or not (missing | (labels == values)).all():
        roles.notes.append(f"left out, as labels that are not classes: {table.names[at]}")
        return None
    return labels


def _series(table: Table, roles: ColumnRoles, others: pl.DataFrame) -> tuple[tuple[Run, ...], np.ndarray | None]:
    """One run per symbol and venue, and the order of rows that brings each together, if they are not."""
    file = layouts.LOBSTER_FILE.match(table.path.name)
    default = file[1] if file else table.path.name.partition(".")[0]
    keys = [str(at) for at in (*roles.symbols, *roles.venues) if others[str(at)].count()]
    varying = [key for key in keys if others[key].n_unique() > 1]

    def text(key: str) -> pl.Expr:
        return pl.col(key).cast(pl.String).str.strip_chars()

    for key in varying:
        if others[key].has_nulls():
            row = others.filter(pl.col(key).is_null())[ROW][0]
            raise table.bad_cell(row, int(key), "empty, so the tick belongs to no symbol: fill it in")
    naming = [key for key in keys[:1] if int(key) in roles.symbols]
    if not varying:
        name = others.head(1).select(map(text, naming)).item() if naming else default
        return (Run(name, 0, len(others)),), None

    naming = naming or varying[:1]
    keys = list(dict.fromkeys(naming + varying))
    groups = others.select(map(text, keys)).with_row_index().group_by(keys, maintain_order=True).agg("index")
    names = groups[naming[0]]
    if names.n_unique() < len(names):
        names = groups.select(pl.concat_str(keys, separator="@")).to_series()
    spellings = Counter(re.sub(r"\W", "", unicodedata.normalize("NFKC", name)).casefold() for name in names)
    if len(spellings) < len(names):  # AAp and AAP are different shares, so these are never merged
        roles.notes.append(f"several symbols are spelt like {spellings.most_common(1)[0][0]}, and are kept apart")
    stops = groups["index"].list.len().cum_sum().to_list()
    series = tuple(map(Run, names, [0, *stops], stops))
    grouping = groups["index"].explode()
    return series, None if grouping.is_sorted() else grouping.to_numpy().astype(np.intp)
