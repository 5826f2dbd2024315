"""Python's way into the step: loads its C functions, and wraps them for Python to call.

An answer takes about a microsecond, so ctypes or numba's dispatch on types would add a third to it. These
wrappers skip both, and so check nothing: their callers must give exactly the types and sizes that they expect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.types import ExternalFunction, boolean, float32, float64, int64, void
from numba.extending import intrinsic

from ticktrim.engine.kernels import step
from ticktrim.engine.kernels.cache import compiled, define_symbol
from ticktrim.engine.kernels.passes import FREESTANDING, RUN_PASS, run_pass
from ticktrim.engine.kernels.simd import INT

_BLOCKS = (int64, int64, int64)  # the addresses of program, scratch and state
_PUSH: Any = ExternalFunction("ticktrim_push", int64(*_BLOCKS, int64, boolean))
_WORK: Any = ExternalFunction("ticktrim_work", int64(*_BLOCKS, int64))


@dataclass(frozen=True)
class Bindings:
    """The functions of `step`, for Python."""

    reset: Callable[[int, int], object]
    prime: Callable[[int, int, int, int], object]
    # These let go of Python's lock while they run. A tick is a contiguous array with one axis.
    push_float32: Callable[[int, int, int, np.ndarray], int]
    push_float64: Callable[[int, int, int, np.ndarray], int]
    work: Callable[[int, int, int, int], int]
    # These are for a server, and keep the lock: winning it back from a busy thread takes longer than they do.
    push_bytes_with_gil: Callable[[int, int, int, bytes, bool], int]
    work_with_gil: Callable[[int, int, int, int], int]


@cache
def bindings() -> Bindings:
    """Loads the step from the cache, or compiles it."""
    define_symbol(RUN_PASS, run_pass)
    define_symbol(_PUSH, step.push)
    define_symbol(_WORK, step.work)
    return Bindings(
        reset=compiled(step.reset, void(int64, int64)),
        prime=compiled(step.prime, void(int64, int64, int64, int64)),
        push_float32=_wrap(_push_array, float32[::1], nogil=True),
        push_float64=_wrap(_push_array, float64[::1], nogil=True),
        work=_wrap(_work, int64, nogil=True),
        push_bytes_with_gil=_wrap(_push_bytes, numba.typeof(b""), boolean, nogil=False),
        work_with_gil=_wrap(_work, int64, nogil=False),
    )


def _wrap(function: Callable[..., int], *arguments: Any, nogil: bool) -> Callable[..., int]:
    dispatcher = numba.njit(function, nogil=nogil, no_cfunc_wrapper=True, **FREESTANDING)  # type: ignore[call-overload]
    return compiled(dispatcher, int64(*_BLOCKS, *arguments))


def _push_array(program: int, scratch: int, state: int, tick: np.ndarray) -> int:
    return _PUSH(program, scratch, state, _address_of(tick), tick.itemsize == 8)


def _push_bytes(program: int, scratch: int, state: int, tick: bytes, is_float64: bool) -> int:
    return _PUSH(program, scratch, state, _address_of(tick), is_float64)


def _work(program: int, scratch: int, state: int, budget_ns: int) -> int:
    return _WORK(program, scratch, state, budget_ns)


def _generate_address(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    buffer = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.ptrtoint(buffer.data, INT)


_address_of: Any = intrinsic(lambda _, buffer: (int64(buffer), _generate_address))
