"""Streams that the compiled step serves."""

from typing import Any

import numpy as np
from numpy import ndarray

from ticktrim.engine.checks import SignalError, as_numbers
from ticktrim.engine.kernels.step import entry_point
from ticktrim.engine.kernels.tables import INBOX, OVERFLOWED, PUSH, REFUSED, STATE
from ticktrim.engine.planner.plan import Plan, aligned_zeros
from ticktrim.engine.stream import Stream
from ticktrim.engine.window import BoundSession

_FOREVER_NS = 2**60


class SteppedStream(Stream):
    """The step holds Python's global lock while it runs, so streams may share a plan's scratch space."""

    def __init__(self, plan: Plan) -> None:
        signature = plan.signature
        self._plan, self._step = plan, entry_point()
        self._dtype, self._shape = np.dtype(signature.dtype), (signature.features,)
        memory = aligned_zeros(plan.state_bytes)
        memory[:] = 0  # so that no tick waits for a fresh page
        self._address = memory.ctypes.data
        self._state = memory[: STATE.itemsize].view(STATE)[0]
        self._state["plan"], self._state["levels"] = plan.memory.ctypes.data, plan.levels
        self._seen = memory[STATE.fields["seen"][1] :][:8].data.cast("q")  # type: ignore[index]
        rows = memory[INBOX:][: (1 + signature.window) * plan.tick_size].view(self._dtype)
        rows = rows.reshape(1 + signature.window, -1)[:, : signature.features]
        self._inbox, self._ring = rows[0], rows[1:]
        if plan.outbox:
            self._signal = ndarray(signature.signal_shape, plan.signal_dtype, memory, plan.outbox)
        self._restart(0)

    @property
    def seen(self) -> int:
        return self._seen[0]

    def push(self, tick: Any) -> ndarray | None:
        if type(tick) is not ndarray or tick.dtype is not self._dtype or tick.shape != self._shape:
            tick = as_numbers(tick, self._dtype, self._shape, "the tick")
        self._inbox[...] = tick
        status = self._step(self._address, PUSH)
        return self._unanswered(status) if status else self._signal.copy()

    def _unanswered(self, status: int) -> Any:
        if status == OVERFLOWED:
            raise SignalError
        if status == REFUSED:
            as_numbers(self._inbox, self._dtype, self._shape, "the tick")  # raises, and names the column

    def prepare(self) -> None:
        self._step(self._address, _FOREVER_NS)

    def work(self, slice_us: float) -> int:
        return self._step(self._address, int(min(slice_us * 1000, _FOREVER_NS)))

    @property
    def behind(self) -> int:
        return int(self._state["seen"] - self._state["oldest"])

    def _restart(self, seen: int) -> None:
        # The rings need no clearing: no answer reads a column from before its window.
        state = self._state
        state["seen"], state["oldest"], state["done"] = seen, 0, 0
        state["first_answer"] = max(seen, len(self._ring) - 1)

    def answer_only(self) -> None:
        super().answer_only()
        self._state["levels"] = 1


class PrefixStream(SteppedStream):
    """The step computes the model's first layers, and onnxruntime the rest from the plan's `values`."""

    def __init__(self, plan: Plan, rest: BoundSession) -> None:
        super().__init__(plan)
        self._rest = rest

    def push(self, tick: Any) -> ndarray | None:
        if type(tick) is not ndarray or tick.dtype is not self._dtype or tick.shape != self._shape:
            tick = as_numbers(tick, self._dtype, self._shape, "the tick")
        self._inbox[...] = tick
        with self._rest.lock:
            status = self._step(self._address, PUSH)
            return self._unanswered(status) if status else self._rest.signal()
