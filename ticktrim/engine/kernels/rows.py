"""Kernels that work on one row at a time: everything but the matrix products."""

import math
import operator
from collections.abc import Callable, Iterator

from llvmlite import ir

from ticktrim.engine.kernels.call import Call, Row, op_kernel
from ticktrim.engine.kernels.functions import ELEMENTWISE, MOST_PARAMETERS, PAIRWISE, exp, sigmoid, tanh
from ticktrim.engine.kernels.simd import (
    BYTE,
    DOUBLES,
    FLOAT,
    FLOATS,
    HALF_FLOATS,
    INT,
    WORD,
    WORDS,
    Code,
    Value,
    Variable,
    kernel,
)
from ticktrim.engine.kernels.tables import (
    ACCUMULATIONS,
    CELLS,
    EPILOGUE,
    EPILOGUE_FUNCTIONS,
    GRID,
    JOIN_TARGET,
    LANES,
    QUANTIZATIONS,
    QUANTIZED,
    SOFTMAX_POOL_ROWS,
    VECTOR_BYTES,
    offset_of,
    whole_vectors,
)

# These epilogues take all rows through one stage before the next, so that the CPU can overlap the rows' sums.
_STAGES = {"normalize": ("centre", "unit_variance"), "softmax": ("exp_from_peak", "unit_sum")}
_GATHERED_AT_ONCE = 4  # numbers in one turn of a gather's loop


def precisions(code: Code, is_float64: Value) -> Iterator[tuple[ir.VectorType, int]]:
    """Generates a body for float32 and one for float64, each with its vector type and its bytes per number."""
    return code.cases(is_float64, [(FLOATS, 4), (DOUBLES, 8)])


def _reduce(
    kind: ir.VectorType,
    row: Value,
    size: Value,
    combine: Callable[[Value, Value], Value] = operator.add,
    start: float = 0.0,
    term: Callable[[Value], Value] = lambda x: x,
) -> Value:
    """Σ term(x) over the first `size` bytes of a row, or another way to combine them. Every lane holds the result."""
    code = row.code
    total = Variable(code.value(kind, start))
    for at in code.range(size, VECTOR_BYTES):
        terms = code.lanes_before(kind, size - at).where(term(code.load(kind, row, at)), start)
        total.set(combine(total.get(), terms))
    return total.get().across(combine)


@op_kernel
def accumulate(code: Code, call: Call) -> None:
    """total = first; then for each segment x, one of: total ∘ x, total + w × x ("weighted"), total + x @ W ("matrix").

    This serves copies, arithmetic between values, pooling, depthwise convolutions and the rare float64 product.
    """
    for kind, itemsize in precisions(code, call.is_float64):
        pitch = whole_vectors(call.channels * itemsize)
        for how in code.cases(call.variant, ACCUMULATIONS):
            for row in call.each_row():
                first = row.first()
                output = row.output()
                for at in code.range(pitch, VECTOR_BYTES):
                    total = Variable(code.load(kind, first, at))
                    for segment in call.each_segment():
                        source = row.segment(segment)
                        weights = call.weights + call.weight_block(segment) * call.inner * pitch + at
                        if how == "matrix":
                            for k in code.range(call.inner):
                                x = code.load(kind.element, source, k * itemsize)
                                total.set(code.load(kind, weights, k * pitch).times_plus(x, total.get()))
                        elif how == "weighted":
                            total.set(code.load(kind, weights).times_plus(code.load(kind, source, at), total.get()))
                        else:
                            total.set(PAIRWISE[how](total.get(), code.load(kind, source, at)))
                    code.store(total.get(), output, at)


@op_kernel
def epilogue(code: Code, call: Call) -> None:
    """Applies the op's activations and the like, in place, to the rows that it wrote a moment ago."""
    for index in code.range(call.epilogue_count):
        entry = call.epilogue + index * EPILOGUE.itemsize
        parameters = call.program + code.field(EPILOGUE, entry, "parameters")
        for kind, itemsize in precisions(code, call.is_float64):
            size = call.channels * itemsize
            for name in code.cases(code.field(EPILOGUE, entry, "function"), EPILOGUE_FUNCTIONS):
                for stage in _STAGES.get(name, (name,)):
                    for row in call.each_row():
                        output = row.output()
                        function = _epilogue_function(stage, kind, output, call.channels, parameters)
                        # If LLVM saw that a ReLU leaves lanes as they were, it would use a slow masked store.
                        target = output.disguised()
                        for at in code.range(size, VECTOR_BYTES):
                            code.store(function(code.load(kind, output, at), at), target, at)


def _epilogue_function(
    name: str, kind: ir.VectorType, row: Value, channels: Value, parameters: Value
) -> Callable[[Value, Value], Value]:
    """Generates whatever needs the whole row, and returns a function of one of its vectors and that one's offset."""
    code = row.code
    itemsize = VECTOR_BYTES // kind.count
    size = channels * itemsize
    numbers = [code.value(kind, code.load(kind.element, parameters, i * itemsize)) for i in range(MOST_PARAMETERS)]
    match name:
        case "affine":  # its parameters are a row of scales and then a row of shifts
            shifts = parameters + whole_vectors(size)
            return lambda x, at: x * code.load(kind, parameters, at) + code.load(kind, shifts, at)
        case "centre":
            mean = _reduce(kind, row, size).first() / channels.convert("sitofp", kind.element)
            return lambda x, _: x - mean
        case "unit_variance":
            epsilon = numbers[0].first()
            variance = _reduce(kind, row, size, term=lambda x: x * x).first() / channels.convert("sitofp", kind.element)
            scale = 1.0 / (variance + epsilon).apply("sqrt")
            return lambda x, _: x * scale
        case "exp_from_peak":
            peak = _reduce(kind, row, size, Value.at_least, -math.inf)
            return lambda x, _: exp(x - peak)
        case "unit_sum":
            total = _reduce(kind, row, size)
            return lambda x, _: x / total
        case "log_softmax":
            peak = _reduce(kind, row, size, Value.at_least, -math.inf)
            total = _reduce(kind, row, size, term=lambda x: exp(x - peak))
            logarithm = total.first().apply("log")
            return lambda x, _: x - peak - logarithm
        case _:
            return lambda x, _: ELEMENTWISE[name](x, *numbers)


@op_kernel
def cell(code: Code, call: Call) -> None:
    """One recurrent step. The first operand is the input's product, and the segments are:

    0. the previous state's product, like the input's a (gates, units) array with the gates in ONNX's order;
    1. the previous state, which a later row of the same call may overwrite;
    2. for "gru_after_reset" only, the product of what "gru_reset" wrote.

    For "softmax_pool", the first operand is a step's values, and segment 0 its scores.
    """
    size = call.channels * 4
    for name in code.cases(call.variant, CELLS):
        for row in call.each_row():
            step = _CellStep(row, size)
            for at in code.range(size, VECTOR_BYTES):
                if name == "lstm":
                    step.lstm_memory(at)
                elif name == "softmax_pool":
                    step.softmax_pool(at)
                elif name in ("rnn", "relu_rnn"):
                    step.rnn(at, "tanh" if name == "rnn" else "relu")
                else:
                    step.gru(at, name)
            if name == "lstm":  # in a loop of its own, since the CPU overlaps the turns of a short loop far better
                for at in code.range(size, VECTOR_BYTES):
                    step.lstm_output(at)


class _CellStep:
    """Generates one vector of a cell's new state. x and h are the input's and the previous state's products."""

    def __init__(self, row: Row, size: Value) -> None:
        self._code = size.code
        self._row = row
        self._size = size  # of one gate
        self._output = row.output()
        self._x = row.first()
        self._h = row.segment(0)
        self._previous = row.segment(1)

    def _gate(self, product: Value, gate: int, at: Value) -> Value:
        return self._code.load(FLOATS, product, self._size * gate + at)

    def _sum(self, gate: int, at: Value) -> Value:
        return self._gate(self._x, gate, at) + self._gate(self._h, gate, at)

    def lstm_memory(self, at: Value) -> None:
        """memory = forget × memory + input × candidate. It follows the output in the state."""
        memory_at = whole_vectors(self._size) + at
        input_gate, forget_gate = (sigmoid(self._sum(gate, at)) for gate in (0, 2))
        kept = forget_gate * self._code.load(FLOATS, self._previous, memory_at)
        self._code.store(input_gate.times_plus(tanh(self._sum(3, at)), kept), self._output, memory_at)

    def lstm_output(self, at: Value) -> None:
        """output = output gate × tanh(memory)."""
        memory = self._code.load(FLOATS, self._output, whole_vectors(self._size) + at)
        self._code.store(sigmoid(self._sum(1, at)) * tanh(memory), self._output, at)

    def rnn(self, at: Value, function: str) -> None:
        self._code.store(ELEMENTWISE[function](self._sum(0, at)), self._output, at)

    def softmax_pool(self, at: Value) -> None:
        """Adds a step to Σ value × eˢᶜᵒʳᵉ / Σ eˢᶜᵒʳᵉ. It stores that, both sums, and the highest score so far.

        The sums are kept divided by e to that score, so that they cannot overflow.
        """
        code = self._code
        places = [whole_vectors(self._size) * row + at for row in range(SOFTMAX_POOL_ROWS)]
        old_sum, old_total, old_peak = (code.load(FLOATS, self._previous, place) for place in places[1:])
        score = code.load(FLOATS, self._h, at)
        peak = score.at_least(old_peak)
        decay = exp(old_peak - peak)
        weight = exp(score - peak)
        weighted_sum = weight.times_plus(code.load(FLOATS, self._x, at), decay * old_sum)
        total = decay.times_plus(old_total, weight)
        for value, place in zip((weighted_sum / total, weighted_sum, total, peak), places, strict=True):
            code.store(value, self._output, place)

    def gru(self, at: Value, variant: str) -> None:
        """state = update × previous + (1 − update) × tanh(x₂ + recurrent).

        For "gru", recurrent = reset × h₂. Without ONNX's `linear_before_reset` it is (reset × previous) @ R₂,
        so that form takes two calls, "gru_reset" and "gru_after_reset", with a product between them.
        """
        code = self._code
        update, reset = (sigmoid(self._sum(gate, at)) for gate in range(2))
        previous = code.load(FLOATS, self._previous, at)
        if variant == "gru_reset":
            code.store(reset * previous, self._output, at)
            return
        if variant == "gru":
            recurrent = reset * self._gate(self._h, 2, at)
        else:
            recurrent = code.load(FLOATS, self._row.segment(2), at)
        candidate = tanh(self._gate(self._x, 2, at) + recurrent)
        code.store(update.times_plus(previous - candidate, candidate), self._output, at)


@op_kernel
def join(code: Code, call: Call) -> None:
    """Copies each segment to its offset in the output, and not a byte more."""
    for row in call.each_row():
        for segment in call.each_segment():
            entry = call.segments + segment * JOIN_TARGET.itemsize
            source = row.segment(segment)
            target = row.output() + code.field(JOIN_TARGET, entry, "offset")
            code.copy(code.field(JOIN_TARGET, entry, "size"), source, target)


@op_kernel
def gather(code: Code, call: Call) -> None:
    """output[c] = the number at offset first[c] in the one segment. A vector of neighbours is copied whole."""
    for kind, itemsize in precisions(code, call.is_float64):
        offsets_kind = ir.VectorType(WORD, kind.count)
        in_order = Value(code, offsets_kind(list(range(0, VECTOR_BYTES, itemsize))))
        for row in call.each_row():
            output = row.output()
            offsets = row.first()
            source = row.segment(0)
            for start in code.range(call.channels, kind.count):
                count = (call.channels - start).at_most(kind.count)
                wanted = code.load(offsets_kind, offsets, start * 4)
                strays = wanted.differs(in_order + wanted.first()) & code.lanes_before(kind, count * itemsize)
                for is_scattered in code.cases((strays.as_bits() > 0).convert("zext", INT), [False, True]):
                    if not is_scattered:
                        neighbours = code.load(kind, source, wanted.first().convert("zext", INT))
                        code.store(neighbours, output, start * itemsize)
                        continue
                    for first in code.range(count, _GATHERED_AT_ONCE):  # past the last channel, offsets are 0
                        for channel in (start + first + index for index in range(_GATHERED_AT_ONCE)):
                            offset = code.load(WORD, offsets, channel * 4).convert("zext", INT)
                            code.store(code.load(kind.element, source, offset), output, channel * itemsize)


@op_kernel
def cast(code: Code, call: Call) -> None:
    for row in call.each_row():
        output = row.output()
        source = row.first()
        for at in code.range(call.channels * 8, VECTOR_BYTES):
            code.store(code.load(DOUBLES, source, at).convert("fptrunc", HALF_FLOATS), output, at // 2)


@op_kernel
def quantize(code: Code, call: Call) -> None:
    """byte = clip(round(x / scale) + zero, 0, 255).

    A dynamic grid comes from the row alone, so that no row's result depends on another's.
    """
    size = call.channels * 4
    for method in code.cases(call.variant, QUANTIZATIONS):
        for row in call.each_row():
            output = row.output()
            source = row.first()
            if method == "dynamic":
                scale, zero = _dynamic_grid(source, size)
            else:
                scale = code.value(FLOATS, code.load(FLOAT, call.scales, offset_of(GRID, "scale")))
                zero = code.value(FLOATS, code.load(FLOAT, call.scales, offset_of(GRID, "zero")))
            nan_masks = Variable(code.value(INT, 0))
            for at in code.range(size, VECTOR_BYTES):
                x = code.load(FLOATS, source, at)
                rounded = _clip_to_byte((x / scale).apply("rint") + zero)
                code.store(rounded.convert("trunc", ir.VectorType(BYTE, LANES)), output, at // 4 + QUANTIZED.itemsize)
                is_nan = x.differs(x) & code.lanes_before(FLOATS, size - at)
                nan_masks.set(nan_masks.get() + is_nan.as_bits())
            # A byte cannot hold a NaN, so the scale carries it on to the signal.
            code.store((nan_masks.get() > 0).where(math.nan, scale.first()), output, offset_of(QUANTIZED, "scale"))
            code.store(_clip_to_byte(zero).first(), output, offset_of(QUANTIZED, "zero"))


def _dynamic_grid(row: Value, size: Value) -> tuple[Value, Value]:
    """The scale and the zero point that span the row's numbers and 0."""
    low = _reduce(FLOATS, row, size, Value.at_most)
    high = _reduce(FLOATS, row, size, Value.at_least)
    scale = (high - low) / 255.0
    scale = scale.differs(0.0).where(scale, 1.0)
    return scale, ((0.0 - low) / scale).apply("rint")


def _clip_to_byte(whole: Value) -> Value:
    """As int32, with 0 for a NaN."""
    return (whole > 0.0).where(whole, 0.0).at_most(255.0).convert("fptosi", WORDS)


@kernel
def has_nonfinite(code: Code, row: Value, size: Value, is_float64: Value, allows_nan: Value) -> Value:
    """1 if the first `size` bytes hold an infinity, or a NaN that is not allowed, else 0. It reads no further."""
    found = Variable(code.value(INT, 0))
    for kind, _ in precisions(code, is_float64):
        for at in code.range(size, VECTOR_BYTES):
            x = code.load_first(size - at, row + at).convert("bitcast", kind)
            nans = (allows_nan > 0).where(0, x.differs(x).as_bits())
            found.set(found.get() + nans + x.apply("fabs").equals(math.inf).as_bits())
    return (found.get() > 0).convert("zext", INT)


@kernel
def copy_numbers(code: Code, row: Value, to_float64: Value, source: Value, from_float64: Value, count: Value) -> None:
    """Fills a row from `count` numbers of either precision. It reads no byte past them: they may be the caller's."""
    for _, target_itemsize in precisions(code, to_float64):
        for kind, itemsize in precisions(code, from_float64):
            size = count * itemsize
            per_step = VECTOR_BYTES // max(itemsize, target_itemsize)
            for index in code.range(count, per_step):
                at = index * itemsize
                numbers = code.load_first(size - at, source + at).convert("bitcast", kind)
                if target_itemsize < itemsize:
                    numbers = numbers.convert("fptrunc", HALF_FLOATS)
                elif target_itemsize > itemsize:
                    numbers = numbers.shuffle(range(per_step)).convert("fpext", DOUBLES)
                code.store(numbers, row, index * target_itemsize)
