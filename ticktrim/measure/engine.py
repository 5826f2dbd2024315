"""The engine's own time per tick, with calls made back to back in this process.

That is quick, and good for ranking models. Whether a model meets a latency budget is for `served.py` to say.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ticktrim.bundle.manifest import Calls
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.graph.session import denormals_off

ROUND_S = 0.001  # how long one model is called before the next takes its turn
_ROUNDS = 3
_MIN_CALLS = 4  # in a round, however slow the model
_WARM_UP_CALLS = 3
_MAX_ROWS = 4096
_MADE_UP_TICKS = 256
_SPEEDUP_REPEATS = 15
_WORK_REPEATS = 3
_MIN_WAITING = 0.05  # even at a low rate, this fraction of ticks is taken to arrive during catch-up


class EngineTime(NamedTuple):
    """A model's median time for one tick."""

    answer_us: float
    work_us: float  # the answer and the catch-up after it


def time_back_to_back(models: Sequence[Model], rows: np.ndarray, calls: Calls) -> list[EngineTime]:
    """The models take turns in short rounds. Each one's fastest round counts, since noise only ever adds time."""
    with denormals_off():
        feeds = [_Feed(model, rows, calls) for model in models]
        rounds_s = [[feed.time_round_s() for feed in feeds] for _ in range(_ROUNDS)]
    fastest_us = np.min(rounds_s, axis=0) * 1e6
    return [EngineTime(*times_us) for times_us in fastest_us.tolist()]


class ModelTimes(NamedTuple):
    """A model's median times for a stream's tick, and for a window call."""

    answer_us: float
    work_us: float
    window_us: float


def time_against_window(model: Model) -> ModelTimes:
    """On made-up ticks. They lie between 0 and 1, where they have logarithms and pick an embedding's first row."""
    signature = model.signature
    rows = np.random.default_rng(0).uniform(size=(signature.window + _MADE_UP_TICKS, signature.features))
    [streamed] = time_back_to_back([model], rows, "stream")
    [windowed] = time_back_to_back([model], rows, "window")
    return ModelTimes(streamed.answer_us, streamed.work_us, windowed.answer_us)


@dataclass(frozen=True, eq=False)
class EngineTimer:
    """Times models in turn with the dense one, so that changes in the machine's speed cancel out."""

    dense: Model
    rows: np.ndarray  # consecutive ticks, at least a window of them
    calls: Calls

    def relative_work(self, models: Sequence[Model]) -> np.ndarray:
        """Each model's work per tick, as a fraction of the dense model's."""
        work_us = np.array([time.work_us for time in self._time([self.dense, *models])])
        return work_us[1:] / work_us[0]

    def relative_latency(self, models: Sequence[Model], rate_hz: float) -> np.ndarray:
        """Each model's expected delay to a tick, as a fraction of the dense model's.

        Catch-up delays only the ticks that arrive before it is finished. Their fraction is about the load.
        """
        answer_us, work_us = np.transpose(self._time([self.dense, *models]))
        waiting = np.clip(work_us[0] * rate_hz / 1e6, _MIN_WAITING, 1)
        delay_us = answer_us + waiting * (work_us - answer_us)
        return delay_us[1:] / delay_us[0]

    def speedup(self, model: Model) -> tuple[float, float]:
        """How many times less work per tick the model is than the dense one, and that work in µs."""
        dense_us, model_us = self._repeated_work_us(model, _SPEEDUP_REPEATS)
        speedup = 1.0 if model is self.dense else float(np.median(dense_us / model_us))
        return speedup, float(np.median(model_us))

    def work_us(self, model: Model) -> float:
        _, model_us = self._repeated_work_us(model, _WORK_REPEATS)
        return float(np.median(model_us))

    def _repeated_work_us(self, model: Model, repeats: int) -> np.ndarray:
        """(2, repeats): the dense model's work per tick, and this one's."""
        return np.transpose([[time.work_us for time in self._time([self.dense, model])] for _ in range(repeats)])

    def _time(self, models: Sequence[Model]) -> list[EngineTime]:
        return time_back_to_back(models, self.rows, self.calls)


class _Feed:
    """Gives one model its rows in order, over and over."""

    def __init__(self, model: Model, rows: np.ndarray, calls: Calls) -> None:
        window = model.signature.window
        if len(rows) < window:
            raise InputError(f"{len(rows)} rows are too few to time a model whose window is {window}")
        rows = np.ascontiguousarray(rows[: window + _MAX_ROWS], model.signature.dtype)
        self._stream = model.stream() if calls == "stream" else None
        self._call: Callable[[np.ndarray], object]
        if self._stream is None:
            self._call = model.predict
            self._inputs = np.lib.stride_tricks.sliding_window_view(rows, window, axis=0).transpose(0, 2, 1)
            self._position = 0
        else:
            self._stream.prime(rows[:window])
            self._call = self._stream.push
            self._inputs = rows
            self._position = window
        for _ in range(_WARM_UP_CALLS):
            self._time_tick_s()

    def time_round_s(self) -> np.ndarray:
        """The median time to answer, and the median work per tick."""
        times_s: list[tuple[float, float]] = []
        deadline = perf_counter() + ROUND_S
        while len(times_s) < _MIN_CALLS or perf_counter() < deadline:
            times_s.append(self._time_tick_s())
        return np.median(times_s[1:], axis=0)  # the first call only brings the model back into cache

    def _time_tick_s(self) -> tuple[float, float]:
        given = self._inputs[self._position % len(self._inputs)]
        self._position += 1
        with suppress(SignalError):  # it takes as long as a good signal
            start = perf_counter()
            self._call(given)
        answer_s = perf_counter() - start
        if self._stream is None:
            return answer_s, answer_s
        start = perf_counter()
        self._stream.prepare()
        return answer_s, answer_s + perf_counter() - start
