"""The feature step: the first part of every trained model, so training and serving cannot disagree.

It uses only operators that work tick by tick, with masks from `sign`, so that the engine can stream it.
"""

import numpy as np
import torch
from torch import Tensor, nn

_LIMIT = 6.0  # standard deviations: one wild tick must not swamp a window, or stretch an int8 range


class Standardise(nn.Module):
    """The whole feature step for a table of features."""

    look_back = 0

    def __init__(self, values: Tensor) -> None:
        """`values` is (n, features) from training rows. NaN marks those that are not to count."""
        super().__init__()
        exact = values.double()
        mean = exact.nanmean(0).nan_to_num()
        deviation = (exact - mean).square().nanmean(0).sqrt().nan_to_num()
        # A feature that never varied in training is ignored: the network has learnt nothing about it.
        varies = deviation > 1e-9 * mean.abs()
        self.register_buffer("mean", mean.to(values.dtype))
        self.register_buffer("scale", torch.where(varies, 1 / deviation, 0).to(values.dtype))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-_LIMIT, _LIMIT)


class BookFeatures(nn.Module):
    """Raw book rows (batch, T, 4 × levels) in float64 to features (batch, T − 1, 4 × levels) in float32.

    Each price becomes its relative distance from the previous tick's mid, which carries both the book's
    shape and its last move. Each size becomes its logarithm.
    """

    look_back = 1

    def __init__(self, pairs: Tensor) -> None:
        """`pairs` is (n, 2, 4 × levels): training rows, each after the row before it."""
        super().__init__()
        rows = pairs[:, 1].numpy()
        sizes = rows[:, 1::2]
        spreads = (rows[:, 0] - rows[:, 2])[(sizes[:, :2] > 0).all(axis=1)]
        self.register_buffer("small_size", torch.tensor(0.1 * _typical(sizes), dtype=torch.float64))
        # Distances from a mid near zero, as a calendar spread has, are measured against this instead.
        self.least_mid = 10 * _typical(spreads)
        distances, log_sizes, filled = self._measure(pairs)
        self.prices = Standardise(torch.where(filled > 0, distances, torch.nan)[:, 0])
        self.sizes = Standardise(log_sizes[:, 0])
        self.register_buffer("interleave", torch.arange(rows.shape[1]).reshape(2, -1).T.flatten())

    def _measure(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prices, sizes = rows[:, :, 0::2], rows[:, :, 1::2].clamp(min=0)  # ask, bid, ask, bid, ...
        filled = sizes.sign()
        quoted = prices * filled
        sides = filled[:, :, 0:1] + filled[:, :, 1:2]
        mid = (quoted[:, :, 0:1] + quoted[:, :, 1:2]) / sides.clamp(min=1)  # one-sided: that side's price
        # After an empty book the previous mid is 0, and the current one stands in for it.
        reference = mid[:, :-1] + mid[:, 1:] - sides[:, :-1].sign() * mid[:, 1:]
        distances = (quoted[:, 1:] - reference) / reference.abs().clamp(min=self.least_mid)
        return distances, (sizes[:, 1:] + self.small_size).log(), filled[:, 1:]

    def forward(self, rows: Tensor) -> Tensor:
        distances, log_sizes, filled = self._measure(rows)
        features = torch.cat([self.prices(distances) * filled, self.sizes(log_sizes)], dim=2)
        return features.index_select(2, self.interleave).float()


def _typical(values: np.ndarray) -> float:
    positive = values[values > 0]
    return float(np.median(positive)) if len(positive) else 1.0
