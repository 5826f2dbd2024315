"""The two clients that every server meets: load.cc, and grpcio's. Both send prepared bytes, open-loop."""

import gc
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter_ns

import grpc
import numpy as np

from ticktrim.client.channel import open_channel
from ticktrim.client.pacing import Pacer

BUILD = Path(__file__).parents[2] / "build"
_TIMEOUT_S = 120


@dataclass(frozen=True)
class Calls:
    address: str
    method: str
    messages: list[bytes]  # sent in a cycle
    unary: bool = False


def compiled(calls: Calls, due_s: np.ndarray, in_flight: int = 1 << 30) -> tuple[np.ndarray, list[bytes]]:
    """Each call's round trip in µs from when it was due, and its reply."""
    number, messages = struct.Struct("q").pack, calls.messages[: len(due_s)]
    plan = [number(len(due_s)), (due_s * 1e9).astype(np.int64).tobytes(), number(len(messages))]
    plan += [number(len(message)) + message for message in messages]
    kind = "unary" if calls.unary else "stream"
    command = [BUILD / "peers" / "load", calls.address, calls.method, kind, str(in_flight)]
    with TemporaryFile() as file:  # a pipe takes seconds over the largest windows
        file.writelines(plan)
        file.seek(0)
        result = subprocess.check_output(command, stdin=file, timeout=_TIMEOUT_S)
    times_ns, replies, place = [], [], 0
    while place < len(result):
        time_ns, size = struct.unpack_from("qq", result, place)
        place += 16 + size
        times_ns.append(time_ns)
        replies.append(result[place - size : place])
    return np.array(times_ns) / 1e3, replies


def python(calls: Calls, due_s: np.ndarray) -> tuple[np.ndarray, list[bytes]]:
    """As `compiled`, paced and timed in the way of `ticktrim replay`."""
    with open_channel(grpc, calls.address, None) as channel:
        due_ns = ((due_s * 1e9).astype(np.int64) + perf_counter_ns() + 50_000_000).tolist()

        def paced():
            pacer = Pacer()
            for i, moment_ns in enumerate(due_ns):
                pacer.wait(moment_ns)
                yield calls.messages[i % len(calls.messages)]

        stream = channel.stream_stream(calls.method, None, lambda reply: (perf_counter_ns(), reply))
        gc.disable()
        try:
            answered_ns, replies = zip(*stream(paced(), _TIMEOUT_S), strict=True)
        finally:
            gc.enable()
    return (np.array(answered_ns) - due_ns) / 1e3, list(replies)


CLIENTS = {"C++": compiled, "Python": python}
