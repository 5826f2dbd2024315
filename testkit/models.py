"""Small models with random weights, written without torch."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import with_meaning

WINDOW, FEATURES = 8, 4
BREAK_S = 60


def _model(nodes, weights, dtype, shape):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("window", dtype, shape)],
        [helper.make_tensor_value_info("signal", TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return with_meaning(model.SerializeToString(), Meaning(outputs=("down", "flat", "up"), break_s=BREAK_S))


def lstm(seed=0, units=16, window=WINDOW, features=FEATURES):
    """Has catch-up to do after each tick, and remembers its whole window."""
    random = np.random.default_rng(seed)
    shapes = {"w": (1, 4 * units, features), "r": (1, 4 * units, units), "head": (units, 3)}
    weights = {name: (random.normal(size=shape) / units**0.5).astype(np.float32) for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Transpose", ["window"], ["ticks"], perm=[1, 0, 2]),
        helper.make_node("LSTM", ["ticks", "w", "r"], ["", "state"], hidden_size=units),
        helper.make_node("Squeeze", ["state", "first"], ["last"]),
        helper.make_node("MatMul", ["last", "head"], ["signal"]),
    ]
    return _model(nodes, {**weights, "first": np.array([0])}, TensorProto.FLOAT, ["batch", window, features])


def linear(dtype=TensorProto.FLOAT):
    """Every weight is above 1, so a huge finite input makes the signal overflow."""
    weights = np.random.default_rng(0).uniform(2, 3, (WINDOW * FEATURES, 3)).astype(np.float32)
    nodes = [
        helper.make_node("Cast", ["window"], ["single"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["single"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["signal"]),
    ]
    return _model(nodes, {"weights": weights}, dtype, ["batch", WINDOW, FEATURES])
