"""Re-solves a pruned network's weights by least squares, so that each layer repeats the dense one's products."""

from typing import NamedTuple

import numpy as np

from ticktrim.compression.pruning.calibration import (
    MOST_INPUTS,
    LayerSamples,
    PartialForward,
    covariance,
    recurrent_inputs,
    weight_layers,
)
from ticktrim.compression.pruning.linear import (
    SameKind,
    SamplePositions,
    WeightLayer,
    blocks,
    matrix,
    patches,
    per_input,
    per_output,
    with_matrix,
)
from ticktrim.compression.pruning.surgery import Masks
from ticktrim.graph.layers import Conv, Recurrent
from ticktrim.graph.network import Network

_RECURRENT_ROUNDS = 3


class _RecurrentFit(NamedTuple):
    """One attempt at a recurrent layer's weights."""

    layer: Recurrent
    output: np.ndarray
    error: float  # the squared distance of its states from the dense layer's


def refit_readers(pruned: Network, dense: Network, masks: Masks, samples: dict[str, LayerSamples]) -> Network:
    """Refits only the layers that lost inputs, as if those left were exact. Runs nothing, so sweeps use it."""
    layers: list[WeightLayer] = []
    for layer in weight_layers(pruned):
        sample = samples[layer.name]
        writes = masks[layer.name]
        reads = masks[dense.by_name[layer.name].inputs[0]]
        kept = per_input(layer, reads, writes)
        if sample.inputs is not None and not kept.all():
            layers.append(_solve(layer, sample.inputs[:, kept], sample.targets[:, per_output(layer, writes)]))
    return pruned.replacing(*layers)


def refit(pruned: Network, masks: Masks, samples: dict[str, LayerSamples], windows: np.ndarray) -> Network:
    """Refits every layer in turn on what the pruned network feeds it, so each makes up for those before."""
    forward = PartialForward(pruned, windows)
    for layer in weight_layers(pruned):
        if len(matrix(layer)) > MOST_INPUTS:
            continue
        sample = samples[layer.name]
        writes = masks[layer.name]
        left = sample.positions.age < pruned.shapes[layer.name].steps  # a shorter history drops the oldest
        positions = sample.positions.where(left)
        targets = sample.targets[np.ix_(left, per_output(layer, writes))]
        value = forward.reach(layer)
        solved: WeightLayer
        if isinstance(layer, Conv):
            solved = _solve(layer, patches(layer, value, positions), targets)
        else:
            assert sample.states is not None
            if sample.inputs is not None:  # start from a fit to the states that the dense layer read
                dense_states_before = sample.inputs[left, -len(writes) :][:, writes]
                layer = _solve(layer, np.hstack([positions.of(value), dense_states_before]), targets)
            best = _refit_recurrent(layer, forward, positions, targets, sample.states[np.ix_(left, writes)])
            solved = best.layer
            forward.values[layer.name] = best.output
        forward.network = forward.network.replacing(solved)
    return forward.network


def _refit_recurrent(
    layer: Recurrent, forward: PartialForward, positions: SamplePositions, targets: np.ndarray, dense_states: np.ndarray
) -> _RecurrentFit:
    """Refits to the layer's own states a few times, and keeps the round that comes closest to the dense states.

    One fit is not enough, because new weights change the states that they were fitted to.
    """

    def tried(layer: Recurrent) -> _RecurrentFit:
        output = forward.output(layer)
        return _RecurrentFit(layer, output, float(np.square(positions.of(output) - dense_states).sum()))

    value = forward.values[layer.inputs[0]]
    rounds = [tried(layer)]
    while len(rounds) < _RECURRENT_ROUNDS:
        last = rounds[-1]
        inputs = recurrent_inputs(layer, value, last.output, positions)
        rounds.append(tried(_solve(last.layer, inputs, targets)))
    return min(rounds, key=lambda each: each.error)


def _solve(layer: SameKind, inputs: np.ndarray, targets: np.ndarray) -> SameKind:
    """Solves for a change to the weights, so the ridge pulls towards the trained ones rather than zero."""
    full = matrix(layer).copy()
    weight, bias = full[:-1], full[-1]  # views
    mean = inputs.mean(axis=0)
    centred = inputs - mean
    gram = covariance(centred)
    residual = targets - targets.mean(axis=0) - centred @ weight
    cross_covariance = centred.T @ residual / len(centred)
    for rows, columns in blocks(layer):
        weight[rows, columns] += np.linalg.solve(gram[rows, rows], cross_covariance[rows, columns])
    bias[:] = targets.mean(axis=0) - mean @ weight
    return with_matrix(layer, full)
