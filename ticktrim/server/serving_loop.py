"""A runtime on an event loop: what the transports, the services and the control loop share."""

import asyncio
import gc
import random
from time import monotonic

import numpy as np

from ticktrim.engine.model import Model
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.server.background import BackgroundWork
from ticktrim.server.calls import OpenCalls
from ticktrim.server.metrics import new_registry
from ticktrim.server.warming import CacheWarmer
from ticktrim.system import garbage
from ticktrim.wire import codec

HEARTBEAT_S = 0.05


class ServingLoop:
    """Make it and use it on the event loop."""

    def __init__(self, runtime: Runtime, replica: str, stay_hot: bool = False) -> None:
        """`replica` tells this process from others in Prometheus."""
        self.runtime = runtime
        self.calls = OpenCalls(runtime)
        self.registry = new_registry(runtime, self.calls, replica)
        warmer = CacheWarmer(self._touch, runtime.counters, asyncio.get_running_loop().call_later)
        self.background = BackgroundWork(runtime, warmer, stay_hot)
        self._made_up_tick = codec.encode_tick("A", 1, np.zeros(runtime.model.signature.features), 1, 1)

    async def load(self, model: bytes) -> Model:
        """Builds and warms a model on a helper thread."""
        return await asyncio.to_thread(warmed, model, self.runtime.name)

    async def swap(self, model: Model) -> None:
        """Returns once the warmed `model` answers and the old one's streams are freed."""
        result = self.runtime.begin_swap(model)
        self.background.resume()
        await asyncio.wrap_future(result)
        while self.runtime.swapping:
            await asyncio.sleep(0)
            self.runtime.work(0.0)
        gc.collect()  # loading leaves cycles that hold whole weight arrays

    async def heartbeat(self) -> None:
        """Measures the loop and collects garbage, for ever, and always between ticks."""
        counters = self.runtime.counters
        second_began_s = monotonic()
        while True:
            # Whole milliseconds, as timers keep them; uneven, so as not to keep step with a periodic load.
            pause_s = round(HEARTBEAT_S * random.uniform(0.5, 1.5), 3)
            due_s = monotonic() + pause_s
            await asyncio.sleep(pause_s)
            counters.lag.observe(max(0, round((monotonic() - due_s) * 1e9)))
            if due_s >= second_began_s + 1:
                second_began_s = due_s
                counters.close_second()
            garbage.collect_if_due()
            self.background.resume()  # in case the last reply is stuck with a client that does not read

    def _touch(self) -> None:
        codec.PackedTick.FromString(self._made_up_tick)
        self.runtime.touch()
