"""A model as an ordered list of typed layers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ticktrim.graph.layers import Cast, Layer, Shape, int8_of
from ticktrim.graph.signature import Signature

INPUT = "input"  # the window, (T, 1, features), whatever the ONNX input's name and layout


def is_double(layer: Layer, doubles: Collection[str]) -> bool:
    """Whether the layer's value is float64, given the earlier values that are. Only a `Cast` narrows."""
    return not isinstance(layer, Cast) and any(name in doubles for name in layer.inputs)


@dataclass(frozen=True, eq=False)
class Network:
    """Each layer follows those that it reads. The last one's value, reshaped, is the signal."""

    signature: Signature
    layers: tuple[Layer, ...]
    calibration: np.ndarray | None = None  # some real windows, on which it and all that is made from it are checked
    step_fault: str | None = None  # why its per-tick step failed the check, as those made from it probably would

    @property
    def output(self) -> str:
        return self.layers[-1].name

    @cached_property
    def by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = {INPUT: Shape(self.signature.window, 1, self.signature.features)}
        for layer in self.layers:
            shapes[layer.name] = layer.shape(*(shapes[name] for name in layer.inputs))
        return shapes

    @cached_property
    def readers(self) -> dict[str, list[Layer]]:
        """By value, the layers that read it."""
        readers: dict[str, list[Layer]] = {name: [] for name in (INPUT, *self.by_name)}
        for layer in self.layers:
            for name in dict.fromkeys(layer.inputs):
                readers[name].append(layer)
        return readers

    @cached_property
    def doubles(self) -> frozenset[str]:
        """The float64 values: the feature step, up to but without its cast."""
        names = {INPUT} if self.signature.dtype == "float64" else set()
        for layer in self.layers:
            if is_double(layer, names):
                names.add(layer.name)
        return frozenset(names)

    @property
    def has_int8(self) -> bool:
        return any(int8_of(layer) for layer in self.layers)

    def needed(self, wanted: Iterable[str], given: Collection[str] = ()) -> tuple[Layer, ...]:
        """The layers that compute `wanted` from the input and the values in `given`, in order."""
        names = set(wanted).difference(given)
        for layer in reversed(self.layers):
            if layer.name in names:
                names.update(name for name in layer.inputs if name not in given)
        return tuple(layer for layer in self.layers if layer.name in names)

    def with_layers(self, layers: Iterable[Layer]) -> "Network":
        return replace(self, layers=tuple(layers))

    def replacing(self, *layers: Layer) -> "Network":
        """This network with the layers of the same names exchanged for these."""
        new = {layer.name: layer for layer in layers}
        return self.with_layers(new.get(layer.name, layer) for layer in self.layers)
