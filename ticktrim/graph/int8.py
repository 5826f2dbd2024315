"""The one rounding to int8, shared by the emitted ONNX and the kernels.

Weights are signed, with a scale per output. Values are unsigned, with a scale and a zero point per tensor.

    static   y = requantize((Σ (x₈ − zero) × w₈ + bias₃₂) × input scale × weight scale)
    dynamic  y = Σ (x₈ − zero) × w₈ × input scale × weight scale + bias
"""

from typing import NamedTuple

import numpy as np

# Without VNNI, x86 adds two products in 16 bits and saturates. 2 × 255 × 63 fits, so every CPU agrees.
WEIGHT_LIMIT = 63

_BIAS_LIMIT = 2**30  # half of int32's range: the other half is for the products
_LEAST_PEAK = 1e-20  # an output whose weights are all smaller than this counts as zero
_ZERO_OUTPUT_SCALE = 1e-6  # and takes this scale, fine enough for its bias


class Grid(NamedTuple):
    """The 256 numbers (0…255 − zero) × scale."""

    scale: np.float32
    zero: int

    @property
    def range(self) -> tuple[float, float]:
        """The range whose grid this is."""
        return -self.zero * float(self.scale), (255 - self.zero) * float(self.scale)


def grid(value_range: tuple[float, float]) -> Grid:
    """The grid that covers a range. The range is widened to hold 0, which padding needs exactly."""
    low = min(float(value_range[0]), 0.0)
    high = max(float(value_range[1]), 0.0)
    scale = np.float32((high - low) / 255)
    if scale < np.finfo(np.float32).tiny:
        return Grid(np.float32(1), 0)
    return Grid(scale, round(-low / float(scale)))


def round_weight(weight: np.ndarray, output_axes: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """int8 weights and float32 scales, one per output, with weight ≈ rounded × scale.

    The last `output_axes` axes count the outputs: 1 for a `Conv`, 2 for a `Recurrent`'s input weights.
    """
    peak = np.abs(weight).max(axis=tuple(range(weight.ndim - output_axes)))
    scale = np.where(peak > _LEAST_PEAK, peak / WEIGHT_LIMIT, _ZERO_OUTPUT_SCALE).astype(np.float32)
    return np.rint(weight / scale).astype(np.int8), scale


def round_recurrence(recurrence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `round_weight` for a `Recurrent`'s recurrence, whose (gates, units) scales are all the same.

    onnxruntime applies these at every step, and one scale makes its LSTM a fifth faster.
    """
    rounded, scale = round_weight(recurrence, output_axes=0)
    return rounded, np.full(recurrence.shape[1:], scale)


def round_bias(bias: np.ndarray, input_scale: np.float32, weight_scale: np.ndarray) -> np.ndarray:
    """A static layer's bias, in the int32 units of its sums."""
    rounded = np.rint(bias / (np.float64(input_scale) * weight_scale))
    return np.clip(rounded, -_BIAS_LIMIT, _BIAS_LIMIT).astype(np.int32)
