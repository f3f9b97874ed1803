"""The mixin in applications' models, and in their migrations."""

import re
from datetime import datetime

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.operations import Operations
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Column, Index, MetaData, String, Table, create_engine, inspect, text
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, Session, mapped_column

from deadpool import Daily, Intent, IntentJob, PolicyError, Stage
from deadpool.alembic import adopt, include_name
from tests.business.shop import Delivery, Entry, Invoice
from tests.support.app import Base, Message, rows, states
from tests.test_pool import Report

ENV = """
from alembic import context
from sqlalchemy import create_engine
from deadpool.alembic import include_name, render_item
from tests.support.app import Base

engine = create_engine(context.config.attributes["url"])
with engine.connect() as connection:
    context.configure(connection, target_metadata=Base.metadata, include_name=include_name, {})
    with context.begin_transaction():
        context.run_migrations()
engine.dispose()
"""


def generate(folder, url, options):
    """An Alembic project, with the revision that autogenerate writes for this empty database."""
    config = Config(folder / "alembic.ini")
    command.init(config, str(folder / "migrations"))
    (folder / "migrations/env.py").write_text(ENV.format(options))
    config = Config(folder / "alembic.ini", attributes={"url": url})
    command.revision(config, autogenerate=True)
    return config


def noting(model):
    class Noting(IntentJob[model]):
        def perform(self, row, run):
            row.note = "ran"

    return Noting()


@pytest.mark.parametrize("portable", [False, True], ids=["generated here", "generated on SQLite"])
def test_autogenerate_gives_a_migration_that_runs_and_then_an_empty_diff(url, tmp_path, make_pool, portable):
    source, options = (f"sqlite:///{tmp_path}/laptop.db", "render_item=render_item") if portable else (url, "")
    config = generate(tmp_path, source, options)
    (migration,) = (tmp_path / "migrations/versions").glob("*.py")
    assert "deadpool" not in migration.read_text().replace("deadpool.alembic", ""), "it must outlive our internals"
    config.attributes["url"] = url
    command.upgrade(config, "head")
    engine = create_engine(url)
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO messages (account) VALUES (1)"))
    make_pool(noting(Message)).drain()
    assert states(engine, Message) == {"done": 1}
    command.check(config)
    engine.dispose()


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_on_sqlite_another_databases_default_is_refused_with_the_fix(url, tmp_path, make_pool):
    config = generate(tmp_path, url, "")
    config.attributes["url"] = laptop = f"sqlite:///{tmp_path}/laptop.db"
    command.upgrade(config, "head")
    with pytest.raises(RuntimeError, match=r"another database's SQL.*database_now"):
        make_pool(noting(Message), database=laptop).start()


@pytest.mark.parametrize(("existing", "history"), [("done", "old"), ("pending", "ran")])
def test_adopt_adds_the_columns_to_a_table_with_history(engine, make_pool, caplog, existing, history):
    Message.__table__.drop(engine)
    with engine.begin() as connection:
        connection.execute(
            text("CREATE TABLE messages (id integer not null primary key, account integer, note varchar(100))")
        )
        connection.execute(text("INSERT INTO messages VALUES (1, 7, 'old'), (2, 8, 'old')"))
        adopt(Operations(MigrationContext.configure(connection)), "messages", existing=existing, tenant="account")
        connection.execute(text("INSERT INTO messages (id, note) VALUES (3, 'new')"))
    make_pool(noting(Message)).drain()
    assert [(row.job_state, row.note) for row in rows(engine, Message)] == [("done", history)] * 2 + [("done", "ran")]
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": include_name})
        assert compare_metadata(context, Base.metadata) == [] and "no index" not in caplog.text


def differences(connection, table):
    only_it = lambda name, type_, _: type_ != "table" or name == table.name  # noqa: E731
    table.to_metadata(metadata := MetaData())
    return compare_metadata(MigrationContext.configure(connection, opts={"include_name": only_it}), metadata)


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (Delivery, {"stream": "endpoint"}),
        (Invoice, {"stage": "stage"}),
        (Entry, {"tenant": "account", "stream": ("book", "position"), "stage": "stage"}),
    ],
)
def test_adopt_and_autogenerate_know_streams_and_stages(engine, model, names):
    own = [each for each in model.__table__.c if not each.name.startswith("job_")]
    columns = (Column(each.name, each.type, primary_key=each.primary_key, nullable=each.nullable) for each in own)
    Table(model.__tablename__, MetaData(), *columns).create(engine)
    with engine.begin() as connection:
        operations = Operations(MigrationContext.configure(connection))
        adopt(operations, model.__tablename__, existing="done", **names)
        assert differences(connection, model.__table__) == []
        for index in model.__table__.indexes:
            operations.drop_index(index.name, model.__tablename__)
        missing = {index.name for _, index in differences(connection, model.__table__)}
    assert missing == {index.name for index in model.__table__.indexes}


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (Delivery, 'existing="done", stream="endpoint"'),
        (Entry, 'existing="done", tenant="account", stream=("book", "position"), stage="stage"'),
        (Message, 'existing="pending", tenant="account"'),
    ],
)
def test_the_call_of_adopt_that_an_error_suggests_suits_the_job(engine, make_pool, model, arguments):
    job = noting(model)
    if model is Entry:
        job.stage = Stage("book")
    elif model is Message:
        type(job).recurrence = lambda self, message: Daily("08:00", tz="UTC")
    model.__table__.drop(engine, checkfirst=True)
    with engine.begin() as connection:
        connection.execute(text(f"CREATE TABLE {model.__tablename__} (id integer primary key)"))
    with pytest.raises(RuntimeError, match=re.escape(f'adopt(op, "{model.__tablename__}", {arguments})')):
        make_pool(job).start()


def test_adopt_must_be_told_what_the_rows_are():
    with pytest.raises(ValueError, match='"done"'):
        adopt(None, "messages", existing="finished")


def works(model, engine, make_pool):
    model.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(model(note="new"))
    make_pool(noting(model)).drain()
    (row,) = rows(engine, model)
    assert (row.job_state, row.note) == ("done", "ran") and isinstance(row.job_finished_at, datetime)
    return {index["name"] for index in inspect(engine).get_indexes(model.__tablename__, model.__table__.schema)}


def test_the_mixin_works_with_a_dataclass_base_and_the_applications_own_arguments(engine, make_pool):
    class Dataclasses(MappedAsDataclass, DeclarativeBase):
        metadata = MetaData(naming_convention={"ix": "index_%(column_0_label)s"})

    class Letter(Intent, Dataclasses):
        __tablename__ = "letters_with_a_name_so_long_that_index_names_must_be_shortened"
        __tenant__ = "note"
        __table_args__ = (Index("their_own", "note"),)
        __mapper_args__ = {"eager_defaults": True}
        id: Mapped[int] = mapped_column(primary_key=True, init=False)
        note: Mapped[str] = mapped_column(String(20))

    indexes = works(Letter, engine, make_pool)
    assert len(indexes) == 4 and "their_own" in indexes


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_the_mixin_works_in_a_named_schema(engine, make_pool):
    class Elsewhere(DeclarativeBase):
        pass

    class Letter(Intent, Elsewhere):
        __tablename__ = "letters"
        __tenant__ = "note"
        __table_args__ = {"schema": f"{engine.url.database}_mail"}
        id: Mapped[int] = mapped_column(primary_key=True)
        note: Mapped[str] = mapped_column(String(20))

    with engine.begin() as connection:
        connection.execute(text(f"CREATE SCHEMA {Letter.__table__.schema}"))
    try:
        assert len(works(Letter, engine, make_pool)) == 3
    finally:
        Letter.__table__.drop(engine)
        with engine.begin() as connection:
            connection.execute(text(f"DROP SCHEMA {Letter.__table__.schema}"))


@pytest.fixture
def flask_db(url):
    """A Flask application's SQLAlchemy extension, inside its application context."""
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = url
    db = SQLAlchemy(app)
    with app.app_context():
        yield db
        db.engine.dispose()


def test_the_mixin_works_with_flask_sqlalchemy(flask_db, make_pool):
    class Letter(Intent, flask_db.Model):
        id: Mapped[int] = mapped_column(primary_key=True)
        note: Mapped[str] = mapped_column(String(20))

    assert len(works(Letter, flask_db.engine, make_pool)) == 2


def test_submit_joins_flask_sqlalchemys_session(flask_db, make_pool):
    pool = make_pool(Report(), database=flask_db.engine)
    id = pool.submit(Report, session=flask_db.session)
    flask_db.session.commit()
    assert pool.get(Report, id).state == "pending"


def test_a_misspelt_tenant_is_refused():
    class Scratch(DeclarativeBase):
        pass

    with pytest.raises(PolicyError, match=r"__tenant__ is 'acount'; use the name of a column: id, account"):

        class Letter(Intent, Scratch):
            __tablename__ = "letters"
            __tenant__ = "acount"
            id: Mapped[int] = mapped_column(primary_key=True)
            account: Mapped[int]

    with pytest.raises(PolicyError, match="did you mean __tenant__"):

        class Parcel(Intent, Scratch):
            __tablename__ = "parcels"
            __tennant__ = "id"
            id: Mapped[int] = mapped_column(primary_key=True)
