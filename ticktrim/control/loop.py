"""The control loop: it feeds the controller, acts on its decisions, and follows the operator's."""

import asyncio
import logging
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from ticktrim.bundle.store import MODEL, Bundle
from ticktrim.control.controller import Controller, Decision
from ticktrim.control.deployment import Deployment, Loaded, find_model, rungs
from ticktrim.control.journal import Journal
from ticktrim.control.ladder import usable_rungs
from ticktrim.control.observer import NoDataError, Observer, Prometheus
from ticktrim.control.state import claim_folder
from ticktrim.control.watch import Watch
from ticktrim.control.worker.dispatch import RepruneWorker
from ticktrim.control.worker.process import Child, has_spare_core
from ticktrim.errors import InputError
from ticktrim.runtime.runtime import Runtime
from ticktrim.system import host
from ticktrim.wire import signals_pb2 as pb

log = logging.getLogger("ticktrim")

POLL_S = 0.2
OBSERVE_S = 1.0


@dataclass(frozen=True)
class Settings:
    path: Path
    address: str  # as asked for, which with the path names the default state folder
    reprune: Literal["auto", "ladder", "off"]
    prometheus: str | None
    state: Path | None
    budget_us: float | None  # overrides every bundle's
    replica: str
    cores: host.Cores


class Control:
    """One task does everything in turn, so no two changes of model ever race."""

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._settings = settings
        self._prometheus = Prometheus(settings.prometheus, settings.replica) if settings.prometheus else None
        self._state = claim_folder(settings.state, settings.path, settings.address)
        self._pin = self._state.pin()
        self._bundle: Bundle | None = bundle
        self._one_core = not has_spare_core(settings.cores)
        self._mode = "ladder" if self._one_core and settings.reprune == "auto" else settings.reprune
        try:
            self.first_model = find_model(self._pin, bundle, self._state) if self._pin else bundle.files[MODEL]
        except InputError as error:
            raise self._bad_pin(error) from None

    async def start(self, core: Runtime, addresses: tuple[str, ...]) -> list[str]:
        """Readies the faster rungs before any tick can be kept waiting. Returns lines for the operator."""
        bundle, self._bundle = self._bundle, None  # the deployment holds it, until the next one
        assert bundle is not None
        self._core, self._addresses = core, addresses
        self._journal = journal = Journal(self._state, core.registry, lambda: core.model.version)
        first = Loaded(self.first_model, core.model)
        self._deployment = deployment = Deployment(core, self._state, journal, bundle, first)
        try:
            core.check(bundle.manifest.signature)
        except InputError as error:
            raise self._bad_pin(error) if self._pin else error from None
        deployment.pinned = self._pin
        deployment.ready = await deployment.prepare(bundle, self._rungs_to_prepare(bundle))
        self._watch = Watch(self._settings.path)
        self._observer = Observer(core.metrics, self._prometheus)
        self._live = None if self._one_core else RepruneWorker(core, deployment, journal, Child(self._settings.cores))
        await deployment.swap(first, "start", "the pinned version" if self._pin else "the bundle's model")
        await self._begin_again()
        await deployment.publish(addresses)
        if self._live:
            await self._live.start()
        core.describe_control = self._describe
        lines = [f"state in {self._state.path}"]
        if self._state.temporary:
            lines.append(f"the state ends with this process, pins included: {self._state.temporary}")
            journal.flag("state_unwritable", lines[-1])
        if self._one_core:
            uses = "uses the ladder alone and " if self._mode == "ladder" else ""
            lines.append(f"with one core, the loop {uses}does not score live fidelity")
        return lines

    async def run(self) -> None:
        sampling = asyncio.create_task(self._live.sample()) if self._live else None
        observe_s = 0.0
        try:
            while True:
                await asyncio.sleep(POLL_S)
                try:
                    await self._follow_operator()
                    if time.monotonic() >= observe_s:
                        observe_s = time.monotonic() + OBSERVE_S - POLL_S / 2
                        await self._hold_budget()
                except Exception as error:  # the ticks matter more than the loop
                    if "loop_error" not in self._journal.alerts:
                        log.exception("the control loop failed, and the model in service serves on")
                    await self._journal.alert("loop_error", f"{type(error).__name__}: {error}")
        finally:
            if sampling:
                sampling.cancel()

    async def _follow_operator(self) -> None:
        deployment, journal = self._deployment, self._journal
        pin, bundle = await asyncio.to_thread(self._look)
        if isinstance(bundle, Bundle):
            try:
                if bundle.manifest != deployment.bundle.manifest:
                    await deployment.deploy(bundle, self._rungs_to_prepare(bundle))
                    await self._begin_again()
                journal.flag("bundle_refused", None)
            except InputError as error:
                bundle = error
                self._observer.restart()
        if isinstance(bundle, InputError):
            journal.refused.inc()
            journal.flag("bundle_refused", str(bundle))
            await journal.record("refuse", str(bundle))
        if isinstance(pin, Exception):
            await journal.alert("pin_refused", str(pin))
        elif await deployment.follow_pin(pin):
            await self._begin_again()
        await deployment.publish(self._addresses)

    def _look(self) -> tuple[str | Exception | None, Bundle | InputError | None]:
        """On a helper thread: a file system may hang."""
        try:
            pin: str | Exception | None = self._state.pin()
        except (InputError, OSError) as error:
            pin = error
        try:
            return pin, self._watch.poll()
        except InputError as error:
            return pin, error

    async def _begin_again(self) -> None:
        """After the operator has changed the bundle or the pin, nothing learnt before holds."""
        manifest = self._deployment.bundle.manifest
        budget_us = self._settings.budget_us or manifest.budget_us
        self._core.set_budget(budget_us)
        self._core.set_ranges(manifest.input_low, manifest.input_high)
        self._journal.floor.set(manifest.min_fidelity)
        moves = self._mode != "off" and not self._deployment.pinned
        self._controller = Controller(manifest, budget_us, moves=moves, reprunes=self._mode == "auto")
        await self._deployment.release()
        self._observer.restart()

    async def _hold_budget(self) -> None:
        controller, journal = self._controller, self._journal
        try:
            seen = await self._observer.observe(self._deployment.bundle.manifest.rate_hz)
            journal.flag("no_p99", None)
        except NoDataError as error:
            seen = self._observer.nothing()
            await journal.alert("no_p99", str(error))
        if seen and (decision := controller.observe(seen)):
            await self._act(decision)
        if self._live and (decision := await self._live.advance(controller)):
            await self._act(decision)
        if self._deployment.unused and not controller.on_trial:  # until then, an undo may need the model before
            await self._deployment.release()
        await journal.alert("over_budget", "p99 is over the budget" if controller.over_budget else None)
        await journal.alert("overloaded", "ticks queue for the loop" if controller.overloaded else None)
        for alert, reason in (
            ("floor_reached", "no model above the fidelity floor holds the budget"),
            ("swap_did_not_help", "a faster model did not cure the breach: look for a cause outside the model"),
        ):
            journal.flag(alert, reason if controller.stuck == alert else None)  # type: ignore[arg-type]

    async def _act(self, decision: Decision) -> None:
        deployment, controller = self._deployment, self._controller
        evidence = {"budget_us": self._core.budget_us, "observations": decision.evidence}
        if decision.action in ("reprune", "floor"):
            await self._journal.record(decision.action, decision.reason, **evidence)
            if decision.action == "reprune" and self._live:
                self._live.reprune(controller, controller.slowdown(decision.evidence))
            return
        try:
            await deployment.swap(deployment.ready[decision.rung.version], decision.action, decision.reason, **evidence)
        except InputError as error:  # the open symbols' state would not fit
            controller.give_up(decision)
            await self._journal.record("refuse", f"{decision.rung.version}: {error}")
        self._observer.restart()

    def _rungs_to_prepare(self, bundle: Bundle) -> list[str]:
        ladder = usable_rungs(bundle.manifest)
        return [rung.version for rung in (ladder[:1] if self._mode == "off" else ladder)]

    def _bad_pin(self, error: InputError) -> InputError:
        return InputError(
            f"cannot serve the pinned {self._pin} ({error}): run ticktrim unpin --state {self._state.path}"
        )

    def _describe(self) -> pb.Control:
        journal, manifest = self._journal, self._deployment.bundle.manifest
        return pb.Control(
            reprune=self._mode,
            pinned=self._deployment.pinned,
            live_fidelity=journal.fidelity,
            alerts=[f"{alert}: {reason}" for alert, reason in journal.alerts.items()],
            decisions=[
                pb.Decision(
                    time_ns=round(datetime.fromisoformat(entry.time).timestamp() * 1e9),
                    action=entry.action,
                    version=entry.version,
                    reason=entry.reason,
                )
                for entry in journal.entries
            ],
            ladder=[
                pb.Rung(version=rung.version, fidelity=rung.fidelity, p99_us=rung.latency.p99_us)
                for rung in rungs(manifest).values()
            ],
            chosen=manifest.model.version,
        )
