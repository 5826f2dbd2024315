"""A bundle and a plain model of another shape on one server."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton

from testkit import bundles
from testkit.harness import serving
from testkit.models import FEATURES, lstm
from testkit.talk import Conversation, connect, expected, random_rows, same
from testkit.traffic import command
from ticktrim import Client, InputError

LONG = 12
CANDIDATE = lstm(window=LONG)
ROWS = random_rows(LONG + 1, FEATURES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    (folder / "candidate.onnx").write_bytes(CANDIDATE)
    return folder


@pytest.fixture(scope="module")
def manifests(folder):
    return {
        "live": bundles.write(folder / "live", budget_us=2e6),
        "other": bundles.write(folder / "other", seed=1, budget_us=3e6),
    }


@pytest.fixture(scope="module")
def served(folder, manifests):
    options = ["--state", folder / "state", "--reprune", "off"]
    with serving(folder / "live", folder / "candidate.onnx", folder / "other", *options) as served:
        yield served


def test_the_same_ticks_reach_each_model_by_its_name(folder, served):
    ticks = served.metric("ticktrim_ticks_total", model="candidate")
    with Client(served.address, model="live") as live, Client(served.address, model="candidate") as shadow:
        answers = [(live.push("ES", row), shadow.push("ES", row)) for row in ROWS][-1]
        assert (live.model.budget_us, shadow.model.window) == (2e6, LONG)
    wanted = bundles.signals((folder / "live/model.onnx").read_bytes(), [ROWS[-bundles.WINDOW :]])[0]
    assert same(answers[0].signal, wanted) and same(answers[1].signal, expected(CANDIDATE, ROWS, LONG)[-1])
    assert served.metric("ticktrim_ticks_total", model="candidate") == ticks + len(ROWS)
    assert served.metric("ticktrim_budget_seconds", model="other") == 3


def test_no_model_is_guessed(served):
    with pytest.raises(InputError, match="several models: name one of 'live', 'candidate', 'other'"):
        Client(served.address)
    with connect(served.address) as channel, Conversation(channel) as talk:
        assert {talk.ask(symbol="A", floats=ROWS[0], model=name).error.reason for name in ("", "x")} == {
            "unknown_model"
        }


def test_each_model_has_its_own_sequences(served):
    def infer(name, rows, **sequence):
        tensor = triton.InferInput("window", rows.shape, "FP32").set_data_from_numpy(rows)
        return client.infer(name, [tensor], sequence_id=1, **sequence).as_numpy("signal")

    with triton.InferenceServerClient(served.address) as client:
        assert list(client.get_model_metadata("candidate").inputs[0].shape) == [-1, LONG, FEATURES]
        infer("candidate", ROWS[:LONG], sequence_start=True)
        infer("live", np.ones_like(ROWS), sequence_start=True)
        assert same(infer("candidate", ROWS[LONG:])[0], expected(CANDIDATE, ROWS, LONG)[-1])


def test_a_pin_holds_one_model(folder, manifests, served):
    slowest = manifests["other"].ladder[0].version
    assert "choose one with --model" in command("pin", slowest, "--state", folder / "state").stderr
    assert command("pin", slowest, "--state", folder / "state", "--model", "other").returncode == 0
    models = json.loads(command("status", "--target", served.address, "--json").stdout)["models"]
    assert [model["version"] for model in models[::2]] == [manifests["live"].model.version, slowest]
    assert [served.metric("ticktrim_pinned", model=name) for name in manifests] == [0, 1]


def test_two_models_of_one_name_are_refused(folder, manifests):
    arguments = [sys.executable, "-m", "ticktrim", "serve", folder / "live", folder / "live", "--metrics", "off"]
    done = subprocess.run([*arguments, "--listen", "127.0.0.1:0"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "two models are named 'live'" in done.stderr
