"""What a network is trained to predict: a class or a number. Each has its own loss, scores and last step."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ticktrim.f1 import macro_f1
from ticktrim.market.labels import CLASSES
from ticktrim.market.ticks import Ticks
from ticktrim.market.windows import Windows
from ticktrim.regression import regression_scores


class Classification:
    """Down, flat or up. The network gives logits, and the written model probabilities."""

    outputs = len(CLASSES)
    output_name = "probabilities"
    last_step_name = "softmax"
    constant_name = "majority"
    deciding_measure = "macro F1"

    def answers_by_row(self, ticks: Ticks) -> np.ndarray:
        return np.asarray(ticks.labels)

    def answers(self, windows: Windows) -> Tensor:
        return torch.from_numpy(windows.labels).long()

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return cross_entropy(outputs, answers)

    def constant(self, training: Windows) -> Tensor:
        """The best outputs for a model that reads nothing."""
        return self.answers(training).bincount(minlength=self.outputs).float()

    def scores(self, outputs: Tensor, windows: Windows) -> dict[str, float]:
        """By measure."""
        cells = self.outputs * self.answers(windows) + outputs.argmax(1)
        return {"macro F1": float(macro_f1(cells.bincount(minlength=self.outputs**2).numpy()[None])[0])}

    def last_step(self) -> nn.Module:
        return nn.Softmax(dim=1)


@dataclass(frozen=True)
class Regression:
    """A number. The network learns it standardised, and the written model gives it in its own unit."""

    mean: float  # of the training targets
    deviation: float

    outputs: ClassVar = 1
    output_name: ClassVar = "prediction"
    last_step_name: ClassVar = "rescale"
    constant_name: ClassVar = "mean"
    deciding_measure: ClassVar = "Rank IC"  # a few huge moves decide the other two

    @classmethod
    def of(cls, training: Windows) -> "Regression":
        targets = np.asarray(training.ticks.targets)[training.ends]
        return cls(float(targets.mean()), float(targets.std()))

    def answers_by_row(self, ticks: Ticks) -> np.ndarray:
        return np.asarray(ticks.targets)

    def answers(self, windows: Windows) -> Tensor:
        targets = self.answers_by_row(windows.ticks)[windows.ends]
        return torch.from_numpy((targets - self.mean) / self.deviation).float()

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return mse_loss(outputs[:, 0], answers)

    def constant(self, training: Windows) -> Tensor:
        return torch.zeros(1)

    def scores(self, outputs: Tensor, windows: Windows) -> dict[str, float]:
        return regression_scores(outputs[:, 0].numpy(), self.answers(windows).double().numpy())

    def last_step(self) -> nn.Module:
        return _Rescale(self.mean, self.deviation)


Task = Classification | Regression


class _Rescale(nn.Module):
    def __init__(self, mean: float, deviation: float) -> None:
        super().__init__()
        self.mean = mean
        self.deviation = deviation

    def forward(self, standardised: Tensor) -> Tensor:
        return standardised * self.deviation + self.mean
