"""A server from start to exit."""

import asyncio
import secrets
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import uvloop

from ticktrim.bundle.manifest import TransportName
from ticktrim.engine.stream import SLICE_US
from ticktrim.graph.session import denormals_off
from ticktrim.runtime.limits import MB, Limits
from ticktrim.runtime.recording.recorder import Recorder
from ticktrim.runtime.recording.records import Destination
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.server import inference
from ticktrim.server.certificates import Certificates
from ticktrim.server.exporter import export
from ticktrim.server.grpcio_transport import GrpcioTransport
from ticktrim.server.listen import Endpoints
from ticktrim.server.metrics import joined
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.server.signals import signal_methods
from ticktrim.server.spot_check import SpotCheck
from ticktrim.server.standard_services import HEALTH, REFLECTION, Health, reflection_methods
from ticktrim.server.transport import Transport, choose_transport
from ticktrim.system import garbage
from ticktrim.system.cores import Cores, become_helper_thread, become_serving_thread, share_cores
from ticktrim.tick_rules import BREAK_S
from ticktrim.wire import codec
from ticktrim.wire import signals_pb2 as pb

HELPER_THREADS = 4


@dataclass(frozen=True)
class Options:
    """How a server runs, whatever it serves."""

    endpoints: Endpoints
    limits: Limits = field(default_factory=Limits)
    cores: Cores = field(default_factory=lambda: share_cores(None))
    budget_us: float | None = None
    stay_hot: bool = False
    transport: TransportName = field(default_factory=lambda: choose_transport("auto"))
    slice_us: float = SLICE_US
    break_s: float | None = BREAK_S  # for a model that states none
    replica: str = field(default_factory=lambda: secrets.token_hex(6))  # tells this process from others in Prometheus


@dataclass(frozen=True)
class Ready:
    """What a server says once it answers."""

    addresses: Sequence[str]  # of its gRPC services
    lines: Sequence[str]  # for the operator


class Supervisor(Protocol):
    """Decides which model is in service: the control loop, or `compress` while it times its candidates."""

    async def start(self, serving: ServingLoop, addresses: tuple[str, ...]) -> list[str]:
        """Called before the first tick. Returns lines for the operator."""

    async def run(self) -> None:
        """Runs beside the ticks. The server stops when this returns."""

    def describe(self) -> pb.Control | None:
        """Its part of the answer to `Describe`."""


@dataclass(frozen=True)
class ServedModel:
    """One of a server's models, as it starts."""

    onnx: bytes
    name: str
    supervisor: Supervisor | None = None
    recording: Destination | None = None
    replica: str | None = None  # in place of the options' own, so that each model has one
    calibration: np.ndarray | None = None  # real windows, to check it on


def serve(models: Sequence[ServedModel], options: Options, announce: Callable[[Ready], None]) -> None:
    """Returns after SIGTERM or SIGINT."""
    become_serving_thread(options.cores)
    with denormals_off(), ExitStack() as recorders:
        uvloop.run(_serve(models, options, announce, recorders))


async def _new_runtime(served: ServedModel, options: Options, recorders: ExitStack) -> Runtime:
    model = warmed(served.onnx, served.name, served.calibration)
    recorder = None
    if served.recording:  # from a helper thread, so that its child does not start on the serving core
        recorder = await asyncio.to_thread(Recorder, served.recording, model.signature, options.cores)
        recorders.callback(recorder.close)
    runtime = Runtime(model, options.limits, options.slice_us, break_s=options.break_s, recorder=recorder)
    if options.budget_us:
        runtime.set_budget(options.budget_us)
    return runtime


def _model_lines(served: ServedModel, runtime: Runtime) -> list[str]:
    model = runtime.model
    lines = [f"serving {served.name} {model.version}: {model.streaming}"]
    if not model.signature.meaning.break_s:
        pause = f"a pause of over {runtime.break_s:g} s between event times" if runtime.break_s else "no pause"
        lines.append(f"{served.name} states no trading break: {pause} restarts a window (--break)")
    if served.recording:
        lines.append(f"recording in {served.recording.folder}, at most {served.recording.most_bytes // MB:,} MB")
    return lines


async def _serve(
    models: Sequence[ServedModel], options: Options, announce: Callable[[Ready], None], recorders: ExitStack
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(HELPER_THREADS, "helper", become_helper_thread, (options.cores,)))
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    lines = []
    loops: dict[str, ServingLoop] = {}
    for served in models:
        runtime = await _new_runtime(served, options, recorders)
        first = loops.get(models[0].name)
        loops[served.name] = ServingLoop(runtime, served.replica or options.replica, options.stay_hot, beside=first)
        lines += _model_lines(served, runtime)
    serving = loops[models[0].name]
    supervisors = {served.name: served.supervisor for served in models if served.supervisor}
    services = {
        codec.SERVICE: signal_methods(
            serving, lambda name: supervisors[name].describe() if name in supervisors else None
        ),
        inference.SERVICE: inference.inference_methods(serving),
    }
    health = Health(services)
    services |= {HEALTH: health.methods, REFLECTION: reflection_methods([codec.SERVICE])}
    transport = _new_transport(serving, options)

    endpoints = options.endpoints
    certificates = Certificates(endpoints.tls, "h2") if endpoints.tls else None
    addresses = tuple(map(str, transport.listen(list(endpoints.grpc), certificates, services)))
    lines.append(f"transport: {transport.description}")
    lines += [f"listening on {address}" for address in addresses]
    for name, supervisor in supervisors.items():
        lines += await supervisor.start(loops[name], addresses)
    if endpoints.health:
        (for_probes,) = transport.listen([endpoints.health], None, {HEALTH: health.methods})
        lines.append(f"health on {for_probes}")
    if endpoints.metrics:
        registry = joined({name: each.registry for name, each in loops.items()})
        _, url = await asyncio.to_thread(export, registry, endpoints.metrics, endpoints.metrics_tls)
        lines.append(f"metrics on {url}")
    garbage.take_over_collection()
    await transport.start()

    work = [stop.wait(), serving.heartbeat(), *(supervisor.run() for supervisor in supervisors.values())]
    work += [SpotCheck(each).run() for each in loops.values()]
    tasks = [asyncio.create_task(each) for each in work]
    try:
        announce(Ready(addresses, lines))
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        health.fail()
        await serving.calls.drain()
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await transport.stop()


def _new_transport(serving: ServingLoop, options: Options) -> Transport:
    if options.transport == "grpcio":
        return GrpcioTransport(serving)
    from ticktrim.server.polled.transport import PolledTransport  # it imports what only Linux has

    return PolledTransport(serving, options.cores, options.stay_hot)
