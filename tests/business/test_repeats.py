"""`rerun` and `Unique`: work that is asked for repeatedly runs once for a burst, and never misses the last edit."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from deadpool import Deadline, Deadpool, Every, PolicyError, Priority, Retry, Snooze, Unique
from tests.business.shop import Deliver, Index, Invoice, Reindex, Send, Step, add_rows, deliver_to
from tests.support.app import Message, Task, add, effects, rows, states
from tests.support.databases import async_url
from tests.support.scripted import Each, Scripted, write
from tests.support.waiting import HOUR, MINUTE, PATIENCE, START, seconds, until


class Noting(Each):
    def __init__(self, work=lambda task, run: None):
        super().__init__(work)
        self.runs = []

    def perform(self, task, run):
        self.runs.append((task.note, run.attempt, run.key))
        self.work(task, run)


def edit(sim, job, text):
    with sim.session() as session, session.begin():
        session.get(Task, 1).note = text
        sim.pool.rerun(job, 1, session=session)


@pytest.mark.parametrize("ended", ["done", "failed", "cancelled", "pending"])
def test_a_row_that_has_run_runs_again_with_fresh_counts_and_key(simulate, engine, ended):
    job = Noting(lambda task, run: 1 / (ended == "done" or bool(task.note)))
    sim = simulate(job := job.using(failure=Retry(1 if ended == "failed" else 2, wait=HOUR)), raise_errors=False)
    add(engine, Task)
    sim.advance(seconds(0))
    if ended == "cancelled":
        sim.pool.cancel(job, 1)
    assert states(engine, Task) == {ended: 1}
    edit(sim, job, "new")
    sim.advance(HOUR if ended == "pending" else seconds(0))
    assert [each[:2] for each in job.runs] == [(None, 1), ("new", 1)] and job.runs[0][2] != job.runs[1][2]


@pytest.mark.parametrize("policy", [{"repeat": Every(HOUR)}, {"delay": HOUR}], ids=["repeat", "delay"])
def test_a_row_that_was_run_ahead_of_its_instant_gets_a_fresh_key_for_that_same_time(simulate, engine, policy):
    sim = simulate(job := Noting().using(**policy))
    sim.advance(MINUTE)
    add(engine, Task)
    sim.advance(seconds(0))
    sim.pool.retry(job, 1)
    sim.advance(seconds(0))
    edit(sim, job, "new")
    sim.advance(58 * MINUTE)
    assert len(job.runs) == 1
    sim.advance(3 * MINUTE)
    assert [each[0] for each in job.runs] == [None, "new"] and job.runs[0][2] != job.runs[1][2]


def test_fifty_requests_within_the_delay_run_once(simulate, engine):
    sim = simulate(job := Noting().using(delay=HOUR))
    add(engine, Task)
    sim.advance(2 * HOUR)
    for number in range(50):
        edit(sim, job, str(number))
        sim.advance(MINUTE)
    assert len(job.runs) == 1
    sim.advance(5 * HOUR)
    assert [each[0] for each in job.runs] == [None, "49"]


def test_a_running_row_runs_once_more_afterwards(simulate, engine):
    sim = simulate(job := Noting(lambda task, run: run.sleep(600)))
    add(engine, Task)
    for text in "abc":
        sim.advance(MINUTE)
        edit(sim, job, text)
    sim.advance(HOUR)
    assert [each[0] for each in job.runs] == [None, "c"]


def test_keep_spares_a_row_until_its_request_has_been_applied(simulate, engine):
    sim = simulate(job := Noting().using(keep=HOUR))
    add(engine, Task, 2)
    sim.advance(MINUTE)
    sim.pool.pause(job)
    edit(sim, job, "new")
    sim.advance(2 * HOUR)
    assert [row.id for row in rows(engine, Task)] == [1]
    sim.pool.resume(job)
    sim.advance(2 * HOUR)
    assert (job.runs[-1][0], rows(engine, Task)) == ("new", [])


def test_a_row_that_is_about_to_be_skipped_as_expired_does_not_absorb_a_request(simulate, engine):
    sim = simulate(job := Noting().using(deadline=Deadline(HOUR, expire=True)))
    add(engine, Task)
    sim.outage(2 * HOUR)
    edit(sim, job, "new")
    sim.advance(MINUTE)
    assert [each[0] for each in job.runs] == ["new"]


@pytest.mark.parametrize("delay", [None, 10 * MINUTE])
@pytest.mark.parametrize("has_been_seen", [False, True])
def test_a_row_that_has_absorbed_a_request_does_not_expire_by_its_own_time(simulate, engine, delay, has_been_seen):
    sim = simulate(job := Send().using(deadline=Deadline(HOUR, expire=True), delay=delay))
    sim.pool.pause_tenant(job, 1)
    add(engine, Message, 2, account=1)
    (sim.advance if has_been_seen else sim.outage)(59 * MINUTE)
    sim.pool.rerun(job, 1)
    sim.advance(20 * MINUTE)
    sim.pool.resume_tenant(job, 1)
    sim.advance(MINUTE)
    assert [row.job_state for row in rows(engine, Message)] == ["done", "skipped"]


@pytest.mark.parametrize(("asked_at", "runs_at"), [(0.5, 2), (1.5, 2), (2.5, 2.5)])
def test_under_a_deadline_a_new_row_that_absorbs_a_request_waits_its_delay_once(simulate, engine, asked_at, runs_at):
    sim = simulate(job := Send().using(deadline=Deadline(HOUR, expire=True), delay=2 * HOUR))
    add(engine, Message, account=1)
    sim.outage(asked_at * HOUR)
    sim.pool.rerun(job, 1)
    sim.advance(5 * HOUR)
    assert job.sent == [(1, runs_at)]


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_row_that_waits_the_delay_of_its_next_stage_absorbs_a_request(simulate, shop, is_paused):
    sim = simulate(Step("render", "mail"), mail := Step("mail").using(delay=HOUR))
    if is_paused:
        sim.pool.pause(mail)
    add_rows(shop, Invoice, {})
    sim.advance(50 * MINUTE)
    sim.pool.rerun(mail, 1)
    sim.pool.resume(mail)
    sim.advance(3 * HOUR)
    assert [run.started_at for run in mail.runs] == [START + HOUR]


def test_a_request_rolls_back_with_its_session_and_a_new_row_absorbs_one(make_pool, engine):
    pool = make_pool(job := Each())
    with Session(engine) as session:
        session.add(Task(id=1))
        session.flush()
        pool.rerun(job, 1, session=session)
        pool.rerun(job, 99, session=session)
        session.commit()
        pool.drain()
        pool.rerun(job, 1, session=session)
    pool.drain()
    assert job.seen == [1]


def test_a_request_that_no_worker_can_apply_is_a_problem(make_pool, engine):
    add(engine, Task)
    (pool := make_pool(Each())).drain()
    assert pool.health().ok
    pool.rerun(Each, 1)
    assert make_pool(Each()).health().problems == ["Each has overdue work and no live worker"]


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_an_edit_that_commits_after_the_row_has_run_is_not_lost(make_pool, engine):
    add(engine, Task)
    (pool := make_pool(job := Each())).migrate()
    with Session(engine) as session, session.begin():
        pool.rerun(job, 1, session=session)
        pool.drain()
    pool.drain()
    assert job.seen == [1, 1]


def test_a_request_can_be_awaited(make_pool, url, engine):
    async def ask():
        async with AsyncSession(async_engine := create_async_engine(async_url(url))) as session, session.begin():
            await pool.rerun(job, "1", session=session)
        await async_engine.dispose()

    add(engine, Task)
    (pool := make_pool(job := Each())).drain()
    asyncio.run(ask())
    pool.drain()
    assert job.seen == [1, 1]


def test_a_staged_row_goes_back_to_the_stage_of_the_job_that_is_named(simulate, shop):
    sim = simulate(Step("render", "mail"), Step("mail"))
    add_rows(shop, Invoice, {})
    sim.advance(MINUTE)
    sim.pool.rerun("render", 1)
    sim.advance(MINUTE)
    assert effects(shop) == ["render 1", "mail 1"] * 2


@pytest.mark.parametrize("asked", [("render", "mail"), ("mail", "render"), ("render", "mail", "render")])
def test_of_requests_that_name_different_stages_the_latest_counts(simulate, shop, asked):
    sim = simulate(Step("render", "mail").using(delay=MINUTE), Step("mail").using(delay=MINUTE))
    add_rows(shop, Invoice, {})
    sim.advance(HOUR)
    for job in asked:
        sim.pool.rerun(job, 1)
    sim.advance(HOUR)
    assert effects(shop)[2:] == (["render 1", "mail 1"] if asked[-1] == "render" else ["mail 1"])


@pytest.mark.parametrize(("state", "after"), [("pending", 0), ("running", 5), ("done", 20)])
def test_a_cancel_withdraws_the_requests_that_came_before_it(simulate, engine, state, after):
    sim = simulate(job := Noting(lambda task, run: run.sleep(600)))
    add(engine, Task)
    if after:
        sim.advance(after * MINUTE)
    runs = len(job.runs)
    edit(sim, job, "new")
    assert states(engine, Task) == {state: 1}
    sim.pool.cancel(job, 1)
    sim.advance(HOUR)
    assert (len(job.runs), states(engine, Task)) == (runs, {"done" if state == "done" else "cancelled": 1})
    edit(sim, job, "newer")
    sim.advance(HOUR)
    assert [each[0] for each in job.runs[runs:]] == ["newer"]


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_a_cancel_neither_waits_for_nor_withdraws_a_request_that_has_not_committed(make_pool, engine):
    add(engine, Task)
    (pool := make_pool(job := Each())).rerun(job, 1)
    with Session(engine) as session, session.begin():
        pool.rerun(job, 1, session=session)
        pool.cancel(job, 1)
    pool.drain()
    assert job.seen == [1]


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_a_request_that_has_not_committed_holds_up_no_other(make_pool, engine):
    add(engine, Task, 9)
    (pool := make_pool(Each())).drain()
    with Session(engine) as session, session.begin(), make_pool(job := Each()) as worker:
        pool.rerun(job, 9, session=session)
        with Session(engine) as other, other.begin():
            for id in range(1, 9):
                pool.rerun(job, id, session=other)
        until(lambda: len(job.seen) == 8)
        worker.drain()
    assert sorted(job.seen) == list(range(1, 9))


def test_a_parked_row_that_is_past_its_deadline_does_not_absorb_a_request(simulate, shop):
    job = Deliver(lambda row, run: 1 / (row.id - 1)).using(deadline=Deadline(HOUR, expire=True))
    sim = simulate(job, raise_errors=False)
    deliver_to(shop, 7, 7)
    sim.advance(2 * HOUR)
    sim.pool.rerun(job, 2)
    sim.advance(MINUTE)
    sim.pool.cancel(job, 1)
    sim.advance(MINUTE)
    assert job.seen == [1, 2]


def edit_often(pool):
    engine = create_engine(pool._store.engine.url, connect_args={"timeout": 60} if "sqlite" in str(pool._store) else {})
    for number in range(60):
        with Session(engine) as session, session.begin():
            later = update(Task).where(Task.id == number % 3 + 1).values(note=Task.note + "x")
            session.execute(later)
            pool.rerun(Index, number % 3 + 1, session=session)


def test_with_many_editors_and_workers_the_last_edit_is_seen_and_no_row_runs_twice_at_once(processes, engine):
    add(engine, Task, 3, note="")
    processes.start_many(2, Index())
    assert [each.wait(120) for each in [processes.start(Index(), call=edit_often) for _ in range(3)]] == [0] * 3
    last = lambda id: [each for each in effects(engine) if each.startswith(f"{id} ")][-1:]  # noqa: E731
    until(lambda: all(last(id) == [f"{id} {'x' * 60}"] for id in (1, 2, 3)))
    until(
        lambda: states(engine, Task) == {"done": 3} and len(processes.journal("start")) == len(processes.journal("end"))
    )
    for row in rows(engine, Task):
        marks = sorted(
            (each["at"], each["kind"])
            for kind in ("start", "end")
            for each in processes.journal(kind)
            if each["id"] == row.id
        )
        assert all(first[1] != second[1] for first, second in itertools.pairwise(marks))


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_rerun_refuses_what_it_cannot_do(make_pool, engine):
    class Recurs(Send):
        def recurrence(self, message):
            return Every(HOUR)

    pool = make_pool(Each(), Scripted(), Recurs())
    with pytest.raises(ValueError, match="recurrence"):
        pool.rerun(Recurs, 1)
    with pytest.raises(LookupError, match="no row"):
        pool.rerun(Each, 1)
    with pytest.raises(LookupError, match="flush"), Session(engine) as session:
        pool.rerun(Each, None, session=session)
    with pytest.raises(LookupError, match="the row's id, not the Task itself"), Session(engine) as session:
        pool.rerun(Each, Task(id=1), session=session)
    with pytest.raises(ValueError, match="session is of type Connection"), engine.connect() as connection:
        pool.rerun(Each, 1, session=connection)
    with pytest.raises(ValueError, match="submit it again"):
        pool.rerun(Scripted, 1)


def test_with_a_delay_unique_is_a_debounce(simulate, engine):
    sim = simulate(Reindex().using(delay=HOUR))
    for number in range(6):
        sim.pool.submit(Reindex, {"document": number % 2, "by": number})
        sim.advance(MINUTE)
    sim.advance(HOUR)
    assert effects(engine) == ["0", "1"]
    assert [each.reason for each in sim.pool.occurrences(state="skipped")] == ["duplicate"] * 4


def test_a_row_with_an_at_takes_no_part_and_one_that_has_started_absorbs_nothing(simulate):
    sim = simulate(job := Scripted(*[lambda run: run.sleep(600)] * 9).using(unique=Unique(), concurrency=None))
    first, *_ = sim.pool.submit_many(job, [{"a": 1, "b": 2}, {"b": 2, "a": 1}])
    others = [sim.pool.submit(job, {"a": 1, "b": 2}, at=START), sim.pool.submit(job, {"a": 2})]
    sim.advance(MINUTE)
    others.append(sim.pool.submit(job, {"a": 1, "b": 2}))
    sim.advance(HOUR)
    assert [run.id for run in job.runs] == [first, *others]


@pytest.mark.parametrize("error", [OSError(), Snooze(HOUR)], ids=["retry", "snooze"])
def test_a_row_that_has_started_and_waits_again_is_no_duplicate(simulate, engine, error):
    job = Scripted(write("first", then=error), write("second"), write("first again"))
    sim = simulate(job := job.using(unique=Unique(), failure=Retry(2, wait=HOUR)), raise_errors=False)
    for _ in range(2):
        sim.pool.submit(job, "document")
        sim.advance(MINUTE)
    sim.advance(2 * HOUR)
    assert effects(engine)[-2:] == ["second", "first again"]


@pytest.mark.parametrize("wait", [0.5, 5], ids=["in_line", "put_back"])
def test_a_row_that_stands_for_a_fresh_duplicate_does_not_expire(simulate, wait):
    job = Scripted(lambda run: None, *[lambda run: run.sleep(wait)] * 11)
    sim = simulate(job := job.using(unique=Unique(), deadline=Deadline(HOUR, expire=True), concurrency=None))
    sim.pool.submit(job, "shows that the job is quick")
    sim.advance(MINUTE)
    sim.pool.pause(job)
    *_, old = sim.pool.submit_many(job, [*range(10), "document"])  # One for each thread goes first.
    sim.advance(HOUR - seconds(0.25))
    fresh = sim.pool.submit(job, "document")
    sim.pool.resume(job)
    sim.advance(MINUTE)
    assert [sim.pool.get(job, id).state for id in (old, fresh)] == ["done", "skipped"]


def test_duplicates_that_were_committed_before_the_claim_run_once_with_several_workers(make_pool, processes, engine):
    (pool := make_pool(Reindex())).pause(Reindex)
    pool.submit_many(Reindex, [{"document": number % 50} for number in range(500)])
    processes.start_many(3, Reindex(), threads=2)
    pool.resume(Reindex)
    until(lambda: not (pool.status()[0].pending or pool.status()[0].running))
    assert sorted(map(int, effects(engine))) == list(range(50))


def test_submits_that_race_from_many_threads_all_succeed_and_run_once(make_pool, engine):
    def submit(_):
        together.wait(PATIENCE)
        return pool.submit(Reindex, {"document": 1})

    (pool := make_pool(Reindex())).migrate()
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(submit, range(8)))) == 8
    pool.drain()
    assert effects(engine) == ["1"]


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_racing_submits_do_not_wait_for_each_other(make_pool, engine):
    (pool := make_pool(Reindex())).migrate()
    with Session(engine) as first, Session(engine) as second, first.begin(), second.begin():
        for session in (first, second):
            pool.submit(Reindex, {"document": 1}, session=session)
    pool.drain()
    assert effects(engine) == ["1"]


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_unique_needs_its_fields_and_a_job(make_pool):
    with pytest.raises(ValueError, match="no field 'document'"):
        make_pool(Reindex()).submit(Reindex, {"id": 1})
    with pytest.raises(PolicyError, match=r"use pool\.rerun"):
        Deadpool("sqlite:///app.db", [Each().using(unique=Unique())])


@pytest.mark.parametrize("value", [Unique, ["document"], Priority(1)])
def test_what_was_surely_meant_as_a_policy_gets_a_warning(caplog, value):
    Deadpool("sqlite:///app.db", [type("Mistaken", (Reindex,), {"unique": value})()])
    assert "which Deadpool ignores; for the policy, use Unique(" in caplog.text
