"""One rule per kind of layer: its columns from its inputs' columns."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ticktrim.engine.kernels.tables import FINISHES, FOLDS, Kernel, whole_vectors
from ticktrim.engine.planner import products
from ticktrim.engine.planner.series import Column, Recipe, Series, SeriesSet, constant, padded
from ticktrim.graph.layers import (
    Activation,
    Affine,
    Cast,
    Combine,
    Concat,
    Conv,
    Crop,
    Layer,
    Normalize,
    Pool,
    Recurrent,
    Select,
    Softmax,
)
from ticktrim.graph.network import INPUT, Network


class Derivation:
    """The series that compute the `wanted` values of a network, and deliver each as a plain array."""

    def __init__(self, network: Network, wanted: Sequence[str]) -> None:
        self._network, self._set = network, SeriesSet()
        layers = network.needed(wanted)
        self._uses = Counter([*wanted, *(name for layer in layers for name in layer.inputs)])
        self._writers: dict[str, Recipe] = {}  # the values that one recipe writes and nothing else sees
        self._rectified: set[str] = set()
        window, pitch = network.signature.window, self._pitch(INPUT)
        self.ticks = Series(pitch, pitch)
        self._columns = {INPUT: [Column(self.ticks, window - 1 - step) for step in range(window)]}
        self._order = 0
        for layer in layers:
            self._columns[layer.name] = self._layer(layer)
            self._order += 1
        self.results = [self._deliver(name) for name in wanted]
        self.series = self._set.demanded(self.results)

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(np.float64 if name in self._network.doubles else np.float32)

    def _pitch(self, name: str) -> int:
        return whole_vectors(self._network.shapes[name].channels * self.dtype(name).itemsize)

    def _recipe(self, name: str, kernel: Kernel, **more: Any) -> Recipe:
        _, width, channels = self._network.shapes[name]
        double = name in self._network.doubles
        self._writers[name] = Recipe(kernel, self._order, width, channels, self._pitch(name), double=double, **more)
        return self._writers[name]

    def _each(self, recipe: Recipe, *operands: Sequence[Column]) -> list[Column]:
        """Step by step. An operand with a single step meets every step."""
        steps, taps = max(map(len, operands)), tuple(range(len(operands) - 1))
        whole = [list(columns) * (steps // len(columns)) for columns in operands]
        return [self._set.column(recipe, step, taps) for step in zip(*whole, strict=True)]

    def _layer(self, layer: Layer) -> list[Column]:
        name, source = layer.name, layer.inputs[0]
        x, shape, dtype = self._columns[source], self._network.shapes[source], self.dtype(source)
        match layer:
            case Crop():
                if source in self._rectified:
                    self._rectified.add(name)
                return x[layer.start : layer.stop : layer.stride]
            case Conv():
                recipe = self._recipe(name, Kernel.FOLD)
                return products.conv(self._set, recipe, layer, x, shape, source in self._rectified)
            case Recurrent():
                return products.recurrent(self._set, self._order, layer, x)
            case Pool():
                return self._pool(layer)
            case Activation():
                if layer.function == "relu":
                    self._rectified.add(name)
                return self._finished(layer, layer.function, [layer.alpha, layer.beta])
            case Softmax():
                return self._finished(layer, "log_softmax" if layer.log else "softmax", [0])
            case Normalize():
                return self._finished(layer, "normalize", [layer.epsilon])
            case Affine() if layer.scale.shape[:2] == layer.shift.shape[:2] == (1, 1):
                return self._finished(layer, "affine", [layer.scale[0, 0], layer.shift[0, 0]])
            case Affine():
                for how, steps, neutral in (("mul", layer.scale, 1), ("add", layer.shift, 0)):
                    if (steps != neutral).any():
                        x = self._fold(name, how, x, [constant(step.astype(dtype)) for step in steps])
                return x
            case Combine():
                return self._fold(name, layer.operation, x, self._columns[layer.inputs[1]])
            case Concat():
                sizes = np.array([self._network.shapes[part].channels for part in layer.inputs]) * dtype.itemsize
                recipe = self._recipe(name, Kernel.JOIN, targets=np.stack([sizes.cumsum() - sizes, sizes], 1))
                return self._each(recipe, x, *(self._columns[part] for part in layer.inputs))
            case Select():
                position, channel = np.divmod(layer.index, shape.channels)
                offsets = constant((position * self._pitch(source) + channel * dtype.itemsize).astype(np.int32))
                recipe = self._recipe(name, Kernel.GATHER, sources=np.zeros((len(layer.index), 1), int))
                return self._each(recipe, [offsets], x)
            case Cast():
                return self._each(self._recipe(name, Kernel.CAST), x)
        raise TypeError(f"{type(layer).__name__} has no streaming rule")

    def _fold(self, name: str, how: str, *operands: Sequence[Column]) -> list[Column]:
        return self._each(self._recipe(name, Kernel.FOLD, variant=FOLDS.index(how)), *operands)

    def _finished(self, layer: Layer, function: str, parameters: list[Any]) -> list[Column]:
        """Fused into the recipe that writes its input, or else applied to a copy."""
        source = layer.inputs[0]
        columns = self._columns[source]
        if source in self._writers and self._uses[source] == 1:
            self._writers[layer.name] = self._writers[source]
        else:
            columns = self._fold(layer.name, "add", columns)
        numbers = padded(np.array(parameters, self.dtype(source)))
        self._writers[layer.name].finishes.append((FINISHES.index(function), numbers))
        return columns

    def _pool(self, layer: Pool) -> list[Column]:
        source, (_, width, channels) = layer.inputs[0], self._network.shapes[layer.name]
        shape, dtype, is_max = self._network.shapes[source], self.dtype(source), layer.kind == "max"
        start = constant(np.full((1, channels), -np.inf if is_max else 0, dtype))
        recipe = self._recipe(layer.name, Kernel.FOLD, variant=FOLDS.index("max" if is_max else "add"))
        recipe.sources, recipe.padding = products.positions_read(layer.across, shape.width), start.series
        recipe.accumulates = True
        columns = products.slide(self._set, recipe, start, self._columns[source], layer.time)
        if is_max:
            return columns
        across = (recipe.sources >= 0).sum(axis=1, keepdims=True) * np.ones((width, channels), dtype)
        counts = [len(column.series.taps) for column in columns]
        if layer.count_padding:
            across[:], counts = layer.across.taps, [layer.time.taps] * len(columns)
        divisors = {count: constant((count * across).astype(dtype)) for count in set(counts)}
        return self._fold(layer.name, "div", columns, [divisors[count] for count in counts])

    def _deliver(self, name: str) -> Series:
        steps, width, channels = self._network.shapes[name]
        row = channels * self.dtype(name).itemsize
        targets = np.stack([np.arange(steps) * width * row, np.full(steps, row)], 1)
        recipe = Recipe(Kernel.JOIN, self._order, width, channels, row, targets=targets)
        columns = self._columns[name]
        series = self._set.column(recipe, [columns[-1], *columns], tuple(range(steps)), lag=0).series
        series.size = steps * width * row
        return series
