"""The loop between goal and verdict, on a made-up machine: cost falls and loss grows along one list of plans."""

from types import SimpleNamespace

import pytest

from ticktrim.bundle.manifest import Latency
from ticktrim.compression import budget as fitting
from ticktrim.compression.allocation.search import Plan
from ticktrim.compression.goal import Goal, Measurement
from ticktrim.compression.workshop import Candidate
from ticktrim.errors import BudgetError
from ticktrim.measure.served import ServerTimer

PLANS = [Plan((step,), {}, 0.9**step, 0.001 * step) for step in range(40)]


def candidate(plan, fidelity):
    return Candidate(None, plan.share, {}, fidelity, plan.share, {})  # a model is just its cost


class Workshop:
    can_shrink = True
    search = SimpleNamespace(sketch=lambda choice: PLANS[choice[0]].share)

    def __init__(self, truth=lambda loss: loss):
        self.truth = truth  # the real loss, from the curves'

    def plans(self, share, most_loss):
        allowed = [plan for plan in PLANS if plan.loss <= most_loss]
        return [next((plan for plan in allowed if plan.share <= share), allowed[-1])]

    def make(self, plans, tune):
        return candidate(plans[0], 1 - self.truth(plans[0].loss)), plans[0]


class Machine(ServerTimer):
    """The dense model works 100 µs a tick. Only a full measurement sees the server's own work, and the long tail."""

    def __init__(self, goal, overhead_us=0, tail=1):
        speedup = lambda share: (1 / share, 100 * share)  # noqa: E731
        super().__init__(SimpleNamespace(goal=goal, dense=1.0, speedup=speedup), None)
        self.overhead_us, self.tail = overhead_us, tail

    def _measure(self, models, ticks):
        tail = self.tail if len(models) > 1 else 1
        works_us = [100 * share for share in models]
        return [(Latency(us, tail * us, us), (us + self.overhead_us) * self.goal.rate_hz / 1e6) for us in works_us]


def fit(workshop, machine):
    return fitting.fit(workshop, candidate(PLANS[0], 1.0), machine, None, lambda step: None)


@pytest.fixture(autouse=True)
def models_are_costs(monkeypatch):
    monkeypatch.setattr(fitting, "as_model", lambda share: share)


def test_a_rate_that_needs_more_than_the_speedup_prunes_further():
    _, verdict = fit(Workshop(), Machine(Goal(speedup=1.5, rate_hz=10_000), overhead_us=55))
    assert verdict.load <= 0.9


def test_a_verdict_outranks_the_estimates_that_led_to_it():
    _, verdict = fit(Workshop(), Machine(Goal(budget_us=50), tail=2))
    assert 30 < verdict.model.p99_us <= 50


def test_a_model_between_one_too_slow_and_one_below_the_floor_is_found():
    """The plan that leaves headroom is below the floor, the retreat is too slow, and two lie between."""
    machine = Machine(Goal(budget_us=17))
    chosen, _ = fit(Workshop(lambda loss: 2.7 * loss), machine)
    assert chosen.share in (PLANS[17].share, PLANS[18].share)


def test_a_failure_names_the_fidelity_that_speed_would_have_cost():
    with pytest.raises(BudgetError, match=r"a cheaper one had fidelity 0\.(89|90)"):
        fit(Workshop(lambda loss: loss + 0.1), Machine(Goal(budget_us=50)))


def test_the_model_that_meets_the_goal_wins_over_one_nearer_the_aim():
    machine, latency = Machine(Goal(speedup=2)), Latency(1, 1, 1)
    verdicts = iter([Measurement(latency, latency, 1.98, 0.1)] + [Measurement(latency, latency, 3, 0.85)] * 3)
    machine.verdict = lambda model: next(verdicts)
    assert fit(Workshop(), machine)[1].speedup == 3
