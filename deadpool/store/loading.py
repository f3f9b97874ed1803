"""Loading the application's objects for claimed rows."""

import functools
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from deadpool.store.database import Database, Link, Query
from deadpool.store.queue import Claim, Queue
from deadpool.store.sessions import RunSession


def preload(database: Database, queue: Queue, claims: Sequence[Claim]) -> None:
    """Load many rows with one statement, each to join its own attempt's session later.

    Whatever is left unloaded here, the attempt loads for itself.
    """
    assert queue.mapper is not None
    # Rows that eagerly load a parent would share it, and an object can be in only one session.
    if any(each.lazy in ("joined", "selectin", "subquery", "immediate", False) for each in queue.mapper.relationships):
        return

    def read(link: Link) -> None:
        with Session(link.connection) as session:
            fetch(session, queue, claims)

    try:
        database.read(read)
    except Exception:
        return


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


def fetch(session: Session, queue: Queue, claims: Sequence[Claim]) -> None:
    found = session.execute(_by_keys(queue), {"dp_keys": [claim.key for claim in claims]})
    rows: dict[object, object] = dict(found.unique().all())
    for claim in claims:
        claim.row = rows.get(claim.key)


@functools.cache
def _by_keys(queue: Queue) -> Query:
    assert queue.model is not None
    return select(queue.key, queue.model).where(queue.keys)
