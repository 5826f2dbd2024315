"""Today's code on a bundle and a state folder that release 0.1.0 wrote. make.py says how they were made."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import ticktrim
from testkit.harness import serving
from ticktrim.bundle.store import read_bundle
from ticktrim.control.worker.reprune import reprune


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def manifest(released):
    return json.loads((released / "bundle/manifest.json").read_text("utf-8"))


@pytest.fixture
def recorded(released):
    return json.loads((released / "recorded.json").read_text("utf-8"))


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", "ticktrim", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def contains(found, wanted):
    """Later releases may add fields at any depth, but may lose or change none."""
    if isinstance(wanted, dict):
        return all(key in found and contains(found[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(contains, found, wanted))
    return found == wanted


def assert_recorded(signals, recorded, version):
    signals = [signal for signal in signals if signal is not None]
    np.testing.assert_allclose(signals, recorded["signals"][version], atol=1e-5, rtol=1e-5)


def assert_serves(served, recorded, version):
    with ticktrim.Client(served.address) as client:
        answers = [client.push("SIM", np.array(tick)) for tick in recorded["ticks"]]
    assert answers[-1].version == version
    assert_recorded([answer.signal for answer in answers], recorded, version)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_inspect_shows_all_of_the_manifest(released, manifest):
    assert len(manifest["ladder"]) > 1
    assert contains(json.loads(run("inspect", released / "bundle", "--json")), manifest)


def test_the_bundle_gives_its_recorded_signals_in_process(released, manifest, recorded):
    stream = ticktrim.load(released / "bundle").stream()
    chosen = manifest["ladder"][manifest["chosen"]]["version"]
    assert_recorded([stream.push(np.array(tick)) for tick in recorded["ticks"]], recorded, chosen)


def test_the_bundle_can_be_repruned_from_its_curves_and_calibration(released, manifest):
    windows = np.load(released / "bundle/calibration.npy")
    budget_us = 2 * manifest["dense"]["latency"]["p99_us"]
    _, rung = reprune(read_bundle(released / "bundle"), windows, 1.0, budget_us)
    assert rung.fidelity >= manifest["min_fidelity"]


def test_the_pin_holds_and_every_model_gives_its_recorded_signals(released, manifest, recorded):
    bundle, state = released / "bundle", released / "state"
    versions = [rung["version"] for rung in (manifest["dense"], *manifest["ladder"])]
    assert recorded["pinned"] not in versions  # so it can come only from the state folder
    bundle_before = files(bundle)
    with serving(bundle, "--state", state) as served:
        assert_serves(served, recorded, recorded["pinned"])
        for version in dict.fromkeys(versions):
            run("pin", version, "--state", state)
            assert_serves(served, recorded, version)
        run("unpin", "--state", state)
        assert_serves(served, recorded, manifest["ladder"][manifest["chosen"]]["version"])
    assert files(bundle) == bundle_before


def test_the_old_decisions_are_shown_and_nothing_is_lost(released):
    state = released / "state"
    log = (state / "decisions.jsonl").read_text("utf-8")
    models = files(state / "models")
    with serving(released / "bundle", "--state", state) as served:
        control = json.loads(run("status", "--target", served.address, "--json"))["control"]

    def decisions(entries):
        return [(entry["action"], entry["version"], entry["reason"]) for entry in entries]

    old = decisions(map(json.loads, log.splitlines()))
    shown = decisions(control["decisions"])
    restart = max(index for index, (action, *_) in enumerate(shown) if action == "start")
    earlier = shown[:restart]
    assert earlier
    assert earlier == old[-len(earlier) :]
    assert control["pinned"]
    assert (state / "decisions.jsonl").read_text("utf-8").startswith(log)
    assert models.items() <= files(state / "models").items()
