"""A server among bad neighbours, over a long day, and fed bad messages.

python -m benchmarks.survival [crowd] [soak] [rubbish] [storm]
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.publish import publish, table
from testkit import survival
from testkit.harness import serving
from testkit.models import lstm
from testkit.storm import FAULTS, storm

CROWD_STREAMS = 200
CROWD_S = 20
SOAK_TICKS = 5_000_000
STORM_ROUNDS = 8
BAD_MESSAGES = 10_000


def crowd(served, model):
    result = survival.crowd(served, model, CROWD_STREAMS, CROWD_S)
    rows = [("streams open", f"{result['streams']:.0f}"), ("wrong signals or health", result["wrong"])]
    names = {"tick": "a good client's round trip", "health": "health check", "metrics": "scrape and parse"}
    for what, times_s in result["times_s"].items():
        p50, p99, worst = np.percentile(times_s, [50, 99, 100]) * 1e3
        rows.append((f"{names[what]}, p50 / p99 / max", f"{p50:.2f} / {p99:.2f} / {worst:.1f} ms"))
    sent = result["sent_bytes"]
    rows.append(("sent by the flooder / the deaf client", f"{sent['flood'] / 1e6:,.0f} / {sent['deaf'] / 1e6:,.0f} MB"))
    memory = result["memory_mb"]
    halfway = memory[len(memory) // 2]
    rows.append(("resident memory before / halfway / peak", f"{memory[0]:.0f} / {halfway:.0f} / {max(memory):.0f} MB"))
    return rows


def soak(served, model):
    result = survival.soak(served, model, SOAK_TICKS)
    memory = result["memory_mb"]
    return [
        ("ticks", f"{SOAK_TICKS:,} in {result['seconds']:.0f} s"),
        ("wrong / missing replies", f"{result['wrong']} / {result['missing']}"),
        ("resident memory after 2% of the ticks / peak", f"{memory[0]:.1f} / {max(memory):.1f} MB"),
    ]


def rubbish(served, model):
    result = survival.rubbish(served, model, BAD_MESSAGES)
    return [
        ("bad messages", f"{result['kinds'].total():,} of {len(result['kinds'])} kinds"),
        ("without an error and its cause", len(result["unclear"])),
        ("counted in `ticktrim_errors_total`", f"{served.metric('ticktrim_errors_total'):,.0f}"),
        ("wrong signals for the good ticks between them", result["wrong"]),
    ]


def storms():
    counts = {transport: storm(transport, STORM_ROUNDS) for transport in ("poll", "grpcio")}
    rows = [("faults", *(sum(each[fault] for fault in FAULTS) for each in counts.values()))]
    for name in ("ticks", "stale", "expired", "recorded", "lost", "wrong", "wrong flags", "late without a flag"):
        rows.append((name, *(f"{each[name]:,}" for each in counts.values())))
    return table(["", *counts], rows)


SCENARIOS = {"crowd": crowd, "rubbish": rubbish, "soak": soak}  # against one server
NAMES = [*SCENARIOS, "storm"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survival")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(NAMES)}; default: all")
    names = parser.parse_args().scenarios or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no scenario is named {unknown.pop()}")
    cores = sorted(os.sched_getaffinity(0))
    model = lstm()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lstm.onnx")
        path.write_bytes(model)
        for name in names:
            os.sched_setaffinity(0, cores)
            if name == "storm":
                publish("benchmarks.md", name, storms())
                continue
            with serving(path, "--cpu", cores[-1]) as served:
                os.sched_setaffinity(0, cores[:-1] or cores)
                publish("benchmarks.md", name, table(["", "measured"], SCENARIOS[name](served, model)))


if __name__ == "__main__":
    main()
