import numpy as np
import pytest

from testkit.stateful import fed_back, stateful_lstm
from ticktrim.compression.burn_in import BURN_IN_FIDELITY, rebuilding_loss
from ticktrim.compression.dataset import load_dataset
from ticktrim.compression.finetuning.distiller import Distiller
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity
from ticktrim.graph.emit import emit
from ticktrim.graph.options import ModelOptions

ROWS = np.random.default_rng(0).normal(size=(3000, 4)).astype(np.float32)


def dataset_of(model, folder, rows=ROWS, **options):
    (folder / "model.onnx").write_bytes(model)
    return load_dataset(folder / "model.onnx", rows, ModelOptions(**options))


@pytest.mark.parametrize("forget_bias", [-1, 1])
def test_the_burn_in_is_long_enough_and_half_of_it_is_not(forget_bias, tmp_path):
    model = stateful_lstm(forget_bias=forget_bias)
    burn_in = dataset_of(model, tmp_path).model.signature.window
    ends = np.arange(1500, 3000, 50)
    running = fed_back(model, ROWS)[ends]

    def reached(ticks):
        return fidelity(np.array([fed_back(model, ROWS[end + 1 - ticks : end + 1])[-1] for end in ends]), running)

    assert reached(burn_in // 2) < BURN_IN_FIDELITY < reached(burn_in)


def test_a_memory_longer_than_the_data_shows_is_refused_unless_the_user_chooses(tmp_path):
    model = stateful_lstm(forget_bias=12)
    with pytest.raises(InputError, match=r"128 ticks rebuild its signals only .* --window"):
        dataset_of(model, tmp_path, ROWS[:500])
    chosen = dataset_of(model, tmp_path, ROWS[:500], window=20).model
    assert chosen.signature.window == 20
    assert rebuilding_loss(chosen, ROWS[:500]) > 0.1


def test_a_model_that_is_pruned_and_tuned_on_windows_is_as_good_with_its_state_running_on(tmp_path):
    model = stateful_lstm(units=32)
    dataset = dataset_of(model, tmp_path)
    pruner = Pruner(dataset.network, dataset.windows(dataset.splits.train, 512))
    assert not pruner.allows_history(4)
    validation = dataset.validation(256)
    distiller = Distiller(dataset, validation, steps=30)
    student = Model(emit(distiller(pruner.prune({"lstm1": 24}))), "student")
    stream = student.stream()
    running = fidelity(np.array([stream.push(row) for row in ROWS]), fed_back(model, ROWS))
    assert running > 0.9
    assert running == pytest.approx(validation.fidelity_of(student), abs=0.01)
    assert rebuilding_loss(student, ROWS) < 1e-4
