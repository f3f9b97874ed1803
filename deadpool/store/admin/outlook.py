"""What will really happen next to a job or a row, where its state alone would mislead."""

from datetime import datetime
from typing import Any

from sqlalchemy import null, select

from deadpool.model.claim import worker_id_of
from deadpool.model.column_types import LATEST
from deadpool.model.intent import PENDING, RUNNING
from deadpool.model.records import NextUp
from deadpool.rules.streams import PARKED_AT
from deadpool.store.admin.instants import retries
from deadpool.store.admin.instants.row_records import RowRecords
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.lookup import RowId, find
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import in_state

FIRST_ROWS = 1000
MOST_RUNNING = 10_000


def next_up(transaction: Transaction, queue: Queue) -> NextUp | None:
    """The schedule's next instant or the first row that may start, whichever is sooner."""
    jobs = transaction.tables.jobs.c
    plan = transaction.execute(select(jobs.paused, jobs.next_at).where(jobs.name == queue.spec.name)).first()
    if plan and plan.paused:
        return None
    transaction.read_clock()  # A hold's end is compared with this time.
    coming = _first_rows(transaction, queue)
    if plan and plan.next_at:
        coming.append(NextUp(plan.next_at, "run"))
    return min(coming, key=lambda each: each.at or LATEST, default=None)


def _first_rows(transaction: Transaction, queue: Queue) -> list[NextUp]:
    table, c = queue.table, queue.table.c
    hold_end = queue.holds.ends(transaction) if queue.tenant_column is not None else None
    is_retry = (c.job_attempts > 0) & c.job_error.is_not(None)
    rows = select(table.due_at, is_retry, null() if table.split_by is None else table.split_by)
    rows = rows.where(in_state(c, PENDING), *queue.among_jobs([queue.spec.name]), c.job_due_at < PARKED_AT)
    coming = []
    for due_at, has_failed, tenant in transaction.execute(
        rows.order_by(c.job_due_at).limit(FIRST_ROWS if hold_end else 1)
    ):
        if hold_end and (until := hold_end(tenant)) and until > due_at:
            coming.append(NextUp(None if until >= LATEST else until, "held"))
        else:
            coming.append(NextUp(due_at, "retry" if has_failed else "run"))
    return coming


def ids_with_dead_worker(transaction: Transaction, queue: Queue, alive: set[str]) -> set[Any]:
    """A lease alone does not tell: a live worker cannot renew that of a row which its own attempt has locked."""
    c = queue.table.c
    expired = select(queue.table.id, c.job_worker).where(
        in_state(c, RUNNING), *queue.among_jobs([queue.spec.name]), c.job_lease_until < transaction.read_clock()
    )
    return {
        id for id, token in transaction.execute(expired.limit(MOST_RUNNING)) if worker_id_of(token or "") not in alive
    }


def early_instant(transaction: Transaction, queue: Queue, id: RowId) -> datetime | None:
    """The instant that a recurring row is waiting for, if a retry would do nothing but run that one early."""
    c = queue.table.c
    row = find(transaction, queue, select(*queue.table.claim_columns, c.job_state, c.job_error), id)
    instant: datetime = row.job_scheduled_for or row.job_due_at
    is_waiting = row.job_state == PENDING and not row.job_attempts and instant > transaction.read_clock()
    return instant if is_waiting and not retries.to_retry(RowRecords(transaction, queue, row[0]), row) else None
