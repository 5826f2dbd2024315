"""Comparing a sample of live streamed signals with onnxruntime's.

The check at load can only try the ticks that it has. This one meets the ticks that the market really sends.
"""

import asyncio
import logging
import time
from collections import deque
from statistics import median

import numpy as np
from prometheus_client import Counter

from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.graph.agreement import Reference, nudged
from ticktrim.server.serving_loop import ServingLoop

log = logging.getLogger("ticktrim")

PERIOD_S = 1.0
LONGEST_PERIOD_S = 60.0
# Of a core, which a client may share: well under the 1% that would show in its p99. A slow model is checked less often.
MOST_SHARE = 0.001
_SIZES_KEPT = 32
# A fallback costs many times the latency, so a rare, unlucky rounding must not set it off. A wrong step is far larger.
_FLOAT_LENIENCY = 10
_INT8_LENIENCY = 2


class SpotCheck:
    """On a difference, the model's streams run the whole window in onnxruntime from then on."""

    def __init__(self, serving: ServingLoop) -> None:
        self._serving = serving
        self._sizes: deque[float] = deque(maxlen=_SIZES_KEPT)  # of recent signals
        self._cost_s = 0.0  # the CPU time of the last check
        self._checks = Counter(
            "ticktrim_spot_checks",
            "Streamed signals compared with onnxruntime's.",
            ["result"],
            registry=serving.registry,
        )
        for result in ("same", "different"):
            self._checks.labels(result)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(max(PERIOD_S, self._cost_s / MOST_SHARE), LONGEST_PERIOD_S))
            await self.check()

    async def check(self) -> None:
        """Checks the newest streamed signal, if there is a new one."""
        sample = self._serving.runtime.sample_answer()
        if sample is None:
            return
        window, signal, model = sample
        if model.streaming.fallback or model.signature.carried:  # no window gives a running state's signal exactly
            return
        difference = await asyncio.to_thread(self._difference, model, window, np.frombuffer(signal, np.float32))
        self._checks.labels("different" if difference else "same").inc()
        if difference:
            log.error("%s %s now runs the whole window for each tick: %s", model.name, model.version, difference)
            model.distrust_step(difference)
            await self._serving.renew_streams(model)

    def _difference(self, model: Model, window: np.ndarray, streamed: np.ndarray) -> str | None:
        began_s = time.thread_time()
        try:
            true = model.predict_aside(window).ravel()
            if not np.isfinite(true).all():
                return None  # there is no truth to compare with
            self._sizes.append(float(np.abs(true).max()))
            error = np.abs(streamed - true).max()
            if error <= self._allowed_error(model, Reference.of([true], [true])):
                return None
            # Only now is it worth a second run, to learn how much this window magnifies rounding.
            reference = Reference.of([true], [model.predict_aside(nudged(window))])
            if not reference.is_finite.all() or error <= self._allowed_error(model, reference):
                return None
            return f"a live signal was {error:.2g} away from onnxruntime's"
        except SignalError:
            return None
        finally:
            self._cost_s = time.thread_time() - began_s

    def _allowed_error(self, model: Model, reference: Reference) -> float:
        int8 = model.streaming.int8
        leniency = _INT8_LENIENCY if int8 else _FLOAT_LENIENCY
        return leniency * float(reference.allowed_errors(int8=int8, usual_size=median(self._sizes))[0])
