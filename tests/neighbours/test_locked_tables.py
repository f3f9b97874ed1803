"""A migration holds one intent table."""

import asyncio
import threading
from contextlib import contextmanager

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from deadpool import IntentJob, Job
from tests.neighbours.tick import AsyncReader, problem, recovers
from tests.support.app import Message, Task, add, rows, states
from tests.support.databases import async_url
from tests.support.scripted import Each
from tests.support.waiting import PATIENCE, reaches, seconds, until

LOCKS = [
    ("postgres", "LOCK TABLE tasks"),
    ("postgres", "CREATE INDEX by_note ON tasks (note)"),
    ("mysql", "LOCK TABLES tasks WRITE"),
]


class Mail(IntentJob[Message]):
    def perform(self, message, run):
        pass


@contextmanager
def holding(engine, *locks):
    with engine.connect() as migration:
        for lock in locks:
            migration.exec_driver_sql(lock)
        try:
            yield
        finally:
            migration.invalidate()


@pytest.mark.parametrize(("kind", "lock"), LOCKS, indirect=["kind"])
def test_only_the_locked_table_waits(make_pool, engine, tick, trouble_ends, lock):
    def work(task, run):
        assert locked.wait(PATIENCE)
        task.note = "changed"

    class Export(Job):
        def perform(self, run):
            while not trouble_ends.is_set():
                run.sleep(0.05)

    locked = threading.Event()
    (pool := make_pool(job := Each(work), Mail(), Export(), tick, threads=3, lease=seconds(8))).start()
    export = reaches(pool, Export, pool.submit(Export), "running")
    add(engine, Task, 10)
    until(lambda: len(job.seen) == 2)
    with holding(engine, lock):
        locked.set()
        add(engine, Message, 5)
        tick.keeps_running()
        until(lambda: states(engine, Message) == {"done": 5})  # Though the locked job's attempts had every thread.
        problem(pool, "Each", "tasks")
    trouble_ends.set()
    assert reaches(pool, Export, export.id, "done").attempt == 1
    until(lambda: states(engine, Task) == {"done": 10})
    assert sorted(job.seen) == list(range(1, 11)), "the attempts that waited have kept their leases"
    assert {(row.job_attempts, row.job_recoveries) for row in rows(engine, Task)} == {(1, 0)}
    recovers(pool)


@pytest.mark.parametrize(("kind", "lock"), LOCKS[::2], indirect=["kind"])
def test_health_answers_in_a_process_that_has_no_worker(make_pool, engine, lock):
    with holding(engine, lock):
        assert make_pool(Each()).health().problems == ["Each has no live worker, and its table tasks is locked"]


@pytest.mark.parametrize(("kind", "lock"), LOCKS[::2], indirect=["kind"])
def test_a_timeout_during_the_lock_reaches_the_failure_hooks_afterwards(make_pool, engine, lock):
    class Patient(Each):
        def gave_up(self, task, run, error):
            task.note = type(error).__name__

    add(engine, Task)
    job = Patient(lambda task, run: run.sleep(PATIENCE)).using(timeout=seconds(3))
    with make_pool(job, lease=seconds(8)) as pool:
        until(lambda: job.seen)
        with holding(engine, lock):
            problem(pool, "Patient", "tasks")
            threading.Event().wait(4)
        until(lambda: states(engine, Task) == {"failed": 1})
    assert [(row.note, row.job_recoveries) for row in rows(engine, Task)] == [("JobTimeout", 0)]


@pytest.mark.parametrize(("kind", "lock"), LOCKS[::2], indirect=["kind"])
def test_tasks_that_wait_for_the_table_leave_the_async_engines_pool(make_pool, url, engine, lock):
    class Write(IntentJob[Task]):
        async def perform(self, task, run):
            started.append(task.id)
            while not locked.is_set():
                await asyncio.sleep(0.02)
            task.note = "changed"

    started, locked = [], threading.Event()
    add(engine, Task, 20)
    small = create_async_engine(async_url(url), pool_size=3, max_overflow=0)
    (pool := make_pool(Write(), tick := AsyncReader(), async_engine=small)).start()
    until(lambda: len(started) == 20)
    with holding(engine, lock):
        locked.set()
        problem(pool, "Write", "tasks")
        tick.keeps_running()
    until(lambda: states(engine, Task) == {"done": 20})
    assert len(started) == 20


@pytest.mark.parametrize(("kind", "lock"), LOCKS[1:2], indirect=["kind"])
def test_a_claim_that_waits_for_the_table_does_not_outlive_the_stop(make_pool, engine, lock, caplog):
    def waiting():
        with engine.connect() as connection:
            here = "datname = current_database() AND wait_event_type = 'Lock'"
            return connection.scalar(text(f"SELECT count(*) FROM pg_stat_activity WHERE {here}"))

    add(engine, Task, 5)
    with holding(engine, lock):
        with make_pool(Each(), shutdown_timeout=seconds(0), lease=seconds(600)):
            until(waiting)
        until(lambda: not waiting())
    assert states(engine, Task) == {"pending": 5}
    assert "terminating connection" not in caplog.text


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
@pytest.mark.parametrize("recoveries", [0, 3])
def test_outcomes_that_wait_for_locked_rows_keep_no_other_job_from_the_idle_threads(make_pool, engine, recoveries):
    class AtMostOnce(Job):
        recoveries = 0

        def perform(self, run):
            pass

    locked = threading.Event()
    job = Each(lambda task, run: locked.wait(PATIENCE)).using(recoveries=recoveries)
    add(engine, Task, 2)
    with make_pool(job, AtMostOnce(), Mail(), threads=2) as pool:
        until(lambda: len(job.seen) == 2)
        with holding(engine, *(f"UPDATE tasks SET note = 'edited' WHERE id = {id}" for id in (1, 2))):
            locked.set()
            add(engine, Task)
            id = pool.submit(AtMostOnce)
            add(engine, Message, 5)
            reaches(pool, AtMostOnce, id, "done")
            until(lambda: states(engine, Message) == {"done": 5})
            assert recoveries or len(job.seen) == 2, "a crash would fail each row that waits"
        until(lambda: states(engine, Task) == {"done": 3})
