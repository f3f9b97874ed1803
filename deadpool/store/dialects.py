"""Everything in which the databases differ."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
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
    delete,
    event,
    func,
    insert,
    select,
    text,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.exc import DBAPIError, IntegrityError, OperationalError
from sqlalchemy.sql import Executable

from deadpool.model.columns import AsStored, is_plain
from deadpool.store import drivers

Undo = Callable[[], None]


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
    connect_timeout_drivers: tuple[str, ...] = ()
    location: str
    """A query for which data a connection leads to."""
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

    def commit(self, connection: Connection) -> None:
        """Commit the transaction that `begin` started on a connection in autocommit."""
        connection.commit()

    def roll_back(self, connection: Connection) -> None:
        connection.rollback()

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

    def is_exhausted(self, error: DBAPIError) -> bool:
        """Whether the server has run out of something, such as disk space, or its storage has failed."""
        raise NotImplementedError

    def misconfiguration(self, error: DBAPIError) -> str | None:
        """The cause and the fix, if the error means that one of the server's settings rules Deadpool out."""
        return None

    def server_warnings(self, connection: Connection) -> list[str]:
        return []

    def row_security(self, connection: Connection, table: Table) -> tuple[bool, bool]:
        """Whether policies may hide rows of the table from this connection, and whether it has any rows."""
        return False, False

    def is_refusal(self, error: DBAPIError) -> bool:
        """Whether a constraint or a trigger has refused the write."""
        return isinstance(error, IntegrityError)

    def is_aborted(self, error: DBAPIError) -> bool:
        """Whether the statement was refused because an earlier one of its transaction had failed."""
        return False

    def for_sessions(self, engine: Engine) -> Engine:
        """The application's engine, as jobs' sessions use it."""
        return engine

    def make_transactional(self, connection: Connection) -> Undo:
        """Give one of the application's connections real, READ COMMITTED transactions, whatever its own settings."""
        sqlalchemy, pooled = connection.dialect, connection.connection
        raw: Any = pooled.dbapi_connection
        was_autocommit = drivers.is_autocommit(pooled.driver_connection)
        sqlalchemy.set_isolation_level(raw, "READ COMMITTED")

        def undo() -> None:
            sqlalchemy.reset_isolation_level(raw)
            if was_autocommit:
                sqlalchemy.set_isolation_level(raw, "AUTOCOMMIT")

        return undo

    def breaker(self, connection: Connection) -> Callable[[], None]:
        """A function with which another thread can end this connection's transaction and wake whoever waits on it."""
        return drivers.socket_closer(connection.dialect.driver, connection.connection.driver_connection)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        """Keep other workers from creating tables until this transaction ends."""
        yield

    def is_already_made(self, error: DBAPIError) -> bool:
        """Whether a worker that `schema_lock` does not reach has made this table, index or row first."""
        return False

    def replicate_locks(self, connection: Connection, key: Column[str], locked: Sequence[str]) -> None:
        """Have this transaction conflict with one that has locked the same rows on another server.

        The rows consist of their key alone, and this transaction has locked them.
        """

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        if self.arrays:
            return column == any_(bindparam(parameter, type_=ARRAY(column.type)))
        return column.in_(bindparam(parameter, expanding=True))

    def among_keys(self, key: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """`among`, for a list that may be long and is to be looked up by index."""
        # In an array, the values of a type that converts them are not always sent as they are one by one.
        if not (self.arrays and is_plain(key.type)):
            return key.in_(bindparam(parameter, expanding=True, type_=key.type))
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


_ROW_SECURITY = text("""
    WITH intents AS (SELECT to_regclass(:name) AS id),
    policies AS (
        SELECT polpermissive AS permissive, polcmd = '*' AND pg_get_expr(polqual, polrelid) = 'true' AS admits_all
        FROM pg_policy, intents
        WHERE polrelid = id AND EXISTS (
            SELECT FROM unnest(polroles) AS role WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END
        )
    )
    SELECT
        row_security_active(id) AND NOT (
            EXISTS (SELECT FROM policies WHERE permissive AND admits_all)
            AND NOT EXISTS (SELECT FROM policies WHERE NOT permissive)
        ),
        pg_stat_get_live_tuples(id) > 0
            OR EXISTS (SELECT FROM pg_partition_tree(id) WHERE pg_stat_get_live_tuples(relid) > 0)
    FROM intents
""")


class Postgres(Dialect):
    default_driver, extra = "psycopg", "postgres"
    # Prepared statements are session state, which a transaction pooler does not keep.
    connect_args = {"prepare_threshold": None}
    connect_timeout_drivers = ("psycopg", "psycopg2")
    location = "SELECT current_database()::text, current_user::text, current_schemas(false)::text"
    arrays = notifies = True

    def set_up(self, raw: Any, patience: float) -> None:
        raw.commit()  # What a connect listener has SET would otherwise be undone, or keep autocommit from being set.
        if hasattr(raw, "prepare_threshold"):
            raw.prepare_threshold = None

    def begin(self, patience: float) -> str:
        # Statistics on a queue are always stale. Left to them, the planner sorts a million rows to find ten.
        plans = "".join(f"SET LOCAL {each} = off; " for each in ("enable_sort", "enable_bitmapscan", "jit"))
        return (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {plans}SET LOCAL lock_timeout = 500; {self.limit_idling(patience)}"
        )

    # In autocommit, psycopg2's commit() and rollback() send nothing.
    def commit(self, connection: Connection) -> None:
        connection.exec_driver_sql("COMMIT")

    def roll_back(self, connection: Connection) -> None:
        connection.exec_driver_sql("ROLLBACK")

    def make_transactional(self, connection: Connection) -> Undo:
        connection.connection.commit()  # As in set_up.
        return super().make_transactional(connection)

    def limit_idling(self, patience: float) -> str:
        return f"SET LOCAL idle_in_transaction_session_timeout = {round(patience * 1000)}"

    def is_contention(self, error: DBAPIError) -> bool:
        return self._code(error) in ("40001", "40P01", "55P03")

    def is_read_only(self, error: DBAPIError) -> bool:
        return self._code(error) == "25006"

    def is_refusal(self, error: DBAPIError) -> bool:
        return self._code(error).startswith(("23", "P0001"))

    def is_exhausted(self, error: DBAPIError) -> bool:
        return self._code(error).startswith(("530", "531", "532", "533", "57P", "58"))

    def row_security(self, connection: Connection, table: Table) -> tuple[bool, bool]:
        quote = connection.dialect.identifier_preparer.quote_identifier
        name = ".".join(map(quote, filter(None, (connection.schema_for_object(table), table.name))))
        hides, has_rows = connection.execute(_ROW_SECURITY, {"name": name.replace("%%", "%")}).one()
        return hides, has_rows

    def is_aborted(self, error: DBAPIError) -> bool:
        return self._code(error) == "25P02"

    _code = staticmethod(drivers.sqlstate)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock(hashtext('deadpool'))")
        yield


STATEMENT_LOGGING = (
    "the server has binlog_format = STATEMENT, under which it refuses the READ COMMITTED writes that claims need; "
    "set binlog_format to ROW or MIXED"
)


class Mysql(Dialect):
    default_driver, extra = "pymysql", "mysql"
    connect_args = {"read_timeout": 10}
    connect_timeout_drivers = ("pymysql", "mysqldb")
    location = "SELECT database(), current_user()"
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
        return self._code(error) in (1020, 1205, 1213, 1684)

    def is_read_only(self, error: DBAPIError) -> bool:
        return self._code(error) in (1290, 1792, 1836)

    def is_refusal(self, error: DBAPIError) -> bool:
        return super().is_refusal(error) or self._code(error) in (1644, 3819, 4025)

    def is_exhausted(self, error: DBAPIError) -> bool:
        if isinstance(error, OperationalError) and self._code(error) == -1:  # mysql-connector's broken link.
            return True
        return self._code(error) in (3, 1021, 1026, 1030, 1037, 1040, 1041, 1047, 1053, 1114, 1203, 1226)

    def misconfiguration(self, error: DBAPIError) -> str | None:
        return STATEMENT_LOGGING if self._code(error) == 1665 else None

    def server_warnings(self, connection: Connection) -> list[str]:
        # Only a warning, since the binary log may leave this database out.
        query = "SELECT @@log_bin AND @@sql_log_bin AND @@binlog_format = 'STATEMENT'"
        return [STATEMENT_LOGGING] if connection.exec_driver_sql(query).scalar() else []

    _code = staticmethod(drivers.mysql_errno)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        name = "concat('deadpool.', left(database(), 50))"
        connection.exec_driver_sql(f"SELECT get_lock({name}, 600)")
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            connection.exec_driver_sql(f"SELECT release_lock({name})")

    def is_already_made(self, error: DBAPIError) -> bool:
        return self._code(error) in (1050, 1061, 1062)

    def replicate_locks(self, connection: Connection, key: Column[str], locked: Sequence[str]) -> None:
        # A lone server is spared the writes, which cost a job under AtMost(1) a tenth of its speed.
        if "deadpool_galera" not in connection.info:
            setting = connection.exec_driver_sql("SHOW GLOBAL VARIABLES LIKE 'wsrep_on'").first()
            connection.info["deadpool_galera"] = setting is not None and setting[1] == "ON"
        if not connection.info["deadpool_galera"]:
            return
        # Galera replicates neither a lock nor an UPDATE that changes nothing. InnoDB puts the new row in the old
        # one's record, so whoever waits for the lock still gets it. One at a time: a list may scan and lock others.
        for value in locked:
            connection.execute(delete(key.table).where(key == value))
            connection.execute(insert(key.table), {key.name: value})

    def exactly(self, column: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        as_bytes = cast(cast(column, mysql.CHAR(charset="utf8mb4")), LargeBinary)
        if isinstance(column.type, AsStored):
            return [column, func.coalesce(as_bytes, "")]  # It may be binary, and then its cast to text may be NULL.
        return [column, as_bytes] if isinstance(getattr(column.type, "impl", column.type), String) else [column]

    def upsert(self, table: Table, *, replace: tuple[str, ...] = (), add: tuple[str, ...] = ()) -> Executable:
        statement = mysql.insert(table)
        nothing = {column.name: column for column in table.primary_key}
        return statement.on_duplicate_key_update(_changes(table, statement.inserted, replace, add) or nothing)


class Sqlite(Dialect):
    default_driver = "pysqlite"
    connect_args = {"timeout": 60}
    location = "SELECT name, file FROM pragma_database_list WHERE name <> 'temp'"
    one_writer = True

    def set_up(self, raw: Any, patience: float) -> None:
        _use_legacy_transactions(raw)
        raw.commit()
        # SQLite polls ever more slowly for a lock, so many short waits get a fairer share than one long one.
        raw.execute(f"PRAGMA busy_timeout = {min(round(patience * 1000), 50)}")

    def begin(self, patience: float) -> str:
        return "BEGIN IMMEDIATE"

    def is_contention(self, error: DBAPIError) -> bool:
        return getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))

    def is_exhausted(self, error: DBAPIError) -> bool:
        names = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_NOMEM", "SQLITE_READONLY")
        return getattr(error.orig, "sqlite_errorname", "").startswith(names)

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

    def breaker(self, connection: Connection) -> Callable[[], None]:
        native = drivers.sqlite3_connection(connection.connection.driver_connection)

        def interrupt() -> None:
            native.interrupt()
            native.rollback()

        return interrupt


_LEGACY = -1  # sqlite3.LEGACY_TRANSACTION_CONTROL, from Python 3.12.
_DEFERRED_BEGIN = re.compile(r"\s*BEGIN(\s+DEFERRED)?(\s+TRANSACTION)?\s*;?\s*", re.IGNORECASE)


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
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    return statement, parameters


def _changes(table: Table, new: Any, replace: tuple[str, ...], add: tuple[str, ...]) -> dict[str, Any]:
    return {name: new[name] for name in replace} | {name: table.c[name] + new[name] for name in add}


DIALECTS: dict[str, Dialect] = {"postgresql": Postgres(), "mysql": Mysql(), "mariadb": Mysql(), "sqlite": Sqlite()}
