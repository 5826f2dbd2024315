"""What `ticktrim export` writes, and what it refuses."""

import subprocess
import sys

import pytest
from onnx import TensorProto, helper

from testkit import bundles
from ticktrim.c_library.export import export
from ticktrim.engine.model import Model
from ticktrim.errors import InputError

FILES = ["Makefile", "example.c", "libticktrim.a", "libticktrim.so", "model.program", "ticktrim.h"]


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


def test_the_command_exports_a_bundles_model(tmp_path):
    manifest = bundles.write(tmp_path / "bundle")
    command = [sys.executable, "-m", "ticktrim", "export", tmp_path / "bundle", "--out", tmp_path / "new" / "library"]
    assert f"version {manifest.model.version}" in subprocess.check_output(command, text=True)
    assert names_in(tmp_path / "new") == ["library"]
    assert names_in(tmp_path / "new" / "library") == FILES


def test_a_wall_is_refused_by_name(tmp_path):
    graph = helper.make_graph(
        [helper.make_node("Det", ["window"], ["signal"], "determinant")],
        "wall",
        [helper.make_tensor_value_info("window", TensorProto.FLOAT, ["batch", 3, 3])],
        [helper.make_tensor_value_info("signal", TensorProto.FLOAT, ["batch"])],
    )
    onnx = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()
    with pytest.raises(InputError, match=r"its layer opaque1 needs onnxruntime \(Det"):
        export(Model(onnx, "wall"), tmp_path / "library")
    assert names_in(tmp_path) == []


def test_only_an_earlier_export_is_replaced_and_only_on_request(model, tmp_path):
    (tmp_path / "Makefile").write_text("mine")
    with pytest.raises(InputError, match="has its own Makefile"):
        export(model, tmp_path, replace=True)
    (tmp_path / "Makefile").rename(tmp_path / "strategy.c")
    export(model, tmp_path)
    with pytest.raises(InputError, match="pass --replace"):
        export(model, tmp_path)
    export(model, tmp_path, replace=True)
    assert names_in(tmp_path) == sorted([*FILES, "strategy.c"])
    with pytest.raises(InputError, match="is a file"):
        export(model, tmp_path / "strategy.c")


@pytest.mark.parametrize(("compiler", "complaint"), [("no-such-cc", "needs no-such-cc"), ("false", "could not link")])
def test_without_a_working_linker_nothing_is_written(model, tmp_path, monkeypatch, compiler, complaint):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(InputError, match=complaint):
        export(model, tmp_path / "library")
    assert names_in(tmp_path) == []
