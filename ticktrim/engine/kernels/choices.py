"""Kernels whose output is a copy of whichever numbers their first operand picks."""

import math

from ticktrim.engine.kernels.call import Call, op_kernel
from ticktrim.engine.kernels.rows import precisions
from ticktrim.engine.kernels.simd import INT, Code
from ticktrim.engine.kernels.tables import VECTOR_BYTES, whole_vectors


@op_kernel
def choose(code: Code, call: Call) -> None:
    """output = segment 0 where first is not 0, and segment 1 elsewhere. A NaN that is not chosen leaves no trace."""
    for kind, itemsize in precisions(code, call.is_float64):
        for row in call.each_row():
            for at in code.range(call.channels * itemsize, VECTOR_BYTES):
                holds = code.load(kind, row.first(), at).differs(0.0)
                chosen = holds.where(code.load(kind, row.segment(0), at), code.load(kind, row.segment(1), at))
                code.store(chosen, row.output(), at)


@op_kernel
def lookup(code: Code, call: Call) -> None:
    """output = the row of the weights whose number is first[0]. As in ONNX, a negative one counts from the end.

    An id that has no row gives NaN, so that its window gets no signal.
    """
    for kind, itemsize in precisions(code, call.is_float64):
        pitch = whole_vectors(call.channels * itemsize)
        count = call.weight_rows.convert("sitofp", kind.element)
        for row in call.each_row():
            given = code.load(kind.element, row.first())
            number = (given < 0.0).where(given + count, given)
            has_row = (number > -1.0) & (number < count)
            source = call.weights + has_row.where(number, 0.0).convert("fptosi", INT) * pitch
            for at in code.range(pitch, VECTOR_BYTES):
                code.store(has_row.where(code.load(kind, source, at), math.nan), row.output(), at)
