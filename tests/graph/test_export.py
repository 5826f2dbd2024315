import numpy as np
import pytest
import torch

from tests.graph import architectures, zoo
from ticktrim.errors import InputError
from ticktrim.graph.export import export
from ticktrim.graph.source import signature_of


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
