"""The policy for another attempt, and the loop around it on a made-up machine. No model, and no clock."""

import pytest

from ticktrim.bundle.manifest import Latency
from ticktrim.compression.allocation.search import Allocation, Target
from ticktrim.compression.budget import Attempt, Baseline, estimate_target, first_target, meet_budget, next_target
from ticktrim.compression.candidate import Candidate
from ticktrim.compression.goal import Goal, Measurement
from ticktrim.errors import BudgetError

GOAL = Goal(budget_us=100)  # aims at 80 µs, with a floor of 0.95
TARGET = Target(relative_cost=0.5, max_loss=0.02)
ALLOCATIONS = [Allocation({"layer": 40 - step}, 0.9**step, 0.001 * step) for step in range(40)]


def candidate(allocation, fidelity):
    return Candidate(None, None, allocation, allocation.widths, fidelity, allocation.relative_cost, {})


def measurement(p99_us=1, speedup=1, load=0.1):
    latency = Latency(1, p99_us, 1)
    return Measurement(latency, latency, speedup, load)


def attempt(fidelity, p99_us=None, cost=0.5, loss=0.02):
    allocation = Allocation({}, cost, loss)
    return Attempt(TARGET, allocation, candidate(allocation, fidelity), p99_us and measurement(p99_us))


def test_the_first_target_divides_the_dense_cost_by_its_overshoot():
    dense = candidate(ALLOCATIONS[0], 1.0)
    assert first_target(Baseline(dense, 4, None), GOAL).relative_cost == 0.25
    assert first_target(Baseline(dense, 1.2, measurement(96)), GOAL) is None


@pytest.mark.parametrize("p99_us", [40, 80, 83])
def test_a_model_at_the_aim_ends_the_attempts(p99_us):
    assert next_target([attempt(0.99, p99_us)], GOAL) is None


def test_a_model_twice_too_slow_halves_the_cost():
    assert next_target([attempt(0.99, 160)], GOAL) == Target(0.25, TARGET.max_loss)


def test_a_model_with_twice_the_loss_of_the_floor_at_least_halves_the_loss():
    target = next_target([attempt(0.9)], GOAL)
    assert target.relative_cost == TARGET.relative_cost
    assert 0.007 < target.max_loss < 0.01


def test_a_model_without_a_finite_signal_still_leaves_some_loss_to_try():
    assert 0 < next_target([attempt(float("-inf"))], GOAL).max_loss < 0.01


def test_a_loss_limit_that_kept_the_model_slow_rises_but_not_to_one_that_failed():
    held_back = attempt(0.99, 160, cost=0.8)
    assert next_target([held_back], GOAL).max_loss > 0.05
    assert 0.02 < next_target([attempt(0.9, loss=0.03), held_back], GOAL).max_loss < 0.03


def test_the_last_of_the_fidelity_is_spent_on_the_goal_but_not_on_its_margin():
    assert next_target([attempt(0.955, 110, cost=0.8)], GOAL).max_loss > TARGET.max_loss
    assert next_target([attempt(0.955, 95, cost=0.8)], GOAL) is None


def test_there_are_at_most_four_attempts():
    assert next_target([attempt(0.99, 160)] * 3, GOAL)
    assert next_target([attempt(0.99, 160)] * 4, GOAL) is None


def allocate(target):
    allowed = [each for each in ALLOCATIONS if each.loss <= target.max_loss]
    return [next((each for each in allowed if each.relative_cost <= target.relative_cost), allowed[-1])]


@pytest.mark.parametrize("start", [0.9, 0.1])
def test_estimates_move_a_target_to_just_inside_the_aim_from_either_side(start):
    def overshoot(allocation):
        return 0.3 + 2 * allocation.relative_cost  # part of the latency is not the model's

    [found] = allocate(estimate_target(Target(start, 1), allocate, overshoot))
    assert 0.9 < overshoot(found) <= 1


def run(goal, true_loss=lambda loss: loss, overhead_us=0, tail=1, measure=None):
    """The dense model works 100 µs a tick. Only a full measurement sees the server's own work, and the long tail."""

    def measured(cost, overhead_us, tail):
        work_us = 100 * cost
        latency = Latency(work_us, tail * work_us, work_us)
        return Measurement(latency, latency, 1 / cost, (work_us + overhead_us) * goal.rate_hz / 1e6)

    def estimate(known_overhead_us, allocation):
        return goal.overshoot(measured(allocation.relative_cost, known_overhead_us, 1))

    return meet_budget(
        goal,
        Baseline(candidate(ALLOCATIONS[0], 1.0), estimate(0, ALLOCATIONS[0]), None),
        allocate=allocate,
        estimate=estimate,
        build=lambda allocations: candidate(allocations[0], 1 - true_loss(allocations[0].loss)),
        measure=measure or (lambda built: measured(built.relative_cost, overhead_us, tail)),
        say=lambda step: None,
    )


def test_a_rate_that_needs_more_than_the_speedup_prunes_further():
    _, found = run(Goal(speedup=1.5, rate_hz=10_000), overhead_us=55)
    assert found.speedup > 100 / (90 - 55)


def test_a_measurement_outranks_the_estimates_that_led_to_it():
    _, found = run(Goal(budget_us=50), tail=2)
    assert 30 < found.model.p99_us <= 50


def test_a_model_between_one_too_slow_and_one_below_the_floor_is_found():
    """The allocation that reaches the aim is below the floor, the retreat is too slow, and two lie between."""
    chosen, _ = run(Goal(budget_us=17), true_loss=lambda loss: 2.7 * loss)
    assert chosen.allocation in ALLOCATIONS[17:19]


def test_a_failure_names_the_fidelity_that_speed_would_have_cost():
    with pytest.raises(BudgetError, match=r"a cheaper one had fidelity 0\.(89|90)"):
        run(Goal(budget_us=50), true_loss=lambda loss: loss + 0.1)


def test_the_model_that_meets_the_goal_wins_over_one_nearer_the_aim():
    measurements = iter([measurement(speedup=1.98)] + [measurement(speedup=3, load=0.85)] * 3)
    _, found = run(Goal(speedup=2), measure=lambda built: next(measurements))
    assert found.speedup == 3
