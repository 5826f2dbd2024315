"""Streams against independent truth, on ticks that are hard on arithmetic."""

from functools import cache

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from tests.graph import oracle, zoo
from ticktrim.engine.model import Model
from ticktrim.graph.emit import emit
from ticktrim.graph.export import export
from ticktrim.graph.lower import lower

KINDS = ("constant rows", "zero rows", "outliers", "raw prices")
DYNAMO_BATCHES = {"deeplob": 1, "both_ends": 1, "causal_pad": None, "post_norm": None}  # as other tests export them
CLOSENESS = 10  # a stream's worst error may be this many times onnxruntime's, on so few signals


def hard_ticks(kind, signature):
    rng = np.random.default_rng(0)
    ticks = rng.normal(size=(2 * signature.window + 4, signature.features))
    match kind:
        case "constant rows":
            ticks[1::3] = ticks[1::3, :1]
            ticks[-signature.window :] = ticks[-1]
        case "zero rows":
            ticks[1::3] = 0
            ticks[-signature.window :] = 0
        case "outliers":
            ticks[:: signature.window + 2, 0] = 1000
        case "raw prices":
            ticks[:, ::2] = 5000 + 0.25 * np.round(ticks[:, ::2])
    return ticks.astype(signature.dtype)


def windows_of(ticks, window):
    return sliding_window_view(ticks, window, axis=0).swapaxes(1, 2)


def streamed(model, ticks):
    stream = model.stream()
    return np.array([stream.push(tick) for tick in ticks][model.signature.window - 1 :])


def assert_as_close_as_onnxruntime(onnx, network, kind):
    """Without the step's own check, whose fallback would have onnxruntime compared with itself."""
    model = Model(onnx, "test", network, check=False)
    ticks = hard_ticks(kind, model.signature)
    windows = windows_of(ticks, model.signature.window)
    exact = oracle.signals(network, windows)
    theirs = zoo.reference(onnx, windows)
    size = np.abs(exact).max()
    assert np.abs(streamed(model, ticks) - exact).max() <= CLOSENESS * np.abs(theirs - exact).max() + 1e-4 * size
    return np.abs(theirs - exact).max() / size


@cache
def exported(name, dynamo):
    onnx = zoo.model(name, dynamo=True, batch=DYNAMO_BATCHES[name]) if dynamo else zoo.model(name)
    return onnx, lower(onnx)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [*((name, False) for name in zoo.TYPED if name != "book"), *((name, True) for name in DYNAMO_BATCHES)],
)
def test_an_exported_model_on_hard_ticks(name, dynamo, kind):
    layers_error = assert_as_close_as_onnxruntime(*exported(name, dynamo), kind)
    assert layers_error < 1e-2  # or else the layers, and so the oracle, would not be the model


@pytest.mark.parametrize("seed", range(300, 340))
def test_a_random_network_on_hard_ticks(seed):
    network = zoo.random_network(seed)
    assert_as_close_as_onnxruntime(emit(network), network, KINDS[seed % len(KINDS)])


def test_where_batchnorm_magnifies_rounding_a_stream_is_as_close_to_float64_as_onnxruntime():
    torch.manual_seed(0)
    ticks = np.random.default_rng(0).normal(2.7, 1e-3, (300, 8)).astype(np.float32)  # prices, z-scored over many stocks
    inputs = torch.tensor(windows_of(ticks, 12).swapaxes(1, 2))
    stages = [
        part for width in (8, 16) for part in (nn.Conv1d(width, 16, 3), nn.LeakyReLU(), nn.BatchNorm1d(16, 1e-9, 1))
    ]
    module = nn.Sequential(*stages, nn.Flatten(), nn.Linear(16 * 8, 3))
    with torch.no_grad():
        module(inputs)  # takes its statistics from these ticks
        model = Model(export(module.eval(), windows_of(ticks, 12)[:4], axes=("batch", "features", "time")), "test")
        exact = module.double()(inputs.double()).numpy()
    ours = np.std(streamed(model, ticks) - exact)
    theirs = np.std(zoo.reference(model.onnx, windows_of(ticks, 12)) - exact)
    assert model.streaming.fallback is None
    assert 1e-5 < ours < 2 * theirs
