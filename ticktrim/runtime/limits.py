"""What the server will hold, and how it says no."""

from dataclasses import dataclass

from grpc import StatusCode

from ticktrim.errors import InputError
from ticktrim.wire.codec import SYMBOL_BYTES

BATCH_WINDOWS = 256

# Every reason for an error reply, and the status of a call that ends with it.
REASONS = {
    "malformed": StatusCode.INVALID_ARGUMENT,
    "symbol": StatusCode.INVALID_ARGUMENT,
    "dtype": StatusCode.INVALID_ARGUMENT,
    "shape": StatusCode.INVALID_ARGUMENT,
    "not_finite": StatusCode.INVALID_ARGUMENT,
    "sequence": StatusCode.INVALID_ARGUMENT,
    "unknown_model": StatusCode.NOT_FOUND,
    "unknown_sequence": StatusCode.FAILED_PRECONDITION,
    "signal_not_finite": StatusCode.OUT_OF_RANGE,
    "limit": StatusCode.RESOURCE_EXHAUSTED,
    "shutting_down": StatusCode.UNAVAILABLE,
}


class Refusal(InputError):
    """Why one message gets no signal."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = REASONS[reason]


@dataclass(frozen=True)
class Limits:
    message_bytes: int
    streams: int
    symbols: int
    state_bytes: int
    sequence_idle_s: float  # a sequence that has been quiet this long gives up its room when room runs out


def check_symbol(name: str) -> None:
    size = len(name.encode())
    if not 0 < size <= SYMBOL_BYTES:
        raise Refusal("symbol", f"the symbol has {size} bytes: give it 1 to {SYMBOL_BYTES}")
