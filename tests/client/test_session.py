"""The clients' shared logic over a made-up link and clock, for moments that real sockets hit only by chance."""

from collections import deque

import numpy as np
import pytest

from ticktrim.client import session
from ticktrim.client.blocking import run_sync
from ticktrim.client.request_log import ReplicaError
from ticktrim.client.session import ClientSession
from ticktrim.wire import signals_pb2 as pb

TICK = np.zeros(1, np.float32)


class Link:
    """A replica whose address is `silent` never answers. The others do after `delay_s`, if that is no error."""

    def __init__(self):
        self.now_s, self.delay_s, self.version, self.replies = 1.0, 0.0, "old", deque()

    async def describe(self, address, timeout_s, wait_s):
        if address == "silent":
            self.now_s += min(timeout_s, wait_s)
            raise ReplicaError("silent")
        if isinstance(self.delay_s, BaseException):
            raise self.delay_s
        self.now_s += self.delay_s
        return pb.Description(version=self.version, window=1, features=1, dtype="float32", signal_shape=[1])

    def open(self, address):
        pass

    def send(self, message):
        self.replies.append(pb.Reply(status=pb.STATUS_OK, signal=[0], version=self.version).SerializeToString())

    async def receive(self, timeout_s):
        return self.replies.popleft() if self.replies else None

    def drop(self):
        self.replies.clear()

    async def sleep(self, duration_s):
        self.now_s += duration_s + 1e-9


@pytest.fixture
def link(monkeypatch):
    link = Link()
    monkeypatch.setattr(session, "monotonic", lambda: link.now_s)
    return link


def connected(link, *addresses):
    client = ClientSession(link, addresses, timeout_s=0.05, failover_s=0.2)
    run_sync(client.connect())
    return client


def push(client, symbol):
    return run_sync(client.answer(client.push(symbol, TICK, 0, 0)))


def test_silent_replicas_do_not_hide_the_last_one_from_a_new_client(link):
    assert connected(link, "silent", "silent", "well").address == "well"


def test_concurrent_calls_that_expire_as_the_replica_returns_all_time_out(link):
    client = connected(link, "well")
    client.leave_replica("it died")
    link.delay_s = 0.1
    for request in [client.push(symbol, TICK, 0, 0) for symbol in "AB"]:
        with pytest.raises(TimeoutError):
            run_sync(client.answer(request))
    assert push(client, "B").signal is not None


def test_calls_that_are_cancelled_throughout_an_outage_do_not_pile_up(link):
    client = connected(link, "well")
    client.leave_replica("it died")
    link.delay_s = InterruptedError()
    for _ in range(100):
        link.now_s += 0.03
        with pytest.raises(InterruptedError):
            push(client, "A")
    assert len(client.log.unsent) == 2


def test_a_symbol_that_began_after_a_swap_reports_no_change_of_version(link):
    client = connected(link, "well")
    push(client, "A")
    link.version = "new"
    assert [push(client, symbol).version_changed for symbol in "BAA"] == [False, True, False]


def test_the_server_is_told_when_the_client_gives_up_and_an_expired_tick_is_then_a_timeout(link):
    client = connected(link, "well")
    request = client.push("A", TICK, 0, 0)
    sent = pb.Tick.FromString(request.message)
    assert (sent.timeout_ns, sent.timeout_from_arrival) == (50_000_000, True)
    link.replies[0] = pb.Reply(status=pb.STATUS_EXPIRED).SerializeToString()
    with pytest.raises(TimeoutError):
        run_sync(client.answer(request))
