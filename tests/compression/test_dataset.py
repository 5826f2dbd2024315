import numpy as np
import pytest
import torch

from ticktrim.compression.dataset import load_dataset
from ticktrim.compression.outliers import with_outliers
from ticktrim.graph.options import ModelOptions
from ticktrim.runtime.ranges import InputRanges

ROWS = 6000


def ordinary_rows():
    """A return, a size with a long tail, a rare event, and a rare event that has been z-scored."""
    random = np.random.default_rng(0)
    event = random.random(ROWS) < 0.002
    columns = [random.normal(size=ROWS), random.lognormal(sigma=2, size=ROWS), event, (event - 0.002) / event.std()]
    return np.column_stack(columns).astype(np.float32)


def ranges_of(rows):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2 * rows.shape[1], 3))
    return InputRanges(*load_dataset(model, rows, ModelOptions(window=2)).input_ranges())


@pytest.mark.parametrize("bad_print", [0, 1e3, -1e6])
def test_every_outlier_is_flagged_and_no_ordinary_row_even_after_a_bad_print_in_training(bad_print):
    rows = ordinary_rows()
    training = rows.copy()
    training[100, 0] = bad_print
    ranges = ranges_of(training)
    assert not ranges.are_far(rows).any()
    assert ranges.are_far(with_outliers(rows[:, None])[:, 0]).all()
