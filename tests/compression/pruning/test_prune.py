import math

import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.compression.pruning import prune
from ticktrim.compression.pruning.criteria import zero_smallest
from ticktrim.compression.pruning.prune import HISTORY, Pruner
from ticktrim.compression.sensitivity import (
    FidelityScorer,
    ratio_grid,
    structured_curves,
    unstructured_curves,
)
from ticktrim.fidelity import fidelity
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Activation, Conv, Crop, Recurrent
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def signature(window, features, outputs):
    return Signature("window", "signal", window, features, "float32", "batch,time,features", 1, (outputs,))


def chain(*weights):
    """Dense layers with tanh between them, on a window of one tick."""
    layers, source = [], INPUT
    for i, weight in enumerate(weights):
        layers.append(Conv(f"dense{i}", (source,), weight[None, None], np.zeros(weight.shape[1], np.float32)))
        layers.append(Activation(source := f"tanh{i}", (f"dense{i}",), "tanh"))
    return Network(signature(1, len(weights[0]), weights[-1].shape[1]), tuple(layers[:-1]))


def test_l1_keeps_the_first_and_third_filter():
    filters = np.array([[3.0, 0.1, -2.0, 0.2], [-0.2, 0.3, 0.1, -0.1]], np.float32)  # L1: 3.2, 0.4, 2.1, 0.3
    network = chain(filters, normal(4, 3))
    pruned = Pruner(network, normal(16, 1, 2), "l1").prune({"dense0": 2})
    np.testing.assert_array_equal(pruned.layers[0].weight[0, 0], filters[:, [0, 2]])
    np.testing.assert_array_equal(pruned.layers[-1].weight, network.layers[-1].weight[:, :, [0, 2]])


def test_unstructured_pruning_keeps_the_largest_weights():
    weights = np.array([0.9, -0.1, 0.4, 0.02, 0.7, -0.6, 0.05, 0.3, -0.8, 0.15])
    assert zero_smallest(weights, 0.6).tolist() == [0.9, 0, 0, 0, 0.7, -0.6, 0, 0, -0.8, 0]


def test_refit_removes_repeated_neurons_for_nothing_where_magnitude_cannot():
    network = chain(np.tile(normal(6, 4), 2), normal(8, 3))
    windows, unseen = normal(512, 1, 6), normal(256, 1, 6)
    found = {
        criterion: fidelity(
            signals(Pruner(network, windows, criterion).prune({"dense0": 4}), unseen), signals(network, unseen)
        )
        for criterion in ("refit", "l1")
    }
    assert found["refit"] > 0.9999 and found["l1"] < 0.9


@pytest.mark.parametrize(
    ("cell", "gates", "reverse", "before"),
    [("lstm", 4, False, False), ("gru", 3, False, True), ("gru", 3, True, False)],
)
def test_refit_removes_repeated_recurrent_units_for_nothing(cell, gates, reverse, before):
    weight, recurrence, *biases = (np.tile(0.4 * normal(*rows, gates, 4), 2) for rows in ((5,), (8,), (), ()))
    end = 0 if reverse else 9
    layers = (
        Recurrent("cell", (INPUT,), cell, weight, recurrence, *biases, reverse, before),
        Crop("end", ("cell",), end, end + 1),
        Conv("head", ("end",), normal(1, 1, 8, 3), normal(3)),
    )
    network, unseen = Network(signature(10, 5, 3), layers), normal(256, 10, 5)
    pruned = Pruner(network, normal(512, 10, 5)).prune({"cell": 4})
    assert pruned.shapes["cell"].channels == 4
    assert fidelity(signals(pruned, unseen), signals(network, unseen)) > 0.999


def halved(pruner):
    return {name: math.ceil(group.width / 2) for name, group in pruner.groups.items()}


@pytest.mark.parametrize("name", zoo.NAMES)
def test_any_architecture_prunes_to_a_model_that_onnxruntime_runs_and_refit_helps(name, monkeypatch):
    network = zoo.network(name)
    windows = zoo.windows(network.signature, 768)
    unseen = zoo.windows(network.signature, 96, seed=1)
    dense = zoo.reference(zoo.model(name), unseen)
    pruner = Pruner(network, windows)

    def loss(pruner):
        return 1 - fidelity(zoo.reference(emit(pruner.prune(halved(pruner))), unseen), dense)

    refitted = loss(pruner)
    monkeypatch.setattr(prune, "refit", lambda pruned, *_: pruned)
    same_units_unfitted = loss(pruner)
    by_magnitude = loss(Pruner(network, windows, "l1"))
    assert refitted < 0.95 * same_units_unfitted
    assert refitted < 0.7 * min(by_magnitude, 1)


@pytest.mark.parametrize("name", ["mlp", "lstm", "gru", "chomp", "transformer"])
def test_refitting_the_readers_of_one_group_helps(name, monkeypatch):
    network = zoo.network(name)
    pruner = Pruner(network, zoo.windows(network.signature, 768))
    unseen = zoo.windows(network.signature, 96, seed=1)
    group, width = next(iter(halved(pruner).items()))

    def loss():
        return 1 - fidelity(signals(pruner.prune_one(group, width), unseen), signals(network, unseen))

    refitted = loss()
    monkeypatch.setattr(prune, "refit_readers", lambda pruned, *_: pruned)
    assert refitted < 0.95 * loss()


def test_nine_layers_take_82_evaluations_and_leave_the_dense_model_as_it_was():
    network = chain(normal(4, 10), *(0.4 * normal(10, 10) for _ in range(8)), normal(10, 3))
    windows = normal(64, 1, 4)
    before = emit(network)
    pruner = Pruner(network, windows)
    labels = signals(network, windows).argmax(axis=1)
    scorer = FidelityScorer(pruner.dense, windows, labels)
    curves = list(structured_curves(pruner, scorer, ratio_grid(pruner)))
    assert (len(curves), scorer.evaluations) == (9, 82)
    assert emit(network) == before
    for curve in curves:
        assert [point.width for point in curve.points] == list(range(10, 0, -1))
        assert (curve.points[0].fidelity, curve.points[0].accuracy) == (1, 1)
        alone = zoo.reference(emit(pruner.prune_one(curve.layer, 3)), windows)
        assert curve.points[7].fidelity == pytest.approx(fidelity(alone, scorer.signals), abs=1e-4)
        assert curve.points[7].accuracy == np.mean(alone.argmax(axis=1) == labels)


def test_history_has_a_curve_unless_the_output_is_per_tick():
    for name, expected in (("lstm", True), ("per_tick", False)):
        network = zoo.network(name)
        assert (HISTORY in ratio_grid(Pruner(network, zoo.windows(network.signature, 8)))) == expected


def test_an_unstructured_sweep_covers_recurrent_weights():
    network = zoo.network("gru")
    [curve, *_] = unstructured_curves(network, FidelityScorer(network, zoo.windows(network.signature, 64)))
    layer = network.by_name[curve.layer]
    assert curve.dense_width == layer.weight.size + layer.recurrence.size
    assert 1 > curve.points[1].fidelity > curve.points[9].fidelity
