import math

import numpy as np
import pytest

from tests.engine.networks import Draft, model_of, random_rows, streamed
from ticktrim.engine.kernels.tables import MAX_BEHIND
from ticktrim.runtime.scheduler import Scheduler

T = 60


@pytest.fixture(scope="module")
def model():
    draft = Draft(T, 8)
    draft.recurrent("lstm", 64)
    draft.last()
    return model_of(draft.network())


class Watched:
    """A real stream that notes each slice it is given."""

    def __init__(self, model, name, log):
        self.stream, self.name, self.log = model.stream(), name, log

    @property
    def behind(self):
        return self.stream.behind

    def work(self, slice_us):
        slack = self.stream.work(slice_us)
        self.log.append((self.name, slack))
        return slack


def drain(scheduler):
    slices = 1
    while scheduler.run_slice():
        slices += 1
    return slices


@pytest.mark.parametrize(("slice_us", "least", "most"), [(1, 5, T), (math.inf, 1, 1)])
def test_a_ticks_catch_up_comes_in_slices_of_the_length_asked(model, slice_us, least, most):
    stream, scheduler, rows = model.stream(), Scheduler(slice_us), random_rows(model, T + 1)
    streamed(stream, rows[:-1])
    stream.push(rows[-1])
    scheduler.add(stream)
    assert scheduler.backlog == 1
    assert least <= drain(scheduler) <= most
    assert scheduler.backlog == stream.behind == 0


def test_every_next_answer_is_readied_first_and_a_rebuild_comes_last(model):
    log, scheduler, rows = [], Scheduler(1), random_rows(model, T + 1)
    rebuilding, *ticking = (Watched(model, name, log) for name in ("rebuilding", "a", "b"))
    rebuilding.stream.prime(rows)
    scheduler.add(rebuilding)
    for watched in ticking:
        streamed(watched.stream, rows[:-1])
        watched.stream.push(rows[-1])
        scheduler.add(watched)
    drain(scheduler)
    assert [(name, slack > 0) for name, slack in log[:3]] == [("rebuilding", False), ("a", True), ("b", True)]
    first_done = [name for name, slack in log if slack < 0]
    assert first_done[-1] == "rebuilding"
    assert "rebuilding" not in [name for name, _ in log[1 : log.index((first_done[1], -1))]]
    assert sorted(name for name, slack in log if slack < 0) == ["a", "b", "rebuilding"]


def test_ticks_that_outrun_the_scheduler_stay_right_and_the_backlog_bounded(model):
    rows, scheduler, backlogs = random_rows(model, 500), Scheduler(1), []

    def hardly_keep_up(stream):
        scheduler.add(stream)
        backlogs.append(scheduler.backlog)
        if stream.seen % 25 == 0:
            scheduler.run_slice()

    np.testing.assert_array_equal(streamed(model.stream(), rows, hardly_keep_up), streamed(model.stream(), rows))
    assert backlogs[:3] == [1, 2, 3] and max(backlogs) == MAX_BEHIND


def test_a_discarded_stream_gets_no_more_work(model):
    stream, scheduler = model.stream(), Scheduler(1)
    stream.prime(random_rows(model, T))
    scheduler.add(stream)
    assert scheduler.run_slice()
    scheduler.discard(stream)
    assert not scheduler.run_slice() and scheduler.backlog == 0 < stream.behind


def test_a_client_that_is_behind_gets_none_of_the_slices_that_are_kept_for_the_others(model):
    log, scheduler, rows = [], Scheduler(1), random_rows(model, T + 1)
    flooded, prompt = (Watched(model, name, log) for name in ("flooded", "prompt"))
    for watched in (flooded, prompt):
        streamed(watched.stream, rows[:-1])
        watched.stream.push(rows[-1])
        scheduler.add(watched)
    scheduler.adding_backlog = True
    scheduler.add(flooded)
    while scheduler.run_prompt_slice():
        pass
    assert {name for name, _ in log} == {"prompt"}
    assert (prompt.behind, scheduler.backlog) == (0, 1)
    drain(scheduler)
    assert flooded.behind == 0
