"""When two forms of a model count as giving the same signals, and the made-up windows to try them on."""

import numpy as np

from ticktrim.graph.signature import Signature

# Both are shares of the largest reference signal. One int8 rounding that falls the other way moves a signal by
# far more than float error does.
_FLOAT_TOLERANCE = 1e-4
_INT8_TOLERANCE = 3e-2
_ABSOLUTE_TOLERANCE = 1e-6  # for signals near zero


def agrees(signals: np.ndarray, reference: np.ndarray, *, int8: bool, slack: float = 0.0) -> bool:
    """Whether `signals` differ from `reference` by no more than rounding and `slack`. A NaN never agrees."""
    tolerance = _INT8_TOLERANCE if int8 else _FLOAT_TOLERANCE
    allowed = tolerance * np.abs(reference).max() + _ABSOLUTE_TOLERANCE + slack
    return bool(np.abs(signals - reference).max() <= allowed)


def probe_windows(signature: Signature) -> np.ndarray:
    """Six seeded random windows: two each of standard, small and positive numbers."""
    rng = np.random.default_rng(0)
    shape = (2, signature.window, signature.features)
    kinds = [rng.normal(size=shape), rng.normal(0, 0.2, shape), rng.uniform(1, 2, shape)]
    return np.concatenate(kinds).astype(signature.dtype)
