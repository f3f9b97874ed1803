import json
from dataclasses import fields
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from deadpool import Daily, Deadline, JobStatus
from tests.cli.jobs import Rates, Tasks
from tests.support.app import Task, add

NIGHTLY = [Rates().using(repeat=Daily("02:30", tz="Europe/Amsterdam"))]


def test_what_the_application_prints_on_import_stays_out_of_the_json(deadpool, engine, write_app):
    write_app(source="print('starting up')")
    assert len(json.loads(deadpool("status", "--json").ok)) == 3


def test_status_as_json_is_a_list_of_job_statuses(deadpool, pool, engine):
    add(engine, Task, 3, job_due_at=datetime(2020, 1, 1, tzinfo=UTC))
    jobs = json.loads(deadpool("status", "--json").ok)
    assert [job["name"] for job in jobs] == ["Rates", "Broken", "Tasks"]
    assert list(jobs[2]) == [field.name for field in fields(JobStatus)]
    assert (jobs[2]["pending"], jobs[2]["next_at"]) == (3, "2020-01-01T00:00:00+00:00")
    assert jobs[2]["lag"] > 365 * 86_400


def test_status_shows_a_pause(call, pool):
    pool.pause("Rates")
    _, rates, _, _ = call("status").ok.splitlines()
    assert rates.split()[:3] == ["Rates", "paused", "never"]


def test_status_marks_a_capped_count(call, engine):
    some = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 317)"
    many = f"{some} SELECT a.i * 1000 + b.i FROM n a, n b"
    with engine.begin() as connection:
        connection.execute(text(f"INSERT INTO tasks (id) {many}"))
    _, _, _, tasks = call("status").ok.splitlines()
    assert "100,000+" in tasks


def test_list_shows_runs_and_intents_with_errors_as_plain_text(deadpool, pool, engine):
    add(engine, Task)
    pool.trigger("Broken")
    pool.drain()
    rows = {line.split()[0]: line for line in deadpool("list").ok.splitlines()}
    assert rows["Tasks"].split()[1:3] == ["1", "done"]
    assert "failed (error)" in rows["Broken"]
    assert rows["Broken"].endswith(r"ConnectionError: [bold]no rates[/bold] \x1b[2J")


@pytest.mark.parametrize(
    ("arguments", "days"),
    [
        ("Rates --limit 2", [4, 3]),
        ("Rates --since 2024-01-02 --until 2024-01-03", [3, 2]),
        ("Rates --since 2024-01-04T06:30", [4]),
        ("--until 2024-01-02T06:30", [1]),
        ("--state CANCELLED", [2]),
        ("Broken", []),
    ],
)
def test_list_filters_by_job_state_and_local_time(call, pool, arguments, days):
    ids = pool.backfill("Rates", datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 5, tzinfo=UTC))
    pool.cancel("Rates", ids[1])
    rows = json.loads(call("list", "--json", *arguments.split()).ok)
    assert [row["scheduled_for"] for row in rows] == [f"2024-01-0{day}T07:00:00+01:00" for day in days]


def test_show_prints_every_attempt_with_its_traceback(deadpool, call, pool):
    id = pool.submit("Broken", {"note": "\x9b31m"})
    pool.drain()
    shown = deadpool("show", "Broken", id).ok
    assert "Attempt 1: failed, retried (error)" in shown and "Attempt 2: failed (error)" in shown
    assert shown.count("raise ConnectionError(NASTY)") == 2
    assert r'{"note": "\x9b31m"}' in shown and "\x1b" not in shown
    row = json.loads(call("show", "Broken", id, "--json").ok)
    assert (row["payload"], [each["attempt"] for each in row["attempts"]]) == ({"note": "\x9b31m"}, [1, 2])


def test_health_answers_by_exit_code(deadpool, call, pool):
    assert call("health").ok == "ok\n"
    pool.submit("Rates", at=datetime(2020, 1, 1, tzinfo=UTC))
    assert deadpool("health")[:2] == (1, "Rates has overdue work and no live worker\n")
    assert json.loads(call("health", "--json").out)["ok"] is False


def test_health_names_a_job_that_is_past_its_deadline(deadpool, engine, write_app):
    write_app([Tasks().using(deadline=Deadline(timedelta(hours=4)))])
    add(engine, Task, job_due_at=datetime(2020, 1, 1, tzinfo=UTC))
    code, printed = deadpool("health")[:2]
    assert code == 1 and "Tasks is overdue: 1 not done within 4:00:00" in printed


def test_next_marks_clock_changes_and_needs_no_database(deadpool, write_app, tmp_path):
    write_app(NIGHTLY)
    lines = deadpool("next", "Rates", "--after", "2026-03-28", "--limit", 3).ok.splitlines()
    assert [" ".join(line.split()) for line in lines[2:]] == [
        "Sat 2026-03-28 02:30:00 CET 2026-03-28 01:30:00 UTC",
        "Sun 2026-03-29 03:00:00 CEST 2026-03-29 01:00:00 UTC clocks went forward 1 hour",
        "Mon 2026-03-30 02:30:00 CEST 2026-03-30 00:30:00 UTC",
    ]
    assert not (tmp_path / "test.db").exists()


def test_next_as_json_gives_the_clock_change_in_seconds(call, write_app):
    write_app(NIGHTLY)
    assert json.loads(call("next", "Rates", "--after", "2026-10-25 02:45+02:00", "--limit", 1, "--json").ok) == [
        {"local": "2026-10-26T02:30:00+01:00", "utc": "2026-10-26T01:30:00+00:00", "clock_change": -3600}
    ]


def test_next_says_when_a_schedule_has_ended(call):
    assert "no more instants" in call("next", "Rates").ok
