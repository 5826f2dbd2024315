"""The control loop: it feeds the controller, acts on its decisions, and follows the operator's."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from ticktrim.bundle.manifest import LATENCY_STARTS
from ticktrim.bundle.store import Bundle
from ticktrim.control.controller import Controller, Decision
from ticktrim.control.deployment import Deployment, Loaded, find_model, rungs
from ticktrim.control.journal import Journal
from ticktrim.control.ladder import usable_rungs
from ticktrim.control.live_sample import LiveSample
from ticktrim.control.observer import Observer
from ticktrim.control.prometheus import NoDataError, Prometheus
from ticktrim.control.state import Held, claim_folder
from ticktrim.control.watch import Watch
from ticktrim.control.worker.dispatcher import Dispatcher
from ticktrim.control.worker.process import WorkerProcess
from ticktrim.errors import InputError
from ticktrim.server.run import Options
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.system.cores import Cores, has_spare_core
from ticktrim.wire import signals_pb2 as pb

log = logging.getLogger("ticktrim")

POLL_S = 0.2  # between looks at the bundle and the pin
OBSERVE_S = 1.0  # between looks at p99
_OUTDATED = (
    "the bundle's budget leaves out a tick's wait in the socket, which this server counts, so the loop steps only "
    "on overload: pass --budget, or compress again"
)


@dataclass(frozen=True)
class Settings:
    """What is served, and what the loop may do about it."""

    path: Path
    reprune: Literal["auto", "ladder", "off"] = "auto"
    prometheus: str | None = None
    state: Path | None = None


class _Orders(NamedTuple):
    """What the operator has left at the served path and in the state folder, or why it cannot be read."""

    pin: str | Exception | None
    released: str | None
    bundle: Bundle | InputError | None  # None while nothing has changed


class ControlLoop:
    """One task does everything in turn, so no two changes of model ever race."""

    def __init__(
        self,
        bundle: Bundle,
        settings: Settings,
        options: Options,
        clock: Callable[[], float] = time.monotonic,
        new_worker: Callable[[Cores], WorkerProcess] = WorkerProcess,
    ) -> None:
        self.name = bundle.name
        self._settings = settings
        self._options = options
        self._clock = clock
        self._new_worker = new_worker
        self._prometheus = Prometheus(settings.prometheus, options.replica) if settings.prometheus else None
        # The address as it was asked for: with the path, it names the default state folder.
        self.state = claim_folder(settings.state, settings.path, str(options.endpoints.grpc[0]))
        self._pin = self.state.pin()
        self._bundle: Bundle | None = bundle
        self._one_core = not has_spare_core(options.cores)
        self._mode = "ladder" if self._one_core and settings.reprune == "auto" else settings.reprune
        self._observe_s = -math.inf
        self._held = self._lasting_hold(bundle)
        self._waiting = bundle if self._held else None  # a bundle that the gate holds
        version = self._pin or (self._held.instead if self._held else bundle.manifest.model.version)
        try:
            self.first_model = find_model(version, bundle, self.state)
        except InputError as error:
            raise self._cannot_start(error) from None

    def _lasting_hold(self, bundle: Bundle) -> Held | None:
        """A restart must not let in what the gate kept out."""
        summary = self.state.summary()
        held = summary.held if summary else None
        if held and held.version == bundle.manifest.model.version and held.version != self.state.released():
            return held
        return None

    async def start(self, serving: ServingLoop, addresses: tuple[str, ...]) -> list[str]:
        """Readies the faster rungs before any tick can be kept waiting. Returns lines for the operator."""
        bundle = self._bundle
        assert bundle is not None
        self._bundle = None  # the deployment holds it, until the next one
        self._runtime = runtime = serving.runtime
        self._addresses = addresses
        self.journal = Journal(self.state, serving.registry, lambda: runtime.model.version)
        first = Loaded(self.first_model, runtime.model)
        self.deployment = deployment = Deployment(serving, self.state, self.journal, bundle, first)
        try:
            runtime.check_signature(bundle.manifest.signature)
        except InputError as error:
            raise self._cannot_start(error) from None
        deployment.pinned = self._pin
        deployment.ready = await deployment.prepare(bundle, self._rungs_to_prepare(bundle))
        self._watch = Watch(self._settings.path)
        unpinned = "the model before the held bundle" if self._held else "the bundle's model"
        await deployment.swap(first, "start", "the pinned version" if self._pin else unpinned)
        await deployment.hold(self._held)
        await self._begin_again()
        await deployment.publish(addresses)
        self.sample = LiveSample(runtime, self._clock)
        self.dispatcher = None
        if not self._one_core:
            worker = self._new_worker(self._options.cores)
            self.dispatcher = Dispatcher(self.sample, deployment, self.journal, worker, self._clock)
            await self.dispatcher.start()
        return self._first_lines()

    def _first_lines(self) -> list[str]:
        lines = [f"state in {self.state.path}"]
        if self.state.temporary:
            lines.append(f"the state ends with this process, pins included: {self.state.temporary}")
            self.journal.flag("state_unwritable", lines[-1])
        if self._one_core:
            uses = "uses the ladder alone and " if self._mode == "ladder" else ""
            lines.append(f"with one core, the loop {uses}does not score live fidelity")
        return lines

    async def run(self) -> None:
        sampling = asyncio.create_task(self.sample.run())
        try:
            while True:
                await asyncio.sleep(POLL_S)
                await self.poll()
        finally:
            sampling.cancel()
            if self.dispatcher:
                self.dispatcher.close()

    async def poll(self) -> None:
        """One round of the loop."""
        try:
            await self._follow_operator()
            if self._clock() >= self._observe_s:
                self._observe_s = self._clock() + OBSERVE_S - POLL_S / 2  # the nearest poll, early or late
                await self._hold_budget()
            self.journal.rounds.inc()
        except Exception as error:  # the ticks matter more than the loop
            if "loop_error" not in self.journal.alerts:
                log.exception("the control loop failed, and the model in service serves on")
            await self.journal.alert("loop_error", f"{type(error).__name__}: {error}")

    async def _follow_operator(self) -> None:
        orders = await asyncio.to_thread(self._look)
        if isinstance(orders.bundle, InputError):
            await self._refuse(orders.bundle)
        elif orders.bundle:
            await self._follow_bundle(orders.bundle, orders.released)
        elif self._waiting and self._waiting.manifest.model.version == orders.released:
            await self._follow_bundle(self._waiting, orders.released)
        if isinstance(orders.pin, Exception):
            await self.journal.alert("pin_refused", str(orders.pin))
        elif await self.deployment.follow_pin(orders.pin):
            await self._begin_again()
        await self.deployment.publish(self._addresses)

    def _look(self) -> _Orders:
        """On a helper thread: a file system may hang."""
        released = None
        try:
            pin: str | Exception | None = self.state.pin()
            released = self.state.released()
        except (InputError, OSError) as error:
            pin = error
        try:
            return _Orders(pin, released, self._watch.poll())
        except InputError as error:
            return _Orders(pin, released, error)

    async def _follow_bundle(self, bundle: Bundle, released: str | None) -> None:
        deployment = self.deployment
        self._waiting = None
        try:
            if bundle.manifest == deployment.bundle.manifest and not deployment.bundle_is_held:
                await deployment.hold(None)  # any held bundle has been taken away again
            elif await deployment.deploy(bundle, self._rungs_to_prepare(bundle), self.sample.recent, released):
                await self._begin_again()
            else:
                self._waiting = bundle
                self._observer.restart()  # loading it has disturbed p99
            self.journal.flag("bundle_refused", None)
        except InputError as error:
            self._observer.restart()
            await self._refuse(error)

    async def _refuse(self, error: InputError) -> None:
        self.journal.refused.inc()
        self.journal.flag("bundle_refused", str(error))
        await self.journal.record("refuse", str(error))

    async def _begin_again(self) -> None:
        """After the operator has changed the bundle or the pin, nothing learnt before holds."""
        manifest = self.deployment.bundle.manifest
        budget_us = self._options.budget_us or manifest.budget_us
        self._runtime.set_budget(budget_us, manifest.calls)
        self._runtime.set_ranges(manifest.input_low, manifest.input_high)
        self.journal.floor.set(manifest.min_fidelity)
        moves = self._mode != "off" and not self.deployment.pinned and not self.deployment.bundle_is_held
        counts_waiting = LATENCY_STARTS[self._options.transport] == "arrival"
        # A budget that left out the wait in the socket would be breached by the new clock alone.
        outdated = counts_waiting and manifest.latency_from == "handler" and not self._options.budget_us
        await self.journal.alert("budget_outdated", _OUTDATED if outdated else None)
        self.controller = Controller(
            manifest, math.inf if outdated else budget_us, moves=moves, reprunes=self._mode == "auto" and not outdated
        )
        await self.deployment.free_unused()
        watches_lag = outdated or not counts_waiting
        self._observer = Observer(self._runtime.counters, self._prometheus, self._clock, watches_lag)

    async def _hold_budget(self) -> None:
        controller = self.controller
        journal = self.journal
        if self._runtime.rebuilding:  # until then, p99 shows the swap and not the model
            self._observer.restart()
            return
        try:
            seen = await self._observer.observe(self.deployment.bundle.manifest.rate_hz)
            journal.flag("no_p99", None)
        except NoDataError as error:
            seen = self._observer.nothing()
            await journal.alert("no_p99", str(error))
        if seen and (decision := controller.observe(seen)):
            await self._act(decision)
        if self.dispatcher and (decision := await self.dispatcher.advance(controller)):
            await self._act(decision)
        if self.deployment.unused and not controller.on_trial:  # until then, an undo may need the model before
            await self.deployment.free_unused()
        await journal.alert("over_budget", "p99 is over the budget" if controller.over_budget else None)
        await journal.alert("overloaded", "ticks queue for the loop" if controller.overloaded else None)
        for alert, reason in (
            ("floor_reached", "no model above the fidelity floor holds the budget"),
            ("swap_did_not_help", "a faster model did not cure the breach: look for a cause outside the model"),
        ):
            journal.flag(alert, reason if controller.stuck == alert else None)  # type: ignore[arg-type]

    async def _act(self, decision: Decision) -> None:
        deployment = self.deployment
        controller = self.controller
        evidence = {"budget_us": self._runtime.budget_us, "observations": decision.evidence}
        if decision.action in ("reprune", "floor"):
            await self.journal.record(decision.action, decision.reason, **evidence)
            if decision.action == "reprune" and self.dispatcher:
                self.dispatcher.reprune(controller, controller.slowdown(decision.evidence))
            return
        try:
            await deployment.swap(deployment.ready[decision.rung.version], decision.action, decision.reason, **evidence)
        except InputError as error:  # the open symbols' state would not fit
            controller.give_up(decision)
            await self.journal.record("refuse", f"{decision.rung.version}: {error}")
        self._observer.restart()

    def _rungs_to_prepare(self, bundle: Bundle) -> list[str]:
        ladder = usable_rungs(bundle.manifest)
        return [rung.version for rung in (ladder[:1] if self._mode == "off" else ladder)]

    def _cannot_start(self, error: InputError) -> InputError:
        state = f"--state {self.state.path}"
        if self._pin:
            return InputError(f"cannot serve the pinned {self._pin} ({error}): run ticktrim unpin {state}")
        if self._held:
            return InputError(
                f"the bundle is held, and the model before it cannot serve ({error}): "
                f"put another bundle there, or run ticktrim release {state}"
            )
        return error

    def describe(self) -> pb.Control:
        journal = self.journal
        manifest = self.deployment.bundle.manifest
        return pb.Control(
            reprune=self._mode,
            pinned=self.deployment.pinned,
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
