from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.graph import texts, zoo
from ticktrim.graph import lower as lowering
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Conv, Opaque, Recurrent, Span
from ticktrim.graph.lower import lower
from ticktrim.graph.source import read_model

KERAS = sorted((Path(__file__).parent / "keras").glob("*.onnx"))


def checked(model, windows=None):
    """The lowered model, once both it and its emitted form have matched stock onnxruntime."""
    network = lower(model)
    windows = zoo.windows(network.signature, 4, seed=7) if windows is None else windows
    expected = zoo.reference(model, windows)
    for ours in (signals(network, windows), zoo.reference(emit(network), windows)):
        np.testing.assert_allclose(ours, expected, atol=1e-5, rtol=1e-5)
    return network


def reasons(network):
    return [layer.reason for layer in network.layers if isinstance(layer, Opaque)]


def names(network):
    return " ".join(network.by_name)


@pytest.mark.parametrize("batch", [None, 1, 3])
@pytest.mark.parametrize("name", zoo.TYPED)
def test_torchscript_exports_are_typed_throughout(name, batch):
    network = checked(zoo.model(name, batch=batch))
    assert reasons(network) == []
    assert (network.signature.window, network.signature.features, network.signature.batch) == (12, 8, batch or "batch")


@pytest.mark.parametrize(
    ("name", "batch"), [("deeplob", 1), ("both_ends", 1), ("causal_pad", None), ("post_norm", None)]
)
def test_dynamo_exports_give_the_same_layers(name, batch):
    assert Counter(map(type, checked(zoo.model(name, dynamo=True, batch=batch)).layers)) == Counter(
        map(type, zoo.network(name).layers)
    )


@pytest.mark.parametrize(("name", "opset"), [("layernorm", 11), ("transformer", 14), ("pooled", 10), ("gated", 9)])
def test_old_opsets_give_the_same_layers(name, opset):
    assert names(checked(zoo.model(name, opset=opset))) == names(zoo.network(name))


@pytest.mark.parametrize("path", KERAS, ids=lambda path: path.stem)
def test_keras_exports_are_typed_throughout(path):
    network = checked(read_model(path))
    assert reasons(network) == []
    assert network.signature.layout == "batch,time,features"
    if path.stem.startswith("recurrent"):
        cells = [
            (each.cell, each.reverse, each.linear_before_reset) for each in network.layers if type(each) is Recurrent
        ]
        assert sorted(cells) == [("gru", 0, 0), ("gru", 0, 1), ("lstm", 0, 0), ("lstm", 0, 0), ("lstm", 1, 0)]


@pytest.mark.parametrize("name", ["deeplob", "lstm", "tcn", "mlp", "transformer"])
def test_the_reference_models_are_typed_throughout(real_data, name):
    assert reasons(checked(read_model(real_data / "models" / f"{name}.onnx"))) == []


@pytest.mark.parametrize(
    ("name", "opset", "why", "weighted"),
    [
        ("unknown", 20, "CumSum", 4),
        ("unknown", 11, "Sin", 4),
    ],
)
def test_what_has_no_rule_is_opaque_and_leaves_the_rest_typed(name, opset, why, weighted):
    network = checked(zoo.model(name, opset=opset))
    assert why in reasons(network)[0]
    assert sum(isinstance(layer, Conv | Recurrent) for layer in network.layers) == weighted


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("mlp", "dense1 relu1 dense2 tanh1 dense3 softmax1"),
        ("chomp", "conv1 conv2 relu1 add1 conv3 relu2 add2 crop1 dense1 softmax1"),
        ("masked_attention", "dense1 dense2 dense3 attention1 crop1 dense4 softmax1"),
        ("bidirectional", "lstm1 lstm2 concat1 lstm3 lstm4 concat2 pool1 dense1 softmax1"),
    ],
)
def test_glue_leaves_no_layers_and_names_survive_emitting(name, layers):
    assert names(zoo.network(name)) == names(lower(emit(zoo.network(name)))) == layers


def test_causal_padding_is_one_span_however_it_was_written():
    assert zoo.network("chomp").by_name["conv3"].time == Span(3, dilation=2, before=4)
    assert zoo.network("causal_pad").by_name["conv2"].time == Span(2, dilation=4, before=4)


def test_a_feature_step_stays_float64():
    network = zoo.network("book")
    rows = 20_000 + np.random.default_rng(0).integers(1, 50, (4, 12, 8)) * 0.0001
    checked(zoo.model("book"), rows)
    assert set(network.by_name) - network.doubles == {"cast1", "dense1", "relu1", "dense2", "softmax1"}


def test_a_large_mean_is_removed_before_anything_multiplies():
    model = texts.model(
        "c = Sub(x, mean) s = Div(c, sd) y = MatMul(s, w)", mean=np.float32(3e4), sd=np.float32(0.3), w=(4, 3)
    )
    checked(model, np.random.default_rng(0).normal(3e4, 0.3, (4, 6, 4)).astype(np.float32))


TURN = "t = Transpose <perm = [0, 2, 1]> (x) "
STEPS = "t = Transpose <perm = [1, 0, 2]> (x) "
ONE, TWO, LAST = np.array([1]), np.array([2]), np.array([-1])


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        (TURN + 'c = Conv <auto_pad = "SAME_LOWER", strides = [2]> (t, w) y = Flatten(c)', {"w": (1, 4, 3)}),
        (
            TURN + "p = Pad(t, pads) m = MaxPool <kernel_shape = [2]> (p) y = GlobalAveragePool(m)",
            {"pads": [0, 0, 1, 0, 0, -2]},
        ),
        ("c = Concat <axis = 1> (zeros, x) y = MatMul(c, w)", {"zeros": np.zeros((1, 2, 4), np.float32), "w": (4, 3)}),
        (
            "a = Slice(x, one, six, one) b = Slice(x, zero, last, one) y = Concat <axis = 2> (a, b)",
            {"one": ONE, "six": [6], "zero": [0], "last": LAST},
        ),
        ("m = ReduceMax(x, two) y = Sub(x, m)", {"two": TWO}),
        ("n = ReduceL2(x, two) y = Div(x, n)", {"two": TWO}),
        ("y = ReduceSum(x, one)", {"one": ONE}),
        ("p = Pow(x, three) d = Div(c, p) m = Max(d, c) y = Tanh(m)", {"three": np.float32(3), "c": (4,)}),
        ("n = Neg(x) h = HardSigmoid(x) y = Mean(x, n, h)", {}),
        ("n = Neg(x) y = Where(mask, x, n)", {"mask": [True, False, False, True]}),
        ('y = Einsum <equation = "btf,fhd->bthd"> (x, w)', {"w": (4, 2, 3)}),
        (
            's = Einsum <equation = "bqd,bkd->bqk"> (x, x) p = Softmax(s) '
            'y = Einsum <equation = "bqk,bkd->bqd"> (p, x)',
            {},
        ),
        ("f = Flatten(x) y = Gemm <alpha = 2.0, beta = 0.5, transB = 1> (f, w, b)", {"w": (3, 24), "b": (3,)}),
        ("r = Reshape(x, patches) y = MatMul(r, w)", {"patches": [1, 3, 8], "w": (8, 5)}),
        (
            STEPS + '"", y = GRU <hidden_size = 3, direction = "reverse"> (t, w, r, b)',
            {"w": (1, 9, 4), "r": (1, 9, 3), "b": (1, 18)},
        ),
        (
            STEPS + 'v = ReverseSequence(t, six) "", y = LSTM <hidden_size = 2> (v, w, r)',
            {"six": [6], "w": (1, 8, 4), "r": (1, 8, 2)},
        ),
        (
            "y = If <then_branch = a () => (float[] z) { z = Relu(x) }, "
            "else_branch = b () => (float[] z) { z = Sin(x) }> (yes)",
            {"yes": True},
        ),
        ("y = Identity(x)", {}),
    ],
)
def test_operators_that_have_rules(body, weights):
    assert reasons(checked(texts.model(body, "float[1, 6, 4] x", **weights))) == []


def test_the_attention_operator():
    body = "h = Unsqueeze(x, one) y = Attention <is_causal = 1> (h, h, h)"
    assert names(checked(texts.model(body, opset=23, one=ONE))) == "attention1"


@pytest.mark.parametrize(
    ("body", "weights", "why"),
    [
        (
            STEPS + 'h = ReduceMean <keepdims = 1> (t, zero) "", y = GRU <hidden_size = 4> (t, w, r, "", "", h)',
            {"w": (1, 12, 4), "r": (1, 12, 4), "zero": [0]},
            "a state that the model computes",
        ),
        (STEPS + '"", "", y = LSTM <hidden_size = 2> (t, w, r)', {"w": (1, 8, 4), "r": (1, 8, 2)}, "inner state"),
        (
            STEPS + '"", y = GRU <hidden_size = 3, activations = ["Sigmoid", "Relu"]> (t, w, r)',
            {"w": (1, 9, 4), "r": (1, 9, 3)},
            "activations",
        ),
        (TURN + "y = MatMul(t, x)", {}, "not attention"),
        ("q = QuantizeLinear(x, step) y = DequantizeLinear(q, step)", {"step": np.float32(0.1)}, "another tool"),
        ("n = NonZero(x) s = Size(n) c = Cast <to = 1> (s) y = Div(x, c)", {}, "shape depends on the window"),
        (
            "s = ReduceSum(x) c = Greater(s, zero) y = If <then_branch = a () => (float[] z) { z = Relu(x) }, "
            "else_branch = b () => (float[] z) { z = Sin(x) }> (c)",
            {"zero": np.float32(0)},
            "If",
        ),
    ],
)
def test_operators_that_stay_opaque(body, weights, why):
    [reason] = reasons(checked(texts.model(body, "float[1, 6, 4] x", **weights)))
    assert why in reason


def test_an_opaque_layer_in_a_fixed_batch_takes_in_the_whole_model():
    assert names(checked(zoo.model("unknown", batch=3))) == "opaque1"


@pytest.mark.parametrize("name", ["causal_pad", "book"])
def test_a_wrong_rule_is_caught_and_costs_no_signal(name, monkeypatch):
    monkeypatch.setitem(lowering.RULES, "Softmax", lowering.RULES["Sigmoid"])
    assert reasons(checked(zoo.model(name))) == ["its typed layers gave other signals than onnxruntime"]
