"""Short transactions on coordination's own connections, repeated if they lose to another."""

import functools
import logging
import math
import os
import random
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, delete, event, insert
from sqlalchemy.exc import DBAPIError, DisconnectionError
from sqlalchemy.ext.asyncio import AsyncEngine

from deadpool.model.errors import PolicyError, SetupError
from deadpool.model.policies import is_name
from deadpool.model.text import headline
from deadpool.rules.repeats import RepeatCounter
from deadpool.store.db import errors
from deadpool.store.db.clock import Clock
from deadpool.store.db.engines import BACKEND, coordination_engine, note_idle, open_engine, read_url, seconds_idle
from deadpool.store.db.transaction import Transaction, with_schema_map
from deadpool.store.dialects import DIALECTS, Dialect, drivers
from deadpool.store.dialects.base import Backend, Cut, Home
from deadpool.store.schema.tables import Tables, tables_in

SIMULATED = "deadpool.simulated"
"""In the `info` of a simulation's sessions, or of the test's connection: the simulation's Database."""
LONGEST_WAIT_FOR_END = 2.0
JUST_USED = 0.02
"""A connection that has been idle for fewer seconds than this needs no ping, if its socket is still open."""
LONGEST_SCHEMA = 63
log = logging.getLogger("deadpool")
T = TypeVar("T")


class Database:
    """The application's engine, for jobs' sessions, and one of our own, for *coordination*: everything else."""

    def __init__(
        self,
        database: str | URL | Engine,
        patience: float,
        threads: int,
        async_engine: AsyncEngine | None,
        owns_engine: bool,
        schema: str | None,
    ) -> None:
        if not isinstance(async_engine, AsyncEngine | None):
            raise SetupError(f"async_engine is of type {type(async_engine).__name__}; use create_async_engine(...)")
        self.url = self._read_url(database)
        self.dialect = DIALECTS[self.url.get_backend_name()]
        self.tables = tables_in(_checked_schema(schema, self.dialect))
        self.is_simulated = False
        self._home: Home | None = None
        self.clock, self.patience = Clock(), patience
        self.owns_engine = owns_engine or not isinstance(database, Engine)
        self.application = database if isinstance(database, Engine) else open_engine(self.url, self.dialect, threads)
        self.coordination = coordination_engine(self.application, self.dialect, patience, self.watched)
        if self.owns_engine:
            event.listen(self.application, "checkin", note_idle)
            event.listen(self.application, "checkout", self._ping)
        self.schema_map = self.application.get_execution_options().get("schema_translate_map")
        self.async_engine = async_engine
        self.sessions = self.dialect.for_sessions(self.application)
        self.async_sessions = self.dialect.for_sessions(async_engine.sync_engine) if async_engine else None
        self.locations: dict[Engine, list[tuple[object, ...]]] = {}
        """Which data each engine was found to lead to, for children to compare their own with."""
        self.outage_at = -math.inf
        self.stored_errors = RepeatCounter(period=3600)
        self._in_use_since: dict[Cut, tuple[float, Backend | None, int]] = {}
        """For each connection in use: since when, its backend, and the thread that uses it."""
        self._given_up: set[int] = set()
        self._writers = threading.Lock()
        _OPEN.add(self)

    _read_url = staticmethod(read_url)

    def __str__(self) -> str:
        # The query may hold a password too.
        return self.url.set(query={}).render_as_string(hide_password=True)

    def read(self, work: Callable[[Transaction], T]) -> T:
        """Run statements that each commit by themselves."""
        return self._with_repeats(work, None, self.patience)

    def read_unless_locked(self, work: Callable[[Transaction], T]) -> T:
        """`read`, but raise `TableLocked` within a second or so if it has to wait for a table."""
        if (begin := self.dialect.begin_read(self.patience)) is None:
            return self.read(work)
        try:
            return self._with_repeats(work, begin, 0)
        except errors.Busy as error:
            raise errors.as_kind(errors.TableLocked, error) from error.orig

    def write(self, work: Callable[[Transaction], T], *, within: float | None = None) -> T:
        """Run `work` in a transaction, and again if it loses to another, for up to `within` seconds."""
        return self._with_repeats(work, self.dialect.begin(self.patience), self.patience if within is None else within)

    def on(self, connection: Connection) -> Transaction:
        """Let the store's statements run on somebody else's connection."""
        return Transaction(connection, self.dialect, self.clock, self.tables)

    def locate_tables(self) -> Home:
        """Ask, once, where bare names lead."""
        if self._home is None:
            self._home = self.read(lambda each: self.dialect.locate(each.connection, self.tables.formats.name))
        return self._home

    @property
    def qualified_tables(self) -> Tables:
        """Our tables, by names that reach them from any connection."""
        mapped = (self.schema_map or {}).get(self.tables.schema, self.tables.schema)
        return tables_in(mapped or (self._home and self._home.schema) or None)

    @contextmanager
    def in_jobs_transaction(self, connection: Connection) -> Iterator[Transaction]:
        """Let the store's statements end a job's transaction, and reach their tables whatever the job has set."""
        patience = None if self.is_simulated else self.patience  # A test's transaction goes on, and may idle.
        undo = self.dialect.before_outcome(connection, patience, self.locate_tables())
        with with_schema_map(connection, self.schema_map):
            yield self.on(connection)
        undo()

    def driver_warnings(self) -> list[str]:
        engines = [self.application, *([self.async_engine.sync_engine] if self.async_engine else [])]
        return [warning for engine in engines for warning in drivers.warn_if_untested(engine)]

    def note_outage(self) -> None:
        self.outage_at = self.clock.monotonic()

    def cutter(self, connection: Connection) -> Cut:
        """The function with which any thread can cut this connection. It never blocks, and it logs a failure."""
        if "deadpool.cut" not in connection.info:
            cut = self.dialect.cutter(connection.dialect.driver, connection.connection.driver_connection)
            connection.info["deadpool.cut"] = functools.partial(_logging_failure, cut)
        return connection.info["deadpool.cut"]  # type: ignore[no-any-return]

    @contextmanager
    def watched(self, cut: Cut, backend: Backend | None = None) -> Iterator[None]:
        """Let `cut_hung_connections` end this use of a connection if the server stops answering."""
        self._in_use_since[cut] = time.monotonic(), backend, threading.get_ident()
        try:
            yield
        finally:
            self._in_use_since.pop(cut, None)

    def cut_hung_connections(self) -> None:
        for cut, (since, backend, _) in list(self._in_use_since.items()):
            if time.monotonic() - since > self.patience and self._in_use_since.pop(cut, None) is not None:
                _logging_failure(functools.partial(self.dialect.cut_if_hung, cut))
                self.end_backend(backend)

    def give_up(self, threads: Collection[int]) -> None:
        """End what these threads are waiting for in the database, and keep them from sending it again."""
        for cut, (_, backend, thread) in list(self._in_use_since.items()):
            if thread in threads:
                self._given_up.add(thread)
                self.end_backend(backend)()
                _logging_failure(functools.partial(self.dialect.cut_if_hung, cut))

    def end_backend(self, backend: Backend | None) -> Callable[[], object]:
        """Have the server end the statement and the transaction of a connection that we have given up.

        It never blocks. The function that it returns waits, for a short time, until the server has been told.
        """
        if backend is None or backend.id is None:
            return lambda: None

        def end() -> None:
            try:
                self.write(lambda transaction: self.dialect.end_backend(transaction.connection, backend))
            except Exception as error:
                _log_not_ended(error)

        thread = threading.Thread(target=end, name="deadpool-end-backend", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # The process is at its limit of threads. The caller must still cut the link.
            _log_not_ended(error)
            return lambda: None
        return functools.partial(thread.join, LONGEST_WAIT_FOR_END)

    def close(self) -> None:
        self.coordination.dispose()
        if self.owns_engine:
            self.application.dispose()

    def _ping(self, raw: Any, record: Any, proxy: object) -> None:
        """A `checkout` listener, in place of pool_pre_ping, which would wait for ever on a connection that hangs."""
        if (idle := seconds_idle(record)) is None:
            return
        # A firewall drops only links that have long been idle, and a close by the server makes the socket readable.
        if idle < JUST_USED and drivers.has_received_nothing(self.application.driver, raw):
            return
        try:
            self.dialect.ping(self.application, raw, self.watched)
        except Exception as error:
            raise DisconnectionError from error

    def _with_repeats(self, work: Callable[[Transaction], T], begin: str | None, within: float) -> T:
        deadline, may_reconnect, has_room = time.monotonic() + within, True, False
        self._given_up.discard(threading.get_ident())
        while True:
            committing = False
            try:
                with (
                    self.dialect.behind_other_writers(self._writers) if begin else nullcontext(),
                    self.coordination.connect() as connection,
                    self.watched(self.cutter(connection), connection.info[BACKEND]),
                ):
                    if begin is None:
                        return work(self.on(connection))
                    with self._rolled_back_on_error(connection):
                        connection.exec_driver_sql(begin)
                        result = work(self.on(connection))
                        committing = True
                        self.dialect.commit(connection)
                    return result
            except DBAPIError as error:
                if threading.get_ident() in self._given_up:
                    raise errors.translated(self.dialect, error) from error.orig
                # Only this table or this row may be out of room, and that is no outage.
                is_exhausted = self.dialect.is_exhausted(error) and not error.connection_invalidated
                if work is not trial_write and is_exhausted and not committing:
                    if has_room:
                        raise
                    if has_room := self._has_room():
                        continue
                self._note_error(error)
                # A connection that died in the pool is worth one more try. A commit that got no reply may have landed.
                if error.connection_invalidated and may_reconnect and not committing:
                    may_reconnect = False
                elif self.dialect.is_contention(error) and time.monotonic() < deadline:
                    time.sleep(random.uniform(0, 0.005))
                else:
                    raise errors.translated(self.dialect, error) from error.orig

    def _has_room(self) -> bool:
        try:
            self.write(trial_write)
        except DBAPIError:
            return False
        return True

    def _note_error(self, error: DBAPIError) -> None:
        if cause := self.dialect.misconfiguration(error):
            raise SetupError(cause) from error
        if errors.is_outage(self.dialect, error):
            self.note_outage()
        # After a failover, the pooled connections may lead to what is now a read-only replica.
        if self.dialect.is_read_only(error):
            self.coordination.dispose()

    @contextmanager
    def _rolled_back_on_error(self, connection: Connection) -> Iterator[None]:
        try:
            yield
        except BaseException:
            try:
                self.dialect.roll_back(connection)
            except Exception:
                connection.invalidate()
            raise


def trial_write(transaction: Transaction) -> None:
    """Write and delete a row that is larger than an outcome, so that a disk which is all but full refuses it too."""
    now, id = transaction.clock.now(), f"probe:{secrets.token_hex(8)}"
    row = {"id": id, "jobs": "[]", "problems": secrets.token_hex(16_000), "started_at": now, "expires_at": now}
    workers = transaction.tables.workers
    transaction.execute(insert(workers), row)
    transaction.execute(delete(workers).where(workers.c.id == id))


def _checked_schema(schema: object, dialect: Dialect) -> str | None:
    if schema is None:
        return None
    if not dialect.has_schemas():
        raise PolicyError(f"schema is {schema!r}, but SQLite has no schemas; give each application a file of its own")
    if not (is_name(schema) and len(schema.encode()) <= LONGEST_SCHEMA):
        raise PolicyError(f'schema is {schema!r}; use a name of up to {LONGEST_SCHEMA} bytes, such as "billing_jobs"')
    return schema


def _log_not_ended(error: Exception) -> None:
    level = logging.DEBUG if isinstance(error, errors.Unavailable) else logging.ERROR
    log.log(level, "a statement could not be ended, and may keep its locks: %s", headline(error))


def _logging_failure(cut: Cut) -> None:
    try:
        cut()
    except Exception as error:
        log.error("a database connection could not be cut, and may keep its locks: %s", headline(error))


def _drop_inherited_connections() -> None:
    for database in list(_OPEN):
        database._in_use_since.clear()
        database._writers = threading.Lock()
        database.coordination.dispose(close=False)
        database.application.dispose(close=False)


_OPEN: weakref.WeakSet[Database] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_connections)
