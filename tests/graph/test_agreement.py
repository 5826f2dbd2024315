import numpy as np
import pytest

from ticktrim.graph.agreement import agrees

REFERENCE = np.array([10.0, -2.0])


@pytest.mark.parametrize(
    ("error", "int8", "slack", "expected"),
    [
        (5e-4, False, 0, True),
        (5e-3, False, 0, False),
        (5e-3, False, 1e-2, True),
        (0.2, True, 0, True),
        (0.5, True, 0, False),
        (np.nan, True, 1, False),
    ],
)
def test_only_rounding_is_allowed_for(error, int8, slack, expected):
    assert agrees(REFERENCE + np.array([0, error]), REFERENCE, int8=int8, slack=slack) == expected
