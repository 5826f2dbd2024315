import os
import subprocess
import sys
import threading

import pytest

from ticktrim.errors import InputError
from ticktrim.system import cores
from ticktrim.system.cores import Cores, has_spare_core, never_preempt, run_only_when_idle, share_cores

linux = pytest.mark.skipif(sys.platform != "linux", reason="pins cores")


@pytest.mark.parametrize(("quota", "spare"), [(float("inf"), True), (2, True), (1.5, False)])
def test_a_container_with_less_than_two_cores_has_none_to_spare(monkeypatch, quota, spare):
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert has_spare_core(Cores(frozenset({0}), frozenset({1}))) == spare


@linux
def test_a_hyperthread_of_the_serving_core_is_not_spare():
    allowed = frozenset(os.sched_getaffinity(0))
    cpu = min(allowed)
    assert share_cores(None, lambda _: allowed).spare == frozenset()
    assert share_cores(cpu, lambda _: allowed) == Cores(frozenset({cpu}), frozenset(), allowed - {cpu})
    assert share_cores(cpu, lambda each: frozenset({each})).spare == allowed - {cpu}


@linux
def test_an_isolated_core_outside_the_inherited_mask_can_be_named():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert share_cores(max(allowed)).serving == {max(allowed)}
        assert os.sched_getaffinity(0) == {min(allowed)}
    finally:
        os.sched_setaffinity(0, allowed)


@linux
@pytest.mark.parametrize("cpu", [-1, 100_000])
def test_a_core_that_is_not_there_is_refused(cpu):
    with pytest.raises(InputError, match="--cpu"):
        share_cores(cpu)


@pytest.mark.skipif(sys.platform != "linux", reason="sets scheduling policies")
def test_a_sandbox_that_refuses_scheduling_policies_still_gets_a_low_priority(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    never_preempt(threading.current_thread())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        run_only_when_idle(process.pid)
        assert os.getpriority(os.PRIO_PROCESS, process.pid) == 19
