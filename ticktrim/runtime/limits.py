"""What a server will hold, and how it says no."""

from dataclasses import dataclass
from typing import Literal, get_args

from ticktrim.errors import InputError
from ticktrim.tick_rules import symbol_fault

MB = 2**20
BATCH_WINDOWS = 256

Reason = Literal[
    "malformed",
    "symbol",
    "dtype",
    "shape",
    "not_finite",
    "sequence",
    "unknown_model",
    "unknown_sequence",
    "sequence_in_use",
    "expired",
    "signal_not_finite",
    "limit",
    "shutting_down",
]
REASONS: tuple[Reason, ...] = get_args(Reason)


class Refusal(InputError):
    """Why one message gets no signal."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Limits:
    """The most that clients together can make a server hold, and the longest that a tick waits unflagged."""

    message_bytes: int = 4 * MB
    streams: int = 1024
    symbols: int = 20_000
    state_bytes: int = 2048 * MB
    sequence_idle_s: float = 600.0  # a sequence that has been quiet this long gives up its room when room runs out
    max_age_s: float = 0.01  # a reply to a tick that waited longer is stale


def check_symbol(name: str) -> None:
    if fault := symbol_fault(name):
        raise Refusal("symbol", fault)
