"""Swaps, room and ranges, with the test in the place of the transport so that it sets the order of events."""

import asyncio
import weakref
from dataclasses import replace
from functools import wraps
from itertools import pairwise

import numpy as np
import pytest

from testkit.models import FEATURES, WINDOW, lstm
from testkit.talk import expected, random_rows, same
from ticktrim.bundle.manifest import version_of
from ticktrim.errors import InputError
from ticktrim.runtime.counters import Counters
from ticktrim.runtime.limits import Limits, Refusal
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.scheduler import Scheduler
from ticktrim.runtime.sequences import Sequences
from ticktrim.server import run
from ticktrim.server.background import WARM_S, BackgroundWork
from ticktrim.server.inference import Inference
from ticktrim.server.signals import Session
from ticktrim.wire import inference_pb2 as oip
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import encode_tick

LIMITS = Limits(message_bytes=1 << 20, streams=10, symbols=100, state_bytes=1 << 30, sequence_idle_s=600)
MODELS = {version_of(model): model for model in (lstm(0), lstm(1, units=8))}
ROWS = random_rows(400, FEATURES)


def on_a_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


def new_core(**limits):
    return Runtime(warmed(lstm(0), "lstm"), replace(LIMITS, **limits), Scheduler())


def ask(session, symbol, values, **fields):
    return pb.Reply.FromString(session.answer(encode_tick(symbol, 0, np.asarray(values, np.float32), **fields)))


@pytest.mark.parametrize("ticks_per_turn", [0.2, 30])
@on_a_loop
async def test_swaps_amid_ticks_primes_and_resets_lose_nothing(ticks_per_turn):
    """At 30 ticks to each turn of the loop, the swap has to finish under overload."""
    core, random = new_core(), np.random.default_rng(0)
    session, spans, versions = Session(core), {}, []  # a symbol's window is the end of ROWS[start:stop]
    signals = {version: expected(model, ROWS, WINDOW) for version, model in MODELS.items()}

    def one_message():
        name, kind = f"S{random.integers(12)}", random.random()
        start, stop = spans.get(name, (0, 0))
        if kind < 0.02 or stop == len(ROWS):
            ask(session, name, [], action=pb.ACTION_RESET)
            spans.pop(name, None)
        elif kind < 0.06:  # the same length as before, so that only a swap that notices priming gets it right
            start = int(random.integers(200))
            spans[name] = start, start + WINDOW
            ask(session, name, ROWS[start : start + WINDOW], action=pb.ACTION_PRIME)
        else:
            reply = ask(session, name, ROWS[stop])
            spans[name] = start, stop + 1
            assert reply.version == core.model.version
            if stop + 1 - start < WINDOW:
                assert reply.status == pb.STATUS_WARMING_UP
            else:
                assert same(reply.signal, signals[reply.version][stop + 1 - WINDOW])
                versions.append(reply.version)

    models = [await core.load(model) for model in MODELS.values()]
    for turn in range(1, 11):
        swap = asyncio.create_task(core.swap(models[turn % 2]))
        while not swap.done():
            for _ in range(random.poisson(ticks_per_turn)):
                one_message()
            core.idle.resume()
            await asyncio.sleep(0)
        await swap
        for _ in range(100):
            one_message()
    assert sum(one != other for one, other in pairwise(versions)) >= 9


@on_a_loop
async def test_the_new_model_takes_over_caught_up_and_the_old_one_is_freed():
    core = new_core()
    session, old = Session(core), weakref.ref(core.model)
    for name in "ABC":
        ask(session, name, ROWS[:WINDOW], action=pb.ACTION_PRIME)
    old_streams = [id(symbol.stream) for symbol in core.symbols]
    await core.swap(await core.load(lstm(1)))
    assert old() is None and not {id(symbol.stream) for symbol in core.symbols} & set(old_streams)
    assert [symbol.stream.behind for symbol in core.symbols] == [0, 0, 0]


@on_a_loop
async def test_a_cancelled_or_refused_swap_changes_nothing():
    core = new_core()
    session = Session(core)
    for name in range(50):
        ask(session, str(name), ROWS[:WINDOW], action=pb.ACTION_PRIME)
    swap = asyncio.create_task(core.swap(await core.load(lstm(1))))
    for _ in range(4):
        await asyncio.sleep(0)
    swap.cancel()
    await asyncio.wait([swap])
    with pytest.raises(InputError, match="other inputs or outputs"):
        await core.swap(await core.load(lstm(window=WINDOW + 1)))
    reply = ask(session, "49", ROWS[WINDOW])
    assert reply.version == version_of(lstm(0)) and same(
        reply.signal, expected(lstm(0), ROWS[1 : WINDOW + 1], WINDOW)[0]
    )


@on_a_loop
async def test_catch_up_waits_until_the_reply_has_left():
    core = new_core()
    session = Session(core)
    for row in ROWS[:WINDOW]:
        ask(session, "A", row)
    (symbol,) = core.symbols
    core.idle.resume()
    core.idle.replying = True
    await asyncio.sleep(0.01)
    assert symbol.stream.behind > 0
    core.idle.resume()
    for _ in range(1000):
        await asyncio.sleep(0)
    assert symbol.stream.behind == 0


@on_a_loop
async def test_state_memory_is_limited():
    core = new_core(state_bytes=2 * warmed(lstm(0), "").state_bytes)
    session = Session(core)
    errors = [ask(session, name, ROWS[0]).error for name in "ABC"]
    assert [error.reason for error in errors] == ["", "", "limit"] and "--max-state-mb" in errors[2].message


@on_a_loop
async def test_only_a_long_quiet_sequence_is_evicted_and_it_then_gets_an_error():
    core = new_core(symbols=2)
    sequences = Sequences(core)
    sequences.start("busy")
    sequences.start("quiet")
    sequences.use("busy", None)
    with pytest.raises(Refusal, match="limit of 2"):
        sequences.start("new")
    core.limits = replace(core.limits, sequence_idle_s=0)
    sequences.start("new")
    sequences.use("busy", None)
    with pytest.raises(Refusal, match="evicted"):
        sequences.use("quiet", None)


@on_a_loop
async def test_a_sequence_whose_stream_is_open_is_never_evicted():
    sequences, stream = Sequences(new_core(symbols=1, sequence_idle_s=0)), set()
    sequences.start("quiet")
    symbol = sequences.use("quiet", stream)
    with pytest.raises(Refusal, match="limit of 1"):
        sequences.start("new")
    assert sequences.use("quiet", stream) is symbol


@on_a_loop
async def test_abandoned_sequences_do_not_keep_out_a_larger_model():
    larger = warmed(lstm(units=64), "lstm")
    core = new_core(state_bytes=larger.state_bytes)
    sequences = Sequences(core)
    for key in (1, 2):
        sequences.start(key)
    with pytest.raises(InputError, match="does not fit"):
        await core.swap(larger)
    core.limits = replace(core.limits, sequence_idle_s=0)
    await core.swap(larger)
    assert core.model is larger and list(core.symbols) == [sequences.use(2, None)]


@on_a_loop
async def test_shutting_down_waits_for_a_batch_in_progress(monkeypatch):
    monkeypatch.setattr(run, "QUIET_S", 0)
    core, response = new_core(), oip.ModelInferResponse()
    request = oip.ModelInferRequest(model_name="lstm", raw_input_contents=[ROWS.tobytes()])
    request.inputs.add(name="window", datatype="FP32", shape=(len(ROWS) // WINDOW, WINDOW, FEATURES))
    batch = asyncio.create_task(Inference(core)._infer(request.SerializeToString(), response, None, 0))
    await asyncio.sleep(0)
    await run._drain(core)
    assert batch.done() and response.outputs[0].shape[0] == len(ROWS) // WINDOW


@pytest.mark.parametrize(
    ("tick", "far"),
    [
        ([1805, 20, 0.5, -1], False),
        ([2100, 150, 9, -9], False),  # the price drifted by 30 times its range, and the rest had a wild moment
        ([0, 0, 0.5, -1], False),  # an empty level
        ([180_500, 20, 0.5, -1], True),  # cents
        ([20, 1805, 0.5, -1], True),  # swapped columns
        ([1805, 20, 1805, 20], True),  # a raw book where features belong
    ],
)
@on_a_loop
async def test_far_ticks_are_flagged_and_still_enter(tick, far):
    core = new_core()
    core.set_ranges([1800, 1, -4, -4], [1810, 80, 4, 4])
    session = Session(core)
    replies = [ask(session, "A", tick) for _ in range(WINDOW)]
    replies.append(ask(session, "A", [tick] * WINDOW, action=pb.ACTION_WINDOW))
    assert all(reply.out_of_range == far for reply in replies) and replies[WINDOW - 1].status == pb.STATUS_OK
    assert core.metrics.flags["out_of_range"] == far * len(replies)


@on_a_loop
async def test_each_live_window_is_sampled_once():
    core = new_core()
    session = Session(core)
    for row in ROWS[:WINDOW]:
        assert core.sample_window() is None
        ask(session, "A", row)
    assert np.array_equal(core.sample_window(), ROWS[:WINDOW]) and core.sample_window() is None
    ask(session, "", ROWS[5 : 5 + WINDOW], action=pb.ACTION_WINDOW)
    assert np.array_equal(core.sample_window(), ROWS[5 : 5 + WINDOW])


@on_a_loop
async def test_caches_are_kept_warm_only_for_a_while_after_a_tick():
    touches, metrics = [], Counters()
    idle = BackgroundWork(Scheduler(), metrics, lambda: touches.append(None), stay_hot=False)
    idle.resume()
    await asyncio.sleep(0.02)
    assert not touches
    while not touches:
        metrics.ticks += 1
        idle.resume()
        await asyncio.sleep(0.02)
    await asyncio.sleep(2 * WARM_S)
    await asyncio.sleep(0.02)
    touches.clear()
    idle.resume()
    await asyncio.sleep(0.02)
    assert not touches
