"""Swaps under stream calls: pins along the ladder, and every fourth a new bundle behind a moved link."""

import itertools
import time
from dataclasses import replace

import numpy as np
import onnx

from benchmarks.drift.rig import HEADER, Traffic, server
from benchmarks.publish import publish, table
from ticktrim.bundle.manifest import version_of
from ticktrim.bundle.store import read_bundle, write_bundle
from ticktrim.control.state import StateFolder
from ticktrim.engine.model import Model
from ticktrim.units import format_us
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import signal_of

RATE_HZ, SYMBOLS, STEADY_S = 500, 20, 8


def twin(bundle, path):
    """The same models under other versions, so that the server must load every one afresh."""
    files = dict(bundle.files)

    def renamed(rung):
        model = onnx.load_from_string(bundle.files[rung.file])
        model.doc_string = "twin"
        files[rung.file] = model.SerializeToString()
        return replace(rung, version=version_of(files[rung.file]))

    manifest = bundle.manifest
    return write_bundle(
        path, replace(manifest, dense=renamed(manifest.dense), ladder=tuple(map(renamed, manifest.ladder))), files
    )


def resident_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024


def swaps(case, count):
    bundle, link, state = read_bundle(case.bundle), case.scratch / "current", StateFolder(case.scratch / "state")
    bundles = [(case.bundle, case.manifest), (case.scratch / "twin", twin(bundle, case.scratch / "twin"))]
    window, ticks = case.manifest.signature.window, np.array_split(case.rows, SYMBOLS)
    link.symlink_to(case.bundle.resolve())

    def message(number):
        turn, symbol = divmod(number, SYMBOLS)
        if turn == 0:
            return str(symbol), 1, ticks[symbol][:window], pb.ACTION_PRIME
        return str(symbol), turn + 1, ticks[symbol][(window + turn - 1) % len(ticks[symbol])], pb.ACTION_PUSH

    def requests():
        for (_, manifest), (path, _) in itertools.cycle([bundles, bundles[::-1]]):
            for version in (manifest.ladder[-1].version, manifest.ladder[-2].version, None):
                yield state.write_pin(version)
            link.with_name("next").symlink_to(path.resolve())
            yield link.with_name("next").replace(link)

    memory_mb, log = [], state.path / "decisions.jsonl"
    with server(link, state.path) as served, Traffic(served.address, message, RATE_HZ) as traffic:
        time.sleep(1 + STEADY_S)
        start_s, size = time.time(), log.stat().st_size
        for _ in itertools.islice(requests(), count):
            deadline_s = time.time() + 30
            while log.stat().st_size == size:
                assert time.time() < deadline_s, served.output()
                time.sleep(0.02)
            size = log.stat().st_size
            time.sleep(0.05)  # the old model is freed just after the log line
            memory_mb.append(resident_mb(served.process.pid))
        stop_s = time.time()
        done = served.metric("ticktrim_swaps_total")

    rung_of = {rung.version: index for _, manifest in bundles for index, rung in enumerate(manifest.ladder)}
    rungs = np.array([rung_of.get(version, -1) for version in traffic.versions])
    wrong = _wrong(traffic, message, rungs, bundle)
    steady = traffic.between(traffic.at_s[0] + 1, start_s)
    during = traffic.between(start_s, stop_s) & (rungs == case.manifest.chosen)  # a faster rung would flatter
    growth = max(memory_mb[9:]) / memory_mb[9] - 1

    def p99s(times_us):
        before, after = (np.percentile(times_us[part], 99) for part in (steady, during))
        return f"{format_us(before)}, {format_us(after)}: {after / before:.2f}×"

    rows = [
        ("swaps", f"{done:.0f} in {stop_s - start_s:.0f} s"),
        ("ticks lost, out of order or wrong", f"{wrong} of {traffic.sent:,}"),
        (
            "resident memory after 10 swaps, at its highest after any, and at the end",
            f"{memory_mb[9]:.0f}, {max(memory_mb[9:]):.0f}, {memory_mb[-1]:.0f} MB: {growth:+.1%}",
        ),
        ("tick-latency p99, steady and during swaps", p99s(traffic.latency_us)),
        ("round-trip p99, steady and during swaps", p99s(traffic.round_trip_us)),
    ]
    publish("benchmarks.md", "drift-swaps", table(HEADER, rows))


def _wrong(traffic, message, rungs, bundle):
    """Each signal must be that of a stream, of the model that its reply named, that was never swapped."""
    right = 0
    for index in set(rungs[SYMBOLS:]) - {-1}:
        model = Model(bundle.files[bundle.manifest.ladder[index].file], "reference")
        streams = [model.stream() for _ in range(SYMBOLS)]
        for number, reply in enumerate(traffic.replies):
            symbol, sequence, values, action = message(number)
            if action == pb.ACTION_PRIME:
                streams[int(symbol)].prime(values)
                continue
            signal = streams[int(symbol)].push(values)
            if rungs[number] == index and (reply.symbol, reply.sequence, reply.status) == (
                symbol,
                sequence,
                pb.STATUS_OK,
            ):
                right += np.allclose(signal_of(reply), signal, atol=1e-5, rtol=1e-5)
    return traffic.sent - SYMBOLS - right
