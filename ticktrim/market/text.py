"""Delimited text as people and spreadsheets save it. The first lines give the dialect; polars does the rest."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.notation import find_notation, is_empty, is_number
from ticktrim.market.table import ROW, SAMPLE_ROWS, Frames, Table, made_up_names, open_bytes

_HEAD_BYTES = 1 << 18
_DIALECT_LINES = 40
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

    def cells(self, floats: Sequence[int] = ()) -> pl.LazyFrame:
        schema = {str(at): pl.Float64 if at in floats else pl.String for at in range(self.width)}
        return self._scan({**schema, _SURPLUS: pl.String}, self.separator, quote='"')

    def batches(self, wanted: Sequence[int], floats: Sequence[int]) -> Frames:
        """polars parses `floats` as far as they are plain numbers, and leaves the rest of the file as text."""
        columns = [ROW, *map(str, wanted), _SURPLUS]
        done = 0
        with suppress(pl.exceptions.ComputeError):
            for frame in self.cells(floats).select(columns).collect_batches():
                done += len(frame)
                yield frame
            return
        yield from self.cells().select(columns).filter(pl.col(ROW) > self.skipped + done).collect_batches()

    def lines(self) -> pl.LazyFrame:
        return self._scan({"line": pl.String}, "\0", quote=None)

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
        ).with_row_index(ROW, self.skipped + 1)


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
        sample = replace(dialect, source=line_end.join(lines).encode()).cells().drop(ROW, _SURPLUS).collect()
    if not (sample.to_series().str.strip_chars() != "").all(ignore_nulls=False):
        sample = sample.filter(pl.any_horizontal(pl.all().str.strip_chars() != ""))
    notation = find_notation(sample, separator)

    def frames(floats: Sequence[int], stored: Sequence[int]) -> Frames:
        wanted = sorted({*floats, *stored})
        ends_empty = False
        with _placing_quotes(path, dialect):
            for frame in dialect.batches(wanted, floats if notation.decimal == "." else ()):
                filled = _filled_lines(path, width, frame)
                ends_empty |= filled[str(wanted[-1])].has_nulls()
                yield filled
        if ends_empty:
            _check_short_lines(path, dialect, wanted[-1] + 1)

    return Table(path, names, named, sample, dict(notation.columns(sample)), frames, notation, "line")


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


def _filled_lines(path: Path, width: int, frame: pl.DataFrame) -> pl.DataFrame:
    """Without blank lines, and with no line longer than the header: its cells could be anywhere."""
    if frame[_SURPLUS].count():
        for row in frame.filter(~is_empty(frame[_SURPLUS]))[ROW].head(1):
            raise InputError(
                f"{path}, line {row}: more than the table's {width} cells: "
                "remove the stray separator, or name every column in the header"
            )
    frame.drop_in_place(_SURPLUS)
    if not frame.to_series(-1).has_nulls():
        return frame
    texts = pl.col(pl.String).str.strip_chars() != ""
    return frame.filter(pl.any_horizontal(pl.col(pl.Float64).is_not_null(), texts))


def _check_short_lines(path: Path, dialect: _Dialect, needed: int) -> None:
    """polars fills a short line with empty cells, which would pass for empty levels or a missing label."""
    line = pl.col("line")
    counted = dialect.lines().with_columns(cells=line.str.count_matches(dialect.separator, literal=True) + 1)
    short = counted.filter(pl.col("cells") < needed, line.str.contains(r"\d")).select(ROW, "cells")
    for row, cells in short.head(1).collect().rows():
        raise InputError(f"{path}, line {row}: only {cells} of the table's {dialect.width} cells: fill or remove it")
