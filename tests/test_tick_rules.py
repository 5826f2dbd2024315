"""One table of cases for sequence numbers and trading breaks, put to everything that follows those rules."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from onnx import TensorProto, helper

from testkit.harness import serving
from testkit.talk import Conversation, connect, describe
from ticktrim.client.request_log import RequestLog, check_symbol
from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import signature_of, with_meaning
from ticktrim.market.read import read
from ticktrim.wire import signals_pb2 as pb

BREAK_S = 4.1  # as a float times 1e9, this is just under LONGEST: every copy must round it alike
LONGEST = 4_100_000_000
T0 = 1_700_000_000 * 10**9
WINDOW = 6

# What a tick does to its symbol's window.
ENTERS = "enters"
ENTERS_AFTER_GAP = "enters a window that has a gap"
RESTARTS = "restarts"
REFUSED = "is refused"
HELD = "is refused, and enters once the restart is sure"


class Tick(NamedTuple):
    effect: str
    sequence: int = 0  # 0 is not numbered
    time_ns: int = 0  # 0 is no time
    value: int | None = None  # by default, its place in the case, from 1


def timed(*ticks):
    return [Tick(effect, time_ns=0 if after_ns is None else T0 + after_ns) for effect, after_ns in ticks]


def numbered(*ticks):
    return [Tick(effect, sequence) for effect, sequence in ticks]


def counting(effect, first, last):
    return [Tick(effect, sequence) for sequence in range(first, last + 1)]


def resent(first, last):
    """Duplicates of ticks that were numbered by their place."""
    return [Tick(REFUSED, sequence, value=sequence) for sequence in range(first, last + 1)]


def valued(ticks):
    return [(tick.value or place, tick) for place, tick in enumerate(ticks, 1)]


# A file can say these too: every tick has a time, and none has a number.
RECORDABLE = {
    "the longest pause": timed((ENTERS, 0), (ENTERS, LONGEST)),
    "a nanosecond longer": timed((ENTERS, 0), (RESTARTS, LONGEST + 1), (ENTERS, LONGEST + 2)),
    "pauses do not add up": timed((ENTERS, 0), (ENTERS, LONGEST), (ENTERS, 2 * LONGEST)),
    "two breaks in a row": timed((ENTERS, 0), (RESTARTS, 2 * LONGEST), (RESTARTS, 4 * LONGEST)),
    "one time twice": timed((ENTERS, 0), (ENTERS, 0)),
    "the longest step back": timed((ENTERS, 0), (ENTERS, -LONGEST)),
    "a longer step back": timed((ENTERS, 0), (RESTARTS, -LONGEST - 1)),
    "a pause counts from a step back": timed((ENTERS, 0), (ENTERS, -1), (RESTARTS, LONGEST)),
    "no times and no numbers": timed((ENTERS, None), (ENTERS, None), (ENTERS, None)),
}
CASES = {
    **RECORDABLE,
    "the first time": timed((ENTERS, None), (ENTERS, 0)),
    "a missing time hides a break": timed((ENTERS, 0), (ENTERS, None), (ENTERS, 2 * LONGEST)),
    "numbers start anywhere": numbered((ENTERS, 70), (ENTERS, 71)),
    "a repeat": numbered((ENTERS, 7), (REFUSED, 7), (ENTERS, 8)),
    "a duplicate of the first tick": [Tick(ENTERS, 1), *resent(1, 1), Tick(ENTERS, 2)],
    "a restart after one tick": numbered((ENTERS, 1), (HELD, 1), (RESTARTS, 2)),
    "later times show a restart that skips the old number": [
        Tick(ENTERS, 4, T0),
        *(Tick(HELD, n, T0 + n) for n in (2, 3)),
        Tick(RESTARTS, 5, T0 + 5),
    ],
    "an older number": numbered((ENTERS, 5), (REFUSED, 3), (REFUSED, 4), (ENTERS, 6)),
    "a gap": numbered((ENTERS, 1), (ENTERS_AFTER_GAP, 3), (REFUSED, 2), (ENTERS_AFTER_GAP, 4)),
    "a gap leaves the window": [Tick(ENTERS, 1), *counting(ENTERS_AFTER_GAP, 3, 7), Tick(ENTERS, 8)],
    "a feed restarts": [Tick(ENTERS, 500), *counting(HELD, 1, 5), Tick(RESTARTS, 6), Tick(ENTERS, 7)],
    "a restart overtakes the old numbers": [*counting(ENTERS, 1, 3), *counting(HELD, 1, 3), Tick(RESTARTS, 4)],
    "a restart with a duplicate of its own": [
        Tick(ENTERS, 500),
        *counting(HELD, 1, 3),
        Tick(REFUSED, 2, value=3),
        *counting(HELD, 4, 5),
        Tick(RESTARTS, 6),
    ],
    "a restart that is not sure yet": [Tick(ENTERS, 500), *counting(REFUSED, 1, 5)],
    "duplicates catch up": [*counting(ENTERS, 1, 4), *resent(2, 4), Tick(ENTERS, 5)],
    "a whole window of duplicates": [*counting(ENTERS, 1, 8), *resent(3, 8), Tick(ENTERS, 9)],
    "older times show a long run to be duplicates": [
        *(Tick(ENTERS, n, T0 + n) for n in range(1, 10)),
        *(Tick(REFUSED, n, T0 + n, n) for n in range(1, 10)),
        Tick(ENTERS, 10, T0 + 10),
    ],
    "duplicates between good ticks": [tick for n in range(20, 28) for tick in (Tick(ENTERS, n), Tick(REFUSED, n - 10))],
    "numbers begin late": numbered((ENTERS, 0), (ENTERS, 9), (REFUSED, 9)),
    "no number after a number": numbered((ENTERS, 1), (REFUSED, 0), (ENTERS, 2)),
    "the highest number": numbered((ENTERS, 2**64 - 2), (ENTERS, 2**64 - 1), (REFUSED, 1)),
    "a repeat restarts nothing": [Tick(ENTERS, 7, T0), Tick(REFUSED, 7, T0 + 2 * LONGEST), Tick(ENTERS, 8, T0 + 1)],
    "numbers go on over a break": [
        Tick(ENTERS, 1, T0),
        Tick(RESTARTS, 2, T0 + 2 * LONGEST),
        Tick(REFUSED, 1, T0 + 2 * LONGEST),
    ],
}
SYMBOLS = {"": False, "A": True, "x" * 128: True, "x" * 129: False, "é" * 64: True, "é" * 64 + "x": False}


def window_after(ticks):
    """The values that the window should hold."""
    window = []
    held = []
    for value, tick in valued(ticks):
        if tick.effect == RESTARTS:
            window, held = held, []
        if tick.effect != REFUSED:
            (held if tick.effect == HELD else window).append(value)
    return window[-WINDOW:]


@pytest.fixture(scope="module")
def model():
    """Its signal is its window."""
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["window"], ["signal"])],
        "window",
        [helper.make_tensor_value_info("window", TensorProto.FLOAT, ["batch", WINDOW, 1])],
        [helper.make_tensor_value_info("signal", TensorProto.FLOAT, ["batch", WINDOW])],
    )
    onnx = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return with_meaning(onnx.SerializeToString(), Meaning(break_s=BREAK_S))


@pytest.fixture(scope="module")
def channel(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "window.onnx"
    path.write_bytes(model)
    with serving(path) as served, connect(served.address) as channel:
        yield channel


def effect_of(reply):
    if reply.status == pb.STATUS_REFUSED:
        return REFUSED
    return RESTARTS if reply.restarted else ENTERS_AFTER_GAP if reply.gap else ENTERS


@pytest.mark.parametrize("name", CASES)
def test_the_server(channel, name):
    ticks = CASES[name]
    with Conversation(channel) as stream:
        stream.ask(symbol="A", action=pb.ACTION_PRIME, floats=[0] * WINDOW)
        replies = [
            stream.ask(symbol="A", floats=[value], sequence=tick.sequence, event_time_ns=tick.time_ns)
            for value, tick in valued(ticks)
        ]
    assert [effect_of(reply) for reply in replies] == [
        REFUSED if tick.effect == HELD else tick.effect for tick in ticks
    ]
    newest = [reply for reply in replies if reply.status != pb.STATUS_REFUSED][-1]
    if any(tick.effect == RESTARTS for tick in ticks) and len(window_after(ticks)) < WINDOW:
        assert newest.status == pb.STATUS_WARMING_UP
    else:
        assert [value for value in newest.signal if value] == window_after(ticks)


@pytest.mark.parametrize("answered", [True, False], ids=["told by the server", "alone in an outage"])
@pytest.mark.parametrize("name", CASES)
def test_the_window_that_a_client_gives_the_next_replica(channel, name, answered):
    ticks = CASES[name]
    log = RequestLog(describe(channel))

    def queue(value, tick, deadline_s):
        row = np.full(1, value, np.float32)
        log.unsent.append(log.request(pb.ACTION_PUSH, "A", row, tick.sequence, tick.time_ns, 0, deadline_s))

    for value, tick in valued(ticks):
        queue(value, tick, deadline_s=0)
    if answered:
        with Conversation(channel) as stream:
            log.flush(stream.send)
            for _ in ticks:
                log.receive(next(stream.call).SerializeToString())
    log.stream_lost()
    log.expire(now_s=1)

    sent = []
    queue(0, Tick(ENTERS), deadline_s=2)
    log.flush(sent.append)
    refill = pb.Tick.FromString(sent[0])
    newest = [tick for tick in ticks if tick.effect != REFUSED][-1]
    assert (refill.action, refill.floats) == (pb.ACTION_PRIME, window_after(ticks))
    assert (refill.sequence, refill.event_time_ns) == (newest.sequence, newest.time_ns)


@pytest.mark.parametrize("name", CASES)
def test_a_failover_before_every_tick_changes_no_reply(channel, name):
    def replies(fail_over):
        log, found = RequestLog(describe(channel)), []
        with ExitStack() as streams:
            for value, tick in valued(CASES[name]):
                if fail_over or not found:
                    log.stream_lost()
                    stream = streams.enter_context(Conversation(channel))
                request = log.request(pb.ACTION_PUSH, "A", np.float32([value]), tick.sequence, tick.time_ns, 0, 0)
                log.unsent.append(request)
                log.flush(stream.send)
                while log.in_flight:
                    log.receive(next(stream.call).SerializeToString())
                found.append((request.reply.status, request.reply.signal, request.reply.gap, request.reply.restarted))
        return found

    assert replies(fail_over=True) == replies(fail_over=False)


@pytest.mark.parametrize("name", RECORDABLE)
def test_the_reader(model, tmp_path, name):
    ticks = CASES[name]
    frame = pl.DataFrame({"f0": np.arange(1.0, len(ticks) + 1)})
    if any(tick.time_ns for tick in ticks):
        frame = frame.with_columns(timestamp=pl.Series([tick.time_ns for tick in ticks]))
    frame.write_parquet(tmp_path / "ticks.parquet")
    data = read(tmp_path / "ticks.parquet", columns={"f0": "feature"}).for_model(signature_of(model))
    assert [run.start for run in data.runs[1:]] == [at for at, tick in enumerate(ticks) if tick.effect == RESTARTS]
    assert data.rows[data.runs[-1].start :, 0].tolist() == window_after(ticks)


def test_the_reader_refuses_a_missing_time_rather_than_guess_whether_it_hides_a_break(tmp_path):
    pl.DataFrame({"f0": [1.0, 2.0, 3.0], "timestamp": [T0, None, T0 + 2 * LONGEST]}).write_parquet(
        tmp_path / "x.parquet"
    )
    with pytest.raises(InputError, match="missing"):
        read(tmp_path / "x.parquet", columns={"f0": "feature"})


@pytest.mark.parametrize(("symbol", "allowed"), SYMBOLS.items(), ids=range(len(SYMBOLS)))
def test_server_and_client_allow_the_same_symbols(channel, symbol, allowed):
    with Conversation(channel) as stream:
        assert (stream.ask(symbol=symbol, floats=[1]).status != pb.STATUS_REFUSED) == allowed
    if allowed:
        check_symbol(symbol)
    else:
        with pytest.raises(InputError):
            check_symbol(symbol)
