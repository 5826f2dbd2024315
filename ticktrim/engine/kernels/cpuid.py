"""The C library's check that the CPU it finds itself on has the instructions of the kind that it was built for."""

from typing import NamedTuple

from llvmlite import ir

from ticktrim.engine.kernels.cpu import CPU
from ticktrim.engine.kernels.simd import INT, WORD, Code, Value, Variable, kernel

_EAX, _EBX, _ECX, _EDX = range(4)


class _Bit(NamedTuple):
    """Where x86's CPUID instruction reports a feature."""

    leaf: int
    register: int
    position: int


_FEATURES = {
    "ssse3": _Bit(1, _ECX, 9),
    "fma": _Bit(1, _ECX, 12),
    "sse4.1": _Bit(1, _ECX, 19),
    "sse4.2": _Bit(1, _ECX, 20),
    "movbe": _Bit(1, _ECX, 22),
    "popcnt": _Bit(1, _ECX, 23),
    "avx": _Bit(1, _ECX, 28),
    "f16c": _Bit(1, _ECX, 29),
    "avx2": _Bit(7, _EBX, 5),
    "bmi2": _Bit(7, _EBX, 8),
    "avx512f": _Bit(7, _EBX, 16),
    "avx512dq": _Bit(7, _EBX, 17),
    "avx512cd": _Bit(7, _EBX, 28),
    "avx512bw": _Bit(7, _EBX, 30),
    "avx512vl": _Bit(7, _EBX, 31),
    "avx512vnni": _Bit(7, _ECX, 11),
}
_HAS_XGETBV = _Bit(1, _ECX, 27)
# The bits that XGETBV shows if the operating system saves a feature's registers, without which it is of no use.
_SAVED_REGISTERS = {"avx": 0b110, "avx512f": 0b1110_0110}


@kernel
def lacks_instructions(code: Code) -> Value:
    lacks = Variable(code.value(INT, 0))
    for feature in CPU.features:
        lacks.set((_bit(code, _FEATURES[feature]) > 0).where(lacks.get(), 1))
        if needed := _SAVED_REGISTERS.get(feature):
            saved = Variable(code.value(WORD, 0))
            with code.builder.if_then((_bit(code, _HAS_XGETBV) > 0).ir):
                saved.set(_instruction(code, "xgetbv", "={ax},={dx},{cx}", 0)[_EAX])
            lacks.set((saved.get() & needed).differs(needed).where(1, lacks.get()))
    return lacks.get()


def _bit(code: Code, bit: _Bit) -> Value:
    def cpuid(leaf: int) -> list[Value]:
        return _instruction(code, "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", leaf, 0)

    highest_leaf = cpuid(0)[_EAX]
    return (highest_leaf < bit.leaf).where(0, cpuid(bit.leaf)[bit.register] >> bit.position & 1)


def _instruction(code: Code, name: str, registers: str, *inputs: int) -> list[Value]:
    """Its results. `registers` are LLVM's constraints: those with = for each result, and then one for each input."""
    count = registers.count("=")
    signature = ir.FunctionType(ir.LiteralStructType([WORD] * count), [WORD] * len(inputs))
    results = code.builder.asm(signature, name, registers, [WORD(each) for each in inputs], side_effect=True)
    return [Value(code, code.builder.extract_value(results, index)) for index in range(count)]
