"""Finds the widths that keep the most fidelity at a given cost, from the curves and from measured times."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ticktrim.compression.allocation.solve import Choice, optimal_path, threshold_path
from ticktrim.compression.goal import EngineTimer
from ticktrim.compression.outcome import Curve
from ticktrim.compression.pruning.prune import HISTORY, Pruner, Widths
from ticktrim.compression.quantization import Precisions, Ranges, quantize
from ticktrim.engine.model import Model
from ticktrim.graph.network import Network

Allocation = Literal["exact", "uniform", "threshold"]

_LONGEST_STEP = 3.0  # a table is trusted this many times away from the cost at which it was measured
_NEAR = 1.5  # and is not measured again within this
_REACH = (2, 3)  # the options that a table covers, above and below the present one
_MOST_TABLES = 6
_TUNED_WIDTH, _TUNED_HISTORY = 0.4, 0.8  # of a curve's loss, what fine-tuning leaves: it cannot bring ticks back


@dataclass(frozen=True)
class Plan:
    choice: Choice
    widths: Widths
    share: float  # of the dense model's cost, measured on the whole model
    loss: float  # of fidelity, as the curves predict it


class Search:
    """A layer's cost depends on its neighbours' widths and on the history, so no one table holds everywhere.

    The search walks from the dense model towards the target. At each stop it times the whole model with one
    layer changed at a time, and solves that table exactly, in log time, where those effects nearly add up.
    """

    def __init__(
        self, pruner: Pruner, curves: Sequence[Curve], stopwatch: EngineTimer, allocation: Allocation, tuned: bool
    ):
        self._pruner, self._curves, self._stopwatch, self._allocation = pruner, curves, stopwatch, allocation
        weights = [1 if not tuned else _TUNED_HISTORY if curve.layer == HISTORY else _TUNED_WIDTH for curve in curves]
        self._losses = [
            [weight * max(0.0, 1 - point.fidelity) for point in curve.points]
            for weight, curve in zip(weights, curves, strict=True)
        ]
        self._precisions: Precisions = {}
        self._ranges: Ranges = {}
        self._plans: dict[Choice, Plan] = {}
        self._paths: dict[Choice, list[Choice]] = {}  # by the point that each table was measured around
        self._start: Choice = (0,) * len(curves)

    def use_int8(self, precisions: Precisions, ranges: Ranges) -> None:
        """From now on, time every model with these precisions."""
        if precisions != self._precisions:
            self._precisions, self._ranges, self._plans, self._paths = precisions, ranges, {}, {}

    def sketch(self, choice: Choice) -> Network:
        return quantize(self._pruner.sketch(self._widths(choice)), self._precisions, self._ranges)

    def _timed(self, choice: Choice) -> Model:
        return self._stopwatch.sketch(self.sketch(choice))

    def plans(self, share: float, most_loss: float) -> list[Plan]:
        """Plans that cost at most `share`, likeliest best first, or else the fastest within `most_loss`."""
        if self._allocation != "exact":
            return [self._along(self._baseline(), share, most_loss)]
        found = [self._plan((0,) * len(self._curves))]
        if found[0].share <= share:
            return found
        centre = self._plan(self._start)
        for _ in range(_MOST_TABLES):
            centre = self._nearest_table(centre)
            step = float(np.clip(share, centre.share / _LONGEST_STEP, centre.share * _LONGEST_STEP))
            plan = self._along(self._paths[centre.choice], step, most_loss)
            found.append(plan)
            if _is_near(plan.share, centre.share):
                break
            centre = plan
        self._start = found[-1].choice
        fitting = {plan.choice: plan for plan in found if plan.share <= share}
        return sorted(fitting.values(), key=lambda plan: plan.loss) or [min(found, key=lambda plan: plan.share)]

    def _baseline(self) -> list[Choice]:
        if self._allocation == "threshold":
            return threshold_path([[point.fidelity for point in curve.points] for curve in self._curves])
        kept = [[1 - point.ratio for point in curve.points] for curve in self._curves]
        return threshold_path(
            [row[:1] if c.layer == HISTORY else row for c, row in zip(self._curves, kept, strict=True)]
        )

    def _nearest_table(self, plan: Plan) -> Plan:
        for choice in self._paths:
            if _is_near(self._plan(choice).share, plan.share):
                return self._plan(choice)
        self._paths[plan.choice] = self._solve_around(plan.choice)
        return plan

    def _solve_around(self, centre: Choice) -> list[Choice]:
        base = self._timed(centre)
        options, costs, losses = [], [], []
        for layer, (present, row) in enumerate(zip(centre, self._losses, strict=True)):
            # History is always covered whole: it moves the cost more than any width.
            above, below = (len(row),) * 2 if self._curves[layer].layer == HISTORY else _REACH
            near = range(max(0, present - above), min(len(row), present + below + 1))
            variants = ((*centre[:layer], option, *centre[layer + 1 :]) for option in near)
            shares = self._stopwatch.shares([base if each == centre else self._timed(each) for each in variants])
            options.append(near)
            costs.append(np.log(shares).tolist())
            losses.append(row[near.start : near.stop])
        return [tuple(map(range.__getitem__, options, choice)) for choice in optimal_path(costs, losses)]

    def _along(self, path: list[Choice], share: float, most_loss: float) -> Plan:
        """The first choice on the path at which the whole model, timed, costs no more than `share`."""
        path = [choice for choice in path if self._loss(choice) <= most_loss] or path[:1]
        first = bisect_left(path, True, hi=len(path) - 1, key=lambda choice: self._plan(choice).share <= share)
        return self._plan(path[first])

    def _plan(self, choice: Choice) -> Plan:
        if choice not in self._plans:
            model = self._timed(choice)
            share = float(np.median([self._stopwatch.shares([model]) for _ in range(3)]))
            self._plans[choice] = Plan(choice, self._widths(choice), share, self._loss(choice))
        return self._plans[choice]

    def _widths(self, choice: Choice) -> Widths:
        return {curve.layer: curve.points[option].width for curve, option in zip(self._curves, choice, strict=True)}

    def _loss(self, choice: Choice) -> float:
        return sum(row[option] for row, option in zip(self._losses, choice, strict=True))


def _is_near(share: float, other: float) -> bool:
    return 1 / _NEAR < share / other < _NEAR
