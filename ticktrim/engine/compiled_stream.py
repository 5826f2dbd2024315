"""Streams that the compiled step serves."""

from typing import Any

import numpy as np
from numpy import ndarray

from ticktrim.arrays import as_array, as_numbers
from ticktrim.engine.checks import SignalError
from ticktrim.engine.kernels.step import entry_point
from ticktrim.engine.kernels.tables import INBOX, OVERFLOWED, PUSH, PUSH_DOUBLES, REFUSED, STATE, WARMING_UP
from ticktrim.engine.planner.memory import aligned_zeros
from ticktrim.engine.planner.plan import Plan
from ticktrim.engine.stream import Progress, Stream
from ticktrim.engine.window import BoundSession

_FOREVER_NS = 2**60


class SteppedStream(Stream):
    """The step holds Python's global lock while it runs, so streams may share a plan's scratch space."""

    def __init__(self, plan: Plan) -> None:
        signature, memory = plan.signature, aligned_zeros(plan.state_bytes)
        self._plan, self._step, self._address = plan, entry_point(), memory.ctypes.data
        self._dtype, self._shape = np.dtype(signature.dtype), (signature.features,)
        self._state = memory[: STATE.itemsize].view(STATE)[0]
        self._state["plan"], self._state["levels"] = plan.memory.ctypes.data, plan.levels
        self._seen = memory[:8].data.cast("q")  # quicker to read than the record
        ticks = memory[INBOX:][: (1 + signature.window) * plan.tick_size]
        rows = ticks.view(self._dtype).reshape(1 + signature.window, -1)[:, : signature.features]
        self._inbox, self._ring = rows[0], rows[1:]
        self._doubles = ndarray(self._shape, np.float64, memory, INBOX + len(ticks))
        offset, dtype = plan.signal or (0, None)
        self._signal = ndarray(signature.signal_shape, dtype, memory, offset) if plan.signal else np.empty(0)
        # For `push_bytes`, by `doubles`. With cold caches, fetching numpy's code takes as long as an answer.
        self._inboxes = [box.data.cast("B") for box in (self._inbox, self._doubles)]
        self._outbox = memory[offset:][: self._signal.nbytes].data
        sizes = (self._inbox.nbytes if self._dtype == np.float32 else -1, self._doubles.nbytes)
        self._direct_sizes = sizes if self._signal.dtype == np.float32 else (-1, -1)
        self._restart(0)

    @property
    def seen(self) -> int:
        return self._seen[0]

    def push(self, tick: Any) -> ndarray | None:
        if type(tick) is ndarray and tick.dtype is self._dtype and tick.shape == self._shape:
            self._inbox[...] = tick
            status = self._step(self._address, PUSH)
        else:
            self._doubles[...] = as_array(tick, self._shape, "the tick")
            status = self._step(self._address, PUSH_DOUBLES)
        if not status:
            return self._signal.copy()
        if status == OVERFLOWED:
            raise SignalError
        if status == REFUSED:
            as_numbers(tick, self._dtype, self._shape, "the tick")  # raises, and names the column
        return None

    def push_bytes(self, tick: bytes, doubles: bool) -> bytes | None:
        if len(tick) == self._direct_sizes[doubles]:
            self._inboxes[doubles][:] = tick
            status = self._step(self._address, PUSH_DOUBLES if doubles else PUSH)
            if not status:
                return self._outbox.tobytes()
            if status == OVERFLOWED:
                raise SignalError
            if status == WARMING_UP:
                return None
        return super().push_bytes(tick, doubles)  # converts, or says what is wrong with the tick

    def prepare(self) -> None:
        self._step(self._address, _FOREVER_NS)

    def work(self, slice_us: float) -> Progress:
        slack = self._step(self._address, int(slice_us * 1000) if 0 <= slice_us < 1e9 else _FOREVER_NS)
        return Progress(min(slack, 1))

    @property
    def behind(self) -> int:
        return int(self._state["seen"] - self._state["oldest"])

    def answer_only(self) -> None:
        self.prepare()
        self._state["levels"] = 1

    def _restart(self, seen: int) -> None:
        # The rings need no clearing: no answer reads a column from before its window.
        state = self._state
        state["seen"], state["oldest"], state["done"] = seen, 0, 0
        state["first_answer"] = max(seen, len(self._ring) - 1)


class PrefixStream(SteppedStream):
    """The step computes the model's first layers, and onnxruntime the rest from the plan's `values`."""

    def __init__(self, plan: Plan, rest: BoundSession) -> None:
        super().__init__(plan)
        self._rest = rest

    def push(self, tick: Any) -> ndarray | None:
        with self._rest.lock:
            return None if super().push(tick) is None else self._rest.signal()
