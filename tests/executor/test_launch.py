"""Starting and stopping a worker."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqlalchemy import event
from sqlalchemy.orm import Session

from deadpool import JobCancelled
from tests.support.app import Task, add, effects, states
from tests.support.processes import run_script
from tests.support.scripted import Blocking, Each, Scripted, write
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
    until(lambda: "deadpool-dispatcher" not in {thread.name for thread in threading.enumerate()})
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


@pytest.fixture
def worker_threads():
    """Lists the workers' threads, except those of attempts that earlier tests abandoned."""
    earlier = threading.enumerate()
    return lambda: [each for each in threading.enumerate() if each.name.startswith("deadpool") and each not in earlier]


class Gate:
    """Holds up whoever passes, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *_):
        self.reached.set()
        return self.opened.wait(PATIENCE)


@pytest.fixture(params=["in ready()", "in the database"])
def held_up(request, make_pool, make_engine, engine):
    """A pool, and a gate that its start must pass."""
    gate, theirs = Gate(), make_engine()
    if request.param == "in the database":
        event.listen(theirs, "connect", gate)
    return make_pool(Scripted(), database=theirs, ready=gate if request.param == "in ready()" else None), gate


def test_of_two_starts_at_once_one_is_refused_and_a_stop_ends_the_other(held_up, worker_threads):
    pool, gate = held_up
    with ThreadPoolExecutor(2) as callers:
        first = callers.submit(pool.start)
        assert gate.reached.wait(PATIENCE)
        second = callers.submit(pool.start)
        wait([second], timeout=5)  # It is refused at once. One that is not must not hang the test.
        gate.opened.set()
    first.result(), pool.stop()
    with pytest.raises(RuntimeError, match="already running"):
        second.result()
    until(lambda: not worker_threads())


def test_a_stop_during_start_up_is_not_lost(held_up, worker_threads):
    pool, gate = held_up
    with ThreadPoolExecutor(1) as caller:
        starting = caller.submit(pool.start)
        assert gate.reached.wait(PATIENCE)
        (stopping := threading.Thread(target=pool.stop)).start()
        # It has either returned, or is waiting for the start to give way.
        until(lambda: (frame := sys._current_frames().get(stopping.ident)) is None or frame.f_code.co_name == "wait")
        gate.opened.set()
        starting.result(), stopping.join()
    assert pool.status()[0].workers == 0
    until(lambda: not worker_threads())


@pytest.mark.parametrize("cancels", [1, 2])
def test_a_task_that_is_cancelled_as_it_enters_the_pool_leaves_no_worker(held_up, worker_threads, cancels):
    pool, gate = held_up

    async def main():
        entering = asyncio.create_task(pool.__aenter__())
        assert await asyncio.to_thread(gate.reached.wait, PATIENCE)
        for _ in range(cancels):
            entering.cancel()
            await asyncio.sleep(0)
        gate.opened.set()
        with pytest.raises(asyncio.CancelledError):
            await entering

    asyncio.run(main())
    assert pool.status()[0].workers == 0
    until(lambda: not worker_threads())


def test_a_drain_that_begins_during_a_stop_still_does_the_work(make_pool, engine):
    pool = make_pool(slow := Blocking(), quick := Scripted(write("ran")))
    pool.submit(slow)
    pool.start()
    slow.wait_for_start()
    (stopping := threading.Thread(target=pool.stop)).start()
    until(lambda: "deadpool-dispatcher" not in {thread.name for thread in threading.enumerate()})
    id = pool.submit(quick)
    (draining := threading.Thread(target=pool.drain)).start()
    until(lambda: (frame := sys._current_frames().get(draining.ident)) is None or frame.f_code.co_name == "wait")
    slow.release.set()
    stopping.join(), draining.join()
    assert pool.get(quick, id).state == "done"


def test_a_stop_ends_every_drain(make_pool, engine, worker_threads):
    asked = threading.Event()
    pool = make_pool(Each(), ready=asked.set)
    drains = [threading.Thread(target=pool.drain, daemon=True) for _ in range(2)]
    for each in drains:
        each.start()
    assert asked.wait(PATIENCE)
    until(lambda: all(sys._current_frames()[each.ident].f_code.co_name == "wait" for each in drains))
    pool.stop()
    until(lambda: not any(each.is_alive() for each in drains) and not worker_threads())


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_workers_may_stop_at_any_point_of_the_applications_commit(make_pool, engine):
    def stop_one(frame, event, argument):
        if running and event == "return" and hasattr(argument, "wake_up"):  # The commit is going through the workers.
            running.pop().stop()
        return stop_one

    for pool in (running := [make_pool(Each()), make_pool(Each())]):
        pool.start()
    earlier = sys.gettrace()
    sys.settrace(stop_one)
    try:
        with Session(engine) as session, session.begin():
            session.add(Task())
    finally:
        sys.settrace(earlier)
    make_pool(Each()).drain()
    until(lambda: states(engine, Task) == {"done": 1})


def test_a_pool_whose_start_has_failed_can_start_again(make_pool, engine):
    Task.__table__.drop(engine)
    with pytest.raises(RuntimeError, match="does not exist"):
        (pool := make_pool(Each())).start()
    Task.__table__.create(engine)
    add(engine, Task)
    pool.drain()
    assert states(engine, Task) == {"done": 1}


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


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_a_drain_inside_another_leaves_the_applications_signal_handlers_as_they_were(make_pool):
    before, inner = signal.getsignal(signal.SIGTERM), make_pool()
    make_pool(ready=lambda: inner.drain() or True).drain()
    assert signal.getsignal(signal.SIGTERM) == before
