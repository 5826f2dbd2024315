"""Numba code's view of the tables: `op_at(address, index)` is that entry of the table at that address."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.simd import INT


def accessor(dtype: np.dtype) -> Any:
    record = numba.from_dtype(dtype)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        table, index = arguments
        address = builder.add(table, builder.mul(index, INT(dtype.itemsize)))
        return builder.inttoptr(address, context.get_value_type(record))

    return intrinsic(lambda _, address, index: (record(types.int64, types.int64), generate))


program_at = accessor(tables.PROGRAM)
state_at = accessor(tables.STATE)
op_at = accessor(tables.OP)
series_at = accessor(tables.SERIES)
operand_at = accessor(tables.OPERAND)
int64_at = accessor(np.dtype([("value", "i8")]))
int32_at = accessor(np.dtype([("value", "i4")]))
float32_at = accessor(np.dtype([("value", "f4")]))
float64_at = accessor(np.dtype([("value", "f8")]))
