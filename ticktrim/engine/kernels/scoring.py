"""The compiled loops that answer many recorded ticks.

An answer multiplies one row by all the weights, so its time goes on fetching them. In `score`, several streams
advance together, and each product takes a row from every one. A row's sums do not depend on its neighbours, so the
signals are those of `push`, bit for bit.
"""

import numba

from ticktrim.engine.kernels import step
from ticktrim.engine.kernels.passes import FREESTANDING, RUN_PASS, inline
from ticktrim.engine.kernels.records import int32_at, int64_at, program_at, state_at
from ticktrim.engine.kernels.symbols import PUSH
from ticktrim.engine.kernels.tables import Status


@numba.njit(**FREESTANDING)
def score(program: int, blocks: int, stream_count: int, spacing: int, ticks: int, count: int, signals: int) -> None:
    """Pushes `count` ticks to each of up to `MAX_TOGETHER` streams, which have all seen equally many.

    `blocks` holds a scratch and then a state for each stream. Stream s takes the rows of `ticks` from s × `spacing`
    on, and writes each answer to the same row of `signals`. The ticks must be checked, and in the model's precision.
    """
    header = program_at(program, 0)
    block_size = header.scratch_size + header.state_size
    tick_size = header.features * (8 if header.tick_is_float64 else 4)
    first_state = blocks + header.scratch_size
    counters = state_at(first_state, 0)
    control = step.disable_denormals(())
    for index in range(count):
        for stream in range(stream_count):
            tick = ticks + (stream * spacing + index) * tick_size
            state = first_state + stream * block_size
            step.enter(program, blocks, state, tick, header.tick_is_float64)
        newest = counters.seen - 1
        RUN_PASS(program, blocks, first_state, newest, 0, header.levels, stream_count)
        if newest >= counters.first_answer:
            for stream in range(stream_count):
                signal = first_state + stream * block_size + header.state_signal
                _copy(signals + (stream * spacing + index) * header.signal_size, signal, header.signal_size)
    step.restore_denormals((control,))


@numba.njit(**FREESTANDING)
def push_many(program: int, scratch: int, state: int, ticks: int, count: int, signals: int, seen: int) -> None:
    """`push` for each of `count` ticks in the model's precision.

    Where there is an answer, it writes that to its row of `signals`, and the ticks seen so far to the int64s at `seen`.
    """
    header = program_at(program, 0)
    tick_size = header.features * (8 if header.tick_is_float64 else 4)
    for index in range(count):
        if PUSH(program, scratch, state, ticks + index * tick_size, header.tick_is_float64) == Status.ANSWERED.value:
            _copy(signals + index * header.signal_size, state + header.state_signal, header.signal_size)
            int64_at(seen, index).value = state_at(state, 0).seen


@inline
def _copy(target: int, source: int, size: int) -> None:
    for word in range(size // 4):
        int32_at(target, word).value = int32_at(source, word).value
