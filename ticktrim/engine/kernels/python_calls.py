"""The step's entry points for Python, written against CPython's C interface as METH_FASTCALL functions.

An answer takes about a microsecond, to which ctypes would add as much again. These read their arguments in
place. They check a tick, and trust the addresses of the blocks. Every Python object is its address here.

Each gets `known`, the tuple `bindings.KNOWN_OBJECTS`, then the address of its arguments, and their count.
"""

from typing import Any

import numpy as np
from numba.core.types import ExternalFunction, int32, int64, void

from ticktrim.engine.kernels.passes import inline
from ticktrim.engine.kernels.records import accessor, int64_at, program_at
from ticktrim.engine.kernels.symbols import LAST_FAR, PUSH, WORK
from ticktrim.engine.kernels.tables import Status

_from_int: Any = ExternalFunction("PyLong_AsSsize_t", int64(int64))
_new_int: Any = ExternalFunction("PyLong_FromSsize_t", int64(int64))
_new_bytes: Any = ExternalFunction("PyBytes_FromStringAndSize", int64(int64, int64))
_is_true: Any = ExternalFunction("PyObject_IsTrue", int32(int64))
_release_gil: Any = ExternalFunction("PyEval_SaveThread", int64())
_take_gil: Any = ExternalFunction("PyEval_RestoreThread", void(int64))
_raise_type_error: Any = ExternalFunction("PyErr_BadArgument", int32())


def _fields_from(start: int, *names: str) -> Any:
    """Numba code's view of an object's fields of 8 bytes."""
    offsets = [start + 8 * index for index in range(len(names))]
    return accessor(np.dtype({"names": list(names), "formats": ["i8"] * len(names), "offsets": offsets}))


_OBJECT_HEADER = object.__basicsize__
_BYTES_HEADER = bytes.__basicsize__ - 1  # its data follows, and always ends in a zero
_object_at = _fields_from(_OBJECT_HEADER - 8, "type", "size")
_known_at = _fields_from(tuple.__basicsize__, "bytes", "ndarray", "float32", "float64")
_array_at = _fields_from(_OBJECT_HEADER, "data", "ndim", "shape", "strides", "base", "dtype")  # numpy's PyArrayObject
_push_arguments_at = _fields_from(0, "program", "scratch", "state", "tick", "doubles")
_work_arguments_at = _fields_from(0, "program", "scratch", "state", "budget_ns")
_far_arguments_at = _fields_from(0, "rows", "doubles", "bounds")
_BOUNDS_BYTES = 16  # for each column


def push_array(known: int, arguments: int, count: int) -> int:
    """(program, scratch, state, tick) -> a `Status`. It refuses all but a contiguous array of float32 or float64."""
    if count != 4:
        return _raise_type_error()
    given = _push_arguments_at(arguments, 0)
    program = _from_int(given.program)
    if not _is_row(_known_at(known, 0), given.tick, program_at(program, 0).features):
        return _new_int(Status.REFUSED.value)
    scratch = _from_int(given.scratch)
    state = _from_int(given.state)
    array = _array_at(given.tick, 0)
    tick = array.data
    is_float64 = array.dtype == _known_at(known, 0).float64
    thread = _release_gil()
    status = PUSH(program, scratch, state, tick, is_float64)
    _take_gil(thread)
    return _new_int(status)


def push_bytes_with_gil(known: int, arguments: int, count: int) -> int:
    """(program, scratch, state, tick, doubles) -> the signal's bytes, or the `Status` that says why there is none."""
    if count != 5:
        return _raise_type_error()
    given = _push_arguments_at(arguments, 0)
    program = _from_int(given.program)
    header = program_at(program, 0)
    is_float64 = _is_true(given.doubles) > 0
    tick = _object_at(given.tick, 0)
    if tick.type != _known_at(known, 0).bytes or tick.size != header.features * (8 if is_float64 else 4):
        return _new_int(Status.REFUSED.value)
    state = _from_int(given.state)
    status = PUSH(program, _from_int(given.scratch), state, given.tick + _BYTES_HEADER, is_float64)
    if status == Status.ANSWERED.value:
        return _new_bytes(state + header.state_signal, header.signal_size)
    return _new_int(status)


def work(known: int, arguments: int, count: int) -> int:
    """(program, scratch, state, budget_ns) -> a `Progress`."""
    return _work(arguments, count, False)


def work_with_gil(known: int, arguments: int, count: int) -> int:
    return _work(arguments, count, True)


def last_far(known: int, arguments: int, count: int) -> int:
    """(rows, doubles, bounds) -> `bounds.last_far`. Rows and bounds are bytes."""
    if count != 3:
        return _raise_type_error()
    given = _far_arguments_at(arguments, 0)
    rows = _object_at(given.rows, 0)
    bounds = _object_at(given.bounds, 0)
    if rows.type != _known_at(known, 0).bytes or bounds.type != rows.type or bounds.size < _BOUNDS_BYTES:
        return _raise_type_error()
    is_float64 = _is_true(given.doubles) > 0
    features = bounds.size // _BOUNDS_BYTES
    ticks = given.rows + _BYTES_HEADER
    return _new_int(LAST_FAR(ticks, is_float64, features, given.bounds + _BYTES_HEADER, rows.size))


ENTRY_POINTS = (push_array, push_bytes_with_gil, work, work_with_gil, last_far)


@inline
def _is_row(known: Any, tick: int, features: int) -> bool:
    if _object_at(tick, 0).type != known.ndarray:
        return False
    array = _array_at(tick, 0)
    ndim = array.ndim & 0xFFFF_FFFF  # a C int, with padding after it
    if ndim != 1 or int64_at(array.shape, 0).value != features:
        return False
    stride = int64_at(array.strides, 0).value
    return (array.dtype == known.float32 and stride == 4) or (array.dtype == known.float64 and stride == 8)


@inline
def _work(arguments: int, count: int, keeps_gil: bool) -> int:
    if count != 4:
        return _raise_type_error()
    given = _work_arguments_at(arguments, 0)
    program = _from_int(given.program)
    scratch = _from_int(given.scratch)
    state = _from_int(given.state)
    budget_ns = _from_int(given.budget_ns)
    if keeps_gil:
        return _new_int(WORK(program, scratch, state, budget_ns))
    thread = _release_gil()
    progress = WORK(program, scratch, state, budget_ns)
    _take_gil(thread)
    return _new_int(progress)
