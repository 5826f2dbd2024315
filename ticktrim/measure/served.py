"""Verdicts: tick latency in the real server, over gRPC, with ticks spaced as in life.

An engine alone in a quiet loop has a tail several times shorter than it has between gRPC's calls, so nothing less
than the server will do.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ticktrim.bundle.manifest import Latency
from ticktrim.client.outcome import Replay
from ticktrim.client.replay import replay
from ticktrim.compression.goal import EngineTimer, Measurement
from ticktrim.engine.model import Model
from ticktrim.errors import TicktrimError

VERDICT_TICKS = 2500
_ROUNDS = 5
_LONGEST_GAP_S = 0.02  # caches are as cold after this as they will get
_WARMING_GAP_S = 1e-4
_SETTLE_S = 0.08  # after a round, the server keeps that model warm for a while
_TICK_S = 0.002  # at low rates, a measurement sends fewer ticks rather than take longer than this for each


def replay_all(address: str, rows: np.ndarray, **options: Any) -> Replay:
    """`replay` takes Ctrl-C as the end of its run. Here it must end the command, not shorten a measurement."""
    sent = replay(address, rows, **options)
    if sent.rows[-1] != len(rows) - 1:
        raise KeyboardInterrupt
    return sent


class ServerTimer:
    def __init__(self, stopwatch: EngineTimer, server: "subprocess.Popen[bytes]") -> None:
        self.stopwatch, self.goal = stopwatch, stopwatch.goal
        self._server, self._folder = server, ""
        self._served: set[str] = set()
        self._overhead_us = 0.0  # the server's work per tick beyond the engine's, as the last verdict found it
        self._random = np.random.default_rng(0)

    def estimate(self, model: Model) -> float:
        """The goal's `excess`, measured in haste."""
        if self.goal.speedup is None:
            [(latency, load)] = self._measure([model], VERDICT_TICKS // 2)
            return self.goal.excess(Measurement(latency, latency, 1.0, load))
        speedup, work_us = self.stopwatch.speedup(model)
        unmeasured = Latency(0, 0, work_us)
        load = (work_us + self._overhead_us) * self.goal.rate_hz / 1e6
        return self.goal.excess(Measurement(unmeasured, unmeasured, speedup, load))

    def verdict(self, model: Model) -> Measurement:
        measured = self._measure(list(dict.fromkeys([self.stopwatch.dense, model])), VERDICT_TICKS)
        (dense, _), (latency, load) = measured[0], measured[-1]
        self._overhead_us = max(0.0, 1e6 * load / self.goal.rate_hz - latency.work_us)
        return Measurement(dense, latency, self.stopwatch.speedup(model)[0], load)

    def latencies(self, models: Sequence[Model], gaps_s: np.ndarray | None = None) -> list[Latency]:
        """At the goal's rate with Poisson arrivals, or at stretches of the recorded `gaps_s`."""
        return [latency for latency, _ in self._measure(models, VERDICT_TICKS // 2, gaps_s)]

    def _measure(
        self, models: Sequence[Model], ticks: int, gaps_s: np.ndarray | None = None
    ) -> list[tuple[Latency, float]]:
        """Each model's latency, and the share of a core that the server needs for it at the goal's rate.

        The models take turns over the same rounds, so that noise hits all alike. Each one's worst round is
        left out, so that one passing disturbance decides nothing.
        """
        addresses = [self._serve(model) for model in models]
        count = ticks // _ROUNDS
        rounds = []
        for _ in range(_ROUNDS):
            if gaps_s is None:
                gaps = self._random.exponential(1 / self.goal.rate_hz, count)
            else:
                gaps = gaps_s.take(self._random.integers(len(gaps_s)) + np.arange(count), mode="wrap")
            gaps = np.minimum(gaps, _LONGEST_GAP_S)
            gaps = gaps[: max(count // 8, np.searchsorted(np.cumsum(gaps), count * _TICK_S))]
            rounds.append([self._round(address, gaps) for address in addresses])
        results = []
        for model, own in zip(models, zip(*rounds, strict=True), strict=True):
            calmest = sorted((latencies_us for latencies_us, _ in own), key=lambda us: np.percentile(us, 99))[:-1]
            p50_us, p99_us = np.percentile(np.concatenate(calmest), [50, 99]).tolist()
            load = float(np.median([busy_s for _, busy_s in own])) * self.goal.rate_hz
            results.append((Latency(p50_us, p99_us, self.stopwatch.speedup(model, rounds=3)[1]), load))
        return results

    def _round(self, address: str, gaps_s: np.ndarray) -> tuple[np.ndarray, float]:
        """The tick latencies of a fresh symbol once its window is full, and the server's work per tick."""
        warming = [_WARMING_GAP_S] * (self.stopwatch.dense.signature.window - 1) + [_LONGEST_GAP_S]
        times_ns = (np.cumsum([*warming, *gaps_s]) * 1e9).astype(np.int64)
        start = self._random.integers(len(self.stopwatch.rows))
        rows = self.stopwatch.rows.take(start + np.arange(len(times_ns)), axis=0, mode="wrap")
        time.sleep(_SETTLE_S)
        before_s = self._ask()
        sent = replay_all(address, rows, times_ns=times_ns, rate_hz=None, calls=self.goal.calls, timeout_s=60)
        return sent.tick_latency_us[-len(gaps_s) :], (self._ask() - before_s) / len(sent.rows)

    def _serve(self, model: Model) -> str:
        self._folder = self._folder or self._answer()
        if model.version not in self._served:
            self._ask(model.onnx)
            self._served.add(model.version)
        return f"unix:{self._folder}/{model.version}"

    def _ask(self, onnx: bytes = b"") -> float:
        assert self._server.stdin
        with suppress(BrokenPipeError):  # then there is no answer either
            self._server.stdin.write(b"%d\n" % len(onnx) + onnx)
            self._server.stdin.flush()
        return float(self._answer())

    def _answer(self) -> str:
        assert self._server.stdout
        if not (line := self._server.stdout.readline()):
            raise TicktrimError("the server that times the models has stopped: see its message above")
        return os.fsdecode(line[:-1])


@contextmanager
def timing_server(stopwatch: EngineTimer) -> Iterator[ServerTimer]:
    """The server listens in a private folder. Both end with this process, however that ends."""
    command, pipe = [sys.executable, "-P", "-m", "ticktrim.server.rehearsal"], subprocess.PIPE
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    try:
        yield ServerTimer(stopwatch, server)
    finally:
        server.communicate()
