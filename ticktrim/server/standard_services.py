"""gRPC's standard health and reflection services, as methods that either transport can serve."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ticktrim.runtime.sequences import Connection
from ticktrim.server.methods import Bidirectional, Methods, Subscription, Unary
from ticktrim.wire.framing import StatusError

HEALTH = health.SERVICE_NAME
REFLECTION = reflection.SERVICE_NAME
_WHOLE_SERVER = ""  # as a service's name
_Response = health_pb2.HealthCheckResponse


class Health:
    """The named services, and the server as a whole, are serving until `fail` is called."""

    def __init__(self, services: Iterable[str]) -> None:
        self._services = {_WHOLE_SERVER, *services}
        self._failed = asyncio.Event()
        self.methods: Methods = {"Check": Unary(self._check), "Watch": Subscription(self._watch)}

    def fail(self) -> None:
        self._failed.set()

    def _status(self, message: bytes) -> int:
        if _parsed(health_pb2.HealthCheckRequest, message).service not in self._services:
            return _Response.SERVICE_UNKNOWN
        return _Response.NOT_SERVING if self._failed.is_set() else _Response.SERVING

    def _check(self, message: bytes, _received_ns: int, _connection: Connection) -> bytes:
        status = self._status(message)
        if status == _Response.SERVICE_UNKNOWN:
            raise StatusError(StatusCode.NOT_FOUND, "there is no such service: ask for one by its full name, or none")
        return _Response(status=status).SerializeToString()

    async def _watch(self, message: bytes) -> AsyncIterator[bytes]:
        first = self._status(message)
        yield _Response(status=first).SerializeToString()
        await self._failed.wait()
        if (last := self._status(message)) != first:
            yield _Response(status=last).SerializeToString()
        await asyncio.Future()  # a watch ends only with its client or the server


def reflection_methods(services: Iterable[str]) -> Methods:
    servicer = reflection.ReflectionServicer([*services, HEALTH, REFLECTION])
    return {"ServerReflectionInfo": Bidirectional(lambda _: _Reflecting(servicer), carries_ticks=False)}


class _Reflecting:
    """A conversation with gRPC's own reflection servicer."""

    def __init__(self, servicer: reflection.ReflectionServicer) -> None:
        self._servicer = servicer

    def answer(self, message: bytes, received_ns: int) -> bytes:
        request = _parsed(reflection_pb2.ServerReflectionRequest, message)
        return next(self._servicer.ServerReflectionInfo([request], None)).SerializeToString()

    def close(self) -> None:
        pass


def _parsed(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise StatusError(StatusCode.INVALID_ARGUMENT, f"the bytes are not a whole {kind.__name__}") from None
