"""What the serving thread asks of the operating system and the interpreter, so that a tick never waits."""

import gc
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from ticktrim.errors import InputError
from ticktrim.system.timers import set_timer_slack

_LINUX = sys.platform == "linux"
_HAS_SCHEDSTAT = os.path.exists("/proc/thread-self/schedstat")


@dataclass(frozen=True)
class Cores:
    serving: frozenset[int]
    spare: frozenset[int]  # for everything but ticks; empty with one core


def share_cores(cpu: int | None) -> Cores:
    """Unpinned, the server and its helpers may each use any core."""
    allowed = frozenset(os.sched_getaffinity(0) if _LINUX else range(os.cpu_count() or 1))
    if cpu is None:
        return Cores(allowed, allowed if len(allowed) > 1 else frozenset())
    if not _LINUX:
        raise InputError("only Linux can pin a process to a core: drop --cpu")
    if cpu not in allowed:
        raise InputError(f"this process may not run on core {cpu}: give --cpu one of {sorted(allowed)}")
    return Cores(frozenset({cpu}), allowed - {cpu})


def become_serving_thread(cores: Cores) -> None:
    """Call it before gRPC starts its threads: they inherit the core."""
    # A thread that wants the GIL asks for it after the switch interval plus its own timer slack. So this
    # thread takes it from a helper within microseconds, while a helper lets a whole tick finish first.
    sys.setswitchinterval(5e-6)
    _settle(cores.serving, timer_slack_ns=1)


def become_helper_thread(cores: Cores) -> None:
    _settle(cores.spare or cores.serving, timer_slack_ns=5_000_000)


def never_preempt(thread: threading.Thread) -> None:
    """For the thread that relays grpc.aio's events to the loop. Left alone, it interrupts whoever woke it, goes
    back to sleep and is woken again: a quarter of a tick's context switches."""
    if _LINUX and thread.native_id and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may allow only the usual policy
            os.sched_setscheduler(thread.native_id, os.SCHED_BATCH, os.sched_param(0))


def _settle(cpus: frozenset[int], timer_slack_ns: int) -> None:
    if _LINUX:
        os.sched_setaffinity(0, cpus)
    set_timer_slack(timer_slack_ns)


def awake_s() -> float:
    """How long this thread has run or queued for a core. CPU time alone looks idle beside a busy process."""
    if not _HAS_SCHEDSTAT:
        return time.thread_time()
    with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        return time.thread_time() + int(file.read().split()[1]) / 1e9


def take_over_garbage_collection() -> None:
    """From now on only `collect_garbage` collects, and it never walks what start-up built."""
    gc.collect()
    gc.freeze()
    gc.disable()


def collect_garbage() -> None:
    """What the interpreter would have done by now in the middle of some tick."""
    young, middle, old = gc.get_count()
    if young > 700:
        gc.collect(2 if old > 10 else 1 if middle > 10 else 0)
