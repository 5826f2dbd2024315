"""What a compression run is asked for, and how far a measured model is from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np

from ticktrim.bundle.manifest import HEADROOM, Calls, Latency
from ticktrim.compression.allocation.search import AllocationRule
from ticktrim.compression.pruning.criteria import Criterion
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.measure.engine import EngineTimer
from ticktrim.units import format_us

PrecisionMode = Literal["auto", "int8", "float"]
TimeCosts = Callable[[Sequence[Model]], np.ndarray]  # gives each model's cost as a fraction of the dense model's

MAX_LOAD = 0.9  # of the serving core: beyond this, ticks queue
_SPEEDUP_MARGIN = 1.08  # so that the speed-up still holds when somebody else measures it
_MAX_RATE_HZ = 1_000_000
_UNREACHABLE_SPEEDUP = 1e6  # what a run aims at when it wants the fastest model
_VALIDATION_LOSS = 0.75  # of the loss that the floor allows: the rest is room for the market to drift


@dataclass(frozen=True)
class Measurement:
    """A model and the dense one, timed in turn in the server."""

    dense: Latency
    model: Latency
    speedup: float
    load: float  # the fraction of a core that serving the model takes at the goal's rate
    dense_load: float


@dataclass(frozen=True)
class Goal:
    """A budget for tick-latency p99, a speed-up, or else the fastest model, at a rate and above a fidelity floor.

    Compression aims a little inside the goal, since measurements vary. An *overshoot* is how many times too slow
    a model is for that aim: up to 1, it is fast enough.
    """

    budget_us: float | None = None
    speedup: float | None = None
    calls: Calls = "stream"
    rate_hz: float = 1000.0
    min_fidelity: float = 0.95

    def __post_init__(self) -> None:
        _check_choice("calls", self.calls, Calls)
        if self.budget_us is not None and self.speedup is not None:
            raise InputError("give a budget or a speed-up, and not both")
        if self.budget_us is not None and not 0 < self.budget_us < np.inf:
            raise InputError(f"the budget must be a positive time, not {self.budget_us}")
        if self.speedup is not None and not 1 <= self.speedup < np.inf:
            raise InputError(f"the speed-up must be 1 or more, not {self.speedup}")
        if not 0 < self.rate_hz <= _MAX_RATE_HZ:
            raise InputError(f"the rate must be above 0 and at most {_MAX_RATE_HZ} ticks/s, not {self.rate_hz}")
        if not 0 < self.min_fidelity < 1:
            raise InputError(f"the minimum fidelity must lie between 0 and 1, like 0.95, not {self.min_fidelity}")
        for name in ("budget_us", "speedup", "rate_hz", "min_fidelity"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))  # a manifest cannot hold numpy's numbers

    @property
    def wants_fastest(self) -> bool:
        return self.budget_us is None and self.speedup is None

    @property
    def validation_floor(self) -> float:
        """The least fidelity on validation rows. Later rows usually lose more, and the floor must hold there."""
        return 1 - _VALIDATION_LOSS * (1 - self.min_fidelity)

    def capacity_hz(self, load: float) -> float:
        """The highest rate for a server that takes this share of a core at the goal's rate."""
        return self.rate_hz * MAX_LOAD / load

    def is_met(self, measurement: Measurement) -> bool:
        if measurement.load > MAX_LOAD:
            return False
        if self.budget_us is not None:
            return measurement.model.p99_us <= self.budget_us
        return measurement.speedup >= (self.speedup or 1)

    def overshoot(self, measurement: Measurement) -> float:
        if self.budget_us is not None:
            return self.budget_overshoot(measurement.model.p99_us, measurement.load)
        return self.speedup_overshoot(measurement.speedup, measurement.load)

    def budget_overshoot(self, p99_us: float, load: float) -> float:
        assert self.budget_us is not None
        return max(p99_us / self.budget_us, load / MAX_LOAD) / HEADROOM

    def speedup_overshoot(self, speedup: float, load: float) -> float:
        if self.speedup is None:
            return _UNREACHABLE_SPEEDUP / speedup
        margin = min(_SPEEDUP_MARGIN, self.speedup)  # none at 1×, which the dense model meets exactly
        return max(self.speedup * margin / speedup, load / MAX_LOAD / HEADROOM)

    def cost_timer(self, engine: EngineTimer) -> TimeCosts:
        """A model's cost is the time that this goal is about: its work per tick, or its delay to a tick."""
        if self.budget_us is None:
            return engine.relative_work
        return partial(engine.relative_latency, rate_hz=self.rate_hz)

    def __str__(self) -> str:
        target = "the highest speed"
        if self.budget_us is not None:
            target = f"a p99 of {format_us(self.budget_us)}"
        elif self.speedup is not None:
            target = f"a {self.speedup:g}× speed-up"
        return f"{target} for {self.calls} calls at {self.rate_hz:g} ticks/s"


@dataclass(frozen=True)
class Method:
    """How to compress. Beside the defaults are the baselines that the benchmarks compare them with."""

    precision: PrecisionMode = "auto"
    criterion: Criterion = "refit"
    allocation: AllocationRule = "exact"
    history: bool = True  # whether a model may read fewer of the window's ticks
    ladder: bool = True  # whether faster and slower models are added to the chosen one

    def __post_init__(self) -> None:
        _check_choice("precision", self.precision, PrecisionMode)
        _check_choice("criterion", self.criterion, Criterion)
        _check_choice("allocation", self.allocation, AllocationRule)


def _check_choice(name: str, value: str, choices: object) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
