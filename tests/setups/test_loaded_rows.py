"""A job's row is what the application's own query would give, whether it was read alone, ahead or by the claim."""

import enum
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from types import new_class

import pytest
from sqlalchemy import JSON, Enum, ForeignKey, Integer, Numeric, String, TypeDecorator, event, insert, inspect, select
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    composite,
    mapped_column,
    object_session,
    reconstructor,
    relationship,
    with_loader_criteria,
)

from deadpool import AtMost, Intent, IntentJob
from tests.support.waiting import DAY, START, seconds

ROWS = 60


class Post(DeclarativeBase):
    type_annotation_map = {str: String(40), Decimal: Numeric(8, 2)}


@dataclass
class Size:
    width: int
    height: int


class Depot(Post):
    __tablename__ = "depots"
    id: Mapped[int] = mapped_column(primary_key=True)


class Parcel(Intent, Post):
    __tablename__ = "parcels"
    label: Mapped[str] = mapped_column("the label", default="fragile")
    number: Mapped[int] = mapped_column("id", primary_key=True)
    price: Mapped[Decimal] = mapped_column(default=Decimal("1.50"))
    sent_at: Mapped[datetime] = mapped_column(default=datetime(2020, 1, 2, tzinfo=UTC))
    note: Mapped[str] = mapped_column(default="read when asked for", deferred=True)
    depot_id: Mapped[int] = mapped_column(ForeignKey("depots.id"), default=1)
    depot: Mapped[Depot] = relationship()


class Letter(Intent, Post):
    __tablename__ = "letters"
    id: Mapped[int] = mapped_column(primary_key=True)

    @reconstructor
    def open(self):
        self.is_open = True


class Card(Intent, Post):
    __tablename__ = "cards"
    id: Mapped[int] = mapped_column(primary_key=True)
    words: Mapped[dict] = mapped_column(MutableDict.as_mutable(JSON), default={})


class Box(Intent, Post):
    __tablename__ = "boxes"
    id: Mapped[int] = mapped_column(primary_key=True)
    size: Mapped[Size] = composite(mapped_column("width", default=2), mapped_column("height", default=3))


class Item(Intent, Post):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    sort: Mapped[str]
    __mapper_args__ = {"polymorphic_on": "sort", "polymorphic_identity": "item"}


class Gift(Item):
    __mapper_args__ = {"polymorphic_identity": "gift"}


class Shipment(Post):
    __tablename__ = "shipments"
    id: Mapped[int] = mapped_column(primary_key=True)


class Pallet(Intent, Shipment):
    __tablename__ = "pallets"
    id: Mapped[int] = mapped_column("shipment_id", ForeignKey("shipments.id"), primary_key=True)


State = enum.Enum("State", ["pending", "running", "done"])


class Telegram(Intent, Post):
    __tablename__ = "telegrams"
    id: Mapped[int] = mapped_column(primary_key=True)
    job_state = mapped_column(Enum(State, native_enum=False, length=16), nullable=False, server_default="pending")


class WhenRead(TypeDecorator):
    impl, cache_ok, simulation = Integer, True, None

    def process_result_value(self, value, dialect):
        return WhenRead.simulation.now


class Reading(Intent, Post):
    __tablename__ = "readings"
    id: Mapped[int] = mapped_column(primary_key=True)
    read_at = mapped_column(WhenRead)


@pytest.fixture(params=[None, AtMost(ROWS)], ids=["unlimited", "limited"])
def limit(request):
    """A job with a limit is claimed in several statements, and one without may be claimed in one."""
    return request.param


@pytest.fixture(params=["perform", "perform_batch"])
def look_at_rows(request, make_pool, engine, limit):
    """Drains a table, and gives what a function has made of each row."""

    def drain(model, look):
        def perform(self, row, run):
            seen.append(look(row))

        def perform_batch(self, batch, run):
            seen.extend(map(look, batch))

        seen, method = [], {request.param: perform if request.param == "perform" else perform_batch}
        job = new_class("Look", (IntentJob[model],), exec_body=lambda body: body.update(method, concurrency=limit))
        with Session(engine) as session, session.begin():
            session.add_all((Gift if model is Item else model)() for _ in range(ROWS))
        pool = make_pool(job(), threads=1)
        pool.drain()
        assert len(pool.occurrences("Look", state="done", limit=ROWS)) == ROWS
        return seen

    Post.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(insert(Depot), {"id": 1})
    return drain


@pytest.fixture
def listen_to_sessions():
    def listen(name, listener):
        event.listen(Session, name, listener)
        listeners.append((name, listener))

    listeners = []
    yield listen
    for name, listener in listeners:
        event.remove(Session, name, listener)


def described(row):
    state = inspect(row)
    values = {key: (type(value), value) for key, value in state.dict.items() if not key.startswith("_")}
    return values, state.key, state.unloaded, state.expired_attributes, state.persistent, state.modified


def test_it_has_the_same_attributes_and_identity(look_at_rows, engine):
    pairs = []

    def compare(parcel):
        with Session(engine) as session:
            pairs.append((described(parcel), described(session.get(Parcel, parcel.number))))

    look_at_rows(Parcel, compare)
    assert [ours for ours, _ in pairs] == [theirs for _, theirs in pairs]


def test_its_session_knows_it_and_loads_the_rest(look_at_rows):
    def look(parcel):
        if parcel.number % 10:  # Most attempts stay quick, so that rows go on being read ahead.
            return None
        return object_session(parcel).get(Parcel, parcel.number) is parcel, parcel.note, parcel.depot.id

    assert list(filter(None, look_at_rows(Parcel, look))) == [(True, "read when asked for", 1)] * (ROWS // 10)


def test_it_is_detached_afterwards_and_can_be_used_in_another_session(look_at_rows, engine):
    parcels = look_at_rows(Parcel, lambda parcel: parcel)
    assert all(inspect(each).detached for each in parcels)
    with Session(engine) as session, session.begin():
        for each in parcels:
            each.label = "kept"
            session.add(each)
    with engine.connect() as connection:
        assert set(connection.scalars(select(Parcel.label))) == {"kept"}


@pytest.mark.parametrize(
    ("model", "look", "expected"),
    [
        (Letter, lambda letter: letter.is_open, True),
        (Card, lambda card: type(card.words), MutableDict),
        (Box, lambda box: vars(box).get("size"), Size(2, 3)),
        (Item, type, Gift),
        (Pallet, type, Pallet),
        (Telegram, lambda telegram: telegram.job_state, State.running),
    ],
    ids=["reconstructor", "mutable", "composite", "subclass", "joined table", "own type"],
)
def test_what_the_model_adds_on_loading_is_there(look_at_rows, model, look, expected):
    assert look_at_rows(model, look) == [expected] * ROWS


def test_a_listener_on_all_sessions_hears_that_it_is_loaded(look_at_rows, listen_to_sessions):
    listen_to_sessions("loaded_as_persistent", lambda session, row: vars(row).update(was_heard_of=True))
    assert look_at_rows(Parcel, lambda parcel: parcel.was_heard_of) == [True] * ROWS


def test_criteria_that_a_listener_adds_to_queries_reach_its_lazy_loads(look_at_rows, listen_to_sessions):
    def hide_depots(state):
        if state.is_select and not state.is_relationship_load:
            state.statement = state.statement.options(with_loader_criteria(Depot, Depot.id == 0))

    listen_to_sessions("do_orm_execute", hide_depots)
    assert look_at_rows(Parcel, lambda parcel: None if parcel.number % 10 else parcel.depot) == [None] * ROWS


def test_a_listener_hears_that_it_is_detached_after_its_attempt(look_at_rows, listen_to_sessions):
    listen_to_sessions("persistent_to_detached", lambda session, row: vars(row).update(is_in_use=False))

    def look(parcel):
        parcel.is_in_use = True
        return parcel

    assert [each.is_in_use for each in look_at_rows(Parcel, look)] == [False] * ROWS


def test_a_row_that_no_query_has_built_was_also_read_at_most_50_ms_before(simulate, engine, monkeypatch):
    class Read(IntentJob[Reading]):
        def perform(self, reading, run):
            ages.append(run.now() - reading.read_at)
            run.sleep(0.002 if reading.id < 150 else 0.03)

    Post.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(insert(Reading), [{"job_due_at": START}] * 300)
    ages, sim = [], simulate(Read())
    monkeypatch.setattr(WhenRead, "simulation", sim)
    sim.advance(DAY)
    assert len(ages) == 300 and seconds(0) < max(ages) <= seconds(0.05)
