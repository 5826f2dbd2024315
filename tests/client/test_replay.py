import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from testkit.harness import wait_until
from tests.client.tiny import BREAK_S, MODEL, ROWS, T, assert_same, expected, frozen, kill
from ticktrim import InputError
from ticktrim.bundle.manifest import version_of
from ticktrim.client.replay import replay

RUNS = [("A", 0, 50), ("A", 50, 53), ("A", 53, 100), ("B", 100, 180)]


def by_run(runs):
    return np.concatenate([expected(ROWS[start:stop]) for _, start, stop in runs])


@pytest.mark.parametrize("calls", ["stream", "window"])
def test_no_window_crosses_a_break_or_a_symbol(server, calls):
    result, wanted = replay(server.address, ROWS, runs=RUNS, calls=calls, rate_hz=5000, timeout_s=60), by_run(RUNS)
    assert_same(result.signals, wanted[result.rows])
    assert sorted(result.rows[result.has_signal]) == np.flatnonzero(~np.isnan(wanted[:, 0])).tolist()
    since_sent_us = result.round_trip_us - result.lateness_us
    assert (since_sent_us > 0).all()
    assert (since_sent_us > result.tick_latency_us).mean() > 0.5  # one that is read with others may be dated early
    assert (result.lateness_us >= 0).all()
    summary = result.summary()
    assert summary["signals"] + summary["warming_up"] == summary["ticks"] and not summary["errors"]


def test_symbols_count_and_duration_bound_the_load(server):
    result = replay(server.address, ROWS, symbols=4, count=100, rate_hz=5000, timeout_s=60)
    assert result.rows[:5].tolist() == [0, 500, 1000, 1500, 1]
    assert len(result.rows) == 100
    assert_same(result.signals, by_run([("", start, start + 500) for start in range(0, 2000, 500)])[result.rows])
    assert 0.09 < replay(server.address, ROWS, duration_s=0.1, timeout_s=60).due_s[-1] < 0.1


def test_recorded_timing_keeps_the_gaps_but_not_the_night(server):
    times_ns = np.array([0, 10, 30, 10**8, 10**8 + 40]) * 10**6
    runs = [("A", 0, 3), ("A", 3, 5)]
    result = replay(server.address, ROWS[:5], runs=runs, times_ns=times_ns, rate_hz=None, speed=10, timeout_s=60)
    np.testing.assert_allclose(result.due_s, [0, 0.001, 0.003, 0.103, 0.107], atol=1e-8)


def test_a_stall_is_charged_to_every_tick_that_was_due_during_it(server):
    before = server.metric("ticktrim_ticks_total")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(replay, server.address, ROWS, rate_hz=700, timeout_s=60)
        wait_until(lambda: server.metric("ticktrim_ticks_total") > before)
        with frozen(server):
            time.sleep(0.4)
    result = running.result()
    delayed = result.round_trip_us > 200_000
    assert delayed.sum() > 80  # a closed loop would show one
    assert np.median(result.lateness_us[delayed]) < np.median(result.round_trip_us[delayed])


def test_killing_one_of_two_replicas_mid_replay_changes_no_signal(server, start):
    doomed = start()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(replay, [doomed.address, server.address], ROWS, symbols=4, rate_hz=700, timeout_s=60)
        wait_until(lambda: doomed.metric("ticktrim_ticks_total") > 10 * T)
        kill(doomed)
    result = running.result()
    assert (result.summary()["failovers"], len(result.rows)) == (1, len(ROWS))
    assert_same(result.signals, by_run([("", start, start + 500) for start in range(0, 2000, 500)])[result.rows])


def test_losing_the_only_replica_ends_in_an_error(start):
    doomed = start()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(replay, doomed.address, ROWS, rate_hz=100, timeout_s=1)
        wait_until(lambda: doomed.metric("ticktrim_ticks_total"))
        kill(doomed)
    with pytest.raises(TimeoutError, match="no reply after"):
        running.result()


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (ROWS, {"rate_hz": 0}, "rate"),
        (ROWS, {"rate_hz": None}, "no times"),
        (ROWS[:, :3], {}, "shape"),
        (ROWS, {"runs": [("", 0, 9)]}, "symbol"),
        (ROWS[:0], {}, "no ticks"),
        (ROWS[:3], {"calls": "window"}, "fills a window"),
    ],
)
def test_mistakes_are_named(server, rows, options, words):
    with pytest.raises(InputError, match=words):
        replay(server.address, rows, timeout_s=60, **options)


def test_the_command_matches_columns_by_name_honours_breaks_and_saves_signals(server, tmp_path):
    seconds = np.arange(60) + (np.arange(60) >= 30) * 2 * BREAK_S
    columns = {f"f{i}": ROWS[:60, i] for i in (2, 0, 3, 1)}
    pl.DataFrame({"timestamp": (1_700_000_000 + seconds) * 10**9, **columns}).write_parquet(tmp_path / "in.parquet")
    command = [sys.executable, "-m", "ticktrim", "replay", tmp_path / "in.parquet", "--target", server.address]
    command += ["--timeout", "60s"]

    def run(*options):
        return subprocess.run([*command, *options], capture_output=True, text=True)

    summary = json.loads(run("--json", "--save", tmp_path / "out.csv").stdout)
    assert (summary["ticks"], summary["signals"]) == (60, 2 * (30 - T + 1))
    saved = pl.read_csv(tmp_path / "out.csv").select("signal_down", "signal_flat", "signal_up").to_numpy()
    assert_same(saved, by_run([("", 0, 30), ("", 30, 60)]))
    assert pl.read_csv(tmp_path / "out.csv")["version"].to_list()[T - 2 : T] == [None, version_of(MODEL)]
    assert "round trip" in run("--timing", "recorded", "--speed", "1000").stdout
    refused = run("--save", tmp_path / "in.parquet")
    assert refused.returncode == 2 and "name a new" in refused.stderr
