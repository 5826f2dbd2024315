"""Where one round trip's time goes. Outer parts are differences between servers; inner ones are timed calls."""

from collections.abc import Callable
from time import perf_counter_ns

import numpy as np

from benchmarks.peers import load
from benchmarks.peers.cases import CYCLE, Case
from benchmarks.peers.servers import Servers, tick_messages
from ticktrim.client.pacing import poisson_s
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.runtimes import Runtimes
from ticktrim.runtime.sender_clock import SenderClock
from ticktrim.server.signals import TickConversation
from ticktrim.wire.codec import PackedTick

RATE_HZ = 1000
BLOCK = 25


def measure(case: Case, scale: float) -> dict[str, float]:
    """Medians in µs, which add up to the round trip that the C++ client sees."""
    messages, lead = tick_messages(case.windows), case.windows.shape[1]
    due_s = poisson_s(lead + round(700 * scale), RATE_HZ)
    with Servers() as servers:
        ours = servers.ticktrim(case.model, messages)
        ours.pause()
        echo = servers.compiled_echo(messages)
        rounds = []
        for _ in range(3):
            with echo.running():
                echoed_us, _ = load.compiled(echo.calls, due_s)
            with ours.running():
                rounds.append([echoed_us, load.compiled(ours.calls, due_s)[0]])
    echoed, compiled = np.median(np.array(rounds)[:, :, lead:], axis=(0, 2))
    inner = _handler_us(case, messages, scale)
    return {
        "a polling grpc++ echo: the client, loopback TCP both ways, and compiled gRPC": echoed,
        **inner,
        "the rest: the transport's Python, catch-up, and noise": compiled - echoed - sum(inner.values()),
    }


def _handler_us(case: Case, messages: list[bytes], scale: float) -> dict[str, float]:
    """The server's own code, called here with a pause and the catch-up between ticks."""
    runtime = Runtime(warmed(case.model.read_bytes(), case.name), Limits())
    conversation = TickConversation(Runtimes(runtime), SenderClock())
    symbol = runtime.open_symbol()
    stream = runtime.model.stream()
    rows = [window[-1].tobytes() for window in case.windows]
    steps: dict[str, Callable[[int], object]] = {
        "decode": lambda i: PackedTick.FromString(messages[i]).floats,
        "model": lambda i: stream.push_bytes(rows[i], False),
        "checked model": lambda i: runtime.push(symbol, rows[i], False, 0, 0),
        "metrics": lambda i: runtime.counters.count_answer(perf_counter_ns(), 0),
        "all": lambda i: conversation.answer(messages[i], perf_counter_ns()),
        "nothing": lambda i: None,
    }
    times_ns: dict[str, list[int]] = {name: [] for name in steps}
    lead = case.windows.shape[1]
    for start in range(0, lead + round(300 * scale), BLOCK):
        for name, step in steps.items():
            for i in range(start, start + BLOCK):
                due_ns = perf_counter_ns() + 1e9 / RATE_HZ
                while perf_counter_ns() < due_ns:  # as the server polls
                    pass
                began_ns = perf_counter_ns()
                step(i % CYCLE)
                times_ns[name].append(perf_counter_ns() - began_ns)
                stream.prepare()
                while runtime.work(0.0):
                    pass
    us = {name: float(np.median(times[lead:])) / 1e3 for name, times in times_ns.items()}
    us = {name: time_us - us["nothing"] for name, time_us in us.items()}
    return {
        "decoding": us["decode"],
        "validation: sequence, breaks and ranges; queueing the catch-up": us["checked model"] - us["model"],
        "model, with its check for finite values": us["model"],
        "metrics": us["metrics"],
        "finding the symbol, and encoding the reply": us["all"] - us["decode"] - us["checked model"] - us["metrics"],
    }
