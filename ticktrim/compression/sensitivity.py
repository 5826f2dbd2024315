"""Sensitivity curves: one layer pruned further and further while the others stay dense."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ticktrim.classes import class_order
from ticktrim.compression.outcome import Curve, Point
from ticktrim.compression.pruning.calibration import PartialForward, weight_layers
from ticktrim.compression.pruning.criteria import zero_smallest
from ticktrim.compression.pruning.linear import WeightLayer
from ticktrim.compression.pruning.prune import HISTORY, Pruner
from ticktrim.compression.samples import WORST_FIDELITY, Sample, evenly
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import execute, signals
from ticktrim.graph.layers import Recurrent
from ticktrim.graph.network import Network

Options = Mapping[str, Sequence[tuple[float, int]]]  # by layer, each (ratio, width) to try, dense first

RATIOS = tuple(step / 10 for step in range(10))
_HISTORY_FRACTIONS = (0.8, 0.65, 0.5, 0.4, 0.32, 0.25, 0.18, 0.12, 0.06)
_HEAD_FRACTIONS = tuple(eighths / 8 for eighths in range(1, 8))
_VECTOR_WIDTHS = sorted([4, 8, *(base << doublings for base in (16, 24) for doublings in range(10))])  # 16, 24, 32, 48…
_MAX_WIDTHS = 8  # tried for one layer, besides its dense width
_MAX_SCORED_WINDOWS = 1024


class FidelityScorer:
    """Scores networks against the dense one on the same windows, and counts how often it ran one."""

    def __init__(self, dense: Network, windows: np.ndarray, labels: np.ndarray | None = None) -> None:
        self._dense = dense
        self._windows = windows
        self._labels = labels
        self._forward = PartialForward(dense, windows)
        self._reached = 0  # the index of the layer that `_forward` has stopped before
        self.signals = signals(dense, windows)
        self.evaluations = 1

    def point(self, ratio: float, width: int, network: Network) -> Point:
        found = self.signals if network is self._dense else self.run(network)
        return Point(ratio, width, max(fidelity(found, self.signals), WORST_FIDELITY), self._accuracy(found))

    def run(self, network: Network) -> np.ndarray:
        """The network's signals. Up to its first changed layer, the dense network's values are reused."""
        self.evaluations += 1
        same = [ours is theirs for ours, theirs in zip(self._dense.layers, network.layers, strict=False)]
        first_changed = same.index(False) if False in same else 0
        if first_changed < self._reached:
            self._forward = PartialForward(self._dense, self._windows)
        self._reached = first_changed
        self._forward.reach(self._dense.layers[first_changed])
        return execute(network, self._forward.values, [network.output])[0].reshape(self.signals.shape)

    def _accuracy(self, found: np.ndarray) -> float | None:
        """None unless some labels are known and the signal's columns are their classes."""
        order = class_order(self._dense.signature.meaning.outputs, found.shape[-1]) if found.ndim == 2 else None
        if self._labels is None or order is None or not 0 <= self._labels.max() < len(order.columns):
            return None
        known = self._labels >= 0
        return float(np.mean(order.arranged(found).argmax(axis=1)[known] == self._labels[known]))


def allocation_curves(pruner: Pruner, windows: np.ndarray, history: bool = True) -> tuple[Curve, ...]:
    """The curves that the allocator chooses from. Without `history`, the model keeps its whole window."""
    options = {name: tried for name, tried in vector_widths(pruner).items() if history or name != HISTORY}
    count = min(_MAX_SCORED_WINDOWS, len(pruner.windows) // 2)  # the pruner's are as many as fit in memory
    scorer = FidelityScorer(pruner.dense, windows[evenly(len(windows), count)])
    return tuple(structured_curves(pruner, scorer, options))


@dataclass(frozen=True)
class Sweep:
    """Every layer's curve, and how many networks were run to find them."""

    curves: tuple[Curve, ...]
    evaluations: int


def sweep(
    network: Network,
    calibration_windows: np.ndarray,
    validation: Sample,
    criterion: Literal["refit", "l1", "unstructured"],
    on_curve: Callable[[Curve], None],
) -> Sweep:
    """The curves for a person to read: every layer at the same `RATIOS`."""
    pruner = Pruner(network, calibration_windows, "refit" if criterion == "refit" else "l1")
    scorer = FidelityScorer(pruner.dense, validation.windows, validation.labels)
    if criterion == "unstructured":
        found = unstructured_curves(pruner.dense, scorer)
    else:
        found = structured_curves(pruner, scorer, ratio_grid(pruner))
    curves = []
    for curve in found:
        on_curve(curve)
        curves.append(curve)
    return Sweep(tuple(curves), scorer.evaluations)


def ratio_grid(pruner: Pruner) -> Options:
    """The ratios 0, 0.1 … 0.9 of every layer."""
    options = {
        name: [(ratio, max(1, round(width * (1 - ratio)))) for ratio in RATIOS]
        for name, width in pruner.dense_widths.items()
    }
    return _possible(pruner, options)


def vector_widths(pruner: Pruner) -> Options:
    """Widths that fill vector registers, since one channel past a register costs as much as a full register.

    Which of them this CPU rewards is left to the measured costs.
    """
    options = {}
    for name, dense_width in pruner.dense_widths.items():
        if name == HISTORY:
            widths = [round(dense_width * fraction) for fraction in _HISTORY_FRACTIONS]
        elif pruner.groups[name].kind == "heads":
            widths = [round(dense_width * fraction) for fraction in _HEAD_FRACTIONS]
        else:
            narrower = [width for width in _VECTOR_WIDTHS if width < dense_width]
            widths = narrower[-_MAX_WIDTHS:] or [dense_width // 2]
        widest_first = sorted({dense_width, *widths} - {0}, reverse=True)
        options[name] = [(1 - width / dense_width, width) for width in widest_first]
    return _possible(pruner, options)


def _possible(pruner: Pruner, options: dict[str, list[tuple[float, int]]]) -> Options:
    """Without the histories that the network cannot run on, and the layers that are left with one width."""
    options[HISTORY] = [(ratio, ticks) for ratio, ticks in options[HISTORY] if pruner.allows_history(ticks)]
    return {name: tried for name, tried in options.items() if len({width for _, width in tried}) > 1}


def structured_curves(pruner: Pruner, scorer: FidelityScorer, options: Options) -> Iterator[Curve]:
    """Whole channels, heads or ticks are removed."""
    for name, tried in options.items():
        points = []
        for ratio, width in tried:
            if ratio == 0:
                network = pruner.dense
            elif name == HISTORY:
                network = pruner.prune({HISTORY: width})
            else:
                network = pruner.prune_one(name, width)
            points.append(scorer.point(ratio, width, network))
        kind = "history" if name == HISTORY else pruner.groups[name].kind
        yield Curve(name, kind, pruner.dense_widths[name], tuple(points))


def unstructured_curves(dense: Network, scorer: FidelityScorer) -> Iterator[Curve]:
    """Single weights are set to zero."""
    for layer in weight_layers(dense):
        size = layer.weight.size + (layer.recurrence.size if isinstance(layer, Recurrent) else 0)
        points = []
        for ratio in RATIOS:
            network = dense.replacing(sparse(layer, ratio)) if ratio else dense
            points.append(scorer.point(ratio, round(size * (1 - ratio)), network))
        yield Curve(layer.name, "weights", size, tuple(points))


def sparse(layer: WeightLayer, ratio: float) -> WeightLayer:
    """The layer with that fraction of its weights, the smallest, set to zero."""
    if isinstance(layer, Recurrent):
        layer = replace(layer, recurrence=zero_smallest(layer.recurrence, ratio))
    return replace(layer, weight=zero_smallest(layer.weight, ratio))
