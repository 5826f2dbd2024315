"""How a text file writes its numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

_EMPTY = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n"]
_NUMBER = re.compile(r"[-+−]?(\d([\d.,]|[\s'\u2019]\d{3}\b)*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_DRESSED_NUMBER = r"^[-+($€£ ]*\d[\d.,' ]*[-%)$€£ ]*$"
_GAPS = r"\s'\u2019"  # between thousands, whatever the decimal mark
_DATE = r"^\d{1,4}\.\d\d?\.\d{1,4}$|^\d{8}[ -]\d{6}"


def is_number(cell: str) -> bool:
    """In any notation."""
    return bool(_NUMBER.fullmatch(cell))


def is_empty(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.to_lowercase().is_in(_EMPTY).fill_null(True)


def grouped(mark: str) -> str:
    """The pattern of a number whose thousands `mark` could be separating."""
    return rf"^[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^\d{mark}]\d*)?$"


@dataclass(frozen=True)
class Notation:
    """A file's decimal mark and thousands separator."""

    decimal: str = "."
    thousands: str | None = None  # None where the file gives no ground to tell 1,234 from 1.234

    def parse(self, cells: pl.Series) -> pl.Series:
        """Null where the cell is not a number."""
        plain = cells.cast(pl.Float64, strict=False)
        if cells.dtype != pl.String or (self.decimal == "." and plain.count() == cells.count()):
            return plain
        text = cells.str.strip_chars().str.replace("−", "-", literal=True)
        for mark in filter(None, (_GAPS, self.thousands)):
            text = text.str.replace_all(f"[{mark}]", "").zip_with(text.str.contains(grouped(mark)), text)
        if self.decimal == ",":
            text = text.str.replace_many([",", "."], [".", "?"])
        return text.str.to_lowercase().replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False)

    def columns(self, sample: pl.DataFrame) -> Iterator[tuple[int, np.ndarray]]:
        """Those in which most cells look like numbers, so that a corrupt cell or a % sign hides no column."""
        for at, cells in enumerate(sample):
            numbers = self.parse(cells)
            if 2 * numbers.count() >= len(cells) or _words(cells.filter(numbers.is_null())) <= numbers.count():
                yield at, numbers.to_numpy()


def _words(cells: pl.Series) -> int:
    dressed = cells.str.contains(_DRESSED_NUMBER) & ~cells.str.strip_chars().str.contains(_DATE)
    return int((~is_empty(cells) & ~dressed).sum())


def find_notation(sample: pl.DataFrame, separator: str) -> Notation:
    cells = pl.concat(sample.get_columns()).str.strip_chars()

    def votes(decimal: str) -> int:
        """How many cells make sense only with this decimal mark."""
        other = "." if decimal == "," else ","
        millions = cells.str.contains(rf"^[-+]?\d{{1,3}}([{other}]\d{{3}}){{2,}}$").sum()
        marked = cells.filter(cells.str.contains(rf"^[-+]?[\d{other}{_GAPS}]*[{decimal}]\d+([eE][-+]?\d+)?$"))
        return int(millions) + len(marked) - int(marked.str.contains(grouped(decimal)).sum())

    if separator == "," and not cells.str.contains(",", literal=True).any():
        return Notation(".", ",")
    commas, points = votes(","), votes(".")
    if commas > points:
        return Notation(",", ".")
    return Notation(".", "," if points or separator == "," else None)
