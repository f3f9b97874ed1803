"""Giving new intent rows their first instant."""

from collections.abc import Callable
from datetime import datetime
from operator import attrgetter
from typing import Any

from sqlalchemy import select

from deadpool.model.columns import EARLIEST
from deadpool.model.intent import PENDING
from deadpool.model.spec import Spec
from deadpool.store import loading
from deadpool.store.database import Database
from deadpool.store.grouping import grouped
from deadpool.store.link import Link
from deadpool.store.locking import skipping_locked
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, in_state, queue_of
from deadpool.store.sessions import RunSession

Placer = Callable[[Claim, Exception | None], Outcome]
"""Given a row, whose `scheduled_for` is the time to count from, or why it cannot be read: what becomes of it."""


def place_new(database: Database, spec: Spec, since: datetime, place: Placer) -> list[Outcome]:
    """Place one batch of the rows that have no instant yet, starting with those that fell due at `since`."""
    queue = queue_of(spec, database.dialect)
    c, now = queue.c, database.clock.now()
    new = select(*queue.claim_columns).where(in_state(c, PENDING), c.job_scheduled_for.is_(None))
    new = new.where(c.job_due_at <= now, *([c.job_due_at >= since] if since > EARLIEST else []))
    new = new.order_by(c.job_due_at).limit(max(spec.batch_size, 500))

    def read(link: Link) -> list[Claim]:
        claims = [queue.claim_from(row, spec.name, "", now) for row in link.execute(new).all()]
        # Their due times are clamped in the table too, or the ORM could not load them.
        if ancient := [claim.key for claim in claims if claim.scheduled_for == EARLIEST]:
            link.execute(queue.update().where(queue.keys), {"dp_keys": ancient, "job_due_at": EARLIEST})
        return claims

    claims = database.write(read)
    outcomes = decide(database, spec, claims, place)

    def write(link: Link) -> list[Outcome]:
        # A row that the application is editing is placed later, by what the edit leaves.
        locking = skipping_locked(queue, select(queue.key, c.job_version).where(queue.keys))
        versions = dict(link.execute(locking, {"dp_keys": [claim.key for claim in claims]}).all())
        unchanged = [each for each in outcomes if versions.get(each.claim.key) == each.claim.version]
        for (version, *_), group in grouped(unchanged, attrgetter("claim.version", "state", "due_at", "error")).items():
            guard = {"dp_keys": [each.claim.key for each in group], "dp_version": version}
            link.execute(queue.change().where(queue.unchanged), placed_values(group[0], now) | guard)
        return unchanged

    return database.write(write) if claims else []


def decide(database: Database, spec: Spec, claims: list[Claim], place: Placer) -> list[Outcome]:
    """Ask `place` about each row, loading it first if the job will want to see it."""
    queue = queue_of(spec, database.dialect)
    session = RunSession(database, queue)
    try:
        unreadable = loading.load(database, queue, session, claims) if claims and "recurrence" in spec.hooks else {}
        return [place(claim, unreadable.get(claim)) for claim in claims]
    finally:
        session.discard()


def placed_values(outcome: Outcome, now: datetime) -> dict[str, Any]:
    values = {"job_state": outcome.state, "job_error": outcome.error, "job_scheduled_for": outcome.due_at}
    if outcome.due_at:
        return values | {"job_due_at": outcome.due_at, "job_finished_at": None}
    return values | {"job_finished_at": now}
