"""Reading against polars' own time, and the peak memory of train and compress on ten million rows.

python -m benchmarks.reading [--rows N] [--large-rows N] [--only speed|memory]
"""

import argparse
import gzip
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.publish import publish, real_data, table
from ticktrim.market.read import read
from ticktrim.market.simulate import simulate

LEVELS = 10
ROUNDS = 7


def book(rows: int, seed: int = 0) -> pl.DataFrame:
    ticks = simulate(rows, seed, LEVELS)
    frame = pl.DataFrame(ticks.rows, schema=list(ticks.names))
    frame = frame.with_columns(pl.col("^.*_size_.*$").cast(pl.Int64))
    return frame.select(pl.Series("time", ticks.times_ns), pl.all())


def cases(folder: Path, rows: int) -> Iterator[tuple[str, Path, Callable[[Path], pl.DataFrame]]]:
    frame = book(rows)
    frame.write_parquet(path := folder / "book.parquet")
    yield "simulated book, Parquet", path, pl.read_parquet
    frame.write_csv(path := folder / "book.csv")
    yield "simulated book, CSV", path, pl.read_csv
    with gzip.open(path := folder / "book.csv.gz", "wb", compresslevel=1) as file:
        frame.write_csv(file)
    yield "simulated book, gzipped CSV", path, pl.read_csv
    lobster = frame.drop("time").with_columns((pl.col(pl.Float64) * 1e4).round().cast(pl.Int64))
    lobster.write_csv(path := folder / "SIM_2024-01-02_34200000_57600000_orderbook_10.csv", include_header=False)
    yield "simulated book, LOBSTER", path, partial(pl.read_csv, has_header=False)
    features = pl.DataFrame(np.random.default_rng(0).standard_normal((rows, 4 * LEVELS), np.float32))
    features.rename(lambda name: name.replace("column_", "f")).write_parquet(path := folder / "features.parquet")
    yield "random features, Parquet", path, pl.read_parquet
    market = real_data() / "market"
    yield "CME gold, Parquet", market / "cme/gold_2023-05-01.parquet", pl.read_parquet
    yield "Databento AAPL, CSV", market / "databento/AAPL_mbp-10.csv", partial(pl.read_csv, try_parse_dates=True)


def speed(folder: Path, rows: int) -> None:
    lines = []
    for name, path, polars in cases(folder, rows):
        contenders = (
            read,
            polars,
            lambda path, polars=polars: polars(path).select(pl.selectors.numeric()).to_numpy(order="c"),
        )
        rounds = [[seconds(partial(contender, path)) for contender in contenders] for _ in range(ROUNDS)]
        ours, frame, array = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = f"{ours / frame:.2f}×"
        lines.append([name, f"{len(read(path)):,}", f"{ours:.1f}", f"{frame:.1f}", ratio, f"{array:.1f}"])
    header = ["file", "rows", "ticktrim, ms", "polars, ms", "ratio", "polars to rows, ms"]
    publish("benchmarks.md", "reading", table(header, lines))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_large(path: Path, rows: int) -> None:
    """One file, with a simulated day of up to a million rows after another."""
    days = []
    for day, start in enumerate(range(0, rows, 1_000_000)):
        frame = book(min(1_000_000, rows - start), seed=day).with_columns(pl.col("time") + day * 86_400 * 10**9)
        frame.write_parquet(part := path.with_name(f"day{day}.parquet"))
        days.append(part)
    pl.scan_parquet(days).sink_parquet(path)


def memory(folder: Path, rows: int) -> None:
    data, model = folder / "large.parquet", folder / "model.onnx"
    write_large(data, rows)
    commands = {
        "inspect": [data],
        "train": [data, "--arch", "mlp", "--out", model],
        "compress": [model, "--data", data, "--calls", "window", "--speedup", "2", "--out", folder / "bundle"],
    }
    lines = []
    for command, arguments in commands.items():
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "ticktrim", command, *arguments])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"ticktrim {command} failed")
        peak_gb = usage.ru_maxrss * 1024 / 1e9
        lines.append([f"`{command}`", f"{rows:,}", f"{peak_gb:.1f}", f"{time.perf_counter() - start:.0f}"])
    publish("benchmarks.md", "memory", table(["command", "rows", "peak GB", "seconds"], lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--large-rows", type=int, default=10_000_000)
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "memory":
            speed(Path(scratch), options.rows)
        if options.only != "speed":
            memory(Path(scratch), options.large_rows)
