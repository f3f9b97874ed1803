"""MariaDB and MySQL: their error codes, two-step locking, index hints, collations and Galera."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import (
    URL,
    Column,
    ColumnElement,
    Connection,
    Integer,
    LargeBinary,
    String,
    Table,
    bindparam,
    case,
    cast,
    delete,
    func,
    insert,
    select,
    type_coerce,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.sql import Executable

from deadpool.model.column_types import AsStored
from deadpool.store.dialects import drivers, mysql_tls
from deadpool.store.dialects.base import (
    MOST,
    Backend,
    ColumnNames,
    Dialect,
    Home,
    Query,
    Record,
    skipping_locked,
    upsert_changes,
)
from deadpool.store.dialects.drivers import mysql_errno

MOST_PAGES = 16
IDS_FOR_EACH_ROW = 7
"""A range of ids is read only if it is at most this many times as long as the number of rows that are wanted."""
_SERVER = "concat(@@hostname, ':', @@port)"
STATEMENT_LOGGING = (
    "the server has binlog_format = STATEMENT, under which it refuses the READ COMMITTED writes that claims need; "
    "set binlog_format to ROW or MIXED"
)


class Mysql(Dialect):
    default_driver, extra = "pymysql", "mysql"
    location_query = "SELECT database(), current_user()"
    has_slow_lookups = True

    def connect_arguments(self, url: URL) -> tuple[URL, dict[str, Any], list[Callable[[Any, Any], None]]]:
        url, arguments, needs_tls = mysql_tls.split_ssl_mode(url)
        listeners: list[Callable[[Any, Any], None]] = [mysql_tls.refuse_plain_text] if needs_tls else []
        if url.get_driver_name() in ("pymysql", "mysqldb"):
            arguments["connect_timeout"] = 10
        if url.get_driver_name() == "pymysql" and "read_timeout" not in url.query:
            arguments["read_timeout"] = 10
            listeners.append(drivers.lift_read_timeout)
        return url, arguments, listeners

    def set_up(self, raw: Any, patience: float) -> None:
        with raw.cursor() as cursor:
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            lock_limits = "innodb_lock_wait_timeout = 1, lock_wait_timeout = 1"  # For rows, and for tables.
            cursor.execute(f"SET SESSION {lock_limits}, wait_timeout = {math.ceil(patience)}")

    def identify_backend(self, driver: str, raw: Any, native: Any) -> Backend:
        cursor = raw.cursor()
        cursor.execute(f"SELECT connection_id(), {_SERVER}, unix_timestamp()")
        id, server, seen_at = cursor.fetchall()[0]
        # A proxy greets with an id of its own, and may give the server's connection to other clients.
        return Backend(id if id == drivers.backend_id(driver, native) else None, server, seen_at)

    def end_backend(self, connection: Connection, backend: Backend) -> None:
        server, now = connection.exec_driver_sql(f"SELECT {_SERVER}, unix_timestamp()").one()
        uptime = int(connection.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Uptime'").one()[1])
        if server != backend.server or now - uptime > backend.seen_at:  # Ids begin again after a restart.
            return
        try:
            connection.exec_driver_sql(f"KILL {backend.id:d}")
        except DBAPIError as error:
            if mysql_errno(error) != 1094:  # It has ended by itself.
                raise

    def longest_idle(self, patience: float) -> float:
        return patience - 0.5  # wait_timeout, MySQL's only limit on an idle transaction, also ends idle connections.

    def begin(self, patience: float) -> str:
        return "START TRANSACTION"

    def begin_read(self, patience: float) -> str:
        return "START TRANSACTION READ ONLY"

    def locate(self, connection: Connection, table: str) -> Home:
        return Home(connection.exec_driver_sql("SELECT database()").scalar(), None)

    def can_roll_back_tables(self) -> bool:
        return False

    def is_contention(self, error: DBAPIError) -> bool:
        return mysql_errno(error) in (1020, 1205, 1213, 1684)

    def is_read_only(self, error: DBAPIError) -> bool:
        return mysql_errno(error) in (1290, 1792, 1836)

    def is_exhausted(self, error: DBAPIError) -> bool:
        if isinstance(error, OperationalError) and mysql_errno(error) == -1:  # mysql-connector's broken connection.
            return True
        return mysql_errno(error) in (3, 1021, 1026, 1030, 1037, 1040, 1041, 1047, 1053, 1114, 1203, 1226)

    def is_refusal(self, error: DBAPIError) -> bool:
        return super().is_refusal(error) or mysql_errno(error) in (1644, 3819, 4025)

    def is_already_made(self, error: DBAPIError) -> bool:
        return mysql_errno(error) in (1050, 1060, 1061, 1062)

    def misconfiguration(self, error: DBAPIError) -> str | None:
        return STATEMENT_LOGGING if mysql_errno(error) == 1665 else None

    def server_warnings(self, connection: Connection) -> list[str]:
        # Only a warning, since the binary log may leave this database out.
        query = "SELECT @@log_bin AND @@sql_log_bin AND @@binlog_format = 'STATEMENT'"
        return [STATEMENT_LOGGING] if connection.exec_driver_sql(query).scalar() else []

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
        as_bytes = cast(cast(column, mysql.CHAR(charset="utf8mb4")), LargeBinary)
        if isinstance(column.type, AsStored):
            return [column, func.coalesce(as_bytes, "")]  # It may be binary, and then its cast to text may be NULL.
        return [column, as_bytes] if isinstance(getattr(column.type, "impl", column.type), String) else [column]

    def index_hint(self, query: Query, table: Table, index: str) -> Query:
        return query.with_hint(table, f"FORCE INDEX (`{index.replace('`', '``')}`)")

    def index_tiebreak(self, table: Table) -> list[Column[Any]]:
        return list(table.primary_key)

    def reading_in_key_order(self, connection: Connection, rows: Query, id: Column[Any], most: int) -> Query:
        if isinstance(id.type, Integer) and rows.whereclause is not None:
            due_at = type_coerce(id.table.c.job_due_at, AsStored())
            first = rows.with_only_columns(id.label("dp_id"), due_at.label("dp_due_at")).subquery().c
            bounds = select(func.count(), func.min(first.dp_id), func.max(first.dp_id), func.max(first.dp_due_at))
            number, low, high, latest = connection.execute(bounds).one()
            if number and high - low < IDS_FOR_EACH_ROW * number:
                # Inside a CASE, so that the planner cannot choose the other index. Later rows would only cost time.
                is_wanted = case((due_at > latest, 0), (rows.whereclause, 1)) == 1
                return select(*rows.selected_columns).where(id.between(low, high), is_wanted)
        found = rows.with_only_columns(id.label("dp_id")).subquery()
        ids = select(found).order_by(found.c.dp_id).limit(most).subquery()  # Without a limit, the order is dropped.
        return select(*rows.selected_columns).join_from(ids, id.table, id == ids.c.dp_id)

    def upsert(self, table: Table, *, replace: ColumnNames = (), add: ColumnNames = ()) -> Executable:
        statement = mysql.insert(table)
        nothing = {column.name: column for column in table.primary_key}
        return statement.on_duplicate_key_update(upsert_changes(table, statement.inserted, replace, add) or nothing)

    def delete_by_id(self, connection: Connection, table: Table, ids: Sequence[int]) -> None:
        # Given a list, the server may scan a small table, and then waits for each row that it passes.
        connection.execute(delete(table).where(table.c.id == bindparam("dp_id")), [{"dp_id": each} for each in ids])

    def lock_rows(
        self, connection: Connection, query: Query, id: Column[Any], most: int, parameters: Mapping[str, Any]
    ) -> Sequence[Record]:
        # A locking scan would also hold index entries of rows that it only passed, and so deadlock with their
        # completion. So the ids are read first, a page at a time, and then locked by id.
        page, by_ids = _in_two_steps(query, id)
        rows: dict[Any, Record] = {}
        passed = 0
        for _ in range(MOST_PAGES):
            wanted = most - len(rows)
            ids = connection.execute(page, {**parameters, "dp_most": wanted, "dp_passed": passed}).scalars().all()
            locked = {row[0]: row for row in connection.execute(by_ids, {**parameters, "dp_ids": ids})} if ids else {}
            rows |= {each: locked[each] for each in ids if each in locked}
            passed += len(ids)
            if len(ids) < wanted or len(rows) == most:
                break
        return list(rows.values())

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


@functools.lru_cache
def _in_two_steps(query: Query, id: Column[Any]) -> tuple[Query, Query]:
    page = query.with_only_columns(id).limit(MOST).offset(bindparam("dp_passed", type_=Integer))
    by_ids = query.where(id.in_(bindparam("dp_ids", expanding=True, type_=id.type))).order_by(None)
    if next(iter(id.table.primary_key), None) is id:
        by_ids = by_ids.with_hint(id.table, "FORCE INDEX (PRIMARY)")
    return page, skipping_locked(by_ids, id)
