"""The functions of `ticktrim.h`, which documents them. `open_program` becomes `ticktrim_open_program`, and so on.

They are compiled for the plainest CPU of their architecture, so that any can be told that it lacks the step's
instructions. A `ticktrim_program` is its file's bytes. A `ticktrim_stream` is a `_STREAM`, a state and a scratch.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.types import ExternalFunction, int32, int64, void

from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.cpu import CPU, CPU_NUMBER, HUGE_PAGE, LEAST_FOR_HUGE_PAGES
from ticktrim.engine.kernels.cpuid import lacks_instructions
from ticktrim.engine.kernels.file_format import CHECKED_FROM, FILE, FORMAT_VERSION, MAGIC, OpenError
from ticktrim.engine.kernels.passes import inline
from ticktrim.engine.kernels.records import accessor, float32_at, float64_at, int64_at, program_at, state_at
from ticktrim.engine.kernels.simd import BYTE, INT, Code, Value, Variable, kernel
from ticktrim.engine.kernels.symbols import PRIME, PUSH, RESET, WORK
from ticktrim.engine.kernels.tables import VECTOR_BYTES, Status

_fopen: Any = ExternalFunction("fopen", int64(int64, int64))
_fread: Any = ExternalFunction("fread", int64(int64, int64, int64, int64))
_fseek: Any = ExternalFunction("fseek", int32(int64, int64, int32))
_ftell: Any = ExternalFunction("ftell", int64(int64))
_ferror: Any = ExternalFunction("ferror", int32(int64))
_fclose: Any = ExternalFunction("fclose", int32(int64))
_aligned_alloc: Any = ExternalFunction("aligned_alloc", int64(int64, int64))
_madvise: Any = ExternalFunction("madvise", int32(int64, int64, int32))
_memset: Any = ExternalFunction("memset", int64(int64, int32, int64))
_free: Any = ExternalFunction("free", void(int64))
_SEEK_SET = 0
_SEEK_END = 2
_MADV_HUGEPAGE = 14
_NULL = 0

_STREAM = np.dtype([("program", "i8"), ("scratch", "i8"), ("state", "i8")])
_stream_at = accessor(_STREAM)
_file_at = accessor(FILE)
_byte_at = accessor(np.dtype([("value", "u1")]))

_OK = 0
_HEADER_BYTES = FILE.itemsize
_TABLES = tables.fingerprint()
_CRC_POLYNOMIAL = 0xEDB88320  # zlib's
_ALL_WORK_NS = 10**18

_MESSAGES = {
    Status.ANSWERED: "success",
    Status.WARMING_UP: "the window is not full yet",
    Status.REFUSED: "a tick is not finite, and nothing was changed",
    Status.OVERFLOWED: "the model's signal is not finite: look for an extreme value or an unknown id in the window",
    OpenError.CANNOT_READ: "the file cannot be read",
    OpenError.NOT_A_PROGRAM: "the file is not a program: give the model.program that `ticktrim export` wrote",
    OpenError.DAMAGED: "the program is damaged or cut short: copy it again",
    OpenError.OTHER_FORMAT: "the program and this library are of different formats: export both with one ticktrim",
    OpenError.OTHER_CPU: f"the program is for another kind of CPU than this library: export it with --cpu {CPU.name}",
    OpenError.UNSUPPORTED_CPU: f"this CPU lacks the instructions of {CPU.name}: export with a plainer --cpu",
    OpenError.NO_MEMORY: "there is not enough memory",
}


# Programs


def open_program(path: int, result: int) -> int:
    int64_at(result, 0).value = _NULL
    if lacks_instructions(()):
        return OpenError.UNSUPPORTED_CPU.value
    source = _fopen(path, _read_mode(()))
    if source == _NULL:
        return OpenError.CANNOT_READ.value
    error, file = _read_start(source, _HEADER_BYTES)
    if error == _OK:  # only now is it worth reading the rest
        size = _file_at(file, 0).size
        _free(file)
        if _fseek(source, 0, _SEEK_END) or size != _ftell(source) or _fseek(source, 0, _SEEK_SET):
            error, file = OpenError.DAMAGED.value, _NULL
        else:
            error, file = _read_start(source, size)
            error = error or _check_contents(file, size)
    _fclose(source)
    if error == _OK:
        int64_at(result, 0).value = file
    else:
        _free(file)
    return error


def close_program(file: int) -> None:
    _free(file)


def message(status: int) -> int:
    return _message((np.int32(status),))  # C passes an int, and leaves the register's upper half undefined


def name(file: int) -> int:
    return file + _file_at(file, 0).name


def version(file: int) -> int:
    return file + _file_at(file, 0).version


def window(file: int) -> int:
    return _header(file).window


def inputs(file: int) -> int:
    return _header(file).features


def outputs(file: int) -> int:
    return _file_at(file, 0).outputs


def input_name(file: int, index: int) -> int:
    return _listed_text(file, _file_at(file, 0).input_names, _header(file).features, index)


def output_name(file: int, index: int) -> int:
    return _listed_text(file, _file_at(file, 0).output_names, _file_at(file, 0).outputs, index)


def longest_pause_ns(file: int) -> int:
    return _file_at(file, 0).longest_pause_ns


# Streams


def new_stream(file: int) -> int:
    header = _header(file)
    size = VECTOR_BYTES + header.state_size + header.scratch_size
    address = _aligned_alloc(VECTOR_BYTES, size)
    if address != _NULL:
        _memset(address, 0, size)  # written now, so that no tick waits for a fresh page
        stream = _stream_at(address, 0)
        stream.program = file + _file_at(file, 0).program
        stream.state = address + VECTOR_BYTES
        stream.scratch = stream.state + header.state_size
        RESET(stream.program, stream.state)
    return address


def free_stream(address: int) -> None:
    _free(address)


def push(address: int, tick: int, signal: int) -> int:
    return _push(address, tick, signal, False)


def push_f64(address: int, tick: int, signal: int) -> int:
    return _push(address, tick, signal, True)


def prepare(address: int) -> None:
    stream = _stream_at(address, 0)
    WORK(stream.program, stream.scratch, stream.state, _ALL_WORK_NS)


def work(address: int, slice_ns: int) -> int:
    stream = _stream_at(address, 0)
    return WORK(stream.program, stream.scratch, stream.state, min(max(slice_ns, 0), _ALL_WORK_NS))


def prime(address: int, ticks: int, count: int) -> int:
    stream = _stream_at(address, 0)
    return PRIME(stream.program, stream.scratch, stream.state, ticks, count, False)


def prime_f64(address: int, ticks: int, count: int) -> int:
    stream = _stream_at(address, 0)
    return PRIME(stream.program, stream.scratch, stream.state, ticks, count, True)


def reset(address: int) -> None:
    stream = _stream_at(address, 0)
    RESET(stream.program, stream.state)


def seen(address: int) -> int:
    return state_at(_stream_at(address, 0).state, 0).seen


ENTRY_POINTS = (
    *(open_program, close_program, message, name, version, window, longest_pause_ns),
    *(inputs, outputs, input_name, output_name),
    *(new_stream, free_stream, push, push_f64, prepare, work, prime, prime_f64, reset, seen),
)


@inline
def _header(file: int) -> Any:
    return program_at(file + _file_at(file, 0).program, 0)


@inline
def _listed_text(file: int, table: int, count: int, index: int) -> int:
    return file + int64_at(file + table, index).value if 0 <= index < count else _NULL


@inline
def _push(address: int, tick: int, signal: int, is_float64: bool) -> int:
    stream = _stream_at(address, 0)
    status = PUSH(stream.program, stream.scratch, stream.state, tick, is_float64)
    if status != Status.ANSWERED.value:
        return status
    header = program_at(stream.program, 0)
    own = stream.state + header.state_signal
    for index in range(header.signal_size // (8 if header.signal_is_float64 else 4)):
        value = float64_at(own, index).value if header.signal_is_float64 else float32_at(own, index).value
        if is_float64:
            float64_at(signal, index).value = value
        elif math.isinf(np.float32(value)):
            return Status.OVERFLOWED.value
        else:
            float32_at(signal, index).value = value
    return status


@inline
def _read_start(source: int, size: int) -> tuple[int, int]:
    """An error or `_OK`, and a new block with the next `size` bytes, which must start a program in this format."""
    alignment = VECTOR_BYTES if size < LEAST_FOR_HUGE_PAGES else HUGE_PAGE
    padded_size = (max(size, _HEADER_BYTES) + alignment - 1) // alignment * alignment
    file = _aligned_alloc(alignment, padded_size)
    if file == _NULL:
        return OpenError.NO_MEMORY.value, file
    if alignment == HUGE_PAGE:
        _madvise(file, padded_size, _MADV_HUGEPAGE)
    _memset(file, 0, _HEADER_BYTES)
    is_whole = _fread(file, 1, size, source) == size
    if _ferror(source):
        return OpenError.CANNOT_READ.value, file
    if _file_at(file, 0).magic != MAGIC:
        return OpenError.NOT_A_PROGRAM.value, file
    if not is_whole:
        return OpenError.DAMAGED.value, file
    if _file_at(file, 0).format_version != FORMAT_VERSION:
        return OpenError.OTHER_FORMAT.value, file
    return _OK, file


@inline
def _check_contents(file: int, size: int) -> int:
    header = _file_at(file, 0)
    if header.checksum != _crc32(file + CHECKED_FROM, size - CHECKED_FROM):
        return OpenError.DAMAGED.value
    if header.tables != _TABLES:
        return OpenError.OTHER_FORMAT.value
    if header.cpu != CPU_NUMBER:
        return OpenError.OTHER_CPU.value
    return _OK


@inline
def _crc32(address: int, size: int) -> int:
    crc = 0xFFFF_FFFF
    for index in range(size):
        crc ^= _byte_at(address, index).value
        for _ in range(8):
            crc = (crc >> 1) ^ (_CRC_POLYNOMIAL if crc & 1 else 0)
    return crc ^ 0xFFFF_FFFF


def _text(code: Code, text: str) -> Value:
    """The address of a constant C string."""
    module = code.builder.module
    data = bytearray(text.encode() + b"\0")
    constant = cgutils.global_constant(module, module.get_unique_name("text"), ir.ArrayType(BYTE, len(data))(data))
    return Value(code, code.builder.ptrtoint(constant, INT))


@kernel
def _read_mode(code: Code) -> Value:
    return _text(code, "rbe")  # e: a child that another thread starts meanwhile does not inherit the file


@kernel
def _message(code: Code, status: Value) -> Value:
    found = Variable(_text(code, "no such status"))
    for known, text in _MESSAGES.items():
        found.set(status.differs(known.value).where(found.get(), _text(code, text)))
    return found.get()
