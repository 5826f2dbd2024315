"""The server as `compress` runs it, in a child process, to time candidate models exactly as they will be served.

It first prints a private folder. Each message on stdin is a line with a size and then an ONNX model of that size,
to be served at `unix:FOLDER/VERSION`, or has size 0. Either is answered by a line with the seconds that the serving
thread has worked so far. The process ends when stdin does, even by kill -9, and no model ever reaches the disk.
"""

import asyncio
import os
import sys
import tempfile
import time
from contextlib import suppress

import uvloop

from ticktrim.graph.session import denormals_off
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.scheduler import Scheduler
from ticktrim.server.run import grpc_server
from ticktrim.system import host

_LIMITS = Limits(message_bytes=2**31 - 1, streams=16, symbols=16, state_bytes=2**40, sequence_idle_s=60)


def _receive() -> bytes | None:
    size = int(sys.stdin.buffer.readline() or -1)
    onnx = sys.stdin.buffer.read(max(size, 0))
    return onnx if len(onnx) == size else None


def _answer(line: object) -> None:
    with suppress(BrokenPipeError):  # the parent is gone, as the next read will find
        os.write(sys.stdout.fileno(), os.fsencode(f"{line}\n"))


async def _rehearse(folder: str) -> None:
    servers = []
    cores: list[Runtime] = []
    _answer(folder)
    while (onnx := await asyncio.to_thread(_receive)) is not None:
        if onnx:
            model = warmed(onnx, "candidate")
            core = Runtime(model, _LIMITS, Scheduler())
            core.set_ranges([-1e30] * model.signature.features, [1e30] * model.signature.features)
            server, _ = await grpc_server(core)
            server.add_insecure_port(f"unix:{folder}/{model.version}")
            await server.start()
            servers.append(server)
            cores.append(core)
            host.take_over_garbage_collection()
        _answer(time.thread_time() - sum(core.metrics.spun_s for core in cores))
    await asyncio.gather(*(server.stop(None) for server in servers))


if __name__ == "__main__":
    host.become_serving_thread(host.share_cores(None))
    short = None if len(tempfile.gettempdir()) < 70 else "/tmp"  # a socket's path has about 100 bytes at most
    with tempfile.TemporaryDirectory(prefix="ticktrim-", dir=short) as sockets, denormals_off():
        uvloop.run(_rehearse(sockets))
