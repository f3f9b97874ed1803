"""Asking, steering and seeing."""

import sys
from datetime import datetime, timedelta

import pytest
from sqlalchemy import text

from deadpool import Daily, Deadpool, Every, IntentJob, Job, PolicyError, Retry
from tests.support.app import Task, add
from tests.support.waiting import DAY, HOUR, MINUTE, START, seconds


class Report(Job):
    def __init__(self):
        self.runs, self.broken = [], False

    def perform(self, run):
        self.runs.append(run)
        if self.broken:
            raise OSError("no paper")


class Tasks(IntentJob[Task]):
    def perform(self, task, run):
        if task.note:
            raise ValueError(task.note)


def test_retry_keeps_the_id_and_key(simulate):
    sim = simulate(job := Report(), raise_errors=False)
    job.broken = True
    id = sim.pool.trigger(job, scheduled_for=START - DAY)
    sim.advance(HOUR)
    job.broken = False
    sim.pool.retry("Report", id)
    sim.advance(HOUR)
    assert [(run.id, run.key, run.attempt) for run in job.runs] == [(id, job.runs[0].key, 1), (id, job.runs[0].key, 2)]
    assert (sim.pool.get(Report, id).scheduled_for, sim.pool.get(Report, id).reason) == (START - DAY, None)


def test_retry_and_cancel_refuse_finished_work(simulate):
    sim = simulate(job := Report())
    id = sim.pool.trigger(job)
    sim.advance(HOUR)
    with pytest.raises(ValueError, match="use trigger"):
        sim.pool.retry(job, id)
    with pytest.raises(ValueError, match="is done"):
        sim.pool.cancel(job, id)


def test_retry_failed_takes_every_failed_row_of_that_job(simulate, engine):
    sim = simulate(Tasks(), raise_errors=False)
    add(engine, Task, 3, note="bad"), add(engine, Task)
    sim.advance(HOUR)
    assert sim.pool.retry_failed(Tasks) == 3
    assert [row.id for row in sim.pool.occurrences(Tasks, state=" Pending")] == [3, 2, 1]


def test_a_pending_row_that_is_cancelled_never_runs(simulate):
    sim = simulate(job := Report())
    cancelled, other = sim.pool.submit(job), sim.pool.submit(job)
    sim.pool.cancel(job, cancelled)
    sim.advance(DAY)
    assert [run.id for run in job.runs] == [other]
    assert sim.pool.get(job, cancelled).state == "cancelled"


def test_reschedule_moves_a_pending_row(simulate):
    sim = simulate(job := Report())
    id = sim.pool.submit(job)
    sim.pool.reschedule(job, id, at=START + HOUR)
    sim.advance(DAY)
    assert [(run.id, run.started_at) for run in job.runs] == [(id, START + HOUR)]


def test_backfill_runs_each_missing_past_instant_once_oldest_first(simulate):
    sim = simulate(job := Report().using(repeat=Daily("00:00", tz="UTC")))
    sim.advance(DAY)
    sim.outage(2 * DAY + HOUR)
    ids = sim.pool.backfill(job, START - DAY, START + 9 * DAY)
    assert len(ids) == 4 and sim.pool.backfill(job, START - DAY, START + 9 * DAY) == []
    sim.advance(HOUR)
    assert [(run.scheduled_for - START).days for run in job.runs] == [1, -1, 0, 2, 3]
    assert {sim.pool.get(job, id).trigger for id in ids} == {"backfill"}


def test_backfill_keeps_to_the_grid_that_a_delay_began(simulate):
    sim = simulate(job := Report().using(repeat=Every(HOUR), delay=10 * MINUTE))
    sim.advance(3 * HOUR)
    (id,) = sim.pool.backfill(job, START - HOUR, sim.now)
    assert sim.pool.get(job, id).scheduled_for == START - 50 * MINUTE


def test_reschedule_keeps_the_key_of_work_that_a_deploy_interrupted(simulate):
    class Slow(Report):
        def perform(self, run):
            super().perform(run)
            run.sleep(10)

    sim = simulate(job := Slow())
    id = sim.pool.submit(job)
    sim.advance(seconds(1)), sim.outage(MINUTE)
    sim.pool.reschedule(job, id)
    sim.advance(MINUTE)
    first, second = job.runs
    assert first.key == second.key


@pytest.fixture
def after_three_hours(simulate, engine):
    """A simulation with three hourly reports behind it, and tasks that are done, failed and overdue."""
    sim = simulate(Report().using(repeat=Every(HOUR)), Tasks(), raise_errors=False)
    add(engine, Task, 2), add(engine, Task, note="bad")
    sim.advance(3 * HOUR)
    add(engine, Task, 4, job_due_at=sim.now - seconds(90))
    return sim


def test_status_shows_what_ran_and_what_waits(after_three_hours):
    sim = after_three_hours
    report, tasks = sim.pool.status()
    assert (report.next_at, report.last_success_at, report.lag) == (START + 4 * HOUR, sim.now, timedelta(0))
    assert (tasks.pending, tasks.running, tasks.failed, tasks.lag, tasks.workers) == (4, 0, 1, seconds(90), 1)


def test_history_is_newest_first_within_its_limit_and_range(after_three_hours):
    sim = after_three_hours
    assert [row.scheduled_for - START for row in sim.pool.occurrences(limit=2)] == [3 * HOUR, 2 * HOUR]
    assert len(sim.pool.occurrences(Report, since=START + HOUR, until=START + 2 * HOUR)) == 2
    assert [row.id for row in sim.pool.occurrences(Tasks, limit=5)] == [7, 6, 5, 4, 3]


def test_health_sees_overdue_work_with_no_worker(make_pool):
    pool = make_pool(job := Report())
    assert pool.health().ok
    pool.submit(job, at=START.replace(year=2020))
    assert pool.health().problems == ["Report has overdue work and no live worker"]
    with pool:
        assert pool.health().ok


@pytest.mark.parametrize("id", [99, "99", "x", 2**70, None])
def test_an_unknown_id_is_a_lookup_error(make_pool, engine, id):
    pool = make_pool(Report(), Tasks())
    for job in (Report, Tasks):
        for call in (pool.get, pool.retry, pool.cancel, pool.reschedule):
            with pytest.raises(LookupError, match="has no row"):
                call(job, id)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pool: pool.submit(Report, at=datetime(2030, 1, 1)), ValueError, "at.*(naive|zone)"),
        (lambda pool: pool.trigger(Report, scheduled_for=datetime(2030, 1, 1)), ValueError, "scheduled_for"),
        (lambda pool: pool.submit(Report, {"when": START}), TypeError, "payload for Report is not JSON.*use dicts"),
        (lambda pool: pool.submit(Report, float("nan")), ValueError, "not JSON"),
        (lambda pool: pool.submit(Report, "x" * 2**20), ValueError, "1 MiB.*pass its id"),
        (lambda pool: pool.submit("raport"), LookupError, "did you mean Report"),
        (lambda pool: pool.trigger(Tasks), ValueError, "insert a row of Task"),
        (lambda pool: pool.occurrences(state="finished"), ValueError, "use one of pending"),
        (lambda pool: pool.backfill(Report, START - 500 * DAY, START), ValueError, "over 10,000 instants"),
    ],
)
def test_a_bad_request_names_its_cause_and_touches_nothing(tmp_path, call, error, message):
    pool = Deadpool(f"sqlite:///{tmp_path}/app.db", [Report().using(repeat=Every(HOUR)), Tasks()])
    with pytest.raises(error, match=message):
        call(pool)
    assert list(tmp_path.iterdir()) == []


def test_a_payload_of_just_one_mebibyte_is_stored_whole(make_pool):
    pool, payload = make_pool(Report()), "é" * (2**19 - 1)
    assert pool.get(Report, pool.submit(Report, payload)).payload == payload


@pytest.mark.parametrize(
    ("database", "message"),
    [
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
        ("app.db", "no valid URL"),
        ("oracle://app", "does not support oracle"),
        ("sqlite+aiosqlite:///app.db", "async_engine"),
        ("postgres://localhost/app", r'psycopg is missing.*pip install "deadpool-jobs\[postgres\]"'),
        (" MySQL://localhost/app\n", r'pymysql is missing.*pip install "deadpool-jobs\[mysql\]"'),
    ],
)
def test_an_unusable_database_names_the_fix(monkeypatch, database, message):
    monkeypatch.setitem(sys.modules, "psycopg", None), monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(RuntimeError, match=message):
        Deadpool(database, [])


@pytest.mark.parametrize("option", [{"threads": 0}, {"lease": 60}, {"poll": timedelta(0)}, {"ready": True}])
def test_a_bad_option_is_named(option):
    with pytest.raises(PolicyError, match=next(iter(option))):
        Deadpool("sqlite:///unused.db", [], **option)


def test_an_intent_table_that_is_missing_or_lacks_our_columns_names_the_fix(make_pool, url, engine):
    Task.__table__.drop(engine)
    with pytest.raises(RuntimeError, match="tasks, which does not exist"):
        make_pool(Tasks()).start()
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE tasks (id integer primary key, job_state varchar(16))"))
    with pytest.raises(RuntimeError, match=r"lacks job_due_at, .*deadpool\.alembic\.adopt"):
        make_pool(Tasks()).drain()


def test_with_migrate_off_only_migrate_creates_the_tables(make_pool):
    pool = make_pool(Report().using(failure=Retry(2)), migrate=False)
    with pytest.raises(RuntimeError, match="deadpool migrate"):
        pool.submit(Report)
    pool.migrate(), pool.migrate()
    assert pool.get(Report, pool.submit(Report)).state == "pending"
