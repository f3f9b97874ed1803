"""PostgreSQL: its transactions, error codes, row-level security, and LISTEN and NOTIFY."""

import selectors
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from socket import socket
from typing import Any

from sqlalchemy import URL, Connection, Table, text
from sqlalchemy.exc import DBAPIError

from deadpool.store.dialects import drivers
from deadpool.store.dialects.base import Backend, Connect, Home, Undo, Watch
from deadpool.store.dialects.drivers import sqlstate
from deadpool.store.dialects.postgresql_statements import PostgresqlStatements, quoted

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
_HAS_AFTER_UPDATE_TRIGGER = text("""
    SELECT EXISTS (
        SELECT FROM pg_trigger
        WHERE tgrelid IN (SELECT to_regclass(:name) UNION SELECT relid FROM pg_partition_tree(to_regclass(:name)))
            AND NOT tgisinternal AND tgtype & 18 = 16
    )
""")
"""In `tgtype`, 16 stands for UPDATE and 2 for BEFORE."""
_IDLE_LIMIT = "idle_in_transaction_session_timeout"
_LOCATE = text("""
    SELECT
        (SELECT nspname::text FROM pg_class c, pg_namespace n
            WHERE c.oid = to_regclass(:name) AND n.oid = relnamespace),
        current_setting('search_path')
""")
_SET_SEARCH_PATH = text("SELECT set_config('search_path', :path, true)")
_SERVER = "extract(epoch FROM pg_postmaster_start_time())::text"
_IDENTIFY = f"""
    SELECT pg_backend_pid(), {_SERVER}, extract(epoch FROM clock_timestamp())::float8,
        current_setting('server_version_num')::int >= 140000 AND version() !~ 'Visual C|mingw'
"""
_END_BACKEND = text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = :id AND {_SERVER} = :server AND extract(epoch FROM backend_start) <= :seen_at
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

    def identify_backend(self, driver: str, raw: Any, native: Any) -> Backend:
        cursor = raw.cursor()
        cursor.execute(_IDENTIFY)
        pid, server, seen_at, can_watch_socket = cursor.fetchone()
        if pid == drivers.backend_id(driver, native):
            return Backend(pid, server, seen_at)
        watch = "SET LOCAL client_connection_check_interval = 200" if can_watch_socket else None
        return Backend(None, server, seen_at, watch)

    def end_backend(self, connection: Connection, backend: Backend) -> None:
        connection.exec_driver_sql("SET LOCAL ROLE NONE")  # A role that a listener has set may not signal the login's.
        connection.execute(_END_BACKEND, {"id": backend.id, "server": backend.server, "seen_at": backend.seen_at})

    def begin_read(self, patience: float) -> str:
        return self.begin(patience)

    def lock_as_writer(self, connection: Connection, table: Table) -> None:
        # CREATE INDEX takes such a lock. LOCK TABLE would need more rights than the worker's role may have.
        plan = f"EXPLAIN UPDATE {_quoted(connection, table)} SET job_version = job_version WHERE false"
        connection.exec_driver_sql(plan, execution_options={"no_parameters": True})

    def begin(self, patience: float) -> str:
        # Statistics on a queue are always stale. Left to them, the planner sorts a million rows to find ten.
        plans = "".join(f"SET LOCAL {each} = off; " for each in ("enable_sort", "enable_bitmapscan", "jit"))
        idle_limit = f"SET LOCAL {_IDLE_LIMIT} = {round(patience * 1000)}"
        return f"BEGIN ISOLATION LEVEL READ COMMITTED; {plans}SET LOCAL lock_timeout = 500; {idle_limit}"

    # In autocommit, psycopg2's commit() and rollback() send nothing.
    def commit(self, connection: Connection) -> None:
        connection.exec_driver_sql("COMMIT")

    def roll_back(self, connection: Connection) -> None:
        connection.exec_driver_sql("ROLLBACK")

    def locate(self, connection: Connection, table: str) -> Home:
        return Home(*connection.execute(_LOCATE, {"name": table}).one())

    def before_outcome(self, connection: Connection, patience: float | None, home: Home) -> Undo:
        limit = f", set_config('{_IDLE_LIMIT}', '{round(patience * 1000)}', true)" if patience else ""
        theirs = drivers.read_text(connection, f"SELECT current_setting('search_path'){limit}")

        def set_path(path: object) -> None:
            if theirs != home.search_path:
                connection.execute(_SET_SEARCH_PATH, {"path": path})

        set_path(home.search_path)
        return lambda: set_path(theirs)  # The job's deferred triggers and commit listeners are still to run.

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
        # An ALTER TABLE that waits has every other statement on its table queue behind it.
        connection.exec_driver_sql("SET LOCAL lock_timeout = 500")
        yield
        connection.exec_driver_sql("SET LOCAL lock_timeout = DEFAULT")  # The transaction may be a test's, and go on.

    def row_security(self, connection: Connection, table: Table) -> tuple[bool, bool]:
        hides, has_rows = connection.execute(_ROW_SECURITY, {"name": _quoted(connection, table)}).one()
        return hides, has_rows

    def returns_updated_rows(self, connection: Connection, table: Table) -> bool:
        # RETURNING would miss what an AFTER UPDATE trigger writes to the row.
        return not connection.scalar(_HAS_AFTER_UPDATE_TRIGGER, {"name": _quoted(connection, table)})

    def notify(self, connection: Connection, topic: int) -> None:
        drivers.execute_and_commit(connection, f"NOTIFY deadpool, '{topic}'")

    def listen(self, connect: Connect, driver: str, watch: Watch, stop: socket) -> Generator[list[int], None, None]:
        if not drivers.can_listen(driver):
            return
        with connect() as connection, selectors.DefaultSelector() as selector:
            native: Any = connection.connection.driver_connection
            with watch(self.cutter(driver, native)):
                # Behind a pooler, LISTEN would be left on a server connection that others go on to use.
                if connection.exec_driver_sql("SELECT pg_backend_pid()").scalar() != drivers.backend_id(driver, native):
                    return
                connection.exec_driver_sql("LISTEN deadpool")
            for each in (native.fileno(), stop):
                selector.register(each, selectors.EVENT_READ)
            while True:
                yield [int(payload) for payload in drivers.notifications(driver, native) if payload.isdecimal()]
                selector.select(0.25)


def _quoted(connection: Connection, table: Table) -> str:
    return quoted(connection.schema_for_object(table), table.name)
