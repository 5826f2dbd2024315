"""Ticks for a real server in the background, and what the control tests ask of one."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np

from testkit import bundles
from ticktrim.client.blocking import Client

SYMBOLS = 3


def describe(served):
    with Client(served.address, timeout_s=60) as client:
        return client.model


def decisions(state):
    return [json.loads(line) for line in (state / "decisions.jsonl").read_text().splitlines()]


def command(*arguments, env=None):
    arguments = [sys.executable, "-m", "ticktrim", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | (env or {}))


@contextmanager
def ticking(served):
    """Yields a growing list of (window, answer), one for every tick after the first full windows."""
    answers, stop, failures = [], threading.Event(), []

    def send():
        random = np.random.default_rng(0)
        windows = bundles.random_windows(SYMBOLS)
        try:
            with Client(served.address, timeout_s=60, failover_s=60) as client:
                for symbol, window in enumerate(windows):
                    client.prime(str(symbol), window)
                for symbol in itertools.cycle(range(SYMBOLS)):
                    if stop.is_set():
                        return
                    windows[symbol] = np.vstack([windows[symbol, 1:], random.normal(size=bundles.FEATURES)])
                    answers.append((windows[symbol].copy(), client.push(str(symbol), windows[symbol, -1])))
                    time.sleep(0.0005)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield answers
    finally:
        stop.set()
        thread.join()
    assert not failures


def reproduce(answers, state):
    """Checks every signal against the stored model that its reply named. Returns the versions in order."""
    versions = []
    for version, run in itertools.groupby(answers, lambda pair: pair[1].version):
        windows, signals = zip(*((window, answer.signal) for window, answer in run), strict=True)
        expected = bundles.signals((state / "models" / f"{version}.onnx").read_bytes(), windows)
        np.testing.assert_allclose(np.stack(signals), expected, atol=1e-5, rtol=1e-5)
        versions.append(version)
    return versions
