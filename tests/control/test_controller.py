"""The controller against made-up machines: functions from the model in service to what would be seen."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testkit import bundles
from ticktrim.bundle.manifest import Latency
from ticktrim.control.controller import Controller
from ticktrim.control.observation import Observation

# Rungs measured at 400, 200 (chosen), 140, 100 and 60 µs.
MANIFEST, _ = bundles.contents(widths=(400, 200, 140, 100, 60), chosen=1)
SLOWER, CHOSEN, MILD, MIDDLE, FASTEST = MANIFEST.ladder
BUDGET_US = 260.0


def calm(cost_us):
    return {"p99_us": cost_us}


def doubled(cost_us):
    return {"p99_us": 2 * cost_us}


def shared_core(cost_us):
    return {"p99_us": cost_us + 130}


def spinner(cost_us):
    return {"p99_us": 0.9 * cost_us, "lag_us": 4000}


class Run:
    def __init__(self, manifest=MANIFEST, moves=True, reprunes=False, noise=0.0, seed=0):
        self.controller = Controller(manifest, BUDGET_US, moves=moves, reprunes=reprunes)
        self.now_s, self.decisions = 0, []
        self._noise, self._random = noise, np.random.default_rng(seed)

    def live(self, seconds, machine):
        """The decisions of the next seconds, as (seconds in, action, rung)."""
        start_s, made = self.now_s, []
        for _ in range(seconds):
            self.now_s += 1
            seen = {"ticks": 1000, "load": 0.3, **machine(self.controller.current.latency.p99_us)}
            seen["p99_us"] *= np.exp(self._noise * self._random.normal())
            if decision := self.controller.observe(Observation(self.now_s, 1.0, **seen)):
                self.decisions.append(decision)
                made.append((self.now_s - start_s, decision.action, decision.rung))
        return made


def test_an_hour_of_noise_under_the_budget_changes_nothing():
    assert Run(noise=0.15).live(3600, calm) == []


def test_a_slight_breach_must_last_half_a_minute():
    run = Run()
    for _ in range(20):
        assert run.live(15, lambda _: {"p99_us": 1.2 * BUDGET_US}) + run.live(15, calm) == []
    assert run.live(30, lambda cost_us: {"p99_us": 1.5 * cost_us})[0][:2] == (27, "step")


def test_spikes_change_nothing():
    run = Run()
    for _ in range(20):
        assert run.live(3, lambda _: {"p99_us": 50_000}) + run.live(4, calm) == []


@pytest.mark.parametrize("ticks", [0, 1, 299])
def test_a_quiet_market_or_missing_data_changes_nothing(ticks):
    run = Run()
    assert run.live(600, lambda _: {"p99_us": 50_000, "ticks": ticks}) == []
    assert not run.controller.over_budget


def test_enough_ticks_spread_over_a_long_silence_are_still_a_quiet_market():
    controller = Run().controller
    assert not any(controller.observe(Observation(20.0 * n, 20.0, 400, 50_000)) for n in range(50))


def test_breaches_on_either_side_of_missing_data_do_not_add_up():
    run = Run()
    assert run.live(3, doubled) + run.live(1, lambda _: {"p99_us": 0, "ticks": 0}) + run.live(3, doubled) == []


@pytest.mark.parametrize("pressure", [doubled, shared_core])
def test_steps_down_within_seconds_holds_there_and_returns(pressure):
    run = Run()
    run.live(30, calm)
    made = run.live(3600, pressure)
    assert made[0][:2] == (4, "step")
    assert len(made) <= 2
    assert pressure(run.controller.current.latency.p99_us)["p99_us"] <= 0.8 * BUDGET_US
    assert [(action, rung) for _, action, rung in run.live(6, calm)] == [("climb", CHOSEN)]
    assert run.live(3600, calm) == []


def test_takes_the_most_faithful_rung_that_has_room():
    run = Run()
    run.live(60, lambda cost_us: {"p99_us": 1.4 * cost_us})
    assert run.controller.current == MILD


def test_a_tail_that_was_measured_in_a_noisy_moment_does_not_hide_a_rung():
    noisy = replace(FASTEST, latency=replace(FASTEST.latency, p99_us=900))
    run = Run(replace(MANIFEST, ladder=(*MANIFEST.ladder[:-1], noisy)))
    assert run.live(4, lambda _: {"p99_us": 5000})[0][2].version == FASTEST.version


def test_nor_does_it_keep_the_chosen_model_from_returning():
    noisy = replace(CHOSEN, latency=replace(CHOSEN.latency, p99_us=390))
    run = Run(replace(MANIFEST, ladder=(SLOWER, noisy, *MANIFEST.ladder[2:])))
    costs_us = {rung.version: rung.latency.p99_us for rung in MANIFEST.ladder}
    for factor in (1, 2, 1):
        run.live(60, lambda _: {"p99_us": factor * costs_us[run.controller.current.version]})  # noqa: B023
    assert (run.decisions[0].action, run.controller.current.version) == ("step", CHOSEN.version)


def test_a_decision_carries_its_evidence():
    run = Run()
    run.live(4, doubled)
    assert [seen.p99_us for seen in run.decisions[0].evidence] == [400] * 4
    assert run.decisions[0].reason == "p99 400 µs is over the budget of 260 µs"


def test_returns_to_a_chosen_model_that_always_ran_above_the_aim():
    run = Run()
    run.live(30, lambda cost_us: {"p99_us": cost_us + 40})
    run.live(60, lambda cost_us: {"p99_us": 2 * cost_us + 40})
    assert run.controller.current != CHOSEN
    run.live(20, lambda cost_us: {"p99_us": cost_us + 40})
    assert run.controller.current == CHOSEN


def test_a_server_that_starts_under_pressure_also_returns():
    run = Run()
    run.live(60, lambda cost_us: {"p99_us": 2 * cost_us + 30})
    run.live(20, lambda cost_us: {"p99_us": cost_us + 30})
    assert run.controller.current == CHOSEN


@pytest.mark.parametrize("factor", [1.32, 1.4, 1.5])
def test_a_slow_drift_to_just_over_the_budget_does_not_make_it_flap(factor):
    run = Run(noise=0.03)
    run.live(600, lambda cost_us: {"p99_us": 1.22 * cost_us})
    made = run.live(1500, lambda cost_us: {"p99_us": factor * cost_us})
    assert sum(rung == CHOSEN for _, _, rung in made) <= 2


def test_never_climbs_past_the_chosen_model():
    assert Run().live(600, lambda cost_us: {"p99_us": cost_us / 10}) == []


def test_overload_is_a_breach_while_p99_is_green():
    run = Run()
    made = run.live(600, lambda cost_us: {"p99_us": cost_us, "ticks": 5000, "load": 0.2 + cost_us / 250})
    assert made[0][:2] == (4, "step")
    assert run.controller.current == MIDDLE
    assert len(made) <= 2


def test_a_swap_that_does_not_help_is_undone_and_retried_ever_more_rarely():
    run = Run()
    made = run.live(3600, spinner)
    assert [action for _, action, _ in made] == ["step", "undo"] * 6
    assert (run.controller.current, run.controller.stuck) == (CHOSEN, "swap_did_not_help")
    assert run.controller.overloaded
    assert run.live(10, calm) == []
    assert (run.controller.stuck, run.controller.overloaded) == (None, False)


def test_a_step_that_is_draining_a_queue_is_not_undone():
    run = Run()
    run.live(60, lambda cost_us: {"p99_us": cost_us, "load": 1.0, "ticks": round(1e6 / (cost_us + 100))})
    assert run.controller.current == FASTEST
    assert "undo" not in [decision.action for decision in run.decisions]


def test_the_fastest_rung_is_tried_before_giving_up():
    cliff = Run().live(31, lambda cost_us: {"p99_us": 280 if cost_us > 60 else 230})
    assert [(action, rung) for _, action, rung in cliff] == [("step", MIDDLE), ("step", FASTEST)]
    flat = Run().live(43, lambda _: {"p99_us": 280})
    assert [rung for _, _, rung in flat] == [MIDDLE, FASTEST, CHOSEN]


def test_stops_at_the_floor_and_says_so_once():
    run = Run()
    made = run.live(600, lambda cost_us: {"p99_us": 10 * cost_us})
    assert [(action, rung) for _, action, rung in made] == [("step", FASTEST), ("floor", FASTEST)]
    assert run.controller.stuck == "floor_reached"


def test_never_uses_a_rung_under_the_floor():
    run = Run(replace(MANIFEST, ladder=(*MANIFEST.ladder[:-1], replace(FASTEST, fidelity=0.9))))
    run.live(600, lambda cost_us: {"p99_us": 10 * cost_us})
    assert run.controller.current == MIDDLE


def test_a_climb_that_keeps_failing_is_tried_ever_more_rarely():
    run = Run()
    made = run.live(3600, lambda cost_us: {"p99_us": cost_us if cost_us < 200 else 1000})
    assert 1 <= sum(rung == CHOSEN for _, _, rung in made) <= 9
    assert run.controller.current != CHOSEN


def test_pressure_that_comes_and_goes_does_not_make_it_flap():
    run = Run()
    for _ in range(90):
        run.live(20, calm)
        run.live(20, doubled)
    assert sum(decision.rung == CHOSEN for decision in run.decisions) <= 9


def test_a_held_model_reports_the_breach_and_stays():
    run = Run(moves=False)
    assert run.live(60, doubled) == []
    assert run.controller.over_budget


def stepped():
    run = Run(reprunes=True)
    assert [action for _, action, _ in run.live(30, doubled)] == ["step", "reprune"]
    return run


FRESH = replace(FASTEST, version="f" * 12, fidelity=1.0, latency=Latency(80, 100, 80))


def test_asks_for_one_reprune_at_the_slowdown_it_sees():
    run = stepped()
    assert run.controller.slowdown(run.decisions[-1].evidence) == pytest.approx(2)
    assert run.live(600, doubled) == []


def test_a_fixed_wait_is_not_taken_for_a_slower_core():
    run = Run(reprunes=True)
    run.live(32, lambda cost_us: {"p99_us": cost_us + 110})
    assert (run.decisions[-1].action, run.controller.current) == ("reprune", FASTEST)
    asked_us = 0.8 * BUDGET_US / run.controller.slowdown(run.decisions[-1].evidence)
    assert asked_us == pytest.approx(0.8 * BUDGET_US - 110, rel=0.1)


@pytest.mark.parametrize(
    ("fidelity", "rival_fidelity", "objection"),
    [(0.98, 0.97, None), (0.97, 0.97, "no better"), (0.94, 0.9, "floor"), (np.nan, 0.9, "floor")],
)
def test_a_repruned_model_must_beat_the_rung_and_the_floor(fidelity, rival_fidelity, objection):
    found = stepped().controller.rejection_reason(FASTEST, FRESH, fidelity, rival_fidelity)
    assert found is None if objection is None else objection in found


def test_a_reprune_that_ends_after_the_pressure_is_dropped():
    run = stepped()
    run.live(30, calm)
    assert "changed" in run.controller.rejection_reason(FASTEST, FRESH, 0.99, 0.96)


def test_a_repruned_model_that_breaks_the_budget_is_undone():
    run = stepped()
    run.controller.adopt(FRESH, "")
    assert run.live(3, lambda _: {"p99_us": 300}) == [(3, "undo", FASTEST)]


def test_only_a_repruned_model_is_withdrawn_for_low_live_fidelity():
    run = stepped()
    assert run.controller.withdraw(0.9) is None
    run.controller.adopt(FRESH, "")
    run.live(10, doubled)
    assert run.controller.withdraw(0.9).rung == FASTEST


def test_at_the_floor_a_repruned_model_need_only_be_faster():
    run = Run(reprunes=True)
    run.live(30, lambda cost_us: {"p99_us": 5 * cost_us})
    assert run.decisions[-1].action == "reprune"
    faster = replace(FRESH, latency=Latency(30, 40, 30))
    assert run.controller.rejection_reason(FASTEST, faster, 0.96, 0.97) is None
    assert "no faster" in run.controller.rejection_reason(FASTEST, FRESH, 0.99, 0.97)


factors = st.sampled_from([0.5, 1, 1.25, 1.5, 2, 4, 8])
phases = st.tuples(st.integers(1, 60), factors, st.integers(0, 500), st.sampled_from([0, 0, 5000]))


@given(st.lists(phases, max_size=8), st.integers(0, 1000))
def test_whatever_happens_it_stays_on_the_ladder_and_ends_on_the_chosen_model(history, seed):
    run = Run(noise=0.05, seed=seed)
    for seconds, factor, wait_us, lag_us in history:
        run.live(seconds, lambda cost_us: {"p99_us": factor * cost_us + wait_us, "lag_us": lag_us})  # noqa: B023
    run.live(2000, calm)
    assert run.controller.current == CHOSEN
    assert all(decision.rung in (CHOSEN, MILD, MIDDLE, FASTEST) for decision in run.decisions)
