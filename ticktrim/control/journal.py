"""What the loop tells people: the decision log, its alerts and its metrics."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge

from ticktrim.control.state import Entry, StateFolder

log = logging.getLogger("ticktrim")

Alert = Literal[
    "over_budget",
    "overloaded",
    "floor_reached",
    "swap_did_not_help",
    "fidelity_low",
    "fidelity_unmeasured",
    "child_failed",
    "bundle_refused",
    "bundle_held",
    "pin_refused",
    "no_p99",
    "budget_outdated",
    "state_unwritable",
    "loop_error",
]
SWAPS = ("step", "undo", "climb", "adopt", "deploy", "pin", "unpin")
SHOWN = 10  # decisions in `status`


class Journal:
    """Records decisions in the state folder, and holds the alerts that are raised now."""

    def __init__(self, state: StateFolder, registry: CollectorRegistry, serving: Callable[[], str]) -> None:
        self._state = state
        self._serving = serving  # gives the version in service
        self.entries = deque(state.last_entries(SHOWN), maxlen=SHOWN)
        self.alerts: dict[Alert, str] = {}

        def labelled(kind: Any, name: str, text: str, label: str, values: tuple[str, ...]) -> Any:
            metric = kind(name, text, [label], registry=registry)
            for value in values:  # increase() misses a counter's first step unless it was seen at 0
                metric.labels(value)
            return metric

        self._alert = labelled(Gauge, "ticktrim_control_alert", "1 while it holds.", "alert", get_args(Alert))
        self.swaps = labelled(Counter, "ticktrim_swaps", "Changes of the model in service.", "action", SWAPS)
        results = ("adopted", "rejected", "failed")
        self.reprunes = labelled(Counter, "ticktrim_reprunes", "Finished re-prunes.", "result", results)
        self.refused = Counter("ticktrim_bundles_refused", "New bundles that were refused.", registry=registry)
        self.rounds = Counter("ticktrim_control_rounds", "Rounds of the control loop.", registry=registry)
        self.pinned = Gauge("ticktrim_pinned", "1 while a version is pinned.", registry=registry)
        self.floor = Gauge("ticktrim_fidelity_floor", "The bundle's lowest allowed fidelity.", registry=registry)
        self.fidelity: float | None = None
        live = Gauge("ticktrim_live_fidelity", "On sampled live windows. NaN while not measured.", registry=registry)
        live.set_function(lambda: math.nan if self.fidelity is None else self.fidelity)

    async def record(self, action: str, reason: str, **evidence: Any) -> None:
        entry = Entry(datetime.now(UTC).isoformat(), action, self._serving(), reason, evidence)
        self.entries.append(entry)
        await self.store(self._write, entry)

    def _write(self, entry: Entry) -> None:
        log.info("%s %s: %s", entry.action, entry.version, entry.reason)
        self._state.log(entry)

    async def store(self, write: Callable[..., None], *arguments: Any) -> None:
        """Writes off the loop. A full disk costs the record, never the swap or the ticks."""
        try:
            await asyncio.to_thread(write, *arguments)
        except OSError as error:
            log.error("cannot write to %s: %s", self._state.path, error)
            self.flag("state_unwritable", f"records were lost, and restarting clears this: {error}")

    def flag(self, alert: Alert, reason: str | None) -> None:
        """Raises an alert, or with no reason clears it."""
        if reason:
            self.alerts[alert] = reason
        else:
            self.alerts.pop(alert, None)
        self._alert.labels(alert).set(bool(reason))

    async def alert(self, alert: Alert, reason: str | None) -> None:
        """As `flag`, with a line in the log when the alert begins."""
        begins = reason and alert not in self.alerts
        text = f"{alert}: {reason}"
        self.flag(alert, reason)
        if begins and text != self.entries[-1].reason:  # one that flickers must not bury the decisions
            await self.record("alert", text)
