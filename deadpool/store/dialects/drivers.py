"""What differs between the drivers of one database. Every use of a driver's private names is here."""

import os
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

TESTED = {
    "postgresql": ("psycopg", "psycopg2", "asyncpg"),
    "mysql": ("pymysql", "mysqldb", "aiomysql"),
    "mariadb": ("pymysql", "mysqldb", "aiomysql"),
    "sqlite": ("pysqlite", "aiosqlite"),
}
_TLS_OPTIONS = {
    "asyncpg": "for TLS, write ssl=require or ssl=verify-full",
    "aiomysql": "for TLS, write ssl_ca=FILE, with the host's CA certificate",
    "pymysql": "for TLS, write ssl_ca=FILE, or give Deadpool the URL itself with ssl-mode=REQUIRED",
    "mysqldb": "for TLS, write ssl_mode=REQUIRED or ssl_ca=FILE",
}
# These drivers have no public way to their socket. The others have fileno().
_SOCKETS: dict[str, Callable[[Any], Any]] = {
    "asyncpg": lambda native: native._transport.get_extra_info("socket"),
    "aiomysql": lambda native: native._writer.get_extra_info("socket"),
    "pymysql": attrgetter("_sock"),
    "pg8000": attrgetter("_usock"),
    "mysqlconnector": attrgetter("_socket.sock"),
}


def warn_if_untested(engine: Engine) -> list[str]:
    """A warning, if the engine's driver is not one that the suite covers."""
    tested = TESTED[engine.dialect.name]
    if engine.driver in tested:
        return []
    return [
        f"the driver {engine.driver} is untested: with it, Deadpool may miss a lock conflict or an outage, and may be "
        f"unable to close the connection of an attempt that has timed out; the tested drivers are {', '.join(tested)}"
    ]


def package_of(driver: str) -> str:
    return "mysqlclient" if driver == "mysqldb" else driver


def unknown_option(driver: str, error: TypeError) -> str:
    """The cause and the fix, for a URL with an option that the driver's `connect` has refused."""
    about_tls = "ssl" in str(error).lower() or "tls" in str(error).lower()
    fix = _TLS_OPTIONS.get(driver, "write it as that driver names it") if about_tls else "remove it from the URL"
    return f"the driver {driver} does not take one of the URL's options ({error}); {fix}"


def sqlstate(error: DBAPIError) -> str:
    """PostgreSQL's five-character code for the error, or "" if the server did not send it."""
    fields = next(iter(getattr(error.orig, "args", ())), None)
    if isinstance(fields, dict):  # pg8000 passes the server's message on as it came.
        return str(fields.get("C", ""))
    return getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None) or ""


def mysql_errno(error: DBAPIError) -> object:
    return getattr(error.orig, "errno", None) or next(iter(getattr(error.orig, "args", ())), None)


def is_autocommit(raw: Any, native: Any) -> bool:
    """Whether a connection to a server commits each statement by itself. For asyncpg, only the adapter knows."""
    return bool(native.get_autocommit() if hasattr(native, "get_autocommit") else getattr(raw, "autocommit", False))


def lift_read_timeout(raw: Any, _: object) -> None:
    """A `connect` listener. Only read_timeout limits PyMySQL's handshake, but a job's queries may take longer."""
    raw._read_timeout = None


def sqlite3_connection(native: Any) -> Any:
    """The sqlite3 connection itself. aiosqlite's wrapper has no `autocommit`, and its `interrupt` must be awaited."""
    return getattr(native, "_conn", native)


def socket_closer(driver: str, native: Any) -> Callable[[], None]:
    """A function with which any thread can shut this connection's socket, and so wake the thread that waits on it.

    Call this on the connection's own thread: mysqlclient gives its descriptor to no other while a query runs.
    """
    descriptor = inode = None
    # A connection that has died raises the driver's own error here. Its next statement gets it replaced.
    with suppress(Exception):
        descriptor = _descriptor(driver, native)
        inode = os.fstat(descriptor).st_ino

    def close() -> None:
        if descriptor is None or inode is None:
            raise NotImplementedError(f"the socket of the driver {driver} cannot be reached")
        # The connection may have closed meanwhile, and its descriptor's number may now be another socket's.
        with suppress(OSError):
            duplicate = os.dup(descriptor)
            if os.fstat(duplicate).st_ino != inode:
                os.close(duplicate)
                return
            with socket.socket(fileno=duplicate) as twin:
                twin.shutdown(socket.SHUT_RDWR)

    return close


def has_received_nothing(driver: str, native: Any) -> bool:
    """Whether an idle connection's socket is known to be open, with nothing to read. It does not wait."""
    with suppress(Exception):
        return not select.select([_descriptor(driver, native)], [], [], 0)[0]
    return False


def _descriptor(driver: str, native: Any) -> int:
    return int((_SOCKETS[driver](native) if driver in _SOCKETS else native).fileno())


def backend_id(driver: str, native: Any) -> int | None:
    """The id that the server, or a pooler in its place, gave this connection."""
    if driver in TESTED["mysql"]:
        return int(native.thread_id())
    if driver == "asyncpg":
        return int(native.get_server_pid())
    return int(native.info.backend_pid) if driver in ("psycopg", "psycopg2") else None


def can_listen(driver: str) -> bool:
    return driver in ("psycopg", "psycopg2")


def notifications(driver: str, native: Any) -> Iterator[str]:
    """The payloads of the notifications that have arrived. It does not wait."""
    if driver == "psycopg":
        native.pgconn.consume_input()
        while each := native.pgconn.notifies():
            yield each.extra.decode(errors="replace")
    else:
        native.poll()
        while native.notifies:
            yield native.notifies.pop(0).payload


def read_text(connection: Connection, query: str) -> str:
    """The text in the first column of a query that can be repeated, in a PostgreSQL connection's transaction.

    With psycopg 3 it calls libpq directly. That gives up the GIL once, where a cursor would do so many times.
    """
    if _is_sync_psycopg(connection):
        native: Any = connection.connection.driver_connection
        with suppress(Exception):  # Running it again, below, raises the error as SQLAlchemy's own.
            if native.info.transaction_status.name == "INTRANS":
                return str(native.pgconn.exec_(query.encode()).get_value(0, 0).decode(native.info.encoding))
    return str(connection.exec_driver_sql(query).scalar())


def execute_and_commit(connection: Connection, statement: str) -> None:
    """Run one statement on a PostgreSQL connection that is between transactions, and leave its settings as they are."""
    raw: Any = connection.connection.dbapi_connection
    if _is_sync_psycopg(connection):  # With no BEGIN and COMMIT around it, which saves two round trips.
        from psycopg import OperationalError, generators

        raw.pgconn.send_query(statement.encode())
        for result in raw.wait(generators.execute(raw.pgconn)):
            if result.error_message:
                raise OperationalError(result.error_message)
    else:
        raw.cursor().execute(statement)
        raw.commit()


def _is_sync_psycopg(connection: Connection) -> bool:
    return connection.dialect.driver == "psycopg" and not connection.dialect.is_async
