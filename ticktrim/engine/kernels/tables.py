"""The tables that the planner writes and the compiled step reads. Sizes and offsets are in bytes.

A row is one position of one column: its channels, padded to whole vectors. Padding holds no meaning and
is never read as a channel. A kernel gets each row as addresses: its output, a first operand, and segments.
"""

from enum import IntEnum
from typing import Any

import numpy as np

VECTOR_BYTES = 64
MAX_BEHIND = 8  # a push finishes the work of any tick this much older, which bounds every ring
QUANTIZED_HEADER = 8  # a quantized row starts with its float32 scale and its int32 zero point

PUSH, PUSH_DOUBLES = -1, -2  # in place of a budget of time
ANSWERED, WARMING_UP, REFUSED, OVERFLOWED = range(4)


class Kernel(IntEnum):
    PRODUCT = 0  # first + Σ segment × weights
    INT8_PRODUCT = 1
    FOLD = 2  # the first operand and each segment, element by element
    CELL = 3
    JOIN = 4
    GATHER = 5
    QUANTIZE = 6
    CAST = 7


# An operation's `variant` is a position in one of these.
FOLDS = ("add", "sub", "mul", "div", "min", "max", "weighted", "matrix")
CELLS = ("lstm", "gru", "gru_reset", "gru_after_reset")
FINISHES = (
    "relu", "leaky_relu", "elu", "clip", "tanh", "sigmoid", "gelu", "gelu_tanh", "erf", "softplus",
    "exp", "log", "sqrt", "abs", "sign", "reciprocal",
    "round", "affine", "normalize", "softmax", "log_softmax",
)  # fmt: skip


def _record(kind: str, *names: str) -> np.dtype:
    return np.dtype([(name, kind) for name in names], align=True)


# The start of a stream's memory. `done` is, per unfinished tick, how many levels of slack are worked off.
STATE = np.dtype(
    [
        *((name, "i8") for name in ("seen", "plan", "oldest", "first_answer", "levels")),
        ("done", "i8", MAX_BEHIND),
    ],
    align=True,
)
# Then come the arriving tick, the ring of the last T, and room for a tick that arrives as float64 instead.
INBOX = 2 * VECTOR_BYTES

# The start of a plan's memory. All other offsets count from here, or from a stream's memory if they say so.
PLAN = _record(
    "i8", "window", "tick_size", "double_tick", "outbox", "signal_size", "double_signal",
    "operations", "operation_count", "costs", "least_levels", "addresses", "nonzeros", "first_weights", "recall_size",
)  # fmt: skip
OPERATION = _record(
    "i4", "kernel", "variant", "double", "channels", "inner", "positions", "slots", "least_slack",
    "series", "series_count", "operands", "segments", "weights", "weight_rows", "scales",
    "finishes", "finish_count",
)  # fmt: skip
SERIES = _record("i4", "slack", "reach")
# In the plan's memory if `depth` is 0, else in a stream's ring of `depth` columns, `lag` ticks back.
OPERAND = _record("i4", "offset", "depth", "size", "lag")
FINISH = _record("i4", "function", "parameters")


def even_share(total: Any, most: Any) -> Any:
    """The first of the fewest, most even parts of `total` that hold `most` at most."""
    parts = (total + most - 1) // most
    return (total + parts - 1) // parts


def whole_vectors(size: Any) -> Any:
    return (size + VECTOR_BYTES - 1) // VECTOR_BYTES * VECTOR_BYTES
