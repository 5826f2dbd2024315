"""A time column, however it is written, as nanoseconds."""

import re
from contextlib import suppress
from datetime import date

import numpy as np
import polars as pl

from ticktrim.market.layouts import words
from ticktrim.market.table import ROW, Table

UNITS_NS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 10**9),
    **dict.fromkeys(("ms", "millis"), 10**6),
    **dict.fromkeys(("us", "micros"), 10**3),
    **dict.fromkeys(("ns", "nanos"), 1),
}
_EPOCH_S = (6e8, 4e9)  # 1989 to 2096: narrow enough for a number's size to give its unit
_DAY_S = 86_400
_DAY_NS = _DAY_S * 10**9

_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
_DAYS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y%m%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%b-%Y",
    "%d %b %Y",
    *("%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d-%b-%y"),
)
_FORMATS = (
    *(f"%Y-%m-%d{gap}%H:%M:%S%.f{zone}" for gap in "T " for zone in ("Z", "", "%#z", " UTC")),
    *("%Y.%m.%dD%H:%M:%S%.f", "%Y%m%d-%H:%M:%S%.f"),  # kdb+ and FIX
    *(f"{day} {clock}" for day in _DAYS for clock in _CLOCKS),
    *_DAYS,
    *_CLOCKS,
)


def unit_in_name(name: str) -> int | None:
    return UNITS_NS.get(words(name)[-1]) if words(name) else None


def looks_like_times(table: Table, at: int) -> bool:
    """Whether a column's values give it away, whatever it is called."""
    column = table.sample.to_series(at).drop_nulls()
    if at in table.numbers:
        values = table.numbers[at]
        steps = np.diff(values)
        if len(steps) < 2 or not (steps >= 0).all() or (steps > 0).mean() < 0.2:
            return False
        return bool(_epoch_unit_ns(values[0]) or (len(steps) >= 30 and values[0] > 1e4))
    if column.dtype == pl.String:
        return len(column) > 0 and bool(re.search(r"\d:\d\d", column[0]))
    return column.dtype in (pl.Datetime, pl.Time)


def nanoseconds(table: Table, frame: pl.DataFrame, at: int, unit_ns: int | None = None) -> np.ndarray | None:
    """Since the epoch, or since midnight for a time of day. None for numbers of no known unit."""
    column = frame[str(at)]
    if column.dtype.is_temporal():
        parsed = _from_temporal(column)
    elif at in table.numbers and not _is_packed_date(table.numbers[at]):
        unit_ns = unit_ns or _unit_ns(table.numbers[at])
        if unit_ns is None:
            return None
        parsed = _from_number(table, frame, at, unit_ns)
    else:
        parsed = _from_text(table, frame, at)
    if parsed.has_nulls():
        row = parsed.is_null().arg_true()[0]
        problem = "the time is missing" if column[row] is None else f"{str(column[row])[:40]!r} is not a time"
        remedy = "write every time as ISO 8601 or as an epoch number, or say --columns NAME=ignore"
        raise table.bad_cell(frame[ROW][row], at, f"{problem}: {remedy}")
    return parsed.to_numpy()


def dates_ns(table: Table, frame: pl.DataFrame, at: int) -> np.ndarray | None:
    """A date may also be a count of days."""
    counts_days = at in table.numbers and (np.abs(table.numbers[at]) < 1e5).all()
    return nanoseconds(table, frame, at, _DAY_NS if counts_days else None)


def is_time_of_day(times_ns: np.ndarray) -> bool:
    return bool(times_ns[0] < 2 * _DAY_NS)


def is_seconds_of_day(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values < 2 * _DAY_S)).all() and (values % 1 != 0).any())


def day_in_name_ns(name: str) -> int:
    """The midnight of a date such as 2024-01-31 or 20240131 in a file's name, or else 0."""
    for parts in re.findall(r"(?<!\d)(19[89]\d|20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?!\d)", name):
        with suppress(ValueError):
            return (date(*map(int, parts)) - date(1970, 1, 1)).days * _DAY_NS
    return 0


def rising(times_ns: np.ndarray) -> np.ndarray:
    """One series' clock without its steps back. A time of day that falls by over an hour has begun another day."""
    if is_time_of_day(times_ns):
        times_ns = times_ns + _DAY_NS * np.cumsum(np.diff(times_ns, prepend=times_ns[0]) < -_DAY_NS // 24)
    return np.maximum.accumulate(times_ns)


def _is_packed_date(values: np.ndarray) -> bool:
    return bool(((values >= 1989_01_01) & (values <= 2096_12_31) & (values % 100 <= 31) & (values % 1 == 0)).all())


def _epoch_unit_ns(value: float) -> int | None:
    return next((unit for unit in UNITS_NS.values() if _EPOCH_S[0] < value * unit / 1e9 < _EPOCH_S[1]), None)


def _unit_ns(sample: np.ndarray) -> int | None:
    values = sample[np.isfinite(sample)]
    if not len(values):
        return None
    return 10**9 if is_seconds_of_day(values) else _epoch_unit_ns(float(np.median(values)))


def _from_temporal(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Duration:
        return column.dt.total_nanoseconds()
    return column.to_physical() if column.dtype == pl.Time else column.dt.epoch("ns")


def _from_number(table: Table, frame: pl.DataFrame, at: int, unit_ns: int) -> pl.Series:
    column = frame[str(at)]
    if column.dtype == pl.String:
        if re.fullmatch(r"\s*\d[.,]\d{,8}e\+?\d+\s*", column[0] or "", re.IGNORECASE):
            problem = f"a spreadsheet has rounded the time to {column[0]!r}: export the file again"
            raise table.bad_cell(frame[ROW][0], at, f"{problem}, or say --columns NAME=ignore")
        text, column = column, column.cast(pl.Int64, strict=False)
        if column.has_nulls():
            text = text.str.strip_chars()
            column = text.cast(pl.Int64, strict=False)
        if column.has_nulls():
            column = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if column.dtype.is_integer():
        whole = column.cast(pl.Int64, strict=False)
        fraction_ns: pl.Series | int = 0
    else:  # A float holds too few digits for nanoseconds since the epoch, so its parts are scaled apart.
        column = column.cast(pl.Float64)
        whole = column.floor().cast(pl.Int64, strict=False)
        fraction_ns = ((column - whole) * unit_ns).round().cast(pl.Int64, strict=False)
    limit = (2**63 - 1) // unit_ns - 1
    return whole.set(whole.abs() > limit, None) * unit_ns + fraction_ns


def _from_text(table: Table, frame: pl.DataFrame, at: int) -> pl.Series:
    """Each format in turn reads the cells that are still unread."""
    text = frame[str(at)].cast(pl.String).str.strip_chars()
    parsed = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    unread = pl.int_range(len(text), eager=True)
    for form in _FORMATS:
        if not len(unread):
            break
        if _parse(text.gather(unread[:1]), form).has_nulls():
            continue
        cells = text if len(unread) == len(text) else text.gather(unread)
        values = _parse(cells, form)
        if form.startswith("%d/%m"):
            other = _parse(cells, form.replace("%d/%m", "%m/%d"))
            if other.count() == values.count() and not other.equals(values):
                problem = f"{cells[0]!r} could be day/month or month/day: write dates as 2024-01-31"
                raise table.bad_cell(frame[ROW][unread[0]], at, f"{problem}, or say --columns NAME=ignore")
            values = max(values, other, key=pl.Series.count)
        parsed = values if len(unread) == len(text) else parsed.scatter(unread, values)
        unread = unread.filter(values.is_null())
        if not form.startswith("%Y-%m-%d"):
            break  # only ISO 8601 may be mixed: any other change of format is more likely a corrupt cell
    return parsed


def _parse(text: pl.Series, form: str) -> pl.Series:
    cell = pl.first().str
    if "%d" in form:
        value = cell.to_datetime(form, time_unit="ns", strict=False, cache=False).dt.epoch("ns")
    else:
        value = cell.to_time(form, strict=False, cache=False).to_physical()
    if "%Y" in form:  # polars takes 24 for the year 24, and wraps a year that nanoseconds cannot hold
        value = pl.when(cell.contains(r"^(19|20)\d\d" if form[:2] == "%Y" else r"\D(19|20)\d\d( |$)")).then(value)
    return text.to_frame().lazy().select(value).collect().to_series()
