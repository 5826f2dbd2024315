"""Closes the loop between a goal and the finished model, and builds the ladder around the result."""

from collections.abc import Callable

import numpy as np

from ticktrim.bundle.manifest import HEADROOM
from ticktrim.compression.allocation.search import Plan
from ticktrim.compression.goal import Measurement, as_model
from ticktrim.compression.workshop import Candidate, Workshop
from ticktrim.errors import BudgetError
from ticktrim.graph.network import Network
from ticktrim.measure.served import ServerTimer
from ticktrim.units import format_us

Tune = Callable[[Network], Network] | None
Say = Callable[[str], None]

_AIMS = 4
_ATTEMPTS = 4
_FASTER = (0.7, 0.45, 0.3)  # the ladder's costs, against the chosen model's
_SLOWER = (1.5, 2.3)
_RUNG_ROOM = 0.6  # of the loss that the floor allows, for a faster rung: it serves later, on a market that has moved
_REFIT_SUFFICES = 0.99  # above this, slower rungs gain little from fine-tuning, and it takes them the most memory
_DISTINCT = 0.88  # a rung costs at most this much of the one above


def loss_allowed(min_fidelity: float) -> float:
    """What the curves may predict in all. Refitting the whole model wins some of it back."""
    return 1.3 * (1 - min_fidelity)


def fit(
    workshop: Workshop, dense: Candidate, rehearsal: ServerTimer, tune: Tune, say: Say
) -> tuple[Candidate, Measurement]:
    """The most faithful model found that meets the goal."""
    goal = rehearsal.goal
    judged = []
    excess = rehearsal.estimate(dense.model)
    if excess <= 1 / HEADROOM:
        judged.append((dense, rehearsal.verdict(dense.model)))
        if goal.is_met(judged[0][1]):
            return judged[0]
        excess = goal.excess(judged[0][1])
    share, most_loss = 1 / excess, loss_allowed(goal.min_fidelity)
    made, unfaithful = set(), []
    too_lossy = np.inf  # the least predicted loss that ended below the floor
    for _ in range(_ATTEMPTS):
        aimed, plans = _aim(workshop, rehearsal, share, most_loss)
        if plans[0].choice in made and not any(goal.is_met(verdict) for _, verdict in judged):
            aimed, plans = share, workshop.plans(share, most_loss)  # the verdict outranks hasty estimates
        if plans[0].choice in made:
            break
        share = aimed
        made.add(plans[0].choice)
        candidate, plan = workshop.make(plans, tune)
        room = (1 - goal.min_fidelity) / max(1 - candidate.fidelity, 1e-6)
        if room < 1:
            say(f"  fidelity {candidate.fidelity:.4f} is below the floor: pruning less")
            unfaithful.append(candidate.fidelity)
            too_lossy = min(too_lossy, plans[0].loss)
            most_loss = plans[0].loss * max(0.85 * room, 0.1)
            continue
        verdict = rehearsal.verdict(candidate.model)
        say(f"  {_figures(candidate, verdict)}")
        judged.append((candidate, verdict))
        if goal.excess(verdict) <= 1.04:  # the aim has headroom, and another attempt would chase noise
            break
        held_back = plan.share > share  # by the loss allowed
        if held_back and not goal.is_met(verdict):  # the last of the room is better spent than the run lost
            most_loss = min(max(most_loss, plan.loss) * float(np.clip(0.9 * room, 1.1, 3)), 0.999 * too_lossy)
        elif held_back:
            if room < 1.3:
                break
            most_loss = max(most_loss, plan.loss) * min(0.9 * room, 3)
        share = min(share, plan.share / goal.excess(verdict))
    judged = judged or [(dense, rehearsal.verdict(dense.model))]
    best = min(judged, key=lambda pair: (not goal.is_met(pair[1]), goal.excess(pair[1])))
    if not goal.is_met(best[1]):
        cause = f", and a cheaper one had fidelity {max(unfaithful):.4f}" if unfaithful else ""
        if not workshop.can_shrink:
            cause += ". No layer can shrink (`ticktrim inspect` says why)"
        raise BudgetError(
            f"no model with fidelity {goal.min_fidelity:g} or more reaches {goal}. The best had "
            f"{_figures(*best)} and took {best[1].load:.0%} of a core{cause}: "
            "relax the target, --rate or --min-fidelity"
        )
    return best


def _aim(workshop: Workshop, rehearsal: ServerTimer, share: float, most_loss: float) -> tuple[float, list[Plan]]:
    """Tail latency is not proportional to cost, so time unfitted models until one lands just inside the goal."""
    inside: tuple[float, list[Plan]] | None = None
    too_slow = np.inf
    for _ in range(_AIMS):
        plans = workshop.plans(share, most_loss)
        excess = rehearsal.estimate(as_model(workshop.search.sketch(plans[0].choice)))
        if excess <= 1:
            inside = share, plans
            if excess > 0.9 or plans[0].loss == 0:
                break
        elif plans[0].share > share:  # nothing faster is allowed
            break
        else:
            too_slow = plans[0].share
        share = min(plans[0].share / excess**1.2 * 0.98, 0.97 * too_slow)
        if inside and share <= inside[0]:
            break
    return inside or (share, workshop.plans(share, most_loss))


def build_ladder(workshop: Workshop, chosen: Candidate, min_fidelity: float, tune: Tune) -> list[Candidate]:
    """Slowest first, all above the floor. Each rung is clearly faster than the one before, and but for the
    chosen one, which has the verdict, more faithful than every faster one."""
    ladder = [chosen]
    floor = 1 - _RUNG_ROOM * (1 - min_fidelity)
    most_loss = loss_allowed(floor)
    for factor in _FASTER:
        share = min(chosen.share * factor, ladder[-1].share * _FASTER[0])
        for _ in range(2):
            plans = workshop.plans(share, most_loss)
            if plans[0].share > _DISTINCT * ladder[-1].share:
                break
            rung, _ = workshop.make(plans[:1], tune)
            if rung.fidelity >= floor:
                if rung.share <= _DISTINCT * ladder[-1].share:
                    ladder.append(rung)
                break
            most_loss = plans[0].loss * 0.85 * (1 - floor) / (1 - rung.fidelity)
    if chosen.fidelity >= _REFIT_SUFFICES:
        tune = None
    for factor in _SLOWER:
        if chosen.share * factor < _DISTINCT and ladder[0].fidelity < 0.9999:
            rung, _ = workshop.make(workshop.plans(chosen.share * factor, loss_allowed(min_fidelity))[:1], tune)
            if rung.fidelity > ladder[0].fidelity and _DISTINCT * rung.share >= ladder[0].share:
                ladder.insert(0, rung)
    return [
        rung
        for index, rung in enumerate(ladder)
        if rung is chosen or all(rung.fidelity > faster.fidelity for faster in ladder[index + 1 :])
    ]


def _figures(candidate: Candidate, verdict: Measurement) -> str:
    return (
        f"fidelity {candidate.fidelity:.4f}, tick-latency p99 {format_us(verdict.model.p99_us)}, "
        f"a {verdict.speedup:.2f}× speed-up"
    )
