"""PostgreSQL: its transactions, error codes, row-level security, and LISTEN and NOTIFY."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import URL, Connection, Table, text
from sqlalchemy.exc import DBAPIError

from deadpool.store.dialects import drivers
from deadpool.store.dialects.base import Connect, Undo
from deadpool.store.dialects.drivers import sqlstate
from deadpool.store.dialects.postgresql_statements import PostgresqlStatements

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


class Postgresql(PostgresqlStatements):
    default_driver, extra = "psycopg", "postgres"
    location_query = "SELECT current_database()::text, current_user::text, current_schemas(false)::text"

    def connect_arguments(self, url: URL) -> tuple[URL, dict[str, Any], list[Callable[[Any, Any], None]]]:
        # Prepared statements are session state, which a transaction pooler does not keep.
        by_driver: dict[str, dict[str, Any]] = {
            "psycopg": {"connect_timeout": 10, "prepare_threshold": None},
            "psycopg2": {"connect_timeout": 10},
        }
        return url, by_driver.get(url.get_driver_name(), {}), []

    def set_up(self, raw: Any, patience: float) -> None:
        raw.commit()  # What a connect listener has SET would otherwise be undone, or keep autocommit from being set.
        if hasattr(raw, "prepare_threshold"):
            raw.prepare_threshold = None

    def make_transactional(self, connection: Connection) -> Undo:
        connection.connection.commit()  # As in set_up.
        return super().make_transactional(connection)

    def begin(self, patience: float) -> str:
        # Statistics on a queue are always stale. Left to them, the planner sorts a million rows to find ten.
        plans = "".join(f"SET LOCAL {each} = off; " for each in ("enable_sort", "enable_bitmapscan", "jit"))
        return f"BEGIN ISOLATION LEVEL READ COMMITTED; {plans}SET LOCAL lock_timeout = 500; {_idle_limit(patience)}"

    # In autocommit, psycopg2's commit() and rollback() send nothing.
    def commit(self, connection: Connection) -> None:
        connection.exec_driver_sql("COMMIT")

    def roll_back(self, connection: Connection) -> None:
        connection.exec_driver_sql("ROLLBACK")

    def limit_idling(self, connection: Connection, patience: float) -> None:
        connection.exec_driver_sql(_idle_limit(patience))

    def is_contention(self, error: DBAPIError) -> bool:
        return sqlstate(error) in ("40001", "40P01", "55P03")

    def is_read_only(self, error: DBAPIError) -> bool:
        return sqlstate(error) == "25006"

    def is_exhausted(self, error: DBAPIError) -> bool:
        return sqlstate(error).startswith(("530", "531", "532", "533", "57P", "58"))

    def is_refusal(self, error: DBAPIError) -> bool:
        return sqlstate(error).startswith(("23", "P0001"))

    def is_aborted(self, error: DBAPIError) -> bool:
        return sqlstate(error) == "25P02"

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock(hashtext('deadpool'))")
        yield

    def row_security(self, connection: Connection, table: Table) -> tuple[bool, bool]:
        parts = filter(None, (connection.schema_for_object(table), table.name))
        name = ".".join('"' + part.replace('"', '""') + '"' for part in parts)
        hides, has_rows = connection.execute(_ROW_SECURITY, {"name": name}).one()
        return hides, has_rows

    def notify(self, connection: Connection, topic: int) -> None:
        raw = connection.connection.dbapi_connection
        drivers.execute_and_commit(connection.dialect.driver, raw, f"NOTIFY deadpool, '{topic}'")

    def listen(self, connect: Connect, driver: str, stopped: threading.Event) -> Iterator[int | None]:
        if not drivers.can_listen(driver):
            return
        with connect() as connection:
            native: Any = connection.connection.driver_connection
            # Behind a pooler, LISTEN would be left on a server connection that others go on to use.
            if connection.exec_driver_sql("SELECT pg_backend_pid()").scalar() != native.info.backend_pid:
                return
            connection.exec_driver_sql("LISTEN deadpool")
            yield None
            while not stopped.is_set():
                for payload in drivers.notifications(driver, native, 0.25):
                    if payload.isdecimal():
                        yield int(payload)
                    if stopped.is_set():
                        break


def _idle_limit(patience: float) -> str:
    return f"SET LOCAL idle_in_transaction_session_timeout = {round(patience * 1000)}"
