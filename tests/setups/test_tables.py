"""Intent tables as applications really declare and fill them."""

import asyncio
import enum
import time
import uuid
from dataclasses import dataclass

import pytest
from sqlalchemy import (
    BINARY,
    JSON,
    DateTime,
    Enum,
    FetchedValue,
    ForeignKey,
    Integer,
    LargeBinary,
    String,
    TypeDecorator,
    Uuid,
    event,
    insert,
    make_url,
    select,
    text,
    update,
)
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from deadpool import AtMost, Daily, Intent, IntentJob, Quota, Rate
from tests.support.app import Effect, Message, Task, add, effects, rows, states
from tests.support.databases import with_driver
from tests.support.scripted import Each
from tests.support.waiting import DAY, HOUR, MINUTE, START, seconds, until

on_postgres = pytest.mark.parametrize("kind", ["postgres"], indirect=True)
with_and_without_a_limit = pytest.mark.parametrize("limit", [None, AtMost(1)], ids=["unlimited", "limited"])


def table(engine, **members):
    """An intent model on a base of its own, with its table created."""
    base = type("Base", (DeclarativeBase,), {})
    members = {"__tablename__": "things", "id": mapped_column(Integer, primary_key=True)} | members
    model = type("Thing", (Intent, base), members)
    base.metadata.create_all(engine)
    return model


def job_for(model, work=lambda row, run: None, **members):
    class Work(IntentJob[model]):
        def perform(self, row, run):
            work(row, run)

    return type("Work", (Work,), members)()


def by_month(engine):
    return table(
        engine,
        month=mapped_column(Integer, primary_key=True, autoincrement=False, sort_order=-1),
        id=mapped_column(Integer, primary_key=True, autoincrement=False),
        __mapper_args__={"primary_key": ["id"]},
    )


def fill(engine, model, values):
    with engine.begin() as connection:
        connection.execute(insert(model), values)


@pytest.mark.parametrize("policy", [{}, {"concurrency": AtMost(2)}])
def test_the_mappers_key_names_a_row_when_the_tables_key_has_more_columns(make_pool, engine, policy):
    model, seen = by_month(engine), []
    fill(engine, model, [{"month": 1, "id": id, "job_state": "done" if id > 3 else "pending"} for id in range(1, 11)])
    pool = make_pool(job := job_for(model, lambda row, run: seen.append(run.id)).using(**policy))
    pool.cancel(job, "3")
    pool.drain()
    assert (sorted(seen), states(engine, model)) == ([1, 2], {"done": 9, "cancelled": 1})
    assert {row.job_version for row in rows(engine, model)[3:]} == {0}


@pytest.mark.parametrize("twin", [{"job_state": "done", "job_version": 0}, {"job_state": "done", "job_version": 2}])
def test_rows_that_share_a_key_are_left_untouched_and_named(make_pool, engine, twin):
    model = by_month(engine)
    fill(
        engine, model, [{"month": 1, "id": 7, **twin}, {"month": 2, "id": 7, "job_state": "pending", "job_version": 0}]
    )
    with make_pool(job := job_for(model, lambda row, run: pytest.fail("it ran"))) as pool:
        until(lambda: any("several rows of things have the id 7" in each for each in pool.health().problems))
        with pytest.raises(RuntimeError, match="several rows"):
            pool.cancel(job, 7)
    assert states(engine, model) == {"done": 1, "pending": 1}


def test_a_write_that_matches_more_rows_than_it_named_is_rolled_back(make_pool, engine):
    model = by_month(engine)
    fill(
        engine,
        model,
        [
            {"month": 1, "id": 7, "job_state": "done", "job_finished_at": None},
            {"month": 2, "id": 7, "job_state": "failed", "job_finished_at": START.replace(year=2020)},
        ],
    )
    with pytest.raises(RuntimeError, match="several rows"):
        make_pool(job := job_for(model)).retry_failed(job)
    assert states(engine, model) == {"done": 1, "failed": 1}


@dataclass(frozen=True)
class Reference:
    """A value with no order."""

    number: int

    def __str__(self):
        return str(self.number)


def converting(stored, write, read):
    members = {
        "impl": stored,
        "cache_ok": True,
        "process_bind_param": lambda self, value, dialect: None if value is None else write(value),
        "process_result_value": lambda self, value, dialect: None if value is None else read(value),
    }
    return type("Converting", (TypeDecorator,), members)()


Plan = enum.Enum("Plan", "FREE PAID STAFF")
UUIDS = [uuid.UUID(int=2**127 + n) for n in (1, 2, 3)]
TYPES = {
    "uuid as text": (lambda: Uuid(native_uuid=False), UUIDS),
    "uuid given as str": (lambda: Uuid(as_uuid=False), list(map(str, UUIDS))),
    "uuid as hex": (lambda: converting(String(32), lambda value: value.hex, uuid.UUID), UUIDS),
    "uuid as bytes": (
        lambda: converting(
            LargeBinary().with_variant(BINARY(16), "mysql"),
            lambda value: value.bytes,
            lambda raw: uuid.UUID(bytes=bytes(raw)),
        ),
        UUIDS,
    ),
    "prefixed": (
        lambda: converting(Integer, lambda value: int(value[4:]), "inv_{}".format),
        ["inv_1", "inv_2", "inv_3"],
    ),
    "shifted": (lambda: converting(Integer, lambda value: value - 1, lambda value: value + 1), [2, 3, 4]),
    "object": (lambda: converting(Integer, lambda value: value.number, Reference), list(map(Reference, (1, 2, 3)))),
    "enum": (lambda: Enum(Plan), list(Plan)),
}


@pytest.mark.parametrize("name", TYPES)
def test_a_tenant_of_a_type_that_converts_its_values(simulate, engine, name):
    def quota(self, tenant, session):
        asked.add(tenant)
        return Quota(rate=Rate(5, per=HOUR), at_most=2)

    (make_type, tenants), asked = TYPES[name], set()
    model = table(engine, account=mapped_column(make_type()), __tenant__="account")
    sim = simulate(job_for(model, quota=quota))
    fill(engine, model, [{"account": tenant} for tenant in [*tenants, None] * 7])
    sim.advance(MINUTE)
    assert (states(engine, model), asked) == ({"done": 20, "pending": 8}, {*tenants, None})


def test_a_tenant_whose_stored_value_its_type_would_not_write(simulate, engine):
    model = table(engine, account=mapped_column(converting(String(9), str.lower, str)), __tenant__="account")
    sim = simulate(job_for(model))
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO things (account) VALUES ('ACME'), ('other')"))
    sim.advance(MINUTE)
    assert states(engine, model) == {"done": 2}


@pytest.mark.parametrize("name", [name for name in TYPES if name != "enum"])
def test_a_key_of_a_type_that_converts_its_values(make_pool, engine, name):
    (make_type, keys), seen = TYPES[name], []
    model = table(engine, id=mapped_column(make_type(), primary_key=True, autoincrement=False))
    fill(engine, model, [{"id": key, "job_due_at": START.replace(year=2020)} for key in keys])
    pool = make_pool(job := job_for(model, lambda row, run: seen.append((row.id, run.id))))
    pool.cancel(job, str(keys[0]))
    pool.drain()
    assert set(seen) == {(key, key) for key in keys[1:]} and len(pool.occurrences(job)) == 3
    for spell in (lambda key: key, str, lambda key: f" {key}\n"):
        found = [pool.get(job, spell(key)) for key in keys]
        assert [(row.id, row.state) for row in found] == list(zip(keys, ["cancelled", "done", "done"], strict=True))
    for unknown in (99, "x", "1x", uuid.uuid4(), 2**70, None):
        with pytest.raises(LookupError):
            pool.get(job, unknown)


ANCIENT = {
    "sqlite": ["0000-00-00 00:00:00.000000", "0001-01-01 00:00:00.000000", "0001-01-01T00:00:00Z"],
    "postgres": ["-infinity", "0001-01-01 00:00Z", "0044-03-15 BC"],
    "mysql": ["0000-00-00", "0001-01-01", "2020-00-00"],
}


@pytest.mark.parametrize("model", [Task, Message])
@pytest.mark.parametrize("recurs", [False, True])
def test_a_row_that_is_due_at_the_dawn_of_time_runs(make_pool, make_engine, engine, kind, model, recurs):
    theirs = make_engine(connect_args={"options": "-c timezone=America/Los_Angeles"} if kind == "postgres" else {})
    with engine.begin() as connection:
        if kind == "mysql":  # MySQL's default mode refuses such dates, and MariaDB's does not.
            connection.execute(text("SET SESSION sql_mode = ''"))
        for due_at in [*ANCIENT[kind], "9999-12-31 23:59:59.999999"]:
            connection.execute(text(f"INSERT INTO {model.__tablename__} (job_due_at) VALUES ('{due_at}')"))
    add(engine, model, 5)
    job = job_for(model, **({"recurrence": lambda self, row: None} if recurs else {}))
    pool = make_pool(job, database=theirs)
    in_tokyo = make_pool(job.using(repeat=Daily("09:00", tz="Asia/Tokyo")), database=theirs)
    if kind != "sqlite":  # There, a worker must first rewrite the other spellings.
        assert len(in_tokyo.occurrences(job)) == pool.status()[0].pending == 9
    pool.drain()
    assert (states(engine, model), in_tokyo.get(job, 4).scheduled_for.year) == ({"done": 8, "pending": 1}, 9999)


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_on_sqlite_a_day_that_does_not_exist_fails_its_row_alone(make_pool, engine):
    with engine.begin() as connection:
        for day in ("2020-02-30", "2020-13-01", "2020-02-28"):
            connection.execute(text(f"INSERT INTO tasks (job_due_at) VALUES ('{day} 00:00:00.000000')"))
    make_pool(Each()).drain()
    assert [row.job_state for row in rows(engine, Task)] == ["failed", "failed", "done"]


@on_postgres
@with_and_without_a_limit
def test_a_value_that_the_driver_cannot_read_fails_its_row_alone(make_pool, url, engine, limit):
    model = table(engine, expires_at=mapped_column(DateTime))

    class Batches(IntentJob[model]):
        concurrency = limit

        def perform_batch(self, batch, run): ...

    with engine.begin() as connection:
        connection.execute(text("INSERT INTO things (expires_at) VALUES ('infinity'), (NULL)"))
    make_pool(Batches(), database=with_driver(url, "psycopg")).drain()  # psycopg2 reads it as the latest time.
    with engine.connect() as connection:
        left = connection.execute(select(model.job_state, model.job_attempts).order_by(model.id)).all()
    assert left == [("failed", 1), ("done", 1)]


@on_postgres
@with_and_without_a_limit
def test_a_value_that_the_server_cannot_send_fails_its_row_alone(make_pool, url, engine, limit):
    model = table(engine, price=mapped_column(String(10)))
    fill(engine, model, [{"price": "5 €"}, {"price": "5 £"}])
    latin1 = make_url(url).update_query_dict({"client_encoding": "latin1"})
    make_pool(job_for(model, concurrency=limit), database=latin1).drain()
    assert [(row.job_state, row.job_attempts) for row in rows(engine, model)] == [("failed", 1), ("done", 1)]


@on_postgres
@with_and_without_a_limit
@pytest.mark.parametrize("trigger_is_on", ["things", "partition_of_things"])
def test_a_job_sees_what_a_trigger_writes_after_the_claim(make_pool, engine, limit, trigger_is_on):
    options = {} if trigger_is_on == "things" else {"postgresql_partition_by": "RANGE (id)"}
    model, seen = table(engine, starts=mapped_column(Integer), __table_args__=options), []
    with engine.begin() as connection:
        if options:
            connection.exec_driver_sql("CREATE TABLE partition_of_things PARTITION OF things DEFAULT")
        connection.exec_driver_sql(f"""
            CREATE FUNCTION count_start() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN UPDATE things SET starts = starts + 1 WHERE id = new.id; RETURN NULL; END $$;
            CREATE TRIGGER count_start AFTER UPDATE OF job_state ON {trigger_is_on}
                FOR EACH ROW WHEN (new.job_state = 'running') EXECUTE FUNCTION count_start()
        """)
    fill(engine, model, [{"starts": 0}] * 3)
    make_pool(job_for(model, lambda row, run: seen.append(row.starts), concurrency=limit)).drain()
    assert seen == [1, 1, 1]


@with_and_without_a_limit
def test_a_type_of_the_applications_reads_its_value_only_once_the_claim_has_committed(make_pool, engine, limit):
    class Decrypted(TypeDecorator):
        """It might call a key server, while other workers wait for the claim's locks."""

        impl, cache_ok = String(20), True

        def process_result_value(self, value, dialect):
            with engine.connect() as connection:
                seen.add(connection.scalar(select(model.job_state)))

    model, seen = table(engine, secret=mapped_column(Decrypted)), set()

    class Batches(IntentJob[model]):
        concurrency = limit

        def perform_batch(self, batch, run): ...

    with engine.begin() as connection:
        connection.execute(insert(model), {"secret": "sealed"})
    make_pool(Batches()).drain()
    assert seen == {"running"}


@on_postgres
def test_a_large_batch_size_does_not_raise_the_bound_on_rows_loaded_ahead(simulate, engine):
    class Noted(TypeDecorator):
        impl, cache_ok = Integer, True

        def process_result_value(self, value, dialect):
            loaded.add(value)

    model, loaded, ahead = table(engine, number=mapped_column(Noted)), set(), []
    fill(engine, model, [{"number": each, "job_due_at": START} for each in range(2500)])
    simulate(job_for(model, lambda row, run: ahead.append(len(loaded) - len(ahead)), batch_size=2000)).advance(MINUTE)
    assert len(ahead) == 2500 and 100 < max(ahead) <= 1500


@pytest.fixture
def as_another_role(url, engine, make_pool):
    """The URL for a role that may use every table, and to which row-level security applies."""
    role = make_url(url).database
    make_pool().migrate()
    with engine.begin() as connection:
        connection.execute(text(f"CREATE ROLE {role} LOGIN PASSWORD 'x'; ALTER TABLE tasks ENABLE ROW LEVEL SECURITY"))
        for objects in ("TABLES", "SEQUENCES"):
            connection.execute(text(f"GRANT ALL ON ALL {objects} IN SCHEMA public TO {role}"))
        connection.execute(text("CREATE POLICY own ON tasks USING (note = current_setting('app.note', true))"))
    yield make_url(url).set(username=role, password="x")
    with engine.begin() as connection:
        connection.execute(text(f"DROP OWNED BY {role}; DROP ROLE {role}"))


@on_postgres
def test_rows_that_row_level_security_hides_are_named_by_the_log_and_by_health(
    make_pool, engine, as_another_role, caplog
):
    add(engine, Task, note="hidden")
    engine.dispose()  # The server counts a connection's rows when it ends, if not before.
    with make_pool(Each(), database=as_another_role) as pool:
        (problem,) = until(lambda: pool.health().problems)
    assert "hides every row of tasks" in problem and "BYPASSRLS" in problem
    assert ["row-level security" in each for each in caplog.messages] == [True]


@on_postgres
def test_a_policy_that_shows_the_worker_every_row_is_no_problem(make_pool, engine, as_another_role, caplog):
    with engine.begin() as connection:
        connection.execute(text(f"CREATE POLICY worker ON tasks TO {as_another_role.username} USING (true)"))
    add(engine, Task)
    (pool := make_pool(Each(), database=as_another_role)).drain()
    assert (states(engine, Task), pool.health().ok, caplog.messages) == ({"done": 1}, True, [])


@on_postgres
def test_a_session_that_cannot_see_its_row_fails_it_once_and_commits_nothing(make_pool, engine, as_another_role):
    def change_role(task, run):
        run.session.execute(insert(Effect).values(what="never"))
        run.session.execute(text(f"SET LOCAL ROLE {as_another_role.username}"))

    add(engine, Task)
    make_pool(job := Each(change_role)).drain()
    (row,) = rows(engine, Task)
    assert (row.job_state, job.seen, effects(engine)) == ("failed", [1], []) and "row-level security" in row.job_error


class Post(DeclarativeBase):
    pass


class Owner(Post):
    __tablename__ = "owners"
    id: Mapped[int] = mapped_column(primary_key=True)


class Item(Intent, Post):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str] = mapped_column(String(9))
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "item", "with_polymorphic": "*"}


class Letter(Item):
    owner_id: Mapped[int | None] = mapped_column(ForeignKey("owners.id"))
    owner = relationship(Owner, lazy="joined")
    __mapper_args__ = {"polymorphic_identity": "letter"}


def test_a_parent_that_a_subclass_loads_eagerly_is_not_shared_between_attempts(simulate, engine):
    sim = simulate(job_for(Item, lambda letter, run: run.sleep(0.001)).using(recoveries=0))
    with sim.session() as session, session.begin():
        owner = Owner()
        session.add_all(Letter(owner=owner) for _ in range(30))
    sim.advance(MINUTE)
    assert states(engine, Item) == {"done": 30}


BUMP = {
    "sqlite": ["CREATE TRIGGER bump AFTER UPDATE ON things BEGIN UPDATE things SET v = v + 1 WHERE id = new.id; END"],
    "mysql": ["CREATE TRIGGER bump BEFORE UPDATE ON things FOR EACH ROW SET new.v = old.v + 1"],
    "postgres": [
        "CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN new.v = old.v + 1; RETURN new; END $$",
        "CREATE TRIGGER bump BEFORE UPDATE ON things FOR EACH ROW EXECUTE FUNCTION bump()",
    ],
}


@pytest.fixture
def versioned(engine, kind):
    version = mapped_column(Integer, server_default="0", server_onupdate=FetchedValue())
    options = {"version_id_col": version, "version_id_generator": False}
    # RETURNING would give SQLite's version from before the trigger.
    members = {"__mapper_args__": options, "__table_args__": {"implicit_returning": kind != "sqlite"}}
    members["data"] = mapped_column(MutableDict.as_mutable(JSON()))
    model = table(engine, n=mapped_column(Integer, default=0), v=version, **members)
    with engine.begin() as connection:
        for statement in BUMP[kind]:
            connection.execute(text(statement))
    return model


def test_renewals_and_checkpoints_are_no_edit_to_a_version_that_a_trigger_keeps(simulate, engine, versioned):
    def work(row, run):
        for _ in range(2):
            run.sleep(100)
            row.n += 1
            run.checkpoint()
        row.n += 1

    sim = simulate(job_for(versioned, work))
    fill(engine, versioned, [{"n": 0}])
    sim.advance(HOUR)
    assert [(row.job_state, row.job_attempts, row.n) for row in rows(engine, versioned)] == [("done", 1, 3)]


def test_the_applications_own_edit_still_conflicts_with_that_version(simulate, engine, versioned):
    sim = simulate(job_for(versioned, lambda row, run: (run.sleep(100), setattr(row, "n", 1))), raise_errors=False)
    fill(engine, versioned, [{"n": 0}])
    sim.advance(MINUTE)
    with engine.begin() as connection:
        connection.execute(update(versioned.__table__).values(n=50))
    sim.advance(HOUR)
    (row,) = rows(engine, versioned)
    assert (row.job_state, row.n, row.job_error[:14]) == ("failed", 50, "StaleDataError")


def test_so_does_an_edit_to_a_value_that_the_job_changes_in_place(simulate, engine, versioned):
    def work(row, run):
        run.sleep(100)
        row.data["job"] = 1

    sim = simulate(job_for(versioned, work), raise_errors=False)
    fill(engine, versioned, [{"data": {}}])
    sim.advance(MINUTE)
    with engine.begin() as connection:
        connection.execute(update(versioned.__table__).values(data={"user": 1}))
    sim.advance(HOUR)
    assert [(row.job_state, row.data) for row in rows(engine, versioned)] == [("failed", {"user": 1})]


def test_an_async_jobs_row_that_has_waited_for_a_busy_loop_is_read_again(make_pool, engine):
    class Reads(IntentJob[Task]):
        async def perform(self, task, run):
            seen.append(task.note)

    def edit_and_keep_the_loop_busy():
        with engine.begin() as connection:
            connection.execute(update(Task).values(note="edited"))
        time.sleep(0.1)

    def after_first_read(task, context):
        if task.note is None:
            loop.call_soon_threadsafe(edit_and_keep_the_loop_busy)

    async def serve():
        async with pool:
            await asyncio.to_thread(pool.drain)

    seen, pool = [], make_pool(Reads())
    add(engine, Task)
    event.listen(Task, "load", after_first_read)
    try:
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            runner.run(serve())
    finally:
        event.remove(Task, "load", after_first_read)
    assert seen == ["edited"]


def test_a_job_gets_its_row_as_it_was_at_most_50_ms_before(simulate, engine):
    def work(task, run):
        ages.append(run.now() - read_at[task.id])
        run.sleep(0.002 if task.id < 150 else 0.03)

    def note_read(task, context):
        read_at[task.id] = sim.now

    ages, read_at, sim = [], {}, simulate(Each(work))
    add(engine, Task, 300)
    event.listen(Task, "load", note_read)
    try:
        sim.advance(DAY)
    finally:
        event.remove(Task, "load", note_read)
    assert len(ages) == 300 and seconds(0) < max(ages) <= seconds(0.05)


def test_when_reads_are_slow_the_attempts_that_wait_share_one(make_pool, engine):
    def slow_down(task, context):
        if context not in reads:
            reads.add(context)
            time.sleep(0.06)  # Longer than a row stays fresh, as on an overloaded server.

    reads, pool = set(), make_pool(Each(lambda task, run: None), threads=50)
    add(engine, Task, 300)
    event.listen(Task, "load", slow_down)
    try:
        pool.drain()
    finally:
        event.remove(Task, "load", slow_down)
    assert states(engine, Task) == {"done": 300} and len(reads) < 100
