"""Explicit vector code, written as Python arithmetic and handed to numba as LLVM instructions.

A `@kernel` function runs once, at compile time. Python's own loops unroll and its `if`s choose what to
generate; `code.range` and `code.cases` make run-time loops and branches. Vectors are 64 bytes
on every CPU, and LLVM splits them where registers are narrower.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ticktrim.engine.kernels.tables import VECTOR_BYTES, even_share

INT, WORD, BYTE, FLOAT, DOUBLE = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.FloatType(), ir.DoubleType()
WORDS, FLOATS, DOUBLES = ir.VectorType(WORD, 16), ir.VectorType(FLOAT, 16), ir.VectorType(DOUBLE, 8)

Option = TypeVar("Option")


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _suffix(kind: ir.Type) -> str:
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + _element(kind).intrinsic_name


def _arithmetic(on_integers: str, on_reals: str = "", flipped: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        pair = (self.ir, self.like(other).ir)
        instruction = getattr(self.code.builder, on_reals if self.is_real else on_integers)
        return Value(self.code, instruction(*(reversed(pair) if flipped else pair)))

    return method


def _comparison(sign: str, with_nan: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        builder = self.code.builder
        on_reals = builder.fcmp_unordered if with_nan else builder.fcmp_ordered
        compare = on_reals if self.is_real else builder.icmp_signed
        return Value(self.code, compare(sign, self.ir, self.like(other).ir))

    return method


class Value:
    """A number or a vector that exists when the kernel runs."""

    def __init__(self, code: "Code", value: ir.Value) -> None:
        self.code, self.ir, self.type = code, value, value.type
        self.is_real = not isinstance(_element(value.type), ir.IntType)

    def like(self, other: Any) -> "Value":
        return self.code.value(self.type, other)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", flipped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", flipped=True)
    __floordiv__, __and__ = _arithmetic("udiv"), _arithmetic("and_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __gt__, differs = _comparison("<"), _comparison(">"), _comparison("!=", with_nan=True)

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        model = chosen if isinstance(chosen, Value) else otherwise
        return Value(self.code, self.code.builder.select(self.ir, model.like(chosen).ir, model.like(otherwise).ir))

    def at_least(self, floor: Any) -> "Value":
        """Keeps a NaN, as `at_most` does, so that an overflow reaches the signal and is seen there."""
        return (self < floor).where(floor, self)

    def at_most(self, ceiling: Any) -> "Value":
        return (self > ceiling).where(ceiling, self)

    def apply(self, name: str, *others: Any) -> "Value":
        """An LLVM intrinsic whose operands and result all have this type."""
        return self.code.call(f"llvm.{name}.{_suffix(self.type)}", self.type, self, *map(self.like, others))

    def times_plus(self, factor: Any, addend: Any) -> "Value":
        """Fused wherever the CPU can, and so rounded alike in every kernel."""
        return self.apply("fmuladd", factor, addend)

    def convert(self, instruction: str, kind: ir.Type) -> "Value":
        return Value(self.code, getattr(self.code.builder, instruction)(self.ir, kind))

    def shuffle(self, lanes: Iterable[int]) -> "Value":
        order = list(lanes)
        mask = ir.Constant(ir.VectorType(WORD, len(order)), order)
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, self.ir, mask))

    def across(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes combined, in every lane."""
        total, count = self, self.type.count
        for bit in range(count.bit_length() - 1):
            total = combine(total, total.shuffle(lane ^ 1 << bit for lane in range(count)))
        return total

    def first(self) -> "Value":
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
        return Value(self, self.builder.insert_element(kind(None), given.ir, WORD(0))).shuffle([0] * kind.count)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))

    def pointer(self, kind: ir.Type, address: Value, offset: Any = 0) -> ir.Value:
        base = self.builder.inttoptr(address.ir, cgutils.voidptr_t)
        return self.builder.bitcast(self.builder.gep(base, [address.like(offset).ir]), kind.as_pointer())

    def load(self, kind: ir.Type, address: Value, offset: Any = 0) -> Value:
        return Value(self, self.builder.load(self.pointer(kind, address, offset), align=4))

    def store(self, value: Value, address: Value, offset: Any = 0) -> None:
        self.builder.store(value.ir, self.pointer(value.type, address, offset), align=4)

    def lanes_before(self, kind: ir.VectorType, size: Value) -> Value:
        """Which lanes of a vector lie within its first `size` bytes."""
        starts = ir.VectorType(WORD, kind.count)(list(range(0, VECTOR_BYTES, VECTOR_BYTES // kind.count)))
        return Value(self, starts) < size.convert("trunc", WORD)

    def store_first(self, words: Value, size: Value, address: Value) -> None:
        where, mask = Value(self, self.pointer(WORDS, address)), self.lanes_before(WORDS, size)
        self.call("llvm.masked.store.v16i32.p0", ir.VoidType(), words, where, self.value(WORD, 4), mask)

    def _until(self, position: Variable, stop: Any) -> Iterator[Value]:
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
        loop.operands = (loop, *loop.operands[1:])
        builder.branch(test).set_metadata("llvm.loop", loop)
        builder.position_at_end(end)

    def range(self, stop: Any, step: Any = 1) -> Iterator[Value]:
        position = Variable(self.value(INT, 0))
        for current in self._until(position, stop):
            yield current
            position.set(current + step)

    def shares(self, total: Value, most: Any) -> Iterator[tuple[Value, Value]]:
        """The start and size of each of the fewest, most even parts of `total` that hold `most` at most."""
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
            code = Code(ir.IRBuilder(function.append_basic_block()))
            result = body(code, *(Value(code, argument) for argument in function.args))
            code.builder.ret(INT(0) if result is None else result.ir)
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        return builder.call(function, [context.cast(builder, value, kind, types.int64) for value, kind in given])

    return intrinsic(lambda _, integers: (types.int64(integers), generate))
