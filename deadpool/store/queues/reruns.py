"""Requests to run an intent again. The caller only inserts one, and a worker applies it once it has been committed.

Looking at the row from the caller's transaction would lose an edit: the row might start, and read the old values,
before that transaction commits.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, and_, exists, insert, select, true

from deadpool.grouping import grouped
from deadpool.model.errors import Refused
from deadpool.model.intent import CANCELLED, PENDING, RUNNING
from deadpool.rules import reruns
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Record, skipping_locked
from deadpool.store.queues import outcomes
from deadpool.store.queues.attempt_history import id_as_text
from deadpool.store.queues.grouped_updates import update_groups
from deadpool.store.queues.lookup import ids_of, key_of
from deadpool.store.queues.table import has_started
from deadpool.store.schema.tables import Tables

if TYPE_CHECKING:
    from deadpool.store.queues.intents import IntentQueue
    from deadpool.store.queues.queue import Queue

RERUN = "rerun"
BATCH = 1000


def request(transaction: Transaction, queue: "Queue", id: object) -> None:
    job, key = queue.spec.name, key_of(queue, id)
    if (kept := id_as_text(key)) != key:
        raise Refused(f"{job} cannot rerun {id!r}, since a request holds an id of up to {len(kept)} characters")
    transaction.execute(insert(transaction.tables.requests), {"job": job, "kind": RERUN, "row_key": key})


def without_requests(transaction: Transaction, queue: "Queue", rows: Sequence[Record]) -> list[Record]:
    """Those of these rows that neither this job, nor that of another stage, has been asked to run again."""
    keys = [key_of(queue, row[0]) for row in rows]
    found = {each.row_key for each in _requests_for(transaction, queue, keys)}
    return [row for row, key in zip(rows, keys, strict=True) if key not in found]


def withdraw(transaction: Transaction, queue: "Queue", id: object) -> bool:
    """Delete the committed requests for a row that this transaction has locked. Returns whether there were any."""
    requests = _requests_for(transaction, queue, [key_of(queue, id)])
    _delete(transaction, requests)
    return bool(requests)


def has_rerun_request(tables: Tables) -> ColumnElement[bool]:
    """For a query of deadpool_jobs."""
    return exists().where(tables.requests.c.job == tables.jobs.c.name, tables.requests.c.kind == RERUN)


def apply_all(queue: "IntentQueue") -> None:
    """Apply the job's requests. Of those for a row that is running or locked, the latest stays."""
    c, after = queue.database.tables.requests.c, 0
    waiting = select(c.id, c.row_key).where(c.job == queue.spec.name, c.kind == RERUN).order_by(c.id).limit(BATCH)
    while True:
        page = waiting.where(c.id > after)
        found = queue.database.read(lambda transaction, page=page: transaction.execute(page).all())  # type: ignore[misc]
        if found:
            _apply(queue, found)
        if len(found) < BATCH:
            return
        after = found[-1].id


def _apply(queue: "IntentQueue", requests: list[Record]) -> None:
    table, c, stored = queue.table, queue.table.c, queue.database.tables.requests
    ids = ids_of(queue, {each.row_key for each in requests})
    is_ours = and_(true(), *table.in_stage).label("dp_is_ours")
    rows = select(*table.claim_columns, c.job_state, c.job_worker, c.job_finished_at, c.job_lease_until, is_ours)
    rows = rows.where(table.among_ids)

    def write(transaction: Transaction) -> None:
        # Another worker may have applied some since they were read.
        unapplied = select(stored.c.id, stored.c.row_key).where(transaction.dialect.among(stored.c.id, "ids"))
        ours = transaction.execute(skipping_locked(unapplied, stored.c.id), {"ids": [each.id for each in requests]})
        by_key = grouped(sorted(ours, key=attrgetter("id")), attrgetter("row_key"))
        wanted = {"dp_ids": [ids[key] for key in by_key if key in ids]}
        free = [row for row in transaction.execute(skipping_locked(rows, table.id), wanted) if not _is_claimed(row)]
        present = set(transaction.execute(select(table.id).where(table.among_ids), wanted).scalars())
        must_wait = present - {row[0] for row in free}
        to_start = _asked_for_last(transaction, queue, free) if queue.spec.other_stages else free
        _start_afresh(transaction, queue, to_start)
        waiting = {alike[-1].id for key, alike in by_key.items() if key in ids and ids[key] in must_wait}
        _delete(transaction, [each for alike in by_key.values() for each in alike if each.id not in waiting])

    queue.database.write(write)


def _asked_for_last(transaction: Transaction, queue: "Queue", rows: list[Record]) -> list[Record]:
    """Those of these locked rows whose latest request is this job's. Other stages' requests for them are deleted."""
    by_key, job = {key_of(queue, row[0]): row for row in rows}, queue.spec.name
    requests = _requests_for(transaction, queue, list(by_key))
    latest_job = {each.row_key: each.job for each in requests}
    _delete(transaction, [each for each in requests if each.job != job and latest_job[each.row_key] == job])
    return [row for key, row in by_key.items() if latest_job.get(key) == job]


def _requests_for(transaction: Transaction, queue: "Queue", keys: Sequence[str]) -> Sequence[Record]:
    """The requests for these rows, made to this job or to that of another stage, oldest first."""
    c, jobs = transaction.tables.requests.c, [spec.name for spec in (queue.spec, *queue.spec.other_stages.values())]
    asked = select(c.id, c.job, c.row_key).where(c.job.in_(jobs), c.kind == RERUN, c.row_key.in_(keys))
    return sorted(transaction.execute(asked), key=attrgetter("id"))


def _delete(transaction: Transaction, requests: Sequence[Record]) -> None:
    if ids := [each.id for each in requests]:
        transaction.dialect.delete_by_id(transaction.connection, transaction.tables.requests, ids)


def _is_claimed(row: Record) -> bool:
    return row.job_state in (RUNNING, CANCELLED) and row.job_finished_at is None and row.job_lease_until is not None


def _start_afresh(transaction: Transaction, queue: "IntentQueue", rows: list[Record]) -> None:
    table, now, groups = queue.table, transaction.clock.now(), []
    fresh: dict[str, Any] = {"job_state": PENDING, "job_worker": None, "job_error": None, "job_finished_at": None}
    for row in rows:
        is_pending = row.job_state == PENDING and bool(row.dp_is_ours)
        claim, has_instant = queue.to_claim(row, "", now), row.job_scheduled_for is not None
        position = reruns.after_request(
            queue.spec, claim, now, is_pending=is_pending, has_started=has_started(row), has_instant=has_instant
        )
        if position:
            groups.append({"dp_ids": [claim.id], **fresh, **queue.stage_values, **outcomes.columns_of(position)})
    update_groups(transaction, table.state_change_by_id, table.id, groups)
