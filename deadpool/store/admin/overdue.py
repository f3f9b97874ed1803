"""Works out from the tables how much of a job's work is past its deadline, so that no worker need be alive to say."""

from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, case, false, func, select

from deadpool.model.column_types import Clamped
from deadpool.model.intent import DONE, FAILED, PENDING, RUNNING, SKIPPED
from deadpool.model.spec import Spec
from deadpool.rules import deadlines
from deadpool.rules.deadlines import LATE_REASONS, Overdue
from deadpool.rules.planning import Plan
from deadpool.store.admin.unscheduled import first_instants_of_oldest
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import in_state

MOST_ROWS = 100_000
MOST_INSTANTS = 1000


class Backlog(NamedTuple):
    """Some unfinished rows: how many there are, and those of them that are late."""

    number: int
    overdue: Overdue
    unscheduled: int
    """How many of the rows are old enough to be late, but have not been given their first instant."""


def backlog(
    transaction: Transaction, queue: Queue, plan: Plan | None, now: datetime, *, only_counts: bool = False
) -> Backlog | None:
    """The pending rows that are due soonest, up to `MOST_ROWS`. None if the job cannot be overdue.

    `only_counts` leaves out the newest late instant, which takes a third of the query's time.
    """
    if queue.spec.deadline is None or (plan and plan.paused):
        return None
    table, rows = queue.table, _times_of(queue, PENDING).order_by(queue.table.c.job_due_at).limit(MOST_ROWS)
    if queue.ids_are_unique and not queue.has_deadline_index:
        rows = transaction.dialect.reading_in_key_order(transaction.connection, rows, table.id, MOST_ROWS)
    return _late_among(transaction, queue.spec, rows, now - queue.spec.deadline.within, only_counts=only_counts)


def find(transaction: Transaction, queue: Queue, plan: Plan | None, backlog: Backlog | None, now: datetime) -> Overdue:
    spec = queue.spec
    if spec.deadline is None or backlog is None:
        return Overdue()
    cutoff = now - spec.deadline.within
    running = _late_among(transaction, spec, _times_of(queue, RUNNING).limit(MOST_ROWS), cutoff)
    parts = [backlog.overdue, running.overdue]
    if backlog.unscheduled:
        parts += [Overdue(1, at) for at in first_instants_of_oldest(queue, backlog.unscheduled) if at < cutoff]
    if spec.recurrence:
        failed = _late_among(transaction, spec, _times_of(queue, FAILED).limit(MOST_ROWS), cutoff, have_ended=True)
        parts += [failed.overdue, _records(transaction, queue, cutoff)]
    elif spec.is_scheduled:
        parts += _scheduled_instants(transaction, queue, plan, cutoff)
    return deadlines.total(parts)


def _times_of(queue: Queue, state: str) -> Query:
    c = queue.table.c
    return select(c.job_scheduled_for, c.job_due_at).where(in_state(c, state), *queue.among_jobs([queue.spec.name]))


def _late_among(
    transaction: Transaction,
    spec: Spec,
    rows: Query,
    cutoff: datetime,
    *,
    have_ended: bool = False,
    only_counts: bool = False,
) -> Backlog:
    first = rows.subquery().c
    instant, is_late = first.job_scheduled_for, first.job_scheduled_for < cutoff
    # A new row has no instant yet. Unless a schedule will give it one, that is its due time after the job's delay.
    is_old: ColumnElement[bool] = instant.is_(None) & (first.job_due_at < cutoff - (spec.delay or timedelta(0)))
    if have_ended or not (spec.schedules_new_rows and (spec.repeat or spec.recurrence)):
        is_late, is_old = is_late | is_old, false()
    counts, newest = select(func.count(), func.count(case((is_late, 1))), func.count(case((is_old, 1)))), None
    if only_counts:
        number, late, unscheduled = transaction.execute(counts).one()
    else:
        found = counts.add_columns(func.max(case((is_late, func.coalesce(instant, first.job_due_at))))).subquery().c
        number, late, unscheduled, newest = transaction.execute(select(*found[:3], Clamped(found[3]))).one()
    return Backlog(number, Overdue(min(late, MOST_ROWS), newest), unscheduled)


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
