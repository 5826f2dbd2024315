"""A runtime on an event loop: what the transports, the services and the control loop share."""

import asyncio
import gc
import random
from time import monotonic
from typing import Self

import numpy as np

from ticktrim.engine.model import Model
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.runtimes import Runtimes
from ticktrim.server.background import BackgroundWork
from ticktrim.server.calls import OpenCalls
from ticktrim.server.metrics import new_registry
from ticktrim.server.warming import CacheWarmer
from ticktrim.system import garbage
from ticktrim.wire import codec

HEARTBEAT_S = 0.05


class ServingLoop:
    """One model's place on the event loop. Make it and use it there."""

    def __init__(self, runtime: Runtime, replica: str, stay_hot: bool = False, beside: Self | None = None) -> None:
        """`replica` tells its metrics from others' in Prometheus.

        A server's further models go `beside` its first, and share that one's calls, background work and heartbeat.
        """
        self.runtime = runtime
        if beside is None:
            self.runtimes: Runtimes = Runtimes(runtime)
            self.calls: OpenCalls = OpenCalls(self.runtimes)
            warmer = CacheWarmer(self._touch, self.runtimes, asyncio.get_running_loop().call_later)
            self.background: BackgroundWork = BackgroundWork(self.runtimes, warmer, stay_hot)
        else:
            self.runtimes = beside.runtimes
            self.runtimes.all.append(runtime)
            self.calls = beside.calls
            self.background = beside.background
        self._swapping = asyncio.Lock()
        self.registry = new_registry(runtime, self.calls, replica)
        self._made_up_tick = codec.encode_tick("A", 1, np.zeros(runtime.model.signature.features), 1, 1)

    async def load(self, model: bytes, calibration: np.ndarray | None = None) -> Model:
        """Builds and warms a model on a helper thread."""
        return await asyncio.to_thread(warmed, model, self.runtime.name, calibration)

    async def swap(self, model: Model) -> None:
        """Returns once the warmed `model` answers and the old one's streams are freed."""
        async with self._swapping:
            await self._swap(model)

    async def renew_streams(self, model: Model) -> None:
        """Gives every symbol a new stream of `model`, if that is still in service."""
        async with self._swapping:
            if model is self.runtime.model:
                await self._swap(model)

    async def _swap(self, model: Model) -> None:
        result = self.runtime.begin_swap(model)
        self.background.resume()
        await asyncio.wrap_future(result)
        while self.runtime.swapping:
            await asyncio.sleep(0)
            self.runtime.work(0.0)
        gc.collect()  # loading leaves cycles that hold whole weight arrays

    async def heartbeat(self) -> None:
        """Measures the loop, feeds the recordings and collects garbage, for ever, and always between ticks."""
        second_began_s = monotonic()
        while True:
            # Whole milliseconds, as timers keep them; uneven, so as not to keep step with a periodic load.
            pause_s = round(HEARTBEAT_S * random.uniform(0.5, 1.5), 3)
            due_s = monotonic() + pause_s
            await asyncio.sleep(pause_s)
            lag_ns = max(0, round((monotonic() - due_s) * 1e9))
            ends_second = due_s >= second_began_s + 1
            if ends_second:
                second_began_s = due_s
            for runtime in self.runtimes.all:
                runtime.counters.lag.observe(lag_ns)
                if ends_second:
                    runtime.counters.close_second()
                if runtime.recorder:
                    runtime.recorder.flush()
            garbage.collect_if_due()
            self.background.resume()  # in case the last reply is stuck with a client that does not read

    def _touch(self) -> None:
        codec.PackedTick.FromString(self._made_up_tick)
        for runtime in self.runtimes.all:
            runtime.touch()
