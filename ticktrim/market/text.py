"""Delimited text as people and spreadsheets save it. The first lines give the dialect; polars does the rest."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.notation import Notation, find_numbers, grouped, is_empty, is_number
from ticktrim.market.table import ROW, SAMPLE_ROWS, Frames, Table, made_up_names, open_bytes

_HEAD_BYTES = 1 << 18
_DIALECT_LINES = 40
_ROWS_MARGIN = 1.25  # over the number of rows that the first lines' length suggests
_SEPARATORS = "\t;|, "  # in order of precedence: cells may hold commas and spaces, but hardly the others
_SURPLUS = "surplus"  # the cell after a line's last, which must be empty


@dataclass(frozen=True)
class _Dialect:
    """Where a text file's cells are."""

    source: Path | bytes  # its content as UTF-8
    separator: str
    line_end: str
    skipped: int  # lines before the data
    width: int

    def cells(self, types: Mapping[int, type[pl.DataType]]) -> pl.LazyFrame:
        schema = {str(at): types.get(at, pl.String) for at in range(self.width)}
        return self._scan({**schema, _SURPLUS: pl.String}, self.separator, quote='"')

    def lines(self) -> pl.LazyFrame:
        return self._scan({"line": pl.String}, "\0", quote=None).with_row_index(ROW, self.skipped + 1)

    def _scan(self, schema: dict, separator: str, quote: str | None) -> pl.LazyFrame:
        return pl.scan_csv(
            self.source,
            has_header=False,
            separator=separator,
            quote_char=quote,
            eol_char=self.line_end,
            skip_lines=self.skipped,
            schema=schema,
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            glob=False,
        )


def text_table(path: Path, source: Path) -> Table:
    """`source` holds the content of `path` as UTF-8."""
    lines, line_end = _first_lines(path, source)
    separator = _separator(lines[:_DIALECT_LINES])
    rows = [_cells(line.removeprefix("# "), separator) for line in lines[:_DIALECT_LINES]]  # numpy writes '# '
    header, skipped = _header(path, rows)
    width = len(header) or max(map(len, rows[skipped:]))
    if not any(row[width - 1 :] and row[width - 1] for row in [header, *rows[skipped:]]):
        width -= 1  # every line ends in a separator
    header = header[:width]
    named = bool(header) and [cell for cell in header if cell] != _counting(header)
    names = tuple(header) if named else made_up_names(width)
    if header and not named and not header[0]:
        names = ("", *made_up_names(width - 1))

    dialect = _Dialect(source, separator, line_end, skipped, width)
    with _placing_quotes(path, dialect):
        sample = replace(dialect, source=line_end.join(lines).encode()).cells({}).drop(_SURPLUS).collect()
    if not (sample.to_series().str.strip_chars() != "").all(ignore_nulls=False):
        sample = sample.filter(pl.any_horizontal(pl.all().str.strip_chars() != ""))
    notation, numbers = find_numbers(sample, separator)

    def batches(floats: Sequence[int], stored: Sequence[int], integers: list[int], as_text: bool) -> Frames:
        types = {} if as_text else dict.fromkeys(floats, pl.Float64) | dict.fromkeys(integers, pl.Int64)
        wanted = sorted({*floats, *stored})
        line = skipped + 1
        ends_empty = False
        with _placing_quotes(path, dialect) if as_text else nullcontext():
            for frame in dialect.cells(types).select(*map(str, wanted), _SURPLUS).collect_batches():
                frame = frame.with_row_index(ROW, line)
                line += len(frame)
                frame = _filled_lines(table, _parsed(table, frame, set(floats), notation) if as_text else frame)
                ends_empty |= frame[str(wanted[-1])].has_nulls()
                yield frame
        if ends_empty:
            _check_short_lines(table, dialect, wanted[-1] + 1)

    quick = [_integer_columns(sample, numbers), []] if notation.decimal == "." else []
    readings = [partial(batches, integers=integers, as_text=False) for integers in quick]
    readings.append(partial(batches, integers=[], as_text=True))
    expected_rows = int(_ROWS_MARGIN * source.stat().st_size * len(lines) / sum(map(len, lines))) + len(lines)
    table = Table(path, names, named, sample, numbers, readings, expected_rows, "line")
    return table


def _integer_columns(sample: pl.DataFrame, numbers: Mapping[int, np.ndarray]) -> list[int]:
    """Those whose sample is written as plain integers, which parse faster than floats or text."""
    whole = (at for at, values in numbers.items() if not np.nansum(np.modf(values)[0]))
    return [at for at in whole if not sample.to_series(at).str.contains(r"[^-\d]|^0\d").any()]


@contextmanager
def _placing_quotes(path: Path, dialect: _Dialect) -> Iterator[None]:
    """polars does not say on which line a stray quote stands."""
    try:
        yield
    except pl.exceptions.ComputeError:
        unpaired = dialect.lines().filter(pl.col("line").str.count_matches('"') % 2 == 1)
        for row in unpaired.head(1).collect()[ROW]:
            raise InputError(f"{path}, line {row}: a quote is never closed: close it or remove it") from None
        raise


def _first_lines(path: Path, source: Path) -> tuple[list[str], str]:
    with open_bytes(source) as file:
        head = file.read(_HEAD_BYTES)
    line_end = "\n" if b"\n" in head else "\r"
    if len(head) == _HEAD_BYTES:
        head = head.rsplit(line_end.encode(), 1)[0]  # the last line is cut short
    lines = head.decode("utf-8-sig").split(line_end)
    if not any(map(str.strip, lines[:_DIALECT_LINES])):
        raise InputError(f"{path} is empty: give a file with one row per tick")
    return [line.rstrip("\r") for line in lines[:SAMPLE_ROWS]], line_end


def _separator(lines: list[str]) -> str:
    filled = [line.strip(" ") for line in lines if line.strip()]
    late = filled[len(filled) // 2 :]  # past any title
    return next((mark for mark in _SEPARATORS if 2 * sum(mark in line for line in late) > len(late)), ",")


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]
    except csv.Error:
        return [line]


def _header(path: Path, rows: list[list[str]]) -> tuple[list[str], int]:
    """The header's cells, if there is one, and how many lines come before the data."""
    counts = [sum(map(is_number, row)) for row in rows]
    usual = Counter(filter(None, counts)).most_common(1)
    if not usual:
        raise InputError(f"{path} has 0 rows of numbers in its first {_DIALECT_LINES} lines: give one row per tick")
    first = next(at for at, count in enumerate(counts) if 2 * count > usual[0][0])
    numbered = [cell for cell in rows[first] if is_number(cell)]
    if len(numbered) > 2 and numbered == _counting(numbered):  # pandas numbers a bare array's columns
        return rows[first], first + 1
    variety = [0 if counts[at] else len(set(rows[at]) - {""}) for at in range(first)]
    if variety and 2 * max(variety) > usual[0][0]:
        # A title has fewer cells than the header. Of equals, the one nearest to the data is the header.
        at = max(range(first), key=lambda at: (variety[at], at))
        for line, row in enumerate(rows[: at + 1], 1):
            numeric = sum(bool(re.match(r"\W*\d+\b", cell)) for cell in row)
            if len(row) == len(rows[at]) and 2 * numeric > len(row):
                raise InputError(f"{path}, line {line} looks like data with cells that are no numbers: correct them")
        return rows[at], at + 1
    return [], next(at for at in range(first + 1) if counts[at] and len(rows[at]) >= len(rows[first]))


def _counting(cells: list[str]) -> list[str]:
    return [str(number) for number in range(sum(map(bool, cells)))]


def _parsed(table: Table, frame: pl.DataFrame, floats: set[int], notation: Notation) -> pl.DataFrame:
    parsed = frame.with_columns(notation.parse(pl.col(str(at))).alias(str(at)) for at in floats)
    faults = []
    for at in floats:
        if parsed[str(at)].has_nulls():
            bad = frame.filter(parsed[str(at)].is_null() & ~is_empty(pl.col(str(at))))
            faults += [(row, at, cell) for row, cell in bad.select(ROW, str(at)).head(1).rows()]
    if faults:
        row, at, cell = min(faults)
        if re.match(grouped(","), cell.strip()):
            problem = "could have a decimal comma or a thousands separator: save numbers without separators"
        else:
            problem = "is not a number: correct the cell or remove the line"
        raise table.bad_cell(row, at, f"{cell[:40]!r} {problem}")
    return parsed


def _filled_lines(table: Table, frame: pl.DataFrame) -> pl.DataFrame:
    """Without blank lines, and with no line longer than the header: its cells could be anywhere."""
    if frame[_SURPLUS].count():
        for row in frame.filter(~is_empty(pl.col(_SURPLUS)))[ROW].head(1):
            raise InputError(
                f"{table.path}, line {row}: more than the table's {len(table.names)} cells: "
                "remove the stray separator, or name every column in the header"
            )
    frame.drop_in_place(_SURPLUS)
    if not frame.to_series(-1).has_nulls():
        return frame
    texts = pl.col(pl.String).str.strip_chars() != ""
    return frame.filter(pl.any_horizontal(pl.col(pl.Float64, pl.Int64).is_not_null(), texts))


def _check_short_lines(table: Table, dialect: _Dialect, needed: int) -> None:
    """polars fills a short line with empty cells, which would pass for empty levels or a missing label."""
    line = pl.col("line")
    counted = dialect.lines().with_columns(cells=line.str.count_matches(dialect.separator, literal=True) + 1)
    short = counted.filter(pl.col("cells") < needed, line.str.contains(r"\d")).select(ROW, "cells")
    for row, cells in short.head(1).collect().rows():
        raise InputError(
            f"{table.path}, line {row}: only {cells} of the table's {len(table.names)} cells: "
            "complete the line, or remove it"
        )
