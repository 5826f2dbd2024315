"""The ladder, where each step along one list of allocations saves a tenth of the cost and loses 0.001."""

from itertools import pairwise

from tests.compression.test_budget import ALLOCATIONS, allocate, candidate
from ticktrim.compression.ladder import build_ladder


def ladder_around(step, fidelity_of=lambda allocation: 1 - allocation.loss):
    def build(allocations, finetuning):
        return candidate(allocations[0], fidelity_of(allocations[0]))

    chosen = build([ALLOCATIONS[step]], 1)
    return chosen, build_ladder(chosen, 0.95, allocate, build)


def test_two_slower_and_three_faster_rungs_surround_the_chosen_model():
    chosen, ladder = ladder_around(12)
    assert (len(ladder), ladder.index(chosen)) == (6, 2)
    for slower, faster in pairwise(ladder):
        assert faster.relative_cost < 0.88 * slower.relative_cost
        assert faster.fidelity < slower.fidelity


def test_faster_rungs_keep_clear_of_the_floor():
    chosen, ladder = ladder_around(6, lambda allocation: 1 - 2.5 * allocation.loss)
    faster = ladder[ladder.index(chosen) + 1 :]
    assert faster and min(rung.fidelity for rung in faster) >= 0.97


def test_a_rung_goes_if_a_faster_one_is_as_faithful_but_the_chosen_model_stays():
    chosen, ladder = ladder_around(12, lambda allocation: 0.98)
    assert [rung.allocation for rung in ladder] == [chosen.allocation, ALLOCATIONS[24]]
