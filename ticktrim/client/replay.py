"""Sends recorded ticks to a server open-loop, and times each from when it was due.

A tick is sent at its moment whether or not earlier ones have been answered, as a market would send it.
A stall thus shows in every tick that it delays, and not only in the one that met it.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from threading import Event, Lock, Thread
from time import monotonic, perf_counter_ns, time_ns
from typing import Any, Literal

import grpc
import numpy as np

from ticktrim.client.blocking import BlockingLink, finish
from ticktrim.client.channel import Tls, addresses, cause
from ticktrim.client.outcome import Replay
from ticktrim.client.pacing import Pacer, Run, interleave, poisson_s, recorded_s, spread
from ticktrim.client.request_log import ReplicaError, Request, check_symbol
from ticktrim.client.session import TIMEOUT_S, ReplyTimeoutError, Session
from ticktrim.errors import InputError
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import STREAM, signal_of

_LONG_WAIT_NS = 50_000_000


def replay(
    targets: str | Sequence[str],
    rows: np.ndarray,
    *,
    runs: Sequence[Run] | None = None,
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
    `starting` is told how many ticks will be sent, and over how many seconds.
    """
    for name, value in {
        "rate": rate_hz,
        "speed": speed,
        "symbols": symbols,
        "count": count,
        "duration": duration_s,
    }.items():
        if value is not None and not value > 0:
            raise InputError(f"the {name} is {value}: give a positive number")
    if rate_hz is None and times_ns is None:
        raise InputError("the data has no times, so no recorded timing: give a rate instead")
    runs = [run for run in ([("ticks", 0, len(rows))] if runs is None else runs) if run[1] < run[2]]
    if not runs:
        raise InputError("there are no ticks to send: give data with at least one row")
    runs = spread(runs, symbols) if symbols > 1 else runs
    for symbol, _, _ in runs:
        check_symbol(symbol)

    link = BlockingLink(addresses(targets), tls)
    session = Session(link, addresses(targets), timeout_s, timeout_s)
    try:
        finish(session.connect())
        link.drop()  # a replay streams ahead of its replies, which the link does not
        model = session.ledger.model
        rows = session.numbers(rows, "the data", (None, model.features))
        order, run_of, keys = interleave(runs, times_ns, together=symbols > 1)
        depth = order - np.array([start for _, start, _ in runs])[run_of]  # the ticks before it in its run
        kept = np.flatnonzero(depth >= (first := model.window - 1 if calls == "window" else 0))[:count]
        if not len(kept):
            raise InputError(f"no run of ticks fills a window of {model.window}: give more rows or fewer symbols")
        due_s = poisson_s(len(kept), rate_hz, seed) if rate_hz else recorded_s(keys[kept], depth[kept] == first) / speed
        kept = kept[: max(np.searchsorted(due_s, duration_s or inf), 1)]
        plan = _Plan(rows, runs, order[kept], run_of[kept], (due_s[: len(kept)] * 1e9).astype(np.int64), calls)
        if starting:
            starting(len(kept), float(due_s[len(kept) - 1]))
        return _Load(session, link, plan, timeout_s).run()
    finally:
        session.close()
        link.close()


@dataclass(frozen=True)
class _Plan:
    rows: np.ndarray
    runs: Sequence[Run]
    order: np.ndarray  # per tick: its row
    run_of: np.ndarray
    due_ns: np.ndarray
    calls: str


class _Load:
    """gRPC's sending thread paces the ticks, a reader takes the replies, and the caller watches for silence."""

    def __init__(self, session: Session, link: BlockingLink, plan: _Plan, timeout_s: float) -> None:
        self._session, self._link, self._plan, self._timeout_s = session, link, plan, timeout_s
        self._ledger = session.ledger
        count = len(plan.order)
        self._sent_ns, self._answered_ns, self._latency_ns = np.full((3, count), -1, np.int64)
        self._signals = np.full((count, int(np.prod(self._ledger.model.signal_shape))), np.nan, np.float32)
        self._events: Counter[str] = Counter()
        self._versions: Counter[str] = Counter()
        self._sent = self._answered = 0
        self._lock = Lock()  # between a lost stream's sender and the next one's
        self._heard_s = monotonic()
        self._upcoming: list[Request] = []

    def run(self) -> Replay:
        collecting = gc.isenabled()
        gc.disable()  # a collection would be charged to the server
        self._start_ns = perf_counter_ns() + 20_000_000
        self._epoch_ns = time_ns() - perf_counter_ns()
        try:
            while reason := self._stream():
                self._session.leave_replica(reason)
                if not finish(self._session.find_replica(self._lost_s + self._session.search_s)):
                    raise ReplyTimeoutError(f"no reply after {self._answered} ticks ({self._session.failures()})")
                self._events["failovers"] += 1
        except KeyboardInterrupt:
            if not self._answered:
                raise
        finally:
            if collecting:
                gc.enable()
        done, model = self._answered, self._ledger.model
        due_ns = self._plan.due_ns[:done] + self._start_ns
        return Replay(
            model=model.name,
            budget_us=model.budget_us if model.HasField("budget_us") else None,
            rows=self._plan.order[:done],
            signals=self._signals[:done].reshape(done, *model.signal_shape),
            due_s=self._plan.due_ns[:done] / 1e9,
            round_trip_us=(self._answered_ns[:done] - due_ns) / 1e3,
            tick_latency_us=self._latency_ns[:done] / 1e3,
            lateness_us=(self._sent_ns[:done] - due_ns) / 1e3,
            versions=dict(self._versions),
            events=dict(self._events),
        )

    def _stream(self) -> str | None:
        """Goes on over one stream. Returns why it broke, or None when every tick is answered."""
        ended, before = Event(), self._answered
        open_stream = self._link.channels[self._session.address].stream_stream(
            STREAM, None, lambda message: (perf_counter_ns(), message)
        )
        call = open_stream(self._send(ended))
        self._heard_s, self._failure = monotonic(), "it ended the stream"
        reader = Thread(target=self._read, args=(call, ended), daemon=True)
        reader.start()
        reason = None
        try:
            while not ended.wait(self._timeout_s / 4):
                if self._ledger.in_flight and monotonic() - self._heard_s > self._timeout_s:
                    reason = f"silent for {self._timeout_s:g} s"
                    break
        finally:
            with self._lock:
                ended.set()
            call.cancel()
            reader.join()
        if self._answered > before or not self._events["failovers"]:
            self._lost_s = monotonic()
        return None if self._answered == len(self._plan.order) else reason or self._failure

    def _send(self, ended: Event) -> Iterator[bytes]:
        """Runs in gRPC's thread, which sends each message as it is yielded."""
        ledger, due_ns, pacer = self._ledger, self._plan.due_ns, Pacer()
        tick = -1  # the first round only repeats what a lost stream left unanswered
        while True:
            messages: list[bytes] = []
            with self._lock:
                if ended.is_set():
                    return
                if not ledger.in_flight:
                    self._heard_s = monotonic()
                if tick >= 0:
                    ledger.unsent.extend(self._upcoming)
                    self._upcoming, self._sent, self._sent_ns[tick] = [], tick + 1, perf_counter_ns()
                ledger.flush(messages.append)
            yield from messages
            with self._lock:
                if ended.is_set() or (tick := self._sent) == len(due_ns):
                    return
                moment_ns = self._start_ns + int(due_ns[tick])
                self._upcoming = self._upcoming or self._requests(tick, self._epoch_ns + moment_ns)
            if (early_ns := moment_ns - perf_counter_ns() - _LONG_WAIT_NS) > 0 and ended.wait(early_ns / 1e9):
                return
            pacer.wait(moment_ns)

    def _requests(self, tick: int, send_time_ns: int) -> list[Request]:
        plan, ledger = self._plan, self._ledger
        row, (symbol, start, _) = int(plan.order[tick]), plan.runs[plan.run_of[tick]]
        if plan.calls == "window":
            steps = [(pb.ACTION_WINDOW, plan.rows[row + 1 - ledger.model.window : row + 1])]
        else:
            steps = [(pb.ACTION_PUSH, plan.rows[row])]
            if row == start:  # the run before a trading break, or in another file, must not feed this one
                steps.insert(0, (pb.ACTION_RESET, plan.rows[:0]))
        return [ledger.request(action, symbol, rows, row - start + 1, 0, send_time_ns, inf) for action, rows in steps]

    def _read(self, call: Any, ended: Event) -> None:
        try:
            for now_ns, message in call:
                self._heard_s = monotonic()
                request = self._ledger.receive(message)
                if request and request.action != pb.ACTION_RESET:
                    self._record(request.reply, now_ns)
                    if self._answered == len(self._plan.order):
                        return
        except grpc.RpcError as error:
            self._failure = cause(error)
        except ReplicaError as error:
            self._failure = str(error)
        finally:
            ended.set()

    def _record(self, reply: Any, now_ns: int) -> None:
        tick = self._answered
        self._answered_ns[tick], self._latency_ns[tick] = now_ns, reply.latency_ns
        if reply.status == pb.STATUS_OK:
            self._signals[tick] = signal_of(reply)
            self._versions[reply.version] += 1
        elif reply.status == pb.STATUS_WARMING_UP:
            self._events["warming_up"] += 1
        else:
            self._events[f"error_{reply.error.reason}"] += 1
        if reply.out_of_range:
            self._events["out_of_range"] += 1
        self._answered = tick + 1
