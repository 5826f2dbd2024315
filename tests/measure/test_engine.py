"""Timing the engine, mostly on a simulated clock, so that its figures are known exactly."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.networks import deeplob_like, model_of, random_rows
from ticktrim.errors import InputError
from ticktrim.measure import engine
from ticktrim.measure.engine import EngineTimer, time_back_to_back

ROWS = np.zeros((50, 2))


class Timed:
    """Stands in for a model and its stream, and is 50 times slower while the clock is within `disturbed`."""

    signature = SimpleNamespace(window=4, dtype="float32")

    def __init__(self, clock, answer_us, catch_up_us=0, disturbed=(0, 0)):
        self.clock, self.answer_us, self.catch_up_us, self.disturbed = clock, answer_us, catch_up_us, disturbed

    def stream(self):
        return self

    def prime(self, rows):
        self.clock.now += 1

    def push(self, given):
        start, stop = self.disturbed
        self.clock.now += self.answer_us * (50e-6 if start <= self.clock.now < stop else 1e-6)

    predict = push

    def prepare(self):
        self.clock.now += self.catch_up_us / 1e6


@pytest.fixture
def clock(monkeypatch):
    simulated = SimpleNamespace(now=0.0)
    monkeypatch.setattr(engine, "perf_counter", lambda: simulated.now)
    return simulated


def test_the_figures_are_the_answer_and_the_whole_tick(clock):
    assert np.allclose(time_back_to_back([Timed(clock, 3, 40), Timed(clock, 7)], ROWS, "stream"), [(3, 43), (7, 7)])


def test_a_passing_disturbance_decides_nothing(clock):
    models = [Timed(clock, cost_us, disturbed=(0, 0.005)) for cost_us in (4, 8)]
    assert np.allclose(time_back_to_back(models, ROWS, "window"), [(4, 4), (8, 8)])


def test_work_counts_all_catch_up_and_latency_only_what_ticks_wait_for(clock):
    dense = Timed(clock, answer_us=10, catch_up_us=90)
    lean = Timed(clock, answer_us=10, catch_up_us=15)
    timer = EngineTimer(dense, ROWS, "stream")
    assert timer.speedup(lean) == pytest.approx((4, 25))
    assert timer.relative_work([lean]) == pytest.approx([0.25])
    assert timer.relative_latency([lean], rate_hz=2000) == pytest.approx([(10 + 0.2 * 15) / (10 + 0.2 * 90)])
    assert timer.relative_latency([lean], rate_hz=50_000) == pytest.approx([0.25])  # every tick waits


@pytest.mark.parametrize("calls", ["stream", "window"])
def test_a_real_model_is_timed_on_as_little_as_one_window(calls):
    model = model_of(deeplob_like())
    [(answer_us, work_us)] = time_back_to_back([model], random_rows(model, 24), calls)
    assert 0 < answer_us <= work_us
    with pytest.raises(InputError, match=r"23 rows are too few .* 24"):
        time_back_to_back([model], random_rows(model, 23), calls)
