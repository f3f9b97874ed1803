"""`run.session`: the transaction that commits with a row's completion, or not at all."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import AssertionPool, Connection, Engine, SingletonThreadPool, StaticPool, delete, event, insert, select
from sqlalchemy.exc import MissingGreenlet
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from deadpool.model.errors import JobCancelled, SetupError
from deadpool.model.intent import RUNNING
from deadpool.store import bridge, outcomes, versions
from deadpool.store.database import Database
from deadpool.store.engines import connecting, unpooled
from deadpool.store.link import Link
from deadpool.store.outcomes import ClaimLost, Outcome
from deadpool.store.queue import Claim, Queue, guard_parameters
from deadpool.store.standing import Standing, standings
from deadpool.store.tables import workers

OWNER = "deadpool.database"
"""In the `info` of a job's or a simulation's session: the database that it is on."""
COMMIT_REFUSED = (
    "this session commits together with the row's completion, so it cannot be committed by hand; "
    "use session.flush() to write now, or run.checkpoint() to commit the work so far"
)


ROW_HIDDEN = (
    "the claim still holds, but run.session cannot update the row; either it does not see the row, because of "
    "row-level security, its search path or an async_engine that leads elsewhere, "
    "or the job has changed its job_* columns"
)
PROBE_BYTES = 32_000
"""More than an outcome takes, so that a disk which is all but full fails the probe too."""


class RunConnection(Connection):
    """One of the application's connections, set up for a job's transactions and handed back as it was found."""

    def __init__(self, database: Database, engine: Engine, *, pooled: bool = True) -> None:
        # These pools would give the same connection, and so the same transaction, to several attempts.
        self._pooled = pooled and not isinstance(engine.pool, StaticPool | SingletonThreadPool | AssertionPool)
        with connecting(engine):
            super().__init__(engine if self._pooled else unpooled(engine))
            try:
                if self.in_transaction():  # Begun by a listener. The session would join it, and never commit.
                    super().commit()
                self._undo = database.dialect.make_transactional(self)
                self.cut = database.breaker(self)
            except BaseException:
                self.invalidate()
                self.close()
                raise

    def commit(self) -> None:
        raise RuntimeError(COMMIT_REFUSED)

    def release(self, *, reusable: bool = True) -> None:
        """Roll back, and return the connection to its pool or else close it. It never raises."""
        restored = False
        with suppress(Exception):
            if reusable and self._pooled and not self.invalidated:
                self.rollback()
                self._undo()
                restored = True
        with suppress(Exception):
            if not restored:
                self.invalidate()
            self.close()


def probe(database: Database, engine: Engine, *, pooled: bool = True) -> Exception | None:
    """Commit a write as an attempt would. Returns the error, if an outage or a lock prevents that."""
    now, name = database.clock.now(), f"probe:{secrets.token_hex(8)}"
    row = {
        "id": name,
        "jobs": "[]",
        "problems": secrets.token_hex(PROBE_BYTES // 2),
        "started_at": now,
        "expires_at": now,
    }
    connection = None
    try:
        connection = RunConnection(database, engine, pooled=pooled)
        with database.watched(connection.cut), connection.begin():
            connection.execute(insert(workers), row)
            connection.execute(delete(workers).where(workers.c.id == name))
    except Exception as error:
        # Any other error may come from a listener that works only inside a job, and must not hold the worker up.
        failure = error if database.is_passing(error) else None
    else:
        failure = None
    if connection:
        connection.release(reusable=failure is None)  # After a failover, it may lead to what is now a replica.
    return failure


Retrying = Callable[[Callable[[], RunConnection]], RunConnection]


class RunSession(Session):
    """A session that connects when first needed, and that only Deadpool commits."""

    def __init__(self, database: Database, queue: Queue, engine: Engine | None = None) -> None:
        super().__init__(engine or database.sessions, expire_on_commit=False, info={OWNER: database})
        self._database, self._queue, self._engine = database, queue, engine or database.sessions
        self._connection: RunConnection | None = None
        self._borrowed: Connection | None = None
        self._lock = threading.Lock()
        self._may_commit = self._revoked = self._unreachable = self._checkpointed = False
        self._pooled = True
        self._claims: Sequence[Claim] = ()
        self.retrying: Retrying | None = None
        """Makes the connection, trying again while the server refuses it."""
        if versions.is_kept_by_server(queue):
            event.listen(self, "before_flush", RunSession._catch_up_versions)

    @classmethod
    def obtain(cls, database: Database, queue: Queue) -> "RunSession":
        """A session that has been used for nothing. Building one costs more than all else that a quick job needs."""
        try:
            return database.unused_sessions[queue].pop()  # type: ignore[no-any-return]
        except IndexError:
            return cls(database, queue)

    def hand_back(self) -> None:
        """Let go of the claimed rows, and offer this session, which has no work and no other owner, to `obtain`."""
        self._claims, self.retrying = (), None
        self.expunge_all()
        self._database.unused_sessions[self._queue].append(self)

    def move_to(self, engine: Engine) -> None:
        """Go on with an async engine, from an event loop other than the one that its pooled connections belong to."""
        if self._connection is not None:
            raise RuntimeError("this attempt has already used run.session; use run.async_session throughout")
        self.bind = self._engine = engine
        self._pooled = False

    def get_bind(self, *args: Any, **kwargs: Any) -> Connection:
        if self._revoked:
            raise JobCancelled("this attempt was abandoned, and its session is closed")
        if self._borrowed is not None:
            return self._borrowed
        if self._connection is not None and self._connection.invalidated and not self._connection.in_transaction():
            self._release()  # The job has rolled back after a broken link. Left to reconnect, it would not be set up.
        if self._connection is None:
            if self._engine.dialect.is_async and not bridge.in_greenlet():  # The job's mistake, and no outage.
                raise MissingGreenlet("an async job cannot load lazily; load eagerly, or await a refresh()")
            try:
                self._connection = self.retrying(self._connect) if self.retrying else self._connect()
            except Exception as error:
                self._unreachable = self._database.is_outage(error)
                raise
            self._unreachable = False
        return self._connection

    def probe(self) -> Exception | None:
        """Why a new transaction of this session's could not commit, if that is so."""
        return probe(self._database, self._engine, pooled=self._pooled)

    def commit(self) -> None:
        raise RuntimeError(COMMIT_REFUSED)

    def close(self) -> None:
        """Does nothing, so that `with run.session:` cannot drop the work that it has just done."""

    @property
    def has_work(self) -> bool:
        """Whether there may be anything to commit."""
        return self._connection is not None or not self._is_clean()

    @property
    def link_failed(self) -> bool:
        """Whether the database could not be reached, or the connection to it broke."""
        return self._unreachable or (self._connection is not None and self._connection.invalidated)

    def hold(self, claims: Sequence[Claim]) -> None:
        """Make these the session's claims, and add the rows that have been loaded for them."""
        self._claims = claims
        for claim in claims:
            if claim.row is not None:
                self.add(claim.row)

    def as_async(self) -> AsyncSession:
        return AsyncSession(sync_session_class=lambda **_: self)  # type: ignore[arg-type]

    @contextmanager
    def borrowing(self, link: Link) -> Iterator[None]:
        """Read through coordination's connection, which begins no transaction of the job's."""
        self._borrowed = link.connection
        try:
            yield
            self._commit()
        except BaseException:
            self.rollback()
            raise
        finally:
            self._borrowed = None

    def finish(self, ended: Sequence[Outcome], seal: Callable[[], None]) -> None:
        """Commit the work together with these outcomes. `seal` raises if it is too late."""
        self.flush()
        seal()
        self._commit_if(lambda link: outcomes.write(link, self._queue, ended, deleted=self._count_deleted))

    def save(self, values: dict[str, Any], check: Callable[[], None]) -> None:
        """Commit the work so far, setting `values` on the claimed rows. `check` raises if it is too late."""
        self.flush()
        check()
        self._commit_if(lambda link: self._touch(link, self._claims, values))
        self._checkpointed = True

    def commit_unguarded(self) -> None:
        self._commit()

    def discard(self, *, reuse_connection: bool = True) -> None:
        """Undo everything since the last checkpoint, and let go of every object."""
        with suppress(Exception):  # A broken connection has nothing left to undo.
            super().close()
        self._release(reusable=reuse_connection)
        self._unreachable = False

    def revoke(self) -> None:
        """From another thread: end the transaction of code that will not stop, and so free its locks."""
        with self._lock:
            self._revoked = True
            if self._connection is not None:
                self._connection.cut()

    def _catch_up_versions(self, *_: object) -> None:
        versions.catch_up(self, self._queue, self._claims, checkpointed=self._checkpointed)

    def _connect(self) -> RunConnection:
        return RunConnection(self._database, self._engine, pooled=self._pooled)

    def _commit_if(self, guard: Callable[[Link], None]) -> None:
        connection = self.connection()
        with self._database.watched(self._database.breaker(connection)):
            if limit := self._database.dialect.limit_idling(self._database.patience):
                connection.exec_driver_sql(limit)
            try:
                guard(self._database.link(connection))
            except ClaimLost:
                # Taken for a lost claim, such a row would go back and run again for ever.
                outside = self._database.read(lambda link: standings(link, self._queue, self._claims, lock=False))
                if set(outside) == {(Standing.LOCKED, RUNNING)}:
                    raise SetupError(ROW_HIDDEN) from None
                raise
            self._commit()
        self._release()

    def _touch(self, link: Link, claims: Sequence[Claim], values: dict[str, Any]) -> None:
        for guard in guard_parameters(claims):
            if link.execute(self._queue.guarded_touch, values | guard).rowcount != len(guard["dp_keys"]):
                raise ClaimLost

    def _count_deleted(self, claims: list[Claim]) -> int:
        """How many of these rows this transaction has deleted while they were still ours.

        Its delete has them locked, so what another connection sees of them cannot change before the commit. A row
        that is merely hidden from this transaction is not locked.
        """
        queue = self._queue
        left = set(self.scalars(select(queue.key).where(queue.keys), {"dp_keys": [claim.key for claim in claims]}))
        gone = [claim for claim in claims if claim.key not in left]
        outside = self._database.read(lambda link: standings(link, queue, gone, lock=not link.dialect.one_writer))
        return sum(standing is Standing.LOCKED for standing, _ in outside)

    def _commit(self) -> None:
        self._may_commit = True
        try:
            super().commit()
        finally:
            self._may_commit = False

    def _release(self, *, reusable: bool = True) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is not None:
            connection.release(reusable=reusable and not self._revoked)


@event.listens_for(RunSession, "before_commit")
def _refuse_commit(session: RunSession) -> None:
    # Also reached by `with session.begin():`, which does not go through Session.commit.
    if not session._may_commit and not session.in_nested_transaction():
        raise RuntimeError(COMMIT_REFUSED)
