"""Weights in the order in which the product kernels read them."""

import numpy as np

from ticktrim.engine.kernels.cpu import TILE_VECTORS
from ticktrim.engine.kernels.tables import even_share

LANES = 16


def in_panels(matrix: np.ndarray) -> np.ndarray:
    """(rows, outputs) of 4-byte numbers, as one panel of whole vectors after another."""
    rows, outputs = matrix.shape
    vectors, done = -(-outputs // LANES), 0
    packed = np.zeros(rows * vectors * LANES, matrix.dtype)
    while done < vectors:
        left, right = done * LANES, (done + even_share(vectors - done, TILE_VECTORS)) * LANES
        panel = packed[rows * left : rows * right].reshape(rows, -1)
        panel[:, : outputs - left] = matrix[:, left:right]
        done = right // LANES
    return packed


def in_groups(rounded: np.ndarray) -> np.ndarray:
    """int8 (segments, inputs, outputs) as int32 rows: per segment its negated sums, then four inputs a row."""
    segments, inputs, outputs = rounded.shape
    rows = np.zeros((segments, 1 + -(-inputs // 4), outputs), np.int32)
    rows[:, 0] = -rounded.sum(axis=1, dtype=np.int32)
    single = rows.view(np.int8).reshape(segments, -1, outputs, 4)
    for byte in range(4):
        part = rounded[:, byte::4]
        single[:, 1 : 1 + part.shape[1], :, byte] = part
    return rows.reshape(-1, outputs)
