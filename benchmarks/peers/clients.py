"""ticktrim's Python clients against the generated stubs used directly, on one server."""

import asyncio
from queue import SimpleQueue
from time import perf_counter_ns, sleep

import grpc
import numpy as np

from benchmarks.peers.cases import Case
from benchmarks.peers.servers import Servers
from testkit.signals_pb2_grpc import SignalServiceStub
from ticktrim import AsyncClient, Client
from ticktrim.wire.signals_pb2 import Tick

BLOCK = 16  # the two take turns by blocks of calls
SKIP = 100  # calls that fill the window


def measure(case: Case, scale: float) -> dict[str, tuple[list[float], list[float]]]:
    """For each kind of client, µs from an array to its signal as an array: through the stubs, and through ours."""
    rows, blocks = case.windows[:, -1], max(round(160 * scale), 12)
    with Servers() as servers:
        address = servers.ticktrim(case.model, []).calls.address
        return {"Client": _blocking(address, rows, blocks), "AsyncClient": asyncio.run(_asyncio(address, rows, blocks))}


def _blocking(address: str, rows: np.ndarray, blocks: int) -> tuple[list[float], list[float]]:
    with grpc.insecure_channel(address) as channel, Client(address) as client:
        outbox: SimpleQueue[Tick | None] = SimpleQueue()
        replies = SignalServiceStub(channel).Stream(iter(outbox.get, None))

        def stubs(row: np.ndarray) -> np.ndarray:
            outbox.put(Tick(symbol="XET", floats=row.tolist()))
            return np.array(next(replies).signal, np.float32)

        times_us: tuple[list[float], list[float]] = [], []
        for _ in range(blocks):
            for call, times in zip((stubs, lambda row: client.push("XET", row).signal), times_us, strict=True):
                for row in rows[:BLOCK]:
                    sleep(0.001)
                    began_ns = perf_counter_ns()
                    call(row)
                    times.append((perf_counter_ns() - began_ns) / 1e3)
        outbox.put(None)
    return times_us[0][SKIP:], times_us[1][SKIP:]


async def _asyncio(address: str, rows: np.ndarray, blocks: int) -> tuple[list[float], list[float]]:
    async with grpc.aio.insecure_channel(address) as channel, AsyncClient(address) as client:
        stream = SignalServiceStub(channel).Stream()

        async def stubs(row: np.ndarray) -> np.ndarray:
            await stream.write(Tick(symbol="XET", floats=row.tolist()))
            return np.array((await stream.read()).signal, np.float32)

        async def ours(row: np.ndarray) -> np.ndarray | None:
            return (await client.push("XET", row)).signal

        times_us: tuple[list[float], list[float]] = [], []
        for _ in range(blocks):
            for call, times in zip((stubs, ours), times_us, strict=True):
                for row in rows[:BLOCK]:
                    await asyncio.sleep(0.001)
                    began_ns = perf_counter_ns()
                    await call(row)
                    times.append((perf_counter_ns() - began_ns) / 1e3)
    return times_us[0][SKIP:], times_us[1][SKIP:]
