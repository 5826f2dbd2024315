"""The server's end of its child process, which re-prunes and scores off the serving core."""

import asyncio
import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ticktrim.bundle.store import Bundle
from ticktrim.control.worker import jobs
from ticktrim.system import host

TIMEOUT_S = 600.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_LIBC = ctypes.PyDLL(None)
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def has_spare_core(cores: host.Cores) -> bool:
    """Under a container's quota of less than two cores, a child would get the server throttled too."""
    quota, period = _QUOTA.read_text().split() if _QUOTA.exists() else ("max", "")
    return bool(cores.spare) and (quota == "max" or int(quota) >= 2 * int(period))


def _lower_priority(pid: int) -> None:
    """Idle, not merely nice: whatever else wakes on its core, such as a helper that holds the GIL, runs at once."""
    os.setpriority(os.PRIO_PROCESS, pid, 19)
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may allow only the usual policy
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


class Child:
    """One job at a time. If the process has died, the next job starts another."""

    def __init__(self, cores: host.Cores) -> None:
        self._cores = cores
        self._thread = ThreadPoolExecutor(1, "child", host.become_helper_thread, (cores,))
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection
        self._bundle: Bundle | None = None  # what the process has been given
        self._model: bytes | None = None
        self._closed = False

    async def start(self) -> None:
        self._process = await asyncio.wrap_future(self._thread.submit(self._start))

    def holds(self, bundle: Bundle) -> bool:
        return bundle is self._bundle

    def ask(
        self, bundle: Bundle, serving: bytes, job: jobs.Message, blobs: Sequence[bytes] = ()
    ) -> asyncio.Future[tuple[jobs.Message, list[bytes]]]:
        """Call it on the serving thread. Unless that is pinned, the serving core is wherever it runs now."""
        cpus = self._cores.spare - {_LIBC.sched_getcpu()} if sys.platform == "linux" else None
        return asyncio.wrap_future(self._thread.submit(self._ask, bundle, serving, job, blobs, cpus))

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
        self._thread.submit(self._stop)
        self._thread.shutdown()

    def _ask(
        self, bundle: Bundle, serving: bytes, job: jobs.Message, blobs: Sequence[bytes], cpus: frozenset[int] | None
    ) -> tuple[jobs.Message, list[bytes]]:
        try:
            if self._process is None:
                self._process = self._start()
            if cpus:
                os.sched_setaffinity(self._process.pid, cpus)
            if self._closed:
                raise EOFError
            if bundle is not self._bundle:
                begin = jobs.Begin(bundle.name, bundle.manifest, tuple(bundle.files))
                jobs.send(self._connection, begin, list(bundle.files.values()))
                self._bundle, self._model = bundle, None
            if serving is not self._model:
                jobs.send(self._connection, jobs.Serving(), [serving])
                self._model = serving
            jobs.send(self._connection, job, blobs)
            if self._connection.poll(TIMEOUT_S):
                return jobs.receive(self._connection)
            reason = f"the child process gave no answer in {TIMEOUT_S:.0f} s"
        except (EOFError, OSError) as error:
            reason = f"the child process ended ({str(error) or 'see its output, or whether memory ran out'})"
        self._stop()
        return jobs.Failed(reason), []

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                # -P: a module in the working directory must not stand in for a library.
                [sys.executable, "-P", "-m", "ticktrim.control.worker.main", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD,
            )
        _lower_priority(process.pid)
        return process

    def _stop(self) -> None:
        if self._process:
            with self._process as process:
                process.kill()
            self._connection.close()
        self._process = self._bundle = None
