"""Times as plain SQL writes them."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timezone

import pytest
from sqlalchemy import create_engine, event, text

from tests.support.app import Task, add, rows, states
from tests.support.scripted import Each
from tests.support.waiting import DAY, HOUR, START, seconds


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
    make_pool(Each(), database=elsewhere).drain()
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
    make_pool(Each()).drain()
    stored = rows(engine, Task)
    assert [(row.job_state, row.job_due_at) for row in stored[:10]] == [("done", now)] * 5 + [
        ("pending", now + HOUR)
    ] * 5
    assert [row.job_state for row in stored[10:]] == ["failed"] * 2 and "'01/02/2030'" in stored[10].job_error


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_on_sqlite_an_update_to_an_unreadable_time_fails_that_row_alone(make_pool, engine):
    add(engine, Task)
    with make_pool(Each()) as pool:
        pool.drain()
        with engine.begin() as connection:
            connection.execute(text("UPDATE tasks SET job_state = 'pending', job_due_at = 1700000000"))
        add(engine, Task)
        pool.drain()
    assert [row.job_state for row in rows(engine, Task)] == ["failed", "done"]


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_on_sqlite_a_spelling_is_read_whatever_the_rows_id_and_after_an_update(simulate, engine):
    began = {}
    sim = simulate(Each(lambda task, run: began.update({task.id: run.now() - START})))
    for statement in (
        "INSERT INTO tasks (id, job_due_at) VALUES (100, '2030-01-07T01:00:00Z')",
        "INSERT INTO tasks (id, job_due_at) VALUES (5, '2030-01-07T02:00:00Z')",
        "UPDATE tasks SET job_due_at = '2030-01-07 07:00:00 -05:00' WHERE id = 100",
    ):
        with engine.begin() as connection:
            connection.execute(text(statement))
        sim.advance(seconds(1))
    sim.advance(DAY)
    assert began == {5: 2 * HOUR, 100: 12 * HOUR}


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_on_postgres_a_row_parked_at_infinity_waits_until_it_is_rescheduled(make_pool, engine):
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO tasks (job_due_at) VALUES ('infinity'), (now())"))
    (pool := make_pool(job := Each())).drain()
    assert (job.seen, pool.status()[0].next_at.year) == ([2], 9999)
    assert [row.state for row in pool.occurrences(job)] == ["pending", "done"]
    pool.reschedule(job, 1)
    pool.drain()
    assert job.seen == [2, 1]


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_on_sqlite_a_finished_row_stays_done_whatever_is_written_to_its_due_time(simulate, engine):
    sim = simulate(Each())
    add(engine, Task)
    sim.advance(seconds(1))
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO tasks (note) VALUES ('pending')"))
        connection.execute(text("UPDATE tasks SET job_due_at = 'tomorrow'"))
    sim.advance(seconds(1))
    assert states(engine, Task) == {"done": 1, "failed": 1}
