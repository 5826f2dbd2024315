"""The transport on grpcio's asyncio server, with gRPC's standard health and reflection services."""

import asyncio
import threading
from dataclasses import replace
from functools import partial
from time import perf_counter_ns
from typing import NoReturn
from weakref import WeakValueDictionary

import grpc
from grpc.aio import EOF, InternalError, ServicerContext
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ticktrim.errors import InputError
from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.sequences import Connection
from ticktrim.server.listen import Address, ServerTls
from ticktrim.server.methods import STATUSES, Bidirectional, Conversation, Methods, Unary
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.system.cores import never_preempt
from ticktrim.wire import codec

SPARE_CALLS = 1000  # unary calls and health watchers, beside the streams
STOP_GRACE_S = 0.1

_OWN_PORT = ("grpc.so_reuseport", 0)  # by default, grpcio shares a busy port without a word
_OPTIONS = [
    _OWN_PORT,
    # A fixed flow-control window bounds what a flooding client can park here, and saves the pings.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 * 1024),
    # Find clients that vanished without a word, and let clients look for us as often as they like.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.enable_channelz", 0),
]


class GrpcioTransport:
    """Call `listen` for each address, then `start`."""

    def __init__(self, serving: ServingLoop, services: dict[str, Methods]) -> None:
        self._serving = serving
        self._service_names = list(services)
        self._connections: WeakValueDictionary[str, Connection] = WeakValueDictionary()  # by peer
        self._health = health.aio.HealthServicer()
        limits = serving.runtime.limits
        threads = set(threading.enumerate())
        server = grpc.aio.server(
            options=[*_OPTIONS, ("grpc.max_receive_message_length", limits.message_bytes)],
            maximum_concurrent_rpcs=limits.streams + SPARE_CALLS,
        )
        for relay in set(threading.enumerate()) - threads:
            never_preempt(relay)
        for service, methods in services.items():
            handlers = {name: self._handler(method) for name, method in methods.items()}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([codec.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        self._servers = [server]

    def listen(self, address: Address, tls: ServerTls | None) -> Address:
        """Returns the address with the port that it got."""
        return _bind(self._servers[0], address, tls)

    def listen_for_health(self, address: Address) -> Address:
        """In plaintext, for health checks alone."""
        server = grpc.aio.server(options=[_OWN_PORT], maximum_concurrent_rpcs=SPARE_CALLS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._servers.append(server)
        return _bind(server, address, None)

    async def start(self) -> None:
        for service in self._service_names:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        await asyncio.gather(*(server.start() for server in self._servers))

    async def fail_health_checks(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(STOP_GRACE_S) for server in self._servers))

    def _handler(self, method: Unary | Bidirectional) -> grpc.RpcMethodHandler:
        if isinstance(method, Unary):
            return grpc.unary_unary_rpc_method_handler(partial(self._serve_unary, method))
        return grpc.stream_stream_rpc_method_handler(partial(self._serve_stream, method))

    def _connection(self, context: ServicerContext) -> Connection:
        """grpcio names a call's peer, but does not say when it leaves."""
        return self._connections.setdefault(context.peer(), Connection(sees_close=False))

    async def _serve_unary(self, method: Unary, message: bytes, context: ServicerContext) -> bytes:
        try:
            reply = method.answer(message, perf_counter_ns(), self._connection(context))
            if not isinstance(reply, bytes):
                reply = await reply
        except Refusal as refusal:
            await self._refuse(context, refusal)
        background = self._serving.background
        background.pause()
        context.add_done_callback(lambda _: background.resume())
        return reply

    async def _serve_stream(self, method: Bidirectional, _: object, context: ServicerContext) -> None:
        try:
            with self._serving.calls.stream():
                conversation = method.open(self._connection(context))
                try:
                    await self._answer_all(conversation, context)
                finally:
                    conversation.close()
        except Refusal as refusal:
            await self._refuse(context, refusal)
        except InternalError:
            pass  # the client left while its reply was on the way

    async def _answer_all(self, conversation: Conversation, context: ServicerContext) -> None:
        """Reads the next message only when the last reply has left.

        So a client that floods, or never reads, is held back by flow control and takes its turn with the others.
        """
        background = self._serving.background
        calls = self._serving.calls
        while (message := await context.read()) is not EOF:
            reply = conversation.answer(message, perf_counter_ns())
            if not isinstance(reply, bytes):
                reply = await reply
            background.pause()
            calls.begin_reply()
            try:
                await context.write(reply)
            finally:
                calls.end_reply()
            background.resume()

    async def _refuse(self, context: ServicerContext, refusal: Refusal) -> NoReturn:
        self._serving.runtime.counters.errors[refusal.reason] += 1
        await context.abort(STATUSES[refusal.reason], str(refusal))
        raise AssertionError("abort returned")


def _bind(server: grpc.aio.Server, address: Address, tls: ServerTls | None) -> Address:
    try:
        if tls:
            port = server.add_secure_port(str(address), _credentials(tls))
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise InputError(f"cannot listen on {address}: choose another address") from None
    return address if address.port is None else replace(address, port=port)


def _credentials(tls: ServerTls) -> grpc.ServerCredentials:
    tls.context()  # says what is wrong with the files, where gRPC would only say that it cannot bind
    return grpc.ssl_server_credentials(
        [(tls.key.read_bytes(), tls.certificate.read_bytes())],
        tls.client_ca.read_bytes() if tls.client_ca else None,
        require_client_auth=tls.client_ca is not None,
    )
