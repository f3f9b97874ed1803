"""Creates and upgrades Deadpool's own tables."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from sqlalchemy import func, insert, inspect, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateIndex, CreateTable

from deadpool.model.errors import SetupError
from deadpool.store.db.database import Database
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.intents import IntentQueue
from deadpool.store.queues.queue import Queue
from deadpool.store.schema import intent_tables, tables

log = logging.getLogger("deadpool")
# The step from each older format to the next. Each must leave the tables usable by workers of the older release.
UPGRADES: dict[int, Callable[[Transaction], None]] = {}


class Schema:
    """Sees to our tables, and checks the application's, on a pool's first use of them."""

    def __init__(self, database: Database, *, migrate: bool) -> None:
        self._database, self._may_migrate = database, migrate
        self._current = False
        self._checked: set[Queue] = set()

    def open(self, queues: Collection[Queue] = ()) -> None:
        """Make our tables current, and check these jobs' own tables, unless that has been done."""
        if not self._current:
            self._prepare(migrate=self._may_migrate)
        for queue in queues:
            if queue not in self._checked:
                for warning in self.check_table(queue):
                    log.warning("%s", warning)
                self._checked.add(queue)

    def open_within(self, transaction: Transaction) -> None:
        """`open`, for a caller who is in a transaction."""

        def upgrade_here() -> None:
            # The caller may roll back, so this is not remembered.
            if not self._current and not _is_current(transaction, migrate=self._may_migrate):
                transaction.connection.exec_driver_sql("SAVEPOINT deadpool")
                _upgrade(transaction)

        if not transaction.dialect.migrate_within(upgrade_here):
            self.open()

    def migrate(self) -> None:
        self._prepare(migrate=True)

    def is_current(self) -> bool:
        """Whether our tables need no change. Raises if a worker would refuse them."""
        return self._database.read(lambda transaction: _is_current(transaction, migrate=self._may_migrate))

    def check_table(self, queue: Queue) -> list[str]:
        """Raise if a job's own table lacks our columns. What only costs speed, or may be meant, is a warning."""
        if not isinstance(queue, IntentQueue):
            return []
        return self._database.read(lambda transaction: intent_tables.check(transaction, queue))

    def hidden_tables(self, queues: Collection[Queue]) -> list[str]:
        """A sentence for each job whose table has rows, none of which the worker's role may see."""
        of_intents = [queue for queue in queues if isinstance(queue, IntentQueue)]
        return self._database.read(lambda transaction: intent_tables.wholly_hidden(transaction, of_intents))

    def creation_sql(self) -> str:
        """The statements that create our tables in an empty database."""
        dialect = self._database.application.dialect
        statements = []
        for table in tables.metadata.sorted_tables:
            statements.append(str(CreateTable(table).compile(dialect=dialect)).strip())
            indexes = sorted(table.indexes, key=lambda index: str(index.name))
            statements += [str(CreateIndex(index).compile(dialect=dialect)) for index in indexes]
        statements.append(f"INSERT INTO {tables.formats.name} (version) VALUES ({tables.FORMAT})")
        return "".join(f"{statement};\n" for statement in statements)

    def _prepare(self, *, migrate: bool) -> None:
        database = self._database
        try:
            if not database.read(lambda transaction: _is_current(transaction, migrate=migrate)):
                database.write(_upgrade, within=60)
            if database.owns_engine:  # Only now: a database that we refuse is left untouched.
                database.read(lambda transaction: transaction.dialect.after_migrate(transaction.connection))
        except DBAPIError as error:
            raise SetupError(f"cannot use the database {database}: {' '.join(str(error.orig).split())}") from error
        self._current = True


def _is_current(transaction: Transaction, *, migrate: bool) -> bool:
    found = _format(transaction)
    if found is not None and found > tables.FORMAT:
        raise SetupError(
            f"the deadpool_* tables are in format {found}, from a newer release, and this one reads up to "
            f"{tables.FORMAT}; upgrade deadpool-jobs. Nothing was changed"
        )
    if found != tables.FORMAT and not migrate:
        trouble = "missing" if found is None else f"in the older format {found}"
        raise SetupError(f"the deadpool_* tables are {trouble}; run `deadpool migrate` or call pool.migrate()")
    return found == tables.FORMAT


def _upgrade(transaction: Transaction) -> None:
    with transaction.dialect.schema_lock(transaction.connection):
        if _is_current(transaction, migrate=True):
            return
        found = _format(transaction)
        if found is not None:
            for older in range(found, tables.FORMAT):
                UPGRADES[older](transaction)
            transaction.execute(update(tables.formats).values(version=tables.FORMAT))
            return
        # MySQL commits each of these alone, so the format row comes last and a half-made schema is completed.
        for table in tables.metadata.sorted_tables:
            with _unless_made(transaction):
                table.create(transaction.connection, checkfirst=True)
            for index in table.indexes:
                with _unless_made(transaction):
                    index.create(transaction.connection, checkfirst=True)
        with _unless_made(transaction):
            transaction.execute(insert(tables.formats).values(version=tables.FORMAT))


@contextmanager
def _unless_made(transaction: Transaction) -> Iterator[None]:
    # On Galera the schema lock holds on one node only.
    try:
        yield
    except DBAPIError as error:
        if not transaction.dialect.is_already_made(error):
            raise


def _format(transaction: Transaction) -> int | None:
    if not inspect(transaction.connection).has_table(
        tables.formats.name, transaction.connection.schema_for_object(tables.formats)
    ):
        return None
    return transaction.execute(select(func.max(tables.formats.c.version))).scalar()
