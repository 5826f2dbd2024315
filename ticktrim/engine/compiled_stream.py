"""Streams that the compiled step serves."""

from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from ticktrim.arrays import as_array, as_numbers
from ticktrim.engine.checks import SignalError
from ticktrim.engine.kernels.bindings import bindings
from ticktrim.engine.kernels.tables import MAX_BEHIND, Progress, Status
from ticktrim.engine.program import Program, Scratch, State, ThreadScratch
from ticktrim.engine.stream import Stream
from ticktrim.engine.window import BoundSession

_LONGEST_SLICE_US = 1e15  # more than any catch-up takes, and still an int64 in nanoseconds
_LONGEST_SLICE_NS = int(_LONGEST_SLICE_US * 1000)

# Looking up an enum's member would add several percent to an answer.
_ANSWERED = Status.ANSWERED.value
_PROGRESS = {progress.value: progress for progress in Progress}


class CompiledStream(Stream):
    """One symbol's state, and the calls of the step on it.

    `push` and `prepare` run without Python's lock, so streams of one model can run on several threads at once.
    `push_bytes` and `work`, which a server calls, keep the lock: see `Bindings`.
    """

    def __init__(self, program: Program, scratch: ThreadScratch) -> None:
        state = State(program)
        self._step = bindings()
        self.program = program
        self._state = state
        self._ring = state.ticks
        self._missing = program.signature.missing
        self._work_scratch = scratch
        self._push_scratch: Scratch = scratch

        # What an answer needs, each one lookup away.
        self._program_address = program.address
        self._state_address = state.address
        self._push_array = self._step.push_array
        self._push_bytes = self._step.push_bytes_with_gil
        self._signal = state.signal
        self._has_float32_signal = state.signal.size > 0 and state.signal.dtype == np.float32
        # A memoryview, since with cold caches fetching numpy's code takes as long as an answer.
        self._seen = state.counters["seen"].reshape(1).data
        self.reset()

    @property
    def seen(self) -> int:
        return self._seen[0]

    def push(self, tick: Any) -> ndarray | None:
        status = self._push_array(self._program_address, self._push_scratch.address, self._state_address, tick)
        if status == _ANSWERED:
            return self._signal.copy()
        if status == Status.REFUSED:
            status = self._push_converted(tick)
        if status == Status.OVERFLOWED:
            raise SignalError
        return self._signal.copy() if status == _ANSWERED else None

    def _push_converted(self, tick: Any) -> int:
        """For a tick that the step would not take as it is: a list, say, or one that is not finite."""
        shape = self._ring.shape[1:]
        # The step knows only numpy's own float64 object, and an array from a pickle has a copy of it.
        numbers = np.ascontiguousarray(as_array(tick, shape, "the tick"), np.float64).view(np.float64)
        status = self._push_array(self._program_address, self._push_scratch.address, self._state_address, numbers)
        if status == Status.REFUSED:
            as_numbers(tick, self._ring.dtype, shape, "the tick", self._missing)  # raises, and names the column
        return status

    def push_bytes(self, tick: bytes, doubles: bool) -> bytes | None:
        if self._has_float32_signal:
            push = self._push_bytes
            outcome = push(self._program_address, self._push_scratch.address, self._state_address, tick, doubles)
            if type(outcome) is bytes:
                return outcome
            if outcome == Status.OVERFLOWED:
                raise SignalError
            if outcome == Status.WARMING_UP:
                return None
        return super().push_bytes(tick, doubles)  # converts the signal, or says what is wrong with the tick

    def push_many(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        """For checked rows: each one's signal or NaNs, and `seen` as it was at that signal, or 0."""
        rows = np.ascontiguousarray(rows, self._ring.dtype)
        signals = np.full((len(rows), *self._signal.shape), np.nan, self._signal.dtype)
        seen = np.zeros(len(rows), np.int64)
        blocks = (self._program_address, self._push_scratch.address, self._state_address)
        self._step.push_many(*blocks, rows.ctypes.data, len(rows), signals.ctypes.data, seen.ctypes.data)
        return signals, seen

    def prepare(self) -> None:
        self._step.work(self._program_address, self._work_scratch.address, self._state_address, _LONGEST_SLICE_NS)

    def work(self, slice_us: float) -> Progress:
        budget_ns = int(slice_us * 1000) if 0 <= slice_us < _LONGEST_SLICE_US else _LONGEST_SLICE_NS
        scratch = self._work_scratch
        progress = self._step.work_with_gil(self._program_address, scratch.address, self._state_address, budget_ns)
        return _PROGRESS[progress]

    @property
    def behind(self) -> int:
        return self.seen - int(self._state.counters["oldest"])

    def enter(self, tick: Any) -> None:
        ring = self._ring
        counters = self._state.counters
        ring[self.seen % len(ring)] = as_numbers(tick, ring.dtype, ring.shape[1:], "the tick", self._missing)
        seen = self._seen[0] = self.seen + 1
        counters["first_answer"] = max(seen, len(ring) - 1)
        oldest = int(counters["oldest"])
        if oldest < seen - len(ring):  # it has left the window, so no answer needs the rest of its work
            counters["done"][oldest % MAX_BEHIND] = 0
            counters["oldest"] = oldest + 1

    def _drop_catch_up(self) -> None:
        self._state.counters["levels"] = 1

    def reset(self) -> None:
        self._step.reset(self._program_address, self._state_address)

    def _start_from(self, rows: ndarray) -> None:
        rows = np.ascontiguousarray(rows)
        blocks = (self._program_address, self._work_scratch.address, self._state_address)
        self._step.prime(*blocks, rows.ctypes.data, len(rows), rows.dtype == np.float64)


class WindowedRest(BoundSession):
    """The layers that cannot stream, in onnxruntime. It reads their inputs in place, from its own `scratch`."""

    def __init__(self, model: bytes, program: Program, output: str) -> None:
        self.copy = partial(WindowedRest, model, program, output)  # makes one that shares nothing with this
        self.scratch = Scratch(program)
        inputs = {f"in:{name}": place.view(self.scratch.memory) for name, place in program.prefix_values.items()}
        super().__init__(model, inputs, f"out:{output}", program.signature.signal_shape)


class PrefixStream(CompiledStream):
    """The step computes the model's first layers, and onnxruntime the rest, for one stream at a time."""

    def __init__(self, program: Program, scratch: ThreadScratch, rest: WindowedRest) -> None:
        super().__init__(program, scratch)
        self._rest = rest
        self._push_scratch = rest.scratch

    def unshared(self) -> "PrefixStream":
        """A new stream that never waits for the model's others. It holds a session of its own."""
        return PrefixStream(self.program, self._work_scratch, self._rest.copy())

    def push(self, tick: Any) -> ndarray | None:
        with self._rest.lock:
            is_warming_up = super().push(tick) is None
            return None if is_warming_up else self._rest.signal()
