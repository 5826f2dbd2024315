"""A thin sample of the windows that clients send."""

import asyncio
from collections import deque
from collections.abc import Callable

import numpy as np

from ticktrim.control.gate import LEAST_LIVE_WINDOWS, WINDOWS
from ticktrim.runtime.runtime import Runtime

SAMPLE_S = 0.02
MOST_BYTES = 32 * 2**20  # of large windows, fewer are kept


class LiveSample:
    """The newest sampled windows, for the gate. Those that the worker has yet to see are kept apart."""

    def __init__(self, runtime: Runtime, clock: Callable[[], float]) -> None:
        self._runtime = runtime
        self._clock = clock
        signature = runtime.model.signature
        window_bytes = signature.window * signature.features * np.dtype(signature.dtype).itemsize
        kept = int(np.clip(MOST_BYTES // window_bytes, LEAST_LIVE_WINDOWS, WINDOWS))
        self.recent: deque[np.ndarray] = deque(maxlen=kept)
        self.unscored: deque[np.ndarray] = deque(maxlen=kept)
        self.unscored_since_s = 0.0  # when the oldest of those was taken

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_S)
            self.take()

    def take(self) -> None:
        if (window := self._runtime.sample_window()) is not None:
            if not self.unscored:
                self.unscored_since_s = self._clock()
            self.recent.append(window)
            self.unscored.append(window)
