"""Unusual architectures through search, refit and int8. A model's size stands in for its time."""

import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.compression.allocation.search import Target
from ticktrim.compression.candidate import Candidate, Materials, choose_int8, prune_and_refit, quantize_and_score
from ticktrim.compression.goal import Method
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.compression.report.breakdown import layer_changes
from ticktrim.compression.samples import Sample
from ticktrim.compression.sensitivity import allocation_curves
from ticktrim.engine.model import Model
from ticktrim.fidelity import fidelity
from ticktrim.graph.lower import lower
from ticktrim.measure import engine


def weight_count(model):
    return sum(layer.weight.size for layer in weight_layers(lower(model.onnx)))


def build(name, precision):
    """The pruner, the validation windows, the dense candidate and one with at most 70% of its weights."""
    network = zoo.network(name)
    dense = Model(zoo.model(name), name)
    windows = zoo.windows(network.signature, 300)
    pruner = Pruner(network, windows[:240])
    validation = Sample.of(dense, windows[240:])
    dense_count = weight_count(dense)

    def time_costs(models):
        return np.array([weight_count(model) / dense_count for model in models])

    curves = allocation_curves(pruner, validation.windows)
    materials = Materials(pruner, curves, validation, np.concatenate(windows[:5]), time_costs, Method(precision))
    target = Target(0.7, max_loss=np.inf)
    int8, allocate = choose_int8(materials, target)
    made = quantize_and_score(materials, int8, *prune_and_refit(materials, allocate(target)))
    return pruner, validation.windows, Candidate.dense(network, dense, pruner.dense_widths), made


@pytest.mark.parametrize("name", ["transformer", "depthwise", "per_tick", "scalar"])
def test_a_candidate_is_as_small_and_as_faithful_as_it_states(name, monkeypatch):
    pruner, windows, dense, made = build(name, "int8")
    assert weight_count(made.model) <= 0.7 * weight_count(dense.model)
    assert any(layer.int8 for layer in weight_layers(lower(made.model.onnx)))
    found = fidelity(zoo.reference(made.model.onnx, windows), zoo.reference(dense.model.onnx, windows))
    assert made.fidelity == pytest.approx(found, abs=1e-3)

    monkeypatch.setattr(engine, "ROUND_S", 0)
    for calls in ("stream", "window"):
        changes = layer_changes(pruner, dense, made, calls)
        assert all(row.width <= row.dense_width for row in changes)
        assert any(row.width < row.dense_width for row in changes)


def test_a_network_with_no_channel_to_lose_comes_out_whole():
    _, _, dense, made = build("linear", "float")
    assert made.widths == dense.widths
    assert made.fidelity == pytest.approx(1)
