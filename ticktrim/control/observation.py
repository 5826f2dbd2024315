"""What the controller is told."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

MIN_TICKS = 300  # fewer say nothing about a p99
QUIET_SHARE = 0.1  # of the bundle's rate. Below it ticks meet cold caches, which no budget covers
MAX_LOAD = 0.9
MAX_LAG_US = 3000.0


@dataclass(frozen=True)
class Observation:
    """One stretch of serving by one model. Stretches never overlap, so a spike is in only one."""

    at_s: float
    seconds: float
    ticks: int = 0  # 0 also where the data is missing
    p99_us: float = 0.0
    load: float = 0.0
    lag_us: float = 0.0

    @property
    def rate_hz(self) -> float:
        return self.ticks / self.seconds

    @property
    def overload(self) -> float:
        """Over 1, ticks are queueing where p99 cannot see them."""
        return max(self.load / MAX_LOAD, self.lag_us / MAX_LAG_US)


def typical(observations: Sequence[Observation]) -> Observation:
    return replace(
        observations[-1],
        p99_us=median(seen.p99_us for seen in observations),
        load=median(seen.load for seen in observations),
        lag_us=median(seen.lag_us for seen in observations),
    )
