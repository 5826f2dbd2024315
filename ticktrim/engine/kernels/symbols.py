"""The step's functions as other object files call them: by their C symbols, with int64s."""

from typing import Any

from numba.core.types import ExternalFunction, int64, void

PUSH: Any = ExternalFunction("ticktrim_step_push", int64(*[int64] * 5))
WORK: Any = ExternalFunction("ticktrim_step_work", int64(*[int64] * 4))
RESET: Any = ExternalFunction("ticktrim_step_reset", void(*[int64] * 2))
PRIME: Any = ExternalFunction("ticktrim_step_prime", int64(*[int64] * 6))
LAST_FAR: Any = ExternalFunction("ticktrim_step_last_far", int64(*[int64] * 5))
