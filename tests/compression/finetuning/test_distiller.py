import numpy as np
import pytest
import torch

from ticktrim.compression.dataset import load_dataset
from ticktrim.compression.finetuning.distiller import Distiller
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import signals
from ticktrim.graph.options import ModelOptions


@pytest.fixture(scope="module")
def dataset():
    """A small network on features whose level is higher in the test rows than in nearly all training rows."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 48), torch.nn.Tanh(), torch.nn.Linear(48, 3))
    random = np.random.default_rng(0)
    levels = np.repeat(np.r_[random.uniform(-1.5, 1.5, (170, 3)), random.uniform(1.5, 3, (30, 3))], 40, axis=0)
    rows = levels + 0.2 * random.normal(size=levels.shape)
    rows[100], rows[200] = 5, -5  # rare spikes set the columns' ranges, as in real books
    return load_dataset(model, rows.astype(np.float32), ModelOptions(window=4))


def test_shifted_windows_carry_a_student_into_a_regime_that_training_rows_lack(dataset):
    pruner = Pruner(dataset.network, dataset.windows(dataset.splits.train, 2000))
    student = pruner.prune(dict.fromkeys(pruner.groups, 12))
    validation, test = (dataset.sample(part, 500) for part in dataset.splits[1:])
    plain, shifted = (
        1 - fidelity(signals(Distiller(dataset, validation, 600, drift=drift)(student), test.windows), test.signals)
        for drift in (False, True)
    )
    assert shifted < 0.7 * plain
