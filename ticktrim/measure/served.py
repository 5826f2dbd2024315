"""Tick latency in the real server, over gRPC, with ticks spaced as they are in service.

An engine alone in a quiet loop has a tail several times shorter than it has between gRPC's calls, so only the
server can say whether a model meets a budget.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrim.bundle.manifest import Latency
from ticktrim.client.outcome import Replay
from ticktrim.client.replay import replay
from ticktrim.engine.model import Model
from ticktrim.measure.engine import EngineTimer
from ticktrim.measure.server_process import TimedServer

MEASURED_TICKS = 2500  # for each model, over all rounds; a quick measurement sends half
_ROUNDS = 5
_LONGEST_GAP_S = 0.02  # caches are as cold after this as they will get
_FILLING_GAP_S = 1e-4  # between the ticks that only fill the first window
_SETTLE_S = 0.08  # after a round, the server keeps that model warm for a while
_TIME_PER_TICK_S = 0.002  # at low rates, a round sends fewer ticks rather than take longer than this for each
_MIN_SENT = 1 / 8  # but at least this fraction of them


def replay_all(address: str, rows: np.ndarray, **options: Any) -> Replay:
    """`replay` takes Ctrl-C as the end of its run. Here it must end the command, not shorten a measurement."""
    sent = replay(address, rows, **options)
    if sent.rows[-1] != len(rows) - 1:
        raise KeyboardInterrupt
    return sent


@dataclass(frozen=True)
class ServedTime:
    """What one model took in the server."""

    latency: Latency
    load: float  # the fraction of a core that serving it takes at the timer's rate


@dataclass(frozen=True, eq=False)
class _Round:
    latencies_us: np.ndarray
    busy_s: float  # the serving thread's work per tick


class ServerTimer:
    """Sends ticks to a server at `rate_hz`, and reads the tick latencies that it reports."""

    def __init__(self, server: TimedServer, engine: EngineTimer, rate_hz: float) -> None:
        self._server = server
        self._engine = engine
        self._rate_hz = rate_hz
        self._random = np.random.default_rng(0)

    def time(
        self, models: Sequence[Model], *, quick: bool = False, gaps_s: np.ndarray | None = None
    ) -> list[ServedTime]:
        """With Poisson arrivals, or with stretches of the recorded `gaps_s` between ticks.

        The models take turns over the same rounds, so that noise hits all alike.
        """
        ticks = MEASURED_TICKS // 2 if quick else MEASURED_TICKS
        rounds: list[list[_Round]] = [[] for _ in models]
        for _ in range(_ROUNDS):
            round_gaps_s = self._draw_gaps_s(ticks // _ROUNDS, gaps_s)
            for model, own_rounds in zip(models, rounds, strict=True):
                own_rounds.append(self._time_round(model, round_gaps_s))
        return [self._summarise(model, own_rounds) for model, own_rounds in zip(models, rounds, strict=True)]

    def _draw_gaps_s(self, count: int, recorded_s: np.ndarray | None) -> np.ndarray:
        if recorded_s is None:
            gaps_s = self._random.exponential(1 / self._rate_hz, count)
        else:
            gaps_s = self._random_stretch(recorded_s, count)
        gaps_s = np.minimum(gaps_s, _LONGEST_GAP_S)
        sent_in_time = int(np.searchsorted(np.cumsum(gaps_s), count * _TIME_PER_TICK_S))
        return gaps_s[: max(sent_in_time, int(count * _MIN_SENT))]

    def _time_round(self, model: Model, gaps_s: np.ndarray) -> _Round:
        """Replays a fresh symbol. Only the ticks after its first full window count."""
        filling_s = [_FILLING_GAP_S] * (model.signature.window - 1) + [_LONGEST_GAP_S]
        times_ns = (np.cumsum([*filling_s, *gaps_s]) * 1e9).astype(np.int64)
        rows = self._random_stretch(self._engine.rows, len(times_ns))
        self._server.serve(model)
        time.sleep(_SETTLE_S)
        busy_before_s = self._server.busy_s()
        sent = replay_all(
            self._server.address, rows, times_ns=times_ns, rate_hz=None, calls=self._engine.calls, timeout_s=60
        )
        busy_s = self._server.busy_s() - busy_before_s
        return _Round(sent.tick_latency_us[-len(gaps_s) :], busy_s / len(sent.rows))

    def _summarise(self, model: Model, rounds: Sequence[_Round]) -> ServedTime:
        """The round with the worst p99 is left out, so that one passing disturbance decides nothing."""
        by_p99 = sorted((each.latencies_us for each in rounds), key=lambda us: np.percentile(us, 99))
        p50_us, p99_us = np.percentile(np.concatenate(by_p99[:-1]), [50, 99]).tolist()
        load = float(np.median([each.busy_s for each in rounds])) * self._rate_hz
        return ServedTime(Latency(p50_us, p99_us, self._engine.work_us(model)), load)

    def _random_stretch(self, values: np.ndarray, count: int) -> np.ndarray:
        start = self._random.integers(len(values))
        return values.take(start + np.arange(count), axis=0, mode="wrap")
