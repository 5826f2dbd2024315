"""Unusual architectures through search, refit and int8, with no server in the way."""

import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.compression.goal import EngineTimer, Goal
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.compression.report.breakdown import layer_changes
from ticktrim.compression.samples import Sample
from ticktrim.compression.sensitivity import allocation_curves
from ticktrim.compression.workshop import Candidate, Method, Workshop
from ticktrim.engine.model import Model
from ticktrim.fidelity import fidelity
from ticktrim.measure import engine as probe


@pytest.mark.parametrize("calls", ["stream", "window"])
@pytest.mark.parametrize("name", ["transformer", "attention_pool", "depthwise", "per_tick", "scalar"])
def test_a_candidate_has_the_fidelity_that_it_states(name, calls, monkeypatch):
    """The transformer does not stream, and attention_pool has no channel to lose."""
    monkeypatch.setattr(probe, "ROUND_S", 0)
    network = zoo.network(name)
    dense, windows = Model(zoo.model(name), name, network), zoo.windows(network.signature, 300)
    pruner, validation = Pruner(network, windows[:240]), Sample.of(dense, windows[240:])
    stopwatch = EngineTimer(dense, np.concatenate(windows[:5]), Goal(speedup=2, calls=calls))
    workshop = Workshop(pruner, allocation_curves(pruner, validation.windows), validation, stopwatch, Method("int8"))
    made, _ = workshop.make(workshop.plans(0.5, 0.2), None)
    found = fidelity(*(zoo.reference(model.onnx, validation.windows) for model in (made.model, dense)))
    assert made.fidelity == pytest.approx(found, abs=1e-3)
    whole = Candidate(network, dense, pruner.dense_widths, 1.0, 1.0, {})
    assert all(row.width <= row.dense_width for row in layer_changes(pruner, whole, made, calls))
