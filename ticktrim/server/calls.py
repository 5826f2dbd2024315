"""The life of a gRPC call, whatever its protocol: admission, one reply per message, and refusal."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from grpc.aio import EOF, InternalError, ServicerContext

from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.runtime import Runtime


async def refuse(core: Runtime, context: ServicerContext, refusal: Refusal) -> NoReturn:
    core.metrics.errors[refusal.reason] += 1
    await context.abort(refusal.status, str(refusal))
    raise AssertionError("abort returned")


async def serve_stream(
    core: Runtime, context: ServicerContext, answer: Callable[[bytes], bytes | Awaitable[bytes]]
) -> None:
    """Reads the next message only when the last reply has left, so a client that floods, or never reads,
    is held back by flow control and takes one turn at a time with the others."""
    if core.draining:
        await refuse(core, context, Refusal("shutting_down", "the server is shutting down: use another"))
    if core.streams >= core.limits.streams:
        message = f"the server has its limit of {core.streams} streams open: close one, or raise --max-streams"
        await refuse(core, context, Refusal("limit", message))
    read, write, idle = context.read, context.write, core.idle
    core.streams += 1
    try:
        while (message := await read()) is not EOF:
            reply = answer(message)
            if type(reply) is not bytes:
                reply = await reply  # type: ignore[misc]
            idle.replying = True
            core.writing += 1
            try:
                await write(reply)
            finally:
                core.writing -= 1
            idle.resume()
    except InternalError:
        pass  # the client left while its reply was on the way
    finally:
        core.streams -= 1
