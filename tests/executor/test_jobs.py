"""Submitted jobs on real threads: outcomes and hooks."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from deadpool import GiveUp, Retry, Snooze
from tests.support.app import Effect, effects
from tests.support.scripted import Scripted, run_once, write
from tests.support.waiting import seconds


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


def test_a_worker_leaves_jobs_that_it_does_not_know_alone(make_pool, engine):
    new = make_pool(Scripted().using(name="added"))
    id = new.submit("added")
    run_once(make_pool, Scripted(write("old")))
    assert (new.get("added", id).state, new.get("added", id).attempt) == ("pending", 0)


def test_log_records_carry_the_job_id_and_attempt(make_pool, engine, caplog):
    row = run_once(make_pool, Scripted(write("x", ValueError())))
    (record,) = [each for each in caplog.records if each.levelname == "ERROR"]
    assert (record.job, record.id, record.attempt) == ("Scripted", row.id, 1)


def test_a_logged_error_stays_on_one_line(make_pool, engine, caplog):
    run_once(make_pool, Scripted(write("x", ValueError("one\r\x1b[2JERROR two"))))
    (record,) = [each for each in caplog.records if each.levelname == "ERROR"]
    assert record.getMessage().isprintable()
