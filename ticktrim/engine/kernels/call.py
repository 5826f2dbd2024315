"""What an op's kernel is given: the op's settings, and the addresses of the rows to compute."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ticktrim.engine.kernels.simd import INT, Code, Value, kernel
from ticktrim.engine.kernels.tables import OP, PROGRAM, Slot

_INT_BYTES = 8


@dataclass(frozen=True)
class Row:
    """One row's list of addresses. Each use generates a load."""

    slots: Value  # where the list is

    def output(self) -> Value:
        return self._load(Slot.OUTPUT.value)

    def first(self) -> Value:
        return self._load(Slot.FIRST.value)

    def segment(self, index: Value | int) -> Value:
        return self._load(index + Slot.SEGMENTS.value)

    def _load(self, slot: Value | int) -> Value:
        return self.slots.code.load(INT, self.slots, slot * _INT_BYTES)


class Call:
    """One op on the rows of one pass. `tables.OP` describes the fields; its offsets are addresses here."""

    def __init__(self, code: Code, program: Value, scratch: Value, op: Value, row_count: Value) -> None:
        self._code = code
        self.program = program
        self.row_count = row_count
        self.variant = code.field(OP, op, "variant")
        self.is_float64 = code.field(OP, op, "is_float64")
        self.channels = code.field(OP, op, "channels")
        self.inner = code.field(OP, op, "inner")
        self.segments = program + code.field(OP, op, "segments")
        self.weights = program + code.field(OP, op, "weights")
        self.weight_rows = code.field(OP, op, "weight_rows")
        self.scales = program + code.field(OP, op, "scales")
        self.epilogue = program + code.field(OP, op, "epilogue")
        self.epilogue_count = code.field(OP, op, "epilogue_count")
        self.nonzeros = scratch + code.field(PROGRAM, program, "scratch_nonzeros")
        self._rows = scratch + code.field(PROGRAM, program, "scratch_rows")
        self._slots = code.field(OP, op, "slots")

    def row(self, index: Value | int) -> Row:
        return Row(self._rows + index * self._slots * _INT_BYTES)

    def each_row(self) -> Iterator[Row]:
        """Generates a loop over the rows."""
        for index in self._code.range(self.row_count):
            yield self.row(index)

    def each_segment(self) -> Iterator[Value]:
        """Generates a loop over the numbers of a row's segments."""
        return self._code.range(self._slots - Slot.SEGMENTS.value)

    def weight_block(self, segment: Value) -> Value:
        """The number of the block of weights that multiplies this segment."""
        return self._code.load(INT, self.segments, segment * _INT_BYTES)


def op_kernel(body: Callable[[Code, Call], None]) -> Any:
    """Makes `body(code, call)` a kernel that numba code calls with `(program, scratch, op, row_count)`."""

    def with_call(code: Code, program: Value, scratch: Value, op: Value, row_count: Value) -> None:
        body(code, Call(code, program, scratch, op, row_count))

    with_call.__name__ = body.__name__  # names the machine code
    return kernel(with_call)
