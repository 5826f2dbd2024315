import numpy as np
import pytest

from tests.graph import oracle
from ticktrim.graph import int8


def test_two_products_never_overflow_16_bits():
    rounded, _ = int8.round_weight(np.random.default_rng(0).standard_cauchy((3, 1, 40, 7)).astype(np.float32))
    assert 2 * 255 * int(np.abs(rounded).max()) <= np.iinfo(np.int16).max


def test_weights_round_to_the_nearest_step_of_their_own_output():
    weight = np.random.default_rng(0).normal(size=(20, 4, 5)).astype(np.float32) * np.float32([1e-4, 1, 1, 100, 0])
    rounded, scale = int8.round_weight(weight, output_axes=2)
    assert scale.shape == (4, 5)
    assert (np.abs(rounded * scale - weight) <= 0.501 * np.abs(weight).max(axis=0) / 63).all()


@pytest.mark.parametrize("value_range", [(-1.0, 3.0), (0.5, 2.0), (-7.0, -2.0), (0.0, 0.0)])
def test_a_grid_holds_zero_exactly_and_covers_its_range(value_range):
    grid, values = int8.grid(value_range), np.float32([0, *value_range])
    rounded = oracle.on_grid(values, grid)
    assert rounded[0] == 0
    assert np.abs(rounded - values).max() <= 0.501 * grid.scale
    assert int8.grid(grid.range) == grid
