import shutil
import subprocess
import sys

import pytest

from ticktrim.engine.kernels import cache, tables
from ticktrim.engine.kernels.cpu import CPUS, host_cpus
from ticktrim.errors import TicktrimError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path / "kernels"])
    return tmp_path / "kernels"


@pytest.fixture
def had_to_compile(monkeypatch):
    """The real compiler takes seconds, and every other test of the engine runs its code."""
    compiled = []

    def compile_quickly(cpu, function, units):
        compiled.append(units)
        return [f"{unit} for {cpu.name}".encode() * 10 for unit in units]

    def check(cpu="x86-64"):
        compiled.clear()
        assert cache.object_files(CPUS[cpu], "step") == [f"step for {cpu}".encode() * 10]
        return bool(compiled)

    monkeypatch.setattr(cache, "call_for", compile_quickly)
    return check


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:40], lambda data: data[:-1] + b"?"])
def test_a_damaged_cache_is_made_again(folder, had_to_compile, damage):
    assert had_to_compile()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert had_to_compile()
    assert not had_to_compile()


def test_no_code_is_loaded_from_a_folder_that_anyone_can_write(folder, had_to_compile):
    assert had_to_compile()
    assert not had_to_compile()
    folder.chmod(0o777)
    assert had_to_compile()


def test_each_build_has_its_own_file(folder, had_to_compile, tmp_path, monkeypatch):
    sources = shutil.copytree(cache._HERE, tmp_path / "sources", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_HERE", sources)
    assert had_to_compile()
    assert had_to_compile("aarch64")
    with monkeypatch.context() as patch:
        patch.setattr(tables, "EPILOGUE_FUNCTIONS", tables.EPILOGUE_FUNCTIONS[::-1])
        assert had_to_compile()
    (sources / "new_kernel.py").write_text("LANES = 8")
    assert had_to_compile()
    (sources / "new_kernel.py").unlink()
    assert not had_to_compile()


def test_a_cache_serves_where_nothing_can_be_written(folder, had_to_compile, tmp_path, monkeypatch):
    assert had_to_compile()
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path / "file" / "kernels", folder])
    assert not had_to_compile()
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path / "file" / "kernels"])
    assert had_to_compile()


def test_nothing_is_kept_in_the_working_directory(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "~/.cache")
    assert all(folder.is_absolute() for folder in cache._folders())


def test_a_compiler_that_fails_is_an_error_and_leaves_no_cache(folder, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(TicktrimError, match="could not compile for x86-64: the compiling process died"):
        cache.object_files(CPUS["x86-64"], "step")
    assert not folder.exists()


def test_a_server_imports_no_compiler():
    program = """
import sys, ticktrim.cli.serve, ticktrim.control.serve
from tests.engine import networks
networks.assert_same_signals(networks.deeplob_like())
assert "numba" not in sys.modules and ("llvmlite" not in sys.modules or not sys.argv[1:])
"""
    loads_code_itself = sys.platform == "linux" and CPUS["x86-64"] in host_cpus()
    subprocess.run([sys.executable, "-c", program, *["no LLVM"] * loads_code_itself], check=True)
