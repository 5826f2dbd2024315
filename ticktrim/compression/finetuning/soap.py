"""SOAP: Adam run in the eigenbasis of each weight matrix's gradient covariance (Vyas et al., 2024).

A refitted student is near an optimum, and neighbouring ticks and book levels are strongly correlated.
What is left to gain lies along narrow valleys, which plain Adam descends slowly. `benchmarks/optimisers.py`
compares the two: SOAP keeps more fidelity on the LSTM and the TCN, and less on the MLP.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
SQUARE_DECAY = 0.99  # of the running means of squared gradients and of their covariances
REFRESH_STEPS = 25  # between changes of basis
LONGEST_SIDE = 256  # a longer side keeps its own axes: rotating it would cost more than the model's step
_EPSILON = 1e-12  # keeps Adam's division finite
_RIDGE = 1e-9  # keeps a covariance of unit trace at full rank
_LEAST_TRACE = 1e-30

_ROWS = 0
_COLUMNS = 1

# One tensor, as torch's optimisers take it: {"params": [tensor], "lr": rate}. "rows" says how to see it as a matrix.
ParameterGroup = dict[str, Any]


class Soap:
    """An optimiser over groups of one tensor each. It is driven as torch's are: set `grad` and "lr", then `step()`."""

    def __init__(self, groups: list[ParameterGroup]) -> None:
        self.param_groups = groups
        self._states = [_MatrixState(group["params"][0], group["rows"]) for group in groups]

    @torch.no_grad()
    def step(self) -> None:
        for state, group in zip(self._states, self.param_groups, strict=True):
            state.step(group["params"][0].grad, group["lr"])


class _MatrixState:
    """Adam's moments for one tensor, and a basis for each side of it that is short enough to rotate."""

    def __init__(self, parameter: Tensor, rows: int) -> None:
        self.parameter = parameter
        self.mean = parameter.new_zeros(rows, parameter.numel() // rows)
        self.square = torch.zeros_like(self.mean)  # in the rotated basis
        self.covariances = {
            side: parameter.new_zeros(size, size)
            for side, size in enumerate(self.mean.shape)
            if rows > 1 and 1 < size <= LONGEST_SIDE
        }
        self.bases: dict[int, Tensor] = {}
        self.steps = 0

    def step(self, gradient: Tensor, rate: float) -> None:
        gradient = gradient.reshape(self.mean.shape)
        if self.steps:  # the first gradient only finds a basis
            self._update_parameter(gradient, rate)
        for side, covariance in self.covariances.items():
            vectors = gradient if side == _ROWS else gradient.T
            covariance.addmm_(vectors, vectors.T, beta=SQUARE_DECAY, alpha=1 - SQUARE_DECAY)
            if self.steps % REFRESH_STEPS == 0:
                self._refresh_basis(side)
        self.steps += 1

    def _update_parameter(self, gradient: Tensor, rate: float) -> None:
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.lerp_(self._rotate(gradient).square(), 1 - SQUARE_DECAY)
        rotated_update = self._rotate(self.mean) / self.square.sqrt().add_(_EPSILON)
        update = self._rotate(rotated_update, back=True)
        bias_correction = (1 - SQUARE_DECAY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        self.parameter.sub_(update.view_as(self.parameter), alpha=rate * bias_correction)

    def _rotate(self, matrix: Tensor, back: bool = False) -> Tensor:
        for side, basis in self.bases.items():
            basis = basis.T if back else basis
            matrix = matrix @ basis if side == _COLUMNS else basis.T @ matrix
        return matrix

    def _refresh_basis(self, side: int) -> None:
        """One step of orthogonal iteration, which keeps each direction with its running square."""
        covariance = self.covariances[side]
        covariance = covariance / covariance.trace().clamp(min=_LEAST_TRACE)
        covariance.diagonal().add_(_RIDGE)
        if side not in self.bases:
            self.bases[side] = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).float()
            return
        product = covariance @ self.bases[side]
        eigenvalues = (product * self.bases[side]).sum(0)
        order = eigenvalues.argsort(descending=True)
        self.square = self.square.index_select(side, order)
        self.bases[side] = torch.linalg.qr(product[:, order]).Q
