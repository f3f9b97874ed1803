"""`Deadline`: lateness is reported, with or without a worker, and may end a row."""

import logging
import threading
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from starlette.testclient import TestClient

from deadpool import CatchUp, Daily, Deadline, Deadpool, Every, Job, PolicyError, Rate, Retry, Snooze
from deadpool.web import monitoring
from tests.business.shop import Send
from tests.periods.test_recurring import Renew, billed, on_record
from tests.support.app import Message, Task, add, states
from tests.support.scripted import Each, Scripted
from tests.support.waiting import DAY, HOUR, MINUTE, PATIENCE, START, until

EXPIRING = Deadline(HOUR, expire=True)


class Nightly(Job):
    repeat, deadline, is_broken = Daily("02:00", tz="UTC"), Deadline(4 * HOUR), False

    def perform(self, run):
        if self.is_broken:
            raise OSError


def overdue(sim):
    return sim.pool.status()[0].overdue


def alarms(caplog):
    return [each.message for each in caplog.records if each.levelno == logging.ERROR and "is overdue" in each.message]


def test_a_failed_instant_is_overdue_from_its_deadline_until_a_later_one_succeeds(simulate, caplog):
    sim = simulate(job := Nightly(), raise_errors=False)
    job.is_broken = True
    sim.advance(6 * HOUR)
    assert (overdue(sim), sim.pool.health().ok, alarms(caplog)) == (0, True, [])
    sim.advance(DAY + MINUTE)
    assert (overdue(sim), len(alarms(caplog))) == (2, 2)
    assert sim.pool.health().problems == [alarms(caplog)[-1]] and "2030-01-08 02:00" in alarms(caplog)[-1]
    job.is_broken = False
    sim.pool.submit(job)
    sim.advance(HOUR)
    assert overdue(sim) == 2
    sim.advance(DAY)
    assert (overdue(sim), len(alarms(caplog))) == (0, 2)


@pytest.mark.parametrize("remedy", ["retry", "trigger", "pause"])
def test_an_operator_can_end_it(simulate, remedy):
    sim = simulate(job := Nightly(), raise_errors=False)
    job.is_broken = True
    sim.advance(7 * HOUR)
    job.is_broken = False
    getattr(sim.pool, remedy)(job, *([sim.pool.occurrences(job)[0].id] if remedy == "retry" else []))
    sim.advance(MINUTE)
    assert overdue(sim) == 0


def test_instants_that_no_worker_has_planned_are_overdue_but_not_those_of_a_pause(simulate):
    sim = simulate(job := Nightly())
    sim.outage(2 * DAY + 7 * HOUR)
    assert overdue(sim) == 3
    sim.pool.pause(job)
    sim.pool.resume(job)
    assert overdue(sim) == 0


def test_a_row_that_waits_for_its_retry_is_overdue(simulate, engine):
    job = Each(lambda task, run: 1 / (run.attempt - 1)).using(deadline=Deadline(HOUR), failure=Retry(2, wait=DAY))
    sim = simulate(job)
    add(engine, Task, 2)
    add(engine, Task, job_due_at=START + 9 * DAY)
    sim.advance(2 * HOUR)
    assert overdue(sim) == 2
    sim.advance(DAY)
    assert overdue(sim) == 0


def add_deadline_index(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE INDEX for_deadlines ON tasks (job_state, job_due_at, job_scheduled_for)")


@pytest.mark.parametrize(("done_between", "has_index"), [(1, False), (9000, False), (1, True)])
def test_a_backlog_is_counted_exactly(make_pool, engine, done_between, has_index):
    now = datetime.now(UTC)
    if has_index:
        add_deadline_index(engine)
    add(engine, Task, 600, job_due_at=now - DAY)
    add(engine, Task, done_between, job_due_at=now - DAY, job_state="done")
    add(engine, Task, 30, job_due_at=now - MINUTE)
    add(engine, Task, 5, job_due_at=now + DAY, job_scheduled_for=now - DAY)
    add(engine, Task, 700, job_due_at=now - 2 * DAY)
    [status] = make_pool(Each(print).using(deadline=Deadline(HOUR))).status()
    assert (status.pending, status.overdue) == (1335, 1305)


def test_the_rows_that_are_examined_are_those_due_soonest(make_pool, engine):
    now = datetime.now(UTC)
    add(engine, Task, 100_000, job_due_at=now + DAY)
    add(engine, Task, 3, job_due_at=now - DAY)
    [status] = make_pool(Each(print).using(deadline=Deadline(HOUR))).status()
    assert (status.pending, status.overdue) == (100_000, 3)


@pytest.mark.parametrize("done_between", [0, 4, 20])
def test_late_rows_are_counted_however_far_apart_they_lie(make_pool, engine, done_between):
    now = datetime.now(UTC)
    for due_at, instant in [(now - DAY, None), (now + DAY, now - DAY), (now + 2 * DAY, None), (now, now)]:
        add(engine, Task, job_due_at=due_at, job_scheduled_for=instant)
        for _ in range(done_between):
            add(engine, Task, job_state="done", job_due_at=now - DAY)
    [status] = make_pool(Each(print).using(deadline=Deadline(HOUR))).status()
    assert (status.pending, status.overdue) == (4, 2)


def test_where_a_long_backlog_needs_an_index_it_is_named(make_pool, engine, kind, caplog):
    def advice():
        caplog.clear()
        make_pool(Each(print).using(deadline=Deadline(HOUR))).drain()
        return [
            each for each in caplog.messages if "add an index on (job_state, job_due_at, job_scheduled_for)" in each
        ]

    later = datetime.now(UTC) + DAY
    add(engine, Task, 19_000, job_due_at=later)
    assert not advice()
    add(engine, Task, 1000, job_due_at=later)
    assert len(advice()) == (kind == "mysql")
    add_deadline_index(engine)
    assert not advice()


def test_a_recurring_rows_failed_instant_is_overdue_until_its_next_success(simulate, engine):
    sim = simulate(Renew(failing=[1]).using(deadline=Deadline(HOUR)), raise_errors=False)
    add(engine, Message)
    sim.advance(DAY + 2 * HOUR)
    assert overdue(sim) == 1
    sim.advance(DAY)
    assert overdue(sim) == 0


def test_each_further_late_instant_of_a_recurring_row_is_logged(simulate, engine, caplog):
    sim = simulate(Renew(failing=[1, 2]).using(deadline=Deadline(HOUR)), raise_errors=False)
    add(engine, Message)
    sim.advance(2 * DAY + 2 * HOUR)
    assert [each.split(" for ")[1][:10] for each in alarms(caplog)] == ["2030-01-08", "2030-01-09"]


@pytest.mark.parametrize("job", [Renew(), Send().using(repeat=Every(DAY, anchor=START))], ids=["recurrence", "repeat"])
@pytest.mark.parametrize("waits_for", ["a worker", "its tenant"])
def test_a_row_that_has_not_been_given_its_first_instant_is_overdue_by_that(simulate, engine, job, waits_for):
    sim = simulate(job := job.using(deadline=Deadline(HOUR)))
    sim.pool.pause_tenant(job, 1)
    sim.advance(MINUTE)
    add(engine, Message, 2, account=1, job_due_at=sim.now)
    add(engine, Message, account=1, job_due_at=START + DAY + MINUTE)
    let_pass = sim.outage if waits_for == "a worker" else sim.advance
    let_pass(DAY)
    assert overdue(sim) == 0
    let_pass(2 * HOUR)
    assert overdue(sim) == 2
    assert any("2 not done within 1:00:00, the newest for 2030-01-08" in each for each in sim.pool.health().problems)


def test_a_recurrence_that_hangs_does_not_keep_status_from_answering(make_pool, engine):
    may_return, asked = threading.Event(), []

    class Hangs(Send):
        def recurrence(self, message):
            asked.append(message.id)
            assert message.id == 1 or may_return.wait(PATIENCE)
            return Every(HOUR)

    for days in (3, 2):
        add(engine, Message, job_due_at=datetime.now(UTC) - days * DAY)
    pool = make_pool(Hangs().using(deadline=Deadline(HOUR)))
    until(lambda: pool.status()[0].overdue == 1 and 2 in asked)
    assert any("Hangs is overdue" in each for each in pool.health().problems) and asked == [1, 2]
    may_return.set()
    until(lambda: pool.status()[0].overdue == 2)


def test_with_no_worker_health_and_the_metrics_report_it(make_pool, engine):
    add(engine, Task, 3, job_due_at=datetime.now(UTC) - 2 * HOUR)
    add(engine, Task)
    client = TestClient(monitoring(make_pool(Each().using(deadline=Deadline(HOUR)))))
    health = client.get("/health")
    assert health.status_code == 503 and "Each is overdue: 3 not done within 1:00:00" in health.text
    assert 'deadpool_overdue_rows{job_name="Each"} 3.0' in client.get("/metrics").text


def test_a_worker_logs_it(make_pool, engine, caplog):
    add(engine, Task, job_due_at=datetime.now(UTC) - 2 * HOUR)
    with make_pool(Each().using(deadline=Deadline(HOUR), rate=Rate(0, HOUR))):
        assert len(until(lambda: alarms(caplog))) == 1


def test_expired_rows_are_skipped_and_use_up_no_rate(simulate, engine):
    sim = simulate(job := Each().using(deadline=EXPIRING, rate=Rate(1, DAY)))
    add(engine, Task, 2500, job_due_at=START - 2 * HOUR)
    add(engine, Task, job_due_at=START - MINUTE)
    sim.advance(MINUTE)
    assert (states(engine, Task), job.seen) == ({"skipped": 2500, "done": 1}, [2501])
    assert (sim.pool.get(job, 1).reason, overdue(sim)) == ("expired", 0)


def test_a_simulation_wakes_for_a_fresh_row_that_got_its_instant_together_with_an_expired_one(simulate, engine):
    sim = simulate(job := Each().using(deadline=EXPIRING, delay=10 * MINUTE))
    add(engine, Task, job_due_at=START - 2 * HOUR)
    add(engine, Task)
    sim.advance(3 * HOUR)
    assert job.seen == [2]


def test_a_row_that_expires_while_it_waits_for_a_thread_is_skipped(simulate, engine):
    sim = simulate(job := Each(lambda task, run: run.sleep(7200)).using(deadline=EXPIRING, timeout=None))
    add(engine, Task, 11)
    sim.advance(DAY)
    assert states(engine, Task) == {"done": 10, "skipped": 1} and len(job.seen) == 10


def test_what_an_operator_asks_for_is_spared(simulate):
    job = Scripted(*[lambda run: None] * 9).using(repeat=Daily("12:00", tz="UTC"), deadline=EXPIRING, concurrency=None)
    pool = (sim := simulate(job)).pool
    expired, waiting = (pool.submit(job, at=START - DAY) for _ in range(2))
    pool.retry(job, waiting)
    spared = [waiting, pool.trigger(job, scheduled_for=START - DAY), *pool.backfill(job, START - DAY, START)]
    sim.advance(MINUTE)
    assert (pool.get(job, expired).reason, sorted(run.id for run in job.runs)) == ("expired", spared)
    pool.retry(job, expired)
    sim.advance(MINUTE)
    assert pool.get(job, expired).state == "done"


def snooze(run):
    raise Snooze(2 * HOUR)


@pytest.mark.parametrize("first", [snooze, lambda run: 1 / 0, lambda run: run.sleep(600)])
def test_a_row_that_has_started_does_not_expire(simulate, first):
    job = Scripted(first, lambda run: None).using(deadline=EXPIRING, failure=Retry(2, wait=2 * HOUR))
    id = (sim := simulate(job)).pool.submit(job)
    sim.advance(MINUTE)
    sim.outage(3 * HOUR)
    sim.advance(MINUTE)
    assert sim.pool.get(job, id).state == "done"


def test_a_recurring_rows_expired_instants_are_on_record(simulate, engine):
    sim = simulate(Renew().using(deadline=EXPIRING))
    add(engine, Message)
    sim.advance(MINUTE)
    sim.outage(3 * DAY)
    sim.advance(MINUTE)
    assert (billed(engine), on_record(sim, "skipped")) == ([3], [(1, 2, "expired")])


def test_expire_does_not_go_with_catch_up():
    with pytest.raises(PolicyError, match="expire"):
        Deadpool("sqlite:///app.db", [Nightly().using(deadline=EXPIRING, misfire=CatchUp(3))])


def test_a_deadline_of_another_type_stays_the_jobs_own(caplog):
    @dataclass
    class Own(Job):
        deadline: datetime

        def perform(self, run): ...

    class Mistaken(Scripted):
        deadline = HOUR

    Deadpool("sqlite:///app.db", [Own(START), Mistaken()])
    assert [each.split()[0] for each in caplog.messages] == ["Mistaken.deadline"] and "Deadline(" in caplog.text
