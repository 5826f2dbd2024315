"""Python's way into the step: loads its machine code, and makes Python functions of its entry points.

They trust the addresses that they are given. `python_calls` has the quick ones, and the others go through ctypes.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ticktrim.engine.kernels.cache import object_files
from ticktrim.engine.kernels.cpu import CPU, CPU_VARIABLE, host_cpus
from ticktrim.engine.kernels.loader import load
from ticktrim.errors import TicktrimError

# What `python_calls` recognises arguments by, in the order in which it reads them.
KNOWN_OBJECTS = (bytes, np.ndarray, np.dtype(np.float32), np.dtype(np.float64))

_METH_FASTCALL = 0x80


@dataclass(frozen=True)
class Bindings:
    """The functions of `step`, `scoring`, `bounds` and `python_calls`, for Python."""

    # These let go of Python's lock while they run.
    push_array: Callable[[int, int, int, Any], int]
    work: Callable[[int, int, int, int], int]
    score: Callable[[int, int, int, int, int, int, int], object]
    push_many: Callable[[int, int, int, int, int, int, int], object]
    mark_far: Callable[[int, bool, int, int, int, int], object]
    # These are for a server, and keep the lock: winning it back from a busy thread takes longer than they do.
    reset: Callable[[int, int], object]
    prime: Callable[[int, int, int, int, int, bool], int]
    push_bytes_with_gil: Callable[[int, int, int, bytes, bool], bytes | int]
    work_with_gil: Callable[[int, int, int, int], int]
    last_far: Callable[[bytes, bool, bytes], int]


@cache
def bindings() -> Bindings:
    """Loads the step from the cache, or compiles it."""
    if CPU not in host_cpus():
        raise TicktrimError(f"{CPU_VARIABLE} is {CPU.name}, and this machine cannot run that kind of CPU's code")
    address_of = load(object_files(CPU, "step", "python"))

    def quick(name: str) -> Any:
        return _builtin_function(name, address_of(f"ticktrim_python_{name}"))

    def plain(name: str, argument_count: int, keeps_gil: bool) -> Any:
        prototype = ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE
        return prototype(ctypes.c_int64, *[ctypes.c_int64] * argument_count)(address_of(f"ticktrim_step_{name}"))

    return Bindings(
        push_array=quick("push_array"),
        work=quick("work"),
        score=plain("score", 7, keeps_gil=False),
        push_many=plain("push_many", 7, keeps_gil=False),
        mark_far=plain("mark_far", 6, keeps_gil=False),
        reset=plain("reset", 2, keeps_gil=True),
        prime=plain("prime", 6, keeps_gil=True),
        push_bytes_with_gil=quick("push_bytes_with_gil"),
        work_with_gil=quick("work_with_gil"),
        last_far=quick("last_far"),
    )


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _builtin_function(name: str, address: int) -> Any:
    definition = _MethodDefinition(name.encode(), address, _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # never freed: the function reads it until Python ends
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(definition), KNOWN_OBJECTS, None)
