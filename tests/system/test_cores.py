import os
import subprocess
import sys
import threading

import pytest

from ticktrim.system.cores import Cores, has_spare_core, never_preempt, run_only_when_idle


@pytest.mark.parametrize(("quota", "spare"), [("max 100000", True), ("200000 100000", True), ("150000 100000", False)])
def test_a_container_with_less_than_two_cores_has_none_to_spare(tmp_path, quota, spare):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    assert has_spare_core(Cores(frozenset({0}), frozenset({1})), tmp_path / "cpu.max") == spare


@pytest.mark.skipif(sys.platform != "linux", reason="sets scheduling policies")
def test_a_sandbox_that_refuses_scheduling_policies_still_gets_a_low_priority(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    never_preempt(threading.current_thread())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        run_only_when_idle(process.pid)
        assert os.getpriority(os.PRIO_PROCESS, process.pid) == 19
