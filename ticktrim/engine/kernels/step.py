"""The compiled step: takes a tick and answers it, or does a slice of left-over work.

A series' slack is how many ticks may pass before an answer needs its newest column. A pass computes, for
one tick, the series in a range of slack. One rule keeps every order of passes right: an older tick is never
worked off to an earlier deadline (tick + slack) than a newer one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ticktrim.engine.kernels import cpu, products, rows, tables
from ticktrim.engine.kernels.cache import compiled
from ticktrim.engine.kernels.simd import INT, WORD, Code, Value, kernel
from ticktrim.engine.kernels.tables import (
    ANSWERED,
    INBOX,
    MAX_BEHIND,
    OVERFLOWED,
    PUSH_DOUBLES,
    REFUSED,
    WARMING_UP,
    Kernel,
)

_NO_DENORMALS = 0x8040  # in x86's control register: they would make a product many times slower
_BURST_LEVELS = 4

_inline = numba.njit(inline="always")


def _table(dtype: np.dtype) -> Any:
    """A function from an address and an index to that entry of a table."""
    record = numba.from_dtype(dtype)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address = builder.add(arguments[0], builder.mul(arguments[1], INT(dtype.itemsize)))
        return builder.inttoptr(address, context.get_value_type(record))

    return intrinsic(lambda _, address, index: (record(types.int64, types.int64), generate))


_state, _plan, _operation = _table(tables.STATE), _table(tables.PLAN), _table(tables.OPERATION)
_series, _operand, _finish = _table(tables.SERIES), _table(tables.OPERAND), _table(tables.FINISH)
_number = _table(np.dtype([("value", "i8")]))


@kernel
def _exchange_control(code: Code, keep: Value, add: Value) -> Value | None:
    """Sets the floating-point control register to `old & keep | add`, and returns the old."""
    if not cpu.X86:
        return None
    slot = cgutils.alloca_once(code.builder, WORD)
    pointer = Value(code, code.builder.bitcast(slot, cgutils.voidptr_t))
    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), pointer)
    old = Value(code, code.builder.load(slot)).convert("zext", INT)
    code.builder.store(((old & keep) + add).convert("trunc", WORD).ir, slot)
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
    return old


@kernel
def _recall(code: Code, address: Value, size: Value) -> None:
    """Reads memory into the cache, back to front, so that a smaller cache keeps what is needed first.

    A CPU drops most of so many prefetches, and LLVM would drop plain loads whose values go unused.
    """
    for at in code.range(size, tables.VECTOR_BYTES):
        code.builder.load_atomic(code.pointer(WORD, address, size - tables.VECTOR_BYTES - at), "monotonic", 4)


@_inline
def _enter(memory: int, as_doubles: bool) -> bool:
    """Moves the arriving tick into the ring, if it is finite in the model's own precision."""
    state, inbox = _state(memory, 0), memory + INBOX
    plan = _plan(state.plan, 0)
    size = plan.tick_size
    if as_doubles:
        rows.copy((inbox, inbox + (1 + plan.window) * size, size, 1 - plan.double_tick))
    if rows.spoiled((inbox, size, plan.double_tick)):
        return False
    rows.copy((inbox + (1 + state.seen % plan.window) * size, inbox, size, 0))
    state.seen += 1
    return True


@_inline
def _find_rows(memory: int, base: int, op: Any, tick: int, start: int, stop: int) -> int:
    """Writes the addresses of the operation's rows in this pass, and counts those rows."""
    addresses, per_series = base + _plan(base, 0).addresses, op.positions * op.slots
    least_reach = _state(memory, 0).first_answer - tick  # less, and no answer will ever read it
    found = 0
    for index in range(op.series_count):
        series = _series(base + op.series, index)
        if series.slack >= stop:
            break
        if series.slack < start or series.reach < least_reach:
            continue
        for slot in range(per_series):
            operand = _operand(base + op.operands, index * per_series + slot)
            address = (memory if operand.depth else base) + operand.offset
            if operand.depth > 1:
                address += np.int64(np.uint64(tick - operand.lag) % np.uint64(operand.depth)) * operand.size
            _number(addresses, found * per_series + slot).value = address
        found += 1
    return found * op.positions


@_inline
def _run(base: int, op: Any, count: int) -> None:
    plan = _plan(base, 0)
    found, slots, channels = base + plan.addresses, op.slots, op.channels
    segments, weights = base + op.segments, base + op.weights
    if op.kernel == Kernel.PRODUCT and op.variant and count == 1:
        nonzeros = base + plan.nonzeros
        products.sparse_product((found, slots, channels, op.inner, segments, weights, op.weight_rows, nonzeros))
    elif op.kernel == Kernel.PRODUCT:
        products.product((found, count, slots, channels, op.inner, segments, weights, op.weight_rows))
    elif op.kernel == Kernel.INT8_PRODUCT:
        scales = base + op.scales
        products.int8_product((found, count, slots, channels, op.inner, segments, weights, op.weight_rows, scales))
    elif op.kernel == Kernel.FOLD:
        rows.fold((found, count, slots, op.variant, op.double, channels, op.inner, segments, weights))
    elif op.kernel == Kernel.CELL:
        rows.cell((found, count, slots, op.variant, channels))
    elif op.kernel == Kernel.JOIN:
        rows.join((found, count, slots, segments))
    elif op.kernel == Kernel.GATHER:
        rows.gather((found, count, slots, op.double, channels))
    elif op.kernel == Kernel.QUANTIZE:
        rows.quantize((found, count, slots, op.variant, channels, base + op.scales))
    else:
        rows.cast((found, count, slots, channels))
    for index in range(op.finish_count):
        finish = _finish(base + op.finishes, index)
        rows.finish((found, count, slots, finish.function, op.double, channels, base + finish.parameters))


@_inline
def _slice_end(base: int, levels: int, start: int, budget_ns: int) -> int:
    """How far a pass from `start` gets. A few rows cost little more than one, so it takes at least those."""
    plan = _plan(base, 0)
    affordable = _number(base + plan.costs, start).value + budget_ns
    stop = start + plan.least_levels
    while stop < levels and _number(base + plan.costs, stop + 1).value <= affordable:
        stop += 1
    return levels if stop + plan.least_levels // 2 >= levels else stop


@_inline
def _next_pass(state: Any, budget_ns: int) -> tuple[int, int]:
    """The tick and the level of slack to work off next, for an answer or else for the nearest deadline."""
    newest, tick = state.seen - 1, state.oldest
    leading = tick if newest - tick >= MAX_BEHIND else newest
    if budget_ns >= 0:
        deadline = leading + _slice_end(state.plan, state.levels, state.done[leading % MAX_BEHIND], budget_ns)
    elif leading < newest:
        deadline = leading + state.levels
    elif newest - tick > 2 and _plan(state.plan, 0).least_levels > 1:
        deadline = (newest // _BURST_LEVELS + 1) * _BURST_LEVELS  # in a burst, batch the next few answers' work
    else:
        deadline = newest + 1
    while tick + state.done[tick % MAX_BEHIND] >= deadline:
        tick += 1
    return tick, 1 if budget_ns < 0 and tick == newest else min(deadline - tick, state.levels)


@numba.njit(error_model="numpy", no_cfunc_wrapper=True, _nrt=False)  # type: ignore[call-overload]
def step(memory: int, budget_ns: int) -> int:
    """With `PUSH` or `PUSH_DOUBLES`, answers the tick in the inbox and returns a status.

    With a budget, works for about that long and returns the slack that is left, or -1 if no work is.
    """
    state = _state(memory, 0)
    base, pushing = state.plan, budget_ns < 0
    plan = _plan(base, 0)
    if pushing and not _enter(memory, budget_ns == PUSH_DOUBLES):
        return REFUSED
    newest = state.seen - 1
    control = _exchange_control((~_NO_DENORMALS, _NO_DENORMALS))
    while state.oldest <= newest:
        tick, stop = _next_pass(state, budget_ns)
        start = state.done[tick % MAX_BEHIND]
        for index in range(plan.operation_count):
            op = _operation(base + plan.operations, index)
            if op.least_slack < stop:
                count = _find_rows(memory, base, op, tick, start, stop)
                if count:
                    _run(base, op, count)
        state.done[tick % MAX_BEHIND] = stop % state.levels
        state.oldest += stop == state.levels
        if pushing:
            if tick == newest:
                break
        else:
            if state.oldest > newest:
                _recall((base + plan.first_weights, plan.recall_size))
            spent_ns = _number(base + plan.costs, stop).value - _number(base + plan.costs, start).value
            budget_ns -= spent_ns
            if budget_ns < spent_ns:
                break
    _exchange_control((0, control))
    if not pushing:
        if state.oldest > newest:
            return -1
        return 0 if newest - state.oldest >= MAX_BEHIND else max(state.done[newest % MAX_BEHIND] - 1, 0)
    if state.seen < plan.window:
        return WARMING_UP
    return OVERFLOWED if rows.spoiled((memory + plan.outbox, plan.signal_size, plan.double_signal)) else ANSWERED


@cache
def entry_point() -> Callable[[int, int], int]:
    """`step` without numba's dispatch on types."""
    return compiled(step, types.int64(types.int64, types.int64))
