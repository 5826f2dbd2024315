"""A served model that carries state: its flag, and what swaps, failover and trading breaks do to it."""

import numpy as np
import pytest

from testkit.clock import Clock
from testkit.stateful import fed_back, stateful_lstm
from ticktrim.flags import BURNING_IN, RESTARTED
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.source import adapt
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed

BURN_IN = 48
ROWS = np.random.default_rng(0).normal(size=(4 * BURN_IN, 4)).astype(np.float32)
OLD, NEW = stateful_lstm(), stateful_lstm(units=8, seed=1)
HOUR_NS = 3600 * 10**9


def served(model):
    return warmed(adapt(model, ModelOptions(window=BURN_IN)), "stateful")


@pytest.fixture
def runtime():
    return Runtime(served(OLD), Limits(), clock=Clock())


def pushed(runtime, symbol, rows, event_time_ns=0):
    """The signals, and the flags of each."""
    replies = [(runtime.push(symbol, row.tobytes(), False, 0, event_time_ns), symbol.flags) for row in rows]
    return np.array([np.frombuffer(signal, np.float32) for signal, _ in replies]), [flags for _, flags in replies]


def test_signals_are_flagged_until_the_burn_in_and_a_trading_break_starts_from_zero(runtime):
    symbol = runtime.open_symbol()
    for hour in (1, 2):
        signals, flags = pushed(runtime, symbol, ROWS, hour * HOUR_NS)
        np.testing.assert_allclose(signals, fed_back(OLD, ROWS), atol=1e-5)
        assert [bool(each & BURNING_IN) for each in flags] == [index < BURN_IN - 1 for index in range(len(ROWS))]
        assert bool(flags[0] & RESTARTED) == (hour == 2)


@pytest.mark.parametrize("history", [20, BURN_IN])
def test_after_a_failover_each_signal_is_right_or_flagged(runtime, history):
    start = 2 * BURN_IN
    symbol = runtime.open_symbol()
    runtime.prime(symbol, ROWS[start - history : start], 0, 0)
    signals, flags = pushed(runtime, symbol, ROWS[start:])
    flagged = max(0, BURN_IN - 1 - history)
    assert flags == [BURNING_IN] * flagged + [0] * (len(flags) - flagged)
    np.testing.assert_allclose(signals[flagged:], fed_back(OLD, ROWS)[start + flagged :], atol=1e-4)


@pytest.mark.parametrize("before", [20, 2 * BURN_IN])
def test_a_swap_rebuilds_the_state_for_the_new_model(runtime, before):
    symbol = runtime.open_symbol()
    pushed(runtime, symbol, ROWS[:before])
    result = runtime.begin_swap(served(NEW))
    runtime.work(0.0)
    pushed(runtime, symbol, ROWS[before : before + 3])
    while runtime.work(0.0):
        pass
    result.result(timeout=0)
    signals, _ = pushed(runtime, symbol, ROWS[before + 3 :])
    np.testing.assert_allclose(signals, fed_back(NEW, ROWS)[before + 3 :], atol=1e-4)
