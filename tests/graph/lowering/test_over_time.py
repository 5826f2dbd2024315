import pytest
import torch
from torch import nn

from tests.graph.architectures import Lambda, chain, steps, turn
from tests.graph.lowering.checks import F, T, assert_compresses, exported, random_rows, typed
from ticktrim.graph.layers import SoftmaxPool

POOLINGS = {
    "one score": (lambda x, score: (x * score(x).softmax(1)).sum(1), 1),
    "a score for each channel": (lambda x, score: (score(x).softmax(1) * x).mean(1), 10),
    "matrix product": (lambda x, score: torch.bmm(score(x)[..., 0].softmax(1)[:, None], x)[:, 0], 1),
    "time last": (lambda x, score: (turn(x) @ score(x).softmax(1))[..., 0], 1),
}


def pooled(name, scale=1):
    pooling, scores = POOLINGS[name]
    score = chain(nn.Linear(10, 6), nn.Tanh(), nn.Linear(6, scores), lambda x: scale * x)
    return chain(steps(nn.GRU(F, 10, batch_first=True)), Lambda(pooling, score), nn.Linear(10, 3))


@pytest.mark.parametrize(("name", "dynamo"), [*((name, False) for name in POOLINGS), ("one score", True)])
def test_softmax_pooling_is_one_layer_that_streams_and_shrinks(name, dynamo):
    network = typed(exported(lambda: pooled(name, scale=5), dynamo))
    assert sum(isinstance(layer, SoftmaxPool) for layer in network.layers) == 1
    assert_compresses(network, random_rows(6 * T), widths=[6, 10])


def test_scores_too_large_to_exponentiate_and_masked_steps():
    def pooling(x):
        scores = (200 * x[..., :1]).masked_fill(x[..., 1:2] > 0.5, -torch.inf)
        return (x * scores.softmax(1)).sum(1)

    typed(exported(lambda: chain(pooling)))


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_softmax_over_time_on_its_own(function):
    typed(exported(lambda: chain(lambda x: function(x, 1))))
