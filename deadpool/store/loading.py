"""Loading the application's objects for claimed rows."""

import functools
import threading
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from sqlalchemy import inspect, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from deadpool.store.database import Database
from deadpool.store.link import Link, Query
from deadpool.store.queue import Claim, Queue
from deadpool.store.sessions import RunSession

EAGER = ("joined", "selectin", "subquery", "immediate", False)


class Lot:
    """Rows that were claimed together. The first attempt to start loads them all, with one statement.

    Whatever is left unloaded here, each attempt loads for itself.
    """

    def __init__(self, database: Database, queue: Queue, claims: Sequence[Claim]) -> None:
        assert queue.mapper is not None
        self._database, self._queue, self._lock = database, queue, threading.Lock()
        # Rows that eagerly load a parent would share it, and an object can be in only one session.
        shareable = not any(each.lazy in EAGER for each in queue.mapper.relationships)
        self.unloaded = claims if shareable else ()

    def load(self) -> None:
        with self._lock:
            if self.unloaded:
                with suppress(Exception):
                    self._database.read(self._read)
                self.unloaded = ()

    def _read(self, link: Link) -> None:
        with Session(link.connection) as session:
            fetch(session, self._queue, self.unloaded)


def load(database: Database, queue: Queue, session: RunSession, claims: Sequence[Claim]) -> dict[Claim, Exception]:
    """Load rows into an attempt's session. Returns those that cannot be read, such as one with a bad enum value."""

    def read(link: Link) -> None:
        with session.borrowing(link):
            fetch(session, queue, claims)

    try:
        database.read(read)
    except Exception as error:
        if len(claims) == 1 and not isinstance(error, DBAPIError):
            return {claims[0]: error}
        if isinstance(error, DBAPIError):
            raise
        unreadable = {claim: bad for each in claims for claim, bad in load(database, queue, session, [each]).items()}
        # Each failure expired what had been loaded before it.
        return unreadable | load(database, queue, session, [each for each in claims if each not in unreadable])
    return {claim: LookupError("the row was deleted after it was claimed") for claim in claims if claim.row is None}


def refresh(session: Session, queue: Queue, claims: Sequence[Claim]) -> None:
    """Read again the rows that a rollback has expired, which async code could not do by touching them."""
    if expired := [claim for claim in claims if claim.row is not None and inspect(claim.row).expired]:
        fetch(session, queue, expired)


def fetch(session: Session, queue: Queue, claims: Sequence[Claim]) -> None:
    assert queue.mapper is not None
    key_of = attrgetter(queue.mapper.get_property_by_column(queue.key).key)
    found = session.scalars(_by_keys(queue), {"dp_keys": [claim.key for claim in claims]})
    rows = {key_of(row): row for row in found.unique(id).all()}
    for claim in claims:
        claim.row = rows.get(claim.key)


@functools.cache
def _by_keys(queue: Queue) -> Query:
    assert queue.model is not None
    return select(queue.model).where(queue.keys)
