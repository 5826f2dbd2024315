"""What one would write with no serving framework: grpcio around onnxruntime. With no model, a bare echo.

python -m benchmarks.peers.plain PORT [MODEL]
"""

import gc
import sys

import grpc
import numpy as np
import uvloop

from benchmarks.peers.runtime import Runtime

METHOD = "/plain.Plain/Stream"


async def serve(port, model=None):
    run = model and Runtime(model)

    async def stream(_, context):
        while (message := await context.read()) is not grpc.aio.EOF:
            await context.write(run(np.frombuffer(message, np.float32)).tobytes() if run else message)

    methods = {"Stream": grpc.stream_stream_rpc_method_handler(stream)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("plain.Plain", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    gc.freeze()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))  # quicker than asyncio's own loop, and than grpcio's threaded server
