"""`run.session`: the transaction that commits with a row's completion, or not at all."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, Engine, event, select
from sqlalchemy.exc import MissingGreenlet
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from deadpool.model.errors import JobCancelled
from deadpool.store import bridge, outcomes
from deadpool.store.database import Database
from deadpool.store.link import Link
from deadpool.store.outcomes import ClaimLost, Outcome
from deadpool.store.queue import Claim, Queue, guard_parameters
from deadpool.store.standing import Standing, standings

OWNER = "deadpool.database"
"""In the `info` of a job's or a simulation's session: the database that it is on."""
COMMIT_REFUSED = (
    "this session commits together with the row's completion, so it cannot be committed by hand; "
    "use session.flush() to write now, or run.checkpoint() to commit the work so far"
)


class _RunConnection(Connection):
    def commit(self) -> None:
        raise RuntimeError(COMMIT_REFUSED)


class RunSession(Session):
    """A session that connects when first needed, and that only Deadpool commits."""

    def __init__(self, database: Database, queue: Queue, engine: Engine | None = None) -> None:
        super().__init__(engine or database.sessions, expire_on_commit=False, info={OWNER: database})
        self._database, self._queue, self._engine = database, queue, engine or database.sessions
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        self._may_commit = self._revoked = self._unreachable = False
        self._claims: Sequence[Claim] = ()

    @classmethod
    def obtain(cls, database: Database, queue: Queue) -> "RunSession":
        """A session that has been used for nothing. Building one costs more than all else that a quick job needs."""
        try:
            return database.unused_sessions[queue].pop()  # type: ignore[no-any-return]
        except IndexError:
            return cls(database, queue)

    def hand_back(self) -> None:
        """Let go of the claimed rows, and offer this session, which has no work and no other owner, to `obtain`."""
        self._claims = ()
        self.expunge_all()
        self._database.unused_sessions[self._queue].append(self)

    def get_bind(self, *args: Any, **kwargs: Any) -> Connection:
        if self._revoked:
            raise JobCancelled("this attempt was abandoned, and its session is closed")
        if self._connection is None:
            if self._engine.dialect.is_async and not bridge.in_greenlet():  # The job's mistake, and no outage.
                raise MissingGreenlet("an async job cannot load lazily; load eagerly, or await a refresh()")
            self._unreachable = True
            self._connection = _RunConnection(self._engine)
            self._unreachable = False
        return self._connection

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
        self._connection = link.connection
        try:
            yield
            self._commit()
        except BaseException:
            self.rollback()
            raise
        finally:
            self._connection = None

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

    def commit_unguarded(self) -> None:
        self._commit()

    def discard(self) -> None:
        """Undo everything since the last checkpoint, and let go of every object."""
        with suppress(Exception):  # A broken connection has nothing left to undo.
            super().close()
        self._release()
        self._unreachable = False

    def revoke(self) -> None:
        """From another thread: end the transaction of code that will not stop, and so free its locks."""
        with self._lock, suppress(Exception):
            self._revoked = True
            if self._connection is not None:
                self._database.dialect.sever(self._connection.connection.driver_connection)

    def _commit_if(self, guard: Callable[[Link], None]) -> None:
        connection = self.connection()
        with self._database.watched(connection.connection.driver_connection):
            if limit := self._database.dialect.limit_idling(self._database.patience):
                connection.exec_driver_sql(limit)
            guard(self._database.link(connection))
            self._commit()
        self._release()

    def _touch(self, link: Link, claims: Sequence[Claim], values: dict[str, Any]) -> None:
        for guard in guard_parameters(claims):
            if link.execute(self._queue.guarded_touch, values | guard).rowcount != len(guard["dp_keys"]):
                raise ClaimLost

    def _count_deleted(self, claims: list[Claim]) -> int:
        """How many of these rows this transaction has deleted while they were still ours.

        Its delete has them locked, so what another connection sees of them cannot change before the commit.
        """
        queue = self._queue
        left = set(self.scalars(select(queue.key).where(queue.keys), {"dp_keys": [claim.key for claim in claims]}))
        gone = [claim for claim in claims if claim.key not in left]
        outside = self._database.read(lambda link: standings(link, queue, gone, lock=False))
        return sum(standing is Standing.LOCKED for standing, _ in outside)

    def _commit(self) -> None:
        self._may_commit = True
        try:
            super().commit()
        finally:
            self._may_commit = False

    def _release(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                if self._revoked:
                    connection.invalidate()
                connection.close()


@event.listens_for(RunSession, "before_commit")
def _refuse_commit(session: RunSession) -> None:
    # Also reached by `with session.begin():`, which does not go through Session.commit.
    if not session._may_commit and not session.in_nested_transaction():
        raise RuntimeError(COMMIT_REFUSED)
