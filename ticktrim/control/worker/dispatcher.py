"""Gives the worker its jobs, and acts on their results."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ticktrim.bundle.manifest import Rung
from ticktrim.control.controller import Controller, Decision
from ticktrim.control.deployment import Deployment, rungs
from ticktrim.control.journal import Journal
from ticktrim.control.live_sample import LiveSample
from ticktrim.control.worker import jobs
from ticktrim.control.worker.process import WorkerProcess
from ticktrim.errors import InputError

BATCH = 50  # windows that make a job worth waking the child for
LONGEST_BATCHING_S = 10.0  # in a slow market, fewer are scored after this long
UNMEASURED_S = 60.0  # a job that takes longer leaves live fidelity unknown
JOB_TIMEOUT_S = 600.0  # and after this long the worker is replaced
RESTART_S = 30.0  # after the child has failed


@dataclass(frozen=True)
class _Request:
    """A re-prune, and the model in service that it has to beat."""

    controller: Controller
    rival: Rung
    slowdown: float


class Dispatcher:
    """Keeps the worker scoring live fidelity, and has it re-prune when the controller asks."""

    def __init__(
        self,
        sample: LiveSample,
        deployment: Deployment,
        journal: Journal,
        worker: WorkerProcess,
        clock: Callable[[], float],
    ) -> None:
        self._sample = sample
        self._deployment = deployment
        self._journal = journal
        self._worker = worker
        self._clock = clock
        self._held = 0  # windows in the child
        self._wanted: _Request | None = None
        self._job: asyncio.Future[jobs.Result] | None = None
        self._running: _Request | None = None  # None while the job is scoring
        self._scoring = ""  # the version that the job is scoring
        self._asked_s = 0.0  # when the job began
        self._resume_s = -math.inf

    async def start(self) -> None:
        """Starting a process can stall this one for tens of milliseconds, so it comes before the first tick."""
        await self._worker.start()
        self._ask(jobs.Score())

    def close(self) -> None:
        self._worker.close()

    def reprune(self, controller: Controller, slowdown: float) -> None:
        self._wanted = _Request(controller, controller.current, slowdown)

    async def advance(self, controller: Controller) -> Decision | None:
        """Takes the result of a finished job, or starts the next. Never waits for the child."""
        if self._job is None:
            self._start(controller)
            return None
        if not self._job.done():
            await self._watch_job()
            return None
        job = self._job
        request = self._running
        self._job = None
        self._running = None
        if request:
            request.controller.reprune_ended()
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
        wanted = self._wanted
        deployment = self._deployment
        if wanted and (wanted.controller is not controller or wanted.rival is not controller.current):
            wanted.controller.reprune_ended()
            wanted = self._wanted = None
        if self._clock() < self._resume_s:
            return
        if wanted and self._held >= jobs.MIN_WINDOWS and self._worker.holds(deployment.bundle):
            self._running = wanted
            self._wanted = None
            self._ask(jobs.Reprune(wanted.slowdown, controller.budget_us))
        elif self._is_batch_due():
            self._scoring = deployment.serving.model.version
            self._ask(jobs.Score(), [window.tobytes() for window in self._sample.unscored])
            self._sample.unscored.clear()

    def _is_batch_due(self) -> bool:
        count = len(self._sample.unscored)
        waited_s = self._clock() - self._sample.unscored_since_s
        return count >= BATCH or (count > 0 and waited_s >= LONGEST_BATCHING_S)

    def _ask(self, job: jobs.Message, blobs: Sequence[bytes] = ()) -> None:
        self._job = self._worker.ask(self._deployment.bundle, self._deployment.serving.onnx, job, blobs)
        self._asked_s = self._clock()

    async def _watch_job(self) -> None:
        """A worker that is stopped or starved must not leave its last figure standing as if it were today's."""
        waited_s = self._clock() - self._asked_s
        if waited_s > UNMEASURED_S:
            self._journal.fidelity = None
            await self._journal.alert("fidelity_unmeasured", f"the worker has been silent for {UNMEASURED_S:.0f} s")
        if waited_s > JOB_TIMEOUT_S:
            self._worker.kill()  # its job then fails

    async def _scored(self, result: jobs.Scored) -> float | None:
        """Returns the live fidelity if it is under the floor."""
        deployment = self._deployment
        journal = self._journal
        self._held = result.windows
        journal.flag("child_failed", None)
        journal.flag("fidelity_unmeasured", None)
        # A model of an earlier bundle had another dense model, and cannot be scored by this one.
        frozen = deployment.pinned or deployment.bundle_is_held
        foreign = frozen and deployment.serving.model.version not in rungs(deployment.bundle.manifest)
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
        if reason := controller.rejection_reason(
            request.rival, rung, result.fidelity, result.rival_fidelity, result.margin
        ):
            await self._reject(reason)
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
        self._held = 0
        self._resume_s = self._clock() + RESTART_S
        self._journal.fidelity = None
        await self._journal.alert("child_failed", reason)
