"""New bundles and pins, against a real server with ticks flowing."""

import json
import shutil
import time

import pytest

from testkit import bundles
from testkit.harness import serving, wait_until
from testkit.traffic import command, decisions, describe, reproduce, ticking
from ticktrim.control import pins
from ticktrim.control.state import StateFolder
from ticktrim.control.watch import Watch
from ticktrim.errors import InputError


def point(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


def answered_by(answers, version):
    wait_until(lambda: answers and answers[-1][1].version == version)


def snapshot(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def test_good_bundles_take_over_and_bad_ones_are_refused_without_losing_a_tick(tmp_path, bundle):
    (path, first), link, state = bundle, tmp_path / "current", tmp_path / "state"
    reasons = {
        "partial": "rung-2.onnx",
        "corrupt": "checksum",
        "garbled": "not a whole bundle",
        "looping": "symbolic links",
        "newer": "upgrade ticktrim",
        "wider": "other inputs",
        "renamed": "other inputs",
        "ranges": "input ranges",
        "gone": "not a whole bundle",
    }
    bad = {name: tmp_path / name for name in reasons}
    for name in ("partial", "corrupt", "garbled"):
        bundles.write(bad[name], seed=9)
    (bad["partial"] / "rung-2.onnx").unlink()
    (bad["corrupt"] / "model.onnx").write_bytes(b"half a model")
    garbled = bad["garbled"] / "manifest.json"
    garbled.write_bytes(garbled.read_bytes().replace(b'"none"', b'"n\xffne"'))
    bad["looping"].symlink_to(link)
    bundles.write(bad["ranges"], seed=9, input_low=(0.0,))
    bundles.write(bad["newer"], seed=9, format_version=99)
    bundles.write(bad["wider"], features=5)
    bundles.write(bad["renamed"], inputs="abcd")
    untouched = snapshot(path)
    link.symlink_to(path)
    with serving(link, "--state", state) as served, ticking(served) as answers:
        answered_by(answers, first.model.version)
        for count, target in enumerate(bad.values(), 1):
            point(link, target)
            wait_until(lambda: served.metric("ticktrim_bundles_refused_total") == count)  # noqa: B023
        assert served.metric("ticktrim_control_alert", alert="bundle_refused") == 1
        moved = bundles.write(tmp_path / "second", seed=1)
        point(link, tmp_path / "second")
        answered_by(answers, moved.model.version)
        replaced = bundles.write(link, seed=2, budget_us=2e6)
        answered_by(answers, replaced.model.version)
        wait_until(lambda: describe(served).budget_us == 2e6)
        assert served.metric("ticktrim_control_alert", alert="bundle_refused") == 0
        assert served.metric("ticktrim_swaps_total", action="deploy") == 2
    assert reproduce(answers, state) == [each.model.version for each in (first, moved, replaced)]
    logged = [entry["reason"] for entry in decisions(state) if entry["action"] == "refuse"]
    assert all(words in reason for words, reason in zip(reasons.values(), logged, strict=True))
    assert snapshot(path) == untouched


def test_a_pin_rolls_back_freezes_and_lasts_across_kill_9(tmp_path, bundle):
    path, first = bundle
    env = {"XDG_STATE_HOME": str(tmp_path / "home")}
    with serving(path, env=env) as served:
        [state] = (tmp_path / "home" / "ticktrim").iterdir()
        with ticking(served) as answers:
            answered_by(answers, first.model.version)
            second = bundles.write(path, seed=1)
            answered_by(answers, second.model.version)
            done = command("pin", first.model.version[:6], env=env)
            assert done.stdout == f"{first.model.version} is pinned and serves.\n"
            answered_by(answers, first.model.version)
            third = bundles.write(path, seed=2)
            wait_until(lambda: describe(served).control.chosen == third.model.version)
        assert reproduce(answers, state) == [first.model.version, second.model.version, first.model.version]
        served.process.kill()
    with serving(path, "--budget", "1us", env=env) as served:
        shown = command("status", "--target", served.address).stdout
        assert f"{first.model.version} (pinned)" in shown
        assert "1.0 µs" in shown
        assert "the operator pinned it" in shown
        assert command("unpin", "--target", served.address, env=env).stdout == "Nothing is pinned.\n"
        described = json.loads(command("status", "--target", served.address, "--json").stdout)
        assert (described["version"], described["control"]["pinned"]) == (third.model.version, "")


def test_two_replicas_keep_their_own_state_and_a_bad_pin_changes_nothing(tmp_path, bundle, monkeypatch):
    path, manifest = bundle
    env = {"XDG_STATE_HOME": str(tmp_path / "home")}
    monkeypatch.setenv(*next(iter(env.items())))
    with serving(path, env=env) as one, serving(path, env=env) as two:
        with pytest.raises(InputError, match="several servers"):
            pins.find_folder(None, None)
        folder = pins.find_folder(None, two.address.replace("127.0.0.1", "localhost"))
        assert pins.set_pin(folder, pins.find_version(folder, manifest.dense.version))
        with pytest.raises(InputError, match="not a known version"):
            pins.find_version(folder, "../x")
        folder.keep(bundles.mlp(8, features=5))
        with pytest.raises(InputError, match="other inputs"):
            pins.set_pin(folder, folder.versions()[0])
        assert folder.pin() == manifest.dense.version
        assert (describe(one).version, describe(two).version) == (manifest.model.version, manifest.dense.version)


def test_a_restart_after_kill_9_in_the_middle_of_a_swap_serves_a_whole_model(tmp_path, bundle):
    (path, manifest), state = bundle, tmp_path / "state"
    for seed, delay_s in enumerate((0.15, 0.22, None), 1):
        with serving(path, "--state", state) as served:
            with ticking(served) as answers:
                answered_by(answers, manifest.model.version)
            assert reproduce(answers, state) == [manifest.model.version]
            if delay_s:
                manifest = bundles.write(path, seed=seed)
                time.sleep(delay_s)
                served.process.kill()
    assert [entry["action"] for entry in decisions(state)].count("start") == 3


def test_a_server_whose_pinned_model_is_lost_does_not_start_on_another(tmp_path, bundle):
    folder = StateFolder(tmp_path / "state")
    folder.claim()
    folder.write_pin("0" * 12)
    folder.release()
    done = command("serve", bundle[0], "--state", folder.path, "--listen", "127.0.0.1:0", "--metrics", "off")
    assert done.returncode == 2
    assert "ticktrim unpin" in done.stderr
    assert not pins.set_pin(folder, None)
    assert folder.pin() is None


def test_a_slow_copy_is_taken_when_it_is_whole(tmp_path, bundle):
    source, manifest = bundle
    (tmp_path / "served").mkdir()
    watch = Watch(tmp_path / "served")
    seen = []
    for file in sorted(source.iterdir()):
        shutil.copy(file, tmp_path / "served")
        seen.append(watch.poll())
    assert not any(seen[:-1])
    assert seen[-1].manifest == manifest
    assert watch.poll() is None
