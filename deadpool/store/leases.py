"""Renewing our leases, and recovering rows whose lease ran out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from deadpool.model.intent import CANCELLED
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.store import outcomes
from deadpool.store.database import Database, writes
from deadpool.store.link import Link
from deadpool.store.locking import lock_first
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, Queue, guard_parameters, is_held
from deadpool.store.standing import Standing, standings


def renew(
    database: Database, queue: Queue, claims: Sequence[Claim], lease: timedelta, errors: dict[Claim, str]
) -> list[tuple[Standing, str | None]]:
    """Extend the leases that can be, put `errors` on their rows, and say how each claim stands."""

    def extend(link: Link) -> list[tuple[Standing, str | None]]:
        found = standings(link, queue, claims)
        # A cancel raises the version once, and leaves the worker to see the row out.
        ours = {
            claim: replace(claim, version=claim.version + 1) if standing is Standing.CANCELLED else claim
            for claim, (standing, _) in zip(claims, found, strict=True)
            if standing in (Standing.HELD, Standing.CANCELLED)
        }
        for guard in guard_parameters(ours.values()):
            link.execute(queue.guarded_touch, {**guard, "job_lease_until": link.clock.now() + lease})
        for claim in errors.keys() & ours:
            link.execute(queue.guarded_touch, {**guard_parameters([ours[claim]])[0], "job_error": errors[claim]})
        return found

    try:
        return database.write(extend, within=min(database.patience, lease.total_seconds() / 10))
    except DBAPIError as error:
        if not database.is_contention(error):
            raise
    # SQLite's one write lock is taken. Until it is free, nobody can recover these rows either.
    return database.read(lambda link: standings(link, queue, claims, lock=False))


@dataclass(slots=True)
class Expired:
    """Another worker's claim, whose lease has run out."""

    claim: Claim
    lease_until: datetime


@writes
def recover(
    link: Link,
    queue: Queue,
    jobs: Collection[str],
    decide: Callable[[list[Expired]], tuple[list[Outcome], list[Claim]]],
    worker: str,
    lease: timedelta,
) -> tuple[list[Outcome], list[Claim]]:
    """Show `decide` the expired rows. Write the outcomes that it gives, and take over the claims that it gives."""
    c, now = queue.c, link.read_clock()
    ran_out = c.job_lease_until < now
    started_at = c.job_lease_until if queue.model else c.started_at
    rows = select(*queue.claim_columns, c.job_worker, c.job_state, c.job_lease_until, started_at.label("dp_started"))
    rows = rows.where(is_held(c), ran_out, *([] if queue.model else [c.job.in_(jobs)]))
    expired = []
    for row in lock_first(link, queue, rows, MOST_AT_ONCE):
        claim = queue.claim_from(row, next(iter(jobs)), row.job_worker, now if queue.model else row.dp_started)
        claim.cancelled = row.job_state == CANCELLED
        claim.version -= claim.cancelled
        expired.append(Expired(claim, row.job_lease_until))
    ended, taken = decide(expired)
    # Without the worker's name on the row, that worker cannot mistake this write for one of its own.
    outcomes.write(link, queue, ended, queue.guarded_change.where(ran_out).values(job_worker=None))
    taking = queue.guarded_change.where(ran_out).values(job_recoveries=c.job_recoveries + 1)
    for guard in guard_parameters(taken):
        link.execute(taking, {**guard, "job_worker": worker, "job_lease_until": now + lease})
    return ended, [replace(claim, version=claim.version + 1, worker=worker) for claim in taken]
