"""What the scenarios share: the server on one core, and on the other an open-loop sender."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

import grpc
import numpy as np

from testkit.harness import serving
from ticktrim.client.pacing import Pacer
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import STREAM, PackedReply, encode_tick

SERVING_CORE, OTHER_CORE = sorted(os.sched_getaffinity(0))[-2:]

COMPETITOR = """
import ctypes, os, sys, time
core, on_s, off_s = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
os.sched_setaffinity(0, {core})
ctypes.CDLL(None).prctl(29, 1, 0, 0, 0)  # no timer slack, so that the pauses are as long as stated
parent = os.getppid()
while os.getppid() == parent:
    until_s = time.perf_counter() + on_s
    while time.perf_counter() < until_s:
        pass
    if off_s:
        time.sleep(off_s)
"""

HEADER = ("", "measured")


@contextmanager
def competitor(on_us, off_us):
    arguments = [sys.executable, "-c", COMPETITOR, *map(str, (SERVING_CORE, on_us / 1e6, off_us / 1e6))]
    with subprocess.Popen(arguments) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def server(bundle, state, *options):
    """Everything else that is started meanwhile, Prometheus too, keeps to the other core."""
    os.sched_setaffinity(0, {SERVING_CORE, OTHER_CORE})
    with serving(bundle, "--cpu", SERVING_CORE, "--state", state, *options) as served:
        os.sched_setaffinity(0, {OTHER_CORE})
        yield served


class Decision(NamedTuple):
    at_s: float
    action: str
    version: str
    reason: str


def decisions(state):
    entries = map(json.loads, (state / "decisions.jsonl").read_text().split("\n")[:-1])
    return [
        Decision(datetime.fromisoformat(each["time"]).timestamp(), each["action"], each["version"], each["reason"])
        for each in entries
    ]


class Traffic:
    """Poisson arrivals on one stream for as long as the `with` lasts. Afterwards it holds every reply.

    `message(n)` gives the nth tick's symbol, sequence number, values and action.
    """

    def __init__(self, address, message, rate_hz):
        self._channel = grpc.insecure_channel(address)
        self._message, self._rate_hz = message, rate_hz
        self._stop, self._reader = threading.Event(), threading.Thread(target=self._read)
        self._due_ns, self._received = [], []

    def __enter__(self):
        self._reader.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._reader.join()
        self._channel.close()
        self.sent = len(self._due_ns)
        self.replies = [PackedReply.FromString(message) for _, message in self._received]
        due_ns = np.array(self._due_ns[: len(self.replies)])
        self.at_s = due_ns / 1e9
        self.round_trip_us = (np.array([at_ns for at_ns, _ in self._received]) - due_ns) / 1e3
        self.latency_us = np.array([reply.latency_ns for reply in self.replies]) / 1e3
        self.versions = np.array([reply.version for reply in self.replies])
        self.unanswered = self.sent - sum(reply.status == pb.STATUS_OK for reply in self.replies)

    def between(self, start_s, stop_s):
        return (start_s <= self.at_s) & (self.at_s < stop_s)

    def p99_us(self, start_s, stop_s):
        return float(np.percentile(self.latency_us[self.between(start_s, stop_s)], 99))

    def _send(self):
        pacer, random = Pacer(), np.random.default_rng(0)
        due_ns, epoch_ns = time.perf_counter_ns() + 50_000_000, time.time_ns() - time.perf_counter_ns()
        for number in itertools.count():
            due_ns += round(random.exponential(1e9 / self._rate_hz))
            symbol, sequence, values, action = self._message(number)
            message = encode_tick(symbol, sequence, values, 0, epoch_ns + due_ns, action)
            pacer.wait(due_ns)
            if self._stop.is_set():
                return
            self._due_ns.append(epoch_ns + due_ns)
            yield message

    def _read(self):
        call = self._channel.stream_stream(STREAM, None, lambda message: (time.time_ns(), message))
        self._received.extend(call(self._send()))
