"""Macro F1, as `train` and the report give it."""

import numpy as np


def macro_f1(cells: np.ndarray) -> np.ndarray:
    """From flattened confusion matrices, one per row, over the classes that occur or are predicted."""
    classes = round(cells.shape[1] ** 0.5)
    tables = cells.reshape(-1, classes, classes)
    involved = tables.sum(1) + tables.sum(2)
    return (2 * tables.diagonal(axis1=1, axis2=2) / involved.clip(min=1)).sum(1) / (involved > 0).sum(1)
