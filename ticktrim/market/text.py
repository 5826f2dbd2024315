"""Delimited text as people and spreadsheets save it. The first lines give the dialect; polars does the rest."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.table import ROW, SAMPLE_ROWS, Table, made_up_names, open_bytes

_HEAD_BYTES = 1 << 18
_DIALECT_LINES = 40
_SEPARATORS = "\t;|, "  # in order of precedence: cells may hold commas and spaces, but hardly the others
_SURPLUS = "surplus"  # the cell after a line's last, which must be empty
_EMPTY = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n"]
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


@dataclass(frozen=True)
class _Notation:
    decimal: str
    thousands: str | None  # None where the file gives no ground to tell 1,234 from 1.234

    def parse(self, cell: pl.Expr) -> pl.Expr:
        """Null where the cell is not a number."""
        text = cell.str.strip_chars().str.replace_many(["−", "\xa0", "\u202f"], ["-", "", ""])
        if self.thousands:
            grouped = text.str.contains(_grouped(self.thousands))
            text = pl.when(grouped).then(text.str.replace_all(self.thousands, "", literal=True)).otherwise(text)
        if self.decimal == ",":
            text = text.str.replace_many([",", "."], [".", "?"])
        truth = text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None)
        return text.cast(pl.Float64, strict=False).fill_null(truth)


def text_table(path: Path, source: Path) -> Table:
    """`source` holds the text; `path` is the name by which the user knows it."""
    lines, line_end = _first_lines(path, source)
    separator = _separator(lines[:_DIALECT_LINES])
    rows = [_cells(line, separator) for line in lines[:_DIALECT_LINES]]
    header, skipped = _header(path, rows)
    width = len(header) if header else max(map(len, rows[skipped:]))
    named = bool(header) and [cell for cell in header if cell] != _counting(header)
    names = tuple(header) if named else made_up_names(width)
    if header and not named and not header[0]:
        names = ("", *made_up_names(width - 1))

    def scan(text: Path | bytes, floats: Sequence[int] = ()) -> pl.LazyFrame:
        schema = {str(at): pl.Float64 if at in floats else pl.String for at in range(width)}
        return pl.scan_csv(
            text,
            has_header=False,
            separator=separator,
            eol_char=line_end,
            skip_lines=skipped,
            schema={**schema, _SURPLUS: pl.String},
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            encoding="utf8-lossy",
            glob=False,
        ).with_row_index(ROW, skipped + 1)

    sample = scan(line_end.join(lines).encode()).drop(ROW, _SURPLUS).collect()
    sample = sample.filter(pl.any_horizontal(pl.all().str.strip_chars() != ""))
    cells = pl.concat(sample.get_columns()).str.strip_chars()
    notation = _notation(cells, separator)

    def batches(floats: Sequence[int], stored: Sequence[int]) -> Iterator[pl.DataFrame]:
        wanted = [ROW, _SURPLUS, *map(str, [*floats, *stored])]
        done = 0
        if notation.decimal == ".":
            try:
                for frame in scan(source.absolute(), floats).select(wanted).collect_batches():
                    done += len(frame)
                    yield _filled_lines(table, frame)
                return
            except pl.exceptions.ComputeError:
                pass  # Some cell is not a plain number. The slower way tidies it, or says where it is.
        for frame in scan(source.absolute()).select(wanted).slice(done).collect_batches():
            yield _filled_lines(table, _parsed(table, frame, floats, notation))

    expected_rows = source.stat().st_size * len(lines) * 5 // (4 * sum(map(len, lines))) + len(lines)
    table = Table(path, names, named, sample, _numbers(cells, width, notation), batches, expected_rows, "line")
    return table


def _first_lines(path: Path, source: Path) -> tuple[list[str], str]:
    with open_bytes(source) as file:
        head = file.read(_HEAD_BYTES)
    line_end = "\n" if b"\n" in head else "\r"
    lines = head.decode("utf-8-sig", errors="replace").split(line_end)
    if len(head) == _HEAD_BYTES and len(lines) > 1:
        lines.pop()  # cut short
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
        raise InputError(f"{path} has 0 rows of numbers in its first {_DIALECT_LINES} lines: give a table with one row per tick")
    first = next(at for at, count in enumerate(counts) if 2 * count > usual[0][0])
    numbered = [cell for cell in rows[first] if is_number(cell)]
    if len(numbered) > 2 and numbered == _counting(numbered):  # pandas numbers a bare array's columns
        return rows[first], first + 1
    variety = [0 if counts[at] else len(set(rows[at]) - {""}) for at in range(first)]
    if variety and 2 * max(variety) > usual[0][0]:
        # A title has fewer cells than the header. Of equals, the one nearest to the data is the header.
        at = max(range(first), key=lambda at: (variety[at], at))
        return [rows[at][0].lstrip("# "), *rows[at][1:]], at + 1
    return [], next(at for at in range(first + 1) if counts[at] and len(rows[at]) >= len(rows[first]))


def _counting(cells: list[str]) -> list[str]:
    return [str(number) for number in range(sum(map(bool, cells)))]


def _grouped(mark: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?$".replace(r"\,", ",")


def _notation(cells: pl.Series, separator: str) -> _Notation:
    def votes(decimal: str) -> int:
        """How many cells make sense only with this decimal mark."""
        marked = cells.filter(cells.str.contains(rf"^[-+]?[\d.,]*[{decimal}]\d+([eE][-+]?\d+)?$"))
        return len(marked) - int(marked.str.contains(_grouped(decimal)).sum())

    commas = votes(",") if cells.str.contains(",", literal=True).any() else 0
    points = votes(".") if commas or separator != "," else 0
    if commas > points:
        return _Notation(",", ".")
    return _Notation(".", "," if points or separator == "," else None)


def _is_empty(cell: pl.Expr) -> pl.Expr:
    return cell.str.strip_chars().str.to_lowercase().is_in(_EMPTY).fill_null(True)


def _numbers(cells: pl.Series, width: int, notation: _Notation) -> dict:
    """A column holds numbers if most of its cells look like one, so a corrupt cell does not hide it."""
    cell = pl.first()
    frame = cells.to_frame().select(number=cell.cast(pl.Float64, strict=False), text=cell)
    odd = frame.with_row_index().filter(pl.col("number").is_null() & pl.col("text").is_not_null())
    odd = odd.select("index", "text").with_columns(number=notation.parse(pl.col("text")))
    values = frame["number"].scatter(odd["index"], odd["number"]).to_numpy().reshape(width, -1)
    words = odd.filter(
        pl.col("number").is_null() & ~_is_empty(pl.col("text")) & ~pl.col("text").str.contains(r"^[-+]?[\d,]+$")
    )
    wordy = Counter((words["index"] // max(1, values.shape[1])).to_list())
    return {at: column for at, column in enumerate(values) if wordy[at] <= (column == column).sum()}


def _parsed(table: Table, frame: pl.DataFrame, floats: Sequence[int], notation: _Notation) -> pl.DataFrame:
    parsed = frame.with_columns(notation.parse(pl.col(str(at))).alias(str(at)) for at in floats)
    faults = []
    for at in floats:
        if parsed[str(at)].has_nulls():
            bad = frame.filter(parsed[str(at)].is_null() & ~_is_empty(pl.col(str(at))))
            faults += [(row, at, cell) for row, cell in bad.select(ROW, str(at)).head(1).rows()]
    if faults:
        row, at, cell = min(faults)
        if re.match(_grouped(","), cell.strip()):
            problem = "could have a decimal comma or a thousands separator: save numbers without separators"
        else:
            problem = "is not a number: correct the cell or remove the line"
        raise table.bad_cell(row, at, f"{cell[:40]!r} {problem}")
    return parsed


def _filled_lines(table: Table, frame: pl.DataFrame) -> pl.DataFrame:
    """Without blank lines, and with no line longer than the header: its cells could be anywhere."""
    if frame[_SURPLUS].count():
        for row in frame.filter(~_is_empty(pl.col(_SURPLUS)))[ROW].head(1):
            raise InputError(
                f"{table.path}, line {row}: more than the table's {len(table.names)} cells: "
                "remove the stray separator, or name every column in the header"
            )
    frame = frame.drop(_SURPLUS)
    if not frame.to_series(1).has_nulls():
        return frame
    texts = pl.col(pl.String).str.strip_chars() != ""
    return frame.filter(pl.any_horizontal(pl.col(pl.Float64).is_not_null(), texts))
