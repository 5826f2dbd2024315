"""What Linux says of the CPUs: which share a core, and how much time this process may use."""

import math
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def same_core(cpu: int, root: Path = _ROOT) -> frozenset[int]:
    """This logical CPU and its hyperthreads. Work on any of them slows the others."""
    file = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    cpus = {cpu}
    for span in file.read_text().split(",") if file.exists() else ():  # like "2,18" or "2-3"
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


def cpu_quota(root: Path = _ROOT) -> float:
    """How many CPUs' worth of time this process's control groups allow it, or infinity.

    Every group from the process's own up to the root can set a quota, and the least holds. A container may see its
    own group as the root, so folders that do not exist are passed over.
    """
    memberships = root / "proc/self/cgroup"
    quotas = [math.inf]
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or "cpu" in controllers.split(","):  # version 2 has one group for all controllers
            own = PurePosixPath(path.lstrip("/"))
            quotas += [_quota_of(root / "sys/fs/cgroup" / controllers / group) for group in (own, *own.parents)]
    return min(quotas)


def _quota_of(group: Path) -> float:
    if (group / "cpu.max").exists():
        quota, period = (group / "cpu.max").read_text().split()
    elif (group / "cpu.cfs_quota_us").exists():
        quota = (group / "cpu.cfs_quota_us").read_text().strip()
        period = (group / "cpu.cfs_period_us").read_text()
    else:
        return math.inf
    return math.inf if quota in ("max", "-1") else int(quota) / int(period)
