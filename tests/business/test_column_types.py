"""Streams, holds, reruns and stages on columns that are neither plain integers nor plain text."""

import enum
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

import pytest
from sqlalchemy import VARBINARY, BigInteger, Enum, Integer, LargeBinary, Numeric, String, TypeDecorator, Uuid, delete
from sqlalchemy.dialects.postgresql import CITEXT
from sqlalchemy.orm import DeclarativeBase, mapped_column

from deadpool import CatchUp, Deadpool, Every, Intent, IntentJob, PolicyError, Quota, Stage
from tests.business.shop import Invoice, Step, add_rows
from tests.support.app import effects, states
from tests.support.waiting import HOUR, MINUTE, START


class Phase(enum.Enum):
    RENDER, MAIL = "render", "mail"


@dataclass(frozen=True)
class Reference:
    number: int


class ReferenceType(TypeDecorator):
    impl, cache_ok = Integer, True

    def process_bind_param(self, value, dialect):
        return value and value.number

    def process_result_value(self, value, dialect):
        return value and Reference(value)


def job_on(id_type=Integer, key_type=Integer, then=None, **settings):
    """A job on a table of its own, which has the columns `id` and `key`."""

    class Base(DeclarativeBase):
        pass

    columns = {"id": mapped_column(id_type, primary_key=True, autoincrement=False), "key": mapped_column(key_type)}
    Row = type("Row", (Intent, Base), {"__tablename__": "typed", **columns, **settings})

    class Work(IntentJob[Row]):
        model, seen = Row, []

        def perform(self, row, run):
            self.seen.append(row.id)
            if then:
                run.next_stage(then)

    return Work()


def create(engine, job, *rows):
    job.model.metadata.create_all(engine)
    add_rows(engine, job.model, *({"id": id, "key": key} for id, key in rows))


@pytest.mark.parametrize(
    ("type_", "first", "second"),
    [
        (Uuid(as_uuid=False), str(UUID(int=10)), str(UUID(int=11))),
        (Enum(Phase), Phase.RENDER, Phase.MAIL),
        (BigInteger, 0, -(2**62)),
    ],
    ids=["uuid", "enum", "huge"],
)
def test_a_stream_may_be_of_any_type(simulate, engine, type_, first, second):
    create(engine, job := job_on(key_type=type_, __stream__="key"), (1, first), (2, first), (3, second))
    simulate(job).advance(MINUTE)
    assert (sorted(job.seen), job.seen[-1]) == ([1, 2, 3], 2)


def test_streams_move_on_though_their_ids_cannot_be_compared(simulate, engine):
    create(engine, job := job_on(ReferenceType, __stream__="key"), *((Reference(n), n % 2) for n in range(1, 7)))
    simulate(job).advance(MINUTE)
    assert [each.number for each in sorted(job.seen, key=lambda each: each.number % 2)] == [2, 4, 6, 1, 3, 5]


unusual_ids = pytest.mark.parametrize(
    ("type_", "id"),
    [
        (LargeBinary().with_variant(VARBINARY(16), "mysql", "mariadb"), b"\xff\x00"),
        (ReferenceType, Reference(7)),
        (Uuid(native_uuid=False), UUID(int=10)),
    ],
    ids=["bytes", "object", "uuid"],
)


@unusual_ids
def test_the_records_of_failed_instants_find_their_row_whatever_the_ids_text(simulate, engine, type_, id):
    class Recurring(type(job_on(type_))):
        misfire = CatchUp(5)

        def recurrence(self, row):
            return Every(HOUR)

        def perform(self, row, run):
            self.seen.append(1 / (run.attempt > 1))

    sim = simulate(job := Recurring(), start=START + MINUTE, raise_errors=False)
    create(engine, job, (id, None))
    sim.advance(2 * HOUR)
    assert [each.id for each in sim.pool.occurrences(job, state="failed")] == [id, id]
    assert sim.pool.retry_failed(job) == 2
    sim.advance(2 * HOUR)
    with engine.begin() as connection:
        connection.execute(delete(job.model))
    newer, older = sim.pool.occurrences(job, state="failed")
    assert (job.seen, sim.pool.occurrences(job, state="failed", before=newer)) == ([1, 1], [older])


@unusual_ids
def test_a_rerun_finds_its_row_whatever_the_ids_text(simulate, engine, type_, id):
    create(engine, job := job_on(type_), (id, None))
    (sim := simulate(job)).advance(MINUTE)
    sim.pool.rerun(job, id)
    sim.advance(MINUTE)
    with sim.session() as session, session.begin():
        sim.pool.rerun(job, id, session=session)
    sim.advance(MINUTE)
    assert job.seen == [id] * 3


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("type_", "id"), [(String(300), "x" * 256), (ReferenceType, "7")], ids=["long", "unfit"])
def test_a_rerun_that_could_never_find_its_row_is_refused(simulate, engine, type_, id):
    sim = simulate(job := job_on(type_))
    with sim.session() as session, pytest.raises((LookupError, ValueError), match="id"):
        sim.pool.rerun(job, id, session=session)


@pytest.mark.filterwarnings("ignore:.*Decimal")
def test_a_decimal_tenant_is_held_however_its_number_is_written(simulate, engine):
    create(engine, job := job_on(key_type=Numeric(10, 2), __tenant__="key"), (1, Decimal(1)), (2, Decimal(2)))
    sim = simulate(job)
    sim.pool.pause_tenant(job, Decimal(1))
    sim.advance(MINUTE)
    assert job.seen == [2]
    sim.pool.resume_tenant(job, Decimal("1.0"))
    sim.advance(MINUTE)
    assert job.seen == [2, 1]


@pytest.mark.parametrize(
    ("type_", "value"),
    [(Enum(Phase), "render"), (Enum("a", "b"), "c"), (String(9), Phase.MAIL), (String(3), "mail"), (Integer, "1")],
)
def test_a_stage_that_its_column_cannot_hold_is_refused(type_, value):
    with pytest.raises(PolicyError, match=r"Row\.key cannot hold"):
        Deadpool("sqlite:///app.db", [job_on(key_type=type_, __stage__="key").using(stage=Stage(value))])


def test_so_is_such_a_next_stage(simulate, engine):
    job = job_on(key_type=Enum(Phase), then="mail", __stage__="key").using(stage=Stage(Phase.RENDER))
    create(engine, job, (1, Phase.RENDER))
    with pytest.raises(PolicyError, match=r"Row\.key cannot hold.*Phase\.MAIL"):
        simulate(job).advance(MINUTE)
    assert states(engine, job.model) == {"failed": 1}


def test_the_letter_case_of_a_stage_matters(simulate, shop):
    sim = simulate(Step("mail"))
    add_rows(shop, Invoice, {"stage": "Mail"}, {"stage": "mail"})
    sim.advance(MINUTE)
    assert effects(shop) == ["mail 2"]


@pytest.fixture(params=["collation", "citext"])
def caseless(request, engine, kind):
    """A type of text in which letter case does not matter to the database."""
    if request.param == "citext" and kind != "postgres":
        pytest.skip("only PostgreSQL has citext")
    if kind == "postgres":
        with engine.begin() as connection:
            options = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
            connection.exec_driver_sql(f"CREATE COLLATION nocase ({options}); CREATE EXTENSION citext")
    return CITEXT() if request.param == "citext" else String(9, collation=None if kind == "mysql" else "nocase")


def test_tenants_keep_their_quotas_beside_others_that_differ_only_in_case(simulate, engine, caseless):
    job, running, most = job_on(key_type=caseless, __tenant__="key"), Counter(), Counter()

    class Limited(type(job)):
        def quota(self, tenant, session):
            return Quota(at_most=1)

        def perform(self, row, run):
            running[row.key] += 1
            most[row.key] = max(most[row.key], running[row.key])
            run.sleep(60 * row.id)
            running[row.key] -= 1

    create(engine, job, *enumerate("AaAAaAaa", 1))
    simulate(Limited()).advance(HOUR)
    assert (most, states(engine, job.model)) == ({"A": 1, "a": 1}, {"done": 8})


def test_all_tenants_are_served_if_only_the_database_knows_that_case_does_not_matter(simulate, engine, caseless):
    create(engine, job_on(key_type=caseless, __tenant__="key"), *enumerate("AaAAaAaa", 1))
    simulate(job := job_on(key_type=String(9), __tenant__="key")).advance(MINUTE)
    assert sorted(job.seen) == [*range(1, 9)]


def test_streams_keep_their_order_beside_others_that_differ_only_in_case(simulate, engine, caseless):
    job = job_on(key_type=caseless, __stream__="key")
    ended = []

    class Slow(type(job)):
        def perform(self, row, run):
            run.sleep(1800 if row.id == 1 else 60)
            ended.append(row.id)

    create(engine, job, (1, "A"))
    (sim := simulate(Slow())).advance(MINUTE)
    create(engine, job, (2, "a"), (3, "A"), (4, "b"), (5, "b"))
    sim.advance(HOUR)
    assert sorted(ended) == [1, 2, 3, 4, 5] and ended.index(1) < ended.index(3)
