"""The policy for another attempt, and the loop around it on a made-up machine. No model, and no clock."""

import pytest

from ticktrim.bundle.manifest import Latency
from ticktrim.compression.allocation.search import Allocation, Target
from ticktrim.compression.budget import Attempt, Baseline, estimate_target, first_target, meet_budget, next_target
from ticktrim.compression.candidate import Candidate
from ticktrim.compression.goal import Goal, Measurement
from ticktrim.errors import BudgetError

FLOOR = 1 - 0.05 / 0.75  # with room for drift, 0.95 on validation rows
GOAL = Goal(budget_us=100, min_fidelity=FLOOR)  # aims at 80 µs
TARGET = Target(relative_cost=0.5, max_loss=0.02)
ALLOCATIONS = [Allocation({"layer": 40 - step}, 0.9**step, 0.001 * step) for step in range(40)]


def candidate(allocation, fidelity):
    return Candidate(None, None, allocation, allocation.widths, fidelity, allocation.relative_cost, {})


def measurement(p99_us=1, speedup=1, load=0.1):
    latency = Latency(1, p99_us, 1)
    return Measurement(latency, latency, speedup, load, load)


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


def run(goal, true_loss=lambda loss: loss, overhead_us=0, tail=1, measure=None, drift=1, said=None):
    """The dense model works 100 µs a tick. Only a full measurement sees the server's own work, and the long tail."""

    def measured(cost, overhead_us, tail):
        work_us = 100 * cost
        latency = Latency(work_us, tail * work_us, work_us)
        load = (work_us + overhead_us) * goal.rate_hz / 1e6
        return Measurement(latency, latency, 1 / cost, load, load)

    def estimate(known_overhead_us, allocation):
        return goal.overshoot(measured(allocation.relative_cost, known_overhead_us, 1))

    return meet_budget(
        goal,
        Baseline(candidate(ALLOCATIONS[0], 1.0), estimate(0, ALLOCATIONS[0]), None),
        allocate=allocate,
        estimate=estimate,
        build=lambda allocations: candidate(allocations[0], 1 - true_loss(allocations[0].loss)),
        measure=measure or (lambda built: measured(built.relative_cost, overhead_us, tail)),
        test_fidelity=lambda built: 1 - drift * (1 - built.fidelity),
        say=(said if said is not None else []).append,
        layer_obstacle="The obstacle is frozen layers",
    )


def test_a_rate_that_needs_more_than_the_speedup_prunes_further():
    _, found = run(Goal(speedup=1.5, rate_hz=10_000), overhead_us=55)
    assert found.speedup > 100 / (90 - 55)


def test_a_measurement_outranks_the_estimates_that_led_to_it():
    _, found = run(Goal(budget_us=50), tail=2)
    assert 30 < found.model.p99_us <= 50


def test_a_model_between_one_too_slow_and_one_below_the_floor_is_found():
    """The allocation that reaches the aim is below the floor, the retreat is too slow, and two lie between."""
    chosen, _ = run(Goal(budget_us=17, min_fidelity=FLOOR), true_loss=lambda loss: 2.7 * loss)
    assert chosen.allocation in ALLOCATIONS[17:19]


def test_a_failure_names_the_fidelity_that_speed_would_have_cost():
    with pytest.raises(BudgetError, match=r"obstacle is fidelity: a cheaper model's fidelity is 0\.(89|90)"):
        run(Goal(budget_us=50), true_loss=lambda loss: loss + 0.1)


def test_the_model_that_meets_the_goal_wins_over_one_nearer_the_aim():
    measurements = iter([measurement(speedup=1.98)] + [measurement(speedup=3, load=0.85)] * 3)
    _, found = run(Goal(speedup=2), measure=lambda built: next(measurements))
    assert found.speedup == 3


def test_a_model_just_above_the_floor_leaves_no_room_for_drift():
    with pytest.raises(BudgetError, match=r"0\.9550 on validation rows, and the floor with room for drift is 0\.9625"):
        run(Goal(speedup=2), true_loss=lambda loss: 0.045)


def test_a_model_below_the_floor_on_the_test_rows_is_never_chosen():
    with pytest.raises(BudgetError, match=r"but 0\.9[0-4]\d* on the test rows"):
        run(Goal(speedup=4), drift=4.5)


@pytest.mark.parametrize(("drift", "most_loss"), [(1, 0.0375), (2, 0.025)])
def test_with_no_goal_the_fastest_model_above_the_floor_is_found(drift, most_loss):
    chosen, _ = run(Goal(), true_loss=lambda loss: 1.5 * loss, drift=drift)
    assert 0.7 * most_loss < 1 - chosen.fidelity <= most_loss


def test_a_goal_far_beyond_the_fidelity_is_refused_after_one_model():
    said = []
    with pytest.raises(BudgetError, match="obstacle is fidelity"):
        run(Goal(speedup=20, min_fidelity=0.99), said=said)
    assert len(said) == 1


def test_a_refusal_names_the_rate_or_the_layers_where_fidelity_is_to_spare():
    with pytest.raises(BudgetError, match=r"obstacle is the rate: .* about 8,\d{3} ticks/s"):
        run(Goal(speedup=2, rate_hz=10_000), true_loss=lambda loss: 0, overhead_us=100)
    with pytest.raises(BudgetError, match="obstacle is frozen layers"):
        run(Goal(speedup=100), true_loss=lambda loss: 0)
