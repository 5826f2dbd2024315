"""The one latency probe: it drives the engine and scheduler that serve."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter

import numpy as np

from ticktrim.bundle.manifest import Calls, Latency
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.scheduler import Scheduler
from ticktrim.errors import InputError
from ticktrim.graph.runtime import denormals_off

ROUND_TICKS = 200  # enough for a p99, short enough that a noisy moment spoils few rounds
MIN_ROUNDS = 3
LONGEST_GAP_S = 0.02  # caches are as cold after this as they will get
HOT_ROUNDS = 3
HOT_ROUND_S = 0.001


class _Feed:
    """Gives one model its rows in order, over and over."""

    def __init__(self, model: Model, rows: np.ndarray, calls: Calls) -> None:
        window = model.signature.window
        if len(rows) < window:
            raise InputError(f"{len(rows)} rows are too few to time a model whose window is {window}")
        rows = np.ascontiguousarray(rows[: window + 4096], model.signature.dtype)
        self.scheduler = Scheduler()
        self.stream = model.stream() if calls == "stream" else None
        self._position = 0
        if self.stream is None:
            self._call = model.predict
            self._inputs = np.lib.stride_tricks.sliding_window_view(rows, window, axis=0).transpose(0, 2, 1)
        else:
            self.stream.prime(rows[:window])
            self.stream.prepare()
            self._call = self.stream.push  # type: ignore[assignment]
            self._inputs = np.roll(rows, -window, axis=0)
        for _ in range(3):
            self.answer_s()
            self.catch_up_s()

    def answer_s(self) -> float:
        self._position = (self._position + 1) % len(self._inputs)
        given = self._inputs[self._position]
        with suppress(SignalError):  # it takes as long as a good signal
            start = perf_counter()
            self._call(given)
        return perf_counter() - start

    def catch_up_s(self) -> float:
        if self.stream is None:
            return 0.0
        start = perf_counter()
        self.stream.prepare()
        return perf_counter() - start

    def spaced_round(self, gaps_s: np.ndarray) -> tuple[float, float, float]:
        """The p50, p99 and median work, in seconds, of ticks that arrive after these gaps."""
        latencies, works = np.zeros(len(gaps_s)), np.zeros(len(gaps_s) + 1)
        due, busy = perf_counter(), False
        for tick, gap_s in enumerate(gaps_s.tolist()):
            due += gap_s
            while (now := perf_counter()) < due:
                if busy:
                    busy = self.scheduler.run_slice()
                    works[tick] += perf_counter() - now
                else:
                    time.sleep(due - now)
            latencies[tick] = works[tick + 1] = self.answer_s()
            if self.stream is not None:
                self.scheduler.add(self.stream)
                busy = True
        works[-1] += self.catch_up_s()
        # A tick's catch-up may be done after a later tick, so work is a median over groups of ticks.
        groups = np.array_split(works[1:], max(1, len(gaps_s) // 10))
        p50, p99 = np.percentile(latencies, [50, 99])
        return p50, p99, float(np.median([group.mean() for group in groups]))


@contextmanager
def _as_in_service() -> Iterator[None]:
    """No garbage collection lands on a tick, and denormals cost nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        with denormals_off():
            yield
    finally:
        if enabled:
            gc.enable()


def compare(
    models: Sequence[Model],
    rows: np.ndarray,
    *,
    calls: Calls,
    rate_hz: float,
    seconds: float,
    gaps_s: np.ndarray | None = None,
) -> list[Latency]:
    """Tick latency at Poisson arrivals, or at the recorded `gaps_s`, for about `seconds` per model.

    The models take turns over the same short rounds, and each figure is the median over rounds, so that
    noise hits all alike and a passing disturbance decides nothing.
    """
    random = np.random.default_rng(0)
    if gaps_s is not None:
        gaps_s = np.clip(gaps_s, 0, LONGEST_GAP_S)
        rate_hz = 1 / max(float(gaps_s.mean()), 1e-6)
    ticks = int(np.clip(seconds * max(rate_hz, 1 / LONGEST_GAP_S) / MIN_ROUNDS, 20, ROUND_TICKS))
    feeds = [_Feed(model, rows, calls) for model in models]
    rounds: list[list[tuple[float, float, float]]] = []
    deadline = perf_counter() + seconds * len(models)
    with _as_in_service():
        while len(rounds) < MIN_ROUNDS or perf_counter() < deadline:
            if gaps_s is None:
                gaps = np.minimum(random.exponential(1 / rate_hz, ticks), LONGEST_GAP_S)
            else:
                gaps = gaps_s.take(random.integers(len(gaps_s)) + np.arange(ticks), mode="wrap")
            rounds.append([feed.spaced_round(gaps) for feed in feeds])
    return [Latency(*figures) for figures in (np.median(rounds, axis=0) * 1e6).tolist()]


def measure(
    model: Model,
    rows: np.ndarray,
    *,
    calls: Calls,
    rate_hz: float,
    seconds: float,
    gaps_s: np.ndarray | None = None,
) -> Latency:
    return compare([model], rows, calls=calls, rate_hz=rate_hz, seconds=seconds, gaps_s=gaps_s)[0]


def hot(models: Sequence[Model], rows: np.ndarray, calls: Calls) -> list[tuple[float, float]]:
    """Each model's time to answer and whole work per tick, in µs, back to back: for ranking, not verdicts."""
    feeds = [_Feed(model, rows, calls) for model in models]
    best = np.full((len(models), 2), np.inf)
    with _as_in_service():
        for _ in range(HOT_ROUNDS):
            for feed, figures in zip(feeds, best, strict=True):
                times: list[tuple[float, float]] = []
                deadline = perf_counter() + HOT_ROUND_S
                while len(times) < 4 or perf_counter() < deadline:
                    answer_s = feed.answer_s()
                    times.append((answer_s, answer_s + feed.catch_up_s()))
                # The first call brings the model back into cache, and noise only ever adds time.
                np.minimum(figures, np.median(times[1:], axis=0), out=figures)
    return [(answer_us, work_us) for answer_us, work_us in (best * 1e6).tolist()]
