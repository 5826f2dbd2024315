"""A convolution or recurrent layer seen as one matrix product, so that least squares can choose and refit it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ticktrim.graph.layers import Conv, Recurrent

WeightLayer = Conv | Recurrent


class SamplePositions(NamedTuple):
    """Points of a layer's output. Age counts steps back from the newest, so it survives a shorter history."""

    window: np.ndarray
    age: np.ndarray
    across: np.ndarray

    def where(self, chosen: np.ndarray) -> "SamplePositions":
        return SamplePositions(*(axis[chosen] for axis in self))

    def of(self, value: np.ndarray) -> np.ndarray:
        return value[self.window, -1 - self.age, self.across]


def matrix(layer: WeightLayer) -> np.ndarray:
    """(inputs + 1, outputs), the bias last. A recurrent layer's inputs are a step's channels and its state."""
    if isinstance(layer, Conv):
        return np.vstack([layer.weight.reshape(-1, len(layer.bias)), layer.bias])
    if layer.cell == "lstm":
        blocks = [layer.weight, layer.recurrence, (layer.bias + layer.recurrence_bias)[None]]
        return np.concatenate(blocks).reshape(-1, layer.bias.size)
    # The reset gate scales only the state's part of a GRU's candidate, so that part is a fourth gate here.
    channels = len(layer.weight)
    full = np.zeros((channels + len(layer.recurrence) + 1, 4, len(layer.recurrence)), np.float32)
    full[:channels, :3], full[channels:-1, [0, 1, 3]] = layer.weight, layer.recurrence
    full[-1, :3] = layer.bias
    full[-1, [0, 1, 3]] += layer.recurrence_bias
    return full.reshape(len(full), -1)


def with_matrix(layer: WeightLayer, full: np.ndarray) -> WeightLayer:
    full = full.astype(np.float32)
    if isinstance(layer, Conv):
        return replace(layer, weight=full[:-1].reshape(layer.weight.shape), bias=full[-1])
    channels, gates, _ = layer.weight.shape
    full = full.reshape(len(full), 4, -1)
    state_gates = [0, 1, 2, 3] if layer.cell == "lstm" else [0, 1, 3]
    recurrence_bias = np.zeros_like(layer.bias)
    if layer.cell == "gru":
        recurrence_bias[2] = full[-1, 3]
    return replace(
        layer,
        weight=np.ascontiguousarray(full[:channels, :gates]),
        recurrence=np.ascontiguousarray(full[channels:-1, state_gates]),
        bias=full[-1, :gates],
        recurrence_bias=recurrence_bias,
    )


def blocks(layer: WeightLayer) -> list[tuple[slice, slice]]:
    """The (inputs, outputs) blocks of the matrix that may be non-zero."""
    if isinstance(layer, Conv) or layer.cell == "lstm":
        return [(slice(None), slice(None))]
    channels, _, units = layer.weight.shape
    return [
        (slice(None), slice(2 * units)),
        (slice(channels), slice(2 * units, 3 * units)),
        (slice(channels, None), slice(3 * units, None)),
    ]


def per_input(layer: WeightLayer, reads: np.ndarray, writes: np.ndarray) -> np.ndarray:
    """Spreads something known per channel read and written over the matrix's inputs."""
    if isinstance(layer, Conv):
        return np.tile(reads, layer.time.taps * layer.across.taps)
    return np.concatenate([reads, writes])


def per_output(layer: WeightLayer, writes: np.ndarray) -> np.ndarray:
    return writes if isinstance(layer, Conv) else np.tile(writes, 4)


def patches(layer: Conv, value: np.ndarray, places: SamplePositions) -> np.ndarray:
    """What the convolution multiplies at each place, (places, inputs)."""
    _, steps, width, _ = value.shape
    time, across = layer.time, layer.across
    step = time.length(steps) - 1 - places.age
    rows = (step * time.stride - time.before)[:, None, None] + np.arange(0, time.reach, time.dilation)[:, None]
    columns = (places.across * across.stride - across.before)[:, None, None]
    columns = columns + np.arange(0, across.reach, across.dilation)
    found = value[places.window[:, None, None], rows.clip(0, steps - 1), columns.clip(0, width - 1)]
    found[(rows < 0) | (rows >= steps) | (columns < 0) | (columns >= width)] = 0
    return found.reshape(len(found), -1)


def states_before(layer: Recurrent, output: np.ndarray, places: SamplePositions) -> np.ndarray:
    """The state that each place's step started from, (places, units)."""
    steps = output.shape[1]
    age = places.age + (-1 if layer.reverse else 1)
    states = places._replace(age=age.clip(0, steps - 1)).of(output)
    states[(age < 0) | (age >= steps)] = 0
    return states
