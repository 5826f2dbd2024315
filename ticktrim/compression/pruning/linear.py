"""A convolution or recurrent layer seen as one matrix product, so that least squares can choose and refit it."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from ticktrim.graph.layers import Conv, Recurrent

WeightLayer = Conv | Recurrent
SameKind = TypeVar("SameKind", bound=WeightLayer)  # for a function that gives back the kind that it took

# A recurrent layer's matrix has a block of outputs for each gate. In a GRU the reset gate scales only the state's
# part of the candidate, so the input's part is the third block, and the state's is a fourth.
_GRU_BLOCKS = 4
_GRU_INPUT_BLOCKS = slice(3)
_GRU_STATE_BLOCKS = [0, 1, 3]


class SamplePositions(NamedTuple):
    """Points of a layer's output. Age counts steps back from the newest, so it survives a shorter history."""

    window: np.ndarray
    age: np.ndarray
    across: np.ndarray

    def where(self, chosen: np.ndarray) -> "SamplePositions":
        """Those for which `chosen` is True."""
        return SamplePositions(*(axis[chosen] for axis in self))

    def of(self, value: np.ndarray) -> np.ndarray:
        """(positions, channels) from a (windows, steps, width, channels) value."""
        return value[self.window, -1 - self.age, self.across]


def matrix(layer: WeightLayer) -> np.ndarray:
    """(inputs + 1, outputs), the bias last. A recurrent layer's inputs are a step's channels and its state."""
    if isinstance(layer, Conv):
        return np.vstack([layer.weight.reshape(-1, len(layer.bias)), layer.bias])
    if layer.cell != "gru":
        parts = [layer.weight, layer.recurrence, (layer.bias + layer.recurrence_bias)[None]]
        return np.concatenate(parts).reshape(-1, layer.bias.size)
    channels, _, units = layer.weight.shape
    full = np.zeros((channels + units + 1, _GRU_BLOCKS, units), np.float32)
    full[:channels, _GRU_INPUT_BLOCKS] = layer.weight
    full[channels:-1, _GRU_STATE_BLOCKS] = layer.recurrence
    full[-1, _GRU_INPUT_BLOCKS] = layer.bias
    full[-1, _GRU_STATE_BLOCKS] += layer.recurrence_bias
    return full.reshape(len(full), -1)


def with_matrix(layer: SameKind, full: np.ndarray) -> SameKind:
    """The layer whose `matrix` is `full`."""
    full = full.astype(np.float32)
    if isinstance(layer, Conv):
        return replace(layer, weight=full[:-1].reshape(layer.weight.shape), bias=full[-1])
    channels, gates, _ = layer.weight.shape
    full = full.reshape(len(full), _block_count(layer), -1)
    recurrence = full[channels:-1]
    recurrence_bias = np.zeros_like(layer.bias)
    if layer.cell == "gru":
        recurrence = recurrence[:, _GRU_STATE_BLOCKS]
        recurrence_bias[-1] = full[-1, -1]  # only the candidate's two biases cannot be summed
    return replace(
        layer,
        weight=np.ascontiguousarray(full[:channels, :gates]),
        recurrence=np.ascontiguousarray(recurrence),
        bias=full[-1, :gates],
        recurrence_bias=recurrence_bias,
    )


def _block_count(layer: Recurrent) -> int:
    return _GRU_BLOCKS if layer.cell == "gru" else len(layer.bias)


def blocks(layer: WeightLayer) -> list[tuple[slice, slice]]:
    """The (inputs, outputs) blocks of the matrix that may be non-zero."""
    if isinstance(layer, Conv) or layer.cell != "gru":
        return [(slice(None), slice(None))]
    channels, _, units = layer.weight.shape
    return [
        (slice(None), slice(2 * units)),  # the update and reset gates read everything
        (slice(channels), slice(2 * units, 3 * units)),  # the candidate's part from the input
        (slice(channels, None), slice(3 * units, None)),  # and its part from the state
    ]


def per_input(layer: WeightLayer, reads: np.ndarray, writes: np.ndarray) -> np.ndarray:
    """Spreads something known per channel read and written over the matrix's inputs."""
    if isinstance(layer, Conv):
        return np.tile(reads, layer.time.taps * layer.across.taps)
    return np.concatenate([reads, writes])


def per_output(layer: WeightLayer, writes: np.ndarray) -> np.ndarray:
    """Spreads something known per channel written over the matrix's outputs."""
    return writes if isinstance(layer, Conv) else np.tile(writes, _block_count(layer))


def patches(layer: Conv, value: np.ndarray, positions: SamplePositions) -> np.ndarray:
    """What the convolution multiplies at each position, (positions, inputs)."""
    _, steps, width, _ = value.shape
    rows = layer.time.positions(steps)[-1 - positions.age][:, :, None]
    columns = layer.across.positions(width)[positions.across][:, None, :]
    found = value[positions.window[:, None, None], rows.clip(0, steps - 1), columns.clip(0, width - 1)]
    found[(rows < 0) | (rows >= steps) | (columns < 0) | (columns >= width)] = 0  # padding
    return found.reshape(len(found), -1)


def states_before(layer: Recurrent, output: np.ndarray, positions: SamplePositions) -> np.ndarray:
    """The state that each position's step started from, (positions, units)."""
    steps = output.shape[1]
    age = positions.age + (-1 if layer.reverse else 1)
    states = positions._replace(age=age.clip(0, steps - 1)).of(output)
    states[(age < 0) | (age >= steps)] = 0 if layer.first_state is None else layer.first_state[0]
    return states
