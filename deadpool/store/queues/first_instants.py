"""Gives new intents their first instant, for a job with a `delay`, a `repeat` or a `recurrence`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from sqlalchemy import Update, select

from deadpool.grouping import grouped
from deadpool.model.claim import Claim, Outcome
from deadpool.model.column_types import EARLIEST
from deadpool.model.intent import PENDING
from deadpool.rules.failures import failed
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query
from deadpool.store.queues import instant_records, outcomes
from deadpool.store.queues.grouped_updates import Group, update_groups
from deadpool.store.queues.session import RunSession
from deadpool.store.queues.table import QueueTable, in_state

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

Decide = Callable[[Claim], Outcome]
"""Given a row whose `scheduled_for` is the time to count from: when it first runs, or why it never will."""
FEWEST_IN_A_BATCH = 500


def schedule_new_rows(queue: "Queue", since: datetime, decide: Decide) -> list[Outcome]:
    table, now = queue.table, queue.database.clock.now()
    claims = queue.database.write(lambda transaction: _read_new(transaction, queue, since, now))
    decided = decide_each(queue, claims, decide)
    # The row still names the worker of its earlier stage. Once it has an instant, `has_started` would be true of it.
    unstarted = {"job_worker": None} if queue.spec.stage else {}

    def write_unchanged(transaction: Transaction) -> list[Outcome]:
        # A row that the application is editing is scheduled later, by what the edit leaves.
        versions = table.lock_versions(transaction, [claim.id for claim in claims])
        unchanged = [each for each in decided if versions.get(each.claim.id) == each.claim.version]
        for in_one_state in grouped(unchanged, attrgetter("state")).values():
            groups: list[Group] = [
                values_of(alike[0])
                | unstarted
                | {"dp_ids": [each.claim.id for each in alike], "dp_version": alike[0].claim.version}
                for alike in grouped(in_one_state, attrgetter("claim.version", "due_at", "error")).values()
            ]
            write(transaction, queue, table.state_change_if_unchanged, groups, in_one_state[0], now)
        return unchanged

    return queue.database.write(write_unchanged) if claims else []


def new_rows(table: QueueTable) -> Query:
    """The pending rows that have no instant yet, oldest first."""
    c = table.c
    new = select(*table.claim_columns).where(in_state(c, PENDING), *table.in_stage, c.job_scheduled_for.is_(None))
    return new.order_by(c.job_due_at)


def decide_each(queue: "Queue", claims: list[Claim], decide: Decide) -> list[Outcome]:
    with loaded(queue, claims) as unreadable:
        return [failed(claim, unreadable[claim]) if claim in unreadable else decide(claim) for claim in claims]


@contextmanager
def loaded(queue: "Queue", claims: list[Claim]) -> Iterator[dict[Claim, Exception]]:
    """Load the rows, if the job's `recurrence` will want to see them. Gives the errors of those that cannot be read."""
    is_needed = bool(claims and queue.spec.recurrence)
    if is_needed and (not_new := [claim for claim in claims if claim.version]):
        queue.database.read(lambda transaction: instant_records.describe(transaction, queue, not_new))
    session = RunSession(queue)
    try:
        unreadable = queue.load(session, claims) if is_needed else {}
        session.attach(claims)
        yield unreadable
    finally:
        session.discard()


def values_of(outcome: Outcome) -> dict[str, Any]:
    """The columns that say when a row first runs, or why it never will."""
    values: dict[str, Any] = {"job_error": outcome.error, "job_scheduled_for": outcome.due_at}
    if outcome.state == PENDING:
        values |= {"job_state": PENDING, "job_due_at": outcome.due_at, "job_finished_at": None}
    return values


def write(
    transaction: Transaction,
    queue: "Queue",
    statement: Update,
    groups: list[Group],
    outcome: Outcome | None,
    now: datetime,
) -> None:
    """Run the UPDATE with these values, and have it end the rows if the outcome is that they will never run."""
    if outcome is None or outcome.state == PENDING:
        update_groups(transaction, statement, queue.table.id, groups)
    else:
        outcomes.end_rows(transaction, queue, statement, groups, outcome.state, outcome.reason, now)


def _read_new(transaction: Transaction, queue: "Queue", since: datetime, now: datetime) -> list[Claim]:
    table, c = queue.table, queue.table.c
    new = new_rows(table).where(c.job_due_at <= now)
    if since > EARLIEST:
        new = new.where(c.job_due_at >= since)
    rows = transaction.execute(new.limit(max(queue.spec.batch_size, FEWEST_IN_A_BATCH))).all()
    claims = [queue.to_claim(row, "", now) for row in rows]
    if queue.spec.recurrence and (inserted := [claim for claim in claims if not claim.version]):
        instant_records.forget_markers(transaction, queue, inserted)
    # Their due times are clamped in the table too, or the ORM could not load them.
    if ancient := [claim.id for claim in claims if claim.scheduled_for == EARLIEST]:
        transaction.execute(
            table.update_keeping_version.where(table.among_ids), {"dp_ids": ancient, "job_due_at": EARLIEST}
        )
    return claims
