"""Every server against both clients, on one model."""

from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.peers import load
from benchmarks.peers.cases import CYCLE, SPEEDUPS, Case, require_same, stock_signals
from benchmarks.peers.in_process import onnxruntime_us
from benchmarks.peers.servers import INFERENCE, Contender, Servers, tick_messages, window_messages
from ticktrim.client.pacing import poisson_s

TRITON, MLSERVER, PLAIN = PEERS = ("Triton", "MLServer", "grpcio + onnxruntime")
WINDOW, STREAM = "ticktrim, window calls", "ticktrim, stream calls"
COMPRESSED = {"window": "ticktrim, window calls, compressed", "stream": "ticktrim, stream calls, compressed"}
ECHO = "bare grpcio echo"
ON_GRPCIO = "ticktrim, `--transport grpcio`"
COMPILED_ECHO = "polling grpc++ echo"

# With the C++ client; the Python client gets 60% of it. Slow models need longer to show their tails.
SECONDS = {"deeplob": 6, "lstm": 5, "LSTM A": 4, "LSTM B": 7, "transformer": 2}
ROUNDS = 4  # contenders take turns, so that a noisy second does not fall on one alone
IN_FLIGHT = 64


@dataclass
class Figures:
    sustained_hz: float
    fidelity: float | None = None  # of a compressed model
    memory_mb: float = 0
    times_us: dict[str, list[float]] = field(default_factory=lambda: {client: [] for client in load.CLIENTS})

    def percentile(self, client: str, percent: float) -> float:
        return float(np.percentile(self.times_us[client], percent))


@dataclass(frozen=True)
class Results:
    rate_hz: float
    figures: dict[str, Figures]
    native_floor_us: float  # Triton's empty call plus onnxruntime's time


def measure(case: Case, scale: float) -> Results:
    windows, lead = case.windows, case.windows.shape[1]
    expected = dict.fromkeys([*PEERS, WINDOW, STREAM], case.signals)
    fidelities = {}
    with Servers() as servers:
        ours = servers.ticktrim(case.model, tick_messages(windows))
        contenders = {
            TRITON: servers.triton(case.model, windows, case.signals.shape[1]),
            MLSERVER: servers.mlserver(case.model, windows),
            PLAIN: servers.plain(case.model, [window.tobytes() for window in windows]),
            WINDOW: replace(ours, calls=replace(ours.calls, messages=window_messages(windows))),
            STREAM: ours,
        }
        if (case.name, "stream") in SPEEDUPS:
            for kind, name in COMPRESSED.items():
                bundle, fidelities[name] = case.bundle(kind)
                contenders[name] = servers.ticktrim(
                    bundle, contenders[WINDOW if kind == "window" else STREAM].calls.messages
                )
                expected[name] = stock_signals(bundle / "model.onnx", windows)
            contenders[ECHO] = servers.plain(None, ours.calls.messages)

        for contender in contenders.values():
            contender.pause()
        figures = {
            name: Figures(sustained_hz(it, lead, scale), fidelities.get(name)) for name, it in contenders.items()
        }
        rate_hz = min(1000, round(min(it.sustained_hz for it in figures.values()) / 2, -1))
        for round_number in range(ROUNDS):
            for client in load.CLIENTS:
                seconds = SECONDS[case.name] * scale * (1 if client == "C++" else 0.6) / ROUNDS
                due_s = poisson_s(max(round(rate_hz * seconds), 10), rate_hz, round_number)
                for name, contender in contenders.items():
                    # Untimed calls come first: enough to fill a stream's window, or a few to warm the others.
                    untimed = lead if name in (STREAM, COMPRESSED["stream"]) else 10
                    start_s = 0.03 + 1.5 * untimed / figures[name].sustained_hz
                    times_us, replies = timed_round(client, contender, untimed, start_s + due_s)
                    figures[name].times_us[client] += times_us
                    if name != ECHO:
                        check_signals(contender, replies, expected[name], f"{name} on {case.name}", name in fidelities)
        for name, contender in contenders.items():
            figures[name].memory_mb = contender.memory_mb()
        empty = load.Calls(contenders[TRITON].calls.address, INFERENCE + "ServerLive", [b""], unary=True)
        with contenders[TRITON].running():
            empty_us = float(np.median(load.compiled(empty, poisson_s(round(rate_hz), rate_hz))[0]))
    return Results(rate_hz, figures, empty_us + onnxruntime_us(case))


def timed_round(client: str, contender: Contender, untimed: int, due_s: np.ndarray) -> tuple[list[float], list[bytes]]:
    """Round trips in µs, and replies. The `untimed` messages before the cycle's start are sent first, all at once."""
    cycle = contender.calls.messages
    calls = replace(contender.calls, messages=cycle[-untimed:] + cycle[:-untimed])
    with contender.running():
        times_us, replies = load.CLIENTS[client](calls, np.concatenate([np.zeros(untimed), due_s]))
    return times_us[untimed:].tolist(), replies[untimed:]


def check_signals(contender: Contender, replies: list[bytes], cycle: np.ndarray, who: str, int8: bool = False) -> None:
    signals = np.array([np.frombuffer(contender.signal(reply), np.float32) for reply in replies])
    require_same(signals, cycle[np.arange(len(replies)) % CYCLE], who, int8)


def sustained_hz(contender: Contender, lead: int, scale: float) -> float:
    """Replies a second while the client always has IN_FLIGHT calls outstanding."""

    def burst(count: int) -> float:
        answered_us, _ = load.compiled(contender.calls, np.zeros(lead + count), IN_FLIGHT)
        return count / (answered_us[-1] - answered_us[lead - 1]) * 1e6

    # Long enough that work put off until after a reply cannot hide.
    with contender.running():
        return burst(max(round(burst(lead) * scale), 4 * lead))
