"""The ladder: faster and slower models around the chosen one, for the server to step between."""

from collections.abc import Callable, Sequence

from ticktrim.compression.allocation.search import Allocation, Target
from ticktrim.compression.budget import loss_allowed, loss_headroom, retreat
from ticktrim.compression.candidate import Allocate, Candidate

BuildRung = Callable[[Sequence[Allocation], float], Candidate]  # with this fraction of the fine-tuning steps

_FASTER_COSTS = (0.7, 0.45, 0.3)  # against the chosen model's
_SLOWER_COSTS = (1.5, 2.3)
_DISTINCT = 0.88  # a rung costs at most this fraction of the one above
_FASTER_LOSS = 0.6  # of the loss that the floor allows: a faster rung serves later, on a market that has moved
_TRIES = 2  # for a faster rung that ends below its floor
_FINETUNING = 0.25  # of the chosen model's steps
_REFIT_SUFFICES = 0.99  # above this, slower rungs gain little from fine-tuning, and it takes them the most memory
_NOTHING_TO_GAIN = 0.9999  # above this, no slower rung is added


def first_rung_target(chosen: Candidate, min_fidelity: float) -> Target:
    """What `build_ladder` asks the allocator for first."""
    return Target(chosen.relative_cost * _FASTER_COSTS[0], loss_allowed(_faster_floor(min_fidelity)))


def build_ladder(chosen: Candidate, min_fidelity: float, allocate: Allocate, build: BuildRung) -> list[Candidate]:
    """Slowest first, and all above the floor. Each rung is clearly faster than the one before it.

    A rung is dropped if a faster one is as faithful. The chosen model always stays: it was measured to meet the goal.
    """
    faster = _faster_rungs(chosen, min_fidelity, allocate, build)
    slower = _slower_rungs(chosen, min_fidelity, allocate, build)
    ladder = [*reversed(slower), chosen, *faster]
    return [
        rung
        for index, rung in enumerate(ladder)
        if rung is chosen or all(rung.fidelity > below.fidelity for below in ladder[index + 1 :])
    ]


def _faster_floor(min_fidelity: float) -> float:
    return 1 - _FASTER_LOSS * (1 - min_fidelity)


def _faster_rungs(chosen: Candidate, min_fidelity: float, allocate: Allocate, build: BuildRung) -> list[Candidate]:
    """Nearest to the chosen model first."""
    floor = _faster_floor(min_fidelity)
    max_loss = loss_allowed(floor)
    rungs = []
    above = chosen
    for factor in _FASTER_COSTS:
        relative_cost = min(chosen.relative_cost * factor, above.relative_cost * _FASTER_COSTS[0])
        max_cost = _DISTINCT * above.relative_cost
        for _ in range(_TRIES):
            allocation = allocate(Target(relative_cost, max_loss))[0]
            if allocation.relative_cost > max_cost:
                break
            rung = build([allocation], _FINETUNING)
            if rung.fidelity >= floor:
                if rung.relative_cost <= max_cost:
                    rungs.append(rung)
                    above = rung
                break
            max_loss = retreat(allocation.loss, loss_headroom(rung.fidelity, floor))
    return rungs


def _slower_rungs(chosen: Candidate, min_fidelity: float, allocate: Allocate, build: BuildRung) -> list[Candidate]:
    """Nearest to the chosen model first."""
    finetuning = 0.0 if chosen.fidelity >= _REFIT_SUFFICES else _FINETUNING
    rungs = []
    below = chosen
    for factor in _SLOWER_COSTS:
        relative_cost = chosen.relative_cost * factor
        if relative_cost >= _DISTINCT or below.fidelity >= _NOTHING_TO_GAIN:  # the dense model's cost is 1
            break
        allocation = allocate(Target(relative_cost, loss_allowed(min_fidelity)))[0]
        rung = build([allocation], finetuning)
        if rung.fidelity > below.fidelity and below.relative_cost <= _DISTINCT * rung.relative_cost:
            rungs.append(rung)
            below = rung
    return rungs
