"""Over gRPC: stream against window calls, sliced against unsliced catch-up, and what staying hot buys.

make build/peers/load && python -m benchmarks.serving [SCALE]
"""

import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.peers.load import Calls, compiled
from benchmarks.publish import publish, real_data, table
from benchmarks.shapes import lstm_shape
from testkit.harness import serving
from testkit.talk import connect, describe, random_rows
from ticktrim.client.pacing import poisson_s
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import STREAM, PackedReply, encode_tick

ROUNDS = 5
SERVERS = {"default": [], "unsliced": ["--slice", "off"], "hot": ["--stay-hot"]}


@dataclass(frozen=True)
class Setting:
    server: str = "default"
    action: int = pb.ACTION_PUSH
    symbols: int = 1
    gap_s: float | None = None  # Poisson arrivals if None


BUSY = {
    "window calls": Setting(action=pb.ACTION_WINDOW),
    "stream calls": Setting(),
    "stream calls, `--slice off`": Setting("unsliced"),
    "stream calls, `--stay-hot`": Setting("hot"),
    "stream calls, 500 symbols": Setting(symbols=500),
}
QUIET = {"default": Setting(gap_s=0.02), "`--stay-hot`": Setting("hot", gap_s=0.02)}


def _send(served, model, setting, due_s, seed):
    """Tick latencies and round trips in µs. Symbols are primed first, with time to catch up."""
    rows = random_rows(model.window + len(due_s), model.features, seed)
    history = rows[: model.window]
    messages = [encode_tick(f"S{i}", 0, history, action=pb.ACTION_PRIME) for i in range(setting.symbols)]
    length = model.window if setting.action == pb.ACTION_WINDOW else 1
    for i in range(len(due_s)):
        messages.append(encode_tick(f"S{i % setting.symbols}", 0, rows[i : i + length], action=setting.action))
    lead_s = 0.1 + 0.003 * setting.symbols
    served.process.send_signal(signal.SIGCONT)
    round_trip_us, replies = compiled(
        Calls(served.address, STREAM, messages), np.concatenate([np.zeros(setting.symbols), lead_s + due_s])
    )
    served.process.send_signal(signal.SIGSTOP)  # the servers share a core, and one of them spins
    replies = [PackedReply.FromString(reply) for reply in replies[setting.symbols :]]
    assert all(reply.status == pb.STATUS_OK for reply in replies)
    return np.array([reply.latency_ns / 1e3 for reply in replies]), round_trip_us[setting.symbols :]


def measure(path, settings, rate_hz, scale):
    """Per setting: the tick latency's p50 and p99, and the round trip's.

    The settings take turns over the same arrivals. Each percentile is the median over the rounds.
    """
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        servers = {}
        for name in {setting.server for setting in settings.values()}:
            servers[name] = served = stack.enter_context(serving(path, "--cpu", cores[-1], *SERVERS[name]))
            with connect(served.address) as channel:
                model = describe(channel)
            stack.callback(served.process.send_signal, signal.SIGCONT)
            served.process.send_signal(signal.SIGSTOP)
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, cores[:1])
        rounds = {label: [] for label in settings}
        for seed in range(ROUNDS):
            for label, setting in settings.items():
                due_s = poisson_s(round(1500 * scale), rate_hz, seed)
                if setting.gap_s:
                    due_s = np.arange(round(100 * scale)) * setting.gap_s
                times = _send(servers[setting.server], model, setting, due_s, seed)
                rounds[label].append(np.percentile(times, [50, 99], axis=1).T)
    return {label: np.median(figures, axis=0) for label, figures in rounds.items()}


def _pair(p50, p99):
    return f"{p50:.1f} / {p99:.0f}" if p50 < 100 else f"{p50:.0f} / {p99:.0f}"


def _rows(model, figures, baseline):
    """Round trips are given relative to the `baseline` setting's, so that the page holds one figure for each."""
    rows = []
    for label, (latency_us, round_trip_us) in figures.items():
        ratios = round_trip_us / figures[baseline][1]
        rows.append([model, label, _pair(*latency_us), " / ".join(f"{ratio:.2f}×" for ratio in ratios)])
    return rows


def main(scale=1.0):
    busy, quiet = [], []
    for name in ("lstm", "deeplob"):
        path = real_data() / "models" / f"{name}.onnx"
        busy += _rows(name, measure(path, BUSY, 1000, scale), "stream calls")
        quiet += _rows(name, measure(path, QUIET, 1000, scale), "default")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "b.onnx")
        path.write_bytes(lstm_shape("B"))
        sliced = {label: BUSY[label] for label in ("stream calls", "stream calls, `--slice off`")}
        busy += _rows("LSTM B at 500 ticks/s", measure(path, sliced, 500, scale / 2), "stream calls")
    header = ["model", "setting", "tick latency p50 / p99, µs", "round trip p50 / p99, relative"]
    publish("benchmarks.md", "calls", table(header, busy))
    publish("benchmarks.md", "quiet-served", table(header, quiet))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
