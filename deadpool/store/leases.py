"""Renewing our leases, and recovering rows whose lease ran out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from deadpool.model.intent import CANCELLED
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.store import outcomes
from deadpool.store.database import Database, writes
from deadpool.store.link import Link
from deadpool.store.locking import lock_first
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, Queue, guard_parameters, is_held, signature
from deadpool.store.standing import Standing, standings

T = TypeVar("T")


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
) -> tuple[list[Outcome], dict[Claim, DBAPIError | None]]:
    """Show `decide` the expired rows. Write the outcomes that it gives, and take over the claims that it gives.

    A row that refuses its outcome is taken over too, and is returned with that error.
    """
    c, now = queue.c, link.read_clock()
    ran_out, worker = c.job_lease_until < now, signature(worker)
    ended, spent = decide(_expired(link, queue, jobs, now))
    refused = _each_that_can(link, ended, lambda some: outcomes.write(link, queue, some, expired=ran_out))
    taken: dict[Claim, DBAPIError | None] = dict.fromkeys(spent)
    taken |= {each.claim: error for each, error in refused.items() if not each.claim.cancelled}
    taking = queue.guarded_change.where(ran_out).values(job_recoveries=c.job_recoveries + 1)

    def take(claims: list[Claim]) -> None:
        for guard in guard_parameters(claims):
            link.execute(taking, {**guard, "job_worker": worker, "job_lease_until": now + lease})

    stuck = _each_that_can(link, list(taken), take)
    return [each for each in ended if each not in refused], {
        replace(claim, version=claim.version + 1, worker=worker): why
        for claim, why in taken.items()
        if claim not in stuck
    }


def _expired(link: Link, queue: Queue, jobs: Collection[str], now: datetime) -> list[Expired]:
    c = queue.c
    started_at = c.job_lease_until if queue.model else c.started_at
    rows = select(*queue.claim_columns, c.job_worker, c.job_state, c.job_lease_until, started_at.label("dp_started"))
    rows = rows.where(is_held(c), c.job_lease_until < now, *([] if queue.model else [c.job.in_(jobs)]))
    expired = []
    for row in lock_first(link, queue, rows, MOST_AT_ONCE):
        claim = queue.claim_from(row, next(iter(jobs)), row.job_worker, now if queue.model else row.dp_started)
        claim.cancelled = row.job_state == CANCELLED
        claim.version -= claim.cancelled
        expired.append(Expired(claim, row.job_lease_until))
    return expired


def _each_that_can(link: Link, rows: list[T], write: Callable[[list[T]], None]) -> dict[T, DBAPIError]:
    """Write the rows, and return those that a constraint or a trigger of the application's refuses."""
    if not rows:
        return {}
    link.connection.exec_driver_sql("SAVEPOINT deadpool_rows")
    try:
        write(rows)
    except DBAPIError as error:
        if not link.dialect.is_refusal(error):
            raise
        link.connection.exec_driver_sql("ROLLBACK TO SAVEPOINT deadpool_rows")
        if len(rows) == 1:
            return {rows[0]: error}
        return {row: why for each in rows for row, why in _each_that_can(link, [each], write).items()}
    return {}
