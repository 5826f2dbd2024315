"""Recordings by a real writer process."""

import os
import signal

import numpy as np
import polars as pl
import pytest

import ticktrim
from testkit.disk import fill, small_disk
from testkit.harness import serving, wait_until
from testkit.models import FEATURES, WINDOW, lstm
from testkit.talk import random_rows
from testkit.traffic import command
from ticktrim.engine.model import Model
from ticktrim.market.read import read
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.recording import recorder
from ticktrim.runtime.recording.recorder import Recorder
from ticktrim.runtime.recording.records import Destination
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.system.cores import share_cores

ROWS = random_rows(4000, FEATURES)
SIGNAL = ["signal_down", "signal_flat", "signal_up"]


def recording(folder, most_bytes):
    model = warmed(lstm(), "lstm")
    return Runtime(
        model, Limits(), recorder=Recorder(Destination(folder, most_bytes), model.signature, share_cores(None))
    )


def push_all(runtime, symbol, rows):
    for row in map(np.ndarray.tobytes, rows):
        runtime.record(symbol, row, runtime.push(symbol, row, False, 0, 0))


def reproduced(folder):
    """Reads each file as data, streams it again, and checks the recorded signals to the bit. Returns their number."""
    model, count = Model(lstm(), "lstm"), 0
    for file in folder.glob("ticks-*.parquet"):
        table = pl.read_parquet(file).drop_nulls(SIGNAL)
        ticks, again = read(file).for_model(model.signature), {}
        for _, start, stop in ticks.runs:
            stream = model.stream()
            for row in ticks.rows[start:stop]:
                again.setdefault(row.tobytes(), []).append(np.asarray(stream.push(row)).tobytes())
        for row, wanted in zip(table.select(r"^f\d$").to_numpy(), table.select(SIGNAL).to_numpy(), strict=True):
            assert wanted.tobytes() in again[row.tobytes()]
        count += len(table)
    return count


def test_a_killed_servers_recording_has_every_answer_and_reads_as_data(tmp_path):
    (tmp_path / "lstm.onnx").write_bytes(lstm())
    folder, answers = tmp_path / "record", []
    with serving(tmp_path / "lstm.onnx", "--record", folder, "--max-age", "1ns") as served:
        with ticktrim.Client(served.address) as one, ticktrim.Client(served.address) as other:
            other.prime("ES", ROWS[100:120], sequence=1)
            for at in range(30):
                if at == 15:
                    one.reset("ES")
                answers += [one.push("ES", ROWS[at]), other.push("ES", ROWS[120 + at], sequence=at + 2 + (at > 20))]
        beats = served.metric("ticktrim_loop_lag_seconds_count")
        wait_until(lambda: served.metric("ticktrim_loop_lag_seconds_count") > beats + 1)
        served.process.kill()
    table = (
        pl.read_parquet(wait_until(lambda: list(folder.glob("*.parquet")))).drop_nulls("version").sort("answered_ns")
    )
    assert table["version"].to_list() == [answer.version for answer in answers]
    assert table["flags"].to_list() == ["gap,stale" if answer.gap else "stale" for answer in answers]
    signals = [np.full(3, np.nan) if answer.signal is None else answer.signal for answer in answers]
    np.testing.assert_array_equal(table.select(SIGNAL).to_numpy(), signals)
    assert reproduced(folder) == 30 + 2 * (15 - WINDOW + 1)

    done = command("score", tmp_path / "lstm.onnx", folder / "*.parquet", "--out", tmp_path / "again.parquet")
    assert done.returncode == 0, done.stderr
    again = pl.read_parquet(tmp_path / "again.parquet")[:, -3:]
    np.testing.assert_array_equal(again.to_numpy(), pl.read_parquet(folder / "*.parquet").select(SIGNAL).to_numpy())


def test_the_oldest_files_make_room_and_each_of_the_rest_stands_alone(tmp_path):
    (tmp_path / "mine.parquet").write_bytes(bytes(100_000))
    runtime = recording(tmp_path, most_bytes=80_000)
    push_all(runtime, runtime.open_symbol("ES"), ROWS)
    runtime.recorder.close()
    files = sorted(tmp_path.glob("ticks-*"))
    assert len(files) > 2 and sum(file.stat().st_size for file in files) <= 80_000
    assert pl.read_parquet(files[-1])["f0"][-1] == ROWS[-1, 0] and (tmp_path / "mine.parquet").exists()
    assert 0 < reproduced(tmp_path) < len(ROWS) / 2


def test_a_stalled_writer_costs_ticks_that_are_counted_and_no_window_spans_them(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_PENDING_BYTES", 50_000)
    runtime = recording(tmp_path, most_bytes=10**8)
    symbol = runtime.open_symbol("ES")
    push_all(runtime, symbol, ROWS[:3900])  # with no turn between ticks, nothing is sent
    dropped = runtime.recorder.dropped
    runtime.recorder.flush()
    push_all(runtime, symbol, ROWS[3900:])
    runtime.recorder.close()
    assert dropped == runtime.recorder.dropped > 0
    assert reproduced(tmp_path) == len(ROWS) - dropped - (WINDOW - 1)


@pytest.mark.parametrize("fault", ["a full disk", "a dead writer"])
def test_ticks_that_never_reach_the_disk_are_counted(fault):
    with small_disk() as disk:
        runtime = recording(disk, most_bytes=80_000)
        if fault == "a full disk":
            fill(disk)
        else:
            os.kill(runtime.recorder.writer_pid, signal.SIGKILL)
        symbol = runtime.open_symbol("ES")

        def dropped():
            push_all(runtime, symbol, ROWS[:100])
            runtime.recorder.flush()
            return runtime.recorder.dropped

        wait_until(dropped)
        runtime.recorder.close()
        assert runtime.recorder.written == 0 and {path.name for path in disk.iterdir()} <= {"filler"}
