"""A table with several jobs, and rows that move from one to the next."""

import functools
import re
from datetime import UTC, datetime

import pytest
from sqlalchemy import exists, update
from sqlalchemy.ext.asyncio import create_async_engine

from deadpool import AtMost, Deadpool, IntentJob, PolicyError, Quota, Snooze, Stage
from deadpool.testing import make_run
from tests.business.shop import KILLED, Entry, Invoice, Step, add_rows, die_before_statement, flush
from tests.faults.proxy import Proxy
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.databases import async_url
from tests.support.scripted import Each
from tests.support.waiting import DAY, HOUR, MINUTE, PATIENCE, START, seconds, until


def stages(engine):
    return [(each.stage, each.job_state) for each in rows(engine, Invoice)]


def test_a_row_goes_through_its_stages_with_fresh_counts_and_each_jobs_own_policy(simulate, shop):
    jobs = Step("render", "charge"), Step("charge", "mail").using(delay=HOUR), Step("mail")
    sim = simulate(*jobs)
    add_rows(shop, Invoice, {})
    sim.advance(seconds(0))
    assert (stages(shop), [each.pending for each in sim.pool.status()]) == ([("charge", "pending")], [0, 1, 0])
    sim.advance(HOUR)
    assert (effects(shop), stages(shop)) == (["render 1", "charge 1", "mail 1"], [("mail", "done")])
    assert [(run.attempt, run.started_at - START) for job in jobs for run in job.runs] == [
        (1, 0 * HOUR),
        *[(1, HOUR)] * 2,
    ]
    assert all(each.last_success_at for each in sim.pool.status())


def test_a_row_that_comes_back_to_a_stage_has_a_fresh_key_on_a_stopped_clock(simulate, shop):
    sim = simulate(job := Step("render", work=lambda row, run: len(job.runs) < 3 and run.next_stage("render")))
    add_rows(shop, Invoice, {})
    sim.advance(seconds(0))
    assert len({run.key for run in job.runs}) == 3


@pytest.mark.parametrize(("error", "state"), [(OSError(), "failed"), (Snooze(DAY), "pending")])
def test_only_a_success_moves_the_row(simulate, shop, error, state):
    def then_raise(invoice, run):
        raise error

    sim = simulate(Step("render", "charge", then_raise), raise_errors=False)
    add_rows(shop, Invoice, {})
    sim.advance(MINUTE)
    assert stages(shop) == [("render", state)]


def test_each_stage_has_its_own_pause_and_rows_and_one_with_no_job_waits(simulate, shop):
    sim = simulate(render := Step("render", "approve"), mail := Step("mail"))
    add_rows(shop, Invoice, {"stage": "render"}, {"stage": "mail"})
    sim.pool.pause(mail)
    sim.advance(DAY)
    assert stages(shop) == [("approve", "pending"), ("mail", "pending")]
    assert [[each.id for each in sim.pool.occurrences(job)] for job in (render, mail)] == [[], [2]]
    with pytest.raises(ValueError, match="name its job, mail"):
        sim.pool.cancel(render, 2)


def test_a_row_that_has_just_moved_on_can_be_rescheduled_past_its_new_jobs_delay(simulate, shop):
    sim = simulate(Step("render", "mail"), mail := Step("mail").using(delay=DAY))
    sim.pool.pause(mail)
    add_rows(shop, Invoice, {})
    sim.advance(MINUTE)
    sim.pool.reschedule(mail, 1, at=START + HOUR)
    sim.pool.resume(mail)
    sim.advance(2 * HOUR)
    assert [run.started_at for run in mail.runs] == [START + HOUR]


def test_a_batch_sends_each_row_its_own_way(simulate, shop):
    class Sort(IntentJob[Invoice]):
        stage = Stage("render")

        def perform_batch(self, batch, run):
            first, second, _ = batch
            batch.next_stage(first, "left")
            batch.next_stage(second, "right")

    sim = simulate(Sort())
    add_rows(shop, Invoice, *[{"stage": "render"}] * 3)
    sim.advance(MINUTE)
    assert stages(shop) == [("left", "pending"), ("right", "pending"), ("render", "done")]


class Isolated(IntentJob[Invoice]):
    stage, isolation = Stage("charge"), "process"

    def perform(self, invoice, run):
        run.next_stage("mail")


def test_tasks_and_children_move_rows_on_without_a_poll(make_pool, url, shop):
    class Awaiting(IntentJob[Invoice]):
        stage = Stage("render")

        async def perform(self, invoice, run):
            run.next_stage("charge")

    add_rows(shop, Invoice, {})
    with make_pool(Awaiting(), Isolated(), Step("mail"), poll=HOUR, async_engine=create_async_engine(async_url(url))):
        until(lambda: stages(shop) == [("mail", "done")])


def test_a_parent_row_waits_for_its_parts(simulate, shop):
    class Mail(Step):
        def eligible(self):
            return ~exists().where(Task.id == Invoice.id, Task.job_state != "done")

    sim = simulate(Each(), Mail("mail"))
    for id in (1, 2):
        add(shop, Task, id=id, job_due_at=START + id * HOUR)
        add_rows(shop, Invoice, {"id": id, "stage": "mail"})
    for mailed in ([], ["mail 1"], ["mail 1", "mail 2"]):
        sim.advance(50 * MINUTE)
        assert effects(shop) == mailed


def test_stages_share_a_key(simulate, shop):
    def work(invoice, run):
        running.append(states(shop, Invoice)["running"])
        run.sleep(60)

    running, limit = [], AtMost(2, key="bank")
    sim = simulate(*(Step(each, work=work).using(concurrency=limit) for each in ("render", "charge")))
    add_rows(shop, Invoice, *[{"stage": "render"}, {"stage": "charge"}] * 3)
    sim.advance(3 * MINUTE)
    assert (max(running), states(shop, Invoice)) == (2, {"done": 6})


def test_streams_tenants_and_stages_work_together(make_pool, shop):
    class Check(IntentJob[Entry]):
        stage = Stage("check")

        def quota(self, tenant, session):
            return Quota(at_most=1, weight=tenant)

        def perform(self, entry, run):
            run.next_stage("post")

    class Post(IntentJob[Entry]):
        stage = Stage("post")

        def perform(self, entry, run):
            run.session.add(Effect(what=f"{entry.book} {entry.position}"))

    books = {"a": 1, "A": 2, "b": 2}
    entries = [(book, position) for position in (3, 1, 4, 2) for book in books]
    add_rows(
        shop,
        Entry,
        *({"id": str(entries.index((b, p))), "account": books[b], "book": b, "position": p} for b, p in entries),
    )
    make_pool(Check(), Post()).drain()
    assert [[each[2] for each in effects(shop) if each[0] == book] for book in books] == [list("1234")] * 3


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
@pytest.mark.parametrize("connects", [False, True])
def test_a_connection_lost_at_any_write_leaves_the_row_in_one_stage_with_each_effect_once(
    make_pool, url, shop, connects
):
    def break_at(number):
        writes = iter(range(99))
        return lambda step: (
            bool(re.match("UPDATE invoices|INSERT INTO effects|COMMIT", step[1])) and next(writes) == number
        )

    work = lambda invoice, run: connects and run.session.flush()  # noqa: E731
    with (
        Proxy(url) as proxy,
        make_pool(Step("render", "mail", work), Step("mail"), database=proxy.url, lease=seconds(2)),
    ):
        for id in range(1, 13):
            proxy.break_at(break_at((id - 1) // 2), lose_reply=bool(id % 2))
            add_rows(shop, Invoice, {})
            until(lambda: set(stages(shop)) == {("mail", "done")} and proxy.sprung.is_set())
    assert effects(shop) == [f"{stage} {id}" for id in range(1, 13) for stage in ("render", "mail")]


def test_so_does_a_process_that_dies_at_any_statement(make_pool, processes, shop):
    def move_times_to(at):
        with shop.begin() as connection:
            connection.execute(update(Invoice).where(Invoice.job_state == "pending").values(job_due_at=at))
            connection.execute(update(Invoice).where(Invoice.job_state == "running").values(job_lease_until=at))

    def survives(job, statements):
        add_rows(shop, Invoice, {"id": len(stages(shop)) + 1})
        if job is mail:
            make_pool(render).drain()
        # It has only this job, since the other's claims would be counted too, and come at any moment.
        dying = processes.start(job, prepare=[functools.partial(die_before_statement, statements)], call=Deadpool.drain)
        assert dying.wait(PATIENCE) in (0, KILLED), dying.log.read_text()
        move_times_to(now + DAY)  # So that the next process leaves this row alone.
        return dying.poll() == 0

    jobs = render, mail = Step("render", "mail", flush), Step("mail", work=flush)
    now = datetime.now(UTC)
    for job in jobs:
        statements = 0
        while not survives(job, statements):
            statements += 1
    assert {(stage, state) for stage in ("render", "mail") for state in ("pending", "running")} < set(stages(shop))
    move_times_to(now - HOUR)
    with make_pool(*jobs, lease=seconds(2)):
        until(lambda: set(stages(shop)) == {("mail", "done")})
    ids = range(1, len(stages(shop)) + 1)
    assert sorted(effects(shop)) == sorted(f"{job.name} {id}" for job in jobs for id in ids)


@pytest.mark.parametrize("when", ["before", "after"])
def test_so_does_a_crash(simulate, shop, when):
    sim = simulate(Step("render", "mail", lambda row, run: run.attempt == 2 and sim.crash_next(when)), Step("mail"))
    add_rows(shop, Invoice, {})
    sim.crash_next(when)
    sim.advance(HOUR)
    assert (effects(shop), stages(shop)) == (["render 1", "mail 1"], [("mail", "done")])


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        ([Step("mail"), Step("mail").using(name="Other")], "one stage has one job"),
        ([Step("mail").using(stage=None)], "whose rows have stages"),
        ([Each().using(stage=Stage("mail"))], "its rows have none"),
    ],
)
def test_what_cannot_work_is_refused(jobs, message):
    with pytest.raises(PolicyError, match=message):
        Deadpool("sqlite:///app.db", jobs)


def test_a_job_with_no_stage_cannot_call_next_stage(simulate, engine):
    sim = simulate(Each(lambda task, run: run.next_stage("mail")))
    add(engine, Task)
    with pytest.raises(PolicyError, match="has no stage"):
        sim.advance(MINUTE)


def test_a_made_run_shows_the_next_stage():
    (run := make_run()).next_stage("charge")
    assert run.chosen_stage == "charge"
