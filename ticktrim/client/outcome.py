"""What a replay measured."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrim.flags import FLAGS

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}


def percentiles(times_us: np.ndarray) -> dict[str, float]:
    """Empty if there are no times."""
    if not len(times_us):
        return {}
    values_us = np.percentile(times_us, list(PERCENTILES.values())).round(1)
    return dict(zip(PERCENTILES, values_us.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Replay:
    """A finished replay. The arrays have one entry per tick, in the order sent."""

    model: str
    budget_us: float | None
    rows: np.ndarray  # the tick's row in the data; for a window call, the window's last
    signals: np.ndarray  # NaN where the reply had no signal
    due_s: np.ndarray
    round_trip_us: np.ndarray  # from when the tick was due until its reply arrived
    tick_latency_us: np.ndarray  # as the server measured it
    lateness_us: np.ndarray  # from when the tick was due until gRPC took it; part of the round trip
    version: np.ndarray  # of the model that gave the signal; "" where there is none
    flags: np.ndarray  # the bits of `ticktrim.flags`
    events: dict[str, int]  # warming_up, failovers and error_REASON, where not 0

    @property
    def has_signal(self) -> np.ndarray:
        return ~np.isnan(self.signals.reshape(len(self.signals), -1)[:, 0])

    @property
    def versions(self) -> dict[str, int]:
        """Signals per model version, in order of appearance."""
        return dict(Counter(self.version[self.has_signal]))

    def summary(self) -> dict[str, Any]:
        """Percentiles cover only ticks with a signal: the others are cheaper, and would flatter the server."""
        counted = self.has_signal
        duration_s = float(self.due_s[-1] + self.round_trip_us[-1] / 1e6)
        return {
            "model": self.model,
            "versions": self.versions,
            "ticks": len(self.rows),
            "signals": int(counted.sum()),
            "warming_up": self.events.get("warming_up", 0),
            **{name: int(np.count_nonzero(self.flags & bit)) for name, bit in FLAGS.items()},
            "errors": {name.removeprefix("error_"): n for name, n in self.events.items() if name.startswith("error_")},
            "failovers": self.events.get("failovers", 0),
            "duration_s": round(duration_s, 3),
            "rate_hz": round(len(self.rows) / duration_s, 1),
            "budget_us": self.budget_us,
            "round_trip_us": percentiles(self.round_trip_us[counted]),
            "tick_latency_us": percentiles(self.tick_latency_us[counted]),
            "lateness_us": percentiles(self.lateness_us[counted]),
        }
