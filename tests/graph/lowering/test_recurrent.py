import pytest
import torch
from torch import nn

from tests.graph import texts
from tests.graph.architectures import Lambda, Table, chain, last, steps
from tests.graph.lowering.checks import F, T, assert_compresses, exported, random_rows, typed


@pytest.mark.parametrize("function", ["tanh", "relu"])
def test_a_plain_rnn_streams_and_shrinks(function):
    def build():
        return chain(steps(nn.RNN(F, 10, 2, nonlinearity=function, batch_first=True)), last, nn.Linear(10, 3))

    assert_compresses(typed(exported(build)), random_rows(6 * T), widths=[10, 10])


def test_the_default_exporters_rnn():
    network = typed(exported(lambda: chain(steps(nn.RNN(F, 10, batch_first=True)), last, nn.Linear(10, 3)), True))
    assert_compresses(network, random_rows(6 * T), widths=[10])


def from_learnt_state(x, cell, table):
    first = table.value.expand(-1, -1, x.shape[0], -1).contiguous()
    return cell(x, (first[0], first[1]) if isinstance(cell, nn.LSTM) else first[0])[0]


@pytest.mark.parametrize(("cell", "dynamo"), [(nn.LSTM, False), (nn.GRU, False), (nn.RNN, False), (nn.LSTM, True)])
def test_a_learnt_first_state_streams_and_shrinks(cell, dynamo):
    def build():
        layer = Lambda(from_learnt_state, cell(F, 10, 2, batch_first=True), Table(2, 2, 1, 10))
        return chain(layer, lambda x: torch.mean(x, 1), nn.Linear(10, 3))

    assert_compresses(typed(exported(build, dynamo)), random_rows(6 * T), widths=[10, 10])


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_first_state_for_a_gru_that_resets_before_its_product(direction):
    body = (
        "t = Transpose <perm = [1, 0, 2]> (x) "
        f'"", y = GRU <hidden_size = 3, direction = "{direction}"> (t, w, r, "", "", h)'
    )
    typed(texts.model(body, "float[1, 6, 4] x", w=(1, 9, 4), r=(1, 9, 3), h=(1, 1, 3)))
