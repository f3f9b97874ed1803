"""Works out from the tables how much of a job's work is past its deadline, so that no worker need be alive to say."""

from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Integer, and_, case, func, select

from deadpool.model.column_types import Clamped
from deadpool.model.intent import DONE, FAILED, PENDING, RUNNING, SKIPPED
from deadpool.model.spec import Spec
from deadpool.rules import deadlines
from deadpool.rules.deadlines import LATE_REASONS, Overdue
from deadpool.rules.planning import Plan
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import in_state

MOST_ROWS = 100_000
MOST_INSTANTS = 1000
IDS_FOR_EACH_ROW = 3
"""A range of ids is read only if it is at most this many times as long as the number of rows that are wanted."""


class Backlog(NamedTuple):
    """The pending rows that are due soonest, up to `MOST_ROWS`."""

    number: int
    lowest_id: int
    highest_id: int

    @property
    def is_a_range(self) -> bool:
        """Whether they were mostly inserted one after another."""
        return self.number > 0 and self.highest_id - self.lowest_id < IDS_FOR_EACH_ROW * self.number


def backlog(transaction: Transaction, queue: Queue) -> Backlog | None:
    """None unless `find` could be quicker for knowing it."""
    table = queue.table
    if not (queue.spec.deadline and transaction.dialect.has_slow_lookups and isinstance(table.id.type, Integer)):
        return None
    pending = select(table.id).where(in_state(table.c, PENDING), *queue.among_jobs([queue.spec.name]))
    (id,) = pending.order_by(table.c.job_due_at).limit(MOST_ROWS).subquery().c
    return Backlog(*transaction.execute(select(func.count(), func.min(id), func.max(id))).one())


def find(transaction: Transaction, queue: Queue, plan: Plan | None, backlog: Backlog | None, now: datetime) -> Overdue:
    spec = queue.spec
    if spec.deadline is None or (plan and plan.paused):
        return Overdue()
    cutoff = now - spec.deadline.within
    parts = [_late_among(transaction, spec, rows, cutoff) for rows in _unfinished_rows(queue, backlog)]
    if spec.recurrence:
        parts.append(_records(transaction, queue, cutoff))
    elif spec.is_scheduled:
        parts += _scheduled_instants(transaction, queue, plan, cutoff)
    return deadlines.total(parts)


def _unfinished_rows(queue: Queue, backlog: Backlog | None) -> list[Query]:
    c, ours = queue.table.c, queue.among_jobs([queue.spec.name])
    rows, is_pending = select(c.job_scheduled_for, c.job_due_at), and_(in_state(c, PENDING), *ours)
    if backlog and backlog.is_a_range:
        # Inside a CASE, so that the planner cannot choose the index on the state.
        is_pending = case((is_pending, 1), else_=0) == 1
        pending = rows.where(queue.table.id.between(backlog.lowest_id, backlog.highest_id), is_pending)
    else:
        pending = rows.where(is_pending).order_by(c.job_due_at).limit(MOST_ROWS)
    return [pending, rows.where(in_state(c, RUNNING), *ours).limit(MOST_ROWS)]


def _late_among(transaction: Transaction, spec: Spec, rows: Query, cutoff: datetime) -> Overdue:
    first = rows.subquery().c
    instant, is_late = first.job_scheduled_for, first.job_scheduled_for < cutoff
    # A new row has no instant yet. Unless a schedule will give it one, that is its due time after the job's delay.
    if not (spec.schedules_new_rows and (spec.repeat or spec.recurrence)):
        is_late |= instant.is_(None) & (first.job_due_at < cutoff - (spec.delay or timedelta(0)))
    late = select(func.count(), func.max(func.coalesce(instant, first.job_due_at))).where(is_late).subquery().c
    number, newest = transaction.execute(select(late[0], Clamped(late[1]))).one()
    return Overdue(min(number, MOST_ROWS), newest)


def _records(transaction: Transaction, queue: Queue, cutoff: datetime) -> Overdue:
    c = transaction.tables.instants.c
    late = select(c.late_from, c.missed).where(c.job == queue.spec.name, c.late_from < cutoff, ~c.is_retried)
    some = late.limit(MOST_ROWS).subquery().c
    number, newest = transaction.execute(
        select(func.sum(case((some.missed > 1, some.missed), else_=1)), func.max(some.late_from))
    ).one()
    return Overdue(int(number or 0), newest)


def _scheduled_instants(transaction: Transaction, queue: Queue, plan: Plan | None, cutoff: datetime) -> list[Overdue]:
    """Those that failed, were missed or were never planned, and that no success has followed."""
    c, ours = queue.table.c, queue.table.c.job == queue.spec.name
    ended = select(c.job_scheduled_for, c.missed, c.missed_until, c.job_state, c.reason, c.origin)
    ended = ended.where(ours, c.job_finished_at.is_not(None)).order_by(c.job_finished_at.desc()).limit(MOST_INSTANTS)
    not_done = [
        row
        for state in (FAILED, SKIPPED)
        for row in transaction.execute(ended.where(in_state(c, state)))
        if row.origin == "schedule"
        and row.job_scheduled_for < cutoff
        and (state == FAILED or row.reason in LATE_REASONS)
    ]
    firsts = [row.job_scheduled_for for row in not_done] + ([plan.next_at] if plan and plan.next_at else [])
    if not firsts or min(firsts) >= cutoff:
        return []
    # A submitted run is other work, but a triggered or a backfilled one makes up for the instant.
    done = select(c.job_scheduled_for).where(
        ours, in_state(c, DONE), c.origin != "submit", c.job_scheduled_for >= min(firsts)
    )
    succeeded = transaction.execute(done.order_by(c.job_scheduled_for.desc()).limit(1)).scalar()
    parts = [
        Overdue(max(row.missed, 1), min(row.missed_until or row.job_scheduled_for, cutoff))
        for row in not_done
        if succeeded is None or (row.missed_until or row.job_scheduled_for) > succeeded
    ]
    return parts + ([deadlines.unplanned(queue.spec, plan, succeeded, cutoff)] if plan else [])
