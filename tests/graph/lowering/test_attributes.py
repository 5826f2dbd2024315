"""Every attribute of every operator that has a rule: the layers honour it, or the operator stays opaque.

A wrong rule would be caught by lowering's own check and cost only speed, so that counts as a failure here too.
"""

from itertools import combinations, product

import numpy as np
import onnx
import pytest

from tests.graph import texts, zoo
from ticktrim.graph.execute import signals
from ticktrim.graph.lower import RULES, lower
from ticktrim.graph.session import ERRORS, ort

OPSET = 22
MOST_PAIRS = 12  # of one operator's settings, tried together

# x is (1, 6, 4), with time first. c is x with time last, i an image of it, s a sequence, and f its last tick.
VIEWS = (
    "c = Transpose <perm = [0, 2, 1]> (x) i = Unsqueeze(x, one) s = Transpose <perm = [1, 0, 2]> (x) "
    "f = Gather <axis = 1> (x, last) "
)
SHARED = {"zero": [0], "one": [1], "two": [2], "last": -1}
SLIDING = {
    "auto_pad": ['"SAME_UPPER"', '"SAME_LOWER"', '"VALID"'],
    "dilations": ["[2]"],
    "pads": ["[2, 0]", "[1, 2]"],
    "strides": ["[2]", "[4]"],
}
POOLING = SLIDING | {"ceil_mode": [1], "kernel_shape": ["[3]", "[2]"]}
CELL = {
    "activation_alpha": ["[0.3]"],
    "activation_beta": ["[0.3]"],
    "clip": [0.3],
    "direction": ['"reverse"'],
    "hidden_size": [3],
    "layout": [0],  # onnxruntime runs no other
}
REDUCING = {"keepdims": [0], "noop_with_empty_axes": [1]}
AXES = [0, 1, 2, -1]
ALPHA = {"alpha": [0.3, -0.7, 2.5]}
VARIANCE = np.float32([0.1, 1, 2, 3])
PLACES = np.array([[[0, 1, 2, 0]]])


def cell(gates):
    return {"w": (1, 3 * gates, 4), "r": (1, 3 * gates, 3), "b": (1, 6 * gates)}


# Operator: its inputs in one or more forms, its constants, and values for its attributes. Where an attribute is
# required, its first value is the usual one.
CASES = {
    "AveragePool": (["c"], {}, POOLING | {"count_include_pad": [1]}),
    "BatchNormalization": (
        ["c, g, b, m, v"],
        {"g": (4,), "b": (4,), "m": (4,), "v": VARIANCE},
        {"epsilon": [0.5], "momentum": [0.5], "training_mode": [0]},
    ),
    "Cast": (["x"], {}, {"to": [1], "saturate": [1]}),
    "CastLike": (["x, x"], {}, {"saturate": [1]}),
    "Concat": (["x, x"], {}, {"axis": [2, 1, -2]}),
    "Conv": (
        ["c, w, b", "c, half, b"],
        {"w": (2, 4, 3), "half": (2, 2, 3), "b": (2,)},
        SLIDING | {"group": [2], "kernel_shape": ["[3]"]},
    ),
    "CumSum": (["x, first", "x, last"], {"first": 1}, {"exclusive": [1], "reverse": [1]}),
    "DepthToSpace": (["d"], {"d": "Reshape(c, shape)", "shape": [1, 4, 3, 2]}, {"blocksize": [2], "mode": ['"CRD"']}),
    "Dropout": (["x"], {}, {"seed": [3]}),
    "Einsum": (
        ["x, w"],
        {"w": (4, 4)},
        {"equation": ['"btf,fg->btg"', '"btf,gf->bgt"', '"btf,ff->btf"', '"btf,fg->b"']},
    ),
    "Elu": (["x"], {}, ALPHA),
    "Flatten": (["x"], {}, {"axis": [0, -2]}),
    "Gather": (["x, places"], {"places": [0, -1, 2]}, {"axis": [1, 2, -1]}),
    "GatherElements": (["x, places"], {"places": PLACES}, {"axis": [1, 2]}),
    "GatherND": (["x, places"], {"places": [[0]]}, {"batch_dims": [1]}),
    "Gelu": (["x"], {}, {"approximate": ['"tanh"']}),
    "Gemm": (
        ["f, w, b", "f, w, f", "k, w"],
        {"w": (4, 4), "b": (4,), "k": "Transpose(f)"},
        ALPHA | {"beta": [0.0, -2.0], "transA": [1], "transB": [1]},
    ),
    "GroupNormalization": (
        ["c, g, b"],
        {"g": (4,), "b": (4,)},
        {"num_groups": [2, 1], "epsilon": [0.5], "stash_type": [1]},
    ),
    "GRU": (["s, w, r, b"], cell(3), CELL | {"activations": ['["Tanh", "Relu"]'], "linear_before_reset": [1]}),
    "HardSigmoid": (["x"], {}, ALPHA | {"beta": [0.1]}),
    "InstanceNormalization": (["c, g, b"], {"g": (4,), "b": (4,)}, {"epsilon": [0.5]}),
    "IsInf": (["x"], {}, {"detect_negative": [0], "detect_positive": [0]}),
    "LayerNormalization": (["x, g, b"], {"g": (4,), "b": (4,)}, {"axis": [1, 2], "epsilon": [0.5], "stash_type": [1]}),
    "LeakyRelu": (["x"], {}, ALPHA),
    "LogSoftmax": (["x"], {}, {"axis": AXES[1:]}),
    "LSTM": (["s, w, r, b"], cell(4), CELL | {"activations": ['["Tanh", "Relu", "Tanh"]'], "input_forget": [1]}),
    "MaxPool": (["c"], {}, POOLING | {"storage_order": [1]}),
    "Pad": (
        ["x, steps", "x, both, half"],
        {"steps": [0, 2, 0, 0, 1, 0], "both": [0, 1, 1, 0, -1, 2], "half": np.float32(0.5)},
        {"mode": ['"edge"', '"reflect"', '"wrap"']},
    ),
    **{
        name: (["x, one", "x, two", "x"], {}, REDUCING)
        for name in ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare")
    },
    "Reshape": (["x, shape"], {"shape": [1, 3, 8]}, {"allowzero": [1]}),
    "ReverseSequence": (["x, steps", "s, steps"], {"steps": [4]}, {"batch_axis": [0], "time_axis": [1]}),
    "RNN": (["s, w, r, b"], cell(1), CELL | {"activations": ['["Relu"]', '["LeakyRelu"]']}),
    "ScatterElements": (
        ["x, places, u"],
        {"places": PLACES, "u": "Unsqueeze(f, one)"},
        {"axis": [1], "reduction": ['"add"']},
    ),
    "ScatterND": (["x, places, f"], {"places": [[0, 2]]}, {"reduction": ['"mul"']}),
    "Selu": (["x"], {}, ALPHA | {"gamma": [0.5]}),
    "Softmax": (["x"], {}, {"axis": AXES[1:]}),
    "SpaceToDepth": (["i"], {}, {"blocksize": [2]}),
    "Split": (["x"], {}, {"num_outputs": [1], "axis": [1, 2]}),
    "Transpose": (["x"], {}, {"perm": ["[0, 2, 1]", "[2, 0, 1]"]}),
}
REQUIRED = ("blocksize", "equation", "hidden_size", "kernel_shape", "num_groups", "num_outputs", "to")
# Their rules take only what ticktrim itself emits, or test their result on the traced run. Their tests are elsewhere.
ELSEWHERE = ("DequantizeLinear", "Loop", "QLinearConv", "QuantizeLinear")


def settings(operator):
    """None, each value of each attribute, and a sample of the pairs."""
    values = CASES[operator][2]
    required = {name: each[0] for name, each in values.items() if name in REQUIRED or operator == "Concat"}
    singles = [{name: value} for name in values for value in values[name]]
    pairs = [
        {one: a, other: b} for one, other in combinations(values, 2) for a, b in product(values[one], values[other])
    ]
    chosen = np.random.default_rng(0).permutation(len(pairs))[:MOST_PAIRS]
    return [required | each for each in ({}, *singles, *(pairs[index] for index in chosen))]


def build(operator, inputs, setting):
    """The operator, with its result as a flat float signal."""
    constants = CASES[operator][1]
    nodes = "".join(f"{name} = {node} " for name, node in constants.items() if isinstance(node, str))
    weights = {name: each for name, each in constants.items() if not isinstance(each, str)}
    listed = ", ".join(f"{name} = {value}" for name, value in setting.items())
    node = f"o = {operator} {f'<{listed}>' if listed else ''} ({inputs}) "
    body = VIEWS + nodes + node + "n = Cast <to = 1> (o) j = Reshape(n, row) y = Concat <axis = 1> (j, f)"
    return texts.model(body, "float[1, 6, 4] x", opset=OPSET, row=[1, -1], **SHARED, **weights)


def runs(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        ort.InferenceSession(model, options).run(None, {"x": np.ones((1, 6, 4), np.float32)})
    except ERRORS:
        return False
    return True


def test_every_attribute_of_every_operator_with_a_rule_has_a_case():
    lacking = {}
    for operator in set(RULES).difference(ELSEWHERE):
        if onnx.defs.has(operator, OPSET):
            attributes = set(onnx.defs.get_schema(operator, OPSET).attributes)
            lacking[operator] = attributes.difference(CASES[operator][2] if operator in CASES else ())
    assert not {operator: names for operator, names in lacking.items() if names}


@pytest.mark.parametrize("operator", CASES)
def test_an_operator_in_every_setting(operator, caplog):
    windows = np.random.default_rng(1).normal(size=(2, 6, 4)).astype(np.float32)
    tried = set()
    for inputs, setting in product(CASES[operator][0], settings(operator)):
        model = build(operator, inputs, setting)
        if runs(model):
            tried.update(setting)
            ours = signals(lower(model), windows)
            assert not caplog.records, (inputs, setting)
            np.testing.assert_allclose(ours, zoo.reference(model, windows), 1e-5, 1e-5, err_msg=f"{inputs} {setting}")
    assert tried == set(CASES[operator][2])
