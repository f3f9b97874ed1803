"""Everything in which the databases differ."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Connection,
    Engine,
    Integer,
    LargeBinary,
    String,
    Table,
    Text,
    TypeDecorator,
    any_,
    bindparam,
    cast,
    event,
    select,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.sql import Executable


class _IntegerList(TypeDecorator[list[int]]):
    """An array literal, which takes a tenth of the time that a driver needs to write a list."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: list[int] | None, dialect: object) -> str:
        return "{" + ",".join(map(str, value or ())) + "}"


class Dialect:
    """What the store asks of a database. `patience` is how many seconds one of our own transactions may take."""

    default_driver: str
    extra: str | None = None
    connect_args: dict[str, Any]
    isolation = "READ COMMITTED"
    arrays = False
    """Whether a list can be one parameter, and a subquery can run once for each of its items."""
    indexes_end_in_key = False
    """Whether every index is ordered last by the primary key."""
    locks_index_entries = False
    """Whether a locking read locks every index entry that it visits, matching or not."""
    notifies = False
    one_writer = False

    def set_up(self, raw: Any, patience: float) -> None:
        """Prepare a connection that only coordination will use."""

    def begin(self, patience: float) -> str:
        raise NotImplementedError

    def limit_idling(self, patience: float) -> str | None:
        """A statement that has the server end this transaction if we freeze, and leaves nothing behind."""
        return None

    def longest_idle(self, patience: float) -> float:
        """The seconds after which the server may have dropped an unused connection of ours."""
        return math.inf

    def is_contention(self, error: DBAPIError) -> bool:
        """Whether running the transaction again may succeed."""
        raise NotImplementedError

    def is_read_only(self, error: DBAPIError) -> bool:
        return False

    def is_refusal(self, error: DBAPIError) -> bool:
        """Whether a constraint or a trigger has refused the write."""
        return isinstance(error, IntegrityError)

    def is_aborted(self, error: DBAPIError) -> bool:
        """Whether the statement was refused because an earlier one of its transaction had failed."""
        return False

    def for_sessions(self, engine: Engine) -> Engine:
        """A view of the application's engine on which transactions are real, whatever its own settings."""
        return engine.execution_options(isolation_level=self.isolation)

    def sever(self, raw: Any) -> None:
        """From another thread, end this connection's transaction and wake whoever waits on it."""
        descriptor = raw.fileno() if hasattr(raw, "fileno") else raw._sock.fileno()
        with socket.socket(fileno=os.dup(descriptor)) as twin:
            twin.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        """Keep other workers from creating tables until this transaction ends."""
        yield

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        if self.arrays:
            return column == any_(bindparam(parameter, type_=ARRAY(column.type)))
        return column.in_(bindparam(parameter, expanding=True))

    def among_keys(self, key: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """`among`, for a list that may be long and is to be looked up by index."""
        if not self.arrays:
            return self.among(key, parameter)
        keys: ColumnElement[Any] = bindparam(parameter, type_=ARRAY(key.type))
        if isinstance(key.type, Integer):
            keys = cast(cast(bindparam(parameter, type_=_IntegerList), Text), ARRAY(BigInteger))
        # Shown a long list, the planner would scan a table that it believes to be small.
        return key == any_(cast(select(keys).scalar_subquery(), keys.type))

    def exactly(self, column: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        """What to compare or group by, so that an index can serve and letter case still matters."""
        return [column]

    def upsert(self, table: Table, *, replace: tuple[str, ...] = (), add: tuple[str, ...] = ()) -> Executable:
        """An INSERT that, where the primary key exists, replaces some columns and adds to others."""
        statement = sqlite.insert(table) if self.one_writer else postgresql.insert(table)
        if changes := _changes(table, statement.excluded, replace, add):
            return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)
        return statement.on_conflict_do_nothing()


class Postgres(Dialect):
    default_driver, extra = "psycopg", "postgres"
    # Prepared statements are session state, which a transaction pooler does not keep.
    connect_args = {"prepare_threshold": None, "connect_timeout": 10}
    arrays = notifies = True

    def set_up(self, raw: Any, patience: float) -> None:
        if hasattr(raw, "prepare_threshold"):
            raw.prepare_threshold = None

    def begin(self, patience: float) -> str:
        # Statistics on a queue are always stale. Left to them, the planner sorts a million rows to find ten.
        plans = "".join(f"SET LOCAL {each} = off; " for each in ("enable_sort", "enable_bitmapscan", "jit"))
        return (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {plans}SET LOCAL lock_timeout = 500; {self.limit_idling(patience)}"
        )

    def limit_idling(self, patience: float) -> str:
        return f"SET LOCAL idle_in_transaction_session_timeout = {round(patience * 1000)}"

    def is_contention(self, error: DBAPIError) -> bool:
        return self._code(error) in ("40001", "40P01", "55P03")

    def is_read_only(self, error: DBAPIError) -> bool:
        return self._code(error) == "25006"

    def is_refusal(self, error: DBAPIError) -> bool:
        return super().is_refusal(error) or self._code(error) == "P0001"

    def is_aborted(self, error: DBAPIError) -> bool:
        return self._code(error) == "25P02"

    def _code(self, error: DBAPIError) -> str | None:
        return getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock(hashtext('deadpool'))")
        yield


class Mysql(Dialect):
    default_driver, extra = "pymysql", "mysql"
    connect_args = {"connect_timeout": 10, "read_timeout": 10}
    indexes_end_in_key = locks_index_entries = True

    def set_up(self, raw: Any, patience: float) -> None:
        with raw.cursor() as cursor:
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            cursor.execute(f"SET SESSION innodb_lock_wait_timeout = 1, wait_timeout = {math.ceil(patience)}")

    def longest_idle(self, patience: float) -> float:
        return patience - 0.5  # wait_timeout, MySQL's only limit on an idle transaction, also ends idle connections.

    def begin(self, patience: float) -> str:
        return "START TRANSACTION"

    def is_contention(self, error: DBAPIError) -> bool:
        return self._code(error) in (1020, 1205, 1213)

    def is_read_only(self, error: DBAPIError) -> bool:
        return self._code(error) in (1290, 1792, 1836)

    def is_refusal(self, error: DBAPIError) -> bool:
        return super().is_refusal(error) or self._code(error) in (1644, 3819, 4025)

    def _code(self, error: DBAPIError) -> object:
        return next(iter(getattr(error.orig, "args", ())), None)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        name = "concat('deadpool.', left(database(), 50))"
        connection.exec_driver_sql(f"SELECT get_lock({name}, 600)")
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            connection.exec_driver_sql(f"SELECT release_lock({name})")

    def exactly(self, column: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        is_text = isinstance(getattr(column.type, "impl", column.type), String)
        return [column, cast(cast(column, mysql.CHAR(charset="utf8mb4")), LargeBinary)] if is_text else [column]

    def upsert(self, table: Table, *, replace: tuple[str, ...] = (), add: tuple[str, ...] = ()) -> Executable:
        statement = mysql.insert(table)
        nothing = {column.name: column for column in table.primary_key}
        return statement.on_duplicate_key_update(_changes(table, statement.inserted, replace, add) or nothing)


class Sqlite(Dialect):
    default_driver = "pysqlite"
    connect_args = {"timeout": 60}
    isolation = "SERIALIZABLE"
    one_writer = True

    def set_up(self, raw: Any, patience: float) -> None:
        # SQLite polls ever more slowly for a lock, so many short waits get a fairer share than one long one.
        raw.execute(f"PRAGMA busy_timeout = {min(round(patience * 1000), 50)}")

    def begin(self, patience: float) -> str:
        return "BEGIN IMMEDIATE"

    def is_contention(self, error: DBAPIError) -> bool:
        return getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))

    def for_sessions(self, engine: Engine) -> Engine:
        view = super().for_sessions(engine)
        event.listen(view, "before_cursor_execute", _begin_before_writing)
        return view

    def sever(self, raw: Any) -> None:
        raw.interrupt()
        raw.rollback()


def _begin_before_writing(connection: Connection, cursor: object, statement: str, *_: object) -> None:
    # sqlite3 begins only for INSERT, UPDATE and DELETE; a SAVEPOINT or a WITH would commit by itself.
    if statement.lstrip()[:6].upper() not in ("SELECT", "PRAGMA") and not statement.startswith("BEGIN"):
        pooled = connection.connection
        if not pooled.driver_connection.in_transaction:  # type: ignore[union-attr]
            connection.exec_driver_sql("BEGIN IMMEDIATE")


def _changes(table: Table, new: Any, replace: tuple[str, ...], add: tuple[str, ...]) -> dict[str, Any]:
    return {name: new[name] for name in replace} | {name: table.c[name] + new[name] for name in add}


DIALECTS: dict[str, Dialect] = {"postgresql": Postgres(), "mysql": Mysql(), "mariadb": Mysql(), "sqlite": Sqlite()}
