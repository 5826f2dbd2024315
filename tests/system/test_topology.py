import math

import pytest

from ticktrim.system.topology import cpu_quota, same_core

SERVICE = "system.slice/ticktrim.service"


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(("listed", "cpus"), [("2", {2}), ("2-3", {2, 3}), ("2,18", {2, 18})])
def test_hyperthreads(tmp_path, listed, cpus):
    machine(tmp_path, {"sys/devices/system/cpu/cpu2/topology/thread_siblings_list": listed})
    assert same_core(2, tmp_path) == cpus
    assert same_core(5, tmp_path) == {5}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        (f"0::/{SERVICE}", {f"{SERVICE}/cpu.max": "50000 100000"}, 0.5),
        (f"0::/{SERVICE}", {f"{SERVICE}/cpu.max": "400000 100000", "system.slice/cpu.max": "100000 100000"}, 1),
        (f"0::/{SERVICE}", {"system.slice/other.service/cpu.max": "50000 100000"}, math.inf),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/docker/abc",  # a version 1 container, which sees its own group as the root
            {"cpu,cpuacct/cpu.cfs_quota_us": "120000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1.2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_least_quota_above_the_process_holds(tmp_path, membership, files, quota):
    machine(tmp_path, {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{name}": files[name] for name in files}})
    assert cpu_quota(tmp_path) == quota


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) == math.inf
