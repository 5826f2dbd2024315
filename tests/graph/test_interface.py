"""Each kind of interface is read so that its signals are stock onnxruntime's on the user's own file."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.graph import texts, zoo
from ticktrim.engine.model import Model, load
from ticktrim.errors import InputError
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.session import ort
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import adapt, read_model, signature_of, with_meaning

GRU = '"", h = GRU <hidden_size = 3> ({}, w, r) y = Squeeze(h, zero)'
CELL = {"w": (1, 9, 4), "r": (1, 9, 3), "zero": [0]}
TURNED = "t = Transpose <perm = [0, 2, 1]> ({}) m = MatMul(t, w) y = Tanh(m)"
OVER_FIRST_AXIS = "t = Transpose <perm = [1, 2, 0]> (x) y = Conv(t, w)"
WINDOW = np.random.default_rng(3).normal(size=(6, 4)).astype(np.float32)


def stock(model, **feed):
    results = ort.InferenceSession(model).run(None, {name: np.ascontiguousarray(each) for name, each in feed.items()})
    return np.concatenate([np.ravel(each) for each in results])


def served(model, window, /, **options):
    """The signal of a window call, once a stream has given the same."""
    loaded = Model(adapt(model, ModelOptions(**options)), "test")
    stream = loaded.stream()
    *_, streamed = (stream.push(tick) for tick in window)
    np.testing.assert_allclose(streamed, loaded.predict(window), atol=1e-5)
    return loaded.predict(window).ravel()


@pytest.mark.parametrize(
    ("body", "source", "weights", "options", "given"),
    [
        (GRU.format("x"), "float[6, 1, 4] x", CELL, {}, WINDOW[:, None]),
        (GRU.format("x"), "float[6, N, 4] x", CELL, {}, WINDOW[:, None]),
        (GRU.format("x"), "float[T, 1, 4] x", CELL, {"window": 6}, WINDOW[:, None]),
        (GRU.format("x"), "float[T, N, 4] x", CELL, {"window": 6}, WINDOW[:, None]),
        (OVER_FIRST_AXIS, "float[T, 1, 4] x", {"w": (2, 4, 3)}, {"window": 6}, WINDOW[:, None]),
        ("y = MatMul(x, w)", "float[N, T, 4] x", {"w": (4, 2)}, {"window": 6}, WINDOW[None]),
        ("y = Conv(x, w)", "float[N, 4, T] x", {"w": (2, 4, 3)}, {"window": 6}, WINDOW.T[None]),
        ("y = MatMul(w, x)", "float[6, 4] x", {"w": (2, 6)}, {"layout": "time,features"}, WINDOW),
        (
            "s = Reshape(x, shape) t = Transpose <perm = [2, 0, 1]> (s) " + GRU.format("t"),
            "float[N, 24] x",
            CELL | {"shape": [-1, 4, 6]},
            {},
            WINDOW.T.reshape(1, 24),
        ),
        (
            "y = MatMul(x, w)",
            "float[N, 24] x",
            {"w": (24, 2)},
            {"layout": "batch,time,features", "window": 6},
            WINDOW.reshape(1, 24),
        ),
        (
            "f = Flatten(x) y = MatMul(f, w)",
            "float[N, 2, 6, 2] x",
            {"w": (24, 2)},
            {"layout": "batch,features,time,features"},
            WINDOW.reshape(1, 6, 2, 2).swapaxes(1, 2),
        ),
        ("f = Flatten(x) m = MatMul(f, w) y = Squeeze(m)", "float[N, 6, 4] x", {"w": (24, 1)}, {}, WINDOW[None]),
        ("y = Transpose <perm = [1, 0, 2]> (x)", "float[N, 6, 4] x", {}, {}, WINDOW[None]),
        (TURNED.format("x"), "float[N, 6, 4] x", {"w": (6, 2)}, {"layout": "batch,time,features"}, WINDOW[None]),
        (
            "n = LayerNormalization(x, g) " + TURNED.format("n"),
            "float[N, 6, 4] x",
            {"w": (6, 2), "g": (4,)},
            {},
            WINDOW[None],
        ),
        ("y = Tanh(m) m = MatMul(x, w)", "float[N, 6, 4] x", {"w": (4, 2)}, {}, WINDOW[None]),
    ],
)
def test_a_window_in_any_arrangement(body, source, weights, options, given):
    model = texts.model(body, source, **weights)
    np.testing.assert_allclose(served(model, WINDOW, **options), stock(model, x=given), atol=1e-6)


def test_a_time_major_model_with_a_fixed_batch():
    model = texts.model(GRU.format("x"), "float[6, 2, 4] x", **CELL)
    np.testing.assert_allclose(served(model, WINDOW), stock(model, x=WINDOW[:, None].repeat(2, 1))[:3], atol=1e-6)


@pytest.mark.parametrize("opset", [9, 20])
def test_inputs_lie_side_by_side_and_one_without_time_is_read_from_the_newest_tick(opset):
    model = texts.model(
        "e = Gather(table, id) f = Flatten(x) k = Cast <to = 1> (kind) j = Concat <axis = 1> (e, f, c, k) "
        "y = MatMul(j, w) z = Tanh(y)",
        "int64[N] id, float[N, 6, 4] x, float[N, 2] c, int32[N, 6] kind",
        "float[] z, float[] y",
        opset,
        table=(6, 3),
        w=(35, 3),
    )
    ids = np.arange(6)
    ticks = np.column_stack([ids, WINDOW, -WINDOW[:, :2], ids % 2])
    expected = stock(model, id=ids[-1:], x=WINDOW[None], c=-WINDOW[-1:, :2], kind=np.int32(ids % 2)[None])
    np.testing.assert_allclose(served(model, ticks), expected, atol=1e-6)
    assert signature_of(adapt(model)).meaning.outputs == ("z_0", "z_1", "z_2", "y_0", "y_1", "y_2")


def forest(labels, missing_goes_left):
    """One split, on the first feature, as converters write a classifier."""
    kind = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    tree = helper.make_node(
        "TreeEnsembleClassifier", ["x"], ["label", "scores"], domain="ai.onnx.ml", nodes_treeids=[0] * 3,
        nodes_nodeids=[0, 1, 2], nodes_featureids=[0] * 3, nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_values=[0.0] * 3, nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0],
        nodes_missing_value_tracks_true=[missing_goes_left, 0, 0], class_treeids=[0] * 6, class_ids=[0, 1, 2] * 2,
        class_nodeids=[1, 1, 1, 2, 2, 2], class_weights=[0.7, 0.2, 0.1, 0.1, 0.3, 0.6], **{kind: labels},
    )  # fmt: skip
    zipped = helper.make_node("ZipMap", ["scores"], ["maps"], domain="ai.onnx.ml", **{kind: labels})
    tick = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, 4])
    outputs = [onnx.ValueInfoProto(name=name) for name in ("label", "maps")]
    graph = helper.make_graph([tree, zipped], "forest", [tick], outputs)
    return helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("ai.onnx.ml", 1)]
    ).SerializeToString()


@pytest.mark.parametrize(
    ("labels", "names"),
    [(["down", "flat", "up"], ("down", "flat", "up")), ([1, 2, 3], ("class_1", "class_2", "class_3"))],
)
def test_a_classifier_gives_its_probabilities_under_its_classes_names(labels, names):
    np.testing.assert_allclose(served(forest(labels, 0), [[1, 0, 0, 0]]), [0.1, 0.3, 0.6])
    assert signature_of(adapt(forest(labels, 0))).meaning.outputs == names


@pytest.mark.parametrize(
    ("body", "source", "weights", "options", "message"),
    [
        (GRU.format("x"), "float[T, 1, 4] x", CELL, {}, "time,batch,features.*--window"),
        (OVER_FIRST_AXIS, "float[T, 1, 4] x", {"w": (2, 4, 3)}, {}, "--window"),
        ("y = CumSum(x, zero)", "float[T, 1, 4] x", {"zero": 0}, {}, "--layout time,batch,features"),
        ("y = CumSum(x, zero)", "float[6, 2, 4] x", {"zero": 0}, {}, "--layout time,batch,features"),
        ("y = ReduceMean(x, zero)", "float[T, 4] x", {"zero": [0]}, {}, "--layout time,features"),
        (TURNED.format("x"), "float[N, 6, 4] x", {"w": (6, 2)}, {}, "either axis may be time"),
        ("y = Flatten(x)", "float[N, 5, 5] x", {}, {}, "either axis may be time"),
        ("y = Relu(x)", "float[N, 24] x", {}, {"window": 6}, "unknown order"),
        ("y = Relu(x)", "float[N, 24] x", {}, {"window": 5, "layout": "batch,time,features"}, "divisor of 24"),
        ("y = Relu(x)", "float[N, 6, 4] x", {}, {"window": 5}, "given as 5"),
        ("y = Relu(x)", "float[N, 6, 4] x", {}, {"layout": "batch,features"}, "does not have the layout"),
        ("y = Relu(x)", "float[N, 6, 4] x", {}, {"layout": "batch,steps,features"}, "not understood"),
        ("y = Relu(x)", "float[N, 6, 4] x", {}, {"carried": {"y": "z"}}, "cannot carry"),
    ],
)
def test_what_can_be_read_in_two_ways_is_asked_for(body, source, weights, options, message):
    with pytest.raises(InputError, match=message):
        adapt(texts.model(body, source, **weights), ModelOptions(**options))


def test_an_output_that_may_feed_an_input_is_asked_about():
    model = texts.model("y = Add(x, a) b = Tanh(y)", "float[N, 4] x, float[N, 4] a", "float[] y, float[] b")
    with pytest.raises(InputError, match="--carry"):
        adapt(model)
    assert signature_of(adapt(model, ModelOptions(carried={}))).features == 8


@pytest.mark.parametrize("name", ["mlp", "lstm", "tcn", "deeplob", "book"])
def test_a_model_that_has_the_interface_keeps_its_bytes(name):
    assert adapt(zoo.model(name)) == zoo.model(name)


def test_options_are_stored_so_that_nobody_gives_them_twice():
    stored = adapt(texts.model(GRU.format("x"), "float[T, N, 4] x", **CELL), ModelOptions(window=6, missing=True))
    assert adapt(stored) == stored
    assert (signature_of(stored).window, signature_of(stored).missing) == (6, True)
    with pytest.raises(InputError, match="drop --layout"):
        adapt(stored, ModelOptions(layout="time,batch,features"))


def test_an_unknown_layout_can_be_settled_in_the_files_metadata(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(texts.model(TURNED.format("x"), w=(6, 2)))
    with pytest.raises(InputError, match="--layout"):
        load(path)
    path.write_bytes(with_meaning(read_model(path), Meaning(), layout="batch,features,time"))
    assert (load(path).signature.window, load(path).signature.features) == (4, 6)
