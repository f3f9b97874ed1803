"""Who goes first: holds on tenants, weights and priorities."""

import functools
import threading
from collections import Counter
from dataclasses import dataclass

import pytest
from sqlalchemy import func, select

from deadpool import AtMost, Deadpool, IntentJob, Job, Priority, Quota, Rate, Snooze, Stage
from tests.business.shop import Entry, Send, add_rows
from tests.support.app import Message, Task, add, states
from tests.support.scripted import Blocking, Each, Scripted
from tests.support.waiting import DAY, HOUR, MINUTE, PATIENCE, START, reaches, seconds, until


def too_many_requests(waits):
    def work(message, run):
        if message.id in waits:
            raise Snooze(waits.pop(message.id), whole_tenant=True)

    return work


def test_a_snooze_for_the_whole_tenant_holds_all_its_rows_and_no_others(simulate, engine):
    sim = simulate(job := Send(too_many_requests({1: HOUR})))
    add(engine, Message, 20, account=1)
    add(engine, Message, account=2)
    sim.advance(MINUTE)
    sim.outage(MINUTE)
    assert (job.sent, sim.pool.status()[0].paused_tenants) == ([(1, 0), (2, 0)], (1,))
    sim.advance(DAY)
    assert (job.sent[2:], sim.pool.status()[0].paused_tenants) == ([(1, 1)] * 20, ())


def test_a_hold_is_never_shortened(simulate, engine):
    def work(message, run):
        run.sleep(message.id)
        snooze(message, run)

    snooze = too_many_requests({1: 2 * HOUR, 2: HOUR})
    sim = simulate(job := Send(work))
    add(engine, Message, 2, account=1)
    sim.advance(DAY)
    assert [round(hours) for _, hours in job.sent] == [0, 0, 2, 2]


@pytest.mark.parametrize("accounts", [(1, 2), (None,)])
def test_with_no_single_tenant_it_is_an_ordinary_snooze(simulate, engine, accounts):
    class Batches(IntentJob[Message]):
        def perform_batch(self, batch, run):
            if run.now() == START:
                raise Snooze(HOUR, whole_tenant=True)

    sim = simulate(Batches())
    for _ in range(2):
        for account in accounts:
            add(engine, Message, account=account)
        sim.advance(MINUTE)
    assert sim.pool.status()[0].paused_tenants == ()
    assert states(engine, Message) == {"pending": len(accounts), "done": len(accounts)}


@pytest.mark.parametrize(("given", "tenant"), [(1, 1), (" 1", 1), (None, None)])
def test_a_paused_tenant_waits_on_every_worker_until_it_is_resumed(make_pool, engine, given, tenant):
    operator = make_pool(Send())
    with make_pool(job := Send()) as worker:
        operator.pause_tenant(Send, given)
        for account in (1, 2, None):
            add(engine, Message, account=account)
        worker.drain()
        assert {account for account, _ in job.sent} == {1, 2, None} - {tenant}
        assert (operator.status()[0].paused_tenants, worker.health().ok) == ((tenant,), True)
        operator.resume_tenant(Send, given)
        until(lambda: states(engine, Message) == {"done": 3})


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_a_tenant_that_cannot_exist_is_refused(make_pool, engine):
    with pytest.raises(ValueError, match="cannot be a tenant"):
        make_pool(Send()).pause_tenant(Send, "acme")
    with pytest.raises(ValueError, match="has no tenants"):
        make_pool(Each()).pause_tenant(Each, 1)


class Weighted(Send):
    def quota(self, tenant, session):
        return Quota(weight=4) if tenant == 1 else None


@pytest.mark.parametrize(
    ("threads", "policy"), [(1, {}), (10, {}), (10, {"concurrency": AtMost(1)}), (10, {"rate": Rate(250, HOUR)})]
)
def test_weights_give_shares(make_pool, engine, threads, policy):
    count = 100 if "concurrency" in policy else 250 if policy else 1200
    for account in (2, 1):
        add(engine, Message, count, account=account)
    make_pool(job := Weighted().using(**policy), threads=threads).drain()
    shares = Counter(account for account, _ in job.sent[:count])
    assert 3.6 <= shares[1] / shares[2] <= 4.4 and len(job.sent) == (250 if "rate" in policy else 2 * count)


@pytest.mark.parametrize("account", [1, 2])
def test_a_tenant_alone_gets_every_thread_whatever_its_weight(simulate, engine, account):
    sim = simulate(job := Weighted(lambda message, run: run.sleep(HOUR)).using(timeout=DAY))
    add(engine, Message, 20, account=account)
    sim.advance(HOUR + MINUTE)
    assert job.sent == [(account, 0)] * 10 + [(account, 1)] * 10


class Capped(Send):
    def quota(self, tenant, session):
        return Quota(weight=4 if tenant % 2 else 1, at_most=5)


def test_weights_hold_under_an_at_most_that_only_rows_waiting_for_a_thread_would_reach(simulate, engine):
    sim = simulate(job := Capped(lambda message, run: run.sleep(0.125)))
    for account in range(8):
        add(engine, Message, 150, account=account)
    sim.advance(seconds(8))
    shares = Counter(account % 2 for account, _ in job.sent[100:600])
    assert 3.6 <= shares[1] / shares[0] <= 4.4 and len(job.sent) >= 8 * 10 / 0.125


class CheckByPlan(IntentJob[Entry]):
    stage, __init__, perform = Stage("check"), Send.__init__, Send.perform

    def quota(self, tenant, session):
        return Quota(weight=4 if tenant == 1 else 1)


def add_books(engine, account, books, count):
    entries = ({"id": f"{account} {n}", "book": f"{account} {n % books}", "position": n} for n in range(count))
    add_rows(engine, Entry, *(each | {"account": account} for each in entries))


def test_weights_hold_among_streams(simulate, shop):
    sim = simulate(job := CheckByPlan(lambda entry, run: run.sleep(0.125)))
    for account in (2, 1):
        add_books(shop, account, 20, 400)
    sim.advance(seconds(5))
    shares = Counter(account for account, _ in job.sent[100:400])
    assert 3.6 <= shares[1] / shares[2] <= 4.4 and len(job.sent) >= 5 * 10 / 0.125


def test_a_heavy_tenant_with_few_streams_leaves_the_other_threads_to_others(simulate, shop):
    sim = simulate(job := CheckByPlan(lambda entry, run: run.sleep(0.125)))
    add_books(shop, 1, 2, 100)
    add_books(shop, 2, 20, 200)
    sim.advance(seconds(2))
    assert len(job.sent) >= 2 * 10 / 0.125


def test_a_heavy_tenants_one_long_stream_does_not_set_the_pace_for_others(simulate, shop):
    sim = simulate(job := CheckByPlan(lambda entry, run: entry.id == "1 100" and run.sleep(60)))
    add_books(shop, 2, 600, 600)
    sim.outage(MINUTE)
    add_books(shop, 1, 1, 3000)
    sim.advance(seconds(0))
    assert len(job.sent) == 701 and Counter(account for account, _ in job.sent[:650])[2] == 600


def test_nor_does_another_tenant_wait_until_a_long_backlog_has_been_parked(simulate, shop):
    def count_unparked(entry, run):
        unparked.append(run.session.scalar(select(func.count()).where(Entry.account == 2, Entry.job_due_at <= START)))

    unparked = []
    sim = simulate(CheckByPlan(lambda entry, run: entry.id == "1 9" and count_unparked(entry, run)))
    add_rows(shop, Entry, {"id": "head", "account": 2, "book": "2 0", "position": -1, "job_due_at": START + DAY})
    add_books(shop, 2, 1, 12_000)
    add_books(shop, 1, 10, 10)
    sim.advance(seconds(0))
    assert unparked[0] > 0


def test_rows_that_wait_for_their_outcome_to_be_written_do_not_cut_a_turn_short(make_pool, engine):
    for account in (2, 1):
        add(engine, Message, 200, account=account)
    make_pool(job := Capped(), threads=1).drain()
    shares = Counter(account for account, _ in job.sent[:200])
    assert 3.6 <= shares[1] / shares[2] <= 4.4 and len(job.sent) == 400


def test_a_heavy_tenant_that_is_running_all_that_it_may_holds_no_other_up(simulate, engine):
    sim = simulate(job := Capped(lambda message, run: run.sleep(600 if message.account == 1 else 0.125)))
    add(engine, Message, 10, account=1)
    add(engine, Message, 30, account=2)
    sim.advance(seconds(2))
    assert Counter(account for account, _ in job.sent) == {1: 5, 2: 30}


class Ping(Job):
    """It is async, and so needs no thread."""

    async def perform(self, run):
        pass


@pytest.mark.parametrize("recoveries", [0, 3])
def test_a_row_of_high_priority_starts_on_the_next_free_thread_ahead_of_claimed_ones(make_pool, engine, recoveries):
    def newsletter(task, run):
        order.append(task.id)
        if task.id == 20:
            assert may_go_on.wait(PATIENCE)

    def let_the_dispatcher_catch_up():
        reaches(pool, Ping, pool.submit(Ping), "done")

    order, may_go_on = [], threading.Event()
    reset = Scripted(lambda run: order.append("reset")).using(priority=Priority(1), recoveries=recoveries)
    add(engine, Task, 300)
    with make_pool(Each(newsletter), reset, Ping(), threads=1) as pool:
        until(lambda: 20 in order)
        id = pool.submit(reset)
        let_the_dispatcher_catch_up()
        until(lambda: pool.get(reset, id).state == "running" or states(engine, Task)["running"] == 1)
        let_the_dispatcher_catch_up()  # A claim is in the database a moment before its rows are in line.
        may_go_on.set()
        pool.drain()
    assert order[order.index(20) + 1] == "reset" and len(order) == 301


def test_a_backlog_of_high_priority_goes_first_and_equals_take_turns(simulate):
    def job(name, n):
        step = lambda run: (order.append(name), run.sleep(60))  # noqa: E731
        return Scripted(*[step] * 20).using(name=name, priority=Priority(n), concurrency=None)

    order, jobs = [], [job("low", -1), job("a", 5), job("b", 5)]
    sim = simulate(*jobs)
    for each in jobs:
        sim.pool.submit_many(each, [None] * 20)
    sim.advance(HOUR)
    assert (order[40:], Counter(order[:20])) == (["low"] * 20, {"a": 10, "b": 10})


@pytest.mark.parametrize("urgent_is_intent", [False, True])
def test_a_shared_slot_goes_to_the_higher_priority(make_pool, engine, urgent_is_intent):
    def note(*row_and_run):
        order.append(row_and_run[-1].job)
        assert both_have_rows.wait(PATIENCE)

    order, both_have_rows, limit = [], threading.Event(), AtMost(1, key="smtp")
    news = Scripted(*[note] * 10).using(name="news", concurrency=limit)
    reset = Each(note) if urgent_is_intent else Scripted(*[note] * 10)
    pool = make_pool(news, reset := reset.using(name="reset", concurrency=limit, priority=Priority(1)))
    if urgent_is_intent:
        add(engine, Task, 10)
    else:
        pool.submit_many(reset, [None] * 10)
    with pool:
        until(lambda: order)
        pool.submit_many(news, [None] * 10, at=START - 3650 * DAY)
        both_have_rows.set()
        pool.drain()
    assert order == ["reset"] * 10 + ["news"] * 10


def test_a_higher_priority_that_waits_for_its_rate_leaves_the_shared_slot_to_others(simulate, engine):
    limit = AtMost(1, key="smtp")
    reset = Each().using(concurrency=limit, priority=Priority(1), rate=Rate(1, DAY))
    sim = simulate(reset, news := Scripted(*[lambda run: None] * 3).using(concurrency=limit))
    add(engine, Task, 3)
    sim.pool.submit_many(news, [None] * 3)
    sim.advance(MINUTE)
    assert (len(reset.seen), len(news.runs)) == (1, 3)


@pytest.mark.parametrize("urgent_is_intent", [False, True])
def test_a_higher_priority_whose_row_has_gone_leaves_the_shared_slot_to_others(make_pool, engine, urgent_is_intent):
    limit = AtMost(1, key="smtp")
    holder, news = Blocking().using(concurrency=limit), Each().using(concurrency=limit)
    reset = (Send() if urgent_is_intent else Scripted()).using(concurrency=limit, priority=Priority(1))
    with make_pool(holder) as elsewhere:
        holding = elsewhere.submit(holder)
        holder.wait_for_start()
        with make_pool(reset, news) as pool:
            add(engine, Message, account=1)
            id = 1 if urgent_is_intent else pool.submit(reset)
            pool.drain()  # It is refused the slot.
            pool.cancel(reset, id)
            pool.drain()
            holder.release.set()
            reaches(elsewhere, holder, holding, "done")
            add(engine, Task)
            pool.drain()
    assert news.seen == [1]


def test_a_job_may_have_attributes_of_its_own_by_the_new_names(make_pool, caplog):
    @dataclass
    class Own(Job):
        priority: str
        stage: str
        unique: bool
        streams: list

        def perform(self, run):
            self.state = None

    class Mistaken(Scripted):
        priority = 10

    Deadpool("sqlite:///app.db", [Own("high", "beta", True, []), Mistaken()])
    assert len(caplog.messages) == 1 and "use Priority(n)" in caplog.text


def test_a_jobs_own_cached_property_is_not_filled_when_the_pool_is_built():
    class Own(Job):
        @functools.cached_property
        def deadline(self):
            return "an hour after the first run began"

        def perform(self, run):
            pass

    Deadpool("sqlite:///app.db", [job := Own()])
    assert "deadline" not in vars(job)
