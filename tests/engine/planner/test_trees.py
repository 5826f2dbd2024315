"""Tree ensembles as a typed layer and in the kernels, against stock onnxruntime on the file as it was given."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.engine.networks import stock_signals, streamed
from ticktrim.engine.model import Model
from ticktrim.graph.emit import emit
from ticktrim.graph.layers import Opaque
from ticktrim.graph.lower import lower

FEATURES = 5
NUMBERS = np.float32([-1, -0.5, 0, 0.5, 1])  # ticks and thresholds share them, so that ties are common
ORDERS = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"]


def ensemble(prefix, outputs, voted, modes=ORDERS, least_vote=-1.0, **settings):
    """11 random trees, some of them lone leaves, that read a window of one tick."""
    random = np.random.default_rng(0)
    nodes = []
    votes = []
    for tree in range(11):
        count = 2 * tree + 1
        for node in range(count):
            is_leaf = 2 * node + 1 >= count
            children = (0, 0) if is_leaf else random.permutation([2 * node + 1, 2 * node + 2]).tolist()
            split = (int(random.integers(FEATURES)), float(random.choice(NUMBERS)), int(random.integers(2)))
            nodes.append((tree, node, "LEAF" if is_leaf else str(random.choice(modes)), *children, *split))
            votes += [(tree, node, each, random.uniform(least_vote, 1) / 11) for each in voted if is_leaf]
    fields = "treeids nodeids modes truenodeids falsenodeids featureids values missing_value_tracks_true"
    for name, column in zip(fields.split(), zip(*nodes, strict=True), strict=True):
        settings[f"nodes_{name}"] = column
    for name, column in zip(("treeids", "nodeids", "ids", "weights"), zip(*votes, strict=True), strict=True):
        settings[f"{prefix}_{name}"] = column
    if prefix == "target":
        trees = helper.make_node("TreeEnsembleRegressor", ["tick"], ["y"], n_targets=outputs, **settings)
    else:
        settings["classlabels_int64s"] = range(outputs)
        trees = helper.make_node("TreeEnsembleClassifier", ["tick"], ["label", "y"], **settings)
    trees.domain = "ai.onnx.ml"
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["tick"]), trees],
        "trees",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 1, FEATURES])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", outputs])],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


CASES = {
    "regressor": ensemble("target", 1, [0], base_values=[0.3]),
    "forest of many targets": ensemble("target", 19, range(19), aggregate_function="AVERAGE"),
    "three classes": ensemble("class", 3, range(3), post_transform="SOFTMAX", base_values=[0.1, 0.2, 0.4]),
    "two classes by score": ensemble("class", 2, [0], post_transform="LOGISTIC", base_values=[0.2]),
    "two classes by share": ensemble("class", 2, [0], least_vote=0.0),
}


@pytest.mark.parametrize("name", CASES)
def test_trees_give_onnxruntimes_signals_on_ties_and_missing_values(name):
    network = lower(CASES[name])
    model = Model(CASES[name], name, network, check=False)
    assert model.streaming.fallback is None and not model.streaming.windowed
    rows = np.random.default_rng(1).choice(np.float32([*NUMBERS, 0.2, np.nan]), (300, FEATURES))
    expected = stock_signals(CASES[name], model.signature, rows)
    np.testing.assert_allclose(streamed(model.stream(), rows), expected, 1e-5, 1e-6)
    np.testing.assert_allclose(stock_signals(emit(network), model.signature, rows), expected, 1e-5, 1e-6)


def test_splits_by_category_stay_in_onnxruntime():
    layers = lower(ensemble("target", 1, [0], modes=["BRANCH_EQ", *ORDERS])).layers
    assert ["by category" in layer.reason for layer in layers if isinstance(layer, Opaque)] == [True]
