"""Concurrency limits, across jobs, tables and workers."""

import threading
from collections import Counter

import pytest

from deadpool import AtMost, IntentJob, Job
from tests.support.app import Message, Task, add, states
from tests.support.scripted import Blocking
from tests.support.waiting import MINUTE, PATIENCE, reaches, seconds, until


def test_a_limit_is_shared_by_key_across_tables_and_with_jobs_that_a_worker_does_not_know(make_pool, engine):
    class Rows(IntentJob[Task]):
        concurrency = AtMost(1, key="bank")

        def perform(self, task, run):
            holding.set()
            assert release.wait(PATIENCE)

    holding, release = threading.Event(), threading.Event()
    job = Blocking().using(concurrency=AtMost(1, key="bank"))
    job.release.set()
    add(engine, Task)
    with make_pool(Rows()), make_pool(job) as pool:
        assert holding.wait(PATIENCE)
        waiting = pool.submit(job)
        assert reaches(pool, job, pool.trigger(job), "skipped").reason == "overlap"
        assert pool.get(job, waiting).attempt == 0
        release.set()
        reaches(pool, job, waiting, "done")


def test_concurrency_counts_batches(make_pool, engine):
    started, release = threading.Semaphore(0), threading.Event()

    class Batches(IntentJob[Task]):
        concurrency, batch_size = AtMost(2), 10

        def perform_batch(self, batch, run):
            started.release()
            assert release.wait(PATIENCE)

    add(engine, Task, 100)
    with make_pool(Batches()):
        assert started.acquire(timeout=PATIENCE) and started.acquire(timeout=PATIENCE)
        make_pool(Batches()).drain()
        assert states(engine, Task) == {"running": 20, "pending": 80}
        release.set()
        until(lambda: states(engine, Task) == {"done": 100})


BANK = AtMost(1, key="bank", wait=True)


class Sharing(Job):
    concurrency = BANK

    def __init__(self, ran, lasts=2):
        self.ran, self.lasts = ran, lasts

    def perform(self, run):
        self.ran.append(run.job)
        run.sleep(self.lasts)


def sharing(model, ran, lasts=2):
    class Rows(IntentJob[model]):
        name, concurrency = model.__name__, AtMost(1, key="bank")

        def perform(self, row, run):
            ran.append(run.job)
            run.sleep(lasts)

    return Rows()


def test_jobs_that_share_a_key_take_turns_at_it(simulate, engine):
    ran = []
    sim = simulate(sharing(Task, ran), sharing(Message, ran), Sharing(ran))
    add(engine, Task, 10), add(engine, Message, 10)
    for _ in range(10):
        sim.pool.submit(Sharing)
    sim.advance(seconds(17))
    assert Counter(ran) == {"Task": 3, "Message": 3, "Sharing": 3}


@pytest.mark.parametrize("in_ledger", [True, False])
def test_a_removed_jobs_dead_row_does_not_hold_a_shared_key_for_ever(simulate, engine, in_ledger):
    ran = []
    old = simulate(Sharing(ran, 100).using(name="Task") if in_ledger else sharing(Task, ran, 100))
    old.pool.submit("Task") if in_ledger else add(engine, Task)
    old.advance(seconds(1))  # And there this worker dies.
    new = simulate(Sharing(ran), start=old.now)
    new.pool.submit(Sharing)
    new.advance(5 * MINUTE), new.advance(seconds(0))
    assert ran == ["Task"], "its worker may only be held up"
    new.advance(10 * MINUTE), new.advance(seconds(0))
    assert ran == ["Task", "Sharing"]
