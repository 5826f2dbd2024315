"""A recording's Parquet files, and the bound on their size."""

import io
import json
import logging
import math
import os
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import polars as pl

from ticktrim.flags import FLAGS, flag_names
from ticktrim.graph.signature import Signature
from ticktrim.runtime.recording.records import Destination
from ticktrim.runtime.recording.writer import Stretch

log = logging.getLogger("ticktrim")

_OWN_FILES = "ticks-????????T??????.??????Z.parquet"  # nothing else in the folder is counted or deleted
_FLAG_NAMES = pl.Series([flag_names(flags) for flags in range(sum(FLAGS.values()) + 1)])


class Folder:
    """Holds the newest files that fit in its bound. A file appears whole or not at all."""

    def __init__(self, destination: Destination, signature: Signature) -> None:
        self._path = destination.folder
        self._most_bytes = destination.most_bytes
        self._signature = signature

    def save(self, stretches: list[Stretch]) -> bool:
        """Returns whether the file was written."""
        content = _parquet(stretches, self._signature)
        path = self._path / f"ticks-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z.parquet"
        partial = self._path / f".partial-{os.getpid()}"
        try:
            if len(content) > self._most_bytes:
                raise OSError("one file is larger than --record-mb")
            self._make_room(len(content))
            partial.write_bytes(content)
            partial.rename(path)
        except OSError as error:
            log.warning("ticks were dropped from the recording: %s", error)
            with suppress(OSError):
                partial.unlink()
            return False
        return True

    def _make_room(self, needed_bytes: int) -> None:
        room_bytes = self._most_bytes - needed_bytes
        for path in sorted(self._path.glob(_OWN_FILES), reverse=True):
            with suppress(FileNotFoundError):  # someone has just moved it to an archive
                room_bytes -= path.stat().st_size
                if room_bytes < 0:
                    path.unlink()


def _parquet(stretches: list[Stretch], signature: Signature) -> bytes:
    """The file's metadata tells the reader what each column is, so nothing is guessed from a name."""
    rows = [row for stretch in stretches for row in stretch.rows]
    stretch_of = np.repeat(np.arange(len(stretches)), [len(stretch.rows) for stretch in stretches])
    inputs = signature.meaning.inputs or [f"f{column}" for column in range(signature.features)]
    columns: dict[str, pl.Series] = {}
    roles: dict[str, str] = {}

    def add(name: str, values: pl.Series, role: str = "ignore") -> None:
        while role != "feature" and name in inputs:
            name += "_"
        columns[name] = values
        roles[name] = role

    add("symbol", pl.Series([stretch.symbol for stretch in stretches]).gather(stretch_of), "symbol")
    add("run", pl.Series([stretch.run for stretch in stretches]).gather(stretch_of), "run")
    times_ns = pl.Series([row.event_time_ns or None for row in rows], dtype=pl.Int64)
    add("time_ns", times_ns, "ignore" if times_ns.has_nulls() else "time_ns")
    add("answered_ns", pl.Series([row.answered_ns for row in rows], dtype=pl.Int64))
    add("sequence", pl.Series([row.sequence or None for row in rows], dtype=pl.UInt64))
    add("version", pl.Series([row.version for row in rows], dtype=pl.String))
    add("flags", _FLAG_NAMES.gather([row.flags for row in rows]))

    size = math.prod(signature.signal_shape)
    no_signal = np.full(size, np.nan, np.float32).tobytes()
    signals = np.frombuffer(b"".join(row.signal or no_signal for row in rows), np.float32).reshape(-1, size)
    for output, column in zip(signature.meaning.outputs or range(size), signals.T, strict=True):
        add(f"signal_{output}", pl.Series(column, nan_to_null=True))
    ticks = np.frombuffer(b"".join(row.values for row in rows), signature.dtype).reshape(len(rows), -1)
    for name, column in zip(inputs, ticks.T, strict=True):
        add(name, pl.Series(column), "feature")

    content = io.BytesIO()
    pl.DataFrame(columns).write_parquet(content, metadata={"ticktrim.columns": json.dumps(roles)})
    return content.getvalue()
