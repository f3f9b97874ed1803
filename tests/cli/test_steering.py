import io
from dataclasses import dataclass
from datetime import date, datetime

import pytest

from deadpool import Job
from tests.cli.jobs import Rates
from tests.support.app import Task, add, effects, states


def test_trigger_prints_the_id_of_an_ordinary_ledger_row(deadpool, pool):
    result = deadpool("trigger", "Rates")
    assert "no live worker" in result.err
    pool.drain()
    row = pool.get("Rates", int(result.ok))
    assert (row.state, row.trigger) == ("done", "trigger")


def test_retry_keeps_the_id_and_the_scheduled_time(deadpool, pool):
    id = pool.trigger("Broken")
    pool.drain()
    before = pool.get("Broken", id)
    assert deadpool("retry", "Broken", id).ok == f"Queued Broken {id}.\n"
    after = pool.get("Broken", id)
    assert (before.state, after.state, after.scheduled_for) == ("failed", "pending", before.scheduled_for)


def test_retrying_finished_work_points_to_trigger(call, pool):
    id = pool.trigger("Rates")
    pool.drain()
    assert "use trigger" in call("retry", "Rates", id).refusal


def test_retry_failed_takes_only_failed_rows(call, pool, engine):
    for state in ("failed", "failed", "done"):
        add(engine, Task, job_state=state, job_finished_at=datetime.fromisoformat("2020-01-01T00:00Z"))
    assert "Queued 2 " in call("retry", "Tasks", "--failed").ok
    assert states(engine, Task) == {"pending": 2, "done": 1}


def test_cancel_ends_an_intent_row(deadpool, engine):
    add(engine, Task, 2)
    assert deadpool("cancel", "Tasks", 2).ok == "Cancelled Tasks 2.\n"
    assert states(engine, Task) == {"pending": 1, "cancelled": 1}


def test_pause_holds_work_until_resume(deadpool, call, pool):
    assert "Paused" in deadpool("pause", "Rates").ok
    triggered = call("trigger", "Rates")
    assert "is paused, so this will wait until it is resumed" in triggered.err
    pool.drain()
    assert pool.get("Rates", int(triggered.ok)).state == "pending"
    assert "Resumed" in deadpool("resume", "Rates").ok
    pool.drain()
    assert pool.get("Rates", int(triggered.ok)).state == "done"


def test_backfill_includes_the_whole_of_its_last_day(deadpool, pool, engine):
    assert "Queued 2 " in deadpool("backfill", "Rates", "2024-03-30", "2024-03-31").ok
    pool.drain()
    assert effects(engine) == ["2024-03-30T07:00:00+01:00", "2024-03-31T07:00:00+02:00"]


def test_times_are_read_in_the_jobs_zone_unless_they_have_an_offset(call, pool):
    meanings = {
        "2026-07-01": "2026-06-30T22:00Z",
        "2026-07-01 07:00": "2026-07-01T05:00Z",
        " 2026-07-01  7:00 ": "2026-07-01T05:00Z",
        "2026-01-01t07:00:30.5": "2026-01-01T06:00:30.5Z",
        "2026-07-01t07:00z": "2026-07-01T07:00Z",
        "2026-07-01 07:00:00 utc": "2026-07-01T07:00Z",
        "2026-07-01 07:00 -0430": "2026-07-01T11:30Z",
        "20260701T0700Z": "2026-07-01T07:00Z",
        "2026/7/1 7:00": "2026-07-01T05:00Z",
        "2026-07-01 07:00:00 cest": "2026-07-01T05:00Z",
        "2026-07-01 07:00 UTC+03:00": "2026-07-01T04:00Z",
        "2026-10-25 02:30:00 CEST": "2026-10-25T00:30Z",
        "2026-10-25 02:30:00 CET": "2026-10-25T01:30Z",
        "2026-10-25T02:30+01:00": "2026-10-25T01:30Z",
    }
    for typed, meant in meanings.items():
        id = int(call("trigger", "Rates", "--scheduled-for", typed).ok)
        assert pool.get("Rates", id).scheduled_for.timestamp() == datetime.fromisoformat(meant).timestamp(), typed


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("01/02/2026", "day and month"),
        ("2026-03-29 02:30", "does not exist in Europe/Amsterdam"),
        ("2026-10-25 02:30", "occurs twice in Europe/Amsterdam"),
        ("2026-07-01 07:00 CST", "CST is not the job's zone"),
        ("2026-07-01 07:00 IST", "leave it out to mean CEST, or write IST's offset"),
        ("2026-02-30", "is not a time"),
        ("2026-01-02+01:00", "not an ISO 8601 time"),
        ("", "not an ISO 8601 time"),
    ],
)
def test_a_doubtful_time_is_refused_with_the_cause(call, typed, cause):
    assert cause in call("trigger", "Rates", "--scheduled-for", typed).refusal


def test_each_of_several_ids_is_tried_though_one_is_refused(call, engine):
    add(engine, Task, 3)
    result = call("cancel", "Tasks", 1, 9, 3, 3)
    assert result == (1, "Cancelled Tasks 1.\nCancelled Tasks 3.\n", "error: Tasks has no row with the id '9'\n")
    assert call("retry", "Tasks", 1, " 3").code == 0
    assert states(engine, Task) == {"pending": 3}


def test_submit_takes_a_payload_and_a_time(call, pool, monkeypatch):
    id = int(call("submit", "Rates", "--payload", '{"note": "é"}', "--at", "2040-01-01 07:00").ok)
    row = pool.get("Rates", id)
    assert (row.payload, row.due_at.isoformat()) == ({"note": "é"}, "2040-01-01T06:00:00+00:00")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"[1, 2]\n")))
    assert pool.get("Rates", int(call("submit", "Rates", "--payload", "-").ok)).payload == [1, 2]


def test_submit_checks_a_typed_payload(call, install_app):
    @dataclass
    class Period:
        since: date

    class Export(Job[Period]):
        def perform(self, run):
            seen.append(run.payload)

    pool, seen = install_app([Export()]), []
    assert "does not fit Period: since" in call("submit", "Export", "--payload", '{"since": "soon"}').refusal
    assert call("submit", "Export", "--payload", '{"since": "2030-01-07"}').ok == "1\n"
    pool.drain()
    assert seen == [Period(date(2030, 1, 7))]


def test_reschedule_moves_a_row_and_rerun_has_it_done_again(call, pool, engine):
    add(engine, Task)
    assert call("reschedule", "Tasks", 1, "--at", "2040-01-01").ok == "Moved Tasks 1 to 2040-01-01 00:00:00 UTC.\n"
    assert call("run", "--drain").ok == "Finished: nothing was due.\n"
    assert call("reschedule", "Tasks", 1).ok.startswith("Moved Tasks 1 to ")
    assert call("run", "--drain").ok == "Finished: 1 done.\n"
    assert call("rerun", "Tasks", 1).ok == "Asked for Tasks 1 to run again.\n"
    assert call("run", "--drain").ok == "Finished: 1 done.\n"


def test_forget_deletes_the_runs_of_a_removed_job(deadpool, call, make_pool, engine):
    make_pool(Rates().using(name="Removed")).submit_many("Removed", [1, 2])
    assert "Removed has due rows" in call("health").err
    assert deadpool("forget", "Removed").ok == "Forgot Removed, and deleted its 2 run(s).\n"
    assert call("health").err == ""
