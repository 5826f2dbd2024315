"""Writes 0.1.0.tar.xz: a bundle, a pinned state folder and their signals, as commit 43a06c0 made them.

Run it with that commit's code, never with today's. All the data is simulated.

    git worktree add ../released 43a06c0
    (cd ../released && PYTHONPATH=. python "$OLDPWD/tests/released/make.py")
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import polars as pl

import ticktrim
from ticktrim.market.simulate import simulate

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
TICKTRIM = [sys.executable, "-m", "ticktrim"]
TRAINING_ROWS = 900
RECORDED_TICKS = 40
WINDOW = 24


def run(*arguments):
    return subprocess.run([*TICKTRIM, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def build(data, bundle, arch, width, *options):
    """Any model fits this budget, so the dense one is chosen, and the ladder holds faster rungs."""
    dense = data.with_name(f"{arch}.onnx")
    run("train", data, "--arch", arch, "--width", width, "--window", WINDOW, "--steps", 150, "--out", dense)
    goal = ["--calls", "window", "--budget", "50ms", "--min-fidelity", "0.7", "--finetune-steps", 0]
    run("compress", dense, "--data", data, *goal, "--out", bundle, *options)
    return json.loads((bundle / "manifest.json").read_text("utf-8"))


def signals(address, ticks):
    with ticktrim.Client(address) as client:
        answers = [client.push("SIM", tick) for tick in ticks]
    return [answer.signal.tolist() for answer in answers[WINDOW - 1 :]]


def main(scratch):
    book = simulate(TRAINING_ROWS, seed=0, levels=1)
    data = scratch / "book.parquet"
    pl.DataFrame(book.rows, schema=list(book.names)).write_parquet(data)
    ticks = simulate(RECORDED_TICKS, seed=1, levels=1).rows
    earlier = build(data, scratch / "earlier", "gru", 4, "--no-ladder")
    manifest = build(data, scratch / "bundle", "lstm", 12)
    assert len(manifest["ladder"]) > 1, "timings gave no faster rung: run it again"

    # The earlier bundle's model is pinned last, so only the state folder holds it.
    pinned = earlier["ladder"][0]["version"]
    versions = [rung["version"] for rung in (manifest["dense"], *manifest["ladder"])]
    state = scratch / "state"
    recorded = {}
    for bundle, pins in (("earlier", []), ("bundle", [*versions, pinned])):
        command = ["serve", scratch / bundle, "--state", state, "--listen", "127.0.0.1:0", "--metrics", "off"]
        with subprocess.Popen([*TICKTRIM, *command], stdout=subprocess.PIPE, text=True) as server:
            try:
                lines = list(iter(server.stdout.readline, "ready\n"))
                [address] = [line.split()[-1] for line in lines if line.startswith("listening on")]
                for version in pins:
                    run("pin", version, "--state", state)
                    recorded[version] = signals(address, ticks)
            finally:
                server.terminate()

    record = {"ticks": ticks.tolist(), "signals": recorded, "pinned": pinned}
    (scratch / "recorded.json").write_text(json.dumps(record), "utf-8")
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("bundle", "state", "recorded.json"):
            archive.add(
                scratch / name, name, filter=lambda entry: entry.replace(deep=False, uid=0, gid=0, uname="", gname="")
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
