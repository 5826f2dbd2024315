"""Any interleaving of requests, replies and lost streams, against a server that is a dict of lists."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ticktrim.client.request_log import ReplicaError, RequestLog
from ticktrim.wire import signals_pb2 as pb

MODEL = pb.Description(window=3, features=1, dtype="float32", break_s=1)
ACTIONS = {"push": pb.ACTION_PUSH, "prime": pb.ACTION_PRIME, "reset": pb.ACTION_RESET, "window": pb.ACTION_WINDOW}


class Server:
    """Its signal is the window itself."""

    def __init__(self):
        self.symbols = {}

    def answer(self, message):
        tick = pb.Tick.FromString(message)
        rows, sequence, time_ns = self.symbols.get(tick.symbol, ([], 0, 0))
        pushed = tick.action == pb.ACTION_PUSH
        if not np.isfinite(tick.floats).all():
            return pb.Reply(status=pb.STATUS_REFUSED).SerializeToString()
        if pushed and 0 < sequence >= tick.sequence:
            return pb.Reply(status=pb.STATUS_REFUSED, error=pb.Error(reason="sequence")).SerializeToString()
        restarted = bool(pushed and time_ns and tick.event_time_ns and abs(tick.event_time_ns - time_ns) > 1e9)
        rows = [*(rows if pushed and not restarted else []), *tick.floats][-MODEL.window :]
        if tick.action == pb.ACTION_RESET:
            self.symbols.pop(tick.symbol, None)
        elif tick.action != pb.ACTION_WINDOW:
            self.symbols[tick.symbol] = rows, tick.sequence, tick.event_time_ns
        return pb.Reply(status=pb.STATUS_OK, signal=rows, restarted=restarted).SerializeToString()


requests = st.tuples(
    st.sampled_from(["push"] * 6 + list(ACTIONS)),
    st.sampled_from("AAB"),
    st.sampled_from([0.0] * 7 + [np.nan]),
    st.sampled_from([0, 0, 0, 0, 1]),  # no restart of the numbers: the tick rules' own tests put those to a server
    st.sampled_from([0, 1, 1, 1, 2 * 10**9]),
)


@settings(max_examples=300)
@given(st.lists(requests | st.sampled_from(["reply", "reply", "lose", "outage"]), min_size=12, max_size=50))
def test_every_reply_is_that_of_an_unbroken_run(steps):
    log, unbroken, server, replies, pairs = RequestLog(MODEL), Server(), Server(), deque(), []
    for number, step in enumerate(steps):
        if step == "reply":
            if replies:
                log.receive(replies.popleft())
        elif step in ("lose", "outage"):
            server, replies = Server(), deque()
            log.stream_lost()
            if step == "outage":
                log.expire(number - 2)
                pairs = [
                    (request, reply) for request, reply in pairs if request.reply or request.deadline_s > number - 2
                ]
        else:
            action, symbol, fault, sequence, time_ns = step
            values = np.full({"push": 1, "reset": 0}.get(action, 2), number + fault, np.float32)
            request = log.request(ACTIONS[action], symbol, values, sequence, time_ns, 0, deadline_s=number)
            log.unsent.append(request)
            pairs.append((request, unbroken.answer(request.message)))
        log.flush(lambda message, server=server, replies=replies: replies.append(server.answer(message)))
    while replies:
        log.receive(replies.popleft())
    assert [request.reply.SerializeToString() for request, _ in pairs] == [reply for _, reply in pairs]


def test_a_break_that_only_the_server_knows_of_restarts_the_clients_copy():
    log, sent = RequestLog(MODEL), []
    for value, restarted in ((1, False), (2, True), (3, False)):
        log.unsent.append(log.request(pb.ACTION_PUSH, "A", np.float32([value]), 0, value, 0, 0))
        log.flush(sent.append)
        log.receive(pb.Reply(status=pb.STATUS_OK, restarted=restarted).SerializeToString())
    log.stream_lost()
    log.unsent.append(log.request(pb.ACTION_PUSH, "A", np.float32([4]), 0, 4, 0, 0))
    log.flush(sent.append, now_ns=77)
    refill = pb.Tick.FromString(sent[-2])
    assert (refill.floats, refill.send_time_ns) == ([2, 3], 77)


def test_a_replica_may_begin_to_take_missing_values_but_not_stop():
    log, lenient = RequestLog(MODEL), pb.Description(missing=True)
    lenient.MergeFrom(MODEL)
    log.accept(lenient)
    with pytest.raises(ReplicaError, match="no missing values"):
        log.accept(MODEL)
