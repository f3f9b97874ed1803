"""What is stored: by earlier releases, by later ones, and by plain SQL."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
from sqlalchemy import create_engine, event, inspect, text

from deadpool import Every, IntentJob, Job, Quota, Rate
from deadpool.testing import Simulation
from tests.support.app import Message, Task, add, rows, states
from tests.support.waiting import START

HOUR = timedelta(hours=1)


class Hourly(Job):
    repeat = Every(HOUR)
    concurrency = None

    def __init__(self):
        self.seen = {}

    def perform(self, run):
        self.seen[run.id] = run.attempt, run.payload, run.state, run.key


class Send(IntentJob[Message]):
    def quota(self, tenant, session):
        return Quota(rate=Rate(3, per=HOUR))

    def perform(self, message, run):
        pass


class Rows(IntentJob[Task]):
    def perform(self, task, run):
        pass


def test_a_database_from_this_release_opens_and_its_work_is_finished(kind, url):
    """Each dump has, in both tables, a row that is done, failed, running under a dead worker, and pending."""
    engine = create_engine(url)
    with engine.begin() as connection:
        for statement in (Path(__file__).parent / f"formats/1.{kind}.sql").read_text().split(";\n")[:-1]:
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    with Simulation([job := Hourly(), Send()], start=START + 1.5 * HOUR, database=url) as sim:
        before = [(row.id, row.state) for row in sim.pool.occurrences()]
        assert before == [(4, "running"), (3, "done"), (2, "pending"), (1, "failed")]
        assert [row.job_state for row in rows(engine, Message)] == ["done", "failed", "running", "pending"]
        sim.advance(timedelta(minutes=29))
        assert states(engine, Message) == {"done": 1, "failed": 1, "pending": 2}, "the stored claims still count"
        sim.advance(HOUR)
        assert job.seen[4] == (2, {"export": "é"}, {"page": 7}, "Hourly:4:20300107T010000.000000Z")
        assert [row.state for row in sim.pool.occurrences()] == ["done"] * 4 + ["failed"]
        assert states(engine, Message) == {"done": 3, "failed": 1}
        assert sim.pool.get(job, 1).attempts[0].error.startswith("GiveUp: no")
    engine.dispose()


def test_a_newer_format_is_refused_and_left_untouched(make_pool, engine):
    make_pool(database=engine).migrate()
    with engine.begin() as connection:
        connection.execute(text("UPDATE deadpool_format SET version = 99"))
        connection.execute(text("DROP TABLE deadpool_workers"))
    pool = make_pool(Hourly())
    for call in (pool.start, pool.migrate, pool.status, lambda: pool.submit(Hourly)):
        with pytest.raises(RuntimeError, match=r"format 99, from a newer release.*upgrade deadpool-jobs"):
            call()
    assert "deadpool_workers" not in inspect(engine).get_table_names()
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM deadpool_jobs")) == 0
        assert engine.name != "sqlite" or connection.scalar(text("PRAGMA journal_mode")) == "delete"


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_times_are_stored_as_utc_whatever_the_sessions_zone(make_pool, url, engine, kind):
    elsewhere = create_engine(url)

    @event.listens_for(elsewhere, "connect")
    def set_zone(connection, _):
        connection.cursor().execute(
            "SET TIME ZONE 'Asia/Kathmandu'" if kind == "postgres" else "SET time_zone = '+05:45'"
        )
        connection.commit()

    at = datetime(2020, 1, 1, 12, 0, 0, 999999, tzinfo=timezone(-3 * HOUR))
    add(elsewhere, Task), add(elsewhere, Task, job_due_at=at)
    make_pool(Rows(), database=elsewhere).drain()
    default, given = rows(engine, Task)
    assert (default.job_state, given.job_due_at, rows(elsewhere, Task)[1].job_due_at.tzinfo) == ("done", at, UTC)
    assert abs(default.job_finished_at - default.job_due_at) < HOUR > abs(datetime.now(UTC) - default.job_due_at)
    elsewhere.dispose()


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_on_sqlite_other_spellings_of_a_due_time_mean_the_same(make_pool, engine):
    def spellings(at):
        east, west = (at.astimezone(timezone(hours * HOUR)) for hours in (9, -9))
        return [
            f"{at:%Y-%m-%dT%H:%M:%S}.000Z",
            f" {at:%Y-%m-%dt%H:%M:%S}z ",
            f"{at:%Y-%m-%d %H:%M}",
            east.isoformat(),
            str(west),
        ]

    now = datetime.now(UTC).replace(second=0, microsecond=0)
    with closing(sqlite3.connect(engine.url.database)) as connection, connection:
        values = [*spellings(now), *spellings(now + HOUR), "01/02/2030", 1_700_000_000]
        connection.executemany("INSERT INTO tasks (job_due_at) VALUES (?)", [(each,) for each in values])
    make_pool(Rows()).drain()
    stored = rows(engine, Task)
    assert [(row.job_state, row.job_due_at) for row in stored[:10]] == [("done", now)] * 5 + [
        ("pending", now + HOUR)
    ] * 5
    assert [row.job_state for row in stored[10:]] == ["failed"] * 2 and "'01/02/2030'" in stored[10].job_error


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_on_sqlite_an_update_to_an_unreadable_time_fails_that_row_alone(make_pool, engine):
    add(engine, Task)
    with make_pool(Rows()) as pool:
        pool.drain()
        with engine.begin() as connection:
            connection.execute(text("UPDATE tasks SET job_state = 'pending', job_due_at = 1700000000"))
        add(engine, Task)
        pool.drain()
    assert [row.job_state for row in rows(engine, Task)] == ["failed", "done"]
