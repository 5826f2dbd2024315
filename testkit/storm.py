"""The soak with faults: kills, swaps, bursts and a full disk at random moments, and every signal checked."""

import asyncio
import itertools
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl

from testkit import bundles
from testkit.disk import fill, small_disk
from testkit.harness import serving
from testkit.models import lstm
from testkit.talk import expected, random_rows, same
from ticktrim import AsyncClient
from ticktrim.bundle.manifest import version_of
from ticktrim.control import pins
from ticktrim.control.state import StateFolder
from ticktrim.flags import gap_lasts
from ticktrim.runtime.limits import Limits

WINDOW, FEATURES = 24, 4  # long enough that rebuilds are lazy
PERIOD = 211  # each symbol's rows repeat after this many, so that every signal is known beforehand
GAP_EVERY = 97  # each symbol skips a sequence number this often
SYMBOLS = 20
BURST_TICKS = 1500
PAUSE_S = 0.002
FAULTS = ("kill", "swap", "burst", "disk")
MODELS = [lstm(seed, units, WINDOW, FEATURES) for seed, units in enumerate((24, 16, 8))]
ROWS = random_rows(PERIOD, FEATURES)


class _Replica:
    """A recording server that keeps its address and its state through a kill."""

    def __init__(self, folder, disk, name, env):
        self.address = f"unix:{folder / name}"
        self.state = disk / f"{name}-state"
        self._options = ["--listen", self.address, "--state", self.state, "--reprune", "off"]
        self._options += ["--record", disk / f"{name}-record", "--record-mb", 1]
        self._bundle, self._env, self._stack = folder / "bundle", env, ExitStack()

    def start(self):
        self._served = self._stack.enter_context(serving(self._bundle, *self._options, env=self._env))

    def kill(self):
        self._served.process.kill()
        self.stop()

    def stop(self):
        self._stack.close()


def storm(transport, rounds, seed=0):
    """Each round has every kind of fault once, in a random order. Returns counts of what happened and went wrong."""
    signals = {
        version_of(model): expected(model, np.concatenate([ROWS[1 - WINDOW :], ROWS]), WINDOW) for model in MODELS
    }
    counts, burst = Counter(), threading.Event()
    with tempfile.TemporaryDirectory() as folder, small_disk("8m") as disk, ExitStack() as stack:
        bundles.write_ladder(Path(folder, "bundle"), MODELS)
        replicas = [_Replica(Path(folder), disk, name, {"TICKTRIM_TRANSPORT": transport}) for name in "ab"]
        for replica in replicas:
            stack.callback(replica.stop)
            replica.start()

        def cause_faults():
            random = np.random.default_rng(seed)
            versions = itertools.cycle(reversed(signals))
            for fault in itertools.chain.from_iterable(random.permutation(FAULTS) for _ in range(rounds)):
                time.sleep(random.uniform(0.05, 0.5))
                counts[str(fault)] += 1
                if fault == "kill":
                    victim = replicas[random.integers(len(replicas))]
                    victim.kill()
                    victim.start()
                elif fault == "swap":
                    version = next(versions)
                    burst.set()  # so that the swap meets a backlog
                    for replica in replicas:
                        pins.set_pin(StateFolder(replica.state), version)
                elif fault == "burst":
                    burst.set()
                elif (disk / "filler").exists():
                    (disk / "filler").unlink()
                else:
                    fill(disk)
            time.sleep(0.5)

        asyncio.run(_trade([replica.address for replica in replicas], signals, cause_faults, burst, counts))
        stack.close()
        for file in disk.glob("*-record/*.parquet"):
            _check_recording(pl.read_parquet(file), signals, counts)
    return counts


async def _trade(addresses, signals, cause_faults, burst, counts):
    versions = set()

    async def tick(client, number):
        turn, symbol = divmod(number, SYMBOLS)
        row = (turn + symbol) % PERIOD
        counts["ticks"] += 1
        try:
            answer = await client.push(f"S{symbol}", ROWS[row], sequence=1 + turn + turn // GAP_EVERY)
        except TimeoutError:
            counts["lost"] += 1
            return
        versions.add(answer.version)
        if answer.expired or turn < WINDOW - 1:
            counts["wrong"] += answer.signal is not None
        else:
            counts["wrong"] += not same(answer.signal, signals[answer.version][row])
        has_gap = turn >= GAP_EVERY and turn % GAP_EVERY < gap_lasts(WINDOW)
        counts["wrong flags"] += answer.gap != has_gap or answer.restarted or answer.out_of_range
        counts["late without a flag"] += answer.latency_us > 1e6 * Limits.max_age_s and not answer.stale
        counts["stale"] += answer.stale
        counts["expired"] += answer.expired

    async with AsyncClient(addresses, spread=True, deadline_s=0.05, timeout_s=60, failover_s=30) as client:
        faults = asyncio.create_task(asyncio.to_thread(cause_faults))
        numbers = itertools.count()
        while not faults.done():
            size = BURST_TICKS if burst.is_set() else 2
            if size == BURST_TICKS:
                burst.clear()
            await asyncio.gather(*(tick(client, next(numbers)) for _ in range(size)), asyncio.sleep(PAUSE_S))
        await faults
    counts["versions"] = len(versions)


def _check_recording(table, signals, counts):
    """A row's first value tells its place in the period."""
    place = {value: at for at, value in enumerate(ROWS[:, 0].tolist())}
    answered = table.drop_nulls("signal_up").select("version", "f0", "signal_down", "signal_flat", "signal_up")
    counts["recorded"] += len(answered)
    counts["wrong"] += sum(not same(signal, signals[version][place[f0]]) for version, f0, *signal in answered.rows())
