"""The Parquet file of signals, which appears whole or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from ticktrim.backtest.scorer import Scored
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.flags import FLAGS, flag_names
from ticktrim.graph.columns import signal_columns

_FLAG_TEXTS = pl.Series([flag_names(flags) for flags in range(sum(FLAGS.values()) + 1)])


def as_frame(scored: Scored, model: Model) -> pl.DataFrame:
    """A row for each of the file's, in its order."""
    ticks = scored.ticks
    series = np.arange(len(ticks.series)).repeat([run.stop - run.start for run in ticks.series])
    times_ns = pl.repeat(None, len(ticks), eager=True) if ticks.times_ns is None else pl.Series(ticks.times_ns)
    columns = {
        "symbol": pl.Series([run.symbol for run in ticks.series]).gather(series),
        "time": times_ns.cast(pl.Datetime("ns")),
        "version": pl.repeat(model.version, len(ticks), eager=True),
        "flags": _FLAG_TEXTS.gather(scored.flags),
    }
    signals = scored.signals.reshape(len(ticks), -1)
    for name, values in zip(signal_columns(model.signature), signals.T, strict=True):
        while name in columns:
            name = f"signal_{name}"
        columns[name] = pl.Series(values, nan_to_null=True)
    frame = pl.DataFrame(columns)
    return frame if ticks.file_order is None else frame[ticks.file_order]


@contextmanager
def writing(path: Path) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Gives a function that adds rows. They wait on disk beside `path`, so that memory does not grow with them."""
    try:
        staging = tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): choose another --out") from None
    with staging:
        parts: list[Path] = []

        def add(frame: pl.DataFrame) -> None:
            parts.append(Path(staging.name, f"{len(parts)}.parquet"))
            with _errors_named(path):
                frame.write_parquet(parts[-1])

        yield add
        whole = parts[0]
        with _errors_named(path):
            if len(parts) > 1:
                whole = Path(staging.name, "whole.parquet")
                pl.scan_parquet(parts, glob=False, hive_partitioning=False).sink_parquet(whole)
            with open(whole, "rb") as file:
                os.fsync(file.fileno())
            whole.replace(path)


@contextmanager
def _errors_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"cannot write {path} ({error}): free some space, or choose another --out") from None
