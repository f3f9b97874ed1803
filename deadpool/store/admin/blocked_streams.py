"""Finds the failed rows that other rows of their stream are waiting for."""

from typing import Any

from sqlalchemy import select

from deadpool.model.intent import FAILED
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import in_state

MOST_FAILED_EXAMINED = 100


def failed_heads(transaction: Transaction, queue: Queue) -> list[Any]:
    """The ids of those among the job's latest failed rows that block others, latest first."""
    table, streams = queue.table, queue.streams
    assert streams is not None
    failed = select(table.id, streams.column).where(in_state(table.c, FAILED), *table.in_stage)
    latest = transaction.execute(failed.order_by(table.c.job_finished_at.desc()).limit(MOST_FAILED_EXAMINED)).all()
    with_pending_rows = streams.first_pending(transaction, {stream for _, stream in latest} - {None})
    head_ids = {head.id for head in streams.heads(transaction, with_pending_rows).values()}
    return [id for id, _ in latest if id in head_ids]
