"""Every command, option, call and import path that release 0.1.0 offered still exists.

Add to these lists freely. Removing an entry breaks users, and needs an upgrade step in CHANGELOG.md.
"""

import inspect
import pkgutil
import re

import numpy as np
import pytest
from typer.main import get_command

import ticktrim
from testkit import bundles, models
from testkit.harness import serving
from tests.manual.pages import ROOT
from ticktrim.cli.main import app

READER = "--columns --break"
CLIENT_TLS = "--tls-ca --tls-cert --tls-key"
COMMANDS = {
    "train": f"--out --arch --horizon --threshold --window --width --steps --seed --device --replace {READER}",
    "inspect": f"--json {READER}",
    "demo": "--out",
    "sweep": f"--data --out --criterion --windows {READER}",
    "compress": "--data --out --budget --speedup --calls --rate --min-fidelity --finetune-steps --precision "
    f"--criterion --allocation --history --no-history --ladder --no-ladder --device --replace {READER}",
    "serve": "--listen --metrics --health --budget --reprune --prometheus --state --cpu --stay-hot --slice "
    "--tls-cert --tls-key --tls-client-ca --insecure --insecure-metrics "
    "--max-message-mb --max-streams --max-symbols --max-state-mb --sequence-idle",
    "replay": "--target --rate --timing --speed --calls --symbols --count --duration --save --json --timeout --seed "
    f"{READER} {CLIENT_TLS}",
    "status": f"--target --json {CLIENT_TLS}",
    "pin": "--target --state",
    "unpin": "--target --state",
}
CHOICES = {
    "train --arch": "mlp tcn lstm gru deeplob",
    "sweep --criterion": "refit l1 unstructured",
    "compress --calls": "stream window",
    "compress --precision": "auto int8 float",
    "compress --criterion": "refit l1",
    "compress --allocation": "exact uniform threshold",
    "serve --reprune": "auto ladder off",
    "replay --timing": "poisson recorded",
    "replay --calls": "stream window",
}
REQUIRED = {
    "train": "simulated --out model.onnx",
    "sweep": "model.onnx --data simulated --out curves",
    "compress": "model.onnx --data simulated --out bundle",
    "serve": "bundle",
    "replay": "simulated --target 127.0.0.1:50051",
}
CALLS = {  # how many arguments the manual passes by position, and which it passes by name
    "ticktrim.load": (1, ""),
    "ticktrim.compress": (
        3,
        "budget_us speedup calls rate_hz min_fidelity finetune_steps device precision criterion allocation "
        "history ladder replace window",
    ),
    "ticktrim.Client": (0, "targets timeout_s failover_s tls"),
    "ticktrim.AsyncClient": (0, "targets timeout_s failover_s tls"),
    **{
        f"ticktrim.{client}.{method}": arguments
        for client in ("Client", "AsyncClient")
        for method, arguments in {  # self is one of the positions
            "push": (3, "sequence event_time_ns"),
            "predict": (2, ""),
            "prime": (3, "sequence event_time_ns"),
            "reset": (2, ""),
        }.items()
    },
    "ticktrim.client.channel.Tls": (0, "ca cert key"),
    "ticktrim.client.replay.replay": (2, "rate_hz count"),
    "ticktrim.market.read.read": (1, "columns break_s"),
    "ticktrim.market.simulate.simulate": (0, "rows seed levels"),
    "ticktrim.graph.signature.Meaning": (0, "inputs outputs break_s horizon threshold"),
    "ticktrim.graph.source.read_model": (1, ""),
    "ticktrim.graph.source.with_meaning": (2, "layout"),
}
TICKS = np.random.default_rng(0).normal(size=(models.WINDOW + 1, models.FEATURES)).astype(np.float32)


def options(command):
    parameters = get_command(app).commands[command].params
    return {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}


def missing(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)]


@pytest.fixture
def model_file(tmp_path):
    path = tmp_path / "lstm.onnx"
    path.write_bytes(models.lstm())
    return path


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_options(command):
    assert set(COMMANDS[command].split()) <= options(command)


@pytest.mark.parametrize("place", CHOICES)
def test_an_option_keeps_its_choices(place):
    command, option = place.split()
    for choice in CHOICES[place].split():
        arguments = [*REQUIRED[command].split(), option, choice]
        get_command(app).commands[command].make_context(command, arguments)  # raises on a value that it does not take


@pytest.mark.parametrize("path", CALLS)
def test_a_call_keeps_its_path_and_arguments(path):
    positions, names = CALLS[path]
    signature = inspect.signature(pkgutil.resolve_name(path))
    assert set(names.split()) <= set(signature.parameters)
    signature.bind(*[None] * positions, **dict.fromkeys(names.split()))


@pytest.mark.parametrize("path", ["ticktrim.InputError", "ticktrim.BudgetError"])
def test_an_error_is_still_caught_as_a_ticktrim_error(path):
    assert issubclass(pkgutil.resolve_name(path), ticktrim.TicktrimError)


def test_what_compress_returns_keeps_its_manifest():
    outcome = inspect.signature(ticktrim.compress).return_annotation
    manifest, _ = bundles.contents()
    assert isinstance(manifest, inspect.get_annotations(outcome)["manifest"])
    assert 0 < manifest.model.fidelity <= 1


def test_make_keeps_its_targets():
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert {"demo", "test", "lint", "bench", "examples", "demo-model"} <= set(targets)


def test_a_model_and_its_streams_keep_their_calls(model_file):
    model = ticktrim.load(model_file)
    model.warm()
    model.touch()
    assert missing(model, "streaming state_bytes") == []
    wanted = model.predict(TICKS[1:])

    stream = model.stream()
    stream.prime(TICKS[:-1])
    stream.prepare()
    assert stream.work(20) == -1
    np.testing.assert_allclose(stream.push(TICKS[-1]), wanted, atol=1e-5)
    np.testing.assert_array_equal(stream.ticks(), TICKS[1:])
    stream.prime(TICKS[:-1])
    np.testing.assert_allclose(np.frombuffer(stream.push_bytes(TICKS[-1].tobytes(), False), "f4"), wanted, atol=1e-5)
    stream.reset()
    assert stream.push(TICKS[0]) is None


def test_an_overflow_still_raises_signal_error(tmp_path):
    (tmp_path / "linear.onnx").write_bytes(models.linear())
    with pytest.raises(ticktrim.TicktrimError) as raised:
        ticktrim.load(tmp_path / "linear.onnx").predict(np.full_like(TICKS[1:], 3e38))
    assert raised.typename == "SignalError"


def test_what_the_clients_return_keeps_its_fields(model_file):
    replay = pkgutil.resolve_name("ticktrim.client.replay.replay")
    with serving(model_file) as served, ticktrim.Client(served.address) as client:
        assert missing(client.model, "name version window features dtype inputs outputs") == []
        answer = client.push("ES", TICKS[0])
        result = replay(served.address, TICKS, rate_hz=2000, count=len(TICKS))
    assert missing(answer, "signal version version_changed latency_us gap restarted out_of_range") == []
    assert result.summary()["round_trip_us"]["p99"] > 0
    assert result.signals[result.has_signal].shape == (2, 3)
