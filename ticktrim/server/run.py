"""A server from start to exit."""

import asyncio
import logging
import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import Info

from ticktrim.bundle.store import read_bundle
from ticktrim.control.loop import Control, Settings
from ticktrim.errors import InputError
from ticktrim.graph.session import denormals_off
from ticktrim.graph.source import read_model
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.scheduler import Scheduler
from ticktrim.server import inference
from ticktrim.server.exporter import export
from ticktrim.server.listen import Address, Endpoints
from ticktrim.server.signals import signal_service
from ticktrim.system import host
from ticktrim.wire import codec

QUIET_S = 0.5  # on SIGTERM, everything received has been answered once nothing comes for this long
GRACE_S = 5.0  # and a client that goes on sending, or does not read, is cut off after this long
SPARE_CALLS = 1000  # unary calls and health watchers, beside the streams


@dataclass(frozen=True)
class Options:
    path: Path
    doors: Endpoints
    limits: Limits
    budget_us: float | None
    reprune: Literal["auto", "ladder", "off"]
    prometheus: str | None
    state: Path | None
    cpu: int | None
    stay_hot: bool
    slice_us: float


def serve(options: Options) -> None:
    """Returns after SIGTERM or SIGINT."""
    options.doors.check()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("ticktrim").setLevel(logging.INFO)
    cores = host.share_cores(options.cpu)
    host.become_serving_thread(cores)
    with denormals_off():
        uvloop.run(_serve(options, cores))


async def _serve(options: Options, cores: host.Cores) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(4, "helper", host.become_helper_thread, (cores,)))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    credentials = options.doors.tls.credentials() if options.doors.tls else None
    core, control = _load(options, cores)
    server, checks = await grpc_server(core)
    addresses = [_bind(server, address, credentials) for address in options.doors.grpc]
    lines = [f"listening on {address}" for address in addresses]
    if control:
        lines += await control.start(core, tuple(map(str, addresses)))
    servers = [server]
    if options.doors.health:
        servers.append(grpc.aio.server(options=[("grpc.so_reuseport", 0)], maximum_concurrent_rpcs=SPARE_CALLS))
        health_pb2_grpc.add_HealthServicer_to_server(checks, servers[1])
        lines.append(f"health on {_bind(servers[1], options.doors.health, None)}")
    if options.doors.metrics:
        _, url = await asyncio.to_thread(export, core.registry, options.doors.metrics, options.doors.metrics_tls)
        lines.append(f"metrics on {url}")
    host.take_over_garbage_collection()
    await asyncio.gather(*(server.start() for server in servers))
    tasks = [asyncio.create_task(work) for work in (stop.wait(), core.heartbeat())]
    try:
        if control:
            tasks.append(asyncio.create_task(control.run()))
        print(f"serving {core.name} {core.model.version}: {core.model.streaming}", *lines, sep="\n")
        print("ready", flush=True)
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await checks.enter_graceful_shutdown()
        await _drain(core)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.gather(*(server.stop(0.1) for server in servers))


def _load(options: Options, cores: host.Cores) -> tuple[Runtime, Control | None]:
    bundle = read_bundle(options.path) if options.path.is_dir() else None
    if bundle is None and (options.prometheus or options.state):
        raise InputError("--prometheus and --state need a bundle: serve one that compress wrote, or drop them")
    replica = secrets.token_hex(6)
    control = None
    if bundle:
        settings = Settings(
            path=options.path,
            address=str(options.doors.grpc[0]),
            reprune=options.reprune,
            prometheus=options.prometheus,
            state=options.state,
            budget_us=options.budget_us,
            replica=replica,
            cores=cores,
        )
        control = Control(bundle, settings)
        model = warmed(control.first_model, bundle.name)
    else:
        model = warmed(read_model(options.path), options.path.stem)
    core = Runtime(model, options.limits, Scheduler(options.slice_us), options.stay_hot)
    Info("ticktrim_replica", "This process.", registry=core.registry).info({"replica": replica})
    if options.budget_us:
        core.set_budget(options.budget_us)
    return core, control


async def grpc_server(core: Runtime) -> tuple[grpc.aio.Server, health.aio.HealthServicer]:
    threads = set(threading.enumerate())
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", core.limits.message_bytes),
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
        ],
        maximum_concurrent_rpcs=core.limits.streams + SPARE_CALLS,
    )
    for relay in set(threading.enumerate()) - threads:
        host.never_preempt(relay)
    services = {codec.SERVICE: signal_service(core), inference.SERVICE: inference.Inference(core).handlers()}
    checks = health.aio.HealthServicer()
    for name, handlers in services.items():
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([codec.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server, checks


def _bind(server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None) -> Address:
    try:
        target = str(address)
        port = server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)
    except RuntimeError:
        raise InputError(f"cannot listen on {address}: choose another address") from None
    return address if address.port is None else replace(address, port=port)


async def _drain(core: Runtime) -> None:
    core.draining = True
    deadline_s, messages = time.monotonic() + GRACE_S, -1
    while (core.writing or (core.streams and messages != core.metrics.messages)) and time.monotonic() < deadline_s:
        messages = core.metrics.messages
        await asyncio.sleep(QUIET_S)
