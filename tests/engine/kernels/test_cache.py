import numba
import pytest

from ticktrim.engine.kernels import cache
from ticktrim.engine.kernels.tables import whole_vectors


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path / "kernels"])
    return tmp_path / "kernels"


def had_to_compile():
    function = numba.njit(whole_vectors)
    assert cache.compiled(function, numba.int64(numba.int64))(65) == 128
    return bool(function.stats.cache_misses)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_a_cache_that_was_cut_short_is_made_again(folder, pattern, kept_bytes):
    assert had_to_compile()
    (file,) = folder.glob(pattern)
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert had_to_compile()
    assert not had_to_compile()


def test_no_code_is_loaded_from_a_folder_that_anyone_can_write(folder):
    assert had_to_compile()
    assert not had_to_compile()
    folder.chmod(0o777)
    assert had_to_compile()


def test_nothing_is_kept_in_the_working_directory(monkeypatch):
    monkeypatch.setattr(cache, "user_cache_dir", lambda *_, **__: "~/.cache/numba")
    assert all(folder.is_absolute() for folder in cache._folders())
