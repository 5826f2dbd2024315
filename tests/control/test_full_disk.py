"""A real server whose state folder lies on a small, full file system."""

from testkit.disk import fill, small_disk
from testkit.harness import serving
from testkit.traffic import command, decisions, describe


def test_a_full_disk_stops_neither_a_rollback_nor_a_restart(bundle):
    path, manifest = bundle
    slower, faster = manifest.ladder[0].version, manifest.ladder[-1].version
    with small_disk() as disk:
        state = disk / "state"
        with serving(path, "--state", state, "--reprune", "off") as served:
            fill(disk)
            for order, version in (
                (["pin", slower], slower),
                (["unpin"], manifest.model.version),
                (["pin", faster], faster),
            ):
                done = command(*order, "--state", state)
                assert done.returncode == 0, done.stderr
                assert describe(served).version == version
            assert served.metric("ticktrim_control_alert", alert="state_unwritable") == 1
        fill(disk)
        with serving(path, "--state", state, "--reprune", "off") as served:
            assert describe(served).version == faster
        assert decisions(state)[0]["action"] == "start"  # and every line is whole
