"""Macro F1, as `train` and the report give it."""

import numpy as np


def macro_f1(cells: np.ndarray) -> np.ndarray:
    """From flattened confusion matrices, one per row, over the classes that occur or are predicted."""
    classes = round(cells.shape[1] ** 0.5)
    tables = cells.reshape(-1, classes, classes)
    hits = tables.diagonal(axis1=1, axis2=2)  # (matrices, classes)
    true_plus_predicted = tables.sum(1) + tables.sum(2)
    f1 = 2 * hits / true_plus_predicted.clip(min=1)
    return f1.sum(1) / (true_plus_predicted > 0).sum(1)
