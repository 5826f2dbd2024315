"""Re-solves a pruned network's weights by least squares, so that each layer repeats the dense one's products."""

import numpy as np

from ticktrim.compression.pruning.calibration import (
    MOST_INPUTS,
    LayerSamples,
    PartialForward,
    covariance,
    recurrent_inputs,
    weight_layers,
)
from ticktrim.compression.pruning.linear import WeightLayer, blocks, matrix, patches, per_input, per_output, with_matrix
from ticktrim.compression.pruning.surgery import Masks
from ticktrim.graph.layers import Conv, Recurrent
from ticktrim.graph.network import Network

_RECURRENT_ROUNDS = 3


def refit_readers(pruned: Network, dense: Network, masks: Masks, records: dict[str, LayerSamples]) -> Network:
    """Refits only the layers that lost inputs, as if those left were exact. Runs nothing, so sweeps use it."""
    layers = []
    for layer in weight_layers(pruned):
        record, writes = records[layer.name], masks[layer.name]
        kept = per_input(layer, masks[dense.by_name[layer.name].inputs[0]], writes)
        if record.inputs is not None and not kept.all():
            layers.append(_solve(layer, record.inputs[:, kept], record.targets[:, per_output(layer, writes)]))
    return pruned.replacing(*layers)


def refit(pruned: Network, masks: Masks, records: dict[str, LayerSamples], windows: np.ndarray) -> Network:
    """Refits every layer in turn on what the pruned network feeds it, so each makes up for those before."""
    stages = PartialForward(pruned, windows)
    for layer in weight_layers(pruned):
        if len(matrix(layer)) > MOST_INPUTS:
            continue
        record, writes = records[layer.name], masks[layer.name]
        left = record.places.age < pruned.shapes[layer.name].steps
        places, targets = record.places.where(left), record.targets[np.ix_(left, per_output(layer, writes))]
        value = stages.reach(layer)
        if isinstance(layer, Conv):
            solved = _solve(layer, patches(layer, value, places), targets)
        else:
            assert record.states is not None
            taught = None if record.inputs is None else record.inputs[left, -len(writes) :][:, writes]
            sample = LayerSamples(places, taught, targets, record.states[np.ix_(left, writes)])
            solved = _refit_recurrent(layer, stages, value, sample)
        stages.network = stages.network.replacing(solved)
    return stages.network


def _refit_recurrent(layer: Recurrent, stages: PartialForward, value: np.ndarray, sample: LayerSamples) -> WeightLayer:
    """New weights change the states that they were fitted to. So start from the dense states (the sample's
    inputs), go on with the layer's own, and keep the round whose states end up closest to the dense ones."""
    rounds = []
    solved: WeightLayer = layer
    if sample.inputs is not None:
        solved = _solve(layer, np.hstack([sample.places.of(value), sample.inputs]), sample.targets)
    for number in range(1, _RECURRENT_ROUNDS + 1):
        output = stages.output(solved)
        rounds.append((float(np.square(sample.places.of(output) - sample.states).sum()), number, solved, output))
        if number < _RECURRENT_ROUNDS:
            solved = _solve(solved, recurrent_inputs(layer, value, output, sample.places), sample.targets)
    _, _, solved, stages.values[layer.name] = min(rounds)
    return solved


def _solve(layer: WeightLayer, inputs: np.ndarray, targets: np.ndarray) -> WeightLayer:
    """Solves for a change to the weights, so the ridge pulls towards the trained ones rather than zero."""
    full, mean = matrix(layer).copy(), inputs.mean(axis=0)
    weight, bias, centred = full[:-1], full[-1], inputs - mean
    gram = covariance(centred)
    pull = centred.T @ (targets - targets.mean(axis=0) - centred @ weight) / len(centred)
    for rows, columns in blocks(layer):
        weight[rows, columns] += np.linalg.solve(gram[rows, rows], pull[rows, columns])
    bias[:] = targets.mean(axis=0) - mean @ weight
    return with_matrix(layer, full)
