from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ticktrim.compression.allocation.solve import above_floor, optimal_path, threshold_path

option = st.tuples(st.integers(-20, 20), st.integers(0, 20))
tables = st.lists(st.lists(option, min_size=1, max_size=5), min_size=1, max_size=5)


def totals(table, choice):
    return tuple(np.sum([row[option] for row, option in zip(table, choice, strict=True)], axis=0))


@given(tables, st.integers(-60, 60))
def test_the_first_choice_that_fits_is_the_best_that_brute_force_finds(table, limit):
    costs, losses = ([[pair[i] for pair in row] for row in table] for i in range(2))
    every = [totals(table, choice) for choice in product(*(range(len(row)) for row in table))]
    path = [totals(table, choice) for choice in optimal_path(costs, losses)]
    best = min((loss for cost, loss in every if cost <= limit), default=None)
    assert next((loss for cost, loss in path if cost <= limit), None) == best


def test_sixty_layers_give_a_frontier_that_holds_the_best_choice_at_every_exchange_rate():
    """Brute force cannot list 8**60 choices. But at a fixed rate of loss to cost, each layer can choose alone."""
    random = np.random.default_rng(0)
    costs = -np.sort(random.random((60, 8)))
    losses = np.sort(random.random((60, 8)) ** 3)
    path = optimal_path(costs, losses)
    layers = np.arange(60)
    assert (np.diff(costs[layers, path].sum(axis=1)) < 0).all()
    assert (np.diff(losses[layers, path].sum(axis=1)) > 0).all()
    for rate in np.geomspace(1e-4, 1e4, 50):
        assert tuple(np.argmin(losses + rate * costs, axis=1).tolist()) in path


def test_the_threshold_rule_on_vgg11():
    ratios = [0, 0.5, 0.7, 0.8, 0.9]
    accuracies = [
        [93, 92, 83.5, 71, 32],
        [93, 93, 93, 92, 85],
        [93, 93, 91.5, 89.5, 79],
        [93, 93, 91.5, 85.5, 51],
        [93, 93, 90.5, 77, 39],
        [93, 93, 92, 90, 82],
    ]
    choice = above_floor(accuracies, 90)
    assert [ratios[option] for option in choice] == pytest.approx([0.5, 0.8, 0.7, 0.7, 0.7, 0.8])
    assert choice in threshold_path(accuracies)


def test_shares_of_width_as_scores_shrink_uniformly():
    assert threshold_path([[1, 0.5, 0.25], [1, 0.75, 0.5]]) == [(0, 0), (0, 1), (1, 2), (2, 2)]
