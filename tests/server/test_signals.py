import time

import grpc
import numpy as np
import pytest

from testkit.harness import wait_until
from testkit.models import BREAK_S, FEATURES, WINDOW, lstm
from testkit.signals_pb2_grpc import SignalServiceStub
from testkit.talk import Conversation, connect, describe, expected, random_rows, same
from ticktrim.bundle.manifest import version_of
from ticktrim.runtime.limits import Limits
from ticktrim.wire import signals_pb2 as pb

MODEL = lstm()
ROWS = random_rows(60, FEATURES)
SIGNALS = expected(MODEL, ROWS, WINDOW)  # SIGNALS[i] is for ROWS[i : i + WINDOW]
NAN = [np.nan] * FEATURES


def test_a_stream_warms_up_and_then_gives_onnxruntimes_signals(talk):
    replies = talk.push_all("A", ROWS)
    assert [reply.status for reply in replies] == [pb.STATUS_WARMING_UP] * (WINDOW - 1) + [pb.STATUS_OK] * len(SIGNALS)
    assert same([reply.signal for reply in replies[WINDOW - 1 :]], SIGNALS)
    assert [(r.symbol, r.sequence, r.version) for r in replies] == [("A", n + 1, version_of(MODEL)) for n in range(60)]
    assert all(r.latency_ns > 0 and not (r.gap or r.restarted or r.out_of_range) for r in replies)


def test_symbols_and_streams_never_mix(channel, talk):
    with Conversation(channel) as other:
        for i in range(WINDOW):
            replies = [
                talk.ask(symbol="A", floats=ROWS[i]),
                talk.ask(symbol="B", doubles=ROWS[10 + i]),
                other.ask(symbol="A", floats=ROWS[20 + i]),
            ]
    assert same([reply.signal for reply in replies], SIGNALS[[0, 10, 20]])


def test_window_calls_leave_the_symbols_window_alone(channel, talk):
    talk.push_all("A", ROWS[: WINDOW - 1])
    window = {"symbol": "A", "sequence": 3, "floats": ROWS[9 : 9 + WINDOW].ravel()}
    for reply in (talk.ask(action=pb.ACTION_WINDOW, **window), SignalServiceStub(channel).Predict(pb.Window(**window))):
        assert (reply.symbol, reply.sequence, reply.status) == ("A", 3, pb.STATUS_OK)
        assert same(reply.signal, SIGNALS[9])
    assert same(talk.ask(symbol="A", sequence=WINDOW, floats=ROWS[WINDOW - 1]).signal, SIGNALS[0])


def test_a_bad_window_ends_its_call_with_both_sizes(channel):
    with pytest.raises(grpc.RpcError) as raised:
        SignalServiceStub(channel).Predict(pb.Window(floats=[1, 2, 3]))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert raised.value.details() == "the window has 3 values and the model takes 8 rows of 4"


def test_priming_replaces_the_window_and_a_reset_empties_it(talk):
    talk.push_all("A", ROWS[40:], first=500)
    assert talk.ask(symbol="A", sequence=20, floats=ROWS[:20].ravel(), action=pb.ACTION_PRIME).status == pb.STATUS_DONE
    reply = talk.ask(symbol="A", sequence=21, floats=ROWS[20])
    assert same(reply.signal, SIGNALS[21 - WINDOW]) and not reply.gap
    assert talk.ask(symbol="A", action=pb.ACTION_RESET).status == pb.STATUS_DONE
    replies = talk.push_all("A", ROWS[:WINDOW])
    assert replies[-2].status == pb.STATUS_WARMING_UP and same(replies[-1].signal, SIGNALS[0])


def test_a_gap_is_flagged_and_a_repeat_or_step_back_is_refused(lstm_server, talk):
    gaps = lstm_server.metric("ticktrim_flags_total", flag="gap")
    talk.push_all("A", ROWS[:WINDOW])
    for number in (WINDOW, WINDOW - 1, 0):
        reply = talk.ask(symbol="A", sequence=number, floats=ROWS[50])
        assert (reply.status, reply.error.reason, reply.sequence) == (pb.STATUS_REFUSED, "sequence", number)
    replies = talk.push_all("A", ROWS[WINDOW : 2 * WINDOW], first=100)
    assert [reply.gap for reply in replies] == [True] * (WINDOW - 1) + [False]
    assert same([reply.signal for reply in replies], SIGNALS[1 : WINDOW + 1])
    assert lstm_server.metric("ticktrim_flags_total", flag="gap") == gaps + WINDOW - 1


def test_only_a_good_tick_after_a_longer_pause_than_the_break_restarts_the_window(talk):
    limit_ns = BREAK_S * 10**9
    for i in range(WINDOW):
        reply = talk.ask(symbol="A", floats=ROWS[i], event_time_ns=(i + 2) * limit_ns)
        assert not reply.restarted
    assert talk.ask(symbol="A", floats=NAN, event_time_ns=100 * limit_ns).status == pb.STATUS_REFUSED
    now_ns = (WINDOW + 1) * limit_ns
    assert same(talk.ask(symbol="A", floats=ROWS[WINDOW], event_time_ns=now_ns).signal, SIGNALS[1])
    replies = [talk.ask(symbol="A", floats=row, event_time_ns=now_ns + limit_ns + 1) for row in ROWS[30 : 30 + WINDOW]]
    assert [reply.restarted for reply in replies] == [True] + [False] * (WINDOW - 1)
    assert replies[-2].status == pb.STATUS_WARMING_UP and same(replies[-1].signal, SIGNALS[30])


def test_a_refused_tick_can_be_sent_again(talk):
    talk.push_all("A", ROWS[: WINDOW - 1])
    assert talk.ask(symbol="A", sequence=WINDOW, floats=NAN).error.reason == "not_finite"
    reply = talk.ask(symbol="A", sequence=WINDOW, floats=ROWS[WINDOW - 1])
    assert same(reply.signal, SIGNALS[0]) and not reply.gap


def test_late_ticks_are_stale_and_those_past_their_deadline_enter_with_no_signal(lstm_server, talk):
    long_ago_ns = time.time_ns() - 100 * 10**9
    expired = lstm_server.metric("ticktrim_expired_total")
    talk.ask(symbol="A", action=pb.ACTION_PRIME, floats=ROWS[:WINDOW].ravel(), send_time_ns=time.time_ns())
    late = talk.ask(symbol="A", sequence=WINDOW + 1, floats=ROWS[WINDOW], send_time_ns=long_ago_ns)
    assert late.stale and same(late.signal, SIGNALS[1])
    for at in range(WINDOW + 1, 40):
        reply = talk.ask(symbol="A", sequence=at + 1, floats=ROWS[at], send_time_ns=long_ago_ns, timeout_ns=10**9)
        assert (reply.status, reply.stale, reply.signal) == (pb.STATUS_EXPIRED, True, [])
    assert talk.ask(symbol="A", sequence=41, floats=NAN, timeout_ns=1).error.reason == "not_finite"
    fresh = talk.ask(symbol="A", sequence=41, floats=ROWS[40], send_time_ns=time.time_ns(), timeout_ns=60 * 10**9)
    assert same(fresh.signal, SIGNALS[41 - WINDOW]) and not fresh.gap
    assert talk.ask(action=pb.ACTION_WINDOW, floats=ROWS[:WINDOW].ravel(), timeout_ns=1).status == pb.STATUS_EXPIRED
    assert lstm_server.metric("ticktrim_expired_total") == expired + 40 - WINDOW


def test_describe(channel, talk):
    talk.push_all("A", ROWS)
    model = describe(channel)
    assert (model.name, model.version, model.window, model.features) == ("lstm", version_of(MODEL), WINDOW, FEATURES)
    assert (model.dtype, model.signal_shape, model.outputs) == ("float32", [3], ["down", "flat", "up"])
    assert (model.budget_us, model.break_s) == (83, BREAK_S)
    assert 0 < model.activity.p50_us <= model.activity.p99_us


@pytest.fixture
def small(small_server):
    wait_until(lambda: small_server.metric("ticktrim_streams") == 0)
    with connect(small_server.address) as channel, Conversation(channel) as talk:
        yield channel, talk


def test_a_float64_model_refuses_rounded_prices(small):
    assert small[1].ask(symbol="A", floats=ROWS[0]).error.reason == "dtype"


def test_an_overflowing_signal_is_an_error_until_its_cause_leaves_the_window(small):
    rows = ROWS[: 2 * WINDOW + 1].astype(np.float64)
    rows[WINDOW] = 3e38
    replies = small[1].push_all("A", rows)[WINDOW - 1 :]
    assert [reply.status for reply in replies] == [pb.STATUS_OK, *[pb.STATUS_FAILED] * WINDOW, pb.STATUS_OK]
    assert not replies[1].signal and replies[1].error.reason == "signal_not_finite"
    assert np.isfinite(replies[-1].signal).all()


def test_symbols_are_limited_and_only_accepted_ones_take_room(small):
    _, talk = small
    assert {talk.ask(symbol=f"bad{i}", doubles=NAN).error.reason for i in range(5)} == {"not_finite"}
    replies = [talk.ask(symbol=name, doubles=ROWS[0]) for name in "ABCDA"]
    assert [reply.error.reason for reply in replies] == ["", "", "", "limit", ""]
    assert "--max-symbols" in replies[3].error.message
    talk.ask(symbol="B", action=pb.ACTION_RESET)
    assert talk.ask(symbol="D", doubles=ROWS[0]).status == pb.STATUS_WARMING_UP


def test_streams_are_limited_and_a_departed_clients_state_is_freed(small_server, small):
    channel, quiet = small
    quiet.push_all("A", np.ones((WINDOW - 1, FEATURES)))
    with Conversation(channel) as second, Conversation(channel) as third:
        second.ask(symbol="A", doubles=ROWS[0])
        third.ask(symbol="A", doubles=ROWS[0])
        with Conversation(channel) as fourth, pytest.raises(grpc.RpcError, match="--max-streams") as raised:
            fourth.ask(symbol="A", doubles=ROWS[0])
        assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert small_server.metric("ticktrim_symbols") == 3
    wait_until(lambda: small_server.metric("ticktrim_symbols") == 1)
    assert quiet.ask(symbol="A", sequence=WINDOW, doubles=ROWS[0]).status == pb.STATUS_OK


def test_a_message_over_the_limit_is_refused(small):
    with pytest.raises(grpc.RpcError) as raised:
        small[1].ask(symbol="A", doubles=np.ones(150_000), action=pb.ACTION_PRIME)
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_client_whose_clock_is_behind_gets_no_stale_replies_for_it(talk):
    late = []
    for row in ROWS[:WINDOW]:
        began_ns = time.time_ns()
        reply = talk.ask(symbol="A", floats=row, send_time_ns=began_ns - 100 * 10**9)
        late.append((reply.stale, time.time_ns() - began_ns > Limits.max_age_s * 1e9))
    assert (True, False) not in late
