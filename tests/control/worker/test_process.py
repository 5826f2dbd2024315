import os
import sys
from pathlib import Path

import pytest

from testkit.harness import serving, wait_until
from testkit.traffic import ticking
from ticktrim.system.cores import has_spare_core, share_cores

CORES = share_cores(None)


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
        except OSError:
            continue
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux" or not has_spare_core(CORES), reason="needs Linux and two cores")
def test_the_child_keeps_off_the_serving_core_at_idle_priority_and_ends_with_kill_9(bundle):
    core = min(CORES.serving)
    with serving(bundle[0], "--cpu", core, "--reprune", "off") as served:
        with ticking(served):
            [pid] = wait_until(lambda: children(served.process.pid))
        wait_until(lambda: os.sched_getscheduler(pid) == os.SCHED_IDLE)
        assert core not in os.sched_getaffinity(pid)
        served.process.kill()
        wait_until(lambda: not is_running(pid), 200)
