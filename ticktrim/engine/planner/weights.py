"""Weights in the order in which the product kernels read them."""

import numpy as np

from ticktrim.engine.kernels.cpu import TILE_VECTORS
from ticktrim.engine.kernels.tables import LANES, ceil_div, even_share


def in_panels(matrix: np.ndarray) -> np.ndarray:
    """(rows, outputs) of 4-byte numbers, as one (rows, a few vectors) panel after another, padded with zeros."""
    rows, outputs = matrix.shape
    padded_outputs = ceil_div(outputs, LANES) * LANES
    packed = np.zeros(rows * padded_outputs, matrix.dtype)
    left = 0
    while left < padded_outputs:
        right = left + even_share((padded_outputs - left) // LANES, TILE_VECTORS) * LANES
        panel = packed[rows * left : rows * right].reshape(rows, -1)
        panel[:, : outputs - left] = matrix[:, left:right]
        left = right
    return packed


def in_groups(rounded: np.ndarray) -> np.ndarray:
    """int8 (segments, inputs, outputs) as int32 (segments × (1 + ⌈inputs / 4⌉), outputs).

    A segment's first row is −Σ over its inputs, for the zero point. In the others, each int32 packs four inputs.
    """
    segments, inputs, outputs = rounded.shape
    rows = np.zeros((segments, 1 + ceil_div(inputs, 4), outputs), np.int32)
    rows[:, 0] = -rounded.sum(axis=1, dtype=np.int32)
    as_bytes = rows.view(np.int8).reshape(segments, -1, outputs, 4)
    for byte in range(4):
        part = rounded[:, byte::4]
        as_bytes[:, 1 : 1 + part.shape[1], :, byte] = part
    return rows.reshape(-1, outputs)
