"""`run.session`: the transaction that commits with a row's outcome, or not at all."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Engine, event, select
from sqlalchemy.exc import DBAPIError, MissingGreenlet
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, SessionTransaction

from deadpool.model.claim import Claim, ClaimCheck, ClaimStatus, Outcome
from deadpool.model.errors import ClaimLost, JobCancelled, SetupError
from deadpool.model.intent import RUNNING
from deadpool.store import wakeups
from deadpool.store.db import errors, listeners, unit_of_work
from deadpool.store.db.database import SIMULATED
from deadpool.store.db.greenlets import in_greenlet
from deadpool.store.db.joined import JoinedDatabase
from deadpool.store.db.session_classes import as_async, has_bind_key
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues import changes, claim_checks, outcomes
from deadpool.store.queues.grouped_updates import update_groups
from deadpool.store.queues.run_connection import COMMIT_REFUSED, JoinedConnection, RunConnection, probe
from deadpool.store.queues.table import guard_parameters

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

ROW_HIDDEN = (
    "the claim still holds, but run.session cannot update the row; either it does not see the row, because of "
    "row-level security or an async_engine that leads elsewhere, "
    "or the job has changed its job_* columns"
)
REVOKED = "this attempt was abandoned, and its session is closed"
WaitingForConnection = Callable[[Callable[[], Any]], Any]
"""Calls a function that connects, and again while the server refuses connections."""


class WouldConnect(BaseException):
    """Raised under `kept_from_connecting`. It is no Exception, so that the application's code lets it through."""


class GuardedSession(Session):
    """What the job sees. It adds only these names, since the application's own class may be mixed in below it."""

    _deadpool: "RunSession"

    def get_bind(self, mapper: Any = None, **kwargs: Any) -> Connection:
        self._deadpool_check_bind(mapper, **kwargs)
        return self._deadpool.connection()

    def _deadpool_check_bind(self, mapper: Any, **kwargs: Any) -> None:
        if (theirs := super().get_bind).__func__ is not Session.get_bind:  # type: ignore[attr-defined]
            try:
                bind = theirs(mapper=mapper, **kwargs)
            except Exception:  # It may need something, such as Flask's context, that we can do without.
                if has_bind_key(mapper, kwargs.get("clause")):
                    raise
            else:
                self._deadpool.check_bind(bind)

    def commit(self) -> None:
        raise RuntimeError(COMMIT_REFUSED)

    def close(self) -> None:
        """Does nothing, so that `with run.session:` cannot drop the work that it has just done."""


class RunSession:
    """Holds a session that is made and connects when first needed, and that only Deadpool commits.

    Errors from the job's own SQL reach the job unchanged. `faults.py` says afterwards whose they were.
    """

    def __init__(self, queue: "Queue", async_engine: Engine | None = None, *, is_for_attempt: bool = False) -> None:
        database = queue.database
        self._queue, self._database, self._engine = queue, database, async_engine or database.sessions
        self._is_applications = is_for_attempt and queue.session_classes.given is not None
        self.dialect = database.dialect
        self.claims: Sequence[Claim] = ()
        self.has_checkpointed = self.may_commit = False
        self.has_committed = False
        """Whether the database has taken the latest commit. An error that follows that is a listener's."""
        self.wait_for_backend: Callable[[], object] | None = None
        """Set once a connection has broken: waits until the server has been told to end what it was running."""
        self._orm: GuardedSession | None = None
        self._loaded: Sequence[object] = ()
        self._waiting_for_connection: WaitingForConnection | None = None
        self._connection: RunConnection | JoinedConnection | None = None
        self._connection_lock = threading.Lock()
        self._pooled = True
        self._revoked = self._unreachable = self._read_only = self._kept_from_connecting = False
        self._shown_to_job = async_engine is not None
        self._listeners_expect_commit = False

    @property
    def orm(self) -> Session:
        if self._orm is None:
            classes = self._queue.session_classes
            orm = classes.of_application(GuardedSession) if self._is_applications else classes.plain(GuardedSession)
            # Binding, beginning and committing are ours, whatever the application's options say.
            orm._deadpool, orm.bind, orm.autobegin, orm.twophase = self, self._engine, True, False
            is_joined = isinstance(self._database, JoinedDatabase)
            orm.join_transaction_mode = "create_savepoint" if is_joined else "conditional_savepoint"
            if self._queue.spec.is_async:  # It could not load what a checkpoint had expired.
                orm.expire_on_commit = False
            if self._database.is_simulated:
                orm.info[SIMULATED] = self._database
            self._orm = orm
            self._queue.prepare_session(self)
        return self._orm

    # What the job and its session ask

    def for_job(self) -> Session:
        # The job may leave something in `info` for a commit listener, and write nothing.
        self._shown_to_job, self._listeners_expect_commit = True, self._is_applications
        return self.orm

    def for_async_job(self) -> AsyncSession:
        """This session as an AsyncSession. A threaded job's moves to the async engine, on a connection of its own."""
        if isinstance(self._database, JoinedDatabase):
            raise SetupError("run.async_session cannot join a test's connection; give the Simulation a URL")
        if (engine := self._database.async_sessions) is None:
            raise SetupError("run.async_session needs Deadpool(..., async_engine=create_async_engine(...))")
        if not self.is_async:
            if self._connection is not None:
                raise RuntimeError("this attempt has already used run.session; use run.async_session throughout")
            # The engine's pooled connections belong to another event loop.
            self.orm.bind, self.orm.expire_on_commit, self._engine, self._pooled = engine, False, engine, False
        return as_async(self.for_job())

    def check_bind(self, bind: Engine | Connection | None) -> None:
        if bind is not self._engine:
            self._queue.session_classes.check_bind(bind)

    def connection(self) -> Connection:
        if self._revoked:
            raise JobCancelled(REVOKED)
        if self._kept_from_connecting:
            raise WouldConnect
        if self._connection is not None and self._connection.invalidated and not self._connection.bind.in_transaction():
            # The job has rolled back after a broken connection. Left to reconnect, that would not be set up again.
            self._release_connection()
        if self._connection is None:
            connection = self._connect()
            with self._connection_lock:
                if self._revoked:  # While it was connecting, and so with nothing to cut.
                    connection.release()
                    raise JobCancelled(REVOKED)
                self._connection = connection
        return self._connection.bind

    # What the attempt does with it

    @property
    def is_async(self) -> bool:
        """Whether its connection is an async driver's, and so can be used only from SQLAlchemy's greenlet."""
        return self._engine.dialect.is_async

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    @property
    def has_work(self) -> bool:
        """Whether there may be anything to commit."""
        if self._orm is None:
            return False
        return self._connection is not None or self._listeners_expect_commit or not unit_of_work.is_clean(self._orm)

    @property
    def may_join_group(self) -> bool:
        """Whether its changes could be written on coordination's connection without anyone noticing."""
        return self._connection is None and self._engine is self._queue.engine_for_groups

    def take_changes(self, ended: Sequence[Outcome], *, may_add: bool) -> bool:
        """Move the unflushed work from the session to the outcomes, unless it needs a flush. Says whether it did."""
        orm = self._orm
        assert orm is not None
        if listeners.hear_of_flush_or_commit(orm) or (self._is_applications and _flushes_in_its_own_way(orm)):
            return False
        try:
            for state in unit_of_work.unflushed(orm).added if self._is_applications else ():
                orm._deadpool_check_bind(state.mapper)
            found = changes.read(orm, self.claims, self._database.application.dialect, may_add=may_add)
        except changes.NeedsFlush:
            return False
        for each in ended:
            each.changes = found.get(each.claim)
        unit_of_work.detach_all(orm)
        self._listeners_expect_commit = False
        return True

    def load_rows(self, claims: Sequence[Claim]) -> dict[Claim, Exception]:
        """Load these claims' rows, without beginning the job's transaction. Returns those that cannot be read."""
        return self._queue.load(self, claims)

    def hold(self, loaded: Sequence[object]) -> None:
        """Keep, for `attach`, all the objects that came with the rows."""
        self._loaded = loaded

    def attach(self, claims: Sequence[Claim]) -> None:
        """Add the rows that have been loaded to the session."""
        loaded, self._loaded = self._loaded, ()
        if rows := loaded or [claim.row for claim in claims if claim.row is not None]:
            unit_of_work.attach(self.orm, rows)

    def reload_expired(self) -> None:
        self._queue.reload_expired(self, self.claims)

    @contextmanager
    def kept_from_connecting(self) -> Iterator[None]:
        """Let another thread read the rows. If that needs a statement, it raises `WouldConnect` and changes nothing."""
        self._kept_from_connecting = True
        try:
            with self.orm.no_autoflush:
                yield
        finally:
            self._kept_from_connecting = False

    def commit_with(self, ended: Sequence[Outcome], begin_commit: Callable[[], None]) -> None:
        """Commit the work with these outcomes, or raise `ClaimLost`. `begin_commit` raises if it is too late."""

        def write(transaction: Transaction) -> None:
            count_deleted = functools.partial(self._count_deleted, transaction)
            outcomes.write(transaction, self._queue, ended, count_deleted=count_deleted)

        self.has_committed = False
        self.orm.flush()
        for topic in outcomes.topics(self._queue, ended):
            wakeups.send_after_commit(self.orm, self.orm.connection(), topic)
        if any(each.changes for each in ended):  # Like a flush, they may wait for a lock until the job times out.
            self._write(write)
            begin_commit()
            self._commit_if(None)
        else:
            begin_commit()
            self._commit_if(write)
        self._listeners_expect_commit = False

    def checkpoint(self, values: dict[str, Any], check: Callable[[], None]) -> None:
        """Commit the work so far, setting `values` on the claimed rows. `check` raises if it is too late."""
        self.orm.flush()
        check()
        self._commit_if(lambda transaction: self._touch(transaction, values))
        self.has_checkpointed = True

    def keep(self, savepoint: SessionTransaction) -> None:
        """Release a savepoint of ours. Committing it would call the application's commit listeners too soon."""
        self.orm.flush()
        on_connection = self.orm.connection().get_nested_transaction()
        if on_connection is None or self.orm.get_nested_transaction() is not savepoint:
            savepoint.commit()
        else:
            on_connection.commit()
            savepoint.close()

    def discard(self) -> None:
        """Undo everything since the last checkpoint, and let go of every object."""
        if orm := self._orm:
            with suppress(Exception):  # A broken connection has nothing left to undo.
                if self._is_applications and self.has_work:
                    # Closing would not call its rollback listeners, nor would a rollback with nothing begun.
                    if not orm.in_transaction():
                        orm.begin()
                    orm.rollback()
            with suppress(Exception):
                super(GuardedSession, orm).close()
        self._release_connection()
        self._loaded, self._unreachable, self._listeners_expect_commit = (), False, False

    def close(self) -> None:
        """Discard, and end the cycles through which only the garbage collector could free the session."""
        self.discard()
        self._orm = self._waiting_for_connection = None

    def leave_pool(self) -> None:
        """From another thread, or for an async engine from its event loop: see `RunConnection.leave_pool`."""
        is_locked_here = self._connection_lock.acquire(blocking=False)
        try:
            # Whoever else has the lock is revoking or releasing. For an async engine, revoking leaves this to us.
            if (connection := self._connection) is not None and (is_locked_here or self.is_async):
                connection.leave_pool()
        finally:
            if is_locked_here:
                self._connection_lock.release()

    def revoke(self) -> None:
        """From another thread: end the statement and the transaction of code that will not stop, to free its locks."""
        with self._connection_lock:
            self._revoked = True
            if (connection := self._connection) is not None:
                if not self.is_async:  # An async engine's pool may be used only on its event loop.
                    connection.leave_pool()
                # The cut wakes the code, after which the row's next attempt may start. So the server is told first.
                self._database.end_backend(connection.backend)()
                connection.cut()

    def recycle(self) -> bool:
        """Offer the session to another attempt, if it has no work and the job cannot have kept it. Says if it did."""
        if self._shown_to_job or self._is_applications or self.has_work or self.has_checkpointed:
            return False
        self.claims, self._loaded, self._waiting_for_connection = (), (), None
        if self._orm:
            unit_of_work.detach_all(self._orm)
        self._queue.idle_sessions.append(self)
        return True

    # Errors

    @property
    def connection_failed(self) -> bool:
        """Whether the database could not be reached, or the connection to it broke."""
        return self._unreachable or (self._connection is not None and self._connection.invalidated)

    def drop_connection_if_read_only(self, error: BaseException) -> None:
        """After a failover, the connection leads to what is now a replica, and must not go back to its pool."""
        self._read_only = isinstance(error, DBAPIError) and self.dialect.is_read_only(error)

    def probe(self) -> Exception | None:
        """Why a new transaction of this session's could not commit, if that is so."""
        return probe(self._database, self._engine, pooled=self._pooled)

    # Inside the store

    @classmethod
    def for_attempt(
        cls, queue: "Queue", claims: Sequence[Claim], waiting_for_connection: WaitingForConnection
    ) -> "RunSession":
        try:
            session = queue.idle_sessions.pop()  # Building one costs more than all else that a quick job needs.
        except IndexError:
            async_engine = queue.database.async_sessions if queue.spec.is_async else None
            session = cls(queue, async_engine, is_for_attempt=True)
        session.claims, session._waiting_for_connection = claims, waiting_for_connection
        return session

    def commit_unguarded(self) -> None:
        assert self._orm is not None
        self.may_commit = True
        try:
            super(GuardedSession, self._orm).commit()
        finally:
            self.may_commit = False

    def _connect(self) -> RunConnection | JoinedConnection:
        if isinstance(self._database, JoinedDatabase):
            return JoinedConnection(self._database)
        if self.is_async and not in_greenlet():  # The job's mistake, and no outage.
            raise MissingGreenlet("an async job cannot load lazily; load eagerly, or await a refresh()")

        def connect() -> RunConnection:
            return RunConnection(self._database, self._engine, pooled=self._pooled)

        try:
            connection: RunConnection = (
                self._waiting_for_connection(connect) if self._waiting_for_connection else connect()
            )
        except Exception as error:
            self._unreachable = errors.is_outage(self._database.dialect, error)
            raise
        self._unreachable = False
        return connection

    def _release_connection(self) -> None:
        with self._connection_lock:
            connection, self._connection = self._connection, None
        if connection is not None:
            if connection.invalidated and not self._revoked:
                self.wait_for_backend = self._database.end_backend(connection.backend)
            connection.release(reusable=not (self._revoked or self._read_only))

    def _commit_if(self, guarded_write: Callable[[Transaction], None] | None) -> None:
        self.orm.connection()
        assert self._connection is not None
        with self._database.watched(self._connection.cut, self._connection.backend):
            if guarded_write:
                self._write(guarded_write)
            self.commit_unguarded()
        self._release_connection()

    def _write(self, guarded_write: Callable[[Transaction], None]) -> None:
        try:
            with self._database.in_jobs_transaction(self.orm.connection()) as transaction:
                guarded_write(transaction)
        except ClaimLost:
            self._refuse_if_hidden()
            raise

    def _refuse_if_hidden(self) -> None:
        """Raise if the claims still hold. Taken for lost, such a row would go back and run again for ever."""
        table = self._queue.table
        checks = self._database.read(lambda each: claim_checks.check(each, table, self.claims, lock=False))
        if set(checks) == {ClaimCheck(ClaimStatus.VALID, RUNNING)}:
            raise SetupError(ROW_HIDDEN) from None

    def _touch(self, transaction: Transaction, values: dict[str, Any]) -> None:
        table, groups = self._queue.table, [values | guard for guard in guard_parameters(self.claims)]
        if update_groups(transaction, table.guarded_update, table.id, groups) != len(self.claims):
            raise ClaimLost

    def _count_deleted(self, transaction: Transaction, claims: list[Claim]) -> int:
        """How many of these rows this transaction has deleted while their claims still held.

        Its delete has them locked, so what another connection sees of them cannot change before the commit. A row
        that is merely hidden from this transaction is not locked.
        """
        table = self._queue.table
        ids = select(table.id).where(table.among_ids)
        left = set(transaction.execute(ids, {"dp_ids": [claim.id for claim in claims]}).scalars())
        gone = [claim for claim in claims if claim.id not in left]

        if isinstance(self._database, JoinedDatabase):  # There is no other connection, and no other worker.
            return len(gone)

        def count(outside: Transaction) -> int:
            checks = claim_checks.check(outside, table, gone, lock=False)
            held = [claim.id for claim, check in zip(gone, checks, strict=True) if check.status is ClaimStatus.VALID]
            return len(outside.dialect.locked_by_others(outside.connection, ids, table.id, held))

        return self._database.read(count)


def _flushes_in_its_own_way(orm: GuardedSession) -> bool:
    theirs: Any = super(GuardedSession, orm)
    return theirs.flush.__func__ is not Session.flush or theirs.commit.__func__ is not Session.commit


@event.listens_for(GuardedSession, "before_commit")
def _refuse_commit(session: GuardedSession) -> None:
    # Also reached by `with session.begin():`, which does not go through Session.commit.
    if not session._deadpool.may_commit and not session.in_nested_transaction():
        raise RuntimeError(COMMIT_REFUSED)


@event.listens_for(GuardedSession, "after_commit", insert=True)
def _note_commit(session: GuardedSession) -> None:
    session._deadpool.has_committed = not session.in_nested_transaction()
