from functools import cache

import numpy as np

from tests.engine import networks
from ticktrim.engine import compiled_stream
from ticktrim.engine.kernels import bindings, loader


def test_our_loader_gives_the_bits_that_llvms_does(monkeypatch):
    draft = networks.Draft(6, 5)
    draft.recurrent("lstm", 20)
    draft.activation("softplus")  # calls libm
    draft.last()
    model = networks.model_of(draft.network())
    rows = networks.random_rows(model, 30)
    ours = networks.streamed(model.stream(), rows)

    monkeypatch.setattr(bindings, "load", loader._load_with_llvm)
    monkeypatch.setattr(compiled_stream, "bindings", cache(bindings.bindings.__wrapped__))
    np.testing.assert_array_equal(networks.streamed(model.stream(), rows), ours)
