"""Explicit vector code, written as Python arithmetic and handed to numba as LLVM instructions.

A `@kernel` function runs once, at compile time. Python's own loops unroll and its `if`s choose what to
generate; `code.range` and `code.cases` make run-time loops and branches. Vectors are 64 bytes
on every CPU, and LLVM splits them where registers are narrower.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ticktrim.engine.kernels.tables import LANES, VECTOR_BYTES, even_share, offset_of

INT = ir.IntType(64)  # addresses, offsets and counts
WORD = ir.IntType(32)
BYTE = ir.IntType(8)
FLOAT = ir.FloatType()
DOUBLE = ir.DoubleType()
WORDS = ir.VectorType(WORD, LANES)
FLOATS = ir.VectorType(FLOAT, LANES)
HALF_FLOATS = ir.VectorType(FLOAT, LANES // 2)
DOUBLES = ir.VectorType(DOUBLE, LANES // 2)

_ALIGNMENT = 4  # all that a load or store may assume: a row can start within a vector

Option = TypeVar("Option")


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _suffix(kind: ir.Type) -> str:
    """The type as LLVM spells it in an intrinsic's name, like v16f32."""
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + _element(kind).intrinsic_name


def _arithmetic(on_integers: str = "", on_reals: str = "", flipped: bool = False) -> Callable[..., "Value"]:
    """An operator of `Value`, from the names of its LLVM instructions."""

    def method(self: "Value", other: Any) -> "Value":
        pair = (self.ir, self.like(other).ir)
        instruction = getattr(self.code.builder, on_reals if self.is_real else on_integers)
        return Value(self.code, instruction(*(reversed(pair) if flipped else pair)))

    return method


def _comparison(sign: str, with_nan: bool = False) -> Callable[..., "Value"]:
    """A comparison of `Value`, whose result is `with_nan` if either side is a NaN."""

    def method(self: "Value", other: Any) -> "Value":
        builder = self.code.builder
        on_reals = builder.fcmp_unordered if with_nan else builder.fcmp_ordered
        compare = on_reals if self.is_real else builder.icmp_signed
        return Value(self.code, compare(sign, self.ir, self.like(other).ir))

    return method


class Value:
    """A number or a vector that exists when the kernel runs."""

    def __init__(self, code: "Code", value: ir.Value) -> None:
        self.code = code
        self.ir = value
        self.type = value.type
        self.is_real = not isinstance(_element(value.type), ir.IntType)

    def like(self, other: Any) -> "Value":
        """`other` in this value's type."""
        return self.code.value(self.type, other)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", flipped=True)
    __truediv__ = _arithmetic(on_reals="fdiv")
    __rtruediv__ = _arithmetic(on_reals="fdiv", flipped=True)
    __floordiv__ = _arithmetic("udiv")
    __and__ = _arithmetic("and_")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    __le__ = _comparison("<=")
    equals = _comparison("==")
    differs = _comparison("!=", with_nan=True)

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        """`chosen` in the lanes where this comparison holds, and `otherwise` in the rest."""
        typed = chosen if isinstance(chosen, Value) else otherwise
        return Value(self.code, self.code.builder.select(self.ir, typed.like(chosen).ir, typed.like(otherwise).ir))

    def as_bits(self) -> "Value":
        """A comparison of vectors as an `INT`, with a bit for each lane."""
        return self.convert("bitcast", ir.IntType(self.type.count)).convert("zext", INT)

    def at_least(self, floor: Any) -> "Value":
        """Keeps a NaN, as `at_most` does, so that an overflow reaches the signal and is seen there."""
        return (self < floor).where(floor, self)

    def at_most(self, ceiling: Any) -> "Value":
        return (self > ceiling).where(ceiling, self)

    def apply(self, name: str, *others: Any) -> "Value":
        """An LLVM intrinsic whose operands and result all have this type."""
        return self.code.call(f"llvm.{name}.{_suffix(self.type)}", self.type, self, *map(self.like, others))

    def times_plus(self, factor: Any, addend: Any) -> "Value":
        """self × factor + addend. It is fused wherever the CPU can, and so rounded alike in every kernel."""
        return self.apply("fmuladd", factor, addend)

    def convert(self, instruction: str, kind: ir.Type) -> "Value":
        return Value(self.code, getattr(self.code.builder, instruction)(self.ir, kind))

    def shuffle(self, lanes: Iterable[int]) -> "Value":
        """A vector of these lanes, in this order."""
        order = list(lanes)
        mask = ir.Constant(ir.VectorType(WORD, len(order)), order)
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, self.ir, mask))

    def across(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes combined, in every lane."""
        total = self
        while (count := total.type.count) > 1:
            total = combine(total.shuffle(range(count // 2)), total.shuffle(range(count // 2, count)))
        return total.shuffle([0] * self.type.count)

    def disguised(self) -> "Value":
        """The same integer, of which LLVM knows nothing."""
        kind = ir.FunctionType(INT, [INT])
        return Value(self.code, self.code.builder.asm(kind, "", "=r,0", [self.ir], side_effect=False))

    def first(self) -> "Value":
        """The number in lane 0."""
        return Value(self.code, self.code.builder.extract_element(self.ir, WORD(0)))


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = cgutils.alloca_once(self._code.builder, initial.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._code.builder.store(value.ir, self._slot)


class Code:
    """The body of one kernel. Addresses and offsets are integers, in bytes."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def value(self, kind: ir.Type, given: Any) -> Value:
        """`given` as a `kind`: a single number fills a vector."""
        if not isinstance(given, Value):
            return Value(self, kind([given] * kind.count if isinstance(kind, ir.VectorType) else given))
        if given.type == kind:
            return given
        in_first_lane = Value(self, self.builder.insert_element(kind(None), given.ir, WORD(0)))
        return in_first_lane.shuffle([0] * kind.count)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))

    def pointer(self, kind: ir.Type, address: Value, offset: Any = 0) -> ir.Value:
        base = self.builder.inttoptr(address.ir, cgutils.voidptr_t)
        return self.builder.bitcast(self.builder.gep(base, [address.like(offset).ir]), kind.as_pointer())

    def load(self, kind: ir.Type, address: Value, offset: Any = 0) -> Value:
        return Value(self, self.builder.load(self.pointer(kind, address, offset), align=_ALIGNMENT))

    def store(self, value: Value, address: Value, offset: Any = 0) -> None:
        self.builder.store(value.ir, self.pointer(value.type, address, offset), align=_ALIGNMENT)

    def field(self, record: np.dtype, address: Value, name: str) -> Value:
        """An integer field of the table entry at this address, as an `INT`."""
        stored = self.load(ir.IntType(8 * record[name].itemsize), address, offset_of(record, name))
        return stored.convert("sext", INT)

    def lanes_before(self, kind: ir.VectorType, size: Value) -> Value:
        """Which lanes of a vector lie within its first `size` bytes."""
        starts = ir.VectorType(WORD, kind.count)(list(range(0, VECTOR_BYTES, VECTOR_BYTES // kind.count)))
        return Value(self, starts) < size.convert("trunc", WORD)

    def load_first(self, size: Value, address: Value) -> Value:
        """A vector of `WORDS`, of which only the first `size` bytes are read. The rest are zero."""
        pointer = Value(self, self.pointer(WORDS, address))
        alignment = self.value(WORD, _ALIGNMENT)
        mask = self.lanes_before(WORDS, size)
        return self.call("llvm.masked.load.v16i32.p0", WORDS, pointer, alignment, mask, self.value(WORDS, 0))

    def copy(self, size: Value, source: Value, target: Value) -> None:
        """Copies whole 4-byte words, and not a byte more. It needs no masked store, which AMD's cores do slowly."""
        is_short = size < VECTOR_BYTES
        for at in self.range(is_short.where(size, 0), 4):
            self.store(self.load(WORD, source, at), target, at)
        for start in self.range(is_short.where(0, size), VECTOR_BYTES):
            at = start.at_most(size - VECTOR_BYTES)  # the last vector may overlap the one before
            self.store(self.load(WORDS, source, at), target, at)

    def _until(self, position: Variable, stop: Any) -> Iterator[Value]:
        """Generates `while position < stop` around the caller's body."""
        builder = self.builder
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch((position.get() < stop).ir, body, end)
        builder.position_at_end(body)
        yield position.get()
        # The loops are blocked by hand. More unrolling only costs compile time and instruction cache.
        module = builder.module
        hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", WORD(1)]]
        loop = module.add_metadata([module.get_unique_name("loop"), *map(module.add_metadata, hints)])
        loop.operands = (loop, *loop.operands[1:])  # LLVM wants a loop's hints to start with themselves
        builder.branch(test).set_metadata("llvm.loop", loop)
        builder.position_at_end(end)

    def range(self, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Generates a loop over 0, step, 2 × step... below `stop`."""
        position = Variable(self.value(INT, 0))
        for current in self._until(position, stop):
            yield current
            position.set(current + step)

    def shares(self, total: Value, most: Any) -> Iterator[tuple[Value, Value]]:
        """Generates a loop over the start and size of each part, as `even_share` splits `total`."""
        position = Variable(self.value(INT, 0))
        for start in self._until(position, total):
            size = even_share(total - start, most)
            yield start, size
            position.set(start + size)

    def cases(self, index: Value, options: Iterable[Option]) -> Iterator[Option]:
        """Generates the loop's body for each option. The one at position `index` runs."""
        end = self.builder.append_basic_block()
        switch = self.builder.switch(index.ir, end)
        for number, option in enumerate(options):
            block = self.builder.append_basic_block()
            switch.add_case(number, block)
            self.builder.position_at_end(block)
            yield option
            self.builder.branch(end)
        self.builder.position_at_end(end)


def kernel(body: Callable[..., Value | None]) -> Any:
    """Makes `body(code, *integers)` a function that numba code calls with one tuple of those integers."""
    arity = len(inspect.signature(body).parameters) - 1

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        name = f"ticktrim_{body.__name__}"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT, [INT] * arity), name)
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")
            # Otherwise, in some processes, a sum that spills to the stack straddles two cache lines and slows its loop.
            function.attributes.alignstack = VECTOR_BYTES
            code = Code(ir.IRBuilder(function.append_basic_block()))
            result = body(code, *(Value(code, argument) for argument in function.args))
            code.builder.ret(INT(0) if result is None else result.ir)
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        return builder.call(function, [context.cast(builder, value, kind, types.int64) for value, kind in given])

    return intrinsic(lambda _, integers: (types.int64(integers), generate))
