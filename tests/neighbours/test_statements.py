"""A job times out inside a slow or a blocked statement."""

import asyncio
import sqlite3
import threading
from contextlib import suppress

import pytest
from sqlalchemy import insert, make_url, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.pool import NullPool

from deadpool import Job
from tests.faults import servers
from tests.neighbours.statements import LOCK_THE_ACCOUNT, AsyncReport, Report
from tests.support.app import Effect, Task, add, states
from tests.support.databases import async_url, fresh_database
from tests.support.needs import need
from tests.support.scripted import Each
from tests.support.waiting import seconds, until

# MariaDB's SLEEP notices a closed socket, which a statement that is working does not.
ENDLESS = {
    "postgres": "SELECT pg_sleep(600)",
    "mysql": f"WITH n AS (SELECT 1 AS i{' UNION ALL SELECT 1' * 99}) "
    "SELECT count(*) FROM n a, n b, n c, n d, n e, n f WHERE sleep(0) + a.i + b.i + c.i + d.i + e.i + f.i = 0",
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n",
}
CONNECTIONS = {
    "postgres": "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()",
    "mysql": "SELECT count(*) FROM information_schema.processlist WHERE db = database()",
}
JOBS = {"thread": Report(), "task": AsyncReport(), "child": Report().using(isolation="process")}


@pytest.fixture(autouse=True)
def account(engine):
    with engine.begin() as connection:
        connection.execute(insert(Effect), {"id": 1, "what": "free"})


def assert_the_second_attempt_gets_the_lock(pool, job, statement):
    id = pool.submit(job, statement)
    pool.drain()
    assert [(each.state, each.reason) for each in pool.get(job, id).attempts] == [
        ("pending", "timeout"),
        ("done", None),
    ]


@pytest.mark.parametrize("runs_on", JOBS)
def test_the_statement_is_ended_and_its_locks_are_freed(make_pool, url, kind, runs_on):
    pool = make_pool(JOBS[runs_on], async_engine=create_async_engine(async_url(url), poolclass=NullPool))
    assert_the_second_attempt_gets_the_lock(pool, JOBS[runs_on], ENDLESS[kind])


@pytest.mark.parametrize(
    ("kind", "driver", "runs_on"),
    [("postgres", "psycopg2", "thread"), ("postgres", "asyncpg", "task"), ("mysql", "mysqldb", "thread")],
    indirect=["kind"],
)
def test_with_the_other_drivers(make_pool, url, kind, driver, runs_on):
    other = make_url(url).set(drivername=f"{make_url(url).get_backend_name()}+{driver}")
    options = {"async_engine": create_async_engine(other)} if runs_on == "task" else {"database": other}
    assert_the_second_attempt_gets_the_lock(make_pool(JOBS[runs_on], **options), JOBS[runs_on], ENDLESS[kind])


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_behind_pgbouncer(make_pool, make_engine, tmp_path):
    need(servers.program(servers.PROGRAMS["pgbouncer"]), "pgbouncer is not installed")
    with (
        servers.running("postgres") as server,
        fresh_database("postgres", tmp_path, server.url) as url,
        servers.running("pgbouncer", behind=url) as bouncer,
    ):
        with make_engine(url).begin() as connection:
            Effect.__table__.create(connection)
            connection.execute(insert(Effect), {"id": 1, "what": "free"})
        assert_the_second_attempt_gets_the_lock(make_pool(Report(), database=bouncer.url), Report, ENDLESS["postgres"])


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_blocked_attempts_leave_no_connections_behind(make_pool, engine, kind, tick):
    def connections():
        with engine.connect() as connection:
            return connection.scalar(text(CONNECTIONS[kind]))

    add(engine, Task, 60)
    job = Each(lambda task, run: run.session.execute(LOCK_THE_ACCOUNT)).using(timeout=seconds(0.5))
    with engine.connect() as application:
        application.execute(LOCK_THE_ACCOUNT)
        with make_pool(job, tick, threads=4):
            tick.keeps_running()
            until(lambda: states(engine, Task) == {"failed": 60})
            assert connections() <= 2 + (2 * 5 + 5 * 2 + 8), "the test's own, and the manual's bound"


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
@pytest.mark.parametrize("runs_on", ["thread", "task"])
def test_a_sqlite_connection_is_not_cut_while_it_closes(make_pool, make_engine, url, caplog, runs_on):
    """sqlite3 would use memory that has been freed, and could crash the process."""
    calls_while_closing, closed = [], threading.Event()

    class SlowToClose(sqlite3.Connection):
        is_the_jobs = is_closing = False

        def execute(self, statement, *parameters):
            self.is_the_jobs |= statement == "-- the job's"
            return super().execute(statement, *parameters)

        def interrupt(self):
            calls_while_closing.extend(["interrupt"] * self.is_closing)
            super().interrupt()

        def close(self):
            if self.is_the_jobs and not closed.is_set():
                self.is_closing = True
                until(lambda: "was abandoned" in caplog.text)
                until(lambda: all(each.name != "deadpool-revoke" for each in threading.enumerate()))
                closed.set()
            super().close()

    class Closes(Job):
        timeout = seconds(1)

        def perform(self, run):
            run.session.connection().connection.driver_connection.execute("-- the job's")
            run.session.connection().invalidate()

    class AsyncCloses(Closes):
        async def perform(self, run):
            connection = await run.async_session.connection()
            await (await connection.get_raw_connection()).driver_connection.execute("-- the job's")
            await connection.exec_driver_sql(ENDLESS["sqlite"])  # Cancelling this closes the connection.

    job = Closes() if runs_on == "thread" else AsyncCloses()
    options = {"connect_args": {"factory": SlowToClose}}
    async_engine = create_async_engine(async_url(url), poolclass=NullPool, **options)
    with make_pool(job, database=make_engine(url, **options), async_engine=async_engine) as pool:
        pool.submit(job)
        until(closed.is_set)
    assert calls_while_closing == []


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
@pytest.mark.parametrize("runs_on", ["thread", "task"])
@pytest.mark.parametrize("statement", ["SELECT 1", ENDLESS["sqlite"]], ids=["after", "inside"])
def test_code_that_hangs_with_a_result_half_read_loses_the_write_lock(make_pool, url, engine, runs_on, statement):
    may_return, rows = threading.Event(), text("SELECT 1 UNION ALL SELECT 2 UNION ALL SELECT 3 UNION ALL SELECT 4")

    class Hangs(Job):
        timeout, concurrency = seconds(1), None

        def perform(self, run):
            run.session.execute(LOCK_THE_ACCOUNT)
            half_read = run.session.execute(rows)
            half_read.fetchone()
            with suppress(DBAPIError):
                run.session.execute(text(statement))
            may_return.wait()

    class AsyncHangs(Hangs):
        async def perform(self, run):
            await run.async_session.execute(LOCK_THE_ACCOUNT)
            half_read = await run.async_session.stream(rows)
            await half_read.fetchone()
            with suppress(asyncio.CancelledError):
                await run.async_session.execute(text(statement))
            while not may_return.is_set():
                with suppress(asyncio.CancelledError):
                    await asyncio.to_thread(may_return.wait)

    job = Hangs() if runs_on == "thread" else AsyncHangs()
    with make_pool(job, async_engine=create_async_engine(async_url(url), poolclass=NullPool)) as pool:
        try:
            id = pool.submit(job)
            until(lambda: pool.get(job, id).state == "failed")
            with engine.connect() as connection:
                assert connection.scalar(select(Effect.what)) == "free"
        finally:
            may_return.set()
