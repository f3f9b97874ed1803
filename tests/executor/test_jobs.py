"""Submitted jobs on real threads: outcomes, hooks and the session."""

import threading
from datetime import UTC, datetime, timedelta, timezone

import pytest
from sqlalchemy import create_engine, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from deadpool import GiveUp, Job, Retry, Snooze
from tests.support.app import Effect, effects
from tests.support.waiting import PATIENCE, reaches, seconds


class Scripted(Job):
    """Calls the next of its steps on each attempt."""

    def __init__(self, *steps):
        self.steps, self.runs = list(steps), []

    def perform(self, run):
        self.runs.append(run)
        self.steps.pop(0)(run)


def write(what, then=None):
    def step(run):
        run.session.add(Effect(what=what))
        run.session.flush()
        if then:
            raise then

    return step


def run_once(make_pool, job, payload=None, **options):
    pool = make_pool(job, **options)
    id = pool.submit(job.name, payload)
    pool.drain()
    return pool.get(job.name, id)


def test_a_submitted_job_runs_with_its_payload_and_its_effect_commits(make_pool, engine):
    job, payload = Scripted(write("sent")), {"to": "zoë 🎉", "n": [1, 2.5, None], "odd": "\0\ud800'; --"}
    row = run_once(make_pool, job, payload)
    (run,) = job.runs
    assert (run.id, run.job, run.attempt, run.trigger, run.payload) == (row.id, "Scripted", 1, "submit", payload)
    assert (row.state, row.attempt, row.error, row.payload) == ("done", 1, None, payload)
    assert row.scheduled_for == run.scheduled_for <= row.started_at == run.started_at <= row.finished_at
    assert [(each.attempt, each.state) for each in row.attempts] == [(1, "done")]
    assert effects(engine) == ["sent"]


def test_an_exception_rolls_the_session_back_and_fails_the_row(make_pool, engine):
    row = run_once(make_pool, Scripted(write("never", ValueError("no such bank"))))
    assert (row.state, row.reason, row.attempt) == ("failed", "error", 1)
    assert row.error.startswith("ValueError: no such bank\n") and "Traceback" in row.error
    assert effects(engine) == []


def test_retries_keep_the_key_and_only_the_last_attempt_commits(make_pool, engine):
    job = Scripted(write("1", OSError()), write("2", OSError()), write("3")).using(failure=Retry(3, wait=seconds(0)))
    row = run_once(make_pool, job)
    assert [run.attempt for run in job.runs] == [1, 2, 3]
    assert len({(run.key, run.scheduled_for) for run in job.runs}) == 1
    assert [(each.state, each.error is None) for each in row.attempts] == [("pending", False)] * 2 + [("done", True)]
    assert (row.state, row.error, effects(engine)) == ("done", None, ["3"])


def test_snooze_keeps_the_writes_and_spends_no_attempt(make_pool, engine):
    job = Scripted(write("first", Snooze(seconds(0))), write("second"))
    assert run_once(make_pool, job).state == "done"
    assert [run.attempt for run in job.runs] == [1, 1]
    assert effects(engine) == ["first", "second"]


class Mourning(Scripted):
    def gave_up(self, run, error):
        run.session.add(Effect(what=f"gave up: {error}"))
        if run.payload == "raise":
            run.session.flush()
            raise RuntimeError("the pager is down too")


def test_give_up_keeps_the_writes_and_overrides_the_retry_policy(make_pool, engine):
    row = run_once(make_pool, Mourning(write("kept", GiveUp("closed account"))).using(failure=Retry(5)))
    assert (row.state, row.reason, row.attempt) == ("failed", "gave_up", 1)
    assert effects(engine) == ["kept", "gave up: closed account"]


def test_gave_up_gets_a_fresh_session(make_pool, engine):
    assert run_once(make_pool, Mourning(write("undone", ValueError("boom")))).state == "failed"
    assert effects(engine) == ["gave up: boom"]


@pytest.mark.parametrize(("error", "kept"), [(ValueError("boom"), []), (GiveUp("boom"), ["work"])])
def test_a_gave_up_that_raises_loses_only_its_own_writes(make_pool, engine, error, kept):
    row = run_once(make_pool, Mourning(write("work", error)), "raise")
    assert (row.state, effects(engine)) == ("failed", kept)
    assert "boom" in row.error


def test_may_run_declines(make_pool):
    class Choosy(Scripted):
        def may_run(self, run):
            return False

    row = run_once(make_pool, job := Choosy())
    assert (row.state, row.reason, job.runs) == ("skipped", "declined", [])


@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: 5])
def test_a_broken_handle_failure_fails_the_row_with_its_own_error(make_pool, engine, answer):
    class Confused(Scripted):
        def handle_failure(self, run, error):
            return answer()

    row = run_once(make_pool, Confused(write("x", KeyError("original"))))
    assert row.state == "failed" and row.error.startswith("KeyError")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [ValueError("a\0b"), ValueError("\ud800 🎉"), ValueError("🎉" * 3_000_000), Unprintable(), SystemExit(3)],
    ids=["nul", "surrogate", "huge", "unprintable", "exit"],
)
def test_any_error_is_stored_capped(make_pool, engine, error):
    row = run_once(make_pool, Scripted(write("x", error)))
    assert row.state == "failed" and row.error.startswith(type(error).__name__) and len(row.error) <= 12_000


def commit_by_hand(run):
    run.session.add(Effect(what="early"))
    run.session.commit()


def commit_by_block(run):
    with run.session.begin():
        run.session.add(Effect(what="early"))


@pytest.mark.parametrize("step", [commit_by_hand, commit_by_block])
def test_committing_by_hand_raises_and_points_to_checkpoint(make_pool, engine, step):
    assert "run.checkpoint()" in run_once(make_pool, Scripted(step)).error
    assert effects(engine) == []


def test_a_savepoint_or_a_closed_session_neither_commits_nor_loses_work(make_pool, engine):
    def step(run):
        with run.session as session, session.begin_nested():
            session.add(Effect(what=f"attempt {run.attempt}"))
        if run.attempt == 1:
            raise OSError

    run_once(make_pool, Scripted(step, step).using(failure=Retry(2, wait=seconds(0))))
    assert effects(engine) == ["attempt 2"]


def test_a_job_may_roll_back_and_carry_on(make_pool, engine):
    def step(run):
        with pytest.raises(IntegrityError):
            run.session.execute(text("INSERT INTO effects (id, what) VALUES (1, 'a'), (1, 'b')"))
        run.session.rollback()
        run.session.add(Effect(what="second thoughts"))

    assert run_once(make_pool, Scripted(step)).state == "done"
    assert effects(engine) == ["second thoughts"]


def test_a_write_that_fails_at_the_commit_fails_the_attempt(make_pool, engine):
    row = run_once(make_pool, Scripted(lambda run: run.session.add(Effect(what=None))))
    assert row.state == "failed" and row.error.startswith(("IntegrityError", "OperationalError"))


def test_the_session_is_transactional_on_an_autocommit_engine(make_pool, url, engine):
    autocommit = create_engine(url, isolation_level="AUTOCOMMIT")
    run_once(make_pool, Scripted(write("never", ValueError())), database=autocommit)
    autocommit.dispose()
    assert effects(engine) == []


def test_the_session_is_read_committed_whatever_the_engine_says(make_pool, url, engine):
    def step(run):
        run.session.scalars(select(Effect)).all()
        with Session(engine) as other, other.begin():
            other.add(Effect(what="meanwhile"))
        assert run.session.scalars(select(Effect.what)).all() == ["meanwhile"]

    strict = create_engine(url, isolation_level="SERIALIZABLE")
    assert run_once(make_pool, Scripted(step), database=strict).error is None
    strict.dispose()


def test_a_checkpoint_survives_the_failure_of_its_attempt(make_pool, engine):
    def first(run):
        run.session.add(Effect(what="page 1"))
        run.checkpoint({"page": 1})
        write("page 2, undone", OSError())(run)

    job = Scripted(first, write("page 2")).using(failure=Retry(2, wait=seconds(0)))
    run_once(make_pool, job)
    assert job.runs[1].state == {"page": 1}
    assert effects(engine) == ["page 1", "page 2"]


@pytest.mark.parametrize("commits", [True, False])
def test_submit_joins_the_callers_transaction_even_on_first_use(make_pool, engine, commits):
    pool = make_pool(Scripted(write("ran")))
    with Session(engine) as session:
        session.add(Effect(what="order"))
        session.flush()
        pool.submit(Scripted, session=session)
        session.commit() if commits else session.rollback()
    pool.drain()
    assert effects(engine) == (["order", "ran"] if commits else [])


def test_a_job_submits_another_with_its_own_completion(make_pool, engine):
    def chain(run):
        pool.submit("next", session=run.session)
        if run.attempt == 1:
            raise OSError

    first = Scripted(chain, chain).using(failure=Retry(2, wait=seconds(0)))
    pool = make_pool(first, Scripted(write("next ran")).using(name="next"))
    pool.submit(first)
    pool.drain()
    assert [row.state for row in pool.occurrences("next")] == ["done"]


def test_times_keep_their_microseconds_and_instant_from_any_zone(make_pool):
    at = datetime(2040, 6, 1, 12, 0, 0, 123456, tzinfo=timezone(timedelta(hours=5, minutes=45)))
    pool = make_pool(Scripted())
    row = pool.get(Scripted, pool.submit(Scripted, at=at))
    pool.drain()
    assert (row.scheduled_for, row.scheduled_for.tzinfo, pool.get(Scripted, row.id).state) == (at, UTC, "pending")


def test_job_names_that_differ_in_case_are_different_jobs(make_pool, engine):
    pool = make_pool(Scripted(write("upper")).using(name="Sync"), Scripted().using(name="sync"))
    pool.submit("Sync")
    pool.drain()
    assert (effects(engine), pool.occurrences("sync")) == (["upper"], [])


def test_a_listener_hears_every_outcome_and_its_errors_harm_nothing(make_pool, engine):
    heard = []

    def listener(event):
        heard.append((event.job, event.state, event.reason, event.attempt))
        raise RuntimeError

    job = Scripted(write("x", OSError()), write("y")).using(failure=Retry(2, wait=seconds(0)))
    assert run_once(make_pool, job, on_event=listener).state == "done"
    assert heard == [("Scripted", "pending", "error", 1), ("Scripted", "done", None, 2)]


def test_no_work_starts_until_the_application_is_ready(make_pool, engine):
    ready, asked = threading.Event(), threading.Semaphore(0)
    pool = make_pool(job := Scripted(write("ran")), ready=lambda: asked.release() or ready.is_set())
    id = pool.submit(job)
    with pool:
        assert all(asked.acquire(timeout=PATIENCE) for _ in range(3))
        assert job.runs == []
        ready.set()
        reaches(pool, job, id, "done")


def test_a_worker_leaves_jobs_that_it_does_not_know_alone(make_pool, engine):
    new = make_pool(Scripted().using(name="added"))
    id = new.submit("added")
    run_once(make_pool, Scripted(write("old")))
    assert (new.get("added", id).state, new.get("added", id).attempt) == ("pending", 0)


def test_log_records_carry_the_job_id_and_attempt_and_stay_on_one_line(make_pool, engine, caplog):
    row = run_once(make_pool, Scripted(write("x", ValueError("one\r\x1b[2JERROR two"))))
    (record,) = [each for each in caplog.records if each.levelname == "ERROR"]
    assert (record.job, record.id, record.attempt) == ("Scripted", row.id, 1)
    assert record.getMessage().isprintable()
