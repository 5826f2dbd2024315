"""Sends recorded ticks to a server open-loop, and times each from when it was due.

A tick is sent at its moment whether or not earlier ones have been answered, as a market would send it.
A stall thus shows in every tick that it delays, and not only in the one that met it.
"""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic, perf_counter_ns, time_ns
from typing import Any, Literal

import numpy as np

from ticktrim.client.blocking import run_sync
from ticktrim.client.channel import Tls, addresses
from ticktrim.client.link import BlockingLink
from ticktrim.client.outcome import Replay
from ticktrim.client.pacing import Pacer, RunBounds, Schedule, make_schedule, spread
from ticktrim.client.request_log import ReplicaError, Request, check_symbol
from ticktrim.client.session import TIMEOUT_S, ClientSession, ReplyTimeoutError
from ticktrim.errors import InputError
from ticktrim.flags import flags_of
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import signal_of

_START_DELAY_NS = 20_000_000  # lets the stream open before the first tick is due
_PACED_WAIT_NS = 50_000_000  # the last part of a wait is precise, and cannot be cut short by a lost stream
_SILENCE_CHECKS = 4  # in each timeout


def replay(
    targets: str | Sequence[str],
    rows: np.ndarray,
    *,
    model_name: str | None = None,
    runs: Sequence[RunBounds] | None = None,
    times_ns: np.ndarray | None = None,
    rate_hz: float | None = 1000.0,
    speed: float = 1.0,
    calls: Literal["stream", "window"] = "stream",
    symbols: int = 1,
    count: int | None = None,
    duration_s: float | None = None,
    seed: int = 0,
    timeout_s: float = TIMEOUT_S,
    tls: Tls | None = None,
    starting: Callable[[int, float], None] | None = None,
) -> Replay:
    """Sends `rows` (n, features) once, or until `count` ticks or `duration_s` are reached, or Ctrl-C.

    Each of `runs` is (symbol, start, stop) and begins with an empty window. `symbols` cuts each symbol's rows
    into that many, sent side by side. Arrivals are Poisson at `rate_hz` in all; if that is None, they follow
    `times_ns`, `speed` times as fast. A replica that dies, or is silent for `timeout_s`, is replaced by the next.
    `starting` is told how many ticks will be sent, and over how many seconds. `model_name` chooses among a
    server's several models.
    """
    amounts = {"rate": rate_hz, "speed": speed, "symbols": symbols, "count": count, "duration": duration_s}
    for name, value in amounts.items():
        if value is not None and not value > 0:
            raise InputError(f"the {name} is {value}: give a positive number")
    if rate_hz is None and times_ns is None:
        raise InputError("the data has no times, so no recorded timing: give a rate instead")
    if runs is None:
        runs = [("ticks", 0, len(rows))]
    runs = [(symbol, start, stop) for symbol, start, stop in runs if start < stop]
    if not runs:
        raise InputError("there are no ticks to send: give data with at least one row")
    runs = spread(runs, symbols) if symbols > 1 else runs
    for symbol, _, _ in runs:
        check_symbol(symbol)

    link = BlockingLink(tls)
    session = ClientSession(link, addresses(targets), timeout_s, timeout_s, model_name)
    try:
        run_sync(session.connect())
        model = session.log.model
        rows = session.numbers(rows, "the data", (None, model.features))
        first_depth = model.window - 1 if calls == "window" else 0
        schedule = make_schedule(
            runs,
            times_ns,
            first_depth=first_depth,
            together=symbols > 1,
            rate_hz=rate_hz,
            speed=speed,
            count=count,
            duration_s=duration_s,
            seed=seed,
        )
        if starting:
            starting(len(schedule), int(schedule.due_ns[-1]) / 1e9)
        return _Replayer(session, link, rows, schedule, calls, timeout_s).run()
    finally:
        session.close()


class _Replayer:
    """One thread sends each tick when it is due, and takes replies in between."""

    def __init__(
        self,
        session: ClientSession,
        link: BlockingLink,
        rows: np.ndarray,
        schedule: Schedule,
        calls: str,
        timeout_s: float,
    ) -> None:
        self._session = session
        self._link = link
        self._rows = rows
        self._schedule = schedule
        self._calls = calls
        self._timeout_s = timeout_s
        self._log = session.log
        count = len(schedule)
        # `full` touches every page now, so that no page fault is timed later.
        self._sent_ns = np.full(count, 0, np.int64)
        self._answered_ns = np.full(count, 0, np.int64)
        self._latency_ns = np.full(count, 0, np.int64)
        self._signals = np.full((count, int(np.prod(self._log.model.signal_shape))), np.nan, np.float32)
        self._flags = np.full(count, 0, np.uint8)
        self._version_of = np.full(count, "", object)
        self._events: Counter[str] = Counter()
        self._sent = 0
        self._answered = 0
        self._pacer = Pacer()
        self._silent_since_s = monotonic()
        self._upcoming: list[Request] = []  # the next tick's, encoded before it is due

    def run(self) -> Replay:
        collecting = gc.isenabled()
        gc.disable()  # a collection would be charged to the server
        self._start_ns = perf_counter_ns() + _START_DELAY_NS
        self._epoch_ns = time_ns() - perf_counter_ns()
        try:
            while reason := self._stream():
                self._session.leave_replica(reason)
                if not run_sync(self._session.find_replica(self._lost_s + self._session.search_s)):
                    raise ReplyTimeoutError(f"no reply after {self._answered} ticks ({self._session.failures()})")
                self._link.open(self._session.address)
                self._events["failovers"] += 1
        except KeyboardInterrupt:
            if not self._answered:
                raise
        finally:
            if collecting:
                gc.enable()
        return self._outcome()

    def _outcome(self) -> Replay:
        done = self._answered
        model = self._log.model
        due_ns = self._schedule.due_ns[:done] + self._start_ns
        return Replay(
            model=model.name,
            budget_us=model.budget_us if model.HasField("budget_us") else None,
            rows=self._schedule.rows[:done],
            signals=self._signals[:done].reshape(done, *model.signal_shape),
            due_s=self._schedule.due_ns[:done] / 1e9,
            round_trip_us=(self._answered_ns[:done] - due_ns) / 1e3,
            tick_latency_us=self._latency_ns[:done] / 1e3,
            lateness_us=(self._sent_ns[:done] - due_ns) / 1e3,
            version=self._version_of[:done],
            flags=self._flags[:done],
            events=dict(self._events),
        )

    def _stream(self) -> str | None:
        """Goes on over one stream. Returns why it broke, or None when every tick is answered."""
        answered_before = self._answered
        self._silent_since_s = monotonic()
        try:
            self._log.flush(self._link.send, time_ns())  # what a lost stream left unanswered
            while self._answered < len(self._schedule):
                self._step()
        except ReplicaError as error:
            # The search for a replica has one deadline: a stream that opens and answers nothing does not renew it.
            if self._answered > answered_before or not self._events["failovers"]:
                self._lost_s = monotonic()
            return str(error)
        return None

    def _step(self) -> None:
        """Takes the replies that come before the next tick is due, and sends that."""
        tick = self._sent
        if tick == len(self._schedule):
            self._take_reply(inf)
            return
        due_ns = self._start_ns + int(self._schedule.due_ns[tick])
        while self._log.in_flight:
            if not self._take_reply(due_ns - self._pacer.spin_ns) and perf_counter_ns() >= due_ns:
                break
        self._upcoming = self._upcoming or self._requests(tick, self._epoch_ns + due_ns)
        if not self._log.in_flight:
            while perf_counter_ns() < due_ns - _PACED_WAIT_NS:
                self._take_reply(due_ns - _PACED_WAIT_NS)  # there is none, but a lost stream shows at once
            self._pacer.wait(due_ns)
            self._silent_since_s = monotonic()
        self._log.unsent.extend(self._upcoming)
        self._upcoming = []
        self._sent = tick + 1
        self._sent_ns[tick] = perf_counter_ns()
        self._log.flush(self._link.send)

    def _take_reply(self, until_ns: float) -> bool:
        """Returns whether one came."""
        wait_s = min(max(until_ns - perf_counter_ns(), 0) / 1e9, self._timeout_s / _SILENCE_CHECKS)
        message = self._link.take(wait_s)
        now_ns = perf_counter_ns()
        if message is None:
            if self._log.in_flight and monotonic() - self._silent_since_s > self._timeout_s:
                raise ReplicaError(f"silent for {self._timeout_s:g} s")
            return False
        self._silent_since_s = monotonic()
        request = self._log.receive(message)
        if request and request.action != pb.ACTION_RESET:
            self._record(request.reply, now_ns)
        return True

    def _requests(self, tick: int, send_time_ns: int) -> list[Request]:
        row = int(self._schedule.rows[tick])
        symbol, start, _ = self._schedule.runs[self._schedule.run_of[tick]]
        if self._calls == "window":
            steps = [(pb.ACTION_WINDOW, self._rows[row + 1 - self._log.model.window : row + 1])]
        else:
            steps = [(pb.ACTION_PUSH, self._rows[row])]
            if row == start:  # the run before a trading break, or in another file, must not feed this one
                steps.insert(0, (pb.ACTION_RESET, self._rows[:0]))
        sequence = row - start + 1
        return [self._log.request(action, symbol, rows, sequence, 0, send_time_ns, inf) for action, rows in steps]

    def _record(self, reply: Any, now_ns: int) -> None:
        tick = self._answered
        self._answered_ns[tick] = now_ns
        self._latency_ns[tick] = reply.latency_ns
        if reply.status == pb.STATUS_OK:
            self._signals[tick] = signal_of(reply)
            self._version_of[tick] = sys.intern(reply.version)
        elif reply.status == pb.STATUS_WARMING_UP:
            self._events["warming_up"] += 1
        else:
            self._events[f"error_{reply.error.reason}"] += 1
        self._flags[tick] = flags_of(reply)
        self._answered = tick + 1
