"""The connection of a job's session, and the probe that shows whether such a connection can commit."""

import threading
from contextlib import suppress
from typing import Any

from sqlalchemy import AssertionPool, Connection, Engine, QueuePool, RootTransaction, SingletonThreadPool, StaticPool

from deadpool.store.db import errors
from deadpool.store.db.database import Database, trial_write
from deadpool.store.db.engines import HookFailed, backend_of, connecting
from deadpool.store.db.greenlets import await_only, in_greenlet
from deadpool.store.db.joined import JoinedDatabase
from deadpool.store.dialects.base import Backend

COMMIT_REFUSED = (
    "this session commits together with the row's completion, so it cannot be committed by hand; "
    "use session.flush() to write now, or run.checkpoint() to commit the work so far"
)


class RunConnection(Connection):
    """One of the application's connections, set up for a job's transactions and given back as it was found.

    Unless `pooled`, it is a new one, made as the engine's pool makes them and closed afterwards.
    """

    def __init__(self, database: Database, engine: Engine, *, pooled: bool = True) -> None:
        # These pools would give the same connection, and so the same transaction, to several attempts.
        self._pooled = pooled and not isinstance(engine.pool, StaticPool | SingletonThreadPool | AssertionPool)
        self.backend: Backend | None = None
        self._detached: Any = None
        self._is_being_invalidated = False
        self._dialect, self._may_cut, self._cut_lock = database.dialect, True, threading.Lock()
        with connecting(engine):
            raw = (engine.pool if self._pooled else engine.pool.recreate()).connect()
        try:
            super().__init__(engine, raw)
            self._native = raw.driver_connection  # The pool's record forgets it on `detach`.
            self._cut, self._watch = database.cutter(self), database.watched
            with connecting(engine), self._watch(self.cut):
                if self.in_transaction():  # Begun by a listener. The session would join it, and never commit.
                    super().commit()
                self._undo = database.dialect.make_transactional(self)
                self.backend = backend_of(raw, engine, database.dialect)
        except BaseException:
            if raw.is_valid:
                raw.invalidate()
            raise

    @property
    def bind(self) -> Connection:
        return self

    def begin(self) -> RootTransaction:
        transaction = super().begin()
        if self.backend and self.backend.after_begin:
            self.exec_driver_sql(self.backend.after_begin)
        return transaction

    def cut(self) -> None:
        """From another thread: end the transaction, and wake the thread that waits on this connection."""
        with self._cut_lock:
            if self._may_cut:
                self._cut()

    def leave_pool(self) -> None:
        """Let the pool open a connection in place of this one, which may not come back for a long time."""
        if self._pooled and not (self.invalidated or self._is_being_invalidated or self._detached):
            self._detached = self.connection.dbapi_connection
            self.detach()

    def invalidate(self, exception: BaseException | None = None) -> None:
        # An async driver may take a while, and meanwhile the pool's record is in use.
        self._is_being_invalidated = True
        try:
            if self.dialect.is_async and in_greenlet() and not (self.invalidated or self.closed):
                await_only(self._dialect.wait_until_idle(self._native))
        finally:
            with self._cut_lock:
                self._may_cut = self._dialect.may_cut_while_closing
            super().invalidate(exception)

    def commit(self) -> None:
        _refuse_commit()

    def release(self, *, reusable: bool = True) -> None:
        """Roll back, and return the connection to its pool or else close it. It never raises."""
        restored = False
        with suppress(Exception):
            if reusable and self._pooled and not self.invalidated:
                with self._watch(self.cut):
                    self.rollback()
                    self._undo()
                restored = True
        with suppress(Exception):
            if not restored:
                self.invalidate()
            self.close()
        with suppress(Exception):
            if self._detached:
                self._detached.close()


class JoinedConnection:
    """Stands in for a `RunConnection` inside a test's transaction, where the session works in a savepoint."""

    backend, invalidated = None, False

    def __init__(self, database: JoinedDatabase) -> None:
        self.bind = database.join()
        vars(self.bind)["commit"] = _refuse_commit  # Or the job could commit the test's transaction.

    def cut(self) -> None:
        """This and the next do nothing, since the connection is the test's."""

    def leave_pool(self) -> None:
        pass

    def release(self, *, reusable: bool = True) -> None:
        vars(self.bind).pop("commit", None)


def _refuse_commit() -> None:
    raise RuntimeError(COMMIT_REFUSED)


def has_idle_connection(engine: Engine) -> bool:
    return isinstance(engine.pool, QueuePool) and engine.pool.checkedin() > 0


def probe(database: Database, engine: Engine, *, pooled: bool) -> Exception | None:
    """Commit a trial write as an attempt would. Returns the error, if an outage or a lock prevents that."""
    if isinstance(database, JoinedDatabase):
        return None
    connection, failure = None, None
    try:
        connection = RunConnection(database, engine, pooled=pooled)
        with database.watched(connection.cut, connection.backend), connection.begin():
            trial_write(database.on(connection))
    except Exception as error:
        # Any other error may come from a listener that works only inside a job, and must not hold the worker up.
        if errors.may_pass(database.dialect, error) and not isinstance(error, HookFailed):
            failure = error
    if connection:
        connection.release(reusable=failure is None)  # After a failover, it may lead to what is now a replica.
    return failure
