"""Turn-taking, rates and quotas."""

import threading
import uuid
from collections import Counter
from datetime import timedelta

import pytest
from sqlalchemy import Engine, String, event, func, insert, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import AtMost, Intent, IntentJob, Quota, Rate, Retry
from tests.support.app import Effect, Message, Task, add, rows, states
from tests.support.waiting import DAY, MINUTE, PATIENCE, START, seconds, until


class Send(IntentJob[Message]):
    def __init__(self, quotas=None, lasts=0):
        self.quotas, self.lasts, self.sent = quotas or {}, lasts, []

    def quota(self, tenant, session):
        return self.quotas.get(tenant)

    def perform(self, message, run):
        self.sent.append((message.account, (run.started_at - START).total_seconds()))
        run.sleep(self.lasts)
        if message.note == "fail":
            raise OSError


def test_one_tenants_quota_does_not_inherit_the_options_that_anothers_has_set(make_pool, engine):
    inherited = []

    class Marking(Send):
        def quota(self, tenant, session):
            inherited.append(session.connection().get_execution_options().get("tenant"))
            session.connection().execution_options(tenant=tenant)

    for account in (1, 2, 3):
        add(engine, Message, account=account)
    make_pool(Marking()).drain()
    assert len(inherited) >= 3 and set(inherited) == {None}


def test_a_lone_row_is_taken_within_two_claims_of_a_big_backlog(make_pool, engine):
    order = []

    class Single(IntentJob[Message]):
        batch_size = 1

        def perform_batch(self, batch, run):
            order.extend(message.account for message in batch)
            if len(order) == 5:
                add(engine, Message, account=2)
            if 2 in order:
                found.set()

    found = threading.Event()
    add(engine, Message, 2000, account=1)
    with make_pool(Single().using(recoveries=0), threads=1):
        assert found.wait(PATIENCE)
    assert order.index(2) <= 6


def test_one_tenant_alone_fills_every_thread(make_pool, engine):
    together = threading.Barrier(8)

    class Wide(IntentJob[Message]):
        def perform(self, message, run):
            together.wait(PATIENCE)

    add(engine, Message, 16, account=1)
    make_pool(Wide(), threads=8).drain()
    assert states(engine, Message) == {"done": 16}


def test_tenants_take_turns_whatever_their_number_and_backlog(simulate, engine):
    sim = simulate(job := Send(lasts=10))
    with engine.begin() as connection:
        connection.execute(insert(Message), [{"account": 0}] * 500 + [{"account": n} for n in range(1, 130)] * 3)
    sim.advance(seconds(259))
    assert Counter(account for account, _ in job.sent) == dict.fromkeys(range(130), 2)


def test_no_window_holds_more_than_the_rate_and_a_backlog_gets_all_of_it(simulate, engine):
    sim = simulate(job := Send({1: Quota(rate=Rate(10, per=MINUTE))}))
    add(engine, Message, 3, account=1)
    sim.advance(seconds(50))
    add(engine, Message, 100, account=1), add(engine, Message, 30, account=2)
    sim.advance(seconds(70))
    assert Counter(job.sent) == {(1, 0): 3, (1, 50): 7, (2, 50): 30, (1, 60): 3, (1, 110): 7, (1, 120): 3}
    assert {row.job_version for row in rows(engine, Message) if row.job_state == "pending"} == {0}


def test_claims_for_several_tenants_add_up_under_rates_of_different_periods(simulate, engine):
    job = Send(dict.fromkeys((1, 2), Quota(rate=Rate(3, per=MINUTE)))).using(rate=Rate(10, per=DAY))
    sim = simulate(job)
    for _ in range(6):
        add(engine, Message, account=1), add(engine, Message, account=2)
        sim.advance(seconds(0.1))
    sim.advance(seconds(50))
    assert Counter(account for account, _ in job.sent) == {1: 3, 2: 3}
    sim.advance(10 * MINUTE)
    assert len(job.sent) == 10


def test_retries_count_against_the_rate_of_the_whole_job(simulate, engine):
    job = Send().using(rate=Rate(2, per=MINUTE), failure=Retry(3, wait=seconds(0)))
    sim = simulate(job, raise_errors=False)
    add(engine, Message, account=1, note="fail"), add(engine, Message, account=2, note="fail")
    sim.advance(10 * MINUTE)
    assert [at for _, at in job.sent] == [0, 0, 60, 60, 120, 120]


def test_at_most_limits_one_tenants_running_rows(simulate, engine):
    sim = simulate(job := Send({1: Quota(at_most=2)}, lasts=10))
    add(engine, Message, 5, account=1), add(engine, Message, 5, account=2)
    sim.advance(MINUTE)
    assert Counter(job.sent) == {(1, 0): 2, (2, 0): 5, (1, 10): 2, (1, 20): 1}


def test_a_changed_quota_applies_within_seconds(make_pool, engine):
    class FromTheDatabase(Send):
        def quota(self, tenant, session):
            asked.set()
            return Quota(rate=Rate(session.scalar(select(func.count(Effect.id))), per=timedelta(days=1)))

    asked = threading.Event()
    add(engine, Message, 3, account=1)
    with make_pool(FromTheDatabase()) as pool:
        assert asked.wait(PATIENCE)
        pool.drain()
        assert states(engine, Message) == {"pending": 3}
        with engine.begin() as connection:
            connection.execute(insert(Effect), [{"what": "paid"}] * 2)
        until(lambda: states(engine, Message) == {"done": 2, "pending": 1}, patience=15)


@pytest.mark.parametrize("broken", [lambda: 1 / 0, lambda: Rate(1, MINUTE)])
def test_a_quota_that_cannot_be_read_holds_that_tenant_only(simulate, engine, caplog, broken):
    class Unreadable(Send):
        def quota(self, tenant, session):
            return broken() if tenant == 1 else None

    sim = simulate(job := Unreadable())
    add(engine, Message, account=1), add(engine, Message, account=2)
    sim.advance(MINUTE)
    assert job.sent == [(2, 0)] and "Unreadable.quota failed" in caplog.text


def test_a_few_active_tenants_are_found_among_many_idle_and_held_ones(simulate, engine):
    sim = simulate(job := Send({n: Quota(at_most=0) for n in range(0, 600, 2)}))
    idle = [{"account": n, "job_due_at": START + (n % 2 or -1) * timedelta(days=1)} for n in range(600)]
    newer_and_held = [{"account": 0, "job_due_at": START}] * 200
    with engine.begin() as connection:
        connection.execute(insert(Message), [*idle, {"account": 451, "job_due_at": START - MINUTE}, *newer_and_held])
    sim.advance(seconds(1))
    assert job.sent == [(451, 0)]


class Other(DeclarativeBase):
    pass


class ByName(Intent, Other):
    __tablename__ = "by_name"
    __tenant__ = "owner"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str | None] = mapped_column("owner_name", String(100))


class ByUuid(Intent, Other):
    __tablename__ = "by_uuid"
    __tenant__ = "owner"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[uuid.UUID | None]


@pytest.mark.parametrize(
    ("model", "tenants"),
    [
        (ByName, ["acme", "ACME", "None", "null", "", "o'brien; --", None]),
        (ByUuid, [uuid.UUID(int=1), uuid.UUID(int=2), None]),
    ],
)
def test_text_uuid_and_null_tenants_each_have_their_own_quota(simulate, model, tenants):
    sent = Counter()

    class Metered(IntentJob[model]):
        def quota(self, tenant, session):
            return Quota(rate=Rate(tenants.index(tenant) + 1, per=MINUTE), at_most=50)

        def perform(self, row, run):
            sent[row.owner] += 1

    sim = simulate(Metered())
    with sim.session() as session, session.begin():
        session.add_all(model(owner=tenant) for tenant in tenants for _ in range(10))
    sim.advance(seconds(59))
    assert sent == {tenant: position + 1 for position, tenant in enumerate(tenants)}


def test_the_log_of_claims_stays_bounded(simulate, engine):
    def logged():
        with engine.connect() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM deadpool_claims").scalar()

    sim = simulate(Send().using(rate=Rate(1_000_000, per=timedelta(days=1))))
    for _ in range(20):
        add(engine, Message, account=1)
        sim.advance(seconds(1))
    assert logged() == 1
    sim.advance(timedelta(days=2))
    assert logged() == 0


@pytest.mark.parametrize("limit", [{"concurrency": AtMost(1)}, {"rate": Rate(1, per=seconds(10))}])
def test_tenants_take_turns_under_a_limit_on_the_whole_job(simulate, engine, limit):
    sim = simulate(job := Send(lasts=10).using(**limit))
    for account in (1, 2, 3):
        add(engine, Message, 30, account=account)
    sim.advance(seconds(119))
    assert Counter(account for account, _ in job.sent) == {1: 4, 2: 4, 3: 4}


def test_a_renamed_or_removed_job_leaves_a_shared_limit_whole(simulate, engine):
    class Removed(IntentJob[Task]):
        concurrency = AtMost(4, key="mail")

        def perform(self, task, run):
            pass

    job = Send(lasts=10).using(concurrency=Removed.concurrency)
    simulate(job.using(name="old"), Removed())
    Task.__table__.drop(engine)
    sim = simulate(job, metadata=Other.metadata)
    add(engine, Message, 12, account=1)
    sim.advance(seconds(20))
    assert Counter(at for _, at in job.sent) == {0: 4, 10: 4, 20: 4}


def test_a_poll_that_finds_a_few_held_rows_does_not_visit_every_idle_tenant(simulate, engine):
    def count(*_):
        statements.append(1)

    sim, statements = simulate(Send({0: Quota(at_most=0)})), []
    with engine.begin() as connection:
        connection.execute(insert(Message), [{"account": n, "job_due_at": START + n * DAY} for n in range(2000)])
    event.listen(Engine, "before_cursor_execute", count)
    try:
        sim.advance(seconds(0))
    finally:
        event.remove(Engine, "before_cursor_execute", count)
    assert 0 < len(statements) < 30
