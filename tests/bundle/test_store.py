import fcntl
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from testkit import bundles
from ticktrim.bundle.store import MANIFEST, MODEL, check_destination, read_bundle, write_bundle
from ticktrim.errors import InputError


@pytest.fixture
def path(tmp_path):
    bundles.write(tmp_path / "signal")
    return tmp_path / "signal"


def edit_manifest(path, **changes):
    (path / MANIFEST).write_text(json.dumps(json.loads((path / MANIFEST).read_text()) | changes))


def test_what_is_written_is_read_back(path, tmp_path):
    bundle = read_bundle(path)
    write_bundle(tmp_path / "copy", bundle.manifest, bundle.files)
    copy = read_bundle(tmp_path / "copy")
    assert (copy.name, copy.manifest, copy.files) == ("copy", bundle.manifest, bundle.files)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["copy", "signal"]


def test_git_ignores_a_bundle(path):
    subprocess.run(["git", "init", "-q", path.parent], check=True)
    assert subprocess.check_output(["git", "-C", path.parent, "status", "--porcelain"]) == b""


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: (path / MODEL).unlink(), "model.onnx"),
        (lambda path: (path / MODEL).write_bytes((path / MODEL).read_bytes()[:-1]), "checksum"),
        (lambda path: (path / MANIFEST).write_text("{"), "not a whole bundle"),
        (lambda path: edit_manifest(path, format_version=99), "upgrade ticktrim"),
        (lambda path: edit_manifest(path, checksums={}), "lacks"),
        (lambda path: edit_manifest(path, checksums={"../elsewhere": ""}), "outside"),
        (lambda path: edit_manifest(path, chosen=17), "lacks"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_cause(path, damage, cause):
    damage(path)
    with pytest.raises(InputError, match=cause):
        read_bundle(path)


def test_nothing_is_overwritten_unasked(path, tmp_path):
    bundle = read_bundle(path)
    with pytest.raises(InputError, match="--replace"):
        write_bundle(path, bundle.manifest, bundle.files)
    with pytest.raises(InputError, match="not a bundle"):
        write_bundle(tmp_path, bundle.manifest, bundle.files, overwrite=True)
    (path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        write_bundle(path, bundle.manifest, bundle.files, overwrite=True)
    assert (path / "notes.txt").read_text() == "mine"


def test_another_tool_s_model_and_manifest_are_not_replaced(tmp_path):
    for name in (MANIFEST, MODEL):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not a bundle"):
        check_destination(tmp_path, overwrite=True)


def test_a_destination_that_cannot_be_written_is_refused_beforehand(path, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot write"):
        check_destination(path / MODEL / "below" / "a file", overwrite=False)
    check_destination(tmp_path / "not" / "there" / "yet", overwrite=False)
    check_destination(path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    monkeypatch.chdir(path)
    with pytest.raises(InputError, match="current folder"):
        check_destination(path, overwrite=True)


def test_a_private_folder_stays_private(tmp_path):
    (path := tmp_path / "signal").mkdir(0o700)
    for _ in range(2):
        bundles.write(path)
        assert path.stat().st_mode & 0o777 == 0o700


def test_a_dead_writer_s_files_are_removed_and_a_live_one_s_are_not(path, tmp_path):
    dead, live = tmp_path / ".signal.partial-dead", tmp_path / ".signal.partial-live"
    for folder in (dead, live):
        bundles.write(folder / "signal")
    fcntl.flock(descriptor := os.open(live, os.O_RDONLY), fcntl.LOCK_EX)
    bundles.write(path)
    os.close(descriptor)
    assert sorted(tmp_path.iterdir()) == [live, path]


def test_a_manifest_without_later_fields_opens(path):
    fields = json.loads((path / MANIFEST).read_text())
    del fields["float_only"]
    (path / MANIFEST).write_text(json.dumps(fields))
    assert not read_bundle(path).manifest.float_only


REPLACER = """
import sys
from pathlib import Path
from ticktrim.bundle.store import read_bundle, write_bundle
target, *sources = map(Path, sys.argv[1:])
sources = [read_bundle(source) for source in sources]
print(flush=True)
for turn in range(2000):
    write_bundle(target, sources[turn % 2].manifest, sources[turn % 2].files, overwrite=True)
"""


def test_a_writer_killed_at_any_moment_leaves_a_whole_bundle(path, tmp_path):
    sources = [tmp_path / "one", tmp_path / "two"]
    versions = {bundles.write(source, seed=seed).model.version for seed, source in enumerate(sources)}
    for delay_s in (0.001, 0.007, 0.019, 0.043):
        with subprocess.Popen([sys.executable, "-c", REPLACER, path, *sources], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(delay_s)
            os.kill(writer.pid, signal.SIGKILL)
        assert read_bundle(path).manifest.model.version in versions
