"""What the polled transport gains: against our own on grpcio, a polling grpc++ echo, Triton and grpcio's echo."""

from queue import SimpleQueue
from time import perf_counter_ns, sleep

import grpc
import numpy as np

from benchmarks.peers.cases import Case
from benchmarks.peers.round_trips import (
    COMPILED_ECHO,
    ECHO,
    ON_GRPCIO,
    STREAM,
    TRITON,
    check_signals,
    sustained_hz,
    timed_round,
)
from benchmarks.peers.servers import Contender, Servers, tick_messages
from benchmarks.publish import table
from ticktrim import Client
from ticktrim.client.channel import open_channel
from ticktrim.client.pacing import poisson_s

MODELS = ("lstm", "deeplob")
FLOODED_MODEL = "tcn"
RATE_HZ = 1000
ROUNDS = 8  # contenders take turns, so that a noisy second does not fall on one alone
TICKS = 1250  # in a round, for each server
PYTHON_TICKS = 250
LEAD_IN_S = 0.15  # for the untimed calls

OUR_CLIENT = "`ticktrim.Client` on ticktrim"
STOCK_CLIENT = "grpcio's client on a grpcio echo"


def round_trips(case: Case, scale: float) -> dict[str, list[float]]:
    """In µs, by server or Python client."""
    messages = tick_messages(case.windows)
    with Servers() as servers:
        contenders = {
            STREAM: servers.ticktrim(case.model, messages),
            ON_GRPCIO: servers.ticktrim(case.model, messages, "grpcio"),
            TRITON: servers.triton(case.model, case.windows, case.signals.shape[1]),
            COMPILED_ECHO: servers.compiled_echo(messages),
        }
        echo = servers.plain(None, messages)
        for contender in (*contenders.values(), echo):
            contender.pause()
        times_us: dict[str, list[float]] = {name: [] for name in (*contenders, OUR_CLIENT, STOCK_CLIENT)}
        for round_number in range(ROUNDS):
            due_s = LEAD_IN_S + poisson_s(round(TICKS * scale), RATE_HZ, round_number)
            for name, contender in contenders.items():
                round_us, replies = timed_round("C++", contender, case.windows.shape[1], due_s)
                times_us[name] += round_us
                if name != COMPILED_ECHO:
                    check_signals(contender, replies, case.signals, f"{name} on {case.name}")
            times_us[OUR_CLIENT] += _our_client_us(contenders[STREAM], case, round(PYTHON_TICKS * scale))
            times_us[STOCK_CLIENT] += _stock_client_us(echo, round(PYTHON_TICKS * scale))
    return times_us


def sustained(case: Case, scale: float) -> dict[str, float]:
    """Ticks a second on one stream: the median of the rounds."""
    messages = tick_messages(case.windows)
    with Servers() as servers:
        contenders = {STREAM: servers.ticktrim(case.model, messages), ECHO: servers.plain(None, messages)}
        for contender in contenders.values():
            contender.pause()
        lead = case.windows.shape[1]
        rounds = [[sustained_hz(contender, lead, scale) for contender in contenders.values()] for _ in range(ROUNDS)]
    return dict(zip(contenders, np.median(rounds, axis=0), strict=True))


def report(times_us: dict[str, dict[str, list[float]]], rates_hz: dict[str, float]) -> str:
    def row(name: str, ours: str | None) -> list[str]:
        cells = [name]
        for times in times_us.values():
            percentiles = np.percentile(times[name], [50, 99])
            ratios = percentiles / np.percentile(times[ours], [50, 99]) if ours else []
            cells.append(" / ".join(f"{time_us:.0f}" for time_us in percentiles))
            cells.append(" / ".join(f"{ratio:.2f}×" for ratio in ratios))
        return cells

    header = ["", *(title for model in times_us for title in (f"{model}: p50 / p99 µs", "times ours"))]
    rows = [row(STREAM, None), *(row(name, STREAM) for name in (ON_GRPCIO, COMPILED_ECHO, TRITON))]
    rows += [row(OUR_CLIENT, None), row(STOCK_CLIENT, OUR_CLIENT)]
    return (
        f"{table(header, rows)}\n\nOne stream of `{FLOODED_MODEL}` sustains {rates_hz[STREAM]:,.0f} ticks/s, which is "
        f"{rates_hz[STREAM] / rates_hz[ECHO]:.1f}× the {rates_hz[ECHO]:,.0f} of a {ECHO}."
    )


def _our_client_us(ours: Contender, case: Case, count: int) -> list[float]:
    """From an array to its signal as an array."""
    with ours.running(), Client(ours.calls.address) as client:
        client.prime("XET", case.windows[-1])
        return _paced_us(lambda row: client.push("XET", row).signal, case.windows[:count, -1])


def _stock_client_us(echo: Contender, count: int) -> list[float]:
    """From prepared bytes to bytes."""
    with echo.running(), open_channel(grpc, echo.calls.address, None) as channel:
        outbox: SimpleQueue[bytes | None] = SimpleQueue()
        replies = channel.stream_stream(echo.calls.method)(iter(outbox.get, None))

        def call(message: bytes) -> bytes:
            outbox.put(message)
            return next(replies)

        call(b"")  # connects
        times_us = _paced_us(call, echo.calls.messages[:count])
        outbox.put(None)
    return times_us


def _paced_us(call, arguments) -> list[float]:
    times_us = []
    for argument in arguments:
        sleep(1 / RATE_HZ)
        began_ns = perf_counter_ns()
        call(argument)
        times_us.append((perf_counter_ns() - began_ns) / 1e3)
    return times_us
