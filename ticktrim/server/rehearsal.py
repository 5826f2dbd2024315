"""The server as `compress` runs it, in a child process, to time candidate models exactly as they will be served.

Each line on stdin is an ONNX file's path, to be served at `unix:PATH.socket`, or is empty. Either is answered
by a line with the seconds that the serving thread has worked so far. The process ends when stdin does.
"""

import asyncio
import sys
import time
from pathlib import Path

import uvloop

from ticktrim.engine.scheduler import Scheduler
from ticktrim.graph.runtime import denormals_off
from ticktrim.server import host
from ticktrim.server.core import Core, warmed
from ticktrim.server.limits import Limits
from ticktrim.server.run import grpc_server

_LIMITS = Limits(message_bytes=2**31 - 1, streams=16, symbols=16, state_bytes=2**40, sequence_idle_s=60)


async def _rehearse() -> None:
    servers = []
    cores: list[Core] = []
    while line := await asyncio.to_thread(sys.stdin.readline):
        if path := line.rstrip("\n"):
            model = warmed(Path(path).read_bytes(), "candidate")
            core = Core(model, _LIMITS, Scheduler())
            core.set_ranges([-1e30] * model.signature.features, [1e30] * model.signature.features)
            server, _ = await grpc_server(core)
            server.add_insecure_port(f"unix:{path}.socket")
            await server.start()
            servers.append(server)
            cores.append(core)
            host.take_over_garbage_collection()
        print(time.thread_time() - sum(core.metrics.spun_s for core in cores), flush=True)
    await asyncio.gather(*(server.stop(None) for server in servers))


if __name__ == "__main__":
    host.become_serving_thread(host.share_cores(None))
    with denormals_off():
        uvloop.run(_rehearse())
