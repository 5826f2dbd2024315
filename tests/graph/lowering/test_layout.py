import pytest
import torch
from torch import nn
from torch.nn import functional as fn

from tests.graph.architectures import Lambda, chain, last, turn
from tests.graph.lowering.checks import F, T, assert_compresses, exported, random_rows, typed

PADDINGS = {
    **{mode: lambda x, mode=mode: turn(fn.pad(turn(x), (2, 3), mode)) for mode in ("replicate", "reflect", "circular")},
    "repeated ends": lambda x: torch.cat([x[:, :1].repeat(1, 2, 1), x, x[:, -1:].repeat(1, 3, 1)], 1),
    "constant steps": lambda x: torch.cat([torch.ones(x.shape[0], 5, 1).expand(-1, -1, x.shape[2]), x], 1),
}


@pytest.mark.parametrize(("name", "dynamo"), [*((name, False) for name in PADDINGS), ("replicate", True)])
def test_padding_in_time_streams_and_shrinks(name, dynamo):
    def build():
        layers = (nn.Conv1d(10, 6, 4), nn.ReLU(), nn.Flatten(), nn.Linear(6 * (T + 2), 3))
        return chain(nn.Linear(F, 10), nn.Tanh(), PADDINGS[name], turn, *layers)

    assert_compresses(typed(exported(build, dynamo)), random_rows(6 * T), widths=[10, 6])


def test_edge_padding_across_the_book_too():
    conv = nn.Conv2d(1, 3, 3, padding=1, padding_mode="replicate")
    typed(exported(lambda: chain(lambda x: x[:, None], conv, nn.Flatten(), nn.Linear(3 * T * F, 2))))


def selective_scan(x, write, read, step):
    """Mamba's recurrence, with 3 numbers of state for each channel."""
    rate = fn.softplus(step(x))[..., None]
    keep = (rate * -torch.arange(1.0, 4).repeat(x.shape[2], 1)).exp()
    add = rate * write(x)[:, :, None] * x[..., None]
    reads = read(x)
    state = torch.zeros_like(add[:, 0])
    outputs = []
    for t in range(T):
        state = keep[:, t] * state + add[:, t]
        outputs.append((state * reads[:, t, None]).sum(-1))
    return torch.stack(outputs, 1) + x


@pytest.mark.parametrize(("head", "dynamo"), [(last, True), (lambda x: x.tanh().mean(1), False)])
def test_an_unrolled_scan_streams_and_shrinks(head, dynamo):
    def build():
        scan = Lambda(selective_scan, nn.Linear(10, 3), nn.Linear(10, 3), nn.Linear(10, 10))
        return chain(nn.Linear(F, 10), scan, head, nn.Linear(10, 3))

    assert_compresses(typed(exported(build, dynamo)), random_rows(6 * T), widths=[10])
