"""What the dense network's layers read and wrote on calibration windows: all that choosing and refitting need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ticktrim.compression.pruning.linear import SamplePositions, WeightLayer, matrix, patches, states_before
from ticktrim.compression.pruning.ties import mixes_channels
from ticktrim.graph.execute import execute
from ticktrim.graph.layers import Conv, Layer, Recurrent, Shape
from ticktrim.graph.network import INPUT, Network

MOST_INPUTS = 4096  # least squares is cubic in a layer's inputs: wider layers keep their weights
_VALUE_BYTES = 96 << 20  # the largest value of a batch of calibration windows
_RIDGE = 3e-4


class PartialForward:
    """Takes a batch of windows through a network in stages, holding only the values that are still needed."""

    def __init__(self, network: Network, windows: np.ndarray) -> None:
        self.network = network  # may be replaced between stages, for the layers not yet passed
        self.values = {INPUT: windows[:, :, None]}

    def reach(self, layer: Layer) -> np.ndarray:
        """Computes everything before `layer`, and returns its first input."""
        names = [each.name for each in self.network.layers]
        ahead = self.network.layers[names.index(layer.name) :]
        live = {name for each in ahead for name in each.inputs}.difference(each.name for each in ahead)
        if missing := sorted(live.difference(self.values)):
            self.values.update(zip(missing, execute(self.network, self.values, missing), strict=True))
        self.values = {name: self.values[name] for name in live}
        return self.values[layer.inputs[0]]

    def output(self, layer: Layer) -> np.ndarray:
        """The value of a layer that has been reached, with these weights."""
        return execute(self.network.replacing(layer), self.values, [layer.name])[0]


Pass = PartialForward


@dataclass(frozen=True, eq=False)
class LayerSamples:
    """One dense layer at a sample of places."""

    places: SamplePositions
    inputs: np.ndarray | None  # (places, matrix inputs); None beyond MOST_INPUTS
    targets: np.ndarray  # (places, matrix outputs), before any activation
    states: np.ndarray | None  # a recurrent layer's outputs, (places, units)

    @cached_property
    def precision(self) -> np.ndarray:
        """The inverse of the inputs' covariance."""
        assert self.inputs is not None
        return np.linalg.inv(covariance(self.inputs - self.inputs.mean(axis=0)))


def covariance(centred: np.ndarray) -> np.ndarray:
    """With a ridge, which keeps channels that are dead or repeated in calibration from getting wild weights."""
    gram = (centred.T @ centred).astype(np.float64) / len(centred)
    diagonal = gram.diagonal()
    return gram + np.diag(_RIDGE * (diagonal + 0.1 * diagonal.mean()) + 1e-20)


def windows_that_fit(network: Network) -> int:
    """How many calibration windows a `PartialForward` can hold."""
    return max(128, _VALUE_BYTES // (4 * max(int(np.prod(shape)) for shape in network.shapes.values())))


def weight_layers(network: Network) -> list[WeightLayer]:
    """The layers that compression may refit or quantize."""
    return [
        layer
        for layer in network.layers
        if isinstance(layer, WeightLayer) and mixes_channels(layer) and layer.name not in network.doubles
    ]


def gather(network: Network, windows: np.ndarray) -> dict[str, LayerSamples]:
    random = np.random.default_rng(0)
    stages = PartialForward(network, windows)
    records = {}
    for layer in weight_layers(network):
        full, value = matrix(layer), stages.reach(layer)
        count = int(np.clip(32 * len(full), 6_000, 16_000))
        places = _sample_places(random, len(windows), network.shapes[layer.name], count)
        states = None
        if isinstance(layer, Conv):
            inputs = patches(layer, value, places)
        else:
            output = stages.values[layer.name] = stages.output(layer)
            inputs, states = recurrent_inputs(layer, value, output, places), places.of(output)
        targets = inputs @ full[:-1] + full[-1]
        records[layer.name] = LayerSamples(places, inputs if len(full) <= MOST_INPUTS else None, targets, states)
    return records


def recurrent_inputs(layer: Recurrent, value: np.ndarray, output: np.ndarray, places: SamplePositions) -> np.ndarray:
    return np.hstack([places.of(value), states_before(layer, output, places)])


def _sample_places(random: np.random.Generator, windows: int, shape: Shape, count: int) -> SamplePositions:
    """Favours the newest steps: they matter most to the signal, and any history keeps them."""
    weights = np.broadcast_to(1 / (np.arange(shape.steps)[:, None] + 3), (windows, shape.steps, shape.width))
    if count >= weights.size:
        return SamplePositions(*np.indices(weights.shape).reshape(3, -1))
    chosen = np.sort(np.argpartition(random.exponential(size=weights.shape) / weights, count, axis=None)[:count])
    return SamplePositions(*np.unravel_index(chosen, weights.shape))
