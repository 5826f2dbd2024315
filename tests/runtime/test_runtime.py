"""Swaps, room and ranges, with the test in the place of the transport so that it sets the order of events."""

import gc
import weakref
from itertools import pairwise

import numpy as np
import pytest

from testkit import bundles
from testkit.clock import Clock
from testkit.models import FEATURES, WINDOW, lstm
from testkit.stateful import fed_back, stateful_lstm
from testkit.talk import expected, random_rows, same
from ticktrim.bundle.manifest import version_of
from ticktrim.errors import InputError
from ticktrim.flags import BURNING_IN, GAP, OUT_OF_RANGE, gap_lasts, lasting
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.source import adapt
from ticktrim.runtime.limits import Limits, Refusal
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.sequences import Connection
from ticktrim.runtime.swap import HEAD_START_S

MODELS = {version_of(model): model for model in (lstm(0), lstm(1, units=8))}
ROWS = random_rows(400, FEATURES)
IDLE_S = Limits.sequence_idle_s


def new_runtime(clock=None, **limits):
    return Runtime(warmed(lstm(0), "lstm"), Limits(**limits), clock=clock or Clock())


def push(runtime, symbol, row):
    signal = runtime.push(symbol, np.asarray(row, np.float32).tobytes(), False, 0, 0)
    return None if signal is None else np.frombuffer(signal, np.float32)


def primed(runtime):
    symbol = runtime.open_symbol()
    runtime.prime(symbol, ROWS[:WINDOW], 0, 0)
    return symbol


def swap(runtime, model):
    result = runtime.begin_swap(model)
    while runtime.work(0.0):
        pass
    result.result(timeout=0)


@pytest.mark.parametrize("turn_s", [0, HEAD_START_S / 5], ids=["rebuilt ahead", "rebuilt afterwards"])
@pytest.mark.parametrize("ticks_per_turn", [0.2, 30])
def test_swaps_amid_ticks_primes_and_resets_lose_nothing(ticks_per_turn, turn_s):
    """At 30 ticks to each slice of work, the swap has to finish under overload."""
    clock = Clock()
    runtime, random = new_runtime(clock), np.random.default_rng(0)
    symbols, spans, versions = {}, {}, []  # a symbol's window is the end of ROWS[start:stop]
    signals = {version: expected(model, ROWS, WINDOW) for version, model in MODELS.items()}

    def one_message():
        name, kind = random.integers(12), random.random()
        if name not in symbols:
            symbols[name], spans[name] = runtime.open_symbol(), (0, 0)
        start, stop = spans[name]
        if kind < 0.02 or stop == len(ROWS):
            runtime.close_symbol(symbols.pop(name))
        elif kind < 0.06:  # the same length as before, so that only a swap that notices priming gets it right
            start = int(random.integers(200))
            spans[name] = start, start + WINDOW
            runtime.prime(symbols[name], ROWS[start : start + WINDOW], 0, 0)
        else:
            signal = push(runtime, symbols[name], ROWS[stop])
            spans[name] = start, stop + 1
            if stop + 1 - start < WINDOW:
                assert signal is None
            else:
                assert same(signal, signals[runtime.model.version][stop + 1 - WINDOW])
                versions.append(runtime.model.version)

    models = [warmed(model, "lstm") for model in MODELS.values()]
    for turn in range(1, 11):
        result = runtime.begin_swap(models[turn % 2])
        while not result.done():
            count = random.poisson(ticks_per_turn)
            for _ in range(count):
                one_message()
            clock.advance(turn_s)
            runtime.work(away_s=count * 20e-6)
        result.result()
        for _ in range(100):
            one_message()
    assert sum(one != other for one, other in pairwise(versions)) >= 9


def test_the_new_model_takes_over_caught_up_and_the_old_one_is_freed():
    runtime = new_runtime()
    old = weakref.ref(runtime.model)
    old_streams = [weakref.ref(primed(runtime).stream) for _ in range(3)]
    swap(runtime, warmed(lstm(1), "lstm"))
    gc.collect()
    assert old() is None and [stream() for stream in old_streams] == [None] * 3
    assert [symbol.stream.behind for symbol in runtime.symbols] == [0, 0, 0]


def test_a_cancelled_or_refused_swap_changes_nothing():
    runtime = new_runtime()
    symbols = [primed(runtime) for _ in range(50)]
    result = runtime.begin_swap(warmed(lstm(1), "lstm"))
    for _ in range(4):
        runtime.work(0.0)
    assert result.cancel()
    while runtime.work(0.0):
        pass
    with pytest.raises(InputError, match="other inputs or outputs"):
        runtime.begin_swap(warmed(lstm(window=WINDOW + 1), "lstm"))
    assert runtime.model.version == version_of(lstm(0))
    assert same(push(runtime, symbols[-1], ROWS[WINDOW]), expected(lstm(0), ROWS[1 : WINDOW + 1], WINDOW)[0])


def test_state_memory_is_limited():
    runtime = new_runtime(state_bytes=2 * warmed(lstm(0), "").state_bytes)
    primed(runtime), primed(runtime)
    with pytest.raises(Refusal, match="--max-state-mb") as refused:
        runtime.open_symbol()
    assert refused.value.reason == "limit"


def test_abandoned_sequences_do_not_keep_out_a_larger_model():
    larger, clock, connection = warmed(lstm(units=64), "lstm"), Clock(), Connection()
    runtime = new_runtime(clock, state_bytes=larger.state_bytes)
    for key in (1, 2):
        runtime.sequences.use(key, connection, None, starts=True)
    with pytest.raises(InputError, match="does not fit"):
        runtime.begin_swap(larger)
    clock.advance(IDLE_S)
    swap(runtime, larger)
    assert runtime.model is larger and list(runtime.symbols) == [runtime.sequences.use(2, connection, None)]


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
def test_far_ticks_are_flagged_and_still_enter(tick, far):
    runtime = new_runtime()
    runtime.set_ranges([1800, 1, -4, -4], [1810, 80, 4, 4])
    symbol, flags = runtime.open_symbol(), OUT_OF_RANGE if far else 0
    for _ in range(WINDOW):
        signal = push(runtime, symbol, tick)
        assert symbol.flags == flags
    assert signal is not None
    assert runtime.predict(np.array([tick] * WINDOW, np.float32).tobytes(), False, runtime.model)[1] == flags
    assert runtime.counters.flags["out_of_range"] == far * (WINDOW + 1)


def test_flags_last_while_their_cause_is_in_the_window_through_primes_and_swaps():
    runtime, rows = new_runtime(), ROWS[:60].copy()
    runtime.set_ranges([-4] * FEATURES, [4] * FEATURES)
    far = np.isin(range(60), [3, 20, 40, 43])
    follows_gap = np.isin(range(60), [6, 22, 50])
    rows[far, 1] = 1e4
    numbers = np.cumsum(1 + 300 * follows_gap).tolist()
    wanted = OUT_OF_RANGE * lasting(far, WINDOW) + GAP * lasting(follows_gap, gap_lasts(WINDOW))
    assert wanted[19:31].tolist() == [0, 4, 4, 5, 5, 5, 5, 5, 5, 1, 0, 0]

    symbol = runtime.open_symbol()
    runtime.prime(symbol, rows[:9], numbers[8], 0, after_gap=3)
    for at in range(9, 60):
        if at == 24:
            swap(runtime, warmed(lstm(1), "lstm"))
        runtime.push(symbol, rows[at].tobytes(), False, numbers[at], 0)
        assert symbol.flags == wanted[at], at
        whole = rows[at + 1 - WINDOW : at + 1].tobytes()
        assert runtime.predict(whole, False, runtime.model)[1] == wanted[at] & OUT_OF_RANGE


@pytest.mark.parametrize(("options", "restarts"), [({}, True), ({"break_s": 10**5}, False), ({"break_s": None}, False)])
def test_a_night_restarts_the_window_of_a_model_that_states_no_break(options, restarts):
    runtime = Runtime(warmed(bundles.mlp(8), "plain"), Limits(), **options)
    symbol = runtime.open_symbol()
    runtime.prime(symbol, ROWS[:WINDOW], 0, 1)
    assert (runtime.push(symbol, ROWS[0].tobytes(), False, 0, 17 * 3600 * 10**9) is None) == restarts


def test_new_ranges_judge_the_ticks_that_are_already_in_the_window():
    runtime = new_runtime()
    symbol = primed(runtime)
    runtime.set_ranges([100] * FEATURES, [101] * FEATURES)
    push(runtime, symbol, [100] * FEATURES)
    assert symbol.flags == OUT_OF_RANGE


def test_a_swap_does_not_wait_for_its_symbols_and_their_first_answers_do_not_wait_for_a_rebuild():
    clock, window = Clock(), 40
    runtime = Runtime(warmed(lstm(0, window=window), "lstm"), Limits(), clock=clock)
    symbols = [runtime.open_symbol() for _ in range(20)]
    for symbol in symbols:
        runtime.prime(symbol, ROWS[:window], 0, 0)
    new = warmed(lstm(1, window=window), "lstm")
    result = runtime.begin_swap(new)
    clock.advance(HEAD_START_S)
    runtime.work(0.0)
    assert result.done() and runtime.rebuilding

    unbroken = new.stream()
    wanted = [unbroken.push(row) for row in ROWS[: window + 1]][-1]
    assert all(np.array_equal(push(runtime, symbol, ROWS[window]), wanted) for symbol in symbols)
    assert {symbol.stream.behind for symbol in symbols} == {window}
    while runtime.work(0.0):
        pass
    assert not runtime.rebuilding and runtime.backlog == 0


def test_a_symbol_is_rebuilt_even_if_the_loop_is_never_idle():
    runtime = Runtime(warmed(lstm(0, window=40), "lstm"), Limits())
    symbol = runtime.open_symbol()
    runtime.prime(symbol, ROWS[:40], 0, 0)
    for row in ROWS[40:]:
        push(runtime, symbol, row)
    assert not symbol.rebuilding


def test_carried_state_runs_on_through_expired_ticks_and_is_flagged_while_it_burns_in():
    model = stateful_lstm(FEATURES, forget_bias=3)
    runtime = Runtime(warmed(adapt(model, ModelOptions(window=4)), "carried"), Limits())
    symbol, flags = runtime.open_symbol(), []
    for row in ROWS[:20]:
        expired = len(flags) > 4
        assert (runtime.push(symbol, row.tobytes(), False, 0, 0, expired) is None) == expired
        flags.append(symbol.flags)
    assert flags == [BURNING_IN] * 3 + [0] * 17
    assert same(push(runtime, symbol, ROWS[20]), fed_back(model, ROWS[:21])[-1])


def test_the_newest_answer_is_sampled_once_with_its_own_window():
    runtime = new_runtime()
    symbol = primed(runtime)
    signal = push(runtime, symbol, ROWS[WINDOW])
    window, answer, model = runtime.sample_answer()
    assert np.array_equal(window, ROWS[1 : WINDOW + 1]) and (answer, model) == (signal.tobytes(), runtime.model)
    assert runtime.sample_answer() is None
    push(runtime, symbol, ROWS[0])
    runtime.prime(symbol, ROWS[:WINDOW], 0, 0)
    assert runtime.sample_answer() is None


def test_each_live_window_is_sampled_once():
    runtime = new_runtime()
    symbol = runtime.open_symbol()
    for row in ROWS[:WINDOW]:
        assert runtime.sample_window() is None
        push(runtime, symbol, row)
    assert np.array_equal(runtime.sample_window(), ROWS[:WINDOW]) and runtime.sample_window() is None
    runtime.predict(ROWS[5 : 5 + WINDOW].tobytes(), False, runtime.model)
    assert np.array_equal(runtime.sample_window(), ROWS[5 : 5 + WINDOW])
