"""The operations in which databases differ, with a portable default for each that has one.

Dialects are given tables and statements, and know nothing of jobs. `patience` is the number of seconds that one of
our own transactions may take.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from socket import socket
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sqlalchemy import (
    URL,
    Column,
    ColumnElement,
    Connection,
    Engine,
    Integer,
    Row,
    Select,
    Table,
    Update,
    bindparam,
    delete,
    func,
    insert,
    null,
)
from sqlalchemy import Dialect as DriverDialect
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.sql import Executable
from sqlalchemy.types import TypeEngine

from deadpool.store.dialects import drivers

if TYPE_CHECKING:  # SQLAlchemy 2.0 cannot evaluate these.
    Query = Select[*tuple[Any, ...]]
    Record = Row[*tuple[Any, ...]]
else:
    Query, Record = Select, Row

Undo = Callable[[], None]
Cut = Callable[[], None]
"""Ends a connection's transaction from another thread, and wakes the thread that waits on it."""
Watch = Callable[[Cut], AbstractContextManager[None]]
Connect = Callable[[], AbstractContextManager[Connection]]
FailRow = Callable[[Connection, Any, str], None]
"""Fails the row with this id, for this reason."""
ColumnNames = tuple[str, ...]
MOST = bindparam("dp_most", type_=Integer)


class Backend(NamedTuple):
    """The server's side of a connection. Closing the socket does not end a statement that it is running."""

    id: int | None
    """None behind a pooler, where it changes from one transaction to the next."""
    server: str
    seen_at: float
    """When it had this id, in seconds by the server's clock. A later holder of the id is another."""
    after_begin: str | None = None
    """With no id: the statement that has a transaction end when its socket closes."""


class Home(NamedTuple):
    """The schema that our tables are in, and the search path by which coordination finds bare names."""

    schema: str | None
    search_path: str | None


class DueTimeRepair(Protocol):
    """Mends due times that plain SQL has written in a form that the database cannot compare with ours."""

    def is_needed(self, connection: Connection, now: float) -> bool: ...
    def repair(self, connection: Connection, fail: FailRow) -> None: ...
    def start_over(self) -> None: ...


class Dialect:
    """What the store asks of a database."""

    default_driver: str
    extra: str | None = None
    """The extra of ours that installs the default driver."""
    location_query: str
    """A query for which data a connection leads to."""
    has_one_writer = False
    """Whether a write locks the whole database."""
    may_cut_while_closing = True
    """Whether one thread may cut a connection that another is closing."""
    has_slow_lookups = False
    """Whether reading a column that an index lacks costs several times as much as reading the index, in any order."""

    # Connections

    def connect_arguments(self, url: URL) -> tuple[URL, dict[str, Any], list[Callable[[Any, Any], None]]]:
        """The URL, the connect arguments and the `connect` listeners for an engine that we create."""
        raise NotImplementedError

    def set_up(self, raw: Any, patience: float) -> None:
        """Prepare a connection that only coordination will use."""

    def longest_idle(self, patience: float) -> float:
        """The seconds after which the server may have dropped an unused connection of coordination's."""
        return math.inf

    def for_coordination(self, engine: Engine) -> None:
        """Prepare coordination's engine."""

    def for_sessions(self, engine: Engine) -> Engine:
        """The application's engine, as jobs' sessions use it."""
        return engine

    def make_transactional(self, connection: Connection) -> Undo:
        """Give one of the application's connections real, READ COMMITTED transactions, whatever its own settings."""
        sqlalchemy, pooled = connection.dialect, connection.connection
        raw: Any = pooled.dbapi_connection
        was_autocommit = drivers.is_autocommit(raw, pooled.driver_connection)
        if "isolation_level" in connection.get_execution_options():
            level = None  # SQLAlchemy has set one for this use, and will itself reset it.
        elif (level := connection.info.get("deadpool.isolation_level")) is None:
            level = connection.info["deadpool.isolation_level"] = sqlalchemy.get_isolation_level(raw)
            raw.rollback()
        sqlalchemy.set_isolation_level(raw, "READ COMMITTED")

        def undo() -> None:
            if level:
                sqlalchemy.set_isolation_level(raw, level)
            if was_autocommit:
                sqlalchemy.set_isolation_level(raw, "AUTOCOMMIT")

        return undo

    def cutter(self, driver: str, native: Any) -> Cut:
        """Make the function that cuts this connection."""
        return drivers.socket_closer(driver, native)

    async def wait_until_idle(self, native: Any) -> None:
        """Before an async driver's connection is closed, wait for any statement that a cancelled task has left.

        This is needed only without `may_cut_while_closing`, so that the statement can still be cut meanwhile.
        """

    def identify_backend(self, driver: str, raw: Any, native: Any) -> Backend | None:
        """Ask a new connection which backend it has, if there is a server."""
        return None

    def end_backend(self, connection: Connection, backend: Backend) -> None:
        """End another connection's statement and transaction, if the server still has that backend."""

    def cut_if_hung(self, cut: Cut) -> None:
        """Deal with a connection that has not answered for longer than our patience."""
        cut()

    def ping(self, engine: Engine, raw: Any, watch: Watch) -> None:
        """Raise if a pooled connection has died."""
        with watch(self.cutter(engine.driver, raw)):
            engine.dialect.do_ping(raw)

    # Coordination's transactions, on connections that are in autocommit

    def behind_other_writers(self, writers: threading.Lock) -> AbstractContextManager[object]:
        """Wait for this process's other writers, where the database would make a worse job of that."""
        return nullcontext()

    def begin(self, patience: float) -> str:
        raise NotImplementedError

    def begin_read(self, patience: float) -> str | None:
        """What begins reads that soon give up on a locked table, if tables can be locked."""
        return None

    def lock_as_writer(self, connection: Connection, table: Table) -> None:
        """Wait as a write to this table would, if there are locks that stop writes and let reads through."""

    def commit(self, connection: Connection) -> None:
        connection.commit()

    def roll_back(self, connection: Connection) -> None:
        connection.rollback()

    def locate(self, connection: Connection, table: str) -> Home:
        """Where this connection finds one of our tables by its bare name."""
        return Home(None, None)

    def before_outcome(self, connection: Connection, patience: float | None, home: Home) -> Undo:
        """Prepare a job's transaction for our own statements, until the function that is returned is called.

        They must find their tables whatever the job has set, and the server should end the transaction if we freeze.
        """
        return lambda: None

    def open_outer_transaction(self, connection: Connection) -> None:
        """See that releasing a savepoint on somebody else's connection commits nothing."""

    # Errors

    def is_contention(self, error: DBAPIError) -> bool:
        """Whether the statement lost to another transaction, so that running ours again may succeed."""
        raise NotImplementedError

    def is_read_only(self, error: DBAPIError) -> bool:
        return False

    def is_exhausted(self, error: DBAPIError) -> bool:
        """Whether the server has run out of something, such as disk space, or its storage has failed."""
        raise NotImplementedError

    def is_refusal(self, error: DBAPIError) -> bool:
        """Whether a constraint or a trigger has refused the write."""
        return isinstance(error, IntegrityError)

    def is_aborted(self, error: DBAPIError) -> bool:
        """Whether the statement was refused because an earlier one of its transaction had failed."""
        return False

    def is_already_made(self, error: DBAPIError) -> bool:
        """Whether a worker that `schema_lock` does not reach has made this table, index or row first."""
        return False

    def misconfiguration(self, error: DBAPIError) -> str | None:
        """The cause and the fix, if the error means that one of the server's settings rules Deadpool out."""
        return None

    # Tables

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        """Keep other workers from creating tables until this transaction ends."""
        yield

    def can_roll_back_tables(self) -> bool:
        """Whether creating a table leaves the transaction open."""
        return True

    def has_schemas(self) -> bool:
        return True

    def migrate_within(self, migrate: Callable[[], None]) -> bool:
        """Call `migrate`, which uses the caller's transaction, if that may block any other. Says whether it did."""
        return False

    def after_migrate(self, connection: Connection) -> None:
        """Tune a database that we were given only the URL of."""

    def server_warnings(self, connection: Connection) -> list[str]:
        return []

    def is_foreign_default(self, default: str) -> bool:
        """Whether a column's default is another database's SQL, which this one has accepted but cannot run."""
        return False

    def row_security(self, connection: Connection, table: Table) -> tuple[bool, bool]:
        """Whether policies may hide rows of the table from this connection, and whether it has any rows."""
        return False, False

    def returns_updated_rows(self, connection: Connection, table: Table) -> bool:
        """Whether an UPDATE of this table can return its rows just as a SELECT would then find them."""
        return False

    def due_time_repair(self, table: Table, id: Column[Any], update: Update) -> DueTimeRepair | None:
        """What must run before each poll of an intent table. `update` is an UPDATE of it that sets nothing yet."""
        return None

    # Statements

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """The condition that a column of ours is one of a parameter's list of values."""
        return column.in_(bindparam(parameter, expanding=True, type_=column.type))

    def among_ids(self, id: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """`among`, for a list of any type that may be long and is to be looked up by index."""
        return Dialect.among(self, id, parameter)

    def exactly(self, column: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        """What to compare or group by, so that an index can serve and letter case still matters."""
        return [column]

    def equal_in_index_order(self, column: ColumnElement[Any], value: ColumnElement[Any]) -> list[ColumnElement[bool]]:
        """Conditions for equality, under which an ORDER BY that starts with the column keeps to its index."""
        return list(map(operator.eq, self.exactly(column), self.exactly(value)))

    def byte_length(self, column: ColumnElement[Any]) -> ColumnElement[int]:
        """About how large a value of any type is, or NULL."""
        return func.length(column, type_=Integer)

    def takes_for_text(self, type_: TypeEngine[Any], driver: DriverDialect) -> bool:
        """Whether a CASE of such parameters may be typed as text, and so be refused by a column of another type."""
        return False

    def index_hint(self, query: Query, table: Table, index: str) -> Query:
        """Keep the query on an index that the planner is known to pass over."""
        return query

    def index_tiebreak(self, table: Table) -> list[Column[Any]]:
        """The columns by which rows that are equal in an index can be ordered at no cost."""
        return []

    def reading_in_key_order(self, connection: Connection, rows: Query, id: Column[Any], most: int) -> Query:
        """A query for the `most` rows that an index gives, which does not jump all over the table to fetch them.

        It may have further rows that meet the same conditions.
        """
        return rows

    def walks_keys_for_ties(self) -> bool:
        """Whether the planner may read the whole primary key to put rows that are equal in an index in its order."""
        return False

    def seeking_pending(self, state: Column[str]) -> list[ColumnElement[bool]]:
        """What a plain read of pending rows needs besides, to go straight to its place in their index."""
        return []

    def writes_if_bloated(self, table: Table, schema_map: Mapping[Any, Any] | None) -> ColumnElement[Any]:
        """How many writes the table has had, if its indexes hold many entries of rows that are gone, and else NULL."""
        return null()

    def pending_on_tenant_index(self, state: Column[str]) -> list[ColumnElement[bool]] | None:
        """Conditions for pending rows that keep the planner on the tenant index, if it needs keeping there."""
        return None

    def upsert(self, table: Table, *, replace: ColumnNames = (), add: ColumnNames = ()) -> Executable:
        """An INSERT that, where the primary key exists, replaces some columns and adds to others."""
        raise NotImplementedError

    def insert_many(self, connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
        """Insert rows that all name the same columns."""
        connection.execute(insert(table), rows)

    def upsert_many(
        self,
        connection: Connection,
        table: Table,
        rows: list[dict[str, Any]],
        *,
        replace: ColumnNames,
        add: ColumnNames,
    ) -> None:
        """`upsert` rows that all name the same columns, and whose keys differ."""
        connection.execute(_upsert(self, table, replace, add), rows)

    def insert_with_ids(self, connection: Connection, table: Table, rows: list[dict[str, Any]]) -> list[int]:
        """`insert_many`, returning the ids that the rows were given, in their order."""
        if len(rows) > 1 and connection.dialect.insert_executemany_returning:
            # Rows are numbered in the order in which they are sent, whatever the order in which they come back.
            return sorted(connection.execute(insert(table).returning(table.c.id), rows).scalars())
        keys: Any = (connection.execute(insert(table), row).inserted_primary_key for row in rows)
        return [key[0] for key in keys]

    def delete_by_id(self, connection: Connection, table: Table, ids: Sequence[int]) -> None:
        """Delete these rows of one of our tables, without waiting for others that have not been committed."""
        connection.execute(delete(table).where(self.among(table.c.id, "ids")), {"ids": ids})

    # Locks and claims

    def lock_rows(
        self, connection: Connection, query: Query, id: Column[Any], most: int, parameters: Mapping[str, Any]
    ) -> Sequence[Record]:
        """Read and lock the first `most` rows of a query whose first column is `id`, passing over locked ones."""
        return connection.execute(_first_unlocked(query, id), {**parameters, "dp_most": most}).all()

    def locked_by_others(self, connection: Connection, query: Query, id: Column[Any], ids: Sequence[Any]) -> set[Any]:
        """Which of these rows another transaction may be writing to. `query` selects the ids in `dp_ids`."""
        return set(ids) - set(connection.execute(skipping_locked(query, id), {"dp_ids": ids}).scalars())

    def replicate_locks(self, connection: Connection, key: Column[str], locked: Sequence[str]) -> None:
        """Have this transaction conflict with one that has locked the same rows on another server.

        The rows consist of their key alone, and this transaction has locked them.
        """

    def claim_at_once(self, due: Query, mark: Update, id: Column[Any], runs_alone: str) -> Update | None:
        """One statement that runs `mark` on the first `dp_most` unlocked rows of `due`, if the database can do that.

        It marks none if any of those rows has more than 0 in the column `runs_alone`, or if it has waited for so long
        that the least `patience` may have run out.
        """
        return None

    def candidates_of_many(
        self, due_of: Callable[[ColumnElement[Any]], Query], id: Column[Any], tenant: ColumnElement[Any]
    ) -> Query | None:
        """One query that locks `dp_shares` rows for each of `dp_tenants`, if the database can do that.

        Its last column is the tenant's position in that list, from 1.
        """
        return None

    def next_tenants(
        self, connection: Connection, first_rows: Query, tenant: ColumnElement[Any], after: Any, most: int
    ) -> list[Record]:
        """The first row of each of the next `most` tenants. `first_rows` has the tenant first, and a limit of 1."""
        rows: list[Record] = []
        while len(rows) < most:
            query = first_after(first_rows, tenant, after is None)
            if (row := connection.execute(query, {"dp_after": after}).first()) is None:
                break
            rows.append(row)
            after = row[0]
        return rows

    # Wake-ups between processes

    def notify(self, connection: Connection, topic: int) -> None:
        """Tell other processes' workers, on a connection that is between transactions."""

    def listen(self, connect: Connect, driver: str, watch: Watch, stop: socket) -> Generator[list[int], None, None]:
        """Listen, and yield the topics that have come in: several times a second, and at once if `stop` is readable."""
        yield from ()


def skipping_locked(query: Query, id: Column[Any]) -> Query:
    # key_share, or a row could not be locked while the application inserts a child of it.
    return query.with_for_update(skip_locked=True, key_share=True, of=id.table)


@functools.lru_cache
def _upsert(dialect: Dialect, table: Table, replace: ColumnNames, add: ColumnNames) -> Executable:
    return dialect.upsert(table, replace=replace, add=add)


def upsert_changes(table: Table, new: Any, replace: ColumnNames, add: ColumnNames) -> dict[str, Any]:
    return {name: new[name] for name in replace} | {name: table.c[name] + new[name] for name in add}


def on_conflict(statement: postgresql.Insert | sqlite.Insert, replace: ColumnNames, add: ColumnNames) -> Executable:
    """An upsert as PostgreSQL and SQLite both write it."""
    table: Any = statement.table
    if changes := upsert_changes(table, statement.excluded, replace, add):
        return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)
    return statement.on_conflict_do_nothing()


@functools.lru_cache
def first_after(first_rows: Query, tenant: ColumnElement[Any], from_start: bool) -> Query:
    return first_rows.where(tenant.is_not(None) if from_start else tenant > bindparam("dp_after"))


@functools.lru_cache
def _first_unlocked(query: Query, id: Column[Any]) -> Query:
    return skipping_locked(query.limit(MOST), id)
