"""Opens a file as a Table. The format is told from the content, never from the file's name."""

import io
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import databento_dbn as dbn
import msgspec
import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.dbn import dbn_frames
from ticktrim.market.layouts import FI2010_WIDTH
from ticktrim.market.table import BATCH_ROWS, ROW, SAMPLE_ROWS, Frames, Table, made_up_names, open_bytes, zstd
from ticktrim.market.text import text_table

COLUMNS_METADATA = "ticktrim.columns"  # a Parquet file's own --columns, as a JSON object
_HEAD_BYTES = 1 << 12
_LEVEL_LISTS = re.compile(r"bid|ask|offer|level", re.IGNORECASE)
_ENVELOPES = "^(hd|data)$"  # around the fields of Databento's and the exchanges' JSON
_DAMAGE = (msgspec.DecodeError, pl.exceptions.PolarsError, dbn.DBNError, OSError, zstd.ZstdError, zlib.error, EOFError)
_NOT_READ = {
    b"PK\x03\x04": "a zip archive, an Excel workbook or an .npz: unpack it, or save it as CSV or .npy",
    b"\xd0\xcf\x11\xe0": "an Excel workbook: save it as CSV",
    b"7z\xbc\xaf": "a 7z archive: unpack it",
}


@contextmanager
def open_table(path: Path, encoding: str | None = None) -> Iterator[Table]:
    """Damage that a library finds later, while the batches are read, is reported here too."""
    try:
        with ExitStack() as cleanup:
            yield _open(path, encoding, cleanup)
    except (UnicodeError, *_DAMAGE) as error:
        if getattr(error, "errno", None):
            raise  # from the system: the file's content is not at fault
        cause = str(error).partition("\n")[0][:200]
        if isinstance(error, UnicodeError) or "utf-8" in cause.lower():
            raise InputError(
                f"{path} is not {encoding or 'UTF-8'} text, nor Parquet, Arrow, DBN or .npy: "
                "name its encoding, as in --encoding cp1252, gbk or utf-16"
            ) from None
        raise InputError(f"{path} is damaged or cut short ({cause}): export or download it again") from None


def _open(path: Path, encoding: str | None, cleanup: ExitStack) -> Table:
    head = _head(path)
    for magic, kind in _NOT_READ.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {kind}")
    if head.startswith(b"PAR1"):
        source = _plain(path, cleanup)
        stated = msgspec.json.decode(pl.read_parquet_metadata(source).get(COLUMNS_METADATA, "{}"), type=dict[str, str])
        table = _lazy_table(path, pl.scan_parquet(source, glob=False, hive_partitioning=False))
        return replace(table, stated_columns=stated)
    if head.startswith(b"ARROW1"):
        return _lazy_table(path, pl.scan_ipc(_plain(path, cleanup), glob=False, hive_partitioning=False))
    if head.startswith(b"\xff\xff\xff\xff"):
        return _lazy_table(path, pl.read_ipc_stream(_plain(path, cleanup)).lazy())
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(path, _plain(path, cleanup))
    if head.startswith(b"DBN") and head[3:4] < b"\t":  # the fourth byte is the version
        return _typed_table(path, *dbn_frames(path, cleanup.enter_context(open_bytes(path))))
    source = _plain(path, cleanup, encoding) if encoding else path
    head = _head(source)
    if b"\0" in head:
        raise UnicodeError
    if re.match(rb"(\[\s*)?{", head):
        read_json = pl.read_ndjson if head.startswith(b"{") else pl.read_json
        return _lazy_table(path, read_json(_plain(source, cleanup).read_bytes(), infer_schema_length=None).lazy())
    return _fi2010(path, source, head) or text_table(path, source)


def _head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


def _plain(path: Path, cleanup: ExitStack, encoding: str | None = None) -> Path:
    """A file with the same content that is not packed, and is UTF-8 where `encoding` says what it was."""
    with open_bytes(path) as file:
        if isinstance(file, io.BufferedReader) and not encoding:
            return path.absolute()
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ticktrim-"))) / "data"
        with copy.open("wb") as out:
            out.writelines(map(str.encode, io.TextIOWrapper(file, encoding)) if encoding else file)
    return copy


def _lazy_table(path: Path, scan: pl.LazyFrame) -> Table:
    """Levels that are held as lists become a column each, such as bids[0].price."""
    scan = scan.unnest(pl.selectors.struct() & pl.selectors.matches(_ENVELOPES))
    columns: dict[str, pl.Expr] = {}
    for at, (name, dtype) in enumerate(scan.collect_schema().items()):
        columns |= _flattened(scan, pl.nth(at), name, dtype) if _LEVEL_LISTS.search(name) else {name: pl.nth(at)}
    flat = scan.select(column.alias(str(at)) for at, column in enumerate(columns.values()))
    return _typed_table(path, list(columns), iter(flat.collect_batches()))


def _flattened(scan: pl.LazyFrame, column: pl.Expr, name: str, dtype: object) -> dict[str, pl.Expr]:
    if isinstance(dtype, pl.Struct):
        return {f"{name}.{field.name}": column.struct.field(field.name) for field in dtype.fields}
    if not isinstance(dtype, pl.List | pl.Array):
        return {name: column}
    items = column.cast(pl.List(dtype.inner)).list
    if name.endswith("]"):  # one level: its price, its size, and perhaps counts
        return {f"{name}.{field}": items.get(at, null_on_oob=True) for at, field in enumerate(("price", "size"))}
    columns: dict[str, pl.Expr] = {}
    for level in range(scan.select(items.len().max()).collect().item() or 0):
        columns |= _flattened(scan, items.get(level, null_on_oob=True), f"{name}[{level}]", dtype.inner)
    return columns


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

    return _typed_table(path, names, map(frame, range(0, len(array), BATCH_ROWS)))


def _typed_table(path: Path, names: Sequence[str] | None, frames: Frames) -> Table:
    """The first frame gives the sample too, so nothing is decoded twice."""
    first = next(frames, pl.DataFrame())
    sample = first.head(SAMPLE_ROWS)
    sample.columns = [str(position) for position in range(sample.width)]

    def batches(numeric: Sequence[int], stored: Sequence[int]) -> Frames:
        row = 1
        for frame in chain([first], frames):
            frame.columns = sample.columns
            yield frame.with_row_index(ROW, row)
            row += len(frame)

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
    return Table(path, tuple(names), named, sample, numbers, batches)


def _fi2010(path: Path, source: Path, head: bytes) -> Table | None:
    """FI-2010 is 149 lines of numbers between spaces, with one sample per column."""
    if not re.fullmatch(rb"[-+.\deE]+(\s+[-+.\deE]+)+", head.partition(b"\n")[0].strip()):
        return None
    try:
        with open_bytes(source) as file:
            lines = np.loadtxt(filter(bytes.strip, file), np.float32, max_rows=FI2010_WIDTH + 1, ndmin=2)
    except ValueError as error:
        if b"\n" in head or b"\r" in head:
            return None  # narrow enough to be a table with a row per tick
        raise InputError(f"{path} is damaged or cut short ({error}): download it again") from None
    if len(lines) != FI2010_WIDTH or not np.isin(lines[-1], (1, 2, 3)).all():
        return None
    return replace(_array_table(path, lines.T), row_word="sample")
