"""Deletes what is past keeping, a small batch at a time. Each function says whether more is left."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from sqlalchemy import delete, exists, select, tuple_

from deadpool.grouping import grouped
from deadpool.model.column_types import Rare
from deadpool.model.intent import CANCELLED, DONE, ENDED, SKIPPED
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.model.validation import require_finished
from deadpool.store.db import errors
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query
from deadpool.store.queues import reruns
from deadpool.store.queues.attempt_history import id_as_text
from deadpool.store.queues.session import RunSession
from deadpool.store.queues.table import QueueTable, in_state
from deadpool.store.workers import REMEMBERED

if TYPE_CHECKING:
    from deadpool.store.queues.intents import IntentQueue

BATCH = 500
TRY_AGAIN_AFTER = timedelta(hours=1)
Undeletable = dict[object, tuple[datetime, Exception]]
"""By id: when to try a row again, and why it could not be deleted."""


def prune_ledger(transaction: Transaction, table: QueueTable, jobs: Sequence[str], keep: timedelta) -> bool:
    """Delete these jobs' finished rows, with their attempts, except for each job's newest."""
    ledger, later = table.table, table.table.alias("later")
    c = ledger.c
    has_a_later_row = exists().where(later.c.job == c.job, in_state(later.c, *ENDED), later.c.id > c.id)
    old = select(c.id, c.job).where(c.job.in_(jobs), in_state(c, *ENDED), has_a_later_row)
    found = table.lock_first(transaction, old.where(c.job_finished_at < transaction.clock.now() - keep), BATCH)
    for job, rows in grouped(found, lambda row: row.job).items():
        ids = [row.id for row in rows]
        transaction.execute(delete(ledger).where(c.id.in_(ids)))
        _delete_attempts(transaction, job, ids)
    return len(found) == BATCH


def prune_intents(queue: "IntentQueue", keep: timedelta, undeletable: Undeletable) -> bool:
    """Archive and delete finished rows, except failed ones and those that are to run again.

    One that will not go is left alone for a while, and until then its error is raised whenever nothing else is left.
    """
    database, table, c = queue.database, queue.table, queue.table.c
    now = database.clock.now()
    for id in [id for id, (until, _) in undeletable.items() if until <= now or len(undeletable) >= MOST_AT_ONCE]:
        del undeletable[id]
    old = select(*table.claim_columns).where(
        Rare(in_state(c, DONE, SKIPPED, CANCELLED)), *table.in_stage, c.job_finished_at < now - keep
    )
    first = old.where(table.id.not_in(list(undeletable))).limit(BATCH)
    ids = database.read(lambda transaction: transaction.execute(first).scalars().all())
    if undeletable and not ids:
        raise next(iter(undeletable.values()))[1].with_traceback(None)
    try:
        return bool(ids) and _delete_intents(queue, old.where(table.id.in_(ids))) == BATCH
    except Exception as error:
        if errors.may_pass(database.dialect, error):
            raise
        for id in ids:
            try:
                _delete_intents(queue, old.where(table.id == id))
            except Exception:
                undeletable[id] = now + TRY_AGAIN_AFTER, error
        raise


def prune_bookkeeping(transaction: Transaction) -> bool:
    now, more, tables = transaction.clock.now(), False, transaction.tables
    expiring = tables.rate_buckets, tables.attempts, tables.requests, tables.instants, tables.pauses, tables.holds
    cutoffs = {tables.workers: now - REMEMBERED} | dict.fromkeys((*expiring, tables.throughput), now)
    for table, cutoff in cutoffs.items():
        primary_key = list(table.primary_key)
        expired = select(*primary_key).where(table.c.expires_at < cutoff).limit(BATCH).with_for_update(skip_locked=True)
        if found := [tuple(row) for row in transaction.execute(expired)]:
            transaction.execute(delete(table).where(tuple_(*primary_key).in_(found)))
        more |= len(found) == BATCH
    return more


def _delete_intents(queue: "IntentQueue", rows: Query) -> int:
    spec, session = queue.spec, RunSession(queue)
    try:
        transaction = queue.database.on(session.orm.connection())
        locked = transaction.execute(rows.with_for_update(skip_locked=True)).all()
        locked = reruns.without_requests(transaction, queue, locked)
        if claims := [queue.to_claim(row, "", transaction.clock.now()) for row in locked]:
            queue.table.refuse_shared_ids(transaction, [each.id for each in claims])
            queue.loader.fetch(session.orm, claims)
            if spec.archive:
                require_finished(spec.archive([each.row for each in claims], session.orm), f"{spec.name}.archive")
            # Through the ORM, so that the application's cascades apply.
            for each in claims:
                session.orm.delete(each.row)
            _delete_attempts(transaction, spec.name, [each.id for each in claims])
            session.commit_unguarded()
        return len(claims)
    finally:
        session.discard()


def _delete_attempts(transaction: Transaction, job: str, ids: Sequence[object]) -> None:
    attempts = transaction.tables.attempts
    transaction.execute(delete(attempts).where(attempts.c.job == job, attempts.c.row_key.in_(map(id_as_text, ids))))
