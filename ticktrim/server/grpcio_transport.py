"""The portable transport, on grpcio's asyncio server.

grpcio reads its sockets on threads of its own and does not say when. So here a message counts as received when it
reaches its handler, and tick latency leaves out the wait before that.
"""

import asyncio
import threading
from dataclasses import replace
from functools import partial
from time import perf_counter_ns
from typing import NoReturn
from weakref import WeakValueDictionary

import grpc
from grpc.aio import EOF, InternalError, ServicerContext

from ticktrim.errors import InputError
from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.sequences import Connection
from ticktrim.server.certificates import Certificates
from ticktrim.server.listen import Address
from ticktrim.server.methods import Bidirectional, Conversation, Method, Subscription, Unary
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.server.transport import (
    KEEPALIVE_S,
    SPARE_CALLS,
    STOP_GRACE_S,
    WINDOW_BYTES,
    Services,
    conversing,
    counted_status,
)
from ticktrim.system.cores import never_preempt
from ticktrim.wire.framing import StatusError

_KEEPALIVE_MS = round(KEEPALIVE_S * 1000)
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # by default, grpcio shares a busy port without a word
    # A fixed flow-control window bounds what a flooding client can park here, and saves the pings.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
    # Find clients that vanished without a word, and let clients look for us as often as they like.
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", _KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", _KEEPALIVE_MS),  # without it, grpcio waits a minute for the answer
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.enable_channelz", 0),
]


class GrpcioTransport:
    """A `Transport`."""

    description = "grpcio; tick latency counts from the handler, and leaves out the wait before it"

    def __init__(self, serving: ServingLoop) -> None:
        self._serving = serving
        self._servers: list[grpc.aio.Server] = []
        self._connections: WeakValueDictionary[str, Connection] = WeakValueDictionary()  # by peer

    def listen(self, addresses: list[Address], tls: Certificates | None, services: Services) -> list[Address]:
        limits = self._serving.runtime.limits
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
        self._servers.append(server)
        return [_bind(server, address, tls) for address in addresses]

    async def start(self) -> None:
        await asyncio.gather(*(server.start() for server in self._servers))

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(STOP_GRACE_S) for server in self._servers))

    def _handler(self, method: Method) -> grpc.RpcMethodHandler:
        if isinstance(method, Unary):
            return grpc.unary_unary_rpc_method_handler(partial(self._serve_unary, method))
        if isinstance(method, Subscription):
            return grpc.unary_stream_rpc_method_handler(partial(self._serve_subscription, method))
        return grpc.stream_stream_rpc_method_handler(partial(self._serve_stream, method))

    def _connection(self, context: ServicerContext) -> Connection:
        """grpcio names a call's peer, but does not say when it leaves."""
        return self._connections.setdefault(context.peer(), Connection(sees_close=False))

    async def _serve_unary(self, method: Unary, message: bytes, context: ServicerContext) -> bytes:
        try:
            reply = method.answer(message, perf_counter_ns(), self._connection(context))
            if not isinstance(reply, bytes):
                reply = await reply
        except (Refusal, StatusError) as error:
            await self._abort(context, error)
        background = self._serving.background
        background.pause()
        context.add_done_callback(lambda _: background.resume())
        return reply

    async def _serve_subscription(self, method: Subscription, message: bytes, context: ServicerContext) -> None:
        try:
            async for reply in method.follow(message):
                await context.write(reply)
        except (Refusal, StatusError) as error:
            await self._abort(context, error)

    async def _serve_stream(self, method: Bidirectional, _: object, context: ServicerContext) -> None:
        try:
            with conversing(self._serving, method, self._connection(context)) as conversation:
                await self._answer_all(conversation, context)
        except (Refusal, StatusError) as error:
            await self._abort(context, error)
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

    async def _abort(self, context: ServicerContext, error: Refusal | StatusError) -> NoReturn:
        await context.abort(counted_status(self._serving, error).status, str(error))
        raise AssertionError("abort returned")


def _bind(server: grpc.aio.Server, address: Address, tls: Certificates | None) -> Address:
    try:
        if tls:
            port = server.add_secure_port(str(address), _credentials(tls))
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise InputError(f"cannot listen on {address}: choose another address") from None
    return address if address.port is None else replace(address, port=port)


def _credentials(tls: Certificates) -> grpc.ServerCredentials:
    """grpcio asks for the configuration on one of its own threads, before each handshake."""

    def configuration() -> grpc.ServerCertificateConfiguration:
        certificate, key, client_ca = tls.current().pem
        return grpc.ssl_server_certificate_configuration([(key, certificate)], client_ca)

    _, _, client_ca = tls.current().pem
    return grpc.dynamic_ssl_server_credentials(configuration(), configuration, client_ca is not None)
