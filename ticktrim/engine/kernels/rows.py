"""Kernels that work on one row at a time: everything but the matrix products."""

import math
import operator
from collections.abc import Callable, Iterator

from llvmlite import ir

from ticktrim.engine.kernels.functions import ELEMENTWISE, PAIRWISE, exp, sigmoid, tanh
from ticktrim.engine.kernels.simd import BYTE, DOUBLES, FLOAT, FLOATS, INT, WORD, WORDS, Code, Value, Variable, kernel
from ticktrim.engine.kernels.tables import (
    CELLS,
    FINISHES,
    FOLDS,
    QUANTIZED_HEADER,
    VECTOR_BYTES,
    whole_vectors,
)


def _addresses(code: Code, rows: Value, count: Value, slots: Value) -> Iterator[Callable[..., Value]]:
    """For each row, a function from a slot to its address."""
    for start in code.range(count * slots * 8, slots * 8):
        yield lambda slot, row=rows + start: code.load(INT, row, slot * 8)


def _precisions(code: Code, double: Value) -> Iterator[tuple[ir.VectorType, int]]:
    return code.cases(double, [(FLOATS, 4), (DOUBLES, 8)])


def _reduce(
    code: Code,
    kind: ir.VectorType,
    row: Value,
    size: Value,
    how: Callable[..., Value],
    start: float,
    term: Callable[..., Value],
) -> Value:
    """`term` of every channel of a row, combined, in every lane."""
    total = Variable(code.value(kind, start))
    for at in code.range(size, VECTOR_BYTES):
        terms = code.lanes_before(kind, size - at).where(term(code.load(kind, row, at)), start)
        total.set(how(total.get(), terms))
    return total.get().across(how)


@kernel
def fold(
    code: Code, rows: Value, count: Value, slots: Value, variant: Value, double: Value, channels: Value,
    inner: Value, segments: Value, weights: Value,
) -> None:  # fmt: skip
    """Copies, arithmetic between values, pooling, depthwise convolutions and the rare float64 product."""
    for kind, itemsize in _precisions(code, double):
        pitch = whole_vectors(channels * itemsize)
        for how in code.cases(variant, FOLDS):
            for address in _addresses(code, rows, count, slots):
                for at in code.range(pitch, VECTOR_BYTES):
                    total = Variable(code.load(kind, address(1), at))
                    for segment in code.range(slots - 2):
                        source = address(segment + 2)
                        block = weights + code.load(INT, segments, segment * 8) * inner * pitch + at
                        if how == "matrix":
                            for k in code.range(inner):
                                x = code.load(kind.element, source, k * itemsize)
                                total.set(code.load(kind, block, k * pitch).times_plus(x, total.get()))
                        elif how == "weighted":
                            total.set(code.load(kind, block).times_plus(code.load(kind, source, at), total.get()))
                        else:
                            total.set(PAIRWISE[how](total.get(), code.load(kind, source, at)))
                    code.store(total.get(), address(0), at)


def _finisher(
    code: Code, name: str, kind: ir.VectorType, row: Value, size: Value, channels: Value, parameters: Value
) -> Callable[[Value, Value], Value]:
    """The function of a vector and its offset that finishes this row."""
    numbers = [code.value(kind, code.load(kind.element, parameters, i * 64 // kind.count)) for i in range(3)]
    if name in ELEMENTWISE:
        return lambda x, _: ELEMENTWISE[name](x, *numbers)
    if name == "affine":
        shifts = parameters + whole_vectors(size)
        return lambda x, at: x * code.load(kind, parameters, at) + code.load(kind, shifts, at)
    if name == "normalize":
        length = channels.convert("sitofp", kind.element)
        mean = _reduce(code, kind, row, size, operator.add, 0.0, lambda x: x) / length
        variance = _reduce(code, kind, row, size, operator.add, 0.0, lambda x: (x - mean) * (x - mean)) / length
        scale = 1.0 / (variance + numbers[0]).apply("sqrt")
        return lambda x, _: (x - mean) * scale
    peak = _reduce(code, kind, row, size, Value.at_least, -math.inf, lambda x: x)
    total = _reduce(code, kind, row, size, operator.add, 0.0, lambda x: exp(x - peak))
    if name == "softmax":
        return lambda x, _: exp(x - peak) / total
    logarithm = total.first().apply("log")
    return lambda x, _: x - peak - logarithm


@kernel
def finish(
    code: Code, rows: Value, count: Value, slots: Value, function: Value, double: Value, channels: Value,
    parameters: Value,
) -> None:  # fmt: skip
    """An activation or the like, in place, on rows that were written a moment ago."""
    for kind, itemsize in _precisions(code, double):
        size = channels * itemsize
        for name in code.cases(function, FINISHES):
            for address in _addresses(code, rows, count, slots):
                row = address(0)
                finished = _finisher(code, name, kind, row, size, channels, parameters)
                for at in code.range(size, VECTOR_BYTES):
                    code.store(finished(code.load(kind, row, at), at), row, at)


@kernel
def cell(code: Code, rows: Value, count: Value, slots: Value, variant: Value, units: Value) -> None:
    """A recurrent step from the input's products, the state's products and the state.

    An LSTM's state is its output and then its memory. A row may overwrite the state that an earlier one read.
    """
    size = units * 4
    for name in code.cases(variant, CELLS):
        for address in _addresses(code, rows, count, slots):
            out, from_input, from_state, state = (address(slot) for slot in range(4))
            for at in code.range(size, VECTOR_BYTES):
                input_gates, state_gates = {"lstm": (4, 4), "gru": (3, 3)}.get(name, (3, 2))
                x = [code.load(FLOATS, from_input, size * gate + at) for gate in range(input_gates)]
                h = [code.load(FLOATS, from_state, size * gate + at) for gate in range(state_gates)]
                if name == "lstm":
                    enter, leave, keep = (sigmoid(x[gate] + h[gate]) for gate in range(3))
                    kept = keep * code.load(FLOATS, state, whole_vectors(size) + at)
                    memory = enter.times_plus(tanh(x[3] + h[3]), kept)
                    code.store(memory, out, whole_vectors(size) + at)
                    code.store(leave * tanh(memory), out, at)
                    continue
                keep, reset = (sigmoid(x[gate] + h[gate]) for gate in range(2))
                previous = code.load(FLOATS, state, at)
                if name == "gru_reset":
                    code.store(reset * previous, out, at)
                    continue
                fresh = tanh(x[2] + (reset * h[2] if name == "gru" else code.load(FLOATS, address(4), at)))
                code.store(keep.times_plus(previous - fresh, fresh), out, at)


@kernel
def join(code: Code, rows: Value, count: Value, slots: Value, segments: Value) -> None:
    """Copies each segment to its offset in the output, and not a byte more."""
    for address in _addresses(code, rows, count, slots):
        for segment in code.range(slots - 2):
            source, target = address(segment + 2), address(0) + code.load(INT, segments, segment * 16)
            size = code.load(INT, segments, segment * 16 + 8)
            for at in code.range(size, VECTOR_BYTES):
                code.store_first(code.load(WORDS, source, at), size - at, target + at)


@kernel
def gather(code: Code, rows: Value, count: Value, slots: Value, double: Value, channels: Value) -> None:
    """The first operand holds each channel's offset in the segment."""
    for kind, itemsize in _precisions(code, double):
        for address in _addresses(code, rows, count, slots):
            out, offsets, source = (address(slot) for slot in range(3))
            for channel in code.range(channels):
                offset = code.load(WORD, offsets, channel * 4).convert("zext", INT)
                code.store(code.load(kind.element, source, offset), out, channel * itemsize)


@kernel
def cast(code: Code, rows: Value, count: Value, slots: Value, channels: Value) -> None:
    for address in _addresses(code, rows, count, slots):
        _narrow(code, address(0), address(1), channels * 4)


def _narrow(code: Code, floats: Value, doubles: Value, size: Value) -> None:
    for at in code.range(size, VECTOR_BYTES // 2):
        code.store(code.load(DOUBLES, doubles, at * 2).convert("fptrunc", ir.VectorType(FLOAT, 8)), floats, at)


@kernel
def quantize(code: Code, rows: Value, count: Value, slots: Value, dynamic: Value, channels: Value, grid: Value) -> None:
    """To uint8, on the given grid or on the row's own, so that no row's result depends on another's."""
    size = channels * 4
    for is_dynamic in code.cases(dynamic, [False, True]):
        for address in _addresses(code, rows, count, slots):
            out, row = address(0), address(1)
            if is_dynamic:
                low, high = (
                    _reduce(code, FLOATS, row, size, how, 0.0, lambda x: x) for how in (Value.at_most, Value.at_least)
                )
                scale = (high - low) / 255.0
                scale = scale.differs(0.0).where(scale, 1.0)
                zero = ((0.0 - low) / scale).apply("rint")
            else:
                scale, zero = (code.value(FLOATS, code.load(FLOAT, grid, at)) for at in (0, 4))
            lost = Variable(code.value(INT, 0))
            for at in code.range(size, VECTOR_BYTES):
                x = code.load(FLOATS, row, at)
                steps = _as_bytes((x / scale).apply("rint") + zero).convert("trunc", ir.VectorType(BYTE, 16))
                code.store(steps, out, at // 4 + QUANTIZED_HEADER)
                nans = x.differs(x) & code.lanes_before(FLOATS, size - at)
                lost.set(lost.get() + nans.convert("bitcast", ir.IntType(16)).convert("zext", INT))
            code.store((lost.get() > 0).where(math.nan, scale.first()), out)  # bytes cannot hold a NaN
            code.store(_as_bytes(zero).first(), out, 4)


def _as_bytes(whole: Value) -> Value:
    return (whole > 0.0).where(whole, 0.0).at_most(255.0).convert("fptosi", WORDS)


@kernel
def spoiled(code: Code, row: Value, size: Value, double: Value) -> Value:
    """1 if the row holds a NaN or an infinity, else 0."""
    found = Variable(code.value(INT, 0))
    for kind, _ in _precisions(code, double):
        total = _reduce(code, kind, row, size, operator.add, 0.0, lambda x: x * 0.0)
        found.set(total.first().differs(0.0).convert("zext", INT))
    return found.get()


@kernel
def copy(code: Code, target: Value, source: Value, size: Value, narrowing: Value) -> None:
    for narrows in code.cases(narrowing, [False, True]):
        if narrows:
            _narrow(code, target, source, size)
        else:
            for at in code.range(size, VECTOR_BYTES):
                code.store(code.load(WORDS, source, at), target, at)
