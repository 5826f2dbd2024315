"""What every file format gives the reader: named columns, a sample of rows, and all rows in batches."""

import gzip
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.notation import Notation, grouped, is_empty

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SAMPLE_ROWS = 256
BATCH_ROWS = 1 << 16
ROW = "row"  # a batch's extra column: where each row stands in the file

Frames = Iterator[pl.DataFrame]  # all rows in batches, with ROW
Reading = Callable[[Sequence[int], Sequence[int]], Frames]  # given the columns wanted as numbers, and as stored


@dataclass(frozen=True)
class Table:
    """Frames name their columns by position ('0', '1', ...), so that a user's names are never patterns."""

    path: Path
    names: tuple[str, ...]
    named: bool  # False if the names were made up: column_1, column_2, ...
    sample: pl.DataFrame  # the first rows, as stored
    numbers: dict[int, np.ndarray]  # the sample of each column that holds numbers; NaN where empty
    frames: Reading  # to be called once
    notation: Notation = field(default_factory=Notation)
    row_word: str = "row"
    stated_columns: Mapping[str, str] = field(default_factory=dict)  # as for --columns, from the file's own metadata

    def could_be_key(self, column: int) -> bool:
        """Whether it holds text or whole numbers, as symbols, runs and counters do."""
        if column in self.numbers:
            return not np.nansum(self.numbers[column] % 1)
        return self.sample.dtypes[column] in (pl.String, pl.Categorical, pl.Enum)

    def parsed(self, frame: pl.DataFrame, column: int) -> np.ndarray:
        """A batch's column as numbers, with NaN where it is empty."""
        cells = frame[str(column)]
        if cells.dtype.is_float() or cells.dtype == pl.Int64:
            return cells.to_numpy()
        if column not in self.numbers and cells.dtype != pl.String:
            raise InputError(f"{self.path}: {self.title(column)} holds {cells.dtype}: store it as numbers")
        numbers = self.notation.parse(cells)
        if numbers.count() < cells.count():
            for row in (numbers.is_null() & ~is_empty(cells)).arg_true().head(1):
                raise self.bad_cell(frame[ROW][row], column, f"{cells[row][:40]!r} {_no_number(cells[row].strip())}")
        return numbers.to_numpy()

    def title(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def doubt(self, column: int, question: str, *roles: str) -> InputError:
        options = " or ".join(f"{self.names[column]}={role}" for role in roles)
        return InputError(f"{self.path}: in doubt whether {self.title(column)} {question}: say --columns {options}")

    def bad_cell(self, row: int, column: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.row_word} {row}, column {column + 1} ({self.names[column]}): {problem}")


def _no_number(cell: str) -> str:
    if re.match(grouped(","), cell):
        return "could have a decimal comma or a thousands separator: save numbers without separators"
    if cell.startswith("["):
        return "is a list written as text: save the table as JSON lines or Parquet, which keep lists"
    return "is not a number: correct the cell or remove the line"


def made_up_names(width: int) -> tuple[str, ...]:
    return tuple(f"column_{position + 1}" for position in range(width))


def open_bytes(path: Path) -> BinaryIO:
    """The file's content, unpacked if it is gzip or zstd."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic.startswith(b"\x1f\x8b"):
        return cast(BinaryIO, gzip.open(path))
    if magic == b"\x28\xb5\x2f\xfd":
        return cast(BinaryIO, zstd.open(path))
    return path.open("rb")
