"""A model that carries state, written without torch, and its signals from stock onnxruntime."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ticktrim.graph.session import session


def stateful_lstm(features=4, units=16, layers=1, outputs=3, forget_bias=0.0, seed=0):
    """Takes `tick`, and `h` and `c` for each layer. The higher its `forget_bias`, the longer it remembers."""
    random = np.random.default_rng(seed)

    def matrix(*shape):
        return (random.normal(size=shape) / units**0.5).astype(np.float32)

    def port(name, *shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    bias = np.zeros((1, 8 * units), np.float32)
    bias[:, 2 * units : 3 * units] = forget_bias
    weights = {"first": np.array([0]), "bias": bias, "head": matrix(units, outputs)}
    nodes = [helper.make_node("Unsqueeze", ["tick", "first"], ["step"])]
    states = []
    source = "step"
    for layer in range(layers):
        h, c, w, r = (f"{name}{layer}" for name in "hcwr")
        weights |= {w: matrix(1, 4 * units, units if layer else features), r: matrix(1, 4 * units, units)}
        results = ["", f"next_{h}", f"next_{c}"]
        nodes.append(helper.make_node("LSTM", [source, w, r, "bias", "", h, c], results, hidden_size=units))
        states += [h, c]
        source = f"next_{h}"
    nodes.append(helper.make_node("Squeeze", [source, "first"], ["last"]))
    nodes.append(helper.make_node("MatMul", ["last", "head"], ["signal"]))
    graph = helper.make_graph(
        nodes,
        "stateful",
        [port("tick", 1, features), *(port(name, 1, 1, units) for name in states)],
        [port("signal", 1, outputs), *(port(f"next_{name}", 1, 1, units) for name in states)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def fed_back(model, rows):
    """The signal for each row. The inputs after the first start at zero, and then take the outputs after the first."""
    runner = session(model)
    tick, *states = runner.get_inputs()
    feed = {state.name: np.zeros(one_window(state), np.float32) for state in states}
    signals = []
    for row in rows:
        signal, *next_states = runner.run(None, {tick.name: row.reshape(one_window(tick)), **feed})
        feed = dict(zip(feed, next_states, strict=True))
        signals.append(signal[0])
    return np.array(signals)


def one_window(port):
    """The shape of a session's input, with a batch of one."""
    return [size if isinstance(size, int) else 1 for size in port.shape]
