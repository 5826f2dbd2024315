"""The whole road in one go: compress a model, serve it, triple the tick rate, and watch the loop hold the budget."""

from pathlib import Path

import numpy as np

from ticktrim.bundle.manifest import Manifest
from ticktrim.bundle.store import MANIFEST, REPORT, check_destination, read_bundle
from ticktrim.client.outcome import Replay
from ticktrim.compression.pipeline import compress
from ticktrim.compression.report.text import layer_table
from ticktrim.demo.server_process import serving
from ticktrim.engine.model import load
from ticktrim.errors import InputError, TicktrimError
from ticktrim.graph.source import read_model
from ticktrim.market.read import read
from ticktrim.measure.engine import time_back_to_back
from ticktrim.measure.served import replay_all
from ticktrim.units import aligned, format_us

MODEL = Path(__file__).with_name("model.onnx")
_COMPRESSED_ON_ROWS = 2000  # far fewer than a real model deserves, to keep the demo short
_SPEEDUP = 1.5
_DENSE_LOAD = 0.5  # the share of a core that the dense model would take at the calm rate, on any machine
_MOST_RATE_HZ = 4000.0  # so that this process can still send three times as many
_BUDGET_IN_DENSE_TICKS = 5  # room for a shared machine's own stalls, and none for a queue
_CALM_S = 3
_BUSY_S = 10
_BUSY_FACTOR = 3


def tour(out: Path) -> None:
    if (out / MANIFEST).exists() and not _is_ours(out):
        raise InputError(f"{out} holds something that the demo did not write: choose another --out")
    check_destination(out, overwrite=True)
    dense = load(MODEL)
    rows = read(["simulated"]).for_model(dense.signature).rows
    earlier, later = rows[:_COMPRESSED_ON_ROWS], rows[_COMPRESSED_ON_ROWS:]
    [timing] = time_back_to_back([dense], earlier, "stream")
    rate_hz = min(round(1e6 * _DENSE_LOAD / timing.work_us, -1), _MOST_RATE_HZ)

    print(f"1/2 Compressing an LSTM that was trained on a simulated market, for {rate_hz:,.0f} ticks/s", flush=True)
    outcome = compress(MODEL, earlier, out, speedup=_SPEEDUP, rate_hz=rate_hz, finetune_steps=0, replace=True)
    print(f"\n{layer_table(outcome)}\n")

    budget_us = round(_BUDGET_IN_DENSE_TICKS * _DENSE_LOAD * 1e6 / rate_hz, -1)
    budget = format_us(budget_us)
    print(f"2/2 Serving it over gRPC with a budget of {budget}. After {_CALM_S} s the tick rate triples", flush=True)
    times_ns = _arrivals_ns(rate_hz)
    with serving(out, budget_us) as address:
        ticks = later.take(np.arange(len(times_ns)), axis=0, mode="wrap")
        run = replay_all(address, ticks, times_ns=times_ns, rate_hz=None, timeout_s=60)
    print(f"\n{_timeline(run, outcome.manifest, budget_us)}\n")
    answered = run.has_signal[dense.signature.window - 1 :]
    print(f"{answered.sum():,} of the {len(answered):,} ticks that ended a full window got a signal.")
    print(f"Report: {(out / REPORT).resolve()}")


def _arrivals_ns(rate_hz: float) -> np.ndarray:
    """Poisson arrivals: calm, and then busy."""
    random = np.random.default_rng(0)
    calm_s = random.uniform(0, _CALM_S, round(rate_hz * _CALM_S))
    busy_s = random.uniform(_CALM_S, _CALM_S + _BUSY_S, round(rate_hz * _BUSY_FACTOR * _BUSY_S))
    return (np.sort(np.concatenate([calm_s, busy_s])) * 1e9).astype(np.int64)


def _timeline(run: Replay, manifest: Manifest, budget_us: float) -> str:
    """A row for each second."""
    fidelities = {rung.version: f"{rung.test_fidelity:.4f}" for rung in manifest.ladder}
    table = [("second", "ticks", "tick p99", "", "round trip p99", "model", "fidelity")]
    for second in range(_CALM_S + _BUSY_S):
        within = run.has_signal & (run.due_s.astype(int) == second)
        p99_us = float(np.percentile(run.tick_latency_us[within], 99))
        verdict = "over budget" if p99_us > budget_us else ""
        round_trip = format_us(float(np.percentile(run.round_trip_us[within], 99)))
        version = run.version[within][-1]
        fidelity = fidelities.get(version, "re-pruned")
        table.append((str(second + 1), f"{within.sum():,}", format_us(p99_us), verdict, round_trip, version, fidelity))
    return aligned(table)


def _is_ours(out: Path) -> bool:
    """The demo replaces its own earlier bundle, and nobody else's."""
    try:
        bundle = read_bundle(out)
    except TicktrimError:
        return False
    return bundle.files[bundle.manifest.dense.file] == read_model(MODEL)
