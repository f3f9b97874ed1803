"""Lists the records of recurring rows' failed and skipped instants."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import null, select

from deadpool.grouping import in_slices
from deadpool.model.errors import NotFound
from deadpool.model.intent import FAILED
from deadpool.model.listing import ALL_TENANTS, RowFilter
from deadpool.model.records import InstantRecord, Occurrence
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues.attempt_history import id_as_text
from deadpool.store.queues.instant_records import row_key
from deadpool.store.queues.lookup import DeletedId, find, read_key
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.stretches import Stretch
from deadpool.store.queues.table import between

KEYS_AT_ONCE = 500


def stretch(queue: Queue, state: str, tenant: object = ALL_TENANTS) -> Stretch:
    """The job's records in this state. While one is being retried, its row stands for it."""
    c = queue.database.tables.instants.c
    of_tenant = [] if tenant is ALL_TENANTS else [c.tenant_key == (None if tenant is None else id_as_text(tenant))]
    return Stretch(c.finished_at, [c.job == queue.spec.name, c.state == state, ~c.is_retried], of_tenant)


def failed(queue: Queue, wanted: RowFilter) -> Query:
    """The ids of the failed records that a filter lists."""
    c, records = queue.database.tables.instants.c, stretch(queue, FAILED, wanted.tenant)
    return select(c.id).where(*records.on_index, *records.sifted, *between(c.finished_at, wanted.since, wanted.until))


def on_record(queue: Queue, state: str, rows: list[Occurrence]) -> set[tuple[str, datetime]]:
    """The key and the instant of each of these rows for whose own instant there is a record."""
    c, found = queue.database.tables.instants.c, set[tuple[str, datetime]]()
    records = select(c.row_key, c.scheduled_for).where(*stretch(queue, state).on_index)

    def read(transaction: Transaction) -> None:
        for some in in_slices(rows, KEYS_AT_ONCE):
            keys = {row_key(queue, each.id) for each in some}
            times = {each.scheduled_for.astimezone(UTC) for each in some}
            found.update(
                (key, at)
                for key, at in transaction.execute(records.where(c.row_key.in_(keys), c.scheduled_for.in_(times)))
            )

    queue.database.read(read)
    return found


def to_occurrences(queue: Queue, records: list[Record]) -> list[Occurrence]:
    """Each has its row's id and tenant, or if the row has been deleted, their text."""
    rows = {key: _id_and_tenant(queue, key) for key in {each.row_key for each in records}}
    zone = queue.spec.zone
    return [
        InstantRecord(
            id=(rows[each.row_key] or (DeletedId(each.row_key),))[0],
            job=each.job,
            state=each.state,
            reason=each.reason,
            trigger="intent",
            scheduled_for=each.scheduled_for.astimezone(zone),
            due_at=each.scheduled_for,
            started_at=None,
            finished_at=each.finished_at,
            attempt=each.attempts,
            error=each.error,
            payload=None,
            missed=each.missed,
            missed_until=each.missed_until and each.missed_until.astimezone(zone),
            tenant=(rows[each.row_key] or (each.tenant_key,))[-1],
        )
        for each in records
    ]


def _id_and_tenant(queue: Queue, key: str) -> tuple[Any, Any] | None:
    rows = select(queue.table.id, null() if queue.tenant_column is None else queue.table.extra_claim_columns[0])
    with suppress(NotFound):
        id = read_key(queue, key)
        row = queue.database.read(lambda transaction: find(transaction, queue, rows, id))
        return row[0], row[1]
    return None
