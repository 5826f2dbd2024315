"""The probe on a simulated clock, so that its figures are known exactly."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.networks import deeplob_like, model_of, random_rows
from ticktrim.engine import probe
from ticktrim.errors import InputError

ROWS = np.zeros((50, 2))


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-12


class Timed:
    """Stands in for a model and its stream. A push waits for whatever catch-up is left."""

    signature = SimpleNamespace(window=4, dtype="float32")

    def __init__(self, clock, answer_us, catch_up_us=0, disturbed=lambda now: False):
        self.clock, self.answer_us, self.catch_up_us, self.disturbed = clock, answer_us, catch_up_us, disturbed
        self.owed_us = 0

    def stream(self):
        return self

    def prime(self, rows):
        pass

    def predict(self, given):
        self.clock.now += self.answer_us * (50e-6 if self.disturbed(self.clock.now) else 1e-6)

    def push(self, tick):
        self.prepare()
        self.predict(tick)
        self.owed_us = self.catch_up_us

    def work(self, slice_us):
        spent_us = min(slice_us, self.owed_us)
        self.clock.now, self.owed_us = self.clock.now + spent_us / 1e6, self.owed_us - spent_us
        return 1 if self.owed_us else -1

    def prepare(self):
        self.work(self.owed_us)


@pytest.fixture
def clock(monkeypatch):
    simulated = Clock()
    monkeypatch.setattr(probe, "perf_counter", simulated)
    monkeypatch.setattr(probe.time, "sleep", simulated.sleep)
    return simulated


def test_catch_up_counts_as_work_and_as_latency_only_when_a_tick_waits_for_it(clock):
    calm, rushed = (
        probe.measure(Timed(clock, 5, 100), ROWS, calls="stream", rate_hz=1, seconds=1, gaps_s=np.array([gap_s]))
        for gap_s in (1e-3, 0)
    )
    assert (calm.p50_us, calm.p99_us, calm.work_us) == pytest.approx((5, 5, 105))
    assert (rushed.p50_us, rushed.p99_us, rushed.work_us) == pytest.approx((105, 105, 105))


def test_ticks_are_spaced_at_the_rate(clock):
    model, times = Timed(clock, 1), []
    model.predict = lambda _: times.append(clock.now)
    probe.measure(model, ROWS, calls="window", rate_hz=2000, seconds=3)
    gaps = np.diff(times)
    assert (gaps.mean(), gaps.std()) == pytest.approx((5e-4, 5e-4), rel=0.1)


def test_a_passing_disturbance_decides_nothing(clock):
    models = [Timed(clock, cost_us, disturbed=lambda now: 0.5 < now < 0.9) for cost_us in (4, 8)]
    found = probe.compare(models, ROWS, calls="window", rate_hz=1000, seconds=1.5)
    assert [latency.p99_us for latency in found] == pytest.approx([4, 8])


def test_hot_figures_are_the_answer_and_the_whole_tick(clock):
    assert np.allclose(probe.hot([Timed(clock, 3, 40), Timed(clock, 7)], ROWS, "stream"), [(3, 43), (7, 7)])


@pytest.mark.parametrize("calls", ["stream", "window"])
def test_a_real_model_is_timed(calls):
    model = model_of(deeplob_like())
    latency = probe.measure(model, random_rows(model, 30), calls=calls, rate_hz=5000, seconds=0.02)
    assert 0 < latency.p50_us <= latency.p99_us and latency.work_us > 0
    with pytest.raises(InputError, match=r"23 rows are too few .* 24"):
        probe.hot([model], random_rows(model, 23), calls)
