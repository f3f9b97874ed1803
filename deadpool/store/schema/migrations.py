"""Creates and upgrades Deadpool's own tables."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Column, Table, false, func, insert, inspect, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateSchema, CreateTable, ExecutableDDLElement
from sqlalchemy.sql.compiler import DDLCompiler

from deadpool.model.errors import SetupError
from deadpool.store.db.database import Database
from deadpool.store.db.errors import TableLocked
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.intents import IntentQueue
from deadpool.store.queues.queue import Queue
from deadpool.store.schema import intent_tables
from deadpool.store.schema.tables import FORMAT, REVISION

log = logging.getLogger("deadpool")


class AddColumn(ExecutableDDLElement):
    def __init__(self, column: Column[Any]) -> None:
        self.column = column


@compiles(AddColumn)
def _add_column(element: AddColumn, compiler: DDLCompiler, **options: Any) -> str:
    table = compiler.preparer.format_table(element.column.table)
    return f"ALTER TABLE {table} ADD COLUMN {compiler.process(CreateColumn(element.column))}"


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

    def is_locked(self, queue: Queue) -> bool:
        """Whether a lock on the job's table keeps it from being read."""
        try:
            self._database.read_unless_locked(lambda each: each.execute(select(queue.table.c.job_state).where(false())))
        except DBAPIError as error:
            return isinstance(error, TableLocked)  # `open` explains a table that is missing.
        return False

    def hidden_tables(self, queues: Collection[Queue]) -> list[str]:
        """A sentence for each job whose table has rows, none of which the worker's role may see."""
        of_intents = [queue for queue in queues if isinstance(queue, IntentQueue)]
        return self._database.read(lambda transaction: intent_tables.wholly_hidden(transaction, of_intents))

    def upgrade_sql(self, from_revision: int) -> str:
        """The statements that make our tables current from this revision. An empty database is at revision 0."""
        tables, dialect = self._database.tables, self._database.application.dialect
        changes: list[ExecutableDDLElement] = [CreateSchema(tables.schema, if_not_exists=True)] if tables.schema else []
        for table in tables.metadata.sorted_tables:
            if table.info.get("revision", 1) > from_revision:
                changes += [
                    CreateTable(table),
                    *map(CreateIndex, sorted(table.indexes, key=lambda each: str(each.name))),
                ]
            else:
                changes += [AddColumn(each) for each in table.c if each.info.get("revision", 1) > from_revision]
                changes += [CreateIndex(each) for each in table.indexes if each.info.get("revision", 1) > from_revision]
        statements = [str(each.compile(dialect=dialect)).strip() for each in changes]
        name_of = dialect.identifier_preparer.format_table
        if not from_revision:
            statements.append(f"INSERT INTO {name_of(tables.formats)} (version) VALUES ({FORMAT})")
        statements.append(f"INSERT INTO {name_of(tables.revisions)} (number) VALUES ({REVISION})")
        return "".join(f"{statement};\n" for statement in statements)

    def _prepare(self, *, migrate: bool) -> None:
        database = self._database
        try:
            if not database.read(lambda transaction: _is_current(transaction, migrate=migrate)):
                database.write(_upgrade, within=60)
            if database.owns_engine:  # Only now: a database that we refuse is left untouched.
                database.read(lambda transaction: transaction.dialect.after_migrate(transaction.connection))
            database.locate_tables()
            database.read(Transaction.read_clock)  # Until its first reading, the store's clock is in 1970.
        except DBAPIError as error:
            raise SetupError(f"cannot use the database {database}: {' '.join(str(error.orig).split())}") from error
        self._current = True


def _is_current(transaction: Transaction, *, migrate: bool) -> bool:
    tables = transaction.tables
    found = _highest(transaction, tables.formats)
    if found > FORMAT:
        raise SetupError(
            f"the deadpool_* tables are in format {found}, from a newer release, and this one reads up to "
            f"{FORMAT}; upgrade deadpool-jobs. Nothing was changed"
        )
    is_current = bool(found) and _highest(transaction, tables.revisions) >= REVISION
    if not is_current and not migrate:
        trouble = "those of an older release" if found else "missing"
        raise SetupError(f"the deadpool_* tables are {trouble}; run `deadpool migrate` or call pool.migrate()")
    return is_current


def _upgrade(transaction: Transaction) -> None:
    """Add whatever is missing. MySQL commits each change alone, so this also completes a broken-off upgrade."""
    with transaction.dialect.schema_lock(transaction.connection):
        if _is_current(transaction, migrate=True):
            return
        tables = transaction.tables
        # Asking first spares a role that has been given the schema the right to create one.
        if tables.schema and not inspect(transaction.connection).has_schema(tables.schema):
            transaction.execute(CreateSchema(tables.schema, if_not_exists=True))
        for table in tables.metadata.sorted_tables:
            _complete(transaction, table)
        for table, number in ((tables.formats, FORMAT), (tables.revisions, REVISION)):
            if _highest(transaction, table) < number:
                with _unless_made(transaction):
                    transaction.execute(insert(table).values((number,)))


def _complete(transaction: Transaction, table: Table) -> None:
    connection = transaction.connection
    with _unless_made(transaction):
        table.create(connection, checkfirst=True)
    present = {
        each["name"] for each in inspect(connection).get_columns(table.name, connection.schema_for_object(table))
    }
    for column in table.c:
        if column.name not in present:
            with _unless_made(transaction):
                connection.execute(AddColumn(column))
    for index in table.indexes:
        with _unless_made(transaction):
            index.create(connection, checkfirst=True)


@contextmanager
def _unless_made(transaction: Transaction) -> Iterator[None]:
    # On Galera the schema lock holds on one node only.
    try:
        yield
    except DBAPIError as error:
        if not transaction.dialect.is_already_made(error):
            raise


def _highest(transaction: Transaction, table: Table) -> int:
    """The number in a table of one column, or 0 if there is none."""
    if not inspect(transaction.connection).has_table(table.name, transaction.connection.schema_for_object(table)):
        return 0
    return transaction.execute(select(func.max(table.c[0]))).scalar() or 0
