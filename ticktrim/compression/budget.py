"""Closes the loop between a goal and a finished model: aim, build, measure, and decide whether to try again.

Nothing here builds or times a model itself. Those steps come in as functions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ticktrim.bundle.manifest import HEADROOM
from ticktrim.compression.allocation.search import Allocation, Target
from ticktrim.compression.candidate import Allocate, Candidate
from ticktrim.compression.goal import Goal, Measurement
from ticktrim.errors import BudgetError
from ticktrim.units import format_us

Say = Callable[[str], None]
Build = Callable[[Sequence[Allocation]], Candidate]
Measure = Callable[[Candidate], Measurement]
Score = Callable[[Candidate], float]
Estimate = Callable[[float, Allocation], float]  # a quick overshoot, given the server's own work per tick in µs

_CURVE_PESSIMISM = 1.3  # the curves' losses add up to more than a model loses once it is refitted as a whole

# When to try again, and with what.
_MAX_ATTEMPTS = 4
_CLOSE_ENOUGH = 1.04  # an overshoot this small lies within the aim's margin, and another attempt would chase noise
_RETREAT_MARGIN = 0.85  # after a model below the floor, aim at this fraction of the loss that would just have done
_DEEPEST_RETREAT = 0.1  # but at no less than this fraction of the loss that was tried
_ADVANCE_MARGIN = 0.9  # after a model that its loss limit kept slow, aim at this fraction of what the floor allows
_LONGEST_ADVANCE = 3.0  # but at no more than this many times the loss that was tried
_SHORTEST_ADVANCE = 1.1  # and, while the goal is not met, at no less than this many times
_HEADROOM_WORTH_SPENDING = 1.3  # once the goal is met, less loss headroom than this is not worth another attempt
_CLEAR_MISS = 1.25  # a model that is this many times too dear, with its loss all spent, ends the attempts
_JUST_BELOW = 0.999  # rules out an allocation that is known to end below the floor

# How quick estimates correct a target before anything is built.
_MAX_ESTIMATES = 4
_NEAR_THE_AIM = 0.9  # an overshoot between this and 1 is as good as can be estimated
_TAIL_EXPONENT = 1.2  # part of a tick's latency is not the model's, so cost must move further than the overshoot
_ESTIMATE_MARGIN = 0.98  # to land inside the aim rather than on it
_BELOW_TOO_SLOW = 0.97  # rules out a cost that was estimated too slow


@dataclass(frozen=True)
class Baseline:
    """The dense model against the goal."""

    candidate: Candidate
    overshoot: float
    measurement: Measurement | None  # None where a quick estimate already ruled it out


@dataclass(frozen=True)
class Attempt:
    """One model that was built, and what came of it."""

    target: Target
    proposed: Allocation  # the allocator's first choice; the candidate may have been built to its second
    candidate: Candidate
    measurement: Measurement | None  # None for a model below the floor, which is not timed
    failed_test_fidelity: float | None = None  # set where it held on validation rows, and not on the test rows

    def headroom(self, goal: Goal) -> float:
        """The test rows can only reject a model. They never say that more may be pruned."""
        if self.failed_test_fidelity is not None:
            return loss_headroom(self.failed_test_fidelity, goal.min_fidelity)
        return loss_headroom(self.candidate.fidelity, goal.validation_floor)


def loss_allowed(min_fidelity: float) -> float:
    """The total loss that the curves may predict for a model that is to end above this floor."""
    return _CURVE_PESSIMISM * (1 - min_fidelity)


def loss_headroom(fidelity: float, min_fidelity: float) -> float:
    """How many times its loss a model could lose and stay above the floor. Under 1, it is below the floor."""
    return (1 - min_fidelity) / max(1 - fidelity, 1e-6)


def retreat(predicted_loss: float, headroom: float) -> float:
    """The loss to allow next, after a model with this predicted loss ended below the floor."""
    return predicted_loss * _RETREAT_MARGIN * headroom


def first_target(baseline: Baseline, goal: Goal) -> Target | None:
    """None if the dense model already meets the goal."""
    if baseline.measurement and goal.is_met(baseline.measurement) and not goal.wants_fastest:
        return None
    return Target(1 / baseline.overshoot, loss_allowed(goal.validation_floor))


def next_target(attempts: Sequence[Attempt], goal: Goal) -> Target | None:
    """What to try after these attempts, or None if another is not worth its time."""
    if len(attempts) >= _MAX_ATTEMPTS:
        return None
    last = attempts[-1]
    headroom = last.headroom(goal)
    if _is_out_of_reach(last, goal):
        return None
    if last.measurement is None:  # below the floor: the same cost, with less loss
        max_loss = max(retreat(last.proposed.loss, headroom), _DEEPEST_RETREAT * last.proposed.loss)
        return replace(last.target, max_loss=max_loss)

    overshoot = goal.overshoot(last.measurement)
    if overshoot <= _CLOSE_ENOUGH:
        return None
    built = last.candidate.allocation
    relative_cost = min(last.target.relative_cost, built.relative_cost / overshoot)
    if built.relative_cost <= last.target.relative_cost:  # as cheap as was asked, so ask for cheaper
        return Target(relative_cost, last.target.max_loss)

    # The loss limit kept the model from being as cheap as was asked. Raise it, towards what the floor allows.
    tried_loss = max(last.target.max_loss, built.loss)
    advance = min(_ADVANCE_MARGIN * headroom, _LONGEST_ADVANCE)
    if goal.is_met(last.measurement) and headroom < _HEADROOM_WORTH_SPENDING:  # only the margin is missing
        return None
    too_lossy = min((each.proposed.loss for each in attempts if each.measurement is None), default=np.inf)
    return Target(relative_cost, min(tried_loss * max(advance, _SHORTEST_ADVANCE), _JUST_BELOW * too_lossy))


def _is_out_of_reach(attempt: Attempt, goal: Goal) -> bool:
    """Whether the model misses its cost by more than its spare fidelity could buy. Loss grows faster than speed."""
    if goal.wants_fastest or (attempt.measurement and goal.is_met(attempt.measurement)):
        return False
    too_dear = attempt.candidate.allocation.relative_cost / attempt.target.relative_cost
    if attempt.measurement:
        too_dear = min(too_dear, goal.overshoot(attempt.measurement))
    return too_dear > _CLEAR_MISS * max(attempt.headroom(goal), 1) / HEADROOM


def estimate_target(target: Target, allocate: Allocate, estimate: Callable[[Allocation], float]) -> Target:
    """Tail latency is not proportional to cost, so this moves the cost until an estimate lands just inside the aim."""
    inside = None  # the dearest target so far that was fast enough
    too_slow = np.inf  # the last cost that was not
    for _ in range(_MAX_ESTIMATES):
        allocation = allocate(target)[0]
        overshoot = estimate(allocation)
        if overshoot <= 1:
            inside = target
            if overshoot > _NEAR_THE_AIM or allocation.loss == 0:
                break
        elif allocation.relative_cost > target.relative_cost:  # the loss limit allows nothing faster
            break
        else:
            too_slow = allocation.relative_cost
        corrected = _ESTIMATE_MARGIN * allocation.relative_cost / overshoot**_TAIL_EXPONENT
        target = replace(target, relative_cost=min(corrected, _BELOW_TOO_SLOW * too_slow))
        if inside and target.relative_cost <= inside.relative_cost:
            break
    return inside or target


def meet_budget(
    goal: Goal,
    baseline: Baseline,
    *,
    allocate: Allocate,
    estimate: Estimate,
    build: Build,
    measure: Measure,
    test_fidelity: Score,
    say: Say,
    layer_obstacle: str,
) -> tuple[Candidate, Measurement]:
    """Builds models for as long as `next_target` finds one worth trying, and returns the best that meets the goal.

    Raises `BudgetError` if none does. It gives `layer_obstacle` as the cause if neither the rate nor fidelity is.
    """
    attempts: list[Attempt] = []
    target = first_target(baseline, goal)
    while target is not None:
        measurements = [measurement for _, measurement in _measured(baseline, attempts)]
        overhead_us = _server_overhead_us(measurements[-1], goal) if measurements else 0.0
        aimed = estimate_target(target, allocate, partial(estimate, overhead_us))
        allocations = allocate(aimed)
        if _was_tried(allocations[0], attempts) and not any(map(goal.is_met, measurements)):
            aimed = target  # the estimates led back to a model that a full measurement has ruled out
            allocations = allocate(aimed)
        if _was_tried(allocations[0], attempts):
            break

        candidate = build(allocations)
        attempt = Attempt(aimed, allocations[0], candidate, measurement=None)
        if candidate.fidelity < goal.validation_floor:
            say(f"  {_shortfall(attempt, goal)}")
        elif (tested := test_fidelity(candidate)) < goal.min_fidelity:
            attempt = replace(attempt, failed_test_fidelity=tested)
            say(f"  {_shortfall(attempt, goal)}")
        else:
            measurement = measure(candidate)
            attempt = replace(attempt, measurement=measurement)
            say(f"  {_figures(candidate, measurement)}")
        attempts.append(attempt)
        target = next_target(attempts, goal)

    measured = _measured(baseline, attempts) or [(baseline.candidate, measure(baseline.candidate))]
    meeting_goal = [(candidate, measurement) for candidate, measurement in measured if goal.is_met(measurement)]
    best = min(meeting_goal or measured, key=lambda pair: goal.overshoot(pair[1]))
    if not meeting_goal:
        raise _refusal(goal, *best, attempts, layer_obstacle)
    return best


def _measured(baseline: Baseline, attempts: Sequence[Attempt]) -> list[tuple[Candidate, Measurement]]:
    tried: list[Baseline | Attempt] = [baseline, *attempts]
    return [(each.candidate, each.measurement) for each in tried if each.measurement]


def _was_tried(allocation: Allocation, attempts: Sequence[Attempt]) -> bool:
    return any(attempt.proposed.widths == allocation.widths for attempt in attempts)


def _server_overhead_us(measurement: Measurement, goal: Goal) -> float:
    """The server's work per tick beyond the engine's."""
    return max(0.0, 1e6 * measurement.load / goal.rate_hz - measurement.model.work_us)


def _refusal(
    goal: Goal, best: Candidate, measurement: Measurement, attempts: Sequence[Attempt], layer_obstacle: str
) -> BudgetError:
    below_floor = [attempt for attempt in attempts if attempt.measurement is None]
    remedy = "Lower --min-fidelity or ask for less. With neither --budget nor --speedup, you get the fastest model"
    if goal.is_met(replace(measurement, load=0.0)):
        most_hz = goal.capacity_hz(measurement.load)
        obstacle = f"The obstacle is the rate: that model keeps up with about {most_hz:,.0f} ticks/s. Lower --rate"
    elif below_floor:
        nearest = max(below_floor, key=lambda attempt: attempt.headroom(goal))
        obstacle = f"The obstacle is fidelity: a cheaper model's {_shortfall(nearest, goal)}. {remedy}"
    elif attempts and _is_out_of_fidelity(attempts[-1], goal):
        obstacle = f"The obstacle is fidelity: more pruning would go below the floor. {remedy}"
    elif attempts and attempts[-1].candidate.allocation.relative_cost <= attempts[-1].target.relative_cost:
        obstacle = "The obstacle is that cheaper models were no faster in the server. Measure on a quieter machine"
    else:
        obstacle = layer_obstacle
    return BudgetError(
        f"no model with fidelity {goal.min_fidelity:g} or more reaches {goal}. The best had "
        f"{_figures(best, measurement)} and took {measurement.load:.0%} of a core. {obstacle}"
    )


def _is_out_of_fidelity(attempt: Attempt, goal: Goal) -> bool:
    """Whether pruning on to the cost that was asked for would use up the fidelity that is left.

    Loss grows about as the square of the speed-up.
    """
    too_dear = attempt.candidate.allocation.relative_cost / attempt.target.relative_cost
    return too_dear > 1 and too_dear**2 > attempt.headroom(goal)


def _shortfall(attempt: Attempt, goal: Goal) -> str:
    fidelity = f"fidelity is {attempt.candidate.fidelity:.4f} on validation rows"
    if attempt.failed_test_fidelity is None:
        return f"{fidelity}, and the floor with room for drift is {goal.validation_floor:.4f}"
    return f"{fidelity} but {attempt.failed_test_fidelity:.4f} on the test rows, below the floor"


def _figures(candidate: Candidate, measurement: Measurement) -> str:
    return (
        f"fidelity {candidate.fidelity:.4f}, tick-latency p99 {format_us(measurement.model.p99_us)}, "
        f"a {measurement.speedup:.2f}× speed-up"
    )
