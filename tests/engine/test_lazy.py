"""Ticks that enter with no work, and answers from a window alone, give the bits of an unbroken stream."""

from functools import partial

import numpy as np
import pytest

from tests.engine.networks import deeplob_like, model_of, quantized, random_network, random_rows

NETWORKS = {
    "deeplob": deeplob_like,
    "int8": lambda: quantized(deeplob_like(), "static"),
    **{f"random {seed}": partial(random_network, seed) for seed in range(20)},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_any_mixture_of_entering_pushing_and_work(name):
    model = model_of(NETWORKS[name]())
    window = model.signature.window
    random = np.random.default_rng(0)
    unbroken, lazy, spare = model.stream(), model.stream(), model.stream()
    to_skip = 0
    for row in random_rows(model, 8 * window + 40):
        wanted = unbroken.push(row)
        if not to_skip and random.random() < 0.3:
            to_skip = random.choice([1, 2, 9, window + 3])
        if to_skip:
            to_skip -= 1
            lazy.enter(row)
        else:
            np.testing.assert_array_equal(lazy.push(row), wanted)
        if wanted is not None:
            assert spare.answer_alone(lazy.ticks()) == wanted.astype(np.float32).tobytes()
        for _ in range(random.choice([0, 0, 1, 5])):
            lazy.work(0.1)
