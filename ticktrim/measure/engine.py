"""The engine's own time per tick, back to back. It ranks models; a verdict needs ticks spaced as in life."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter

import numpy as np

from ticktrim.bundle.manifest import Calls
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.graph.session import denormals_off

ROUNDS = 3
ROUND_S = 0.001
MOST_ROWS = 4096


class _Feed:
    """Gives one model its rows in order, over and over."""

    def __init__(self, model: Model, rows: np.ndarray, calls: Calls) -> None:
        window = model.signature.window
        if len(rows) < window:
            raise InputError(f"{len(rows)} rows are too few to time a model whose window is {window}")
        rows = np.ascontiguousarray(rows[: window + MOST_ROWS], model.signature.dtype)
        self._stream = model.stream() if calls == "stream" else None
        self._call: Callable[[np.ndarray], object] = model.predict
        if self._stream is None:
            self._inputs = np.lib.stride_tricks.sliding_window_view(rows, window, axis=0).transpose(0, 2, 1)
            self._position = 0
        else:
            self._stream.prime(rows[:window])
            self._call, self._inputs, self._position = self._stream.push, rows, window
        for _ in range(3):
            self.tick_s()

    def tick_s(self) -> tuple[float, float]:
        """The time to answer, and that with the catch-up after it."""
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


def hot(models: Sequence[Model], rows: np.ndarray, calls: Calls) -> list[tuple[float, float]]:
    """Each model's median time to answer and whole work per tick, in µs. They take turns, in short rounds."""
    best = np.full((len(models), 2), np.inf)
    with denormals_off():
        feeds = [_Feed(model, rows, calls) for model in models]
        for _ in range(ROUNDS):
            for feed, figures in zip(feeds, best, strict=True):
                times: list[tuple[float, float]] = []
                deadline = perf_counter() + ROUND_S
                while len(times) < 4 or perf_counter() < deadline:
                    times.append(feed.tick_s())
                # The first call brings the model back into cache, and noise only ever adds time.
                np.minimum(figures, np.median(times[1:], axis=0), out=figures)
    return [(answer_us, work_us) for answer_us, work_us in (best * 1e6).tolist()]
