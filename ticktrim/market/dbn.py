"""Databento's binary format, as frames with the columns of its CSV.

Databento's library decodes the header and describes the records, which numpy then reads in bulk: that is over
ten times quicker than having the library make an object or a line of text for each.
"""

import re
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import databento_dbn as dbn
import numpy as np
import polars as pl

from ticktrim.errors import InputError
from ticktrim.market.table import BATCH_ROWS
from ticktrim.market.times import DAY_NS

_RECORDS: dict[str, Any] = {
    "mbp-10": dbn.MBP10Msg,
    **dict.fromkeys(("mbp-1", "tbbo"), dbn.MBP1Msg),
    **dict.fromkeys(("bbo-1s", "bbo-1m"), dbn.BBOMsg),
    **dict.fromkeys(("cmbp-1", "tcbbo"), dbn.CMBP1Msg),
    **dict.fromkeys(("cbbo-1s", "cbbo-1m"), dbn.CBBOMsg),
}
_WANTED = re.compile(r"ts_recv|instrument_id|publisher_id|action|flags|(bid|ask)_(px|sz|pb)_\d+")


def dbn_frames(path: Path, file: BinaryIO) -> tuple[list[str], Iterator[pl.DataFrame]]:
    """The columns' names, and the records in batches."""
    prelude = file.read(8)  # 'DBN', the version and the header's length
    header = file.read(min(int.from_bytes(prelude[4:], "little"), 1 << 30))
    metadata = dbn.Metadata.decode(prelude + header)
    schema = str(metadata.schema or "mixed")
    if schema not in _RECORDS:
        kind = "MBO order events" if schema == "mbo" else f"{schema} records"
        raise InputError(f"{path} holds Databento {kind}, not book snapshots: export the MBP-10 or MBP-1 schema")
    fields = [*_RECORDS[schema]._dtypes, *([("ts_out", "u8")] if metadata.ts_out else [])]
    record = np.dtype(fields)
    names = [name for name, _ in fields if _WANTED.fullmatch(name)]
    symbols = _symbols(metadata)

    def frames() -> Iterator[pl.DataFrame]:
        while content := file.read(BATCH_ROWS // 8 * record.itemsize):  # few enough to stay in the cache
            if len(content) % record.itemsize:
                raise EOFError("its last record is incomplete")
            records = np.frombuffer(content, record)
            if (records["length"] != record.itemsize // 4).any():
                raise InputError(f"{path} mixes other records with its {schema}: export that schema alone")
            columns = [pl.Series(name, np.ascontiguousarray(records[name])) for name in names]
            yield pl.DataFrame([*columns, _symbol_column(records, symbols)])

    return [*names, "symbol"], frames()


def _symbols(metadata: dbn.Metadata) -> dict[str, list[tuple[date, date, str]]]:
    """By instrument id, which a venue may give to another symbol each day."""
    symbols: dict[str, list[tuple[date, date, str]]] = {}
    for symbol, intervals in metadata.mappings.items():
        for interval in intervals:
            symbols.setdefault(interval["symbol"], []).append((interval["start_date"], interval["end_date"], symbol))
    return symbols


def _symbol_column(records: np.ndarray, symbols: dict[str, list[tuple[date, date, str]]]) -> pl.Series:
    """The instrument's id where the header gives it no symbol."""
    keys, positions = np.unique(records["ts_recv"] // DAY_NS << 32 | records["instrument_id"], return_inverse=True)
    names = []
    for key in keys.tolist():
        day = date(1970, 1, 1) + timedelta(key >> 32)
        instrument = str(key % 2**32)
        mapped = (symbol for start, end, symbol in symbols.get(instrument, ()) if start <= day < end)
        names.append(next(mapped, instrument))
    return pl.Series("symbol", names).gather(positions)
