"""The whole road in a minute: serve the dense model, compress it, serve the bundle, compare."""

from functools import partial
from pathlib import Path

import numpy as np

from ticktrim.bundle.manifest import Calls
from ticktrim.bundle.store import MANIFEST, REPORT, check_destination, read_bundle
from ticktrim.client.outcome import Replay
from ticktrim.compression.pipeline import compress
from ticktrim.compression.report.text import layer_table
from ticktrim.demo.server_process import serving
from ticktrim.errors import BudgetError, InputError, TicktrimError
from ticktrim.fidelity import fidelity
from ticktrim.graph.source import read_model, signature_of
from ticktrim.market.read import read
from ticktrim.measure.served import replay_all
from ticktrim.units import aligned, format_us

MODEL = Path(__file__).with_name("model.onnx")
_TICKS = 1500
_RATE_HZ = 500.0
# The budget, as shares of the dense model's latency: low enough that it takes pruning as well as int8.
_BUDGET_OF_P99 = 0.4
_BUDGET_OF_P50 = 0.7


def tour(out: Path) -> None:
    if (out / MANIFEST).exists() and not _is_ours(out):
        raise InputError(f"{out} holds something that the demo did not write: choose another --out")
    check_destination(out, overwrite=True)
    ticks = read(["simulated"])
    rows = ticks.for_model(signature_of(read_model(MODEL))).rows[-_TICKS:]  # test rows: compress never sees them

    def measure(address: str, calls: Calls) -> Replay:
        return replay_all(address, rows, calls=calls, rate_hz=_RATE_HZ)

    print("1/3 Serving the dense model, an LSTM trained on a simulated market", flush=True)
    with serving(MODEL) as address:
        dense = measure(address, "window")
    latency_us = dense.summary()["tick_latency_us"]
    budget_us = round(min(_BUDGET_OF_P99 * latency_us["p99"], _BUDGET_OF_P50 * latency_us["p50"]))

    print(f"2/3 Its p99 is {format_us(latency_us['p99'])}. Compressing it to {format_us(budget_us)}", flush=True)
    fit = partial(
        compress, MODEL, ticks, out, calls="window", precision="int8", finetune_steps=0, ladder=False, replace=True
    )
    try:
        outcome = fit(budget_us=budget_us, rate_hz=_RATE_HZ)
    except BudgetError:
        print("    This machine is too busy to hold that budget, so asking for a 4× speed-up instead", flush=True)
        outcome = fit(speedup=4, rate_hz=100)
    print(f"\n{layer_table(outcome)}\n\n3/3 Serving the bundle", flush=True)
    with serving(out) as address:
        runs = {
            "dense, window calls": dense,
            "compressed, window calls": measure(address, "window"),
            "compressed, stream calls": measure(address, "stream"),
        }

    table: list[tuple[str, ...]] = [
        (f"{_RATE_HZ:g} simulated ticks/s", "tick p50", "tick p99", "round trip p99", "fidelity")
    ]
    for name, run in runs.items():
        summary = run.summary()
        times_us = *(summary["tick_latency_us"][p] for p in ("p50", "p99")), summary["round_trip_us"]["p99"]
        table.append((name, *map(format_us, times_us), f"{fidelity(_signals(run), _signals(dense)):.4f}"))
    print(f"\n{aligned(table)}\n\nBudget: {format_us(outcome.manifest.budget_us)}\nReport: {(out / REPORT).resolve()}")


def _signals(run: Replay) -> np.ndarray:
    return run.signals[run.has_signal]


def _is_ours(out: Path) -> bool:
    """The demo replaces its own earlier bundle, and nobody else's."""
    try:
        bundle = read_bundle(out)
    except TicktrimError:
        return False
    return bundle.files[bundle.manifest.dense.file] == read_model(MODEL)
