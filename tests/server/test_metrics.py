import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testkit.harness import wait_until
from testkit.models import FEATURES, WINDOW
from testkit.talk import random_rows
from ticktrim.runtime.counters import LATENCY_EDGES_NS, Counters
from ticktrim.runtime.histogram import Histogram, quantile
from ticktrim.wire import signals_pb2 as pb


def buckets(samples, name, calls="stream"):
    found = [each for each in samples if each.name == f"{name}_bucket" and each.labels.get("calls", calls) == calls]
    return {float(sample.labels["le"]): sample.value for sample in found}


@given(st.lists(st.integers(1_001, 100_000_000), min_size=1, max_size=300))
def test_p99_is_within_a_tenth(durations_ns):
    histogram = Histogram(LATENCY_EDGES_NS)
    for duration_ns in durations_ns:
        histogram.observe(duration_ns)
    exact_s = np.quantile(durations_ns, 0.99, method="inverted_cdf") / 1e9
    assert quantile(histogram.edges_s, histogram.counts(), 0.99) == pytest.approx(exact_s, rel=0.1)


def test_no_ticks_have_no_quantile():
    assert Counters().recent_us(0.99) is None


def test_a_new_budget_moves_one_edge_and_no_other_count():
    metrics = Counters()
    metrics.set_budget(80.5)
    for duration_ns in (80_000, 80_500, 80_501, 10**11):
        metrics.latency.observe(duration_ns)
    before = dict(metrics.latency.cumulative())
    assert before.pop(80.5e-6) == 2
    metrics.set_budget(333)
    after = dict(metrics.latency.cumulative())
    assert after.pop(333e-6) == 3
    assert after == before


def test_the_histogram_holds_the_latencies_that_replies_state(lstm_server, talk):
    name = "ticktrim_tick_latency_seconds"
    before, ticks = buckets(lstm_server.samples(), name), lstm_server.metric("ticktrim_ticks_total")
    latencies_ns = np.array([reply.latency_ns for reply in talk.push_all("SECRET", random_rows(200, FEATURES))])
    samples = lstm_server.samples()
    after = buckets(samples, name)
    assert min(after) == 1e-6 and lstm_server.metric("ticktrim_budget_seconds") == 83e-6 and 83e-6 in after
    assert all(after[edge] - before[edge] == (latencies_ns / 1e9 <= edge).sum() for edge in after)
    assert lstm_server.metric("ticktrim_ticks_total") == ticks + 200
    assert lstm_server.metric("ticktrim_model_info", name="lstm") == 1
    assert "SECRET" not in str(samples)


def test_each_kind_of_call_has_its_own_latency(lstm_server, talk):
    def counts():
        return [lstm_server.metric("ticktrim_tick_latency_seconds_count", calls=kind) for kind in ("stream", "window")]

    before = counts()
    talk.push_all("A", random_rows(3, FEATURES))
    talk.ask(action=pb.ACTION_WINDOW, floats=random_rows(WINDOW, FEATURES).ravel())
    assert np.subtract(counts(), before).tolist() == [3, 1]
    assert lstm_server.metric("ticktrim_budget_seconds", calls="stream") == 83e-6


def test_age_shows_time_that_the_handler_cannot_see(lstm_server, talk):
    name = "ticktrim_tick_age_seconds"
    before = buckets(lstm_server.samples(), name)
    for offset_s in (-2, 1000):
        talk.ask(symbol="A", floats=[0] * FEATURES, send_time_ns=time.time_ns() + offset_s * 10**9)
    talk.ask(symbol="A", floats=[0] * FEATURES)
    after = buckets(lstm_server.samples(), name)
    assert [after[edge] - before[edge] for edge in (1e-5, 1.0, np.inf)] == [1, 1, 2]


def test_load_and_lag_are_measured(lstm_server, talk):
    talk.push_all("A", random_rows(500, FEATURES))
    assert 0 < wait_until(lambda: lstm_server.metric("ticktrim_loop_load")) <= 1
    assert lstm_server.metric("ticktrim_loop_busy_seconds_total") > 0
    assert lstm_server.metric("ticktrim_loop_lag_seconds_count") > 0
