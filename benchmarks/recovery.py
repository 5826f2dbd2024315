"""How soon signals come again after a prime, a kill, a pin and a backlog, and what a flood and a recording cost.

python -m benchmarks.recovery [rebuild] [failover] [pin] [backlog] [flood] [record]
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx

from benchmarks.publish import publish, real_data, table
from testkit import bundles
from testkit.harness import serving
from testkit.talk import random_rows
from ticktrim import AsyncClient, Client
from ticktrim.client.blocking import run_sync
from ticktrim.client.link import BlockingLink
from ticktrim.client.replay import replay
from ticktrim.control.state import StateFolder
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.units import format_us
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import encode_tick

WINDOWS = (50, 500)  # the lstm's own, and ten times that
ROWS = random_rows(5000, 20)
CORES = sorted(os.sched_getaffinity(0))
FAILOVER_SYMBOLS = 1000
FAILOVER_RATE_HZ = 1500
AFTER_KILL_S = 3
PIN_SYMBOLS = 5000
BACKLOG_TICKS = 20_000
FLOOD_DEPTH = 200
LONGEST_FLOOD_S = 20


def lstm(window, note=""):
    """The dense `lstm` over any window. A `note` makes it another version."""
    model = onnx.load(real_data() / "models/lstm.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = window
    del model.graph.value_info[:]
    model.doc_string = note
    return model.SerializeToString()


@contextmanager
def pinned_servers(path, *each_ones_options):
    """On the last core, with this process on the others."""
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, CORES)
        common = ["--cpu", CORES[-1], "--max-state-mb", 16_000]
        servers = [stack.enter_context(serving(path, *common, *options)) for options in each_ones_options]
        os.sched_setaffinity(0, CORES[:-1] or CORES)
        yield servers


def lstm_file(folder, window):
    path = folder / "lstm.onnx"
    path.write_bytes(lstm(window))
    return path


def first_answer_row(name, model):
    runtime = Runtime(warmed(model, name), Limits())
    window = runtime.model.signature.window
    symbol, times_us = runtime.open_symbol(), []
    for start in range(50):
        runtime.prime(symbol, ROWS[start : start + window], 0, 0)
        symbol.lone_answers = 0
        whole = ROWS[start + 1 : start + window + 1]
        moments = [time.perf_counter()]
        runtime.push(symbol, whole[-1].tobytes(), False, 0, 0)
        moments.append(time.perf_counter())
        symbol.stream.prepare()
        moments.append(time.perf_counter())
        runtime.predict(whole.tobytes(), False, runtime.model)
        times_us.append(1e6 * np.diff([*moments, time.perf_counter()]))
    first_us, rebuild_us, window_us = np.median(times_us, axis=0)
    return name, window, format_us(window_us), format_us(first_us), f"{first_us / window_us:.1f}", format_us(rebuild_us)


def rebuild(_):
    models = [("lstm", lstm(window)) for window in WINDOWS]
    models += [(name, (real_data() / f"models/{name}.onnx").read_bytes()) for name in ("deeplob", "tcn", "mlp")]
    header = ["model", "T", "window call", "first answer", "in window calls", "the rebuild that follows"]
    return table(header, itertools.starmap(first_answer_row, models))


async def answered_after_kill(doomed, spare, window):
    """For each tick that was due after the kill: when, and whether it got a signal in time."""

    async def tick(client, number):
        try:
            return (await client.push(f"S{number % FAILOVER_SYMBOLS}", ROWS[number % len(ROWS)])).signal is not None
        except TimeoutError:
            return False

    async with AsyncClient([doomed.address, spare.address], timeout_s=0.005, failover_s=0.2) as client:
        for number in range(FAILOVER_SYMBOLS):
            while True:  # priming twice does no harm
                try:
                    await client.prime(f"S{number}", ROWS[number : number + window])
                    break
                except TimeoutError:
                    pass
        doomed.process.kill()
        killed_s, calls = time.perf_counter(), []
        due_s = np.cumsum(np.random.default_rng(0).exponential(1 / FAILOVER_RATE_HZ, AFTER_KILL_S * FAILOVER_RATE_HZ))
        for number, moment_s in enumerate(due_s):
            await asyncio.sleep(killed_s + moment_s - time.perf_counter())
            calls.append(asyncio.create_task(tick(client, number)))
        return due_s, np.array(await asyncio.gather(*calls))


def failover(folder):
    rows = []
    for window in WINDOWS:
        with pinned_servers(lstm_file(folder, window), [], []) as (doomed, spare):
            due_s, answered = asyncio.run(answered_after_kill(doomed, spare, window))
        first = format_us(1e6 * due_s[answered][0]) if answered.any() else "never"
        rows.append((window, first, f"{answered[due_s < 1].mean():.1%}", f"{answered[due_s >= 1].mean():.1%}"))
    return table(["T", "first signal after the kill", "answered in the first second", "answered after it"], rows)


def pin(folder):
    rows = []
    for window in WINDOWS:
        manifest = bundles.write_ladder(folder / "bundle", [lstm(window), lstm(window, "another version")])
        state, wanted = folder / f"state-{window}", manifest.ladder[1].version
        options = ["--state", state, "--reprune", "ladder"]  # as by default, the faster rungs are kept loaded
        with pinned_servers(folder / "bundle", options) as (served,), Client(served.address, failover_s=5) as client:
            for number in range(PIN_SYMBOLS):
                client.prime(f"S{number}", ROWS[:window])
            pinned_s = time.perf_counter()
            StateFolder(state).write_pin(wanted)
            for number in itertools.count():
                if client.push(f"S{number % PIN_SYMBOLS}", ROWS[0]).version == wanted:
                    break
                time.sleep(0.001)
            rows.append((window, format_us(1e6 * (time.perf_counter() - pinned_s))))
    return table(["T", "from the pin to the new model's first signal"], rows)


def drain_rate_hz(address, count, timeout_ns):
    link = BlockingLink(None)
    run_sync(link.describe(address, 5, 5))
    link.open(address)
    deadline = pb.Tick(timeout_ns=timeout_ns).SerializeToString()
    messages = [encode_tick("A", number + 1, ROWS[number % len(ROWS)]) + deadline for number in range(count)]
    began_s = time.perf_counter()
    for message in messages:
        link.send(message)
    assert all(link.take(30) for _ in messages)
    rate_hz = count / (time.perf_counter() - began_s)
    link.drop()
    return rate_hz


def backlog(folder):
    rows = []
    for window in WINDOWS:
        with pinned_servers(lstm_file(folder, window), []) as (served,):
            usual_hz = drain_rate_hz(served.address, BACKLOG_TICKS * WINDOWS[0] // window, timeout_ns=0)
            expired_hz = drain_rate_hz(served.address, BACKLOG_TICKS, timeout_ns=1)
        rows.append((window, f"{usual_hz:,.0f}", f"{expired_hz:,.0f}", f"{expired_hz / usual_hz:.1f}×"))
    return table(["T", "ticks/s, all answered", "ticks/s, all expired", "ratio"], rows)


def send_flood(address, kind, started, stop):
    """Keeps `FLOOD_DEPTH` messages waiting. It sleeps between rounds, so as to leave the other client its core."""
    link = BlockingLink(None)
    run_sync(link.describe(address, 5, 5))
    link.open(address)
    history = encode_tick("X", 0, ROWS[: WINDOWS[0]], action=pb.ACTION_PRIME)
    message = {"ticks": encode_tick("X", 0, ROWS[0]), "primes": history}[kind]
    owed, until_s = 0, time.monotonic() + LONGEST_FLOOD_S
    while not stop.is_set() and time.monotonic() < until_s:
        for _ in range(FLOOD_DEPTH - owed):
            link.send(message)
        owed = FLOOD_DEPTH
        started.set()
        time.sleep(0.005)
        while link.take(0):
            owed -= 1
    link.drop()


def flood(folder):
    rows, context = [], multiprocessing.get_context("spawn")
    with pinned_servers(lstm_file(folder, WINDOWS[0]), []) as (served,):
        for kind in ("nothing", "ticks", "primes"):
            started, stop = context.Event(), context.Event()
            with ExitStack() as stack:
                if kind != "nothing":
                    flooder = context.Process(target=send_flood, args=(served.address, kind, started, stop))
                    flooder.start()
                    stack.callback(flooder.join)
                    stack.callback(stop.set)
                    started.wait(LONGEST_FLOOD_S)
                summary = replay(served.address, ROWS[:1000], rate_hz=500).summary()
            latency_us = summary["tick_latency_us"]
            rows.append((kind, format_us(latency_us["p50"]), format_us(latency_us["p99"]), summary["stale"]))
    return table(["the other client floods with", "tick latency, p50", "p99", "stale replies"], rows)


def alone(served, servers):
    """A second of ticks for one server. The others share its core and may still be polling, so they are suspended."""
    others = [each.process for each in servers if each is not served]
    for process in others:
        process.send_signal(signal.SIGSTOP)
    try:
        return replay(served.address, ROWS[:1000]).summary()
    finally:
        for process in others:
            process.send_signal(signal.SIGCONT)


def record(folder):
    with pinned_servers(lstm_file(folder, WINDOWS[0]), [], ["--record", folder / "record"]) as servers:
        summaries = [[alone(served, servers) for served in servers] for _ in range(9)]
    rows = []
    for key, title in (("tick_latency_us", "tick latency"), ("round_trip_us", "round trip")):
        for percentile in ("p50", "p99"):
            plain_us, recorded_us = np.median([[each[key][percentile] for each in pair] for pair in summaries], axis=0)
            change = f"{recorded_us / plain_us - 1:+.0%}"
            rows.append((f"{title}, {percentile}", format_us(plain_us), format_us(recorded_us), change))
    return table(["", "without", "with `--record`", "change"], rows)


PARTS = {"rebuild": rebuild, "failover": failover, "pin": pin, "backlog": backlog, "flood": flood, "record": record}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--print", action="store_true", help="leave the docs as they are")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}")
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            text = PARTS[name](Path(folder))
        if arguments.print:
            print(text, flush=True)
        else:
            publish("benchmarks.md", f"recovery-{name}", text)


if __name__ == "__main__":
    main()
