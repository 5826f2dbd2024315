"""One pass over a program's ops. All arithmetic happens here, and `push` and `work` share its machine code."""

from typing import Any

import numba
import numpy as np
from numba import types

from ticktrim.engine.kernels import attention, choices, products, rows, trees
from ticktrim.engine.kernels.records import int64_at, op_at, operand_at, program_at, series_at, state_at
from ticktrim.engine.kernels.tables import OP, Kernel

_OP_BYTES = OP.itemsize

# For functions that use no Python object, allocate nothing and never raise, so that C could call them too.
FREESTANDING: dict[str, Any] = {"error_model": "numpy", "_nrt": False}

inline = numba.njit(inline="always")


@inline
def _list_rows(program: int, scratch: int, state: int, op: Any, tick: int, start: int, stop: int) -> int:
    """Writes to scratch the addresses for each of the op's rows in this pass, and counts those rows."""
    addresses = scratch + program_at(program, 0).scratch_rows
    per_series = op.positions * op.slots
    least_reach = state_at(state, 0).first_answer - tick  # no answer will read a column that reaches less far
    # Read once: to LLVM, writing an address might change any table.
    series_table = program + op.series
    operand_table = program + op.operands
    found = 0
    for index in range(op.series_count):
        series = series_at(series_table, index)
        if series.slack >= stop:
            break
        if series.slack < start or series.reach < least_reach:
            continue
        for slot in range(per_series):
            operand = operand_at(operand_table, index * per_series + slot)
            # Each `Block` but the program is one bit, which chooses it without a branch.
            block = program + (operand.block & 1) * (scratch - program) + (operand.block >> 1) * (state - program)
            address = block + operand.offset
            if operand.depth > 1:
                column = np.uint64(tick - operand.lag) % np.uint64(operand.depth)  # unsigned division is quicker
                address += np.int64(column) * operand.size
            int64_at(addresses, found * per_series + slot).value = address
        found += 1
    return found * op.positions


@inline
def _repeat_rows(program: int, scratch: int, address_count: int, stream_count: int) -> None:
    """Lists the same rows for each further stream, whose scratch and state follow those of the one before."""
    header = program_at(program, 0)
    addresses = scratch + header.scratch_rows
    block_size = header.scratch_size + header.state_size
    for index in range(address_count):
        address = int64_at(addresses, index).value
        distance = block_size if scratch <= address < scratch + block_size else 0  # all share the program
        for stream in range(1, stream_count):
            int64_at(addresses, stream * address_count + index).value = address + stream * distance


@inline
def _run_op(program: int, scratch: int, op_address: int, row_count: int) -> None:
    op = op_at(op_address, 0)
    call = (program, scratch, op_address, row_count)
    if op.kernel == Kernel.SPARSE_PRODUCT and row_count == 1:
        products.sparse_product(call)
    elif op.kernel == Kernel.PRODUCT or op.kernel == Kernel.SPARSE_PRODUCT:
        products.product(call)
    elif op.kernel == Kernel.NARROW_PRODUCT:
        products.narrow_product(call)
    elif op.kernel == Kernel.INT8_PRODUCT:
        products.int8_product(call)
    elif op.kernel == Kernel.ACCUMULATE:
        rows.accumulate(call)
    elif op.kernel == Kernel.CELL:
        rows.cell(call)
    elif op.kernel == Kernel.JOIN:
        rows.join(call)
    elif op.kernel == Kernel.GATHER:
        rows.gather(call)
    elif op.kernel == Kernel.QUANTIZE:
        rows.quantize(call)
    elif op.kernel == Kernel.CAST:
        rows.cast(call)
    elif op.kernel == Kernel.ATTEND:
        attention.attend(call)
    elif op.kernel == Kernel.CHOOSE:
        choices.choose(call)
    elif op.kernel == Kernel.LOOKUP:
        choices.lookup(call)
    elif op.kernel == Kernel.TREES:
        trees.walk(call)
    if op.epilogue_count:
        rows.epilogue(call)


@numba.njit(**FREESTANDING)
def run_pass(program: int, scratch: int, state: int, tick: int, start: int, stop: int, stream_count: int) -> None:
    """Computes this tick's column of every series with start <= slack < stop. `scoring` has more than one stream."""
    header = program_at(program, 0)
    for index in range(header.op_count):
        op_address = program + header.ops + index * _OP_BYTES
        op = op_at(op_address, 0)
        if op.least_slack < stop:
            row_count = _list_rows(program, scratch, state, op, tick, start, stop)
            if row_count:
                if stream_count > 1:
                    _repeat_rows(program, scratch, row_count * op.slots, stream_count)
                _run_op(program, scratch, op_address, row_count * stream_count)


# Callers reach `run_pass` by this C symbol. Called directly, numba would compile a copy of every kernel into each.
RUN_PASS: Any = types.ExternalFunction("ticktrim_run_pass", types.void(*[types.int64] * 7))
