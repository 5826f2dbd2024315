"""Which columns behave like a clock, and a time column, however it is written, as nanoseconds."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import partial

import numpy as np
import polars as pl

from ticktrim.market.layouts import SHORT_TIMES, TIME_WORDS, TIMES, words
from ticktrim.market.table import ROW, Table

SECOND_NS = 10**9
_DAY_S = 86_400
DAY_NS = _DAY_S * SECOND_NS
_UNITS_NS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds", "hhmmss"), SECOND_NS),
    **dict.fromkeys(("ms", "millis", "hhmmssmmm"), 10**6),
    **dict.fromkeys(("us", "micros"), 10**3),
    **dict.fromkeys(("ns", "nanos"), 1),
    **dict.fromkeys(("days", "excel"), DAY_NS),
}
_EPOCH_S = (6e8, 4e9)  # 1989 to 2096: narrow enough for a number's size to give its unit
_GUESSED_EPOCH_S = (9e8, 2.2e9)  # 1998 to 2039, for a column whose name says nothing
_EXCEL_DAYS = (36_526, 51_136)  # 2000 to 2040
_EXCEL_1970_DAYS = 25_569
_DAY_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%d-%m-%Y", "%d-%b-%y", "%d-%m-%y")  # with dashes for any separator
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
_CLOCK_FORMATS = (*_CLOCKS, *(f"{clock}%#z" for clock in _CLOCKS))  # without a zone, and with one
_PACKED_DATE = r"^(19[89]|20\d)\d(0[1-9]|1[0-2])[0-3]\d(\.0|(\d\d){1,3}|\d{9}|\d{6}\.\d+)?$"  # 20240131, and a clock
_LEAST_MOVING = 0.2  # the share of rows at which a clock with no known name must advance
_LEAST_CLOCK = 10_000  # a smaller number is a counter, not a time of day
_MOST_DAY_COUNT = 100_000
_NEARLY_ALL = 0.9
_REMEDY = "or say --columns NAME=ignore"


def unit_in_name(name: str) -> str | None:
    return next((word for word in words(name)[-1:] if word in _UNITS_NS), _elapsed_unit(name))


def _elapsed_unit(name: str) -> str | None:
    """The unit of a name such as seconds_in_bucket or ms_of_day."""
    return next((word for word in words(name) if word in ("seconds", "millis", "ms")), None)


def without_unit(name: str) -> str:
    *stem, last = words(name) or [""]
    return "".join(stem) if "".join(stem) in TIMES + SHORT_TIMES and last in _UNITS_NS else name


def changes_with(key: np.ndarray, events: np.ndarray, counted: np.ndarray | bool = True) -> bool:
    """Whether the key changes at nearly all of the events, and mostly there. An event lies between two rows."""
    changes = (key[1:] != key[:-1]) & counted
    both = np.sum(changes & events)
    return bool(both and both >= _NEARLY_ALL * np.sum(events & counted) and 2 * both >= np.sum(changes))


def mostly_rises(table: Table, at: int) -> bool:
    return at not in table.numbers or int(np.sum(np.diff(table.numbers[at]) < 0)) <= len(table.sample) // 10


def fills_seconds(table: Table, at: int) -> bool:
    """Whether a column could be the milliseconds of the clock before it, which has whole seconds."""
    is_whole = not table.sample.to_series(at - 1).cast(pl.String).str.contains(r"[.,]\d*[1-9]\d*$").any()
    return is_whole and at in table.numbers and bool(np.isin(table.numbers[at], range(1000)).all())


def has_date(table: Table, at: int, or_epoch: bool = False) -> bool:
    if at in table.numbers:
        is_epoch = or_epoch and _epoch_unit(table.numbers[at][0], _EPOCH_S) is not None
        return is_epoch or _is_packed_date(table.sample.to_series(at))
    column = table.sample.to_series(at)
    return not column.dtype.is_nested() and column.cast(pl.String).str.contains(r"\d[-./]\w+[-./]\d|^\d{8}\D").any()


def likely_clocks(table: Table, names: Mapping[int, str]) -> list[int]:
    """The columns whose values behave like a clock, best first. A number that merely rises may be a volume."""
    ranks = {}
    for at, name in names.items():
        is_called = bool(TIME_WORDS.intersection(words(name))) and "id" not in words(name)
        if at not in table.numbers:
            column = table.sample.to_series(at).drop_nulls()
            is_text = column.dtype == pl.String and column.head(1).str.contains(r"\d:\d\d|^\d{8}\D\d{6}").any()
            if is_text or column.dtype in (pl.Datetime, pl.Time):
                ranks[at] = 0 if is_called else 1
            continue
        values = table.numbers[at]
        steps = np.diff(values)
        if len(steps) < 2 or not (steps > 0).any():
            continue
        rises = (steps >= 0).all() and (steps > 0).mean() >= _LEAST_MOVING
        unit = _epoch_unit(values[0], _EPOCH_S if is_called else _GUESSED_EPOCH_S)
        if rises and unit and (is_called or np.median(steps) * _UNITS_NS[unit] <= DAY_NS / 24):
            ranks[at] = 0 if is_called else 1
        elif rises and (is_called or not table.named) and values[0] > _LEAST_CLOCK:
            ranks[at] = 2
        elif _elapsed_unit(name):
            keys = (key for other, key in table.numbers.items() if other != at)
            if (steps >= 0).all() or (mostly_rises(table, at) and any(changes_with(key, steps < 0) for key in keys)):
                ranks[at] = 2
    return sorted(ranks, key=ranks.__getitem__)


def may_be_total(table: Table, at: int) -> bool:
    """Whether numbers of an epoch's size could be a running total: they take long steps, and uneven ones."""
    values = table.numbers.get(at, np.zeros(1))
    unit = _epoch_unit(values[0], _GUESSED_EPOCH_S)
    if not unit or not table.named or TIME_WORDS.intersection(words(table.names[at])):
        return False
    steps_s = np.diff(values) * _UNITS_NS[unit] / SECOND_NS
    return bool(np.median(steps_s) > 2 and 2 * len(np.unique(steps_s.round())) > len(steps_s))


def nanoseconds(table: Table, frame: pl.DataFrame, at: int, unit: str | None = None) -> np.ndarray | None:
    """Since the epoch, or since midnight for a time of day. None for numbers of no known unit."""
    column = frame[str(at)]
    if column.dtype == pl.Duration:
        parsed = column.dt.total_nanoseconds()
    elif column.dtype.is_temporal():
        parsed = column.to_physical() if column.dtype == pl.Time else column.dt.epoch("ns")
    elif at in table.numbers and (unit or not _is_packed_date(column.head(len(table.sample)))):
        numbers = _numbers(table, frame, at)
        unit = unit or _unit(table, at, numbers.drop_nulls().to_numpy())
        if unit is None and numbers.count() == column.count():
            return None
        parsed = _from_numbers(numbers, unit or "ns")  # without a unit, only to find the cell that is no number
    else:
        parsed = _from_text(table, frame, at)
    for row in parsed.is_null().arg_true().head(1):
        problem = "the time is missing" if column[row] is None else f"{str(column[row])[:40]!r} is not a time"
        raise table.bad_cell(frame[ROW][row], at, f"{problem}: write ISO 8601 times or epoch numbers, {_REMEDY}")
    return parsed.to_numpy()


def dates_ns(table: Table, frame: pl.DataFrame, at: int) -> np.ndarray | None:
    """A date may also be a count of days."""
    first = table.numbers[at][0] if at in table.numbers else np.inf
    unit = "excel" if _EXCEL_DAYS[0] < first < _EXCEL_DAYS[1] else "days"
    return nanoseconds(table, frame, at, unit if abs(first) < _MOST_DAY_COUNT else None)


def is_time_of_day(times_ns: np.ndarray) -> bool:
    return bool(times_ns[0] < 2 * DAY_NS)


def is_seconds_of_day(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values < 2 * _DAY_S)).all() and (values % 1 != 0).any())


def day_in_name_ns(name: str) -> int:
    """The midnight of a date such as 2024-01-31 or 20240131 in a file's name, or else 0."""
    for parts in re.findall(r"(?<!\d)(19[89]\d|20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?!\d)", name):
        with suppress(ValueError):
            return (date(*map(int, parts)) - date(1970, 1, 1)).days * DAY_NS
    return 0


def rising(times_ns: np.ndarray) -> np.ndarray:
    """One series' clock without its steps back. A time of day that falls by over an hour has begun another day."""
    if is_time_of_day(times_ns):
        times_ns = times_ns + DAY_NS * np.cumsum(np.diff(times_ns, prepend=times_ns[0]) < -DAY_NS // 24)
    return np.maximum.accumulate(times_ns)


def _is_packed_date(column: pl.Series) -> bool:
    text = column.cast(pl.String).str.strip_chars()
    return text.count() > 0 and text.str.contains(_PACKED_DATE).all()


def _epoch_unit(value: float, span_s: tuple[float, float]) -> str | None:
    fitting = (unit for unit in ("s", "ms", "us", "ns") if span_s[0] < value * _UNITS_NS[unit] / SECOND_NS < span_s[1])
    return next(fitting, None)


def _unit(table: Table, at: int, values: np.ndarray) -> str | None:
    """The unit in which these numbers behave like a clock."""
    if not len(values):
        return None
    if unit := _epoch_unit(float(np.median(values[: len(table.sample)])), _EPOCH_S):
        return unit
    for unit, per_second in (("hhmmss", 1), ("hhmmssmmm", 1000)):
        digits = values // per_second
        is_valid = ((digits < 24_00_00) & (digits // 100 % 100 < 60) & (digits % 100 < 60) & (digits >= 0)).all()
        # A count of seconds would pass through 60 to 99 between two hundreds, and cannot exceed a day.
        if is_valid and digits.max() >= _LEAST_CLOCK and (digits.min() > _DAY_S or _skips_sixties(digits)):
            return unit
    if not is_seconds_of_day(values):
        return None
    if values.max() < 1 or _EXCEL_DAYS[0] < values.min() <= values.max() < _EXCEL_DAYS[1]:
        # Excel's days fall on whole milliseconds, which takes more decimals than chance would explain.
        if _is_whole(values * _DAY_S * 1000) and not _is_whole(values * 1e5):
            return "excel"
        if np.ptp(values) < 60 and np.median(np.diff(values)) < 0.01:  # as seconds, a burst of under a minute
            raise table.doubt(at, "counts seconds or Excel's days", "time_s", "time_excel")
    return "s"


def _skips_sixties(digits: np.ndarray) -> bool:
    return len(np.unique(digits % 100)) >= 20 and digits.min() // 100 < digits.max() // 100


def _is_whole(values: np.ndarray) -> bool:
    return bool((np.abs(values - values.round()) < 0.05).all())


def _numbers(table: Table, frame: pl.DataFrame, at: int) -> pl.Series:
    """Integers where they all are, since a float holds too few digits for nanoseconds since the epoch."""
    column = frame[str(at)]
    if column.dtype != pl.String:
        return column.cast(pl.Int64 if column.dtype.is_integer() else pl.Float64, strict=False).fill_nan(None)
    if re.fullmatch(r"\s*\d[.,]\d{,8}e\+?\d+\s*", column[0] or "", re.IGNORECASE):
        problem = f"a spreadsheet has rounded the time to {column[0]!r}: export the file again, {_REMEDY}"
        raise table.bad_cell(frame[ROW][0], at, problem)
    text = column.str.strip_chars()
    whole = text.cast(pl.Int64, strict=False)
    return text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False) if whole.has_nulls() else whole


def _from_numbers(numbers: pl.Series, unit: str) -> pl.Series:
    if unit == "excel":
        days = numbers - _EXCEL_1970_DAYS * (numbers > 1).cast(pl.Int64)  # below 1 it is a time of day
        return _from_numbers((days * _DAY_S * 1000).round(), "ms")
    unit_ns = _UNITS_NS[unit]
    whole = numbers.floor().cast(pl.Int64, strict=False)
    parsed = whole.set(whole.abs() > (2**63 - 1) // unit_ns - 1, None) * unit_ns
    if numbers.dtype.is_float():
        parsed += ((numbers - whole) * unit_ns).round().cast(pl.Int64, strict=False)
    if unit.startswith("hhmmss"):  # a minute was counted as 100 seconds, and an hour as 100 minutes
        digits = parsed // SECOND_NS
        parsed -= (digits // 100 * 40 + digits // 1_00_00 * 40 * 60) * SECOND_NS
    return parsed


def _from_text(table: Table, frame: pl.DataFrame, at: int) -> pl.Series:
    """A cell is a day and a clock, of which either may be missing. polars reads plain ISO 8601 in one step."""
    text = frame[str(at)].cast(pl.String).str.strip_chars()
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", text[0] or ""):
        with suppress(pl.exceptions.PolarsError):
            if text.str.contains(r"^(19|20)\d\d-").all():  # polars wraps a year that nanoseconds cannot hold
                return text.str.to_datetime(time_unit="ns", time_zone="UTC", cache=False).dt.epoch("ns")
    if re.fullmatch(r"\d{8}(\d\d|\d{4}|\D?\d{6}[. ]?\d*)", text[0] or ""):
        text = text.str.pad_end(len("YYYYMMDDhhmmss"), "0")
        text = text.str.replace(r"^(\d{8})\D?(\d\d)(\d\d)(\d\d)[. ]?(\d*)$", "$1 $2:$3:$4.${5}0")
    cell = pl.col("cell").str
    cells = pl.LazyFrame({"cell": text}).with_columns(start=cell.find(r"\d\d?:\d\d").fill_null(cell.len_chars()))
    day, clock = cells.select(day=cell.head("start"), clock=cell.slice("start")).collect()
    days = day.drop_nulls().unique(maintain_order=True)
    days_ns = day.replace_strict(days, _days_ns(table, frame, at, days), default=None)
    return (days_ns + _clock_ns(clock)).set(text == "", None)


def _clock_ns(clocks: pl.Series) -> pl.Series:
    """Since midnight UTC. A spreadsheet may write each cell in its own way, so every format gets its turn."""
    text = "1970-01-01 " + pl.first().replace("", "00:00").str.replace_many(["GMT", "UTC", ","], ["", "", "."])
    parse = partial(text.str.strip_chars().str.to_datetime, time_unit="ns", strict=False, cache=False)
    readings = [parse(f"%Y-%m-%d {form}").to_physical() for form in _CLOCK_FORMATS]
    cells = clocks.to_frame()
    likeliest = max(readings, key=lambda reading: cells.head(1).select(reading).to_series().count())
    clock_ns = cells.lazy().select(likeliest).collect().to_series()
    return cells.select(pl.coalesce(readings)).to_series() if clock_ns.has_nulls() else clock_ns


def _days_ns(table: Table, frame: pl.DataFrame, at: int, days: pl.Series) -> pl.Series:
    """By the first format that reads the first day. Where day and month could be swapped, the other days decide."""
    dashed = days.str.strip_chars_end(" TD-_,").str.strip_suffix(".0").str.replace_all("[./ ]", "-")
    if not len(days) or dashed[0] in ("", "0"):  # a time of day, or kdb+'s 0D10:00:00
        return dashed.replace_strict({"": 0, "0": 0, "1": DAY_NS}, default=None, return_dtype=pl.Int64)
    for form in _DAY_FORMATS:
        forms = [form, form.replace("%d-%m", "%m-%d")] if "." not in days[0] else [form]
        dates = (dashed.str.to_date(each, strict=False) for each in forms)  # in which %Y takes 24 for the year 24
        readings = [each.set(~each.dt.year().is_between(1900, 2099).fill_null(True), None) for each in dates]
        best = max(readings, key=pl.Series.count)
        if best[0] is not None:
            if readings[0].count() == readings[-1].count() and not readings[0].equals(readings[-1]):
                problem = f"{days[0].strip()!r} could be day/month or month/day: write dates as 2024-01-31, {_REMEDY}"
                raise table.bad_cell(frame[ROW][0], at, problem)
            break
    return best.dt.epoch("ns")
