"""SQLite: its one write lock, sqlite3's ways of controlling transactions, and WAL."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import URL, Column, ColumnElement, Connection, Engine, Table, Update, event, select
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql import Executable

from deadpool.model.column_types import may_ignore_case
from deadpool.store.dialects import drivers
from deadpool.store.dialects.base import ColumnNames, Cut, Dialect, DueTimeRepair, Query, Undo, Watch, on_conflict
from deadpool.store.dialects.sqlite_due_times import TextDueTimes

_LEGACY = -1  # sqlite3.LEGACY_TRANSACTION_CONTROL, from Python 3.12.
_BEGIN_WRITING = "BEGIN IMMEDIATE"
_DEFERRED_BEGIN = re.compile(r"\s*BEGIN(\s+DEFERRED)?(\s+TRANSACTION)?\s*;?\s*", re.IGNORECASE)


class Sqlite(Dialect):
    default_driver = "pysqlite"
    location_query = "SELECT name, file FROM pragma_database_list WHERE name <> 'temp'"
    has_one_writer = True
    may_cut_while_closing = False  # sqlite3 would use memory that it has freed.

    def connect_arguments(self, url: URL) -> tuple[URL, dict[str, Any], list[Callable[[Any, Any], None]]]:
        return url, {"timeout": 60} if url.get_driver_name() == self.default_driver else {}, []

    def set_up(self, raw: Any, patience: float) -> None:
        _use_legacy_transactions(raw)
        raw.commit()
        # SQLite polls ever more slowly for a lock, so many short waits get a fairer share than one long one.
        raw.execute(f"PRAGMA busy_timeout = {min(round(patience * 1000), 50)}")

    def for_coordination(self, engine: Engine) -> None:
        event.listen(engine, "begin", _undo_listeners_begin)

    def for_sessions(self, engine: Engine) -> Engine:
        view = engine.execution_options()
        event.listen(view, "before_cursor_execute", _begin_before_writing, retval=True)
        return view

    def make_transactional(self, connection: Connection) -> Undo:
        raw: Any = connection.connection.dbapi_connection
        restore_mode = _use_legacy_transactions(drivers.sqlite3_connection(connection.connection.driver_connection))
        level, raw.isolation_level = raw.isolation_level, ""

        def undo() -> None:
            raw.isolation_level = level
            restore_mode()

        return undo

    def cutter(self, driver: str, native: Any) -> Cut:
        native = drivers.sqlite3_connection(native)

        def interrupt() -> None:
            native.interrupt()
            try:
                native.rollback()
            except native.OperationalError:
                # While a result is half read, the interrupt stays in force and refuses ROLLBACK. A write that is
                # interrupted ends its transaction, and this one gets that far if sqlite3 still has it in its cache.
                with suppress(native.OperationalError):
                    native.execute(_BEGIN_WRITING)
                native.rollback()

        return interrupt

    async def wait_until_idle(self, native: Any) -> None:
        with suppress(Exception):  # Closing ends the transaction too.
            await native.rollback()  # It queues behind the statement, which runs on in aiosqlite's thread.

    def cut_if_hung(self, cut: Cut) -> None:
        """Does nothing: with no network to hang, a slow statement is working or is waiting for the write lock."""

    def ping(self, engine: Engine, raw: Any, watch: Watch) -> None:
        """Does nothing: a connection to a file does not die."""

    @contextmanager
    def behind_other_writers(self, writers: threading.Lock) -> Iterator[None]:
        # Threads that queue here start the moment the writer ends; SQLite itself would have them sleep and poll.
        queued = writers.acquire(timeout=0.05)
        try:
            yield
        finally:
            if queued:
                writers.release()

    def begin(self, patience: float) -> str:
        return _BEGIN_WRITING

    def open_outer_transaction(self, connection: Connection) -> None:
        # sqlite3 begins only for INSERT, UPDATE and DELETE, and outside a transaction RELEASE commits.
        native: Any = connection.connection.driver_connection
        if not native.in_transaction:
            connection.exec_driver_sql("BEGIN")

    def has_schemas(self) -> bool:
        return False

    def is_contention(self, error: DBAPIError) -> bool:
        return _error_name(error).startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))

    def is_exhausted(self, error: DBAPIError) -> bool:
        names = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_NOMEM", "SQLITE_READONLY")
        return _error_name(error).startswith(names)

    def migrate_within(self, migrate: Callable[[], None]) -> bool:
        migrate()  # The caller may hold the write lock.
        return True

    def after_migrate(self, connection: Connection) -> None:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()

    def is_foreign_default(self, default: str) -> bool:
        return "_timestamp(" in default

    def due_time_repair(self, table: Table, id: Column[Any], update: Update) -> DueTimeRepair | None:
        return TextDueTimes(table, id, update) if table.dialect_options["sqlite"]["with_rowid"] else None

    def exactly(self, column: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        return [column, column.collate("BINARY")] if may_ignore_case(column.type, "sqlite") else [column]

    def reading_in_key_order(self, connection: Connection, rows: Query, id: Column[Any], most: int) -> Query:
        if id.type.compile(sqlite.dialect()) != "INTEGER":  # Only such a key orders the table itself.
            return rows
        return select(*rows.selected_columns).where(id.in_(rows.with_only_columns(id).correlate(None)))

    def upsert(self, table: Table, *, replace: ColumnNames = (), add: ColumnNames = ()) -> Executable:
        return on_conflict(sqlite.insert(table), replace, add)

    def locked_by_others(self, connection: Connection, query: Query, id: Column[Any], ids: Sequence[Any]) -> set[Any]:
        return set(ids)  # A writer has them all.


def _error_name(error: DBAPIError) -> str:
    return getattr(error.orig, "sqlite_errorname", "")


def _undo_listeners_begin(connection: Connection) -> None:
    # A listener on the Engine class itself runs for our engine too, and usually sends BEGIN.
    native: Any = connection.connection.driver_connection
    if native.in_transaction:
        native.rollback()


def _use_legacy_transactions(native: Any) -> Undo:
    """With autocommit=False sqlite3 is always in a transaction, and with True its commit() does nothing."""
    mode = getattr(native, "autocommit", _LEGACY)
    if mode == _LEGACY:
        return lambda: None
    native.autocommit = True  # Ends the open transaction.
    native.autocommit = _LEGACY
    return lambda: setattr(native, "autocommit", mode)


def _begin_before_writing(
    connection: Connection, cursor: object, statement: str, parameters: object, context: Any, many: bool
) -> tuple[str, object]:
    """Begin a session's transaction at its first write or locking read, and with the write lock."""
    # A listener's own BEGIN would fix a snapshot, and the first write would fail if anyone had written since.
    if _DEFERRED_BEGIN.fullmatch(statement):
        return "SELECT 1", parameters
    # sqlite3 begins only for INSERT, UPDATE and DELETE; a SAVEPOINT or a WITH would commit by itself.
    writes = not statement.lstrip()[:6].upper().startswith(("SELECT", "PRAGMA", "BEGIN"))
    # SQLite's SQL has no FOR UPDATE, so only this private name of SQLAlchemy's shows that a lock was asked for.
    locks = getattr(getattr(context.compiled, "statement", None), "_for_update_arg", None) is not None
    if (writes or locks) and not connection.connection.driver_connection.in_transaction:  # type: ignore[union-attr]
        connection.exec_driver_sql(_BEGIN_WRITING)
    return statement, parameters
