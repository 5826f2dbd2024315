"""What a compression run is asked for, and the measurements that say whether a model delivers it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np

from ticktrim.bundle.manifest import HEADROOM, Calls, Latency
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.graph.emit import emit
from ticktrim.graph.network import Network
from ticktrim.measure import engine as probe
from ticktrim.units import format_us

MOST_LOAD = 0.9  # of the serving core: beyond this, ticks queue
_SPEEDUP_MARGIN = 1.08  # so that the speed-up still holds when somebody else measures it
_SPEEDUP_ROUNDS = 15


def check_choice(name: str, value: str, choices: object) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


@dataclass(frozen=True)
class Measurement:
    dense: Latency
    model: Latency
    speedup: float
    load: float  # the share of a core that serving the model takes at the goal's rate


@dataclass(frozen=True)
class Goal:
    budget_us: float | None = None
    speedup: float | None = None
    calls: Calls = "stream"
    rate_hz: float = 1000.0
    min_fidelity: float = 0.95

    def __post_init__(self) -> None:
        check_choice("calls", self.calls, Calls)
        if (self.budget_us is None) == (self.speedup is None):
            raise InputError("give either --budget (like 80us) or --speedup (like 4), and not both")
        if self.budget_us is not None and not 0 < self.budget_us < np.inf:
            raise InputError(f"the budget must be a positive time, not {self.budget_us}")
        if self.speedup is not None and not 1 <= self.speedup < np.inf:
            raise InputError(f"--speedup must be 1 or more, not {self.speedup}")
        if not 0 < self.rate_hz <= 1e6:
            raise InputError(f"--rate must be above 0 and at most 1000000 ticks per second, not {self.rate_hz}")
        if not 0 < self.min_fidelity < 1:
            raise InputError(f"--min-fidelity must lie between 0 and 1, like 0.95, not {self.min_fidelity}")
        for name in ("budget_us", "speedup", "rate_hz", "min_fidelity"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))  # a manifest cannot hold numpy's numbers

    def excess(self, verdict: Measurement) -> float:
        """How many times too slow the model is for what compression aims at, which leaves headroom."""
        return max(self._against_target(verdict, HEADROOM, _SPEEDUP_MARGIN))

    def is_met(self, verdict: Measurement) -> bool:
        return max(self._against_target(verdict, 1, 1)) <= 1

    def _against_target(self, verdict: Measurement, headroom: float, margin: float) -> tuple[float, float]:
        pace = verdict.load / (MOST_LOAD * headroom)
        if self.budget_us is not None:
            return verdict.model.p99_us / (self.budget_us * headroom), pace
        assert self.speedup is not None
        return min(self.speedup * margin, self.speedup**2) / verdict.speedup, pace

    def __str__(self) -> str:
        target = f"a p99 of {format_us(self.budget_us)}" if self.budget_us else f"a {self.speedup:g}× speed-up"
        return f"{target} for {self.calls} calls at {self.rate_hz:g} ticks/s"


def as_model(network: Network) -> Model:
    return Model(emit(network), "candidate", network)


class _Sketch(Model):
    """Emits ONNX only if that is run: for window calls, and for streams that fall back to the whole window."""

    def __init__(self, network: Network) -> None:
        super().__init__(b"", "sketch", network, check=False)
        del self.onnx
        self._sketched = network

    @cached_property
    def onnx(self) -> bytes:  # type: ignore[override]
        return emit(self._sketched)


class EngineTimer:
    """Times models beside the dense one, so that the machine's changing moods cancel out."""

    def __init__(self, dense: Model, rows: np.ndarray, goal: Goal) -> None:
        self.dense, self.rows, self.goal = dense, rows, goal

    def shares(self, models: Sequence[Model]) -> np.ndarray:
        """Each model's cost as a share of the dense model's. Quick and back to back: it ranks, no more."""
        answer_us, work_us = np.transpose(probe.hot([self.dense, *models], self.rows, self.goal.calls))
        if self.goal.speedup is None:
            # Catch-up delays only the ticks that find it unfinished, which is about the load.
            waiting = np.clip(work_us[0] * self.goal.rate_hz / 1e6, 0.05, 1)
            work_us = answer_us + waiting * (work_us - answer_us)
        return work_us[1:] / work_us[0]

    def speedup(self, model: Model, rounds: int = _SPEEDUP_ROUNDS) -> tuple[float, float]:
        """How many times less work per tick the model is than the dense one, and that work in µs."""
        work_us = np.array([probe.hot([self.dense, model], self.rows, self.goal.calls) for _ in range(rounds)])[..., 1]
        ratio = 1.0 if model is self.dense else float(np.median(work_us[:, 0] / work_us[:, 1]))
        return ratio, float(np.median(work_us[:, 1]))

    def sketch(self, network: Network) -> Model:
        """A model that is good for `shares` only, and quicker to make for it."""
        return _Sketch(network)
