from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch

from ticktrim.compression.finetuning.torch_backend import TorchLayers
from ticktrim.graph import layers as L
from ticktrim.graph.execute import execute
from ticktrim.graph.layers import Span
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature

RANDOM = np.random.default_rng(0)
X = (INPUT,)


def draw(*shape):
    return (0.5 * RANDOM.normal(size=shape)).astype(np.float32)


def conv(time=Span(), across=Span(), depthwise=False):  # noqa: B008
    weight = draw(time.taps, across.taps, 1 if depthwise else 2, 2 if depthwise else 5)
    return BOOK, L.Conv("y", ("book",), weight, draw(weight.shape[-1]), time, across, depthwise)


def recurrent(cell, **options):
    gates = 4 if cell == "lstm" else 3
    weights = draw(12, gates, 5), draw(5, gates, 5), draw(gates, 5), draw(gates, 5)
    return (L.Recurrent("y", X, cell, *weights, **options),)


BOOK = L.Select("book", X, RANDOM.permutation(12).reshape(6, 2))
OTHER = L.Affine("other", X, draw(9, 1, 12), draw(1, 1, 12))
POSITIVE = L.Activation("positive", X, "exp")
LAST = L.Crop("last", ("positive",), 8, 9)
CAUSAL = np.triu(np.full((9, 9), -np.inf, np.float32), 1)
CASES = {
    "select": (BOOK,),
    "affine": (OTHER,),
    "per tick": conv(),
    "per tick, strided": conv(Span(stride=2), Span(stride=3, before=1)),
    "flattened": conv(Span(9), Span(6)),
    "causal and dilated": conv(Span(3, dilation=2, before=4)),
    "strided in time": (L.Conv("y", X, draw(3, 1, 12, 5), draw(5), Span(3, 2, 2, before=1)),),
    "across the book": conv(Span(4, before=1, after=2), Span(2, stride=2)),
    "depthwise": conv(Span(3, before=2), Span(2), depthwise=True),
    "max pool": (BOOK, L.Pool("y", ("book",), "max", Span(3, 2, 1, 2, 0), Span(2, 2))),
    "mean pool": (BOOK, L.Pool("y", ("book",), "mean", Span(3, 1, 1, 2, 0), Span(2, 2))),
    "mean pool with padding": (L.Pool("y", X, "mean", Span(3, 1, 1, 1, 1), count_padding=True),),
    "softmax": (L.Softmax("y", X),),
    "log softmax": (L.Softmax("y", X, log=True),),
    "normalize": (L.Normalize("y", X, 0.1),),
    "concat": (OTHER, L.Concat("y", ("other", INPUT))),
    "rearrange": (L.Rearrange("y", X, np.arange(9 * 12).reshape(3, 3, 12).transpose(2, 0, 1)),),
    "time map": (BOOK, L.TimeMap("y", ("book",), draw(9, 4))),
    "crop": (L.Crop("y", X, 1, 8, 3),),
    "lstm": recurrent("lstm"),
    "reverse lstm": recurrent("lstm", reverse=True),
    "gru": recurrent("gru", linear_before_reset=True),
    "gru, reset first": recurrent("gru"),
    "reverse gru, reset first": recurrent("gru", reverse=True),
    "attention": (OTHER, POSITIVE, L.Attention("y", (INPUT, "other", "positive"), 3, 0.7)),
    "causal attention": (OTHER, L.Attention("y", (INPUT, "other", INPUT), 2, 0.4, CAUSAL)),
    **{
        operation: (POSITIVE, LAST, L.Combine("y", (INPUT, "last"), operation))
        for operation in ("add", "sub", "mul", "div", "min", "max")
    },
    **{
        function: (
            POSITIVE,
            L.Activation("y", ("positive",) if function in ("log", "sqrt") else X, function, 0.2, 0.6),
        )
        for function in get_args(L.Function)
    },
}


def network_of(layers):
    return Network(Signature("x", "y", 9, 12, "float32", "batch,time,features", "batch", ()), layers)


@pytest.mark.parametrize("name", CASES)
def test_each_layer_computes_what_onnxruntime_does(name):
    network, windows = network_of(CASES[name]), draw(4, 9, 1, 12)
    found = TorchLayers(network.layers)({INPUT: torch.tensor(windows)})
    expected = execute(network, {INPUT: windows}, [network.output])[0]
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["affine", "time map", "across the book", "lstm", "gru", "gru, reset first"])
def test_trained_weights_return_to_the_network_and_leave_the_original_alone(name):
    network, windows = network_of(CASES[name]), {INPUT: draw(4, 9, 1, 12)}
    before = execute(network, windows, [network.output])[0]
    model, given = TorchLayers(network.layers), {INPUT: torch.tensor(windows[INPUT])}
    model(given).square().sum().backward()
    assert all(tensor.grad.abs().sum() > 0 for tensor in model.parameters.values())
    torch.optim.Adam(model.parameters.values(), lr=0.1).step()
    after = execute(network.replacing(*model.trained()), windows, [network.output])[0]
    np.testing.assert_allclose(after, model(given).detach(), atol=1e-5, rtol=1e-5)
    np.testing.assert_array_equal(execute(network, windows, [network.output])[0], before)
    assert np.abs(after - before).max() > 0.01


def test_a_kind_of_layer_with_no_torch_function_is_an_error():
    with pytest.raises(AssertionError, match="shuffle"):
        TorchLayers([SimpleNamespace(name="shuffle", inputs=X)])
    with pytest.raises(TypeError, match="cast"):
        TorchLayers([L.Cast("cast", X)])({INPUT: torch.zeros(1, 9, 1, 12)})
