"""The compiled step: `push` answers a tick, `work` catches up between ticks, and `reset` and `prime` start a state.

They take the addresses of the three blocks that `tables` describes, and use nothing else: no global
variable, no allocation and no Python object. So any thread may run them, on its own scratch.

A series' *slack* is how many ticks may pass before an answer needs its newest column. The column of slack s
for tick t is thus due at tick t + s, its *deadline*. An answer waits only for the columns that are due; the
others are catch-up. A *pass* computes one tick's columns for a range of slack.

A column reads only columns of its own or older ticks, whose deadlines are no later than its own. So passes
may come in any order that keeps one rule: before a tick is computed up to a deadline, all older ticks are.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from ticktrim.engine.kernels import cpu, rows
from ticktrim.engine.kernels.passes import FREESTANDING, RUN_PASS, inline
from ticktrim.engine.kernels.records import int64_at, program_at, state_at
from ticktrim.engine.kernels.simd import INT, WORD, Code, Value, kernel
from ticktrim.engine.kernels.tables import MAX_BEHIND, VECTOR_BYTES, Progress, Status

_NO_DENORMALS = 0x8040  # x86's flush-to-zero and denormals-are-zero bits: denormals make a product many times slower
_BURST_BEHIND = 3  # a push that finds this many older ticks unfinished is in a burst
_BURST_ANSWERS = 4  # in a burst, one pass does the work for up to this many answers, which fills a product's tiles


@numba.njit(**FREESTANDING)
def push(program: int, scratch: int, state: int, tick: int, is_float64: bool) -> int:
    """Adds the tick at this address to the window, and returns a `Status`. An answer's signal is in the state."""
    header = program_at(program, 0)
    counters = state_at(state, 0)
    if not enter(program, scratch, state, tick, is_float64):
        return Status.REFUSED.value

    newest = counters.seen - 1
    control = disable_denormals(())
    if counters.levels == 1:  # no later answer counts, so older ticks get only the columns that this one reads
        for older in range(counters.oldest, newest):
            RUN_PASS(program, scratch, state, older, 0, min(newest + 1 - older, header.levels), 1)
        counters.oldest = newest
    while counters.oldest <= newest:
        chosen, stop = _next_pass_for_answer(header, counters)
        _advance(program, scratch, state, chosen, stop)
        if chosen >= newest:
            break
    restore_denormals((control,))

    if counters.seen < header.least_ticks:
        return Status.WARMING_UP.value
    if rows.has_nonfinite((state + header.state_signal, header.signal_size, header.signal_is_float64, False)):
        if header.carried_size:  # the cause would never leave a running state
            _restart(program, state, 0)
        return Status.OVERFLOWED.value
    return Status.ANSWERED.value


@numba.njit(**FREESTANDING)
def work(program: int, scratch: int, state: int, budget_ns: int) -> int:
    """Catches up for about `budget_ns`, and for at least one pass, nearest deadline first. Returns a `Progress`."""
    header = program_at(program, 0)
    counters = state_at(state, 0)
    newest = counters.seen - 1
    control = disable_denormals(())
    while counters.oldest <= newest:
        chosen, stop = _next_pass_for_catch_up(program, counters, budget_ns)
        spent_ns = _cost_ns(program, stop) - _cost_ns(program, counters.done[chosen % MAX_BEHIND])
        _advance(program, scratch, state, chosen, stop)
        if counters.oldest > newest:
            _prefetch_weights((program + header.answer_weights, header.prefetch_size))
        budget_ns -= spent_ns
        if budget_ns < spent_ns:  # another such pass would not fit
            break
    restore_denormals((control,))

    if counters.oldest > newest:
        return Progress.DONE.value
    # The next answer needs the newest tick's levels 0 and 1.
    if newest - counters.oldest < MAX_BEHIND and counters.done[newest % MAX_BEHIND] > 1:
        return Progress.READY.value
    return Progress.NOT_READY.value


@numba.njit(**FREESTANDING)
def reset(program: int, state: int) -> None:
    """Makes an empty window of a block of `state_size` bytes, whatever it held."""
    _restart(program, state, 0)


@numba.njit(**FREESTANDING)
def prime(program: int, scratch: int, state: int, ticks: int, count: int, is_float64: bool) -> int:
    """`reset`, and then fills the window with the last of (count, features) ticks, leaving all work on it for later.

    If `push` would refuse any of them, it changes nothing and returns that `Status`.
    """
    header = program_at(program, 0)
    tick_size = header.features * (8 if is_float64 else 4)
    if count < 0:
        return Status.REFUSED.value
    for index in range(count):
        if not _is_allowed(header, _in_precision(header, scratch, ticks + index * tick_size, is_float64)):
            return Status.REFUSED.value
    kept = min(count, header.window)
    for index in range(kept):
        tick = ticks + (count - kept + index) * tick_size
        rows.copy_numbers((_ring_row(header, state, index), header.tick_is_float64, tick, is_float64, header.features))
    _restart(program, state, kept)
    return Status.ANSWERED.value


@inline
def _restart(program: int, state: int, seen: int) -> None:
    # Only carried state needs clearing: no answer reads any other column from before its window.
    header = program_at(program, 0)
    first_carried = program + header.first_carried
    rows.copy_numbers((state + header.state_carried, False, first_carried, False, header.carried_size // 4))
    counters = state_at(state, 0)
    counters.seen = seen
    counters.oldest = 0
    counters.first_answer = max(seen, header.window - 1)
    counters.levels = header.levels
    for index in range(MAX_BEHIND):
        counters.done[index] = 0


@inline
def _ring_row(header: Any, state: int, tick: int) -> int:
    return state + header.state_ticks + tick % header.window * header.tick_size


@inline
def _in_precision(header: Any, scratch: int, tick: int, is_float64: bool) -> int:
    """The address of the tick in the model's own precision: where it is, or in scratch."""
    if is_float64 == header.tick_is_float64:
        return tick
    converted = scratch + header.scratch_tick
    rows.copy_numbers((converted, header.tick_is_float64, tick, is_float64, header.features))
    return converted


@inline
def _is_allowed(header: Any, tick: int) -> bool:
    precision = header.tick_is_float64
    return not rows.has_nonfinite((tick, header.features * (8 if precision else 4), precision, header.missing))


@inline
def enter(program: int, scratch: int, state: int, tick: int, is_float64: bool) -> bool:
    """Copies the tick into the ring, if it is finite in the model's own precision, but for missing values."""
    header = program_at(program, 0)
    counters = state_at(state, 0)
    precision = header.tick_is_float64
    tick = _in_precision(header, scratch, tick, is_float64)
    if not _is_allowed(header, tick):
        return False
    rows.copy_numbers((_ring_row(header, state, counters.seen), precision, tick, precision, header.features))
    counters.seen += 1
    return True


@inline
def _advance(program: int, scratch: int, state: int, tick: int, stop: int) -> None:
    """Computes the tick's levels of slack below `stop` that are not yet done."""
    counters = state_at(state, 0)
    RUN_PASS(program, scratch, state, tick, counters.done[tick % MAX_BEHIND], stop, 1)
    if stop == counters.levels:
        counters.done[tick % MAX_BEHIND] = 0  # for the tick that uses this entry next
        counters.oldest += 1
    else:
        counters.done[tick % MAX_BEHIND] = stop


@inline
def _next_pass_before(counters: Any, deadline: int) -> tuple[int, int]:
    """The oldest tick that lacks a column due before `deadline`, and the level at which its pass should stop."""
    tick = counters.oldest
    while tick + counters.done[tick % MAX_BEHIND] >= deadline:
        tick += 1
    return tick, min(deadline - tick, counters.levels)


@inline
def _next_pass_for_answer(header: Any, counters: Any) -> tuple[int, int]:
    """The next pass on the way to the newest tick's answer, as its tick and the level at which it stops."""
    newest = counters.seen - 1
    behind = newest - counters.oldest
    if behind >= MAX_BEHIND:
        return counters.oldest, counters.levels
    deadline = newest + 1
    if behind >= _BURST_BEHIND and header.least_levels > 1:
        deadline = (newest // _BURST_ANSWERS + 1) * _BURST_ANSWERS
    tick, stop = _next_pass_before(counters, deadline)
    if tick == newest:
        return tick, 1  # level 0 is the answer itself
    return tick, stop


@inline
def _next_pass_for_catch_up(program: int, counters: Any, budget_ns: int) -> tuple[int, int]:
    """The next pass of a slice that takes the newest tick as far as the budget allows, or the oldest if far behind."""
    newest = counters.seen - 1
    leading = counters.oldest if newest - counters.oldest >= MAX_BEHIND else newest
    stop = _affordable_stop(program, counters.levels, counters.done[leading % MAX_BEHIND], budget_ns)
    return _next_pass_before(counters, leading + stop)


@inline
def _affordable_stop(program: int, levels: int, start: int, budget_ns: int) -> int:
    """The level that a pass from `start` reaches within the budget.

    A tile of several rows costs little more than one row. So a pass takes at least `least_levels`, and leaves
    no remainder of half that or less.
    """
    least = program_at(program, 0).least_levels
    limit_ns = _cost_ns(program, start) + budget_ns
    stop = start + least
    while stop < levels and _cost_ns(program, stop + 1) <= limit_ns:
        stop += 1
    return levels if stop + least // 2 >= levels else stop


@inline
def _cost_ns(program: int, level: int) -> int:
    """The estimated time for one tick's work below this level."""
    return int64_at(program + program_at(program, 0).costs, level).value


@kernel
def disable_denormals(code: Code) -> Value | None:
    """Returns the thread's floating-point control register as it was."""
    if not cpu.X86:
        return None
    slot = cgutils.alloca_once(code.builder, WORD)
    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), Value(code, slot))
    control = Value(code, code.builder.load(slot)).convert("zext", INT)
    _set_control(code, (control & ~_NO_DENORMALS) + _NO_DENORMALS)
    return control


@kernel
def restore_denormals(code: Code, control: Value) -> None:
    if cpu.X86:
        _set_control(code, control)


def _set_control(code: Code, control: Value) -> None:
    slot = cgutils.alloca_once_value(code.builder, control.convert("trunc", WORD).ir)
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), Value(code, slot))


@kernel
def _prefetch_weights(code: Code, address: Value, size: Value) -> None:
    """Reads memory into the cache, back to front, so that a smaller cache keeps what is needed first.

    It uses atomic loads: a CPU drops most of so many prefetch instructions, and LLVM drops unused plain loads.
    """
    for at in code.range(size, VECTOR_BYTES):
        code.builder.load_atomic(code.pointer(WORD, address, size - VECTOR_BYTES - at), "monotonic", 4)
