"""Starting and stopping a worker."""

import threading

import pytest

from deadpool import JobCancelled
from tests.support.app import effects
from tests.support.processes import run_script
from tests.support.scripted import Blocking, Scripted, write
from tests.support.waiting import PATIENCE, reaches, seconds, until


def test_no_work_starts_until_the_application_is_ready(make_pool, engine):
    ready, asked = threading.Event(), threading.Semaphore(0)
    pool = make_pool(job := Scripted(write("ran")), ready=lambda: asked.release() or ready.is_set())
    id = pool.submit(job)
    with pool:
        assert all(asked.acquire(timeout=PATIENCE) for _ in range(3))
        assert job.runs == []
        ready.set()
        reaches(pool, job, id, "done")


def test_stopping_waits_for_running_work_and_claims_nothing_new(make_pool, engine):
    pool = make_pool(job := Blocking(), threads=1)
    first, second = pool.submit(job), pool.submit(job)
    pool.start()
    job.wait_for_start()
    stopping = threading.Thread(target=pool.stop)
    stopping.start()
    until(lambda: "deadpool-loop" not in {thread.name for thread in threading.enumerate()})
    job.release.set()
    stopping.join()
    assert [(row.state, row.attempt) for row in (pool.get(job, first), pool.get(job, second))] == [
        ("done", 1),
        ("pending", 0),
    ]
    until(lambda: not any(thread.name.startswith("deadpool") for thread in threading.enumerate()))


@pytest.mark.parametrize(("recoveries", "left"), [(3, ("pending", 0)), (0, ("failed", 1))])
def test_work_cancelled_by_a_stop_goes_back_unless_it_may_only_start_once(make_pool, engine, recoveries, left):
    job = Blocking(polite=True).using(recoveries=recoveries)
    with make_pool(job, shutdown_timeout=seconds(0)) as pool:
        id = pool.submit(job)
        job.wait_for_start()
    assert (pool.get(job, id).state, pool.get(job, id).attempt) == left
    assert (job.errors, effects(engine)) == ([(JobCancelled, True)], [])


def test_the_core_runs_without_fork_or_posix_signals(tmp_path):
    run_script(
        """
        import asyncio, logging, os, random, signal, subprocess, threading
        for module, names in ((os, "fork register_at_fork killpg setpgid"), (signal, "SIGKILL SIGHUP SIGALRM")):
            for name in names.split():
                delattr(module, name)
        from deadpool import Deadpool, Job

        class Last(Job):
            def perform(self, run):
                signal.raise_signal(signal.SIGINT)

        pool = Deadpool("sqlite:///app.db", [Last()])
        id = pool.submit(Last)
        pool.run()
        assert pool.get(Last, id).state == "done"
        """,
        tmp_path,
    )
