"""The loop in this process, with a real runtime, worker and Prometheus.

The latencies and the clock are simulated, so that a busy machine cannot change the story. benchmarks/drift runs the
loop under real contention.
"""

import asyncio
import os
import signal
import sys
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path

import numpy as np
import onnx
import pytest
from prometheus_client import CollectorRegistry, start_http_server

from testkit import bundles
from testkit.clock import Clock
from testkit.prometheus import free_port, needs_prometheus, prometheus
from testkit.traffic import decisions
from ticktrim.bundle.manifest import version_of
from ticktrim.bundle.store import read_bundle
from ticktrim.control import pins
from ticktrim.control.loop import ControlLoop, Settings
from ticktrim.control.worker import jobs
from ticktrim.control.worker.dispatcher import JOB_TIMEOUT_S, RESTART_S, UNMEASURED_S
from ticktrim.control.worker.process import WorkerProcess
from ticktrim.errors import InputError
from ticktrim.graph.metadata import Metadata, write_metadata
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.server.listen import Address, Endpoints
from ticktrim.server.run import Options
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.system.cores import Cores, has_spare_core, share_cores

CORES = share_cores(None)
ONE_CORE = Cores(CORES.serving, frozenset())
BUDGET_US = 42.0  # the chosen rung is 32, the faster ones 16 and 8
two_cores = pytest.mark.skipif(sys.platform != "linux" or not has_spare_core(CORES), reason="needs Linux and two cores")


def on_a_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


class PatientWorker(WorkerProcess):
    """The real child process, at the usual priority so that it cannot starve. Simulated time waits for its jobs."""

    def __init__(self, cores):
        super().__init__(cores, lower_priority=lambda pid: None)

    def ask(self, *arguments):
        self.job = super().ask(*arguments)
        return self.job


class ScriptedWorker:
    """Answers each job at once, with what `answer` makes of it."""

    def __init__(self, answer):
        self._answer = answer

    async def start(self):
        pass

    def holds(self, bundle):
        return True

    def ask(self, bundle, serving, job, blobs=()):
        self.job = asyncio.get_running_loop().create_future()
        self.job.set_result(self._answer(job))
        return self.job

    def close(self):
        pass


class Replica:
    """A server without a transport. Each model's ticks take what the manifest says, times `slowdown`."""

    def __init__(self, path, name="one", worker=None, overrides=(), **settings):
        bundle = read_bundle(path)
        self.slowdown, self.clock, self.worker = 1.0, Clock(), worker
        self._costs_us = {rung.version: rung.latency.p99_us for rung in bundle.manifest.ladder}
        self._random = np.random.default_rng(0)
        endpoints = Endpoints((Address("127.0.0.1", 0),), None)
        options = Options(endpoints, cores=CORES if worker else ONE_CORE, budget_us=BUDGET_US, replica=name)
        options = replace(options, **dict(overrides))
        self.load, self._busy_s = 0.0, 0.0
        settings = Settings(path, **{"state": path.with_name(name), **settings})
        self.control = ControlLoop(bundle, settings, options, self.clock, lambda cores: worker)
        self.runtime = Runtime(warmed(self.control.first_model, name), Limits())
        self.serving = ServingLoop(self.runtime, name)
        self.runtime.counters.measure_busy_s = lambda: self._busy_s

    async def live(self, seconds=1, wait_for_worker=True):
        for _ in range(seconds):
            self.clock.advance(1)
            self._busy_s += self.load
            for _ in range(1000):
                self.runtime.counters.latency.observe(1e3 * self.slowdown * self._costs_us.get(self.version, 14))
            if self.worker:
                for window in self._random.normal(size=(50, bundles.WINDOW, bundles.FEATURES)):
                    self.runtime.predict(window.tobytes(), True, self.runtime.model)
                    self.control.sample.take()
                if wait_for_worker:
                    await asyncio.wait([self.worker.job])
            await self.control.poll()

    async def live_until(self, condition, most_s=120):
        for _ in range(most_s):
            if condition():
                return
            await self.live()
        raise AssertionError(f"not within {most_s} simulated seconds: {list(self.control.journal.entries)}")

    @property
    def version(self):
        return self.runtime.model.version

    def actions(self):
        return [entry.action for entry in self.control.journal.entries if entry.action not in ("start", "alert")]

    def metric(self, name, **labels):
        return self.serving.registry.get_sample_value(name, labels)

    def alert(self, name):
        return self.metric("ticktrim_control_alert", alert=name)


@asynccontextmanager
async def running(path, **settings):
    replica = Replica(path, **settings)
    try:
        replica.lines = await replica.control.start(replica.serving, ())
        yield replica
        assert replica.alert("loop_error") == 0
    finally:
        if replica.worker:
            replica.worker.close()
        replica.control.state.release()


@on_a_loop
async def test_steps_down_under_pressure_and_climbs_back_with_one_core(bundle):
    path, manifest = bundle
    async with running(path) as replica:
        assert "uses the ladder alone" in replica.lines[-1]
        replica.slowdown = 2
        await replica.live(4)
        assert replica.actions() == ["step"]
        await replica.live(60)
        assert replica.version in {rung.version for rung in manifest.ladder[2:]}
        replica.slowdown = 1
        await replica.live_until(lambda: replica.version == manifest.model.version)
        assert "reprune" not in replica.actions()
    step = next(entry for entry in decisions(path.with_name("one")) if entry["action"] == "step")
    assert step["evidence"]["previous"] == manifest.model.version
    assert step["evidence"]["budget_us"] == BUDGET_US
    assert step["evidence"]["observations"][-1]["p99_us"] == pytest.approx(64, rel=0.1)


@on_a_loop
async def test_off_holds_the_model_and_still_raises_the_alert(bundle):
    async with running(bundle[0], reprune="off") as replica:
        replica.slowdown = 2
        await replica.live(60)
        assert replica.alert("over_budget") == 1 and replica.actions() == []


@pytest.mark.parametrize(
    ("transport", "latency_from", "steps"),
    [("poll", "handler", False), ("poll", "arrival", True), ("grpcio", "handler", True), ("grpcio", "arrival", True)],
)
@on_a_loop
async def test_a_budget_that_left_out_waiting_moves_nothing_once_waiting_counts(
    tmp_path, transport, latency_from, steps
):
    bundles.write(tmp_path / "bundle", budget_us=BUDGET_US, latency_from=latency_from)
    async with running(tmp_path / "bundle", overrides={"budget_us": None, "transport": transport}) as replica:
        replica.slowdown = 2
        await replica.live(20)
        assert (bool(replica.actions()), replica.alert("budget_outdated")) == (steps, not steps)
        replica.load = 0.99
        await replica.live(5)
        assert replica.actions()[0] == "step"


@pytest.mark.parametrize(("fidelity", "outcome"), [(0.999, "adopt"), (0.9805, "reject"), (0.96, "reject")])
@two_cores
@on_a_loop
async def test_a_repruned_model_goes_live_only_if_it_is_better(bundle, fidelity, outcome):
    path, manifest = bundle
    fresh = bundles.mlp(14)
    rung = replace(manifest.ladder[2], version=version_of(fresh))

    def answer(job):
        if isinstance(job, jobs.Score):
            return jobs.Scored(0.98, jobs.MIN_WINDOWS), []
        assert (job.slowdown, job.budget_us) == (pytest.approx(2.5, rel=0.1), BUDGET_US)
        return jobs.Repruned(rung, fidelity, 0.98, 0.001, 500, 500), [fresh]

    async with running(path, worker=ScriptedWorker(answer)) as replica:
        replica.slowdown = 2.5
        await replica.live_until(lambda: len(replica.actions()) >= 3)
        assert replica.actions() == ["step", "reprune", outcome]
        assert (replica.version == rung.version) == (outcome == "adopt")
        assert (rung.version in replica.control.state.versions()) == (outcome == "adopt")
        replica.slowdown = 1
        await replica.live_until(lambda: replica.version == manifest.model.version)
        await replica.live_until(lambda: rung.version not in replica.control.deployment.ready)


@two_cores
@on_a_loop
async def test_a_breach_ends_with_the_real_workers_model_in_service(bundle):
    """The ladder's rungs are slices of the dense model with no refit, so a real re-prune beats them."""
    path, manifest = bundle
    async with running(path, worker=PatientWorker(CORES)) as replica:
        replica.slowdown = 2.5
        await replica.live_until(lambda: len(replica.actions()) >= 3)
        assert replica.actions() == ["step", "reprune", "adopt"]
        fresh = replica.control.state.model(replica.version)
    windows = bundles.random_windows(500, seed=9)
    dense, new, rung = (
        bundles.signals(model, windows)
        for model in ((path / "dense.onnx").read_bytes(), fresh, (path / manifest.ladder[-1].file).read_bytes())
    )
    assert np.square(new - dense).sum() < np.square(rung - dense).sum()


@two_cores
@on_a_loop
async def test_the_worker_scores_live_ticks_and_its_death_is_an_alert(bundle):
    path, manifest = bundle
    worker = PatientWorker(CORES)
    async with running(path, worker=worker) as replica:
        await replica.live_until(lambda: replica.metric("ticktrim_live_fidelity") > 0)
        assert replica.metric("ticktrim_live_fidelity") == pytest.approx(manifest.model.fidelity, abs=5e-4)
        assert "libtorch" not in Path(f"/proc/{worker.pid}/maps").read_text()
        os.kill(worker.pid, signal.SIGKILL)
        await replica.live_until(lambda: replica.alert("child_failed"), most_s=5)
        await replica.live_until(lambda: not replica.alert("child_failed"), most_s=round(RESTART_S) + 5)
        second_pid = worker.pid
    assert not Path(f"/proc/{second_pid}").exists()


@two_cores
@on_a_loop
async def test_a_stopped_worker_leaves_no_frozen_fidelity_and_is_replaced(bundle):
    worker = PatientWorker(CORES)
    async with running(bundle[0], worker=worker) as replica:
        await replica.live_until(lambda: replica.metric("ticktrim_live_fidelity") > 0)
        await asyncio.wait([worker.job])
        os.kill(worker.pid, signal.SIGSTOP)
        await replica.live(round(UNMEASURED_S) + 5, wait_for_worker=False)
        assert np.isnan(replica.metric("ticktrim_live_fidelity")) and replica.alert("fidelity_unmeasured") == 1
        replica.clock.advance(JOB_TIMEOUT_S)
        await replica.live(1, wait_for_worker=False)
        await replica.live_until(lambda: replica.metric("ticktrim_live_fidelity") > 0)
        assert replica.alert("fidelity_unmeasured") == replica.alert("child_failed") == 0


REVERSED = (2, 1, 0)  # "up" where "down" should be


async def release(replica):
    command = asyncio.create_task(asyncio.to_thread(pins.release_held, replica.control.state))
    while not command.done():
        await replica.control.poll()
    return command.result()


@on_a_loop
async def test_a_reversed_bundle_is_held_across_restarts_until_it_is_released(bundle):
    path, good = bundle
    async with running(path) as replica:
        reverse = bundles.write(path, seed=1, classes=REVERSED)
        await replica.live(3)
        assert (replica.version, replica.alert("bundle_held")) == (good.model.version, 1)
        replica.slowdown = 2
        await replica.live(5)
        assert replica.version in {rung.version for rung in good.ladder[2:]}  # the old ladder still guards the budget
    async with running(path) as replica:
        replica.slowdown = 2
        await replica.live(10)
        assert (replica.version, replica.alert("bundle_held")) == (good.model.version, 1)
        assert await set_pin(replica, reverse.dense.version) and await set_pin(replica, None)
        assert replica.version == good.model.version
        assert await release(replica) == (reverse.model.version, True)
        assert (replica.version, replica.alert("bundle_held")) == (reverse.model.version, 0)
        with pytest.raises(InputError, match="no bundle is held"):
            await release(replica)


@on_a_loop
async def test_a_bundle_that_is_held_over_a_restart_stays_out_when_the_next_is_held_too(bundle):
    path, good = bundle
    async with running(path) as replica:
        bundles.write(path, seed=1, classes=REVERSED)
        await replica.live(3)
    async with running(path) as replica:
        bundles.write(path, seed=2, classes=REVERSED)
        await replica.live(3)
        assert await set_pin(replica, good.model.version) and await set_pin(replica, None)
        assert (replica.version, replica.alert("bundle_held")) == (good.model.version, 1)


@on_a_loop
async def test_a_deploy_that_would_stop_taking_missing_values_is_refused(tmp_path):
    def write(missing):
        model = onnx.load_from_string(bundles.mlp(8))
        write_metadata(model, Metadata(missing=missing))
        return bundles.write_ladder(tmp_path / "bundle", [model.SerializeToString()])

    lenient = write(missing=True)
    async with running(tmp_path / "bundle") as replica:
        write(missing=False)
        await replica.live(3)
        assert replica.version == lenient.model.version
        assert "no missing values" in replica.control.journal.alerts["bundle_refused"]


@on_a_loop
async def test_a_hold_ends_when_another_bundle_takes_the_path(bundle):
    path, good = bundle
    async with running(path) as replica:
        for options in ({}, {"seed": 2}):  # the one in service again, then a retrained one
            bundles.write(path, classes=REVERSED)
            await replica.live(2)
            assert (replica.version, replica.alert("bundle_held")) == (good.model.version, 1)
            manifest = bundles.write(path, **options)
            await replica.live(2)
            assert (replica.version, replica.alert("bundle_held")) == (manifest.model.version, 0)


@on_a_loop
async def test_an_unreachable_prometheus_changes_nothing(bundle):
    async with running(bundle[0], prometheus=f"http://127.0.0.1:{free_port()}") as replica:
        replica.slowdown = 2
        await replica.live(30)
        assert replica.alert("no_p99") == 1 and replica.actions() == []


@needs_prometheus
@on_a_loop
async def test_prometheus_drives_each_replica_by_its_own_p99(bundle):
    path, _ = bundle
    registries = CollectorRegistry(), CollectorRegistry()
    with ExitStack() as stack:
        servers = [stack.enter_context(start_http_server(0, "127.0.0.1", registry)[0]) for registry in registries]
        for server in servers:
            stack.callback(server.shutdown)
        targets = [f"http://127.0.0.1:{server.server_port}" for server in servers]
        source = stack.enter_context(prometheus(*targets, interval="250ms"))
        async with (
            running(path, prometheus=source.url) as slow,
            running(path, name="two", prometheus=source.url) as well,
            asyncio.timeout(200),
        ):
            registries[0].register(slow.serving.registry)
            registries[1].register(well.serving.registry)
            slow.slowdown = 2
            while not slow.actions() or slow.control.controller.on_trial:
                await asyncio.gather(slow.live(), well.live(), asyncio.sleep(0.1))  # it scrapes in real time
            assert slow.actions() == ["step"]  # not undone on scrapes from before the swap
            assert well.actions() == [] and well.alert("no_p99") == well.alert("over_budget") == 0


async def set_pin(replica, version):
    """As the command does, while the loop polls."""
    folder = pins.find_folder(replica.control.state.path, None)
    command = asyncio.create_task(asyncio.to_thread(pins.set_pin, folder, version))
    while not command.done():
        await replica.control.poll()
    return command.result()


@on_a_loop
async def test_an_unpin_whose_model_does_not_fit_is_refused_and_the_pin_stays(bundle):
    path, manifest = bundle
    pinned = manifest.ladder[-1].version
    async with running(path) as replica:
        assert await set_pin(replica, pinned)
        replica.runtime.open_symbol()
        replica.runtime.limits = Limits(state_bytes=1)
        with pytest.raises(InputError, match="--max-state-mb"):
            await set_pin(replica, None)
        assert replica.control.state.pin() == replica.version == pinned


@on_a_loop
async def test_with_no_home_to_write_in_it_serves_and_says_that_its_state_is_temporary(bundle, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)  # unlike a mode, this stops root too
    async with running(bundle[0], state=None) as replica:
        assert any("give --state" in line for line in replica.lines)
        assert replica.alert("state_unwritable") == 1
        assert replica.control.state.versions() == [bundle[1].model.version]
