"""Loading the application's objects for claimed rows."""

import functools
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from sqlalchemy import inspect, select
from sqlalchemy.exc import DataError, DBAPIError
from sqlalchemy.orm import Session

from deadpool.store.database import Database
from deadpool.store.link import Link, Query
from deadpool.store.queue import Claim, Queue
from deadpool.store.sessions import RunSession

EAGER = ("joined", "selectin", "subquery", "immediate", False)
FRESH_FOR = 0.04
"""How old, in seconds, a row may be when its attempt takes it. The promise is 50 ms, when `perform` is called."""
READ_AHEAD = 0.025
"""The seconds' worth of attempts whose rows are read with one statement."""


class Prefetch:
    """Reads one job's claimed rows a few at a time, just before their attempts start.

    Whatever it does not supply, each attempt loads for itself.
    """

    def __init__(self, database: Database, queue: Queue) -> None:
        assert queue.mapper is not None
        self._database, self._queue, self._lock = database, queue, threading.Lock()
        # Rows that eagerly load a parent would share it, and an object can be in only one session.
        mappers = queue.mapper.self_and_descendants
        self._shareable = not any(each.lazy in EAGER for mapper in mappers for each in mapper.relationships)
        self._coming: dict[Claim, None] = {}
        self._read: tuple[float, dict[Claim, Any]] = (-math.inf, {})
        """When the last read began, and those of its rows that have not been taken."""
        self._started = 0
        """The attempts since then."""

    def expect(self, claims: Sequence[Claim]) -> None:
        """These rows' attempts will start in this order."""
        if self._shareable:
            self._coming.update(dict.fromkeys(claims))

    def forget(self, claim: Claim) -> None:
        """This row's attempt will not start."""
        self._coming.pop(claim, None)
        self._read[1].pop(claim, None)

    def take(self, claim: Claim) -> bool:
        """Give the claim its row, if a fresh one has been read. It never blocks."""
        read_at, rows = self._read
        if claim not in rows or self._database.clock.monotonic() - read_at > FRESH_FOR:
            return False
        claim.row = rows.pop(claim, None)
        self._started += 1
        self._coming.pop(claim, None)
        return True

    def read(self, claim: Claim) -> None:
        """Give the claim its row, reading those of the next attempts with it, if they start quickly enough."""
        # Rows from a read that takes longer than this would be too old to share.
        if claim in self._coming and self._lock.acquire(timeout=FRESH_FOR):
            try:
                if not self.take(claim):
                    self._read_from(claim)
            finally:
                self._lock.release()
        self.forget(claim)

    def _read_from(self, claim: Claim) -> None:
        now, started = self._database.clock.monotonic(), self._started + 1
        # At the pace since the last read, and not so many more than then that a wrong guess is costly.
        count = int(min(started * READ_AHEAD / max(now - self._read[0], 1e-6), 4 * started))
        self._read, self._started = (now, {}), 0
        if count > 1:
            claims = [claim, *(each for each in list(self._coming)[:count] if each is not claim)]
            with suppress(Exception):  # Each attempt's own load then shows which row is at fault.
                rows = self._database.read(functools.partial(self._rows_of, claims))
                claim.row, self._read = rows.pop(claim), (now, rows)

    def _rows_of(self, claims: list[Claim], link: Link) -> dict[Claim, Any]:
        with Session(link.connection) as session:
            return rows_of(session, self._queue, claims)


def load(database: Database, queue: Queue, session: RunSession, claims: Sequence[Claim]) -> dict[Claim, Exception]:
    """Load rows into an attempt's session. Returns those that cannot be read, such as one with a bad enum value."""

    def read(link: Link) -> None:
        with session.borrowing(link):
            fetch(session, queue, claims)

    try:
        database.read(read)
    except Exception as error:
        if database.is_passing(error) or (isinstance(error, DBAPIError) and not isinstance(error, DataError)):
            raise
        if len(claims) == 1:
            return {claims[0]: error}
        unreadable = {claim: bad for each in claims for claim, bad in load(database, queue, session, [each]).items()}
        # Each failure expired what had been loaded before it.
        return unreadable | load(database, queue, session, [each for each in claims if each not in unreadable])
    return {claim: LookupError("the row was deleted after it was claimed") for claim in claims if claim.row is None}


def refresh(session: Session, queue: Queue, claims: Sequence[Claim]) -> None:
    """Read again the rows that a rollback has expired, which async code could not do by touching them."""
    if expired := [claim for claim in claims if claim.row is not None and inspect(claim.row).expired]:
        fetch(session, queue, expired)


def fetch(session: Session, queue: Queue, claims: Sequence[Claim]) -> None:
    for claim, row in rows_of(session, queue, claims).items():
        claim.row = row


def rows_of(session: Session, queue: Queue, claims: Sequence[Claim]) -> dict[Claim, Any]:
    """Each claim's row, or None if it has been deleted."""
    assert queue.mapper is not None
    key_of = attrgetter(queue.mapper.get_property_by_column(queue.key).key)
    found = session.scalars(_by_keys(queue), {"dp_keys": [claim.key for claim in claims]})
    rows = {key_of(row): row for row in found.unique(id).all()}
    return {claim: rows.get(claim.key) for claim in claims}


@functools.cache
def _by_keys(queue: Queue) -> Query:
    assert queue.model is not None
    return select(queue.model).where(queue.keys)
