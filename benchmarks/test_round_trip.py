"""The server's median round trip on a tiny model, against a bare grpcio echo's.

pytest benchmarks/test_round_trip.py
"""

import os
import time

import numpy as np
import pytest

from benchmarks.peers.servers import SERVER_CORE, Servers
from testkit import bundles
from testkit.talk import Conversation, connect, random_rows
from ticktrim.client.pacing import Pacer
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import PackedReply, encode_tick

TICKS = 3000
RATE_HZ = 1000
MOST_RATIO = 1.25  # of ticktrim's median to the echo's; more is a regression


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """Both servers on one core, and the same client for each on another. Ours serves a bundle, as in production."""
    path = tmp_path_factory.mktemp("bundle") / "tiny"
    bundles.write(path)
    cores = os.sched_getaffinity(0)
    with Servers() as servers:
        calls = {"ticktrim": servers.ticktrim(path, []).calls, "echo": servers.plain(None, []).calls}
        os.sched_setaffinity(0, cores - {SERVER_CORE} or cores)
        with (
            Conversation(connect(calls["ticktrim"].address), calls["ticktrim"].method, Raw) as ours,
            Conversation(connect(calls["echo"].address), calls["echo"].method, Raw) as echo,
        ):
            yield {"ticktrim": ours, "echo": echo}
        os.sched_setaffinity(0, cores)


class Raw:
    FromString = bytes


@pytest.mark.parametrize(("shown", "other"), [("ticktrim", "echo"), ("echo", "ticktrim")])
def test_round_trip(benchmark, talks, shown, other):
    """pytest-benchmark times one server. Before each of its ticks the other gets the same tick after the same
    Poisson gap, so that a noisy moment hits both."""
    gaps_ns = iter(np.random.default_rng(0).exponential(1e9 / RATE_HZ, 2 * TICKS).astype(int).tolist())
    rows, pacer, others_s = iter(random_rows(2 * TICKS, bundles.FEATURES)), Pacer(), []

    def setup():
        gap_ns, message = next(gaps_ns), encode_tick("A", 0, next(rows))
        pacer.wait(time.perf_counter_ns() + gap_ns)
        start = time.perf_counter()
        talks[other].ask(message)
        others_s.append(time.perf_counter() - start)
        pacer.wait(time.perf_counter_ns() + gap_ns)
        return (message,), {}

    benchmark.pedantic(talks[shown].ask, setup=setup, rounds=TICKS, warmup_rounds=100)
    assert PackedReply.FromString(talks["ticktrim"].ask(encode_tick("A", 0, next(rows)))).status == pb.STATUS_OK
    median_us = {shown: benchmark.stats["median"] * 1e6, other: np.median(others_s[100:]) * 1e6}
    ratio = benchmark.extra_info["ratio"] = median_us["ticktrim"] / median_us["echo"]
    assert ratio <= MOST_RATIO
