"""Transactions on coordination's own connections."""

import functools
import logging
import math
import os
import random
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, Engine, Table, event
from sqlalchemy.exc import DataError, DBAPIError, DisconnectionError, PendingRollbackError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.asyncio import AsyncEngine

from deadpool.model.errors import SetupError
from deadpool.model.text import headline
from deadpool.store import drivers
from deadpool.store.clock import Clock
from deadpool.store.dialects import DIALECTS
from deadpool.store.engines import coordination_engine, open_engine, read_url
from deadpool.store.link import Link
from deadpool.store.recipes import EngineRecipe

log = logging.getLogger("deadpool")
P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Address:
    """What a child process needs to open the same database."""

    engine: EngineRecipe
    async_engine: EngineRecipe | None
    patience: float

    def open(self) -> "Database":
        async_engine = AsyncEngine(self.async_engine.build()) if self.async_engine else None
        return Database(self.engine.build(), patience=self.patience, async_engine=async_engine, owns_engine=True)


class Database:
    """The application's engine, for jobs' sessions, and one of our own, for everything else."""

    def __init__(
        self,
        database: str | URL | Engine,
        *,
        patience: float,
        threads: int = 1,
        async_engine: AsyncEngine | None = None,
        owns_engine: bool = False,
    ) -> None:
        self.url = read_url(database)
        self.dialect = DIALECTS[self.url.get_backend_name()]
        self.clock = Clock()
        self.patience = patience
        self.owns_engine = owns_engine or not isinstance(database, Engine)
        self.application = database if isinstance(database, Engine) else open_engine(self.url, self.dialect, threads)
        self.coordination = coordination_engine(self.application, self.dialect, patience)
        if self.owns_engine and not self.dialect.one_writer:
            event.listen(self.application, "checkout", self._ping)
        if not isinstance(async_engine, AsyncEngine | None):
            raise SetupError(f"async_engine is of type {type(async_engine).__name__}; use create_async_engine(...)")
        self.async_engine = async_engine
        self.sessions = self.dialect.for_sessions(self.application)
        self.async_sessions = self.dialect.for_sessions(async_engine.sync_engine) if async_engine else None
        self.unused_sessions: dict[object, list[Any]] = defaultdict(list)
        self.unenforced_keys: set[Table] = set()
        """The intent tables in which no constraint keeps two rows from having one key."""
        self.outage_at = -math.inf
        """When, on the monotonic clock, this process last found the database unusable."""
        self._waiting: dict[Callable[[], None], float] = {}
        self._writer = threading.Lock()
        _OPEN.add(self)

    def read(self, work: Callable[[Link], T]) -> T:
        """Run statements that need no transaction."""
        return self._persist(work, None, self.patience)

    def write(self, work: Callable[[Link], T], *, within: float | None = None) -> T:
        """Run `work` in a transaction, and again if it loses to another, for up to `within` seconds."""
        return self._persist(work, self.dialect.begin(self.patience), self.patience if within is None else within)

    def link(self, connection: Connection) -> Link:
        return Link(connection, self.dialect, self.clock)

    def __str__(self) -> str:
        # The query may hold a password too.
        return self.url.set(query={}).render_as_string(hide_password=True)

    def address(self) -> Address:
        engine = EngineRecipe(self.url) if self.owns_engine else EngineRecipe.of(self.application)
        async_engine = EngineRecipe.of(self.async_engine.sync_engine) if self.async_engine else None
        return Address(engine, async_engine, self.patience)

    def driver_warnings(self) -> list[str]:
        engines = [self.application, *([self.async_engine.sync_engine] if self.async_engine else [])]
        return [warning for engine in engines for warning in drivers.warn_if_untested(engine)]

    def note_outage(self) -> None:
        self.outage_at = self.clock.monotonic()

    def is_contention(self, error: BaseException) -> bool:
        return isinstance(error, DBAPIError) and self.dialect.is_contention(error)

    def is_passing(self, error: BaseException) -> bool:
        """Whether the same work may well succeed later."""
        return self.is_contention(error) or self.is_outage(error)

    def had_already_failed(self, error: BaseException) -> bool:
        """Whether this only says that an earlier error has ended the transaction."""
        return isinstance(error, PendingRollbackError) or (
            isinstance(error, DBAPIError) and self.dialect.is_aborted(error)
        )

    def is_read_only(self, error: BaseException) -> bool:
        return isinstance(error, DBAPIError) and self.dialect.is_read_only(error)

    def is_exhausted(self, error: BaseException) -> bool:
        return isinstance(error, DBAPIError) and self.dialect.is_exhausted(error)

    def is_unreachable(self, error: BaseException) -> bool:
        """Whether no connection could be made, or none could commit."""
        return isinstance(error, DBAPIError) and error.statement is None and self.is_outage(error)

    def is_outage(self, error: BaseException) -> bool:
        """Whether the database could not be reached, went away, has turned read-only or has run out of room."""
        if not isinstance(error, DBAPIError):
            return isinstance(error, PoolTimeout)
        # Like a failure to connect, these may name no statement: they come from a commit, or from reading a value.
        if self.dialect.is_contention(error) or self.dialect.is_refusal(error) or isinstance(error, DataError):
            return False
        unreachable = error.connection_invalidated or error.statement is None
        return unreachable or self.dialect.is_read_only(error) or self.dialect.is_exhausted(error)

    def breaker(self, connection: Connection) -> Callable[[], None]:
        """A function with which any thread can cut this connection. It logs a failure, and never raises or blocks."""
        if "deadpool.breaker" not in connection.info:
            connection.info["deadpool.breaker"] = functools.partial(_cut, self.dialect.breaker(connection))
        return connection.info["deadpool.breaker"]  # type: ignore[no-any-return]

    @contextmanager
    def watched(self, cut: Callable[[], None]) -> Iterator[None]:
        """Let `sever_stuck` end this use of a connection if the server stops answering."""
        self._waiting[cut] = time.monotonic()
        try:
            yield
        finally:
            self._waiting.pop(cut, None)

    def sever_stuck(self) -> None:
        """Cut links that have hung, so that their threads raise and reconnect. Never blocks."""
        for cut, since in [] if self.dialect.one_writer else list(self._waiting.items()):
            if time.monotonic() - since > self.patience and self._waiting.pop(cut, None) is not None:
                cut()

    def close(self) -> None:
        """Close idle connections. The next use opens new ones."""
        self.coordination.dispose()
        if self.owns_engine:
            self.application.dispose()

    def _ping(self, raw: Any, record: Any, proxy: object) -> None:
        # In place of pool_pre_ping, which would wait for ever on a link that hangs.
        if not record.info.get("deadpool.used"):
            record.info["deadpool.used"] = True
            return
        try:
            with self.watched(functools.partial(_cut, drivers.socket_closer(self.application.driver, raw))):
                self.application.dialect.do_ping(raw)
        except Exception as error:
            raise DisconnectionError from error

    def _persist(self, work: Callable[[Link], T], begin: str | None, within: float) -> T:
        deadline, may_reconnect = time.monotonic() + within, True
        while True:
            committing = False
            try:
                with (
                    self._turn(begin),
                    self.coordination.connect() as connection,
                    self.watched(self.breaker(connection)),
                ):
                    if begin is None:
                        return work(self.link(connection))
                    with self._rolled_back_on_error(connection):
                        connection.exec_driver_sql(begin)
                        result = work(self.link(connection))
                        committing = True
                        self.dialect.commit(connection)
                    return result
            except DBAPIError as error:
                if cause := self.dialect.misconfiguration(error):
                    raise SetupError(cause) from error
                if self.is_outage(error):
                    self.note_outage()
                # A connection that died in the pool is worth one more try. A commit that got no reply may have landed.
                if error.connection_invalidated and may_reconnect and not committing:
                    may_reconnect = False
                elif self.dialect.is_contention(error) and time.monotonic() < deadline:
                    time.sleep(random.uniform(0, 0.005))
                else:
                    # After a failover, the pooled connections may lead to what is now a read-only replica.
                    if self.dialect.is_read_only(error):
                        self.coordination.dispose()
                    raise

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

    @contextmanager
    def _turn(self, begin: str | None) -> Iterator[None]:
        # Threads that queue here start the moment the writer ends; SQLite itself would have them sleep and poll.
        queued = bool(begin) and self.dialect.one_writer and self._writer.acquire(timeout=0.05)
        try:
            yield
        finally:
            if queued:
                self._writer.release()


def _cut(breaker: Callable[[], None]) -> None:
    try:
        breaker()
    except Exception as error:
        log.error("a database connection could not be cut, and may keep its locks: %s", headline(error))


def reads(work: Callable[Concatenate[Link, P], T]) -> Callable[Concatenate[Database, P], T]:
    """Turn a function of a link into one of a database."""

    @functools.wraps(work)
    def read(database: Database, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return database.read(lambda link: work(link, *args, **kwargs))

    return read


def writes(work: Callable[Concatenate[Link, P], T]) -> Callable[Concatenate[Database, P], T]:
    """Turn a function of a link into one transaction on a database."""

    @functools.wraps(work)
    def write(database: Database, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return database.write(lambda link: work(link, *args, **kwargs))

    return write


def _drop_inherited_connections() -> None:
    for database in list(_OPEN):
        database._waiting.clear()
        database._writer = threading.Lock()
        database.coordination.dispose(close=False)
        database.application.dispose(close=False)


_OPEN: weakref.WeakSet[Database] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_connections)
