"""The tables that the planner writes and the compiled step reads. Sizes and offsets are in bytes.

The step works on three blocks of memory, each aligned to a vector:

- the *program* holds these tables and the weights. Nothing writes it, and all threads share it;
- *scratch* holds what one call needs while it runs. Each thread has its own;
- *state* holds what one symbol keeps from tick to tick.

No block keeps an address from one call to the next, only offsets, so each may be copied, stored or mapped anywhere.

A *row* is the channels at one position of one column, padded to whole vectors. The padding holds no meaning.
"""

import hashlib
from enum import EnumType, IntEnum
from typing import Any, get_args

import numpy as np

from ticktrim.graph.layers import COMPARISONS, Function

VECTOR_BYTES = 64
LANES = VECTOR_BYTES // 4  # float32 or int32 numbers in a vector
MAX_BEHIND = 8  # a push finishes the work of any tick this much older, which bounds the depth of every ring
MAX_TOGETHER = 6  # streams that one pass can advance


class Status(IntEnum):
    """What became of a pushed tick."""

    ANSWERED = 0
    WARMING_UP = 1  # it entered the window, which is not full yet
    REFUSED = 2  # it is not finite, and changed nothing
    OVERFLOWED = 3  # it entered the window, and the signal is not finite


class Progress(IntEnum):
    """How far a stream's catch-up has come. The numbers are public: callers may compare with them."""

    DONE = -1  # no work is left
    NOT_READY = 0  # the next push would have to do some of the work that is left
    READY = 1  # work is left, but only later answers need it


class Block(IntEnum):
    """The block of memory from whose start an offset counts."""

    PROGRAM = 0
    SCRATCH = 1
    STATE = 2


class Slot(IntEnum):
    """A kernel gets each row as a list of addresses, in this order."""

    OUTPUT = 0
    FIRST = 1  # the first operand, such as a bias or a partial sum
    SEGMENTS = 2  # from here on: the input rows, one for each tap in time and across the book


class Kernel(IntEnum):
    """How an op computes a row's output from its first operand and its segments."""

    PRODUCT = 0  # first + Σ segment × weights
    SPARSE_PRODUCT = 1  # the same, where many inputs are zero
    INT8_PRODUCT = 2
    ACCUMULATE = 3  # first, combined with each segment in turn, channel by channel
    CELL = 4  # one step of a recurrent layer, or of softmax pooling
    JOIN = 5  # the segments, side by side
    GATHER = 6  # chosen channels of one segment
    QUANTIZE = 7  # first, as uint8
    CAST = 8  # first, from float64 to float32
    ATTEND = 9  # attention, for a block of queries
    CHOOSE = 10  # one segment or the other, channel by channel, as first says
    LOOKUP = 11  # the row of the weights that first names
    TREES = 12  # the votes of the leaves that first leads to
    NARROW_PRODUCT = 13  # a product with only a few outputs


# An op's `variant` is a position in its kernel's list.
ACCUMULATIONS = ("add", "sub", "mul", "div", "min", "max", *COMPARISONS, "weighted", "matrix")
CELLS = ("lstm", "gru", "gru_reset", "gru_after_reset", "rnn", "relu_rnn", "softmax_pool")
# A product that follows one with the same weights starts where that one ended, with what is still in the nearest cache.
PANEL_ORDERS = ("forward", "backward")
SOFTMAX_POOL_ROWS = 4  # in that cell's state, of which the last is the highest score so far
QUANTIZATIONS = ("static", "dynamic")
# An epilogue is what an op applies to its output in place, such as an activation.
EPILOGUE_FUNCTIONS = (*get_args(Function), "round", "affine", "normalize", "softmax", "log_softmax")


def _record(kind: str, *names: str) -> np.dtype:
    return np.dtype([(name, kind) for name in names], align=True)


# The start of a program.
PROGRAM = _record(
    "i8",
    "window",
    "least_ticks",  # that an answer needs: the window, or 1 with carried state
    "features",
    "tick_is_float64",
    "missing",  # whether a tick may hold NaN
    "tick_size",  # of a tick in the ring, with its padding
    "signal_is_float64",
    "signal_size",  # 0 if the program computes only the model's first layers
    "levels",  # of slack: the greatest slack of any series, plus 1
    "least_levels",  # in one slice of catch-up
    "op_count",
    "ops",  # offset of the OP table
    "costs",  # offset of int64[levels + 1]: the estimated ns for a tick's work below each level
    "answer_weights",  # offset of the weights that an answer reads
    "prefetch_size",  # how much of those to fetch into the cache when catch-up ends
    "scratch_size",
    "scratch_tick",  # offset of an arriving tick that had to be converted, while it is checked
    "scratch_rows",  # offset of the rows' addresses for the running op, with room for MAX_TOGETHER streams'
    "scratch_nonzeros",  # offset of a sparse product's NONZERO list
    "state_size",
    "state_ticks",  # offset of the ring of the last T ticks, with tick n in row n mod T
    "state_carried",  # offset of the rings of carried state
    "carried_size",  # of those rings, and 0 for a model that carries none
    "first_carried",  # offset in the program of what they hold before the first tick
    "state_signal",  # offset of the latest signal
)

# The start of a state.
STATE = np.dtype(
    [
        ("seen", "i8"),  # ticks so far, which are numbered from 0
        ("oldest", "i8"),  # the first tick with work left, or `seen` if there is none
        ("first_answer", "i8"),  # the first tick that gets a signal
        ("levels", "i8"),  # of slack to compute for each tick: the program's, or 1 to do no catch-up
        ("done", "i8", MAX_BEHIND),  # levels computed so far for unfinished tick n, at n mod MAX_BEHIND
    ],
    align=True,
)

# One kernel call, for all the series that share its weights. Its offsets count from the program.
OP = _record(
    "i4",
    "kernel",
    "variant",
    "is_float64",
    "channels",  # written in each row
    "inner",  # channels that a product reads from each segment
    "positions",  # rows in each series
    "slots",  # addresses for each row
    "least_slack",  # of its series
    "series_count",
    "series",  # offset of SERIES[series_count], least slack first
    "operands",  # offset of OPERAND[series_count, positions, slots]
    "segments",  # offset of an entry for each segment: a JOIN_TARGET, or else the int64 number of its weights
    "weights",
    "weight_rows",
    "scales",  # offset of an int8 product's float32 for each channel, of a static quantizer's GRID, or of ATTENTION
    "epilogue_count",
    "epilogue",  # offset of EPILOGUE[epilogue_count]
)
SERIES = _record("i4", "slack", "reach")
# At tick t, its address is block + offset + ((t − lag) mod depth) × size. Only the state has depths above 1.
OPERAND = _record("i4", "block", "offset", "depth", "size", "lag")
EPILOGUE = _record("i4", "function", "parameters")
JOIN_TARGET = _record("i8", "offset", "size")
GRID = _record("f4", "scale", "zero")
# An attention op's settings. `mask_stride` leads to the next group of queries' mask, and is 0 if all share one.
ATTENTION = np.dtype(
    [("heads", "i4"), ("queries", "i4"), ("keys", "i4"), ("key_size", "i4"), ("mask_stride", "i4"), ("scale", "f4")]
)
# `feature` is an offset in the row. `children`, `votes` and `roots` count from the op's weights.
TREE_NODE = np.dtype([("threshold", "f4"), ("feature", "i4"), ("children", "i4", 3), ("votes", "i4")])
TREES_AT_ONCE = 8
TREE_GROUP = np.dtype([("depth", "i4"), ("roots", "i4", TREES_AT_ONCE)])
NONZERO = np.dtype([("value", "f4"), ("weight_row", "u4")])
# The start of a quantized row. Its bytes follow, and stand for (byte − zero) × scale.
QUANTIZED = np.dtype([("scale", "f4"), ("zero", "i4")])


def fingerprint() -> int:
    """A hash of this module's constants, records and enums. A program runs only on a step that has the same."""
    definitions: dict[str, object] = {
        name: list(value) if isinstance(value, EnumType) else value
        for name, value in globals().items()
        if isinstance(value, int | tuple | np.dtype | EnumType) and not name.startswith("_")
    }
    return int.from_bytes(hashlib.sha256(repr(definitions).encode()).digest()[:4])


def offset_of(record: np.dtype, field: str) -> int:
    assert record.fields
    return record.fields[field][1]


def ceil_div(total: Any, part: Any) -> Any:
    """For Python's integers and a kernel's alike, as are the two functions below."""
    return (total + (part - 1)) // part


def even_share(total: Any, most: Any) -> Any:
    """The size of the first part, when `total` is split evenly into as few parts of at most `most` as possible."""
    return ceil_div(total, ceil_div(total, most))


def whole_vectors(size: Any) -> Any:
    """`size` in bytes, rounded up to whole vectors."""
    return (size + VECTOR_BYTES - 1) // VECTOR_BYTES * VECTOR_BYTES
