"""`pause` and `cancel` take effect on work that a worker already has."""

import threading

import pytest
from sqlalchemy import event
from sqlalchemy.orm import sessionmaker

from tests.support import jobs
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.scripted import Each, InBatches
from tests.support.waiting import PATIENCE, seconds, until

on_servers = pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)


def test_no_row_starts_after_a_pause_in_the_same_process(make_pool, engine):
    def work(task, run):
        if task.id == 100:
            claimed_ahead.append(states(engine, Task)["running"])
            make_pool(Each()).pause(Each)

    claimed_ahead = []
    add(engine, Task, 1000)
    make_pool(job := Each(work), threads=1, poll=seconds(30)).drain()
    assert claimed_ahead[0] > 1 and job.seen[-1] == 100
    assert states(engine, Task) == {"done": len(job.seen), "pending": 1000 - len(job.seen)}
    assert {row.job_attempts for row in rows(engine, Task) if row.job_state == "pending"} == {0}


def test_rows_that_were_claimed_ahead_go_back_at_the_next_poll(simulate, engine):
    sim = simulate(job := Each(lambda task, run: run.sleep(0.1)))
    add(engine, Task, 1000)
    sim.advance(seconds(1.05))
    started = len(job.seen)
    assert states(engine, Task)["running"] > 20
    sim.pool.pause(Each)  # A simulation's worker, like one in another process, learns of this only by polling.
    sim.advance(seconds(60))
    assert states(engine, Task) == {"done": started, "pending": 1000 - started}


def lock_and_wait(task, run, flushed, until_set=None):
    task.note = "locked"
    run.session.add(Effect(what="never"))
    run.session.flush()
    flushed.set()
    until_set.wait() if until_set else run.sleep(PATIENCE)


@pytest.mark.parametrize("deaf", [False, True], ids=["polite", "deaf"])
def test_cancel_stops_a_job_that_has_locked_its_row(make_pool, engine, trouble_ends, deaf):
    flushed = threading.Event()
    add(engine, Task)
    with make_pool(Each(lambda task, run: lock_and_wait(task, run, flushed, deaf and trouble_ends))) as pool:
        assert flushed.wait(PATIENCE)
        pool.cancel(Each, 1)
        assert pool.get(Each, 1).state == "cancelled"
        pool.drain()
    assert [(row.note, row.job_finished_at is None) for row in rows(engine, Task)] == [(None, False)]
    assert not effects(engine)


@on_servers
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_cancel_reaches_a_worker_in_another_process(make_pool, processes, engine, isolation):
    add(engine, Task)
    processes.start(jobs.Locker().using(isolation=isolation))
    until(lambda: processes.journal("start"))
    make_pool(jobs.Locker()).cancel(jobs.Locker, 1)
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [("cancelled", None)]
    until(lambda: rows(engine, Task)[0].job_finished_at)


@on_servers
def test_cancel_is_refused_if_the_attempt_commits_first(make_pool, processes, engine):
    def let_it_commit_once_asked():
        with engine.connect() as connection:
            until(lambda: connection.exec_driver_sql("SELECT 1 FROM deadpool_requests").all() or connection.rollback())
        processes.open_gate()

    add(engine, Task)
    processes.start(jobs.Locker(), prepare=[jobs.ignore_cancel_requests])
    until(lambda: processes.journal("start"))
    (asker := threading.Thread(target=let_it_commit_once_asked)).start()
    with pytest.raises(ValueError, match="Locker 1 is done"):
        make_pool(jobs.Locker()).cancel(jobs.Locker, 1)
    asker.join()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [("done", "locked")]


def test_the_other_rows_of_a_cancelled_rows_batch_run_again(make_pool, engine):
    def work(batch, run):
        if len(batch) == 3:
            for task in batch:
                task.note = "locked"
            run.session.flush()
            flushed.set()
            run.sleep(PATIENCE)

    flushed = threading.Event()
    add(engine, Task, 3)
    with make_pool(InBatches(work)) as pool:
        assert flushed.wait(PATIENCE)
        pool.cancel(InBatches, 2)
        pool.drain()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [
        ("done", None),
        ("cancelled", None),
        ("done", None),
    ]


def test_a_cancel_does_not_blame_code_that_has_returned_for_a_slow_flush(make_pool, engine, trouble_ends, caplog):
    flushing, sessions = threading.Event(), sessionmaker(engine)
    event.listen(sessions, "before_flush", lambda *_: (flushing.set(), trouble_ends.wait(PATIENCE)))
    add(engine, Task)
    job = Each(lambda task, run: run.session.add(Effect(what="too late")))
    with make_pool(job, sessions=sessions) as pool:
        assert flushing.wait(PATIENCE)
        pool.cancel(job, 1)
        until(lambda: any("was abandoned" in each for each in pool.health().problems))
        trouble_ends.set()
    assert (states(engine, Task), effects(engine), "run.check()" in caplog.text) == ({"cancelled": 1}, [], False)
