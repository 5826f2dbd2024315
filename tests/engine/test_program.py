"""The three blocks of memory: a program that nothing writes, scratch for each thread, state for each symbol."""

import ctypes
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.engine import networks
from tests.engine.networks import deeplob_like, model_of, quantized, random_rows, streamed
from ticktrim.engine.compiled_stream import CompiledStream
from ticktrim.engine.kernels.bindings import bindings
from ticktrim.engine.kernels.tables import Status
from ticktrim.engine.planner.layout import make_program
from ticktrim.engine.program import Scratch, State, ThreadScratch


@pytest.fixture(params=["float", "static", "dynamic", *range(12)])
def network(request):
    if isinstance(request.param, int):
        return networks.random_network(request.param)
    return deeplob_like() if request.param == "float" else quantized(deeplob_like(), request.param)


def program_of(network):
    return make_program(network, [network.output])


def stream_of(program):
    return CompiledStream(program, ThreadScratch(program))


def before_a_guard_page(size):
    """Bytes that are followed by a page on which any access kills the process."""
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + usable), mmap.PAGESIZE, 0) == 0
    return pages[usable - size : usable]


def test_a_program_runs_from_a_file_mapped_read_only(network, tmp_path):
    """A write to the mapping would kill the process, and an address kept in the program would find it wiped."""
    program, rows = program_of(network), random_rows(network, 60)
    expected = streamed(stream_of(program), rows)
    assert not program.memory.flags.writeable
    assert program.memory.tobytes() == program_of(network).memory.tobytes()

    program.memory.tofile(tmp_path / "program")
    program.memory.flags.writeable = True
    program.memory[:] = 0xFF
    mapped = replace(program, memory=np.memmap(tmp_path / "program", np.uint8, "r"))
    networks.assert_timing_never_matters_to(lambda: stream_of(mapped), network.signature.window, rows, expected)


def test_the_step_needs_nothing_in_scratch_or_a_new_state_and_stays_within_its_blocks(network):
    program, rows, step = program_of(network), random_rows(network, 60), bindings()
    expected = streamed(stream_of(program), rows)
    code, scratch, state, tick = (
        before_a_guard_page(size)
        for size in (program.memory.size, program.header["scratch_size"], program.state_bytes, rows[0].nbytes)
    )
    code[:] = program.memory
    state[:] = 0xFF  # NaNs, and counters of -1
    blocks = (code.ctypes.data, scratch.ctypes.data, state.ctypes.data)
    signal = np.ndarray(expected[0].shape, np.float32, state, program.header["state_signal"])

    step.reset(code.ctypes.data, state.ctypes.data)
    signals = []
    for row in rows:
        tick[:] = row.view(np.uint8)
        scratch[:] = 0xFF
        if step.push_array(*blocks, tick.view(np.float32)) == Status.ANSWERED:
            signals.append(signal.copy())
        scratch[:] = 0xFF
        step.work(*blocks, 300)
    np.testing.assert_array_equal(signals, expected)


def test_a_state_can_move_between_any_two_ticks():
    network = deeplob_like()
    program, rows, step = program_of(network), random_rows(network, 60), bindings()
    scratch, state, signals = Scratch(program), State(program), []
    step.reset(program.address, state.address)
    for row in rows:
        old, state = state, State(program)
        state.memory[:] = old.memory
        old.memory[:] = 0xFF
        if step.push_array(program.address, scratch.address, state.address, row) == Status.ANSWERED:
            signals.append(state.signal.copy())
    np.testing.assert_array_equal(signals, streamed(stream_of(program), rows))


def slow_model():
    """Most of a tick's time goes on the compiled step, so that threads overlap within it."""
    draft = networks.Draft(60, 8)
    draft.recurrent("lstm", 96)
    draft.last()
    return model_of(draft.network())


@pytest.mark.parametrize("between", [lambda stream: stream.prepare(), lambda _: None], ids=["prepare", "push alone"])
def test_threads_give_the_same_bits_as_one_thread(between):
    model = slow_model()
    feeds = [random_rows(model, 400, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda rows: streamed(model.stream(), rows, between), feeds))
    np.testing.assert_array_equal(together, [streamed(model.stream(), rows) for rows in feeds])


def test_a_stream_uses_the_scratch_of_the_thread_that_calls_it():
    network = deeplob_like()
    program = program_of(network)
    scratch = ThreadScratch(program)
    stream, rows = CompiledStream(program, scratch), random_rows(network, 30)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(streamed, stream, rows).result()
        assert pool.submit(lambda: scratch.memory.any()).result()
    assert not scratch.memory.any()


@pytest.mark.parametrize(
    ("call", "lets_go"),
    [
        (lambda stream, tick: stream.push(tick), True),
        (lambda stream, tick: stream.prepare(), True),
        (lambda stream, tick: stream.push_bytes(tick.tobytes(), False), False),
        (lambda stream, tick: stream.work(1e6), False),
    ],
    ids=["push", "prepare", "push_bytes", "work"],
)
def test_only_a_servers_calls_keep_pythons_lock(call, lets_go):
    """With an endless switch interval, a waiting thread runs only if this one lets go of the lock itself."""
    model = slow_model()
    stream, rows = model.stream(), random_rows(model, 60)
    inside, seen_inside, stop = [False], [], threading.Event()

    def watch():
        while not stop.wait(1e-4):
            seen_inside.append(inside[0])

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for _ in range(2000 if lets_go else 20):
            stream.prime(rows)
            inside[0] = True
            call(stream, rows[0])
            inside[0] = False
            if any(seen_inside):
                break
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        watcher.join()
    assert any(seen_inside) == lets_go
