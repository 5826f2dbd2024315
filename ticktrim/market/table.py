"""What every file format gives the reader: named columns, a sample of rows, and all rows in batches."""

import gzip
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import polars as pl

from ticktrim.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKING_ERRORS = (zstd.ZstdError, zlib.error, EOFError)
SAMPLE_ROWS = 256
BATCH_ROWS = 1 << 16
ROW = "row"  # a batch's extra column: where each row stands in the file

Frames = Iterator[pl.DataFrame]  # all rows in batches, with ROW
Reading = Callable[[Sequence[int], Sequence[int]], Frames]  # of the columns wanted as numbers, and as stored


@dataclass(frozen=True)
class Table:
    """Frames name their columns by position ('0', '1', ...), so that a user's names are never patterns."""

    path: Path
    names: tuple[str, ...]
    named: bool  # False if the names were made up: column_1, column_2, ...
    sample: pl.DataFrame  # the first rows, as stored
    numbers: dict[int, np.ndarray]  # the sample of each column that holds numbers; NaN where empty
    readings: Sequence[Reading]  # the quickest first: if polars gives up on one, the next starts afresh
    expected_rows: int  # exact where the format says, otherwise an estimate
    row_word: str = "row"
    stated_columns: Mapping[str, str] = field(default_factory=dict)  # as for --columns, from the file's own metadata

    def could_be_key(self, column: int) -> bool:
        """Whether it holds text or whole numbers, as symbols, runs and counters do."""
        if column in self.numbers:
            return not np.nansum(self.numbers[column] % 1)
        return self.sample.dtypes[column] in (pl.String, pl.Categorical, pl.Enum)

    def title(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def doubt(self, column: int, question: str, *roles: str) -> InputError:
        options = " or ".join(f"{self.names[column]}={role}" for role in roles)
        return InputError(f"{self.path}: in doubt whether {self.title(column)} {question}: say --columns {options}")

    def bad_cell(self, row: int, column: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.row_word} {row}, column {column + 1} ({self.names[column]}): {problem}")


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
