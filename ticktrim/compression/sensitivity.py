"""Sensitivity curves: one layer pruned further and further while the others stay dense."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ticktrim.compression.outcome import Curve, Point
from ticktrim.compression.pruning.calibration import Pass, weight_layers
from ticktrim.compression.pruning.criteria import zero_smallest
from ticktrim.compression.pruning.linear import WeightLayer
from ticktrim.compression.pruning.prune import HISTORY, Pruner
from ticktrim.compression.samples import WORST_FIDELITY, evenly
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import execute, signals
from ticktrim.graph.layers import Recurrent
from ticktrim.graph.network import Network

RATIOS = tuple(step / 10 for step in range(10))
Options = Mapping[str, Sequence[tuple[float, int]]]  # by layer, each (ratio, width) to try, dense first


class Judge:
    """Scores networks against the dense one on the same windows, and counts how often it ran one."""

    def __init__(self, dense: Network, windows: np.ndarray, labels: np.ndarray | None = None) -> None:
        self._dense, self._windows, self._labels = dense, windows, labels
        self._stages = Pass(dense, windows)
        self._reached = 0
        self.signals = signals(dense, windows)
        self.evaluations = 1

    def point(self, ratio: float, width: int, network: Network | None) -> Point:
        """None stands for the dense network, which is not run again."""
        found = self.signals if network is None else self.run(network)
        accuracy = None
        if self._labels is not None and found.ndim == 2 and found.shape[1] > max(1, self._labels.max()):
            known = self._labels >= 0
            accuracy = float(np.mean(found.argmax(axis=1)[known] == self._labels[known])) if known.any() else None
        return Point(ratio, width, max(fidelity(found, self.signals), WORST_FIDELITY), accuracy)

    def run(self, network: Network) -> np.ndarray:
        """Starts from the dense values just before the first layer that differs."""
        self.evaluations += 1
        same = [ours is theirs for ours, theirs in zip(self._dense.layers, network.layers, strict=False)]
        first = same.index(False) if False in same else 0
        if first < self._reached:
            self._stages = Pass(self._dense, self._windows)
        self._reached = first
        self._stages.reach(self._dense.layers[first])
        return execute(network, self._stages.values, [network.output])[0].reshape(self.signals.shape)


def tenths(pruner: Pruner) -> Options:
    """The ratios 0, 0.1 … 0.9 of every layer."""
    options = {
        name: [(ratio, max(1, round(width * (1 - ratio)))) for ratio in RATIOS]
        for name, width in pruner.dense_widths.items()
    }
    return _possible(pruner, options)


def fast_sizes(pruner: Pruner, lanes: int = 8) -> Options:
    """Widths that fill vector registers, about a factor of 1.4 apart: one channel past a register costs as
    much as a full one. Which of them this CPU rewards is left to the measured costs."""
    options = {}
    for name, width in pruner.dense_widths.items():
        if name == HISTORY:
            sizes = [round(width * share) for share in (0.8, 0.65, 0.5, 0.4, 0.32, 0.25, 0.18, 0.12, 0.06)]
        elif pruner.groups[name].kind == "heads":
            sizes = [round(width * eighths / 8) for eighths in range(1, 8)]
        else:
            sizes = [lanes // 2, lanes] + [lanes * base << shift for base in (2, 3) for shift in range(10)]
            sizes = sorted(size for size in sizes if size < width)[-8:] or [width // 2]
        options[name] = [(1 - size / width, size) for size in sorted({width, *sizes} - {0}, reverse=True)]
    return _possible(pruner, options)


def _possible(pruner: Pruner, options: dict[str, list[tuple[float, int]]]) -> Options:
    options[HISTORY] = [option for option in options[HISTORY] if pruner.allows_history(option[1])]
    return {name: tried for name, tried in options.items() if len({width for _, width in tried}) > 1}


def structured_curves(pruner: Pruner, judge: Judge, options: Options) -> Iterator[Curve]:
    for name, tried in options.items():
        whole = pruner.dense_widths[name]
        points = []
        for ratio, width in tried:
            network = None
            if ratio > 0:
                network = pruner.prune({HISTORY: width}) if name == HISTORY else pruner.prune_one(name, width)
            points.append(judge.point(ratio, width, network))
        yield Curve(name, "history" if name == HISTORY else pruner.groups[name].kind, whole, tuple(points))


def allocation_curves(pruner: Pruner, windows: np.ndarray, history: bool = True) -> tuple[Curve, ...]:
    """The curves that the allocator chooses from."""
    options = {name: tried for name, tried in fast_sizes(pruner).items() if history or name != HISTORY}
    judge = Judge(pruner.dense, windows[evenly(len(windows), min(1024, len(pruner.windows) // 2))])
    return tuple(structured_curves(pruner, judge, options))


def unstructured_curves(dense: Network, judge: Judge) -> Iterator[Curve]:
    for layer in weight_layers(dense):
        size = layer.weight.size + (layer.recurrence.size if isinstance(layer, Recurrent) else 0)
        points = [
            judge.point(ratio, round(size * (1 - ratio)), dense.replacing(sparse(layer, ratio)) if ratio else None)
            for ratio in RATIOS
        ]
        yield Curve(layer.name, "weights", size, tuple(points))


def sparse(layer: WeightLayer, ratio: float) -> WeightLayer:
    """The layer with that share of its weights, the smallest, set to zero."""
    if isinstance(layer, Recurrent):
        layer = replace(layer, recurrence=zero_smallest(layer.recurrence, ratio))
    return replace(layer, weight=zero_smallest(layer.weight, ratio))
