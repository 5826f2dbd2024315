"""The server's end of the worker: a child process that re-prunes and scores off the serving core."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ticktrim.bundle.store import Bundle
from ticktrim.control.worker import jobs
from ticktrim.control.worker.main import answer_jobs
from ticktrim.system.cores import Cores, become_helper_thread, run_only_when_idle, spare_cores_now
from ticktrim.system.process import Child

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerProcess:
    """One job at a time. If the process has died, the next job starts another."""

    def __init__(self, cores: Cores, lower_priority: Callable[[int], None] = run_only_when_idle) -> None:
        self._cores = cores
        self._lower_priority = lower_priority
        self._thread = ThreadPoolExecutor(1, "worker", become_helper_thread, (cores,))  # it alone waits for the child
        self._child: Child | None = None
        self._bundle: Bundle | None = None  # what the child has been given
        self._model: bytes | None = None
        self._closed = False

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def start(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._running_child))

    def holds(self, bundle: Bundle) -> bool:
        return bundle is self._bundle

    def ask(
        self, bundle: Bundle, serving: bytes, job: jobs.Message, blobs: Sequence[bytes] = ()
    ) -> asyncio.Future[jobs.Result]:
        """Call it on the serving thread. `serving` is the model in service."""
        cpus = spare_cores_now(self._cores)
        return asyncio.wrap_future(self._thread.submit(self._ask, bundle, serving, job, blobs, cpus))

    def kill(self) -> None:
        """Fails the job under way."""
        if child := self._child:
            child.kill()

    def close(self) -> None:
        self._closed = True
        self.kill()
        self._thread.submit(self._stop)
        self._thread.shutdown()

    def _ask(
        self, bundle: Bundle, serving: bytes, job: jobs.Message, blobs: Sequence[bytes], cpus: frozenset[int]
    ) -> jobs.Result:
        try:
            child = self._running_child()
            if cpus:
                os.sched_setaffinity(child.pid, cpus)
            if self._closed:
                raise EOFError
            if bundle is not self._bundle:
                begin = jobs.Begin(bundle.name, bundle.manifest, tuple(bundle.files))
                jobs.send(child.connection, begin, list(bundle.files.values()))
                self._bundle = bundle
                self._model = None
            if serving is not self._model:
                jobs.send(child.connection, jobs.Serving(), [serving])
                self._model = serving
            jobs.send(child.connection, job, blobs)
            return jobs.receive(child.connection)
        except (EOFError, OSError) as error:
            reason = f"the child process ended ({str(error) or 'see its output, or whether memory ran out'})"
        self._stop()
        return jobs.Failed(reason), []

    def _running_child(self) -> Child:
        if self._child is None:
            self._child = Child(answer_jobs, environment=_ONE_THREAD)
            self._lower_priority(self._child.pid)
        return self._child

    def _stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.close()
        self._child = None
        self._bundle = None
