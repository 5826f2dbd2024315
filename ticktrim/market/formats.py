"""Opens a file as a Table. The format is told from the content, never from the file's name."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import databento_dbn as dbn
import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.dbn import dbn_frames
from ticktrim.market.layouts import FI2010_WIDTH
from ticktrim.market.table import BATCH_ROWS, ROW, SAMPLE_ROWS, UNPACKING_ERRORS, Table, made_up_names, open_bytes
from ticktrim.market.text import text_table

_DAMAGE = (pl.exceptions.PolarsError, dbn.DBNError, OSError, *UNPACKING_ERRORS)
_NUMPY_TYPES = (pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.UInt64, pl.UInt32)
_NOT_READ = {
    b"PK\x03\x04": "a zip archive, an Excel workbook or an .npz: unpack it, or save it as CSV or .npy",
    b"\xd0\xcf\x11\xe0": "an Excel workbook: save it as CSV",
    b"7z\xbc\xaf": "a 7z archive: unpack it",
}


@contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """Damage that a library finds later, while the batches are read, is reported here too."""
    try:
        with ExitStack() as cleanup:
            with open_bytes(path) as file:
                head = file.read(1 << 12)
            for magic, kind in _NOT_READ.items():
                if head.startswith(magic):
                    raise InputError(f"{path} is {kind}")
            if head.startswith(b"PAR1"):
                yield _parquet(path, _unpacked(path, cleanup))
            elif head.startswith(np.lib.format.MAGIC_PREFIX):
                yield _npy(path, _unpacked(path, cleanup))
            elif head.startswith(b"DBN") and head[3:4] < b"\t":  # the fourth byte is the version
                names, frames = dbn_frames(path, cleanup.enter_context(open_bytes(path)))
                yield _typed_table(path, names, frames, rows=path.stat().st_size // 64)
            elif b"\0" in head:
                raise InputError(f"{path} is UTF-16 text or an unknown format: give UTF-8 CSV, Parquet, DBN or .npy")
            else:
                yield _fi2010(path, head) or text_table(path)
    except _DAMAGE as error:
        if getattr(error, "errno", None):
            raise  # from the system: the file's content is not at fault
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is damaged or cut short ({cause}): export or download it again") from None


def _unpacked(path: Path, cleanup: ExitStack) -> Path:
    """A plain file with the same content, for formats that are read by seeking."""
    with open_bytes(path) as file:
        if isinstance(file, io.BufferedReader):
            return path
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ticktrim-"))) / "data"
        with copy.open("wb") as out:
            shutil.copyfileobj(file, out)
    return copy


def _parquet(path: Path, source: Path) -> Table:
    scan = pl.scan_parquet(source.absolute(), glob=False, hive_partitioning=False)
    rows = scan.select(pl.len()).collect().item()
    return _typed_table(path, scan.collect_schema().names(), iter(scan.collect_batches()), rows)


def _npy(path: Path, source: Path) -> Table:
    try:
        array = np.load(source, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise InputError(f"{path} cannot be read ({error}): save a plain array of numbers") from None
    return _array_table(path, array)


def _array_table(path: Path, array: np.ndarray) -> Table:
    names = array.dtype.names
    columns = [array[name] for name in names] if names else list(array.T) if array.ndim == 2 else []
    if not columns or any(column.ndim != 1 or column.dtype.kind not in "biufMSU" for column in columns):
        raise InputError(
            f"{path} holds {array.dtype} values of shape {array.shape}: "
            "save real numbers of shape (ticks, features), one row per tick, not cut into windows"
        )

    def frame(start: int) -> pl.DataFrame:
        parts = (column[start : start + BATCH_ROWS] for column in columns)
        native = (part.astype("M8[ns]" if part.dtype.kind == "M" else part.dtype.type) for part in parts)
        return pl.DataFrame({str(position): part for position, part in enumerate(native)})

    return _typed_table(path, names, map(frame, range(0, len(array), BATCH_ROWS)), len(array))


def _typed_table(path: Path, names: Sequence[str] | None, frames: Iterator[pl.DataFrame], rows: int) -> Table:
    """The first frame gives the sample too, so nothing is decoded twice. Its batches can be read once."""
    first = next(frames, pl.DataFrame())
    sample = first.head(SAMPLE_ROWS)
    sample.columns = [str(position) for position in range(sample.width)]

    def batches(numeric: Sequence[int], stored: Sequence[int]) -> Iterator[pl.DataFrame]:
        types, done = sample.dtypes, 0
        others = [at for at in numeric if types[at] not in _NUMPY_TYPES]
        for frame in chain([first], frames):
            frame.columns = sample.columns
            frame = frame.with_row_index(ROW, done + 1)
            for at in others:
                column = frame[str(at)]
                if at not in numbers and column.dtype != pl.String:
                    raise InputError(f"{path}: {table.title(at)} holds {column.dtype}: store it as numbers")
                floats = column.cast(pl.Float64, strict=False)
                for row in (floats.is_null() & column.is_not_null()).arg_true().head(1):
                    raise table.bad_cell(done + row + 1, at, f"{column[row]!r:.40} is not a number: correct it")
                frame.replace_column(at + 1, floats)
            yield frame
            done += len(frame)

    numbers = {
        position: column.cast(pl.Float64, strict=False).to_numpy()
        for position, column in enumerate(sample)
        if column.dtype.is_numeric()
        or column.dtype in (pl.Boolean, pl.Null)
        or (column.dtype == pl.String and 2 * column.cast(pl.Float64, strict=False).count() > column.count())
    }
    # pandas numbers the columns of a bare array.
    named = names is not None and list(names) != sample.columns
    names = names if names and named else made_up_names(sample.width)
    table = Table(path, tuple(names), named, sample, numbers, batches, rows)
    return table


def _fi2010(path: Path, head: bytes) -> Table | None:
    """FI-2010 is 149 lines of numbers between spaces, with one sample per column."""
    if not re.fullmatch(rb"[-+.\deE]+( +[-+.\deE]+)+", head.partition(b"\n")[0].strip().replace(b"\t", b" ")):
        return None
    lines: list[np.ndarray] = []
    with io.TextIOWrapper(open_bytes(path), errors="replace") as file:
        for line in filter(str.strip, file):
            if len(lines) == FI2010_WIDTH:
                return None
            try:
                lines.append(np.array(line.split(), dtype=np.float32))
            except ValueError as error:
                if len(lines) and len(lines[0]) > FI2010_WIDTH:  # too wide to be a table with a row per tick
                    raise InputError(f"{path}, line {len(lines) + 1}: {error}: correct that cell") from None
                return None
    if len(lines) < FI2010_WIDTH or not np.isin(lines[-1], (1, 2, 3)).all():
        return None
    if len({len(line) for line in lines}) > 1:
        raise EOFError("its lines differ in length")
    return replace(_array_table(path, np.stack(lines).T), row_word="sample")
