"""The ordinary server in a child process, serving whichever model is being timed. No model reaches the disk."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ticktrim.engine.model import Model
from ticktrim.errors import TicktrimError
from ticktrim.runtime.limits import Limits
from ticktrim.server.listen import Address, Endpoints
from ticktrim.server.run import Options, ServedModel, serve
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.system.process import Child

_LIMITS = Limits(message_bytes=2**31 - 1, state_bytes=2**40)  # so that no model is too large to time
_WIDE_RANGE = 1e30  # ticks are checked against ranges as in service, and none is flagged
_LONGEST_TEMPORARY_PATH = 70  # a socket's whole path has about 100 bytes at most


class TimedServer:
    """This process's end. Each request is answered by the seconds that the serving thread has worked so far."""

    def __init__(self, child: Child, first: Model) -> None:
        self._connection = child.connection
        self._loaded = {first.version}
        self._address: str | None = None

    @property
    def address(self) -> str:
        """Waits until the server answers, so that its start can overlap other work."""
        if self._address is None:
            self._address = self._receive()
        return self._address

    def serve(self, model: Model) -> None:
        """Returns once `model` answers. Earlier models stay loaded, so going back to one is quick."""
        self._ask((model.version, None if model.version in self._loaded else model.onnx))
        self._loaded.add(model.version)

    def busy_s(self) -> float:
        """How long the serving thread has worked so far."""
        return self._ask(None)

    def _ask(self, request: tuple[str, bytes | None] | None) -> float:
        _ = self.address  # the first thing that the child sends
        with suppress(ConnectionError):  # then there is no answer either
            self._connection.send(request)
        return self._receive()

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise TicktrimError("the server that times the models has stopped: see its message above") from None


@contextmanager
def timed_server(first: Model, calibration: np.ndarray | None = None) -> Iterator[TimedServer]:
    """The server listens in a private folder. Both end with this process, however that ends.

    It checks each model on the `calibration` windows, so that it runs them as a bundle's server would.
    """
    with Child(_serve_on_request, first.onnx, calibration) as child:
        yield TimedServer(child, first)


def _serve_on_request(connection: Connection, first: bytes, calibration: np.ndarray | None) -> None:
    parent = None if len(tempfile.gettempdir()) < _LONGEST_TEMPORARY_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ticktrim-", dir=parent) as folder:
        options = Options(Endpoints(grpc=(Address(f"{folder}/grpc", None),), metrics=None), _LIMITS)
        served = ServedModel(first, "candidate", _Requests(connection, calibration), calibration=calibration)
        serve([served], options, lambda ready: connection.send(ready.addresses[0]))


class _Requests:
    """The child's end: a supervisor that does what the parent asks."""

    def __init__(self, connection: Connection, calibration: np.ndarray | None) -> None:
        self._connection = connection
        self._calibration = calibration

    async def start(self, serving: ServingLoop, addresses: tuple[str, ...]) -> list[str]:
        self._serving = serving
        features = serving.runtime.model.signature.features
        serving.runtime.set_ranges([-_WIDE_RANGE] * features, [_WIDE_RANGE] * features)
        return []

    async def run(self) -> None:
        serving = self._serving
        runtime = serving.runtime
        models = {runtime.model.version: runtime.model}
        while True:
            if request := await asyncio.to_thread(self._connection.recv):
                version, onnx = request
                if onnx is not None:
                    models[version] = await serving.load(onnx, self._calibration)
                if models[version] is not runtime.model:
                    await serving.swap(models[version])
            self._connection.send(time.thread_time() - runtime.counters.spun_s)

    def describe(self) -> None:
        return None
