"""One contract for every driver that the manual lists, and a warning for any other."""

import asyncio
import threading
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, insert, text, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from deadpool import AtMost, Job
from tests.faults import soaked
from tests.faults.proxy import Proxy
from tests.support.app import Effect, Message, Task, add, effects, states
from tests.support.databases import with_driver
from tests.support.jobs import Record
from tests.support.scripted import Each, run_once
from tests.support.waiting import PATIENCE, reaches, seconds, until

ASYNC = ("aiosqlite", "psycopg_async", "asyncpg", "aiomysql")
ON_SQLITE = [("sqlite", "pysqlite"), ("sqlite", "aiosqlite")]
ON_POSTGRES = [("postgres", name) for name in ("psycopg", "psycopg_async", "psycopg2", "asyncpg")]
ON_MYSQL = [("mysql", name) for name in ("pymysql", "mysqldb", "aiomysql")]
UNTESTED = [("postgres", "pg8000"), ("mysql", "mysqlconnector")]
SERVERS = ON_POSTGRES + ON_MYSQL


def drivers(pairs):
    return pytest.mark.parametrize(("kind", "driver"), pairs, indirect=["kind"])


class Threaded(Job):
    def __init__(self, work, linger=None):
        self.work, self.linger, self.calls = work, linger, 0

    def perform(self, run):
        self.calls += 1
        self.work(run.session)
        if self.linger:
            self.linger.wait(PATIENCE)


class Awaiting(Threaded):
    async def perform(self, run):
        self.calls += 1
        await run.async_session.run_sync(self.work)
        while self.linger and not self.linger.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)


@pytest.fixture
def job_class(driver):
    return Awaiting if driver in ASYNC else Threaded


@pytest.fixture
def through(url, driver, make_engine):
    """The pool's options with which a job's session uses the driver."""

    def options(url=url):
        if driver in ASYNC:
            return {"database": url, "async_engine": create_async_engine(with_driver(url, driver))}
        arguments = {"use_pure": True} if driver == "mysqlconnector" else {}
        return {"database": make_engine(with_driver(url, driver), connect_args=arguments)}

    return options


def write(session, what="once"):
    session.execute(insert(Effect).values(what=what))


@drivers(ON_SQLITE + SERVERS + UNTESTED)
def test_what_is_submitted_and_what_the_job_writes_are_committed(make_pool, engine, through, job_class):
    pool = make_pool(job := job_class(write), **through())
    id = pool.submit(job)
    assert make_pool(job).get(job, id).state == "pending"
    pool.drain()
    assert (make_pool(job).get(job, id).state, effects(engine)) == ("done", ["once"])


@drivers(ON_SQLITE + SERVERS + UNTESTED)
def test_a_failed_attempt_and_a_refused_request_are_rolled_back(make_pool, engine, through, job_class):
    pool = make_pool(job := job_class(lambda session: (write(session), 1 / 0)), **through())
    id = pool.submit(job)
    pool.drain()
    with pytest.raises(ValueError, match="is failed"):
        pool.cancel(job, id)  # It locks the row before it looks.
    make_pool(job, lease=seconds(1)).retry(job, id)
    assert (pool.get(job, id).state, effects(engine)) == ("pending", [])


@drivers(ON_SQLITE + SERVERS + UNTESTED)
def test_a_commit_that_loses_to_a_lock_is_not_the_jobs_failure(make_pool, engine, through, job_class, kind):
    impatient = {
        "sqlite": "PRAGMA busy_timeout = 0",
        "postgres": "SET LOCAL lock_timeout = 1",
        "mysql": "SET innodb_lock_wait_timeout = 0",
    }

    def work(session):
        if job.calls == 1:
            session.execute(text(impatient[kind]))
            other.execute(update(Effect).values(what="locked"))
        else:  # Otherwise the row could spend all its recoveries before the lock is released.
            assert released.wait(PATIENCE)
        session.get(Effect, 1).what = "mine"

    with engine.begin() as connection:
        write(connection)
    released = threading.Event()
    with engine.connect() as other, make_pool(job := job_class(work), **through()) as pool:
        id = pool.submit(job)
        until(lambda: job.calls > 1 or any("cannot commit" in each for each in pool.health().problems))
        other.rollback()
        released.set()
        reaches(pool, job, id, "done")
    assert effects(engine) == ["mine"] and job.calls > 1


@drivers(SERVERS + UNTESTED)
def test_an_outage_in_the_middle_of_an_attempt_costs_it_nothing(make_pool, url, engine, through, job_class):
    def work(session):
        write(session)
        if job.calls == 1:
            proxy.admits = False
            proxy.cut()

    with Proxy(url) as proxy, make_pool(job := job_class(work), **through(proxy.url)) as pool:
        id = make_pool(job).submit(job)
        until(lambda: any("cannot commit" in each for each in pool.health().problems))
        proxy.admits = True
        row = reaches(make_pool(job), job, id, "done")
    assert (row.attempt, job.calls, effects(engine)) == (1, 2, ["once"])


@drivers(ON_SQLITE + SERVERS + UNTESTED)
def test_an_attempt_that_will_not_stop_has_its_connection_cut(make_pool, engine, through, job_class, caplog):
    def lock(session):
        session.execute(update(Effect).values(what="never"))
        locked.set()

    with engine.begin() as connection:
        write(connection)
    locked, linger = threading.Event(), threading.Event()
    with make_pool(job := job_class(lock, linger).using(timeout=seconds(1)), **through()) as pool:
        pool.submit(job)
        assert locked.wait(PATIENCE)
        try:
            with engine.begin() as connection:
                connection.execute(
                    text("SET LOCAL lock_timeout = '20s'" if engine.name == "postgresql" else "SELECT 1")
                )
                connection.execute(update(Effect).values(what=Effect.what + ", and free"))
        finally:
            linger.set()
    assert effects(engine) == ["once, and free"] and "could not be cut" not in caplog.text


@drivers([("postgres", "psycopg2"), ("mysql", "mysqldb"), *UNTESTED])
def test_intents_with_tenants_and_a_limit(make_pool, engine, through):
    add(engine, Task, 20)
    for account in (0, 1, None):
        add(engine, Message, 7, account=account)
    make_pool(Each().using(concurrency=AtMost(3)), soaked.Send(), **through()).drain()
    assert (states(engine, Task), states(engine, Message), len(effects(engine))) == ({"done": 20}, {"done": 21}, 21)


@drivers([("postgres", "psycopg2"), *UNTESTED])
def test_a_request_for_a_locked_row_is_refused_as_such(make_pool, engine, through):
    add(engine, Task)
    with engine.begin() as other, pytest.raises(ValueError, match="is locked"):
        other.execute(update(Task).values(note="locked"))
        make_pool(Each(), lease=seconds(1), **through()).cancel(Each, 1)


@drivers([("postgres", "psycopg2"), ("postgres", "asyncpg")])
def test_a_commit_wakes_a_worker_in_another_process(processes, url, engine, driver):
    async def insert_through_asyncpg():
        async_engine = create_async_engine(with_driver(url, driver))
        async with AsyncSession(async_engine) as session, session.begin():
            session.add(Task())
        await async_engine.dispose()

    processes.start_many(1, Record(), poll=3600, url=with_driver(url, "psycopg2").render_as_string())
    application = create_engine(with_driver(url, "psycopg2"))
    for count in range(1, 4):
        if driver == "asyncpg":
            asyncio.run(insert_through_asyncpg())
        else:
            with Session(application) as session, session.begin():
                session.add(Task())
        until(lambda count=count: len(effects(engine)) == count)
    application.dispose()


@drivers(ON_SQLITE + SERVERS + UNTESTED)
def test_only_an_untested_driver_gets_a_warning(make_pool, engine, through, job_class, kind, driver, caplog):
    assert run_once(make_pool, job_class(write), **through()).state == "done"
    warnings = [each for each in caplog.messages if f"the driver {driver} is untested" in each and "outage" in each]
    assert len(warnings) == len(caplog.messages) == ((kind, driver) in UNTESTED)
