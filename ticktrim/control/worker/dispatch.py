"""Work on sampled live windows, which the child process does: scoring fidelity, and re-pruning."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, replace

from ticktrim.bundle.manifest import Rung
from ticktrim.control.controller import Controller, Decision
from ticktrim.control.deployment import Deployment, rungs
from ticktrim.control.journal import Journal
from ticktrim.control.worker import jobs
from ticktrim.control.worker.process import Child
from ticktrim.errors import InputError
from ticktrim.runtime.runtime import Runtime

SAMPLE_S = 0.04
BATCH = 50  # windows that make a job worth waking the child for
RESTART_S = 30.0  # after the child has failed


@dataclass(frozen=True)
class _Request:
    controller: Controller
    rival: Rung
    slowdown: float


class RepruneWorker:
    def __init__(self, core: Runtime, deployment: Deployment, journal: Journal, child: Child) -> None:
        self._core, self._deployment, self._journal, self._child = core, deployment, journal, child
        self._samples: deque[bytes] = deque(maxlen=4 * BATCH)
        self._held = 0  # windows in the child
        self._wanted: _Request | None = None
        self._job: asyncio.Future[tuple[jobs.Message, list[bytes]]] | None = None
        self._running: _Request | None = None  # None while the job is scoring
        self._scoring = ""  # a version
        self._resume_s = 0.0

    async def start(self) -> None:
        """Starting a process can stall this one for tens of milliseconds, so it comes before the first tick."""
        await self._child.start()
        self._job = self._child.ask(self._deployment.bundle, self._deployment.serving.onnx, jobs.Score())

    async def sample(self) -> None:
        """Runs for as long as the server, and ends the child with it."""
        try:
            while True:
                await asyncio.sleep(SAMPLE_S)
                if (window := self._core.sample_window()) is not None:
                    self._samples.append(window.tobytes())
        finally:
            self._child.close()

    def reprune(self, controller: Controller, slowdown: float) -> None:
        self._wanted = _Request(controller, controller.current, slowdown)

    async def advance(self, controller: Controller) -> Decision | None:
        """Takes the result of a finished job, or starts the next. Never waits for the child."""
        if self._job is None:
            self._start(controller)
            return None
        if not self._job.done():
            return None
        job, request, self._job, self._running = self._job, self._running, None, None
        if request:
            request.controller.repruning = False
        result, blobs = job.result()
        if isinstance(result, jobs.Failed):
            await self._fail(result.reason, repruning=request is not None)
        elif isinstance(result, jobs.Scored):
            if (low := await self._scored(result)) is not None:
                return controller.withdraw(low)
        elif isinstance(result, jobs.Declined):
            await self._reject(result.reason)
        elif isinstance(result, jobs.Repruned) and request:
            return await self._consider(result, blobs[0], request, controller)
        return None

    def _start(self, controller: Controller) -> None:
        wanted, deployment = self._wanted, self._deployment
        if wanted and (wanted.controller is not controller or wanted.rival is not controller.current):
            wanted.controller.repruning = False
            wanted = self._wanted = None
        if time.monotonic() < self._resume_s:
            return
        if wanted and self._held >= jobs.MIN_WINDOWS and self._child.holds(deployment.bundle):
            self._running, self._wanted = wanted, None
            job = jobs.Reprune(wanted.slowdown, controller.budget_us)
            self._job = self._child.ask(deployment.bundle, deployment.serving.onnx, job)
        elif len(self._samples) >= BATCH:
            self._scoring = deployment.serving.model.version
            self._job = self._child.ask(deployment.bundle, deployment.serving.onnx, jobs.Score(), list(self._samples))
            self._samples.clear()

    async def _scored(self, result: jobs.Scored) -> float | None:
        """Returns the live fidelity if it is under the floor."""
        deployment, journal = self._deployment, self._journal
        self._held = result.windows
        journal.flag("child_failed", None)
        # A pinned model of an earlier bundle had another dense model, and cannot be scored by this one.
        foreign = deployment.pinned and deployment.pinned not in rungs(deployment.bundle.manifest)
        current = self._scoring == deployment.serving.model.version
        journal.fidelity = result.fidelity if current and not foreign else None
        floor = deployment.bundle.manifest.min_fidelity
        low = journal.fidelity is not None and journal.fidelity < floor
        await journal.alert("fidelity_low", f"{journal.fidelity:.4f} is under the floor of {floor}" if low else None)
        return journal.fidelity if low else None

    async def _consider(
        self, result: jobs.Repruned, onnx: bytes, request: _Request, controller: Controller
    ) -> Decision | None:
        if request.controller is not controller:
            await self._reject("the bundle or the pin changed while it was being made")
            return None
        # Fidelity on other windows does not compare: place it on the ladder's scale by its lead over the rival.
        rung = replace(result.rung, fidelity=request.rival.fidelity + result.fidelity - result.rival_fidelity)
        if objection := controller.objection(request.rival, rung, result.fidelity, result.rival_fidelity):
            await self._reject(objection)
            return None
        try:
            self._deployment.ready[rung.version] = await self._deployment.load(onnx, rung.version)
        except InputError as error:
            await self._fail(f"the re-pruned model does not load: {error}", repruning=True)
            return None
        self._journal.reprunes.labels("adopted").inc()
        return controller.adopt(
            rung,
            f"re-pruned on {result.fitted_windows} live windows: fidelity {result.fidelity:.4f} "
            f"against {result.rival_fidelity:.4f} on {result.judged_windows} others",
        )

    async def _reject(self, reason: str) -> None:
        self._journal.reprunes.labels("rejected").inc()
        await self._journal.record("reject", f"no re-pruned model goes live: {reason}")

    async def _fail(self, reason: str, repruning: bool) -> None:
        if repruning:
            self._journal.reprunes.labels("failed").inc()
        self._held, self._resume_s, self._journal.fidelity = 0, time.monotonic() + RESTART_S, None
        await self._journal.alert("child_failed", reason)
