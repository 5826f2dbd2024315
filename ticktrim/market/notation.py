"""How a text file writes its numbers."""

import re
from collections import Counter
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


def is_empty(cell: pl.Expr) -> pl.Expr:
    return cell.str.strip_chars().str.to_lowercase().is_in(_EMPTY).fill_null(True)


def grouped(mark: str) -> str:
    """The pattern of a number whose thousands `mark` could be separating."""
    return rf"^[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^\d{mark}]\d*)?$"


@dataclass(frozen=True)
class Notation:
    """A file's decimal mark and thousands separator."""

    decimal: str
    thousands: str | None  # None where the file gives no ground to tell 1,234 from 1.234

    def parse(self, cell: pl.Expr) -> pl.Expr:
        """Null where the cell is not a number."""
        text = cell.str.strip_chars().str.replace("−", "-", literal=True)
        text = pl.when(text.str.contains(grouped(_GAPS))).then(text.str.replace_all(f"[{_GAPS}]", "")).otherwise(text)
        if self.thousands:
            ungrouped = text.str.replace_all(self.thousands, "", literal=True)
            text = pl.when(text.str.contains(grouped(self.thousands))).then(ungrouped).otherwise(text)
        if self.decimal == ",":
            text = text.str.replace_many([",", "."], [".", "?"])
        truth = text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None)
        return text.cast(pl.Float64, strict=False).fill_null(truth)


def find_numbers(sample: pl.DataFrame, separator: str) -> tuple[Notation, dict[int, np.ndarray]]:
    """The sample's notation, and its columns of numbers by position.

    A column holds numbers if most of its cells look like one, so that a corrupt cell or a % sign does not hide it.
    """
    cells = pl.concat(sample.get_columns()).str.strip_chars().rename("text")
    notation = _notation(cells, separator)
    plain = cells.cast(pl.Float64, strict=False)
    text = pl.col("text")
    odd = cells.to_frame().with_row_index().filter(plain.is_null() & cells.is_not_null())
    odd = odd.with_columns(number=notation.parse(text))
    values = plain.scatter(odd["index"], odd["number"]).to_numpy().reshape(sample.width, -1)
    dressed = text.str.contains(_DRESSED_NUMBER) & ~text.str.contains(_DATE)
    words = odd.filter(pl.col("number").is_null() & ~is_empty(text) & ~dressed)
    wordy = Counter((words["index"] // max(1, len(sample))).to_list())
    return notation, {at: column for at, column in enumerate(values) if wordy[at] <= (~np.isnan(column)).sum()}


def _notation(cells: pl.Series, separator: str) -> Notation:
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
