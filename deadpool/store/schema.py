"""Creates and upgrades our own tables."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from sqlalchemy import func, insert, inspect, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateIndex, CreateTable

from deadpool.model.errors import SetupError
from deadpool.model.spec import Spec
from deadpool.store import tables
from deadpool.store.database import Database
from deadpool.store.inspection import check_intents
from deadpool.store.link import Link

log = logging.getLogger("deadpool")
# The step from each older format to the next. Each must leave the tables usable by workers of the older release.
UPGRADES: dict[int, Callable[[Link], None]] = {}


class Schema:
    """Sees to the tables on a pool's first use of them."""

    def __init__(self, database: Database, *, migrate: bool) -> None:
        self._database, self._may_migrate = database, migrate
        self._current = False
        self._checked: set[Spec] = set()

    def open(self, specs: Iterable[Spec] = ()) -> Database:
        """The database, with our tables current and these jobs' own tables checked."""
        if not self._current:
            self._prepare(migrate=self._may_migrate)
        if unchecked := [spec for spec in specs if spec.model and spec not in self._checked]:
            for warning in check_intents(self._database, unchecked):
                log.warning("%s", warning)
            self._checked.update(unchecked)
        return self._database

    def open_within(self, link: Link) -> None:
        """`open`, for a caller who is in a transaction."""
        if not self._database.dialect.one_writer:
            self.open()
        elif not self._current and not is_current(link, migrate=self._may_migrate):
            # The caller may hold the write lock. It may also roll back, so nothing is remembered.
            link.connection.exec_driver_sql("SAVEPOINT deadpool")
            upgrade(link)

    def migrate(self) -> None:
        self._prepare(migrate=True)

    def _prepare(self, *, migrate: bool) -> None:
        database = self._database
        try:
            if not database.read(lambda link: is_current(link, migrate=migrate)):
                database.write(upgrade, within=60)
            if database.dialect.one_writer and database.owns_engine:
                # Only now: a database that we refuse is left untouched.
                database.read(lambda link: link.connection.exec_driver_sql("PRAGMA journal_mode = WAL").all())
        except DBAPIError as error:
            raise SetupError(f"cannot use the database {database}: {' '.join(str(error.orig).split())}") from error
        self._current = True


def is_current(link: Link, *, migrate: bool) -> bool:
    found = _format(link)
    if found is not None and found > tables.FORMAT:
        raise SetupError(
            f"the deadpool_* tables are in format {found}, from a newer release, and this one reads up to "
            f"{tables.FORMAT}; upgrade deadpool-jobs. Nothing was changed"
        )
    if found != tables.FORMAT and not migrate:
        trouble = "missing" if found is None else f"in the older format {found}"
        raise SetupError(f"the deadpool_* tables are {trouble}; run `deadpool migrate` or call pool.migrate()")
    return found == tables.FORMAT


def upgrade(link: Link) -> None:
    with link.dialect.schema_lock(link.connection):
        if is_current(link, migrate=True):
            return
        found = _format(link)
        if found is not None:
            for older in range(found, tables.FORMAT):
                UPGRADES[older](link)
            link.execute(update(tables.formats).values(version=tables.FORMAT))
            return
        # MySQL commits each of these alone, so the format row comes last and a half-made schema is completed.
        for table in tables.metadata.sorted_tables:
            with _unless_made(link):
                table.create(link.connection, checkfirst=True)
            for index in table.indexes:
                with _unless_made(link):
                    index.create(link.connection, checkfirst=True)
        with _unless_made(link):
            link.execute(insert(tables.formats).values(version=tables.FORMAT))


def creation_sql(database: Database) -> str:
    """The statements that create our tables in an empty database."""
    dialect = database.application.dialect
    statements = []
    for table in tables.metadata.sorted_tables:
        statements.append(str(CreateTable(table).compile(dialect=dialect)).strip())
        indexes = sorted(table.indexes, key=lambda index: str(index.name))
        statements += [str(CreateIndex(index).compile(dialect=dialect)) for index in indexes]
    statements.append(f"INSERT INTO {tables.formats.name} (version) VALUES ({tables.FORMAT})")
    return "".join(f"{statement};\n" for statement in statements)


@contextmanager
def _unless_made(link: Link) -> Iterator[None]:
    # On Galera the schema lock holds on one node only.
    try:
        yield
    except DBAPIError as error:
        if not link.dialect.is_already_made(error):
            raise


def _format(link: Link) -> int | None:
    if not inspect(link.connection).has_table(tables.formats.name, link.connection.schema_for_object(tables.formats)):
        return None
    return link.execute(select(func.max(tables.formats.c.version))).scalar()
