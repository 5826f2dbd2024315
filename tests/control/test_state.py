import errno
import fcntl
import json
import os
import subprocess
import sys
import time

import pytest

from ticktrim.bundle.manifest import version_of
from ticktrim.control import state
from ticktrim.control.state import Entry, StateFolder, Summary, claim_folder, default_folder
from ticktrim.errors import InputError


@pytest.fixture
def folder(tmp_path):
    folder = StateFolder(tmp_path / "state")
    folder.claim()
    yield folder
    folder.release()


def entry(reason):
    return Entry("2026-01-01T00:00:00Z", "step", "0" * 12, reason)


def test_nobody_else_can_read_models_or_decisions(folder):
    folder.keep(b"model")
    folder.log(entry("why"))
    folder.write_summary(Summary())
    assert {path.stat().st_mode & 0o077 for path in [folder.path, *folder.path.rglob("*")]} == {0}


def test_a_second_server_is_refused_until_the_first_ends(folder):
    second = StateFolder(folder.path)
    assert second.in_use()
    with pytest.raises(InputError, match="another server"):
        claim_folder(folder.path, folder.path, "")
    folder.release()
    assert not second.in_use()


def test_locks_work_where_an_exclusive_one_needs_a_writer_as_on_nfs(folder, monkeypatch):
    def flock(file, kind, real=fcntl.flock):
        if kind & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(file, kind)

    monkeypatch.setattr(fcntl, "flock", flock)
    assert StateFolder(folder.path).in_use()
    folder.release()
    assert not folder.in_use() and folder.claim()


def test_a_restart_that_overlaps_the_old_server_does_not_start_without_its_pin(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    old = claim_folder(None, tmp_path / "bundle", "127.0.0.1:50051")
    old.write_pin("0" * 12)
    with pytest.raises(InputError, match="another server"):
        claim_folder(None, tmp_path / "bundle", "127.0.0.1:50051")
    old.release()
    new = claim_folder(None, tmp_path / "bundle", "127.0.0.1:50051")
    new.release()
    assert new.pin() == "0" * 12


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    with pytest.raises(InputError, match="neither empty nor"):
        StateFolder(tmp_path).claim()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(".gitignore", "mine")]


def test_the_default_follows_the_served_path_and_address_but_not_a_link(tmp_path):
    link = tmp_path / "current"
    link.symlink_to("one")
    first = default_folder(link, "127.0.0.1:1")
    link.unlink()
    link.symlink_to("two")
    assert default_folder(link, "127.0.0.1:1") == first
    assert default_folder(link, "127.0.0.1:2") != first
    assert default_folder(tmp_path / "other" / "current", "127.0.0.1:1") != first


def test_the_store_keeps_the_newest_and_the_pinned_within_its_size(folder, monkeypatch):
    monkeypatch.setattr(state, "MODELS_BYTES", 300)
    models = [bytes([number]) * 100 for number in range(6)]
    for number, model in enumerate(models):
        folder.keep(model, spare=[version_of(models[0])])
        os.utime(folder.path / "models" / f"{version_of(model)}.onnx", (number, number))
    assert [folder.model(version) for version in folder.versions()] == [models[5], models[4], models[0]]


def test_a_damaged_model_is_refused_and_mended_when_it_serves_again(folder):
    folder.keep(b"model")
    (folder.path / "models" / f"{version_of(b'model')}.onnx").write_bytes(b"mode")
    with pytest.raises(InputError, match="damaged"):
        folder.model(version_of(b"model"))
    folder.keep(b"model")
    assert folder.model(version_of(b"model")) == b"model"


def test_the_log_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(state, "LOG_BYTES", 1000)
    for number in range(100):
        folder.log(entry(str(number)))
    assert sum(path.stat().st_size for path in folder.path.glob("*.jsonl")) < 2500
    assert folder.last_entries(1) == [entry("99")]


def test_a_torn_line_is_cut_at_the_next_start(folder):
    folder.log(entry("whole"))
    with open(folder.path / state.LOG, "a") as log:
        log.write('{"time": "20')
    folder.release()
    folder.claim()
    folder.log(entry("next"))
    assert folder.last_entries(5) == [entry("whole"), entry("next")]


def test_a_pin_cannot_name_a_path(folder):
    folder.write_pin("../../secret")
    with pytest.raises(InputError, match="names no version"):
        folder.pin()


def test_format_1_stays_readable_and_a_newer_one_is_refused(folder):
    (folder.path / "pin.json").write_text('{"format_version":1,"version":"0123456789ab"}')
    (folder.path / "state.json").write_text('{"format_version":1,"pinned":"0123456789ab"}')
    assert folder.pin() == folder.summary().pinned == "0123456789ab"
    (folder.path / "state.json").write_text('{"format_version":2,"pinned":[]}')
    folder.release()
    with pytest.raises(InputError, match="upgrade ticktrim"):
        folder.claim()


WRITER = """
import itertools, os, pathlib, sys
from ticktrim.control import state
state.MODELS_BYTES = 2**20
folder = state.StateFolder(pathlib.Path(sys.argv[1]))
folder.claim()
for number in itertools.count():
    folder.keep(os.urandom(2**18))
    folder.write_pin(folder.versions()[0])
    folder.log(state.Entry("now", "pin", folder.pin(), "x" * 10_000))
    if number == 0:
        print(flush=True)
"""


def test_kill_9_at_any_moment_leaves_whole_files(tmp_path):
    folder = StateFolder(tmp_path / "state")
    for delay_s in (0, 0.003, 0.011, 0.029):
        with subprocess.Popen([sys.executable, "-c", WRITER, folder.path], stdout=subprocess.PIPE) as writer:
            assert writer.stdout.readline()
            time.sleep(delay_s)
            writer.kill()
        folder.claim()
        assert folder.pin() in folder.versions()
        assert {len(folder.model(version)) for version in folder.versions()} == {2**18}
        assert all(json.loads(line) for line in (folder.path / state.LOG).read_bytes().splitlines())
        assert not list(folder.path.glob(".ticktrim-partial-*"))
        folder.release()
