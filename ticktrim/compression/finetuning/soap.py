"""SOAP: Adam run in the eigenbasis of each weight matrix's gradient covariance (Vyas et al., 2024).

A refitted student is near an optimum, and neighbouring ticks and book levels are strongly correlated.
What is left to gain lies along narrow valleys, which plain Adam descends slowly.
"""

import torch
from torch import Tensor

MOMENTUM = 0.9
MEMORY = 0.99  # of squared gradients and of their covariances
REFRESH_STEPS = 25  # between changes of basis
LONGEST_SIDE = 256  # a longer side keeps its own axes: rotating it would cost more than the model's step


class Soap:
    """The state for one tensor, seen as a matrix with `rows` rows."""

    def __init__(self, parameter: Tensor, rows: int) -> None:
        self.parameter = parameter
        self.mean = parameter.new_zeros(rows, parameter.numel() // rows)
        self.square = torch.zeros_like(self.mean)  # in the rotated basis
        sides = [side for side, size in enumerate(self.mean.shape) if rows > 1 and 1 < size <= LONGEST_SIDE]
        self.covariances = {side: parameter.new_zeros([self.mean.shape[side]] * 2) for side in sides}
        self.bases: dict[int, Tensor] = {}
        self.steps = 0

    @torch.no_grad()
    def step(self, gradient: Tensor, rate: float) -> None:
        gradient = gradient.reshape(self.mean.shape)
        if self.steps:  # the first gradient only finds a basis
            self.mean.lerp_(gradient, 1 - MOMENTUM)
            self.square.lerp_(self._rotate(gradient).square(), 1 - MEMORY)
            update = self._rotate(self._rotate(self.mean) / self.square.sqrt().add_(1e-12), back=True)
            unbias = (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
            self.parameter.sub_(update.view_as(self.parameter), alpha=rate * unbias)
        for side, covariance in self.covariances.items():
            rows = gradient.T if side else gradient
            covariance.addmm_(rows, rows.T, beta=MEMORY, alpha=1 - MEMORY)
            if self.steps % REFRESH_STEPS == 0:
                self._refresh(side)
        self.steps += 1

    def _rotate(self, matrix: Tensor, back: bool = False) -> Tensor:
        for side, basis in self.bases.items():
            basis = basis.T if back else basis
            matrix = matrix @ basis if side else basis.T @ matrix
        return matrix

    def _refresh(self, side: int) -> None:
        """One step of orthogonal iteration, which keeps each direction with its running square."""
        covariance = self.covariances[side]
        covariance = covariance / covariance.trace().clamp(min=1e-30)
        covariance.diagonal().add_(1e-9)
        if side not in self.bases:
            self.bases[side] = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).float()
            return
        product = covariance @ self.bases[side]
        order = (product * self.bases[side]).sum(0).argsort(descending=True)
        self.square = self.square.index_select(side, order)
        self.bases[side] = torch.linalg.qr(product[:, order]).Q
