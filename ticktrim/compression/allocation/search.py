"""Finds the widths that keep the most fidelity at a given cost, from the curves and from measured times."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np

from ticktrim.compression.allocation.solve import Picks, optimal_path, threshold_path
from ticktrim.compression.outcome import Curve
from ticktrim.compression.pruning.prune import HISTORY, Widths

AllocationRule = Literal["exact", "uniform", "threshold"]
Timed = TypeVar("Timed")  # whatever can be timed: the search never looks inside

_TABLE_RANGE = 3.0  # a cost table is trusted up to this many times away from the cost at which it was measured
_NEAR = 1.5  # and no other is measured within this many times
_WIDER_OPTIONS = 2  # how many of a layer's options a table covers on each side of the present one
_NARROWER_OPTIONS = 3
_MAX_TABLES = 6  # on one walk
_TIMINGS = 3  # an allocation's cost is the median of this many
_WIDTH_LOSS_LEFT = 0.4  # the fraction of a width's loss that remains after fine-tuning
_HISTORY_LOSS_LEFT = 0.8  # more of history's remains: fine-tuning cannot bring ticks back


@dataclass(frozen=True)
class Target:
    """What the allocator is asked for. Where the two limits conflict, the loss wins."""

    relative_cost: float  # at most this fraction of the dense model's cost
    max_loss: float  # of fidelity, as the curves predict it


@dataclass(frozen=True)
class Allocation:
    """A width for each layer that has a curve."""

    widths: Widths
    relative_cost: float  # measured on the whole model
    loss: float  # of fidelity, as the curves predict it


class Search(Generic[Timed]):
    """The allocator for one set of curves. It remembers its timings, so that later targets need few new ones.

    A layer's cost depends on its neighbours' widths and on the history, so no one table of costs holds everywhere.
    The search walks towards the target. At each stop it times the whole model with one layer changed at a time,
    and solves that table exactly, in log time, where those effects nearly add up.
    """

    def __init__(
        self,
        curves: Sequence[Curve],
        build: Callable[[Widths], Timed],
        time_costs: Callable[[Sequence[Timed]], np.ndarray],
        rule: AllocationRule = "exact",
        finetuned: bool = False,
    ) -> None:
        """`build` makes a model with the given widths, and `time_costs` gives such models' relative costs.

        `finetuned` says that the result will be fine-tuned, which changes what is cheap to lose.
        """
        self._curves = curves
        self._build = build
        self._time_costs = time_costs
        self._rule = rule
        self._losses = [_losses_along(curve, finetuned) for curve in curves]
        self._allocations: dict[Picks, Allocation] = {}
        self._paths: dict[Picks, list[Picks]] = {}  # each table's solution, by the centre that it was measured around

    def allocate(self, target: Target, start: Allocation | None = None) -> list[Allocation]:
        """Allocations within the target, least loss first. If there is none, the cheapest within its loss.

        The walk begins at the dense model, or at `start`, which saves timings if it is near the target.
        """
        if self._rule != "exact":
            return [self._timed(self._first_within(self._baseline_path(), target))]
        dense = (0,) * len(self._curves)
        if self._cost(dense) <= target.relative_cost:
            return [self._timed(dense)]
        stops = self._walk(dense if start is None else self._picks(start.widths), target)
        visited = [self._timed(picks) for picks in dict.fromkeys([dense, *stops])]
        within = [allocation for allocation in visited if allocation.relative_cost <= target.relative_cost]
        if not within:
            allowed = (allocation for allocation in visited if allocation.loss <= target.max_loss)
            return [min(allowed, key=lambda allocation: allocation.relative_cost)]
        return sorted(within, key=lambda allocation: allocation.loss)

    def _walk(self, here: Picks, target: Target) -> list[Picks]:
        """Steps from table to table, until a step stays near the table that it was taken from."""
        stops = []
        for _ in range(_MAX_TABLES):
            centre = self._table_near(here)
            centre_cost = self._cost(centre)
            step_cost = float(np.clip(target.relative_cost, centre_cost / _TABLE_RANGE, centre_cost * _TABLE_RANGE))
            here = self._first_within(self._paths[centre], Target(step_cost, target.max_loss))
            stops.append(here)
            if self._loss(here) > target.max_loss:  # the table reaches no widths that lose so little
                if here not in self._paths:
                    self._paths[here] = self._solve_around(here)
            elif self._are_near(here, centre):
                break
        return stops

    def _table_near(self, picks: Picks) -> Picks:
        """The centre of a table that holds at `picks`. If there is none yet, one is measured there."""
        if picks in self._paths:
            return picks
        for centre in self._paths:
            if self._are_near(centre, picks):
                return centre
        self._paths[picks] = self._solve_around(picks)
        return picks

    def _solve_around(self, centre: Picks) -> list[Picks]:
        centre_model = self._build(self._widths(centre))
        covered = [self._options_near(layer, present) for layer, present in enumerate(centre)]
        log_costs = []
        for layer, options in enumerate(covered):
            variants = [(*centre[:layer], option, *centre[layer + 1 :]) for option in options]
            models = [centre_model if picks == centre else self._build(self._widths(picks)) for picks in variants]
            log_costs.append(np.log(self._time_costs(models)).tolist())
        losses = [row[options.start : options.stop] for row, options in zip(self._losses, covered, strict=True)]
        # The solver counts each layer's options from the first one that the table covers.
        return [
            tuple(options[pick] for options, pick in zip(covered, picks, strict=True))
            for picks in optimal_path(log_costs, losses)
        ]

    def _options_near(self, layer: int, present: int) -> range:
        options = range(len(self._curves[layer].points))
        if self._curves[layer].layer == HISTORY:  # it moves the cost more than any width
            return options
        return options[max(0, present - _WIDER_OPTIONS) : present + _NARROWER_OPTIONS + 1]

    def _baseline_path(self) -> list[Picks]:
        if self._rule == "threshold":
            return threshold_path([[point.fidelity for point in curve.points] for curve in self._curves])
        # Uniform: every layer keeps the same fraction of its width, and history stays whole.
        return threshold_path(
            [[1.0] if curve.layer == HISTORY else [1 - point.ratio for point in curve.points] for curve in self._curves]
        )

    def _first_within(self, path: list[Picks], target: Target) -> Picks:
        """The first on the path at which the whole model, timed, is cheap enough, or else the last one allowed."""
        allowed = [picks for picks in path if self._loss(picks) <= target.max_loss] or path[:1]
        last = len(allowed) - 1
        first = bisect_left(allowed, True, hi=last, key=lambda picks: self._cost(picks) <= target.relative_cost)
        return allowed[first]

    def _timed(self, picks: Picks) -> Allocation:
        if picks not in self._allocations:
            widths = self._widths(picks)
            model = self._build(widths)
            cost = float(np.median([self._time_costs([model]) for _ in range(_TIMINGS)]))
            self._allocations[picks] = Allocation(widths, cost, self._loss(picks))
        return self._allocations[picks]

    def _cost(self, picks: Picks) -> float:
        return self._timed(picks).relative_cost

    def _are_near(self, one: Picks, other: Picks) -> bool:
        return 1 / _NEAR < self._cost(one) / self._cost(other) < _NEAR

    def _loss(self, picks: Picks) -> float:
        return sum(row[pick] for row, pick in zip(self._losses, picks, strict=True))

    def _widths(self, picks: Picks) -> Widths:
        return {curve.layer: curve.points[pick].width for curve, pick in zip(self._curves, picks, strict=True)}

    def _picks(self, widths: Widths) -> Picks:
        return tuple([point.width for point in curve.points].index(widths[curve.layer]) for curve in self._curves)


def _losses_along(curve: Curve, finetuned: bool) -> list[float]:
    left = 1.0
    if finetuned:
        left = _HISTORY_LOSS_LEFT if curve.layer == HISTORY else _WIDTH_LOSS_LEFT
    return [left * max(0.0, 1 - point.fidelity) for point in curve.points]
