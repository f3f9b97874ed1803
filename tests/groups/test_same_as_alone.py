"""What is stored, and which of the application's code runs where, is the same in a group as after a flush."""

import enum
import itertools
import threading
from contextlib import nullcontext
from contextvars import ContextVar
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from sqlalchemy import (
    JSON,
    ForeignKey,
    Numeric,
    String,
    TypeDecorator,
    create_engine,
    delete,
    event,
    func,
    make_url,
    select,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship, sessionmaker

from deadpool import Deadpool, Intent, IntentJob
from tests.groups.conftest import ROWS
from tests.support.app import Effect, Task, add, rows, states
from tests.support.databases import fresh_database
from tests.support.needs import available
from tests.support.scripted import Each

current_key = ContextVar("current_key")


class Keyed(TypeDecorator):
    impl, cache_ok = String(40), True

    def process_bind_param(self, value, dialect):
        return f"{current_key.get('no key')}:{value}"


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


def which_thread():
    return threading.current_thread().name


class Shop(DeclarativeBase):
    type_annotation_map = {str: String(40), dict: JSON, Decimal: Numeric(30, 12)}


class Values:
    colour: Mapped[Colour | None]
    amount: Mapped[Decimal | None]
    ratio: Mapped[float | None]
    sent: Mapped[bool | None]
    day: Mapped[date | None]
    time: Mapped[datetime | None]
    token: Mapped[UUID | None]
    data: Mapped[dict | None]
    secret: Mapped[str | None] = mapped_column("the secret", Keyed)


class Order(Values, Intent, Shop):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str | None]
    edited_on: Mapped[str | None] = mapped_column(onupdate=which_thread)
    edits: Mapped[int] = mapped_column(default=0, onupdate=text("edits + 1"))


class Receipt(Values, Shop):
    __tablename__ = "receipts"
    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    made_on: Mapped[str] = mapped_column(default=which_thread)
    kind: Mapped[str] = mapped_column(default="plain")
    upper: Mapped[str] = mapped_column(default=func.upper("by sql"))
    by_server: Mapped[str] = mapped_column(server_default="by the server")
    lines = relationship("Line")


class Line(Shop):
    __tablename__ = "receipt_lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    receipt_id: Mapped[UUID] = mapped_column(ForeignKey("receipts.id"))


class Slug(Shop):
    __tablename__ = "slugs"
    id: Mapped[int] = mapped_column(primary_key=True)
    slug: Mapped[str] = mapped_column(default=lambda context: f"s{context.get_current_parameters()['id']}")


class Versioned(Intent, Shop):
    __tablename__ = "versioned"
    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str | None]
    version: Mapped[int] = mapped_column(default=1)
    __mapper_args__ = {"version_id_col": version}


def values_for(number):
    """Many are equal to their neighbours', and yet stored differently."""
    return {
        "colour": (Colour.RED, Colour.BLUE, "RED")[number % 3],
        "amount": (Decimal("12345678.123456789012") + number, 0.5)[number % 7 == 0],
        "ratio": (None, number / 3)[number % 5 > 0],
        "sent": bool(number % 4),
        "day": date(2030, 1, number),
        "time": datetime(2030, 1, 1, tzinfo=UTC).astimezone(timezone(timedelta(hours=number % 3))),
        "token": UUID(int=number),
        "data": ({"n": [number]}, None)[number % 6 == 0],
        "secret": "it's 100% :text",
    }


def edit(order, run):
    if order.id % 8:
        for name, value in values_for(order.id).items():
            setattr(order, name, value)
    else:
        order.note = order.note


def edit_and_add(order, run):
    current_key.set(order.id)
    edit(order, run)
    receipt_id = UUID(int=order.id)
    run.session.add(Receipt(id=receipt_id, order_id=order.id, kind=None, **values_for(order.id)))
    run.session.add(Receipt(order_id=order.id, kind="second"))


def stored(engine):
    with engine.begin() as connection:
        orders = connection.execute(select(*(each for each in Order.__table__.c if "job_" not in each.name)))
        receipts = connection.execute(select(*Receipt.__table__.c[1:], Receipt.data.is_(None)))
        found = sorted(map(repr, itertools.chain(orders, receipts)))
        for model in (Receipt, Order):
            connection.execute(delete(model))
    return found


def add_orders(engine):
    with Session(engine) as session, session.begin():
        session.add_all(Order(id=id) for id in range(1, ROWS + 1))


class EachOrder(IntentJob[Order]):
    def __init__(self, work):
        self.work = work

    def perform(self, order, run):
        self.work(order, run)


class AllOrders(IntentJob[Order]):
    def perform_batch(self, batch, run):
        for order in batch:
            edit(order, run)


class Flushed:
    def around_attempt(self, run):
        return nullcontext()


@pytest.fixture(
    params=[
        ("sqlite", "pysqlite"),
        *(("postgres", each) for each in ("psycopg", "psycopg2")),
        *(("mysql", each) for each in ("pymysql", "mysqldb")),
    ],
    ids=lambda each: each[1],
)
def with_driver(request, tmp_path):
    kind, driver = request.param
    with fresh_database(available(kind), tmp_path) as url:
        engine = create_engine(make_url(url).set(drivername=f"{make_url(url).get_backend_name()}+{driver}"))
        Shop.metadata.create_all(engine)
        yield engine
        engine.dispose()


def drain(engine, job):
    add_orders(engine)
    with Deadpool(engine, [job], threads=ROWS) as pool:
        pool.drain()
    assert states(engine, Order) == {"done": ROWS}
    return stored(engine)


def test_types_defaults_and_onupdate_store_what_a_flush_does(with_driver, together):
    class Alone(Flushed, EachOrder): ...

    in_groups = drain(with_driver, EachOrder(together.perform(edit_and_add)))
    assert "deadpool-job" not in together.writes
    assert in_groups == drain(with_driver, Alone(edit_and_add)) and len(in_groups) == 3 * ROWS


def test_so_do_a_batchs_edits(with_driver):
    class Alone(Flushed, AllOrders): ...

    assert drain(with_driver, AllOrders()) == drain(with_driver, Alone())


@pytest.fixture
def shop(engine):
    Shop.metadata.create_all(engine)
    add_orders(engine)
    return engine


def test_a_value_is_stored_as_it_was_when_the_attempt_ended(make_pool, shop):
    def share(order, run):
        order.data = shared
        shared["id"] = order.id

    shared = {}
    make_pool(EachOrder(share), threads=1).drain()
    assert [order.data["id"] for order in rows(shop, Order)] == list(range(1, ROWS + 1))


def test_cascades_and_defaults_that_read_their_row_work(make_pool, shop):
    def work(order, run):
        run.session.add(Slug(id=order.id) if order.id % 2 else Receipt(order_id=order.id, lines=[Line(), Line()]))

    make_pool(EachOrder(work)).drain()
    assert ([each.slug for each in rows(shop, Slug)][:2], len(rows(shop, Line))) == (["s1", "s3"], ROWS)


def test_a_version_counter_is_raised_and_checked(make_pool, shop):
    class Edit(IntentJob[Versioned]):
        def perform(self, row, run):
            row.note = "edited"
            with shop.begin() as connection:
                connection.execute(text("UPDATE versioned SET version = 5 WHERE id = 2 AND id = :id"), {"id": row.id})

    add(shop, Versioned, 2)
    make_pool(Edit(), threads=1).drain()
    first, second = rows(shop, Versioned)
    assert (first.version, first.note, second.note) == (2, "edited", None) and "StaleDataError" in second.job_error


def test_an_object_that_the_job_keeps_gets_its_id(make_pool, engine):
    def keep(task, run):
        kept.append(Effect(what="kept"))
        run.session.add(kept[-1])

    kept = []
    add(engine, Task, 2)
    make_pool(Each(keep), threads=1).drain()
    assert [each.id for each in kept] == [1, 2]


def change_and_add(task, run):
    task.note = "changed"
    run.session.add(Effect(what="added"))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *(
            ("sessions", each)
            for each in ("before_flush", "after_flush", "after_begin", "before_commit", "after_commit")
        ),
        *(("engine", each) for each in ("begin", "commit", "checkout", "before_cursor_execute")),
        *((Effect, each) for each in ("before_insert", "after_insert")),
        *((Task, each) for each in ("before_update", "after_update")),
    ],
)
def test_each_attempt_calls_the_applications_listeners_on_its_own_thread(make_pool, engine, target, name):
    def listener(*_):
        heard.add((current_key.get(None), which_thread()))

    add(engine, Task, 3)
    heard, sessions = set(), sessionmaker()
    pool = make_pool(
        Each(lambda *both: (current_key.set(both[0].id), change_and_add(*both))), database=engine, sessions=sessions
    )
    pool.migrate()
    event.listen(target := {"sessions": sessions, "engine": engine}.get(target, target), name, listener)
    try:
        pool.drain()
    finally:
        event.remove(target, name, listener)
    if name == "checkout":  # The worker's own connections are made through the pool too.
        heard = {each for each in heard if each[0]}
    assert heard == {(id, "deadpool-job") for id in (1, 2, 3)}


def test_a_listener_that_the_job_adds_is_called(make_pool, engine):
    def listen(task, run):
        task.note = "changed"
        event.listen(run.session, "after_commit", lambda _: heard.append(states(engine, Task)))

    heard = []
    add(engine, Task)
    make_pool(Each(listen)).drain()
    assert heard == [{"done": 1}]


def test_sessions_with_no_listeners_join_groups(make_pool, engine, together):
    add(engine, Task, ROWS)
    make_pool(Each(together.perform(change_and_add)), database=engine, sessions=sessionmaker(), threads=ROWS).drain()
    assert together.wrote_in_groups


def test_an_attempt_with_around_attempt_commits_alone(make_pool, engine, together):
    class Enclosed(Flushed, Each):
        pass

    add(engine, Task, ROWS)
    make_pool(Enclosed(together.perform(change_and_add)), threads=ROWS).drain()
    assert together.wrote_alone


def test_with_no_recoveries_an_outcome_does_not_wait_for_a_group(make_pool, engine, together):
    add(engine, Task, ROWS)
    make_pool(Each(together.perform(change_and_add)).using(recoveries=0), threads=ROWS).drain()
    assert together.wrote_alone
