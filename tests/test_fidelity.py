import numpy as np
import pytest

from ticktrim.fidelity import fidelity

DENSE = np.array([[0.0, 10.0], [2.0, 10.0], [4.0, 16.0]])  # Σ(dense − mean per output)² = 8 + 24


def test_fidelity_by_hand():
    assert fidelity(DENSE, DENSE) == 1
    assert fidelity(np.tile([2.0, 12.0], (3, 1)), DENSE) == pytest.approx(0)
    assert fidelity(DENSE + 1, DENSE) == pytest.approx(1 - 6 / 32)
    assert fidelity(DENSE + 1, DENSE, variance=4) == pytest.approx(0.5)


def test_a_non_finite_signal_is_below_every_floor():
    assert fidelity(DENSE * np.nan, DENSE) == -np.inf
