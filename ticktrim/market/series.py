"""Finds the columns that split a file into symbols and runs, by their values, and splits it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np
import polars as pl

from ticktrim.market.book import mids
from ticktrim.market.layouts import words
from ticktrim.market.roles import ColumnRoles, Role
from ticktrim.market.table import ROW, Table
from ticktrim.market.ticks import Run
from ticktrim.market.times import SECOND_NS, changes_with, is_time_of_day

_JUDGED_ROWS = 1 << 14  # the first ones, in which interleaved series must show
_LEAST_TURNS = 10  # fewer changes of series could be chance
_LEAST_TURNING = 0.01  # and so could a smaller share of the rows
_APART = 4  # a step to another series is this many times a step within one
_JUMP = 0.05  # a larger relative move of the mid in one tick suggests another instrument
_COUNTING = 0.8  # the share of a counter's steps that are 1
_LEAST_MOMENTS = 5
_LEAST_PANEL_WIDTH = 1.5  # rows for each time
_PROBED_KEYS = 16
_PROBED_FEATURES = 32  # for a key of text,
_PROBED_BY_NUMBER = 4  # and for one of whole numbers, of which a table may have many

Keys = dict[int, np.ndarray]  # by column, a number for each row


def possible_keys(table: Table, roles: ColumnRoles) -> list[int]:
    """The columns that their values may yet show to be symbols, runs or counters: text first. A vendor's are known."""
    columns = [] if roles.layout.marks else roles.having("unused", "index", "feature")
    keys = [at for at in columns if at not in roles.stated and table.could_be_key(at)]
    return sorted(keys, key=table.numbers.__contains__)


def find_keys(
    table: Table, roles: ColumnRoles, rows: np.ndarray, others: pl.DataFrame, times_ns: np.ndarray | None
) -> None:
    """Gives its role to each column that takes turns between series, or at which a clock or a counter restarts."""
    features = dict(zip(roles.values, rows.T, strict=True))
    keys = {at: features[at] if at in features else _codes(others[str(at)]) for at in possible_keys(table, roles)}
    if roles.is_book:  # a price, such as the last trade's, follows the mid without being a symbol
        usual = np.median(rows[:_JUDGED_ROWS, 0]) * roles.price_unit
        keys = {at: key for at, key in keys.items() if abs(np.median(key[:_JUDGED_ROWS]) - usual) >= _JUMP * usual}
    while keys:
        known = [str(at) for at in roles.having("symbol", "venue", "run")]
        series = others[known].hash_rows().to_numpy() if known else np.zeros(len(rows), np.uint8)
        turns = dict(_taking_turns(table, roles, keys, series, rows, times_ns))
        sure = [at for at, is_sure in turns.items() if is_sure]
        found: dict[int, Role] = dict.fromkeys(sure[:1], "symbol")
        found = found or _restarting(table, roles, keys, series, rows, times_ns)
        if not found and turns:
            raise table.doubt(next(iter(turns)), "splits the rows into separate series", "symbol", "ignore")
        if not found:
            return
        for at, role in found.items():
            roles.give(role, [at])
            if at in features:
                others.insert_column(others.width, pl.Series(str(at), features[at]).cast(pl.Int64, strict=False))
            del keys[at]


def _codes(column: pl.Series) -> np.ndarray:
    """Numbers as they are, and a number for each text."""
    numbers = column.cast(pl.Float64, strict=False) if column.dtype.is_numeric() or column.dtype == pl.String else None
    return (column.hash() if numbers is None or numbers.has_nulls() else numbers).to_numpy()


def _taking_turns(
    table: Table, roles: ColumnRoles, keys: Keys, series: np.ndarray, rows: np.ndarray, times_ns: np.ndarray | None
) -> Iterator[tuple[int, bool]]:
    """Each column by which the first rows may be interleaved, and whether that is sure."""
    rows = rows[:_JUDGED_ROWS]
    probes = pl.DataFrame(mids(rows) if roles.is_book else rows[:, :_PROBED_FEATURES], nan_to_null=True)
    least_step = np.median(np.abs(rows[:, 0] - rows[:, 2])) / 2 if roles.is_book else 0
    clock = np.arange(len(rows)) if times_ns is None else times_ns[: len(rows)]
    head = probes.with_columns(series=series[: len(rows)], time=clock)
    moments = head.n_unique(["series", "time"])
    for place, (at, key) in enumerate(keys.items()):
        keyed = head.with_columns(key=key[: len(rows)])
        # In a panel times repeat, and most keys appear at each of them, but none twice.
        is_panel = _LEAST_MOMENTS <= moments <= len(rows) / _LEAST_PANEL_WIDTH
        is_panel = is_panel and 2 * len(rows) >= moments * keyed["key"].n_unique()
        is_panel = is_panel and keyed.n_unique(["series", "time", "key"]) == len(rows)
        probed = probes.columns if place < _PROBED_KEYS else []
        may_be_bucket = at in table.numbers and not roles.is_book
        probed = probed[:_PROBED_BY_NUMBER] if may_be_bucket else probed
        is_apart = any(_is_apart(keyed, probe, least_step, may_be_bucket) for probe in probed)
        if is_apart or is_panel:
            yield at, is_apart if roles.is_book else is_panel


def _is_apart(keyed: pl.DataFrame, probe: str, least_step: float, may_be_bucket: bool) -> bool:
    """Whether, where the key changes, a value is far nearer to that key's last one than to the row before.

    So it is with a feature's bucket too. But a series wanders far in small steps, and a bucket's values do not.
    """
    step = pl.col(probe).diff().abs()
    wander = pl.col(probe).std().over("series", "key")
    steps = keyed.select(across=step.over("series"), within=step.over("series", "key"), wander=wander)
    turns = steps.filter(pl.col("across") != pl.col("within"))
    if len(turns) < max(_LEAST_TURNS, _LEAST_TURNING * len(keyed)):
        return False
    across, within, spread = turns.mean().row(0)
    return across > _APART * max(within, least_step) and (not may_be_bucket or _APART * within < spread)


def _restarting(
    table: Table, roles: ColumnRoles, keys: Keys, series: np.ndarray, rows: np.ndarray, times_ns: np.ndarray | None
) -> dict[int, Role]:
    """The roles that follow if a column changes where the clock or a counter restarts, or the price jumps."""
    groups = pl.DataFrame({"series": series}).with_row_index().group_by("series", maintain_order=True).agg("index")
    order = groups["index"].explode().to_numpy()  # each series' rows together
    within = np.diff(series[order]) == 0

    def changing_at(events: np.ndarray) -> list[int]:
        return [at for at in keys if changes_with(keys[at][order], events, within)] if (events & within).any() else []

    def never_returns(at: int) -> bool:
        """Whether each of its values fills one long stretch, as a run's does and an hour's does not."""
        pairs = pl.DataFrame([series[order], keys[at][order]])
        return pairs.n_unique() == pairs.to_struct().rle().len() <= len(order) / _LEAST_MOMENTS

    if times_ns is not None:
        for at in changing_at(np.diff(times_ns[order]) < -SECOND_NS):
            return {at: "run" if at in table.numbers and is_time_of_day(times_ns) else "symbol"}
    for counter in keys if times_ns is None else ():
        if len(order) > _LEAST_TURNS and (np.diff(keys[counter][order[:_JUDGED_ROWS]]) == 1).mean() > _COUNTING:
            for at in changing_at(np.diff(keys[counter][order]) < 0):
                if "time" in words(table.names[at]):  # then the counter numbers the symbols at each time
                    return {counter: "symbol", at: "index"}
                if never_returns(at):
                    return {at: "run", counter: "index"}
    if roles.is_book:
        mid = mids(rows)[order]
        for at in changing_at(np.abs(np.diff(mid)) > _JUMP * np.abs(mid[1:])):
            if at not in table.numbers or never_returns(at):
                return {at: "symbol"}
    for at in keys if times_ns is None else ():  # with no clock, nothing shows that the rows run on
        if at not in table.numbers and (np.diff(keys[at][order]) != 0)[within].any() and never_returns(at):
            raise table.doubt(at, "splits the rows into separate series", "symbol", "ignore")
    return {}


def split_series(
    table: Table, roles: ColumnRoles, others: pl.DataFrame, default: str
) -> tuple[tuple[Run, ...], np.ndarray | None]:
    """One series per symbol, venue and run, and the order of rows that brings each together, if they are not."""
    keys = [str(at) for at in roles.having("symbol", "venue") if others[str(at)].count()]
    runs = [str(at) for at in roles.having("run")]
    varying = [key for key in keys if others[key].n_unique() > 1]
    for key in varying:
        for row in others.filter(pl.col(key).is_null())[ROW].head(1):
            raise table.bad_cell(row, int(key), "empty, so the tick belongs to no symbol: fill it in")
    naming = list(dict.fromkeys([key for key in keys[:1] if int(key) in roles.having("symbol")] + varying))
    texts = [pl.col(key).cast(pl.String).str.strip_chars() for key in naming] or [pl.lit(default)]
    if not varying and not runs:
        return (Run(others.head(1).select(texts).item(), 0, len(others)),), None

    stretch = pl.struct(runs).rle_id().over(varying or pl.lit(0)) if runs else pl.lit(0)
    keyed = others.select(*texts, stretch=stretch)
    groups = keyed.with_row_index().group_by(keyed.columns, maintain_order=True).agg("index")
    symbols = groups.drop("stretch", "index")
    names = symbols.to_series()
    if names.n_unique() < symbols.n_unique():
        names = symbols.select(pl.concat_str(pl.all(), separator="@")).to_series()
    spellings = Counter(re.sub(r"\W", "", unicodedata.normalize("NFKC", name)).casefold() for name in set(names))
    if len(spellings) < names.n_unique():  # AAp and AAP are different shares, so these are never merged
        roles.notes.append(f"several symbols are spelt like {spellings.most_common(1)[0][0]}, and are kept apart")
    stops = groups["index"].list.len().cum_sum().to_list()
    grouping = groups["index"].explode()
    return tuple(map(Run, names, [0, *stops], stops)), None if grouping.is_sorted() else grouping.to_numpy().astype(int)
