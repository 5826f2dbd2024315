"""The search on a made-up network of three layers, whose costs depend on each other's widths and on the history."""

from itertools import product

import numpy as np
import pytest

from ticktrim.compression.allocation.search import Search, Target
from ticktrim.compression.outcome import Curve, Point

WIDTHS = (64, 48, 32, 24, 16, 8, 4)
SENSITIVITY = {"history": 0.002, "first": 0.01, "second": 0.0005}


def loss_of(widths):
    return sum(SENSITIVITY[layer] * (64 / width - 1) for layer, width in widths.items())


def cost_of(widths):
    products = widths["history"] * widths["first"] * (16 + widths["second"])
    return 0.02 + 0.98 * products / (64 * 64 * 80)


CURVES = [
    Curve(layer, "units", 64, tuple(Point(1 - width / 64, width, 1 - loss_of({layer: width})) for width in WIDTHS))
    for layer in SENSITIVITY
]
EVERY = [dict(zip(SENSITIVITY, widths, strict=True)) for widths in product(WIDTHS, repeat=3)]


def new_search(timed=None, **options):
    """A model is just its widths. Each one that is built is added to `timed`."""

    def build(widths):
        if timed is not None:
            timed.append(widths)
        return widths

    return Search(CURVES, build, lambda models: np.array([cost_of(widths) for widths in models]), **options)


@pytest.mark.parametrize("cost", [0.7, 0.4, 0.2, 0.1, 0.05])
def test_it_loses_about_as_little_as_brute_force_with_far_fewer_timings(cost):
    timed = []
    found = new_search(timed).allocate(Target(cost, max_loss=1))[0]
    assert found.relative_cost == cost_of(found.widths) <= cost
    assert found.loss == pytest.approx(loss_of(found.widths))
    assert found.loss <= 1.15 * min(loss_of(widths) for widths in EVERY if cost_of(widths) <= cost)
    assert len(timed) < len(EVERY) / 3


def test_the_loss_limit_wins_over_the_cost():
    [found] = new_search().allocate(Target(0.03, max_loss=0.01))
    assert found.loss <= 0.01
    assert found.relative_cost <= 1.15 * min(cost_of(widths) for widths in EVERY if loss_of(widths) <= 0.01)


def test_a_target_that_the_dense_model_meets_prunes_nothing():
    [found] = new_search().allocate(Target(1, max_loss=1))
    assert set(found.widths.values()) == {64}


def test_a_start_near_the_target_and_a_repeated_target_save_timings():
    target = Target(0.05, max_loss=1)
    from_dense, from_start = [], []
    search = new_search(from_dense)
    found = search.allocate(target)
    count = len(from_dense)
    assert search.allocate(target) == found and len(from_dense) == count
    assert new_search(from_start).allocate(target, start=found[0])[0].relative_cost <= 0.05
    assert len(from_start) < count / 2


def test_fine_tuning_shifts_the_cuts_from_history_to_widths():
    def history_kept(finetuned):
        search = new_search(finetuned=finetuned)
        return sum(search.allocate(Target(cost, 1))[0].widths["history"] for cost in (0.5, 0.3, 0.2, 0.1))

    assert history_kept(True) > history_kept(False)


def test_the_uniform_rule_shrinks_widths_alike_and_keeps_the_history():
    [found] = new_search(rule="uniform").allocate(Target(0.35, max_loss=1))
    assert found.widths == {"history": 64, "first": 32, "second": 32}


@pytest.mark.parametrize("max_loss", [0.0005, 0.002, 0.01])
def test_a_walk_from_a_small_model_comes_back_to_a_low_loss_limit(max_loss):
    [start, *_] = new_search().allocate(Target(0.025, max_loss=1))
    [found] = new_search().allocate(Target(0, max_loss), start=start)
    assert found.loss <= max_loss
    assert found.relative_cost <= 1.2 * min(cost_of(widths) for widths in EVERY if loss_of(widths) <= max_loss)
