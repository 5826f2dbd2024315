import numpy as np
import pytest
import torch

from tests.graph import architectures, zoo
from ticktrim.compression.dataset import load_dataset
from ticktrim.errors import InputError
from ticktrim.graph.export import export
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.source import signature_of

ROWS = (3 * np.random.default_rng(0).normal(size=(600, 4)) + 2).astype(np.float32)


class Net(torch.nn.Module):
    def __init__(self, prepare, inputs=32):
        super().__init__()
        torch.manual_seed(0)
        self.prepare = prepare
        self.head = torch.nn.Linear(inputs, 3)

    def forward(self, x):
        return self.head(self.prepare(x).flatten(1)).tanh()


def assert_loads_as_it_is(module, given, **options):
    model = load_dataset(module, ROWS, ModelOptions(**options)).model
    expected = module.eval()(torch.from_numpy(given)).detach().numpy()
    np.testing.assert_allclose(model.predict(ROWS[: model.signature.window]), expected[0], atol=1e-5)


def test_a_module_in_training_exports_its_evaluation_and_keeps_training():
    module, example = architectures.build("mlp")
    expected = module(example).detach().numpy()
    model = export(module.train(), example.numpy())
    assert all(part.training for part in module.modules())
    assert signature_of(model).batch == "batch"
    np.testing.assert_allclose(zoo.reference(model, example.numpy()), expected, atol=1e-6)


def test_an_example_of_the_wrong_width_is_refused():
    with pytest.raises(InputError, match="torch cannot export"):
        export(torch.nn.Linear(3, 2), np.zeros((1, 5, 4), np.float32))


def test_a_module_that_branches_on_its_input_is_refused():
    module = Net(lambda x: (x - x.mean(1, keepdim=True)) / x.std() if x.std() > 0 else x)
    with pytest.raises(InputError, match="other signals than the module"):
        load_dataset(module, ROWS, ModelOptions(window=8))


@pytest.mark.parametrize(
    "prepare",
    [lambda x: x / max(x.abs().max().item(), 0.01), lambda x: -x if x[0, -1, 2] > ROWS[:, 2].max() - 1e-3 else x],
    ids=["item", "one row in all"],
)
def test_what_tracing_would_freeze_is_exported_whole_or_refused(prepare):
    module = Net(prepare)
    windows = ROWS[np.arange(len(ROWS) - 7)[:, None] + np.arange(8)]
    expected = [module(torch.from_numpy(window[None]))[0].detach().numpy() for window in windows]
    try:
        model = load_dataset(module, ROWS, ModelOptions(window=8)).model
    except InputError as refusal:
        assert "other signals than the module" in str(refusal)
    else:
        np.testing.assert_allclose([model.predict(window) for window in windows], expected, atol=1e-5)


def test_a_frozen_encoder_layer_exports():
    module = Net(torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).requires_grad_(False)
    assert_loads_as_it_is(module, ROWS[None, :8], window=8)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_module_exports_where_torch_has_dropped_its_older_exporter(monkeypatch):
    current = torch.onnx.export

    def without_the_older(*arguments, dynamo=True, **options):
        if not dynamo:
            raise TypeError("export() got an unexpected keyword argument 'dynamo'")
        return current(*arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", without_the_older)
    assert_loads_as_it_is(Net(torch.relu), ROWS[None, :8], window=8)


def test_a_module_is_given_its_windows_in_its_layout():
    time_major = Net(lambda x: x.transpose(0, 1))
    assert_loads_as_it_is(time_major, ROWS[:8, None], window=8, layout="time,batch,features")
    assert_loads_as_it_is(Net(torch.relu), ROWS[:8].T[None].copy(), window=8, layout="batch,features,time")
    assert_loads_as_it_is(Net(torch.relu, inputs=4), ROWS[:1], layout="batch,features")
