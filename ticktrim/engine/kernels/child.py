"""A process plans programs and generates kernels for one kind of CPU, so work for any other is done in a child."""

import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from ticktrim.engine.kernels.cpu import CPU_VARIABLE, Cpu
from ticktrim.errors import TicktrimError
from ticktrim.system.process import Child

Result = TypeVar("Result")


def environment_for(cpu: Cpu) -> dict[str, str]:
    """What makes a Python process run this copy of ticktrim, and work for `cpu`."""
    return {
        CPU_VARIABLE: cpu.name,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # numba only generates the code, and must accept the kind's instructions. `compiler` optimises it.
        "NUMBA_DISABLE_JIT": "0",
        "NUMBA_BOUNDSCHECK": "0",
        "NUMBA_DEBUGINFO": "0",
        "NUMBA_OPT": "0",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in cpu.features),
    }


def call_for(cpu: Cpu, function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, in a child that works for `cpu`."""
    with Child(_reply, function, arguments, environment=environment_for(cpu)) as child:
        try:
            failure, result = child.connection.recv()
        except (EOFError, ConnectionError):
            failure = "the compiling process died"
    if failure:
        raise TicktrimError(f"could not compile for {cpu.name}: {failure}")
    return result


def _reply(connection: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        connection.send((None, function(*arguments)))
    except Exception:
        connection.send((traceback.format_exc(), None))
