"""Finds the failed rows that other rows of their stream are waiting for."""

from typing import Any

from sqlalchemy import select

from deadpool.model.intent import FAILED
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import in_state

LATEST_FAILED = 100


def blockers(transaction: Transaction, queue: Queue, most: int) -> list[Any]:
    """The ids of up to `most` such rows, from among the job's latest failed ones."""
    table, streams, found = queue.table, queue.streams, []
    assert streams is not None
    latest = select(table.id, streams.column).where(in_state(table.c, FAILED), *table.in_stage)
    failed = dict(transaction.execute(latest.order_by(table.c.job_finished_at.desc()).limit(LATEST_FAILED)).all())
    for stream in streams.first_pending(transaction, set(failed.values()) - {None}):
        head = streams.heads(transaction, [stream]).get(stream)
        if head and head.id in failed:
            found.append(head.id)
        if len(found) == most:
            break
    return found
