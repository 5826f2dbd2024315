"""The LSTM shapes A and B of the STAC-ML sliding-window suite, as third parties report them.

The weights are random, so these models are for timing only.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class LstmShape(NamedTuple):
    """The size of a stack of LSTM layers, and of its input."""

    layers: int
    units: int
    window: int
    features: int


SHAPES = {
    "A": LstmShape(layers=2, units=100, window=50, features=100),
    "B": LstmShape(layers=3, units=200, window=100, features=250),
}


def lstm_shape(name: str) -> bytes:
    """An ONNX model from `window` (batch, T, features) to `signal` (batch, 1)."""
    layers, units, window, features = SHAPES[name]
    random = np.random.default_rng(0)
    constants = {"direction": np.array([1]), "first": np.array([0])}

    def weights(label: str, *shape: int) -> str:
        constants[label] = (random.uniform(-1, 1, shape) / np.sqrt(units)).astype(np.float32)
        return label

    nodes = [helper.make_node("Transpose", ["window"], ["x0"], perm=[1, 0, 2])]
    for i in range(layers):
        operands = [
            f"x{i}",
            weights(f"w{i}", 1, 4 * units, units if i else features),
            weights(f"r{i}", 1, 4 * units, units),
            weights(f"b{i}", 1, 8 * units),
        ]
        last = i == layers - 1
        outputs = ["", "state"] if last else [f"y{i}"]
        nodes.append(helper.make_node("LSTM", operands, outputs, name=f"lstm{i}", hidden_size=units))
        if not last:
            nodes.append(helper.make_node("Squeeze", [f"y{i}", "direction"], [f"x{i + 1}"]))
    nodes.append(helper.make_node("Squeeze", ["state", "first"], ["last"]))
    nodes.append(helper.make_node("Gemm", ["last", weights("w", units, 1), weights("b", 1)], ["signal"]))
    graph = helper.make_graph(
        nodes,
        f"lstm_{name}",
        [helper.make_tensor_value_info("window", TensorProto.FLOAT, ["batch", window, features])],
        [helper.make_tensor_value_info("signal", TensorProto.FLOAT, ["batch", 1])],
        [numpy_helper.from_array(value, label) for label, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def random_rows(name: str, count: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, SHAPES[name].features), np.float32)
