import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data

from tests.graph import texts, zoo
from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import adapt, read_model, signature_of, with_meaning


def with_side_file(path, location):
    """Writes a model whose one weight, inside a subgraph, is four floats in the file `location`."""
    branch = "then_branch = a () => (float[] z) { z = Add(x, w) }, else_branch = b () => (float[] z) { z = Neg(x) }"
    proto = onnx.load_from_string(texts.model(f"y = If <{branch}> (yes)", yes=True))
    tensor = onnx.numpy_helper.from_array(np.zeros(4, np.float32), "w")
    set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    proto.graph.node[0].attribute[0].g.initializer.append(tensor)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def test_a_plain_file_is_returned_byte_for_byte(tmp_path):
    (tmp_path / "m.onnx").write_bytes(zoo.model("mlp"))
    assert read_model(tmp_path / "m.onnx") == zoo.model("mlp")


def test_side_files_are_inlined(tmp_path):
    onnx.save(
        onnx.load_from_string(zoo.model("lstm")), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0
    )
    assert (tmp_path / "m.onnx").stat().st_size < len(zoo.model("lstm"))
    windows = zoo.windows(signature_of(zoo.model("lstm")), 2)
    inlined = zoo.reference(read_model(tmp_path / "m.onnx"), windows)
    np.testing.assert_array_equal(inlined, zoo.reference(zoo.model("lstm"), windows))


def test_a_subgraphs_side_file_is_inlined(tmp_path):
    np.float32([1, 2, 3, 4]).tofile(tmp_path / "weights")
    model = read_model(with_side_file(tmp_path / "m.onnx", "weights"))
    np.testing.assert_array_equal(zoo.reference(model, np.zeros((1, 6, 4)))[0, 0], [1, 2, 3, 4])


@pytest.mark.parametrize("location", ["../other", "{tmp}/other", "link", "folder/other", "missing"])
def test_a_model_reads_nothing_outside_its_folder(tmp_path, location):
    np.float32([1, 2, 3, 4]).tofile(tmp_path / "other")
    path = with_side_file(tmp_path / "model" / "m.onnx", location.format(tmp=tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "other")
    (path.parent / "folder").symlink_to(tmp_path)
    with pytest.raises(InputError, match="cannot use its side file"):
        read_model(path)


def test_bytes_that_name_a_side_file_do_not_read_the_working_directory(tmp_path, monkeypatch):
    np.float32([1, 2, 3, 4]).tofile(tmp_path / "weights")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="side file"):
        signature_of(with_side_file(tmp_path / "m.onnx", "weights").read_bytes())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.pt", b"anything", "can run code"),
        ("m.PT2", b"anything", "can run code"),
        ("m.keras", b"anything", "tf2onnx"),
        ("m.onnx", b"", "not a whole ONNX model"),
        ("m.onnx", b"PK\x03\x04 a renamed archive", "not a whole ONNX model"),
        ("m.onnx", texts.model("y = Relu(x)")[:-9], "not a whole ONNX model"),
        ("m.onnx", None, "not a file"),
    ],
)
def test_other_files_are_refused(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_model(tmp_path / name)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("y = Relu(x)", {"source": "float[N, T, 4] x"}, r"\(N, T, 4\).* leaves the window's size open"),
        ("y = Relu(x)", {"source": "float[N, F] x"}, "leaves the number of features open"),
        ("y = Relu(x)", {"source": "float[N, 3, 6, 4] x"}, "does not show which axis is time"),
        ("y = Relu(x)", {"source": "float[N, 100000, 100000] x"}, "is over"),
        ("y = Cast <to = 1> (x)", {"source": "string[N, 6, 4] x"}, "is not numbers"),
        ("y = ArgMax <axis = 2> (x)", {"result": "int64[] y"}, "not a class"),
        ("y = Identity(w)", {"w": (1, 3)}, "does not depend on its input"),
        ("n = RandomNormalLike(x) y = Add(x, n)", {}, "random numbers"),
        ("y = Dropout(x, half, yes)", {"half": np.float32(0.5), "yes": True}, "evaluation mode"),
        ("y = Unheard(x)", {}, "onnxruntime cannot run.*Unheard"),
        ("y = MatMul(x, w)", {"w": (5, 3)}, "onnxruntime cannot run"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_in_one_line(body, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        signature_of(adapt(texts.model(body, **options)))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("body", "layout"),
    [
        ("y = Conv(x, kernel)", "batch,features,time"),
        ("t = Transpose <perm = [0, 2, 1]> (x) y = Conv(t, kernel)", "batch,time,features"),
        ("y = MatMul(x, matrix)", "batch,time,features"),
        ('t = Transpose <perm = [2, 0, 1]> (x) "", y = GRU <hidden_size = 2> (t, w, r)', "batch,features,time"),
        ('t = Transpose <perm = [1, 0, 2]> (x) "", y = GRU <hidden_size = 2> (t, w, r)', "batch,time,features"),
        ("m = MatMul(matrix, x) y = Gather <axis = 2> (m, last)", "batch,features,time"),
        ("y = Flatten(x)", "batch,time,features"),
    ],
)
def test_the_layout_follows_the_use_of_the_axes_even_in_a_square_window(body, layout):
    model = texts.model(body, "float[1, 5, 5] x", kernel=(3, 5, 2), matrix=(5, 5), w=(1, 6, 5), r=(1, 6, 2), last=-1)
    assert signature_of(model).layout == layout


@pytest.mark.parametrize("body", ["y = MatMul(w, x)", "t = Transpose <perm = [0, 2, 1]> (x) y = MatMul(t, w)"])
def test_an_old_bundles_model_is_read_as_it_was_when_a_product_over_the_first_axis_decided(body):
    assert signature_of(texts.model(body, "float[1, 5, 9] x", w=(5, 5))).layout == "batch,features,time"


def test_metadata_settles_the_layout_and_carries_the_meaning():
    meaning = Meaning(inputs=tuple("abcdef"), outputs=("move",), break_s=5.0)
    model = with_meaning(texts.model("y = Flatten(x)"), Meaning(), "batch,features,time")
    signature = signature_of(with_meaning(model, meaning))
    assert (signature.window, signature.features, signature.meaning) == (4, 6, meaning)


@pytest.mark.parametrize(
    "text", ["{", '{"inputs": ["a"]}', '{"layout": "batch,1,time,features"}', '{"horizon": "ten"}']
)
def test_wrong_metadata_is_refused(text):
    proto = onnx.load_from_string(texts.model("y = Flatten(x)"))
    onnx.helper.set_model_props(proto, {"ticktrim": text})
    with pytest.raises(InputError, match="metadata"):
        signature_of(proto.SerializeToString())
