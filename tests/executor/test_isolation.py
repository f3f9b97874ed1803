"""Jobs that run in a child process."""

import logging
import os
import threading

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from deadpool import PolicyError, Retry
from tests.support.app import Task, add, effects, rows
from tests.support.databases import async_url
from tests.support.forks import state_of
from tests.support.jobs import Isolated, IsolatedAsync, IsolatedBatches
from tests.support.waiting import reaches, seconds, until


@pytest.fixture(autouse=True)
def journal(monkeypatch, tmp_path):
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))


def is_gone(pid):
    return state_of(pid) in ("dead", "zombie")


def test_a_child_is_reused_commits_its_session_and_ends_with_the_pool(make_pool, engine, processes):
    # A child's commit frees its slot before the worker hears of it, so a second thread could start a second child.
    pool = make_pool(Isolated(), threads=1)
    ids = [pool.submit(Isolated, payload) for payload in ("a", "raise", "b")]
    pool.drain()
    (child,) = {each["pid"] for each in processes.journal("start")}
    assert child != os.getpid() and is_gone(child)
    assert effects(engine) == ["a 1", "b 1"]
    assert pool.get(Isolated, ids[1]).error.startswith("Unpicklable: from the child")


def test_the_deadline_kills_a_job_that_holds_the_gil_and_its_subprocess(make_pool, engine, processes):
    with make_pool(Isolated().using(timeout=seconds(1.5))) as pool:
        row = reaches(pool, Isolated, pool.submit(Isolated, "hang"), "failed")
        (start,) = processes.journal("start")
        until(lambda: is_gone(start["pid"]) and is_gone(start["grandchild"]))
        assert (row.reason, [each["error"] for each in processes.journal("gave_up")]) == ("timeout", ["JobTimeout"])
        reaches(pool, Isolated, pool.submit(Isolated, "next"), "done")
        assert pool.health().ok
    assert effects(engine) == ["next 1"]


def test_a_segfault_fails_that_attempt_only(make_pool, engine):
    pool = make_pool(Isolated().using(failure=Retry(2, wait=seconds(0))))
    id = pool.submit(Isolated, "segfault")
    pool.drain()
    first, second = pool.get(Isolated, id).attempts
    assert (first.reason, second.state, effects(engine)) == ("crash", "done", ["segfault 2"])
    assert "exit code -11" in first.error


def test_a_log_filter_that_raises_in_the_worker_stops_neither_it_nor_the_child(make_pool, engine, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "deadpool")
    pool = make_pool(Isolated())
    id = pool.submit(Isolated, "raise")
    monkeypatch.setattr(logging.getLogger("deadpool"), "filters", [lambda record: record.request_id])
    pool.drain()
    assert pool.get(Isolated, id).error.startswith("Unpicklable: from the child")


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_a_child_that_is_too_slow_to_start_is_not_said_to_have_died_by_itself(make_pool, monkeypatch):
    monkeypatch.setattr("deadpool.executor.runners.process.STARTUP_LIMIT", 0.01)
    pool = make_pool(Isolated())
    id = pool.submit(Isolated, "a")
    pool.drain()
    assert "had not loaded the job after 0.01 s" in pool.get(Isolated, id).error


def test_children_do_not_outlive_a_killed_worker(make_pool, engine, processes):
    make_pool(Isolated()).submit(Isolated, "hang")
    worker = processes.start(Isolated())
    (start,) = until(lambda: processes.journal("start"))
    worker.kill()
    until(lambda: is_gone(start["pid"]) and is_gone(start["grandchild"]))


def test_batches_run_in_a_child(make_pool, engine):
    add(engine, Task, 3)
    make_pool(IsolatedBatches()).drain()
    assert [row.job_state for row in rows(engine, Task)] == ["done", "failed", "done"]
    assert {row.note for row in rows(engine, Task)}.isdisjoint({None, str(os.getpid())})


def test_an_async_job_runs_in_a_child(make_pool, engine, url):
    add(engine, Task)
    make_pool(IsolatedAsync(), async_engine=create_async_engine(async_url(url))).drain()
    assert effects(engine) == ["async"] and rows(engine, Task)[0].note not in (None, str(os.getpid()))


def test_a_job_that_cannot_be_pickled_is_refused_at_start(make_pool):
    job = Isolated()
    job.lock = threading.Lock()
    with pytest.raises(PolicyError, match=r"Isolated .*cannot be pickled"):
        make_pool(job).start()
