"""`delay`, `repeat` and `recurrence` for intent rows."""

from datetime import UTC, datetime

import pytest
from sqlalchemy import text, update

from deadpool import Cron, Daily, Every, IntentJob, Once, Rate, Retry
from tests.support.app import Effect, Task, add, rows, states
from tests.support.waiting import DAY, HOUR, MINUTE, START, seconds


class Noting(IntentJob[Task]):
    def __init__(self):
        self.runs, self.began = [], []

    def perform(self, task, run):
        self.runs.append(run)
        self.began.append(run.now() - START)
        if task.note == "Etc/GMT-1":
            raise OSError("always fails")


class Digest(Noting):
    def recurrence(self, task):
        return task.note and Daily("08:00", tz=task.note)


@pytest.mark.parametrize(
    ("policy", "began"),
    [
        ({}, 10 * MINUTE),
        ({"delay": HOUR}, 70 * MINUTE),
        ({"repeat": Every(HOUR)}, HOUR),
        ({"delay": HOUR, "repeat": Every(HOUR)}, 2 * HOUR),
    ],
)
def test_a_new_row_waits_its_delay_and_then_for_repeat_however_it_was_inserted(simulate, engine, policy, began):
    sim = simulate(job := Noting().using(**policy))
    sim.advance(10 * MINUTE)
    with sim.session() as session:
        session.add(task := Task())
        session.commit()
        assert task.job_due_at == sim.now
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO tasks (note) VALUES ('plain')"))
    sim.advance(DAY)
    assert job.began == [began] * 2 and {run.scheduled_for for run in job.runs} == {START + began}


def test_a_retry_does_not_wait_for_the_delay_again(simulate, engine):
    sim = simulate(job := Noting().using(delay=HOUR, failure=Retry(2, wait=MINUTE)), raise_errors=False)
    add(engine, Task, note="Etc/GMT-1")
    sim.advance(DAY)
    assert job.began == [HOUR, HOUR + MINUTE]


def test_each_customer_gets_one_digest_a_day_across_a_clock_change(simulate, engine):
    zones = ["America/New_York", "Europe/London", "Asia/Kolkata", "Australia/Lord_Howe"]
    sim = simulate(job := Digest(), start=datetime(2030, 3, 8, 6, tzinfo=UTC))
    for zone in zones:
        add(engine, Task, 5, note=zone)
    sim.advance(4 * DAY)
    for row in rows(engine, Task):
        local = [run.scheduled_for for run in job.runs if run.id == row.id]
        assert [(at.hour, str(at.tzinfo), at.day - local[0].day) for at in local] == [
            (8, row.note, n) for n in range(4)
        ]
    assert len({run.key for run in job.runs}) == 80 and {run.attempt for run in job.runs} == {1}
    assert sim.pool.status()[0].last_success_at is not None


def test_a_row_recurs_whatever_its_last_outcome_with_fresh_counters(simulate, engine):
    sim = simulate(job := Digest().using(failure=Retry(2, wait=MINUTE)), raise_errors=False)
    add(engine, Task, note="Etc/GMT-1")
    sim.advance(2 * DAY)
    assert [run.attempt for run in job.runs] == [1, 2, 1, 2]
    (row,) = rows(engine, Task)
    assert (row.job_state, row.job_due_at) == (
        "pending",
        START + 2 * DAY + 7 * HOUR,
    ) and "always fails" in row.job_error


def test_after_an_outage_a_row_runs_once(simulate, engine):
    sim = simulate(job := Digest())
    add(engine, Task, note="UTC")
    sim.outage(5 * DAY)
    sim.advance(DAY)
    assert job.began == [5 * DAY, 5 * DAY + 8 * HOUR]


def test_a_row_whose_schedule_is_invalid_fails_alone_and_reschedule_revives_it(simulate, engine):
    sim = simulate(job := Digest(), raise_errors=False)
    add(engine, Task, note="Europe/Atlantis"), add(engine, Task, note="UTC"), add(engine, Task)
    sim.advance(DAY)
    assert [row.job_state for row in rows(engine, Task)] == ["failed", "pending", "done"]
    assert "Europe/Atlantis" in sim.pool.get(job, 1).error
    with engine.begin() as connection:
        connection.execute(update(Task).where(Task.id < 3).values(note="Asia/Tokyo"))
    sim.pool.reschedule(job, 1), sim.pool.reschedule(job, 2)
    assert {sim.pool.get(job, id).due_at for id in (1, 2)} == {START + DAY + 23 * HOUR}
    sim.pool.reschedule(job, 2, at=sim.now + MINUTE)
    sim.advance(DAY)
    assert job.began[2:] == [DAY + MINUTE, DAY + 23 * HOUR, DAY + 23 * HOUR]


def test_a_schedule_that_has_ended_ends_its_row(simulate, engine):
    class Limited(Noting):
        def recurrence(self, task):
            return Cron(task.note, tz="UTC").during(None, START + 2 * HOUR) if task.note else Once(START - DAY)

    sim = simulate(job := Limited())
    add(engine, Task, note="0 * * * *"), add(engine, Task)
    sim.advance(DAY)
    assert (job.began, [row.job_state for row in rows(engine, Task)]) == ([HOUR, 2 * HOUR], ["done", "skipped"])


def test_cancel_ends_a_recurrence(simulate, engine):
    sim = simulate(job := Digest())
    add(engine, Task, note="UTC")
    sim.advance(DAY)
    sim.pool.cancel(job, 1)
    sim.advance(5 * DAY)
    assert (len(job.runs), states(engine, Task)) == (1, {"cancelled": 1})


def test_a_rows_instants_that_pass_during_a_pause_are_not_run(simulate, engine):
    sim = simulate(job := Digest())
    add(engine, Task, note="UTC")
    sim.advance(HOUR)
    sim.pool.pause(job)
    add(engine, Task, note="UTC"), add(engine, Task)
    sim.advance(20 * HOUR)
    sim.pool.resume(job)
    sim.advance(DAY)
    assert job.began == [21 * HOUR, 32 * HOUR, 32 * HOUR]


def test_a_pause_keeps_the_rows_that_were_due_before_it(simulate, engine):
    sim = simulate(job := Digest().using(rate=Rate(2, per=MINUTE)))
    add(engine, Task, 10, note="UTC")
    sim.advance(8 * HOUR + seconds(30))
    sim.pool.pause(job), sim.advance(seconds(1)), sim.pool.resume(job)
    sim.advance(HOUR)
    assert [run.scheduled_for for run in job.runs] == [START + 8 * HOUR] * 10


def test_a_row_whose_instant_of_repeat_passes_during_a_pause_waits_for_the_next(simulate, engine):
    sim = simulate(job := Noting().using(repeat=Daily("08:00", tz="UTC")))
    add(engine, Task)
    sim.advance(HOUR)
    sim.pool.pause(job), sim.advance(22 * HOUR), sim.pool.resume(job)
    sim.advance(DAY)
    assert job.began == [32 * HOUR]


def test_a_declined_row_still_recurs_when_its_batch_fails(simulate, engine):
    class Digests(IntentJob[Task]):
        recurrence = Digest.recurrence

        def may_run(self, task, run):
            return task.id != 1

        def perform_batch(self, batch, run):
            run.session.add(Effect(what=None))
            run.session.flush()

    sim = simulate(Digests(), raise_errors=False)
    add(engine, Task, 2, note="UTC")
    sim.advance(9 * HOUR)
    assert [(row.job_state, row.job_due_at) for row in rows(engine, Task)] == [("pending", START + 32 * HOUR)] * 2
