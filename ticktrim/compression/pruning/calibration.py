"""What the dense network's layers read and wrote on calibration windows: all that choosing and refitting need."""

import math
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
_LEAST_WINDOWS = 128  # however large the values are

# The ridge on an input is `_RIDGE` times the sum of its own variance and a share of the mean variance. The
# first part is the same at any scale of the input, and the second holds inputs that never vary.
_RIDGE = 3e-4
_RIDGE_MEAN_SHARE = 0.1
_LEAST_RIDGE = 1e-20

# How many positions a layer is sampled at: enough equations for each weight, at a bounded cost.
_POSITIONS_PER_INPUT = 32
_LEAST_POSITIONS = 6_000
_MOST_POSITIONS = 16_000
_AGE_OFFSET = 3  # a step is sampled in proportion to 1 / (its age + this)


class PartialForward:
    """Takes a batch of windows through a network in forward, holding only the values that are still needed."""

    def __init__(self, network: Network, windows: np.ndarray) -> None:
        self.network = network  # may be replaced between forward, for the layers not yet passed
        self.values = {INPUT: windows[:, :, None]}

    def reach(self, layer: Layer) -> np.ndarray:
        """Computes everything before `layer`, and returns its first input."""
        names = [each.name for each in self.network.layers]
        ahead = self.network.layers[names.index(layer.name) :]
        read_ahead = {name for each in ahead for name in each.inputs}
        live = read_ahead.difference(each.name for each in ahead)
        if missing := sorted(live.difference(self.values)):
            self.values.update(zip(missing, execute(self.network, self.values, missing), strict=True))
        self.values = {name: self.values[name] for name in live}
        return self.values[layer.inputs[0]]

    def output(self, layer: Layer) -> np.ndarray:
        """The value of a layer that has been reached, with these weights."""
        return execute(self.network.replacing(layer), self.values, [layer.name])[0]


@dataclass(frozen=True, eq=False)
class LayerSamples:
    """What one layer of the dense network read and wrote at a sample of positions."""

    positions: SamplePositions
    inputs: np.ndarray | None  # (positions, matrix inputs); None beyond MOST_INPUTS
    targets: np.ndarray  # (positions, matrix outputs), before any activation
    states: np.ndarray | None  # a recurrent layer's outputs, (positions, units)

    @cached_property
    def inverse_covariance(self) -> np.ndarray:
        """Of the inputs."""
        assert self.inputs is not None
        return np.linalg.inv(covariance(self.inputs - self.inputs.mean(axis=0)))


def covariance(centred: np.ndarray) -> np.ndarray:
    """With a ridge, which keeps channels that are dead or repeated in calibration from getting wild weights."""
    gram = (centred.T @ centred).astype(np.float64) / len(centred)
    variances = gram.diagonal()
    return gram + np.diag(_RIDGE * (variances + _RIDGE_MEAN_SHARE * variances.mean()) + _LEAST_RIDGE)


def windows_that_fit(network: Network) -> int:
    """How many calibration windows a `PartialForward` can hold."""
    window_bytes = np.float32().itemsize * max(math.prod(shape) for shape in network.shapes.values())
    return max(_LEAST_WINDOWS, _VALUE_BYTES // window_bytes)


def weight_layers(network: Network) -> list[WeightLayer]:
    """The layers that compression may refit or quantize."""
    return [
        layer
        for layer in network.layers
        if isinstance(layer, WeightLayer) and mixes_channels(layer) and layer.name not in network.doubles
    ]


def sample_layers(network: Network, windows: np.ndarray) -> dict[str, LayerSamples]:
    """Runs the windows through the network, and keeps a sample of each weight layer."""
    random = np.random.default_rng(0)
    forward = PartialForward(network, windows)
    samples = {}
    for layer in weight_layers(network):
        full = matrix(layer)
        value = forward.reach(layer)
        count = int(np.clip(_POSITIONS_PER_INPUT * len(full), _LEAST_POSITIONS, _MOST_POSITIONS))
        positions = _sample_positions(random, len(windows), network.shapes[layer.name], count)
        states = None
        if isinstance(layer, Conv):
            inputs = patches(layer, value, positions)
        else:
            output = forward.output(layer)
            forward.values[layer.name] = output
            inputs = recurrent_inputs(layer, value, output, positions)
            states = positions.of(output)
        targets = inputs @ full[:-1] + full[-1]
        samples[layer.name] = LayerSamples(positions, inputs if len(full) <= MOST_INPUTS else None, targets, states)
    return samples


def recurrent_inputs(layer: Recurrent, value: np.ndarray, output: np.ndarray, positions: SamplePositions) -> np.ndarray:
    """What the layer's matrix multiplies at each position: the step's channels, then the state before it."""
    return np.hstack([positions.of(value), states_before(layer, output, positions)])


def _sample_positions(random: np.random.Generator, windows: int, shape: Shape, count: int) -> SamplePositions:
    """Favours the newest steps: they matter most to the signal, and any history keeps them."""
    ages = np.arange(shape.steps)[:, None]
    weights = np.broadcast_to(1 / (ages + _AGE_OFFSET), (windows, shape.steps, shape.width))
    if count >= weights.size:
        return SamplePositions(*np.indices(weights.shape).reshape(3, -1))
    # The smallest of these keys are a weighted sample without replacement.
    keys = random.exponential(size=weights.shape) / weights
    chosen = np.sort(np.argpartition(keys, count, axis=None)[:count])
    return SamplePositions(*np.unravel_index(chosen, weights.shape))
