"""The feature step: the first part of every trained model, so training and serving cannot disagree.

It uses only operators that work tick by tick, with masks from `sign`, so that the engine can stream it.
"""

import numpy as np
import torch
from torch import Tensor, nn

_CLIP_DEVIATIONS = 6.0  # one wild tick must not swamp a window, or stretch an int8 range
_LEAST_RELATIVE_DEVIATION = 1e-9  # a feature that varies less, relative to its mean, counts as constant
_SIZE_OFFSET = 0.1  # of the median size: added before the logarithm, which an empty level's 0 does not have
_LEAST_MID_SPREADS = 10  # a mid nearer to zero than this many median spreads is too small to divide by


class Standardise(nn.Module):
    """The whole feature step for a table of features."""

    look_back = 0  # how many earlier ticks one tick's features read

    def __init__(self, values: Tensor) -> None:
        """`values` is (n, features) from training rows. NaN marks those that are not to count."""
        super().__init__()
        exact = values.double()
        mean = exact.nanmean(0).nan_to_num()
        deviation = (exact - mean).square().nanmean(0).sqrt().nan_to_num()
        # A feature that never varied in training is ignored: the network has learnt nothing about it.
        varies = deviation > _LEAST_RELATIVE_DEVIATION * mean.abs()
        self.register_buffer("mean", mean.to(values.dtype))
        self.register_buffer("scale", torch.where(varies, 1 / deviation, 0).to(values.dtype))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-_CLIP_DEVIATIONS, _CLIP_DEVIATIONS)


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
        two_sided = (sizes[:, :2] > 0).all(axis=1)
        spreads = (rows[:, 0] - rows[:, 2])[two_sided]
        small_size = _SIZE_OFFSET * _median_of_positives(sizes)
        self.register_buffer("small_size", torch.tensor(small_size, dtype=torch.float64))
        # Distances from a mid near zero, as a calendar spread has, are measured against this instead.
        self.least_mid = _LEAST_MID_SPREADS * _median_of_positives(spreads)
        distances, log_sizes, filled = self._measure(pairs)
        self.prices = Standardise(torch.where(filled > 0, distances, torch.nan)[:, 0])
        self.sizes = Standardise(log_sizes[:, 0])
        self.register_buffer("interleave", torch.arange(rows.shape[1]).reshape(2, -1).T.flatten())

    def _measure(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For every tick but the first: each price's distance, each size's logarithm, and 1 where a level is filled."""
        prices = rows[:, :, 0::2]  # ask, bid, ask, bid, ...
        sizes = rows[:, :, 1::2].clamp(min=0)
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


def _median_of_positives(values: np.ndarray) -> float:
    positive = values[values > 0]
    return float(np.median(positive)) if len(positive) else 1.0
