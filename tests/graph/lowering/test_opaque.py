import torch
from torch import nn

from tests.graph import zoo
from tests.graph.architectures import Lambda
from tests.graph.lowering.checks import F, T, assert_close, exported, random_rows, windows_of
from ticktrim.graph.describe import describe
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower


def test_no_opaque_layer_repeats_the_layers_before_it():
    def decode(x, encoder, first, second):
        memory, state = encoder(x)
        guess, state = first(memory[:, -1:], state)
        return torch.cat([guess, second(guess, state)[0]], 1)

    def build():
        return Lambda(decode, *(nn.LSTM(inputs, 6, batch_first=True) for inputs in (F, 6, 6)))

    model = exported(build)
    network = lower(model)
    assert len(describe(network)["left_alone"]) == 3
    zero_state = 6
    assert describe(network)["parameters"] == sum(weight.numel() for weight in build().parameters()) + zero_state
    windows = windows_of(random_rows(), T)
    assert_close(zoo.reference(emit(network), windows), zoo.reference(model, windows))
