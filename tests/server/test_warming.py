from types import SimpleNamespace

from ticktrim.runtime.counters import Counters
from ticktrim.runtime.runtimes import Runtimes
from ticktrim.server.warming import NAP_S, WARM_FOR_S, CacheWarmer


def touches_for(ticks, gap_s):
    """When the caches are touched, and when the last tick came, on a simulated clock."""
    now_s, touches, timers, counters = 0.0, [], [], Counters()
    warmer = CacheWarmer(
        lambda: touches.append(now_s),
        Runtimes(SimpleNamespace(counters=counters, limits=None)),
        lambda delay_s, wake: timers.append((now_s + delay_s, wake)),
        lambda: now_s,
    )

    def run_until(end_s):
        nonlocal now_s
        while timers and timers[0][0] <= end_s:
            now_s, wake = timers.pop(0)
            wake()
        now_s = end_s

    for _ in range(ticks):
        run_until(now_s + gap_s)
        counters.ticks += 1
        warmer.rest()
    last_tick_s = now_s
    run_until(now_s + 10)
    warmer.rest()
    assert not timers
    return touches, last_tick_s


def test_a_slow_market_keeps_the_caches_warm_for_a_while_after_its_last_tick():
    touches, last_tick_s = touches_for(50, gap_s=0.02)
    assert WARM_FOR_S - 2 * NAP_S < touches[-1] - last_tick_s < WARM_FOR_S


def test_a_brisk_or_a_silent_market_sets_no_timer():
    assert touches_for(500, gap_s=0.001)[0] == []
    assert touches_for(0, gap_s=0)[0] == []


def test_a_polling_loop_spends_a_twentieth_of_its_time_on_touches():
    now_s = touched_s = 0.0

    def touch():
        nonlocal now_s, touched_s
        now_s += 0.0003
        touched_s += 0.0003

    warmer = CacheWarmer(touch, None, None, lambda: now_s)
    while now_s < 1:
        now_s += 0.0001
        warmer.touch_if_due()
    assert 0.045 < touched_s < 0.051
