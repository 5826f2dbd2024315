"""The reference networks. Each maps features (batch, steps, features) to (batch, outputs)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ticktrim.errors import InputError
from ticktrim.market.book import FIELDS

_DROPOUT = 0.2
_NEWEST_TAP_GAIN = 2  # enough to stand out from a convolution's random initial weights


def mlp(steps: int, features: int, width: int, outputs: int) -> nn.Module:
    """Three dense layers on the flattened window."""
    sizes = [steps * features, width, width, max(1, width // 2)]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, units in pairwise(sizes):
        layers += [nn.Linear(inputs, units), nn.ReLU(), nn.Dropout(_DROPOUT)]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))


class Tcn(nn.Module):
    """Residual causal convolutions, whose dilation doubles until they span the window."""

    def __init__(self, steps: int, features: int, width: int, outputs: int) -> None:
        super().__init__()
        self.entry = nn.Conv1d(features, width, 1)
        dilations = [2**depth for depth in range(max(1, steps.bit_length() - 1))]
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.ConstantPad1d((2 * dilation, 0), 0.0), nn.Conv1d(width, width, 3, dilation=dilation), nn.ReLU()
            )
            for dilation in dilations
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.entry(features.transpose(1, 2))  # (batch, width, steps)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden[:, :, -1])


class RecurrentNetwork(nn.Module):
    """Stacked LSTM or GRU layers, and a dense layer on the newest step."""

    def __init__(self, cell: type[nn.LSTM | nn.GRU], features: int, width: int, outputs: int, layers: int = 2) -> None:
        super().__init__()
        self.recurrent = cell(features, width, layers, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.recurrent(features)[0][:, -1])


class DeepLob(nn.Module):
    """Zhang, Zohren and Roberts (2019): convolutions across the book, an inception block, then an LSTM."""

    _LOST_STEPS = 18  # to six unpadded convolutions of four taps

    def __init__(self, steps: int, features: int, width: int, outputs: int) -> None:
        super().__init__()
        if features % len(FIELDS):
            raise InputError(f"deeplob takes 4 columns per level, and the data has {features}: try --arch tcn")
        if steps <= self._LOST_STEPS:
            raise InputError(f"deeplob needs a longer window: use --window {self._LOST_STEPS + 2} or more")
        # Joins each price with its size, then each level's sides, then the levels.
        stages = []
        for inputs, across in ((1, 2), (width, 2), (width, features // len(FIELDS))):
            stages.append(_convolution(inputs, width, (1, across), stride=(1, across)))
            stages += [_passing_newest(_convolution(width, width, (4, 1))) for _ in range(2)]
        self.book = nn.Sequential(*stages)
        branch_width = 2 * width
        self.inception = nn.ModuleList(
            [
                nn.Sequential(
                    _convolution(width, branch_width, 1),
                    _convolution(branch_width, branch_width, (3, 1), padding=(1, 0)),
                ),
                nn.Sequential(
                    _convolution(width, branch_width, 1),
                    _convolution(branch_width, branch_width, (5, 1), padding=(2, 0)),
                ),
                nn.Sequential(nn.MaxPool2d((3, 1), stride=1, padding=(1, 0)), _convolution(width, branch_width, 1)),
            ]
        )
        self.memory = RecurrentNetwork(nn.LSTM, 3 * branch_width, branch_width, outputs, layers=1)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.book(features.unsqueeze(1))  # (batch, width, steps, 1)
        hidden = torch.cat([branch(hidden) for branch in self.inception], dim=1)
        return self.memory(hidden.flatten(2).transpose(1, 2))


def _convolution(inputs: int, outputs: int, kernel: int | tuple[int, int], **sliding: tuple[int, int]) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, bias=False, **sliding)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU())


@torch.no_grad()
def _passing_newest(block: nn.Sequential) -> nn.Sequential:
    """Starts a convolution near the identity on the newest tick, which six random ones in a row would drown."""
    weight = block[0].weight
    weight[:, :, -1, 0] += _NEWEST_TAP_GAIN * torch.eye(len(weight))
    return block


@dataclass(frozen=True)
class Architecture:
    """How to build a network, and defaults that train it in a minute or two on two cores."""

    build: Callable[[int, int, int, int], nn.Module]  # (steps, features, width, outputs)
    window: int
    width: int
    steps: int
    batch: int
    learning_rate: float


ARCHITECTURES = {
    "mlp": Architecture(mlp, window=32, width=512, steps=3000, batch=256, learning_rate=1e-3),
    "tcn": Architecture(Tcn, window=64, width=64, steps=2000, batch=128, learning_rate=2e-3),
    "lstm": Architecture(
        lambda _, features, width, outputs: RecurrentNetwork(nn.LSTM, features, width, outputs),
        window=50, width=96, steps=2000, batch=128, learning_rate=3e-3,
    ),
    "gru": Architecture(
        lambda _, features, width, outputs: RecurrentNetwork(nn.GRU, features, width, outputs),
        window=50, width=96, steps=1200, batch=128, learning_rate=3e-3,
    ),
    "deeplob": Architecture(DeepLob, window=50, width=32, steps=1400, batch=64, learning_rate=2e-3),
}  # fmt: skip
