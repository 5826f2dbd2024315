import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import parser

from ticktrim.compression.finetuning import training
from ticktrim.compression.finetuning.distiller import finetune
from ticktrim.compression.samples import Sample
from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity
from ticktrim.graph import layers as L
from ticktrim.graph.execute import signals
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature

T, F = 6, 4
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def weights(seed, *shape):
    return (0.4 * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def teacher(prefix=(), dtype="float32", scale=1.0):
    """Convolution, LSTM, dense layer, after the layers in `prefix`."""
    source = prefix[-1].name if prefix else INPUT
    lstm = weights(1, 8, 4, 8), weights(2, 8, 4, 8), weights(3, 4, 8), np.zeros((4, 8), np.float32)
    layers = (
        L.Conv("conv", (source,), weights(0, 2, 1, F, 8), np.zeros(8, np.float32), L.Span(2)),
        L.Activation("tanh", ("conv",), "tanh"),
        L.Recurrent("lstm", ("tanh",), "lstm", *lstm),
        L.Crop("last", ("lstm",), T - 2, T - 1),
        L.Conv("head", ("last",), scale * weights(4, 1, 1, 8, 3), np.zeros(3, np.float32)),
    )
    return Network(Signature("x", "y", T, F, dtype, "batch,time,features", "batch", (3,)), (*prefix, *layers))


def damaged(network):
    layers = (network.by_name[name] for name in ("conv", "lstm", "head"))
    return network.replacing(
        *(replace(layer, weight=layer.weight * (1 + weights(9, *layer.weight.shape))) for layer in layers)
    )


def tune(student, dense, offset=0.0, steps=400, **options):
    """The tuned network, and the fidelity before and after on windows that tuning never saw."""
    windows = (offset + np.random.default_rng(5).normal(size=(3, 1000, T, F))).astype(dense.signature.dtype)
    train, validation, test = (Sample(part, signals(dense, part)) for part in windows)
    tuned = finetune(student, train, validation, steps=steps, **options)
    return tuned, *(fidelity(signals(network, test.windows), test.signals) for network in (student, tuned))


def opaque(source):
    shape = f"float[1,{T},1,{F}]"
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g ({shape} x) => ({shape} y) {{ y = Sin(x) }}'
    )
    return L.Opaque("sine", (source,), model, L.Shape(T, 1, F), "Sin")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [1.0, 1e-5])
def test_most_of_the_lost_fidelity_returns_whatever_the_signals_units(scale, device):
    dense = teacher(scale=scale)
    _, before, after = tune(damaged(dense), dense, device=device)
    assert before < 0.9
    assert after > 0.99


def test_a_student_is_returned_as_it_came_when_training_harms_it():
    dense = teacher()
    student, windows = damaged(dense), weights(6, 500, T, F)
    targets = signals(dense, windows)
    assert finetune(student, Sample(windows, -targets), Sample(windows, targets), steps=20) is student


def test_a_perfect_student_stays():
    dense = teacher()
    assert tune(dense, dense, steps=10)[0] is dense


def test_two_runs_give_the_same_model():
    dense = teacher()
    (_, before, first), (_, _, second) = (tune(damaged(dense), dense, steps=20) for _ in range(2))
    assert first == second > before


def test_the_float64_feature_step_is_left_alone_and_never_rounded():
    centre = L.Affine("centre", (INPUT,), np.ones((1, 1, F)), np.full((1, 1, F), -1e9))
    dense = teacher((centre, L.Cast("cast", ("centre",))), "float64")
    tuned, _, after = tune(damaged(dense), dense, offset=1e9)
    assert tuned.by_name["centre"] is centre
    assert after > 0.99


def test_layers_after_an_opaque_one_are_trained_and_those_before_it_are_not():
    early = L.Conv("early", (INPUT,), weights(7, 1, 1, F, F), weights(8, F))
    dense = teacher((early, opaque("early")))
    tuned, _, after = tune(damaged(dense), dense)
    assert tuned.by_name["early"] is early
    assert after > 0.99


def test_what_frozen_layers_compute_is_held_within_a_limit(monkeypatch):
    monkeypatch.setattr(training, "FROZEN_BYTES", 10_000)
    network, windows = teacher((opaque(INPUT),)), weights(6, 1000, T, F)
    examples = training._activations(network, network.layers[1:], Sample(windows, windows[:, 0, 0]), "cpu")
    assert 9000 < examples.values["sine"].nbytes <= 10_000
    np.testing.assert_allclose(examples.values["sine"][:, 0, 0, 0], np.sin(examples.targets), atol=1e-6)


def test_a_model_that_is_all_opaque_is_returned():
    network = Network(replace(teacher().signature, signal_shape=(T, F)), (opaque(INPUT),))
    assert tune(network, network)[0] is network


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_missing_device_is_refused_in_one_line(device):
    with pytest.raises(InputError, match=rf"^torch cannot use the device '{device}' .*: pass --device cpu$"):
        tune(teacher(), teacher(), device=device)


def test_it_imports_without_torch():
    code = "import sys; sys.modules['torch'] = None\n"
    code += "from ticktrim.compression.finetuning.distiller import can_finetune; print(can_finetune())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
