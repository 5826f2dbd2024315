"""Which cores the serving thread and its helpers run on, and at what priority, so that a tick never waits for them."""

import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from ticktrim.errors import InputError
from ticktrim.system.timers import set_timer_slack
from ticktrim.system.topology import cpu_quota, same_core

_LINUX = sys.platform == "linux"
_HAS_SCHEDSTAT = os.path.exists("/proc/thread-self/schedstat")
_LIBC = ctypes.PyDLL(None) if _LINUX else None  # its calls keep Python's lock, so they give no helper a turn
_LOWEST_PRIORITY = 19
_SCHEDSTAT_BYTES = 64
_THREAD = threading.local()
_same_core_cached = cache(same_core)  # the serving thread must not wait for a file


@dataclass(frozen=True)
class Cores:
    """The logical CPUs of one server."""

    serving: frozenset[int]
    spare: frozenset[int]  # on other cores, for everything but ticks; empty with one core
    hyperthreads: frozenset[int] = frozenset()  # of a pinned core: only short chores run there, if nothing is spare


def _allowed_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if _LINUX else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many threads this process can keep busy, within its affinity and its container's quota."""
    return math.ceil(min(len(_allowed_cpus()), cpu_quota()))


def share_cores(cpu: int | None, same_core: Callable[[int], frozenset[int]] = same_core) -> Cores:
    """Unpinned, the server and its helpers may each use any core."""
    allowed = _allowed_cpus()
    if cpu is None:
        has_another_core = bool(allowed - same_core(min(allowed)))
        return Cores(allowed, allowed if has_another_core else frozenset())
    if not _LINUX:
        raise InputError("only Linux can pin a process to a core: drop --cpu")
    if not _may_run_on(cpu):
        raise InputError(f"this process may not run on core {cpu}: give --cpu one that its cpuset holds")
    return Cores(frozenset({cpu}), allowed - same_core(cpu), allowed & same_core(cpu) - {cpu})


def _may_run_on(cpu: int) -> bool:
    """Cores that `isolcpus` sets aside lie outside the mask that a process inherits, so only trying tells."""
    with ThreadPoolExecutor(1) as trial:
        return trial.submit(os.sched_setaffinity, 0, {cpu}).exception() is None


def has_spare_core(cores: Cores) -> bool:
    """Under a quota of less than two cores, a child process would get the server throttled too."""
    return bool(cores.spare) and cpu_quota() >= 2


def may_spin(cores: Cores) -> bool:
    """Whether the CPU quota covers a thread that never sleeps, and helpers on another core if they have one."""
    return cpu_quota() >= (2 if cores.spare else 1)


def spare_cores_now(cores: Cores) -> frozenset[int]:
    """Call it on the serving thread. Unless that is pinned, the serving core is wherever it runs now."""
    return cores.spare - _same_core_cached(_LIBC.sched_getcpu()) if _LIBC else frozenset()


def become_serving_thread(cores: Cores) -> None:
    """Call it before gRPC starts its threads: they inherit the core."""
    # A thread that wants Python's lock asks for it after the switch interval plus its own timer slack. So this
    # thread takes it from a helper within microseconds, while a helper lets a whole tick finish first.
    sys.setswitchinterval(5e-6)
    _settle(cores.serving, timer_slack_ns=1)


def become_helper_thread(cores: Cores) -> None:
    _settle(cores.spare or cores.serving | cores.hyperthreads, timer_slack_ns=5_000_000)


def _settle(cpus: frozenset[int], timer_slack_ns: int) -> None:
    if _LINUX:
        os.sched_setaffinity(0, cpus)
    set_timer_slack(timer_slack_ns)


def never_preempt(thread: threading.Thread) -> None:
    """For the thread that relays grpc.aio's events to the loop.

    Left alone, it interrupts whoever woke it, goes back to sleep and is woken again. That makes a quarter of a
    tick's context switches.
    """
    if _LINUX and thread.native_id and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may allow only the usual policy
            os.sched_setscheduler(thread.native_id, os.SCHED_BATCH, os.sched_param(0))


def run_only_when_idle(pid: int) -> None:
    """Whatever else wakes on that process's core, such as a helper that holds Python's lock, then runs at once."""
    os.setpriority(os.PRIO_PROCESS, pid, _LOWEST_PRIORITY)
    if _LINUX:
        with suppress(OSError):  # a sandbox may allow only the usual policy
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


def awake_s() -> float:
    """How long this thread has run or queued for a core. CPU time alone looks idle beside a busy process."""
    return time.thread_time() + queued_ns() / 1e9


def queued_ns() -> int:
    """How long this thread has been ready to run and waited for a core. Zero where the kernel does not say."""
    if not _HAS_SCHEDSTAT:
        return 0
    if not hasattr(_THREAD, "schedstat"):  # opening it takes ten times as long as reading it
        _THREAD.schedstat = open("/proc/thread-self/schedstat", "rb", buffering=0)  # noqa: SIM115
    return int(os.pread(_THREAD.schedstat.fileno(), _SCHEDSTAT_BYTES, 0).split()[1])
