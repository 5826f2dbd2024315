"""The loop in this process, with a real core, child and Prometheus.

Only the latencies are made up, and the waits shortened, so that a busy machine cannot change the story.
benchmarks/drift runs it under real contention.
"""

import asyncio
import os
import sys
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import Info, start_http_server

from testkit import bundles
from testkit.prometheus import free_port, needs_prometheus, prometheus
from testkit.traffic import decisions
from ticktrim.bundle.manifest import version_of
from ticktrim.bundle.store import read_bundle
from ticktrim.control import controller, loop, pins
from ticktrim.control.observer import NoDataError, Observer, Prometheus
from ticktrim.control.worker import dispatch as live
from ticktrim.control.worker import jobs
from ticktrim.control.worker.process import Child, has_spare_core
from ticktrim.errors import InputError
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.scheduler import Scheduler
from ticktrim.system import host

CORES = host.share_cores(None)
LIMITS = Limits(message_bytes=2**20, streams=1, symbols=1, state_bytes=2**20, sequence_idle_s=1)
BUDGET_US = 42.0  # the chosen rung is 32, the faster ones 16 and 8
two_cores = pytest.mark.skipif(sys.platform != "linux" or not has_spare_core(CORES), reason="needs Linux and two cores")


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    for module, name, value in (
        (loop, "POLL_S", 0.01),
        (loop, "OBSERVE_S", 0.02),
        (live, "SAMPLE_S", 0.001),
        (controller, "CLIMB_WAIT_S", 0.1),
    ):
        monkeypatch.setattr(module, name, value)


class Replica:
    def __init__(self, path, name="one", **settings):
        bundle = read_bundle(path)
        self.state, self.slowdown = path.with_name(name), 1.0
        self.costs_us = {rung.version: rung.latency.p99_us for rung in bundle.manifest.ladder}
        usual = loop.Settings(path, "", "auto", None, self.state, BUDGET_US, name, CORES)
        self.control = loop.Control(bundle, replace(usual, **settings))
        self.core = Runtime(warmed(self.control.first_model, name), LIMITS, Scheduler())
        self.core.metrics.busy_s = lambda: 0.0
        Info("ticktrim_replica", "", registry=self.core.registry).info({"replica": name})

    async def feed(self):
        random, last_s = np.random.default_rng(0), time.monotonic()
        while True:
            await asyncio.sleep(0.002)
            self.core.predict(random.normal(size=(bundles.WINDOW, bundles.FEATURES)).tobytes(), True, self.core.model)
            elapsed_s, last_s = time.monotonic() - last_s, time.monotonic()
            for _ in range(round(elapsed_s * 20_000)):
                self.core.metrics.latency.observe(1e3 * self.slowdown * self.costs_us.get(self.core.model.version, 14))

    def actions(self):
        return [entry.action for entry in self.control._journal.entries if entry.action not in ("start", "alert")]

    def metric(self, name, **labels):
        return self.core.registry.get_sample_value(name, labels)


@asynccontextmanager
async def running(path, **settings):
    replica = Replica(path, **settings)
    replica.lines = await replica.control.start(replica.core, ())
    tasks = [asyncio.create_task(work) for work in (replica.control.run(), replica.feed())]
    try:
        yield replica
        assert replica.metric("ticktrim_control_alert", alert="loop_error") == 0
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        replica.control._state.release()


async def until(condition):
    async with asyncio.timeout(200):
        while not condition():
            await asyncio.sleep(0.01)


def test_steps_down_under_pressure_and_climbs_back_with_one_core(bundle):
    path, manifest = bundle

    async def story():
        async with running(path, cores=host.Cores(CORES.serving, frozenset())) as replica:
            assert "uses the ladder alone" in replica.lines[-1]
            replica.slowdown = 2
            await until(lambda: replica.actions()[:1] == ["step"])
            await asyncio.sleep(0.5)
            assert replica.core.model.version in {rung.version for rung in manifest.ladder[2:]}
            replica.slowdown = 1
            await until(lambda: replica.core.model.version == manifest.model.version)
            assert "reprune" not in replica.actions()

    asyncio.run(story())
    step = next(entry for entry in decisions(path.with_name("one")) if entry["action"] == "step")
    assert step["evidence"]["previous"] == manifest.model.version
    assert step["evidence"]["budget_us"] == BUDGET_US
    assert step["evidence"]["observations"][-1]["p99_us"] == pytest.approx(64, rel=0.1)


def test_off_holds_the_model_and_still_raises_the_alert(bundle):
    async def story():
        async with running(bundle[0], reprune="off") as replica:
            replica.slowdown = 2
            await until(lambda: replica.metric("ticktrim_control_alert", alert="over_budget"))
            await asyncio.sleep(0.3)
            assert replica.actions() == []

    asyncio.run(story())


@pytest.mark.parametrize(("fidelity", "outcome"), [(0.999, "adopt"), (0.96, "reject")])
@two_cores
def test_a_repruned_model_goes_live_only_if_it_is_better(bundle, monkeypatch, fidelity, outcome):
    path, manifest = bundle
    fresh = bundles.mlp(14)
    rung = replace(manifest.ladder[2], version=version_of(fresh))

    def answer(self, bundle, serving, job, *_):
        self._bundle = bundle
        if isinstance(job, jobs.Score):
            return jobs.Scored(0.98, jobs.MIN_WINDOWS), []
        assert (job.slowdown, job.budget_us) == (pytest.approx(2.5, rel=0.1), BUDGET_US)
        return jobs.Repruned(rung, fidelity, 0.98, 200, 200), [fresh]

    monkeypatch.setattr(Child, "_ask", answer)

    async def story():
        async with running(path) as replica:
            replica.slowdown = 2.5
            await until(lambda: len(replica.actions()) >= 3)
            assert replica.actions() == ["step", "reprune", outcome]
            assert (replica.core.model.version == rung.version) == (outcome == "adopt")
            assert (replica.state / "models" / f"{rung.version}.onnx").exists() == (outcome == "adopt")
            replica.slowdown = 1
            await until(lambda: replica.core.model.version == manifest.model.version)
            await until(lambda: rung.version not in replica.control._deployment.ready)

    asyncio.run(story())


@two_cores
def test_the_child_scores_live_ticks_and_its_death_is_an_alert(bundle, monkeypatch):
    path, manifest = bundle
    monkeypatch.setattr(live, "RESTART_S", 0.3)
    monkeypatch.setattr("ticktrim.control.worker.process._lower_priority", lambda pid: None)  # or it may starve

    async def story():
        async with running(path) as replica:
            await until(lambda: replica.metric("ticktrim_live_fidelity") > 0)
            assert replica.metric("ticktrim_live_fidelity") == pytest.approx(manifest.model.fidelity, abs=5e-4)
            child = replica.control._live._child._process
            assert "libtorch" not in Path(f"/proc/{child.pid}/maps").read_text()
            child.kill()
            await until(lambda: replica.metric("ticktrim_control_alert", alert="child_failed"))
            await until(lambda: not replica.metric("ticktrim_control_alert", alert="child_failed"))
            child = replica.control._live._child._process
        assert child.poll() is not None

    asyncio.run(story())


def test_an_unreachable_prometheus_changes_nothing(bundle):
    async def story():
        async with running(bundle[0], prometheus=f"http://127.0.0.1:{free_port()}", reprune="ladder") as replica:
            replica.slowdown = 2
            await until(lambda: replica.metric("ticktrim_control_alert", alert="no_p99"))
            await asyncio.sleep(0.5)
            assert replica.actions() == []

    asyncio.run(story())


@needs_prometheus
def test_prometheus_drives_each_replica_by_its_own_p99(bundle):
    path, _ = bundle

    async def story():
        async with running(path, reprune="ladder") as slow, running(path, name="two", reprune="ladder") as well:
            servers = [start_http_server(0, "127.0.0.1", each.core.registry)[0] for each in (slow, well)]
            scraping = prometheus(*(f"http://127.0.0.1:{each.server_port}" for each in servers), interval="250ms")
            source = await asyncio.to_thread(scraping.__enter__)
            try:
                for replica in (slow, well):
                    replica.control._observer = Observer(
                        replica.core.metrics, Prometheus(source.url, replica.core.name)
                    )
                slow.slowdown = 2
                await until(lambda: slow.actions())
                await until(lambda: not slow.control._controller.on_trial)
                assert slow.actions() == ["step"]  # not undone on scrapes from before the swap
                assert well.actions() == []
                assert well.control._controller._recent[-1].p99_us == pytest.approx(32, rel=0.1)
            finally:
                scraping.__exit__(None, None, None)
                for server in servers:
                    server.shutdown()
                    server.server_close()

    asyncio.run(story())


@pytest.mark.parametrize(
    "url", ["localhost:9090", "file:///x", "http://", "http://a:b@127.0.0.1", "http://127.0.0.1:x"]
)
def test_a_bad_prometheus_url_is_refused(url):
    with pytest.raises(InputError, match="--prometheus takes a URL"):
        Prometheus(url, "one")


def test_prometheus_is_asked_directly_whatever_the_proxy_variables_say(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server, _ = start_http_server(0, "127.0.0.1")  # it answers, though not as Prometheus would
    try:
        with pytest.raises(NoDataError, match="JSON"):
            Prometheus(f"http://127.0.0.1:{server.server_port}", "one").buckets()
    finally:
        server.shutdown()
        server.server_close()


def test_an_unpin_whose_model_does_not_fit_is_refused_and_the_pin_stays(bundle):
    path, manifest = bundle
    pinned = manifest.ladder[-1].version

    async def story():
        async with running(path, reprune="ladder") as replica:
            folder = pins.find_folder(replica.state, None)
            assert await asyncio.to_thread(pins.set_pin, folder, pinned)
            replica.core.open_symbol()
            replica.core.limits = replace(LIMITS, state_bytes=1)
            with pytest.raises(InputError, match="--max-state-mb"):
                await asyncio.to_thread(pins.set_pin, folder, None)
            assert folder.pin() == replica.core.model.version == pinned

    asyncio.run(story())


def test_with_no_home_to_write_in_it_serves_and_says_that_its_state_is_temporary(bundle, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)  # unlike a mode, this stops root too

    async def story():
        async with running(bundle[0], state=None, reprune="ladder") as replica:
            assert any("give --state" in line for line in replica.lines)
            assert replica.metric("ticktrim_control_alert", alert="state_unwritable") == 1
            assert replica.control._state.versions() == [bundle[1].model.version]

    asyncio.run(story())


@two_cores
def test_a_sandbox_that_refuses_scheduling_policies_does_not_stop_the_start(bundle, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    host.never_preempt(threading.current_thread())

    async def story():
        async with running(bundle[0]) as replica:
            await asyncio.sleep(0.05)
            assert os.getpriority(os.PRIO_PROCESS, replica.control._live._child._process.pid) == 19

    asyncio.run(story())
