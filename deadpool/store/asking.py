"""Adding ledger rows on request."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session, scoped_session

from deadpool.model.spec import Spec
from deadpool.store import hints, plans
from deadpool.store.database import Database, writes
from deadpool.store.link import Link
from deadpool.store.schema import Schema
from deadpool.store.sessions import OWNER
from deadpool.store.tables import jobs, ledger

RowAt = Callable[[datetime], dict[str, Any]]
"""Given the time, the new row."""


@writes
def add(link: Link, row_at: RowAt) -> int:
    return plans.add(link, row_at(link.read_clock()))


def add_within(database: Database, schema: Schema, spec: Spec, row_at: RowAt, session: Session) -> int:
    """Add a row in the caller's transaction."""
    session = session() if isinstance(session, scoped_session) else session
    # In a simulation, the application's own pool has neither the session's database nor its clock.
    owner: Database | None = session.info.get(OWNER)
    link = (owner or database).link(session.connection(bind_arguments={"clause": ledger.select()}))
    if owner is None:
        schema.open_within(link)
    hints.announce_after_commit(session, link.connection, hints.topic_of(spec, database))
    return plans.add(link, row_at(link.read_clock()))


@writes
def backfill(link: Link, job: str, instants: Sequence[datetime]) -> list[int]:
    """Add a row for each instant that is past and has none that is done or still to run."""
    link.execute(link.dialect.upsert(jobs), {"name": job})
    # With the job's row locked, neither the planner nor another backfill can add the same instants meanwhile.
    before = link.execute(select(jobs.c.backfilled_to).where(jobs.c.name == job).with_for_update()).scalar()
    c, now = ledger.c, link.read_clock()
    taken = plans.covered(link, job, instants[0], instants[-1])
    if not (fresh := [at for at in instants if at <= now and at not in taken]):
        return []
    link.execute(update(jobs).where(jobs.c.name == job).values(backfilled_to=max(fresh[-1], before or fresh[-1])))
    newest = link.execute(select(c.id).order_by(c.id.desc()).limit(1)).scalar() or 0
    link.insert_many(ledger, [plans.new_row(job, "backfill", at) for at in fresh])
    added = select(c.id).where(c.id > newest, c.job == job, c.origin == "backfill").order_by(c.id)
    return list(link.execute(added).scalars())
