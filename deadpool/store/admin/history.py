"""Rows and their attempts, as people are shown them."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from sqlalchemy import select

from deadpool.grouping import in_slices
from deadpool.model.claim import worker_id_of
from deadpool.model.intent import ENDED, PENDING, RUNNING
from deadpool.model.records import AttemptRecord, Occurrence
from deadpool.rules.repeats import TRACEBACK_LEFT_OUT
from deadpool.rules.streams import Head
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Record
from deadpool.store.queues.attempt_history import id_as_text, times_of
from deadpool.store.queues.lookup import RowId, find
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.streams import STREAMS_AT_ONCE
from deadpool.store.queues.table import in_state

MOST_ATTEMPTS = 1000


def to_occurrences(queue: Queue, rows: Sequence[Record]) -> list[Occurrence]:
    """The records of rows that `occurrence_query` has read, each with the row that holds its stream."""
    found = list(map(queue.to_occurrence, rows))
    if not (streams := queue.streams):
        return found
    stage = queue.spec.stage and queue.spec.stage.value
    waiting = [
        row.dp_stream if each.state == PENDING and each.stage == stage else None
        for row, each in zip(rows, found, strict=True)
    ]
    heads: dict[object, Head] = {}
    for some in in_slices(waiting, STREAMS_AT_ONCE):
        heads |= queue.database.read(functools.partial(streams.heads, streams=some))
    return [
        replace(each, blocked_by=head.id) if (head := heads.get(stream)) and head.id != each.id else each
        for each, stream in zip(found, waiting, strict=True)
    ]


def get(queue: Queue, id: RowId) -> Occurrence:
    row = queue.database.read(lambda transaction: find(transaction, queue, queue.occurrence_query(), id))
    (found,) = to_occurrences(queue, [row])
    return queue.database.read(lambda transaction: _with_attempts(transaction, queue, found, row.job_worker))


def latest_ended(transaction: Transaction, queue: Queue, limit: int) -> list[Occurrence]:
    c = queue.table.c
    ended = queue.occurrence_query().where(*queue.among_jobs([queue.spec.name]), c.job_finished_at.is_not(None))
    newest = ended.order_by(c.job_finished_at.desc()).limit(limit)
    rows = [row for state in ENDED for row in transaction.execute(newest.where(in_state(c, state)))]
    return list(map(queue.to_occurrence, heapq.nlargest(limit, rows, key=attrgetter("job_finished_at"))))


def _with_attempts(transaction: Transaction, queue: Queue, found: Occurrence, worker: str | None) -> Occurrence:
    attempts = transaction.tables.attempts
    stored = select(
        *(times_of(attempts) if name == "times" else attempts.c[name] for name in AttemptRecord.__annotations__)
    )
    stored = stored.where(attempts.c.job == found.job, attempts.c.row_key == id_as_text(found.id))
    newest_first = transaction.execute(stored.order_by(attempts.c.id.desc()).limit(MOST_ATTEMPTS)).mappings().all()
    history = [AttemptRecord(**each) for each in reversed(newest_first)]
    was_stored = found.state != RUNNING and (found.error or queue.keeps_history_of_successes)
    if history and history[-1].attempt == found.attempt and was_stored:
        if found.error and (history[-1].error or "").endswith(TRACEBACK_LEFT_OUT):
            history[-1] = replace(history[-1], error=found.error)
        found = replace(found, reason=found.reason or (history[-1].reason if found.state != PENDING else None))
    elif found.attempt and found.state != PENDING:
        history.append(_latest_attempt(found, worker))
    return replace(found, attempts=tuple(history))


def _latest_attempt(found: Occurrence, worker: str | None) -> AttemptRecord:
    """The attempt that only the row itself tells of: one that is running, or an intent's success."""
    return AttemptRecord(
        attempt=found.attempt,
        state=found.state,
        reason=found.reason,
        worker=worker and worker_id_of(worker),
        started_at=found.started_at,
        finished_at=found.finished_at,
        error=None if found.state == RUNNING else found.error,
        trace_id=None,
    )
