"""Retries and dismisses the instants that are on record."""

from contextlib import suppress
from datetime import datetime

from sqlalchemy import delete, update

from deadpool.model.claim import Claim, Missed, Position
from deadpool.model.errors import NotFound, Refused
from deadpool.model.intent import CANCELLED, PENDING
from deadpool.model.listing import RowFilter
from deadpool.rules import intent_times
from deadpool.schedules import Schedule, following
from deadpool.store.admin import locked_rows
from deadpool.store.admin.instants import listing
from deadpool.store.admin.instants.row_records import RecurringRow, RowRecords
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Record
from deadpool.store.queues import instant_records, outcomes
from deadpool.store.queues.lookup import RowId, read_key
from deadpool.store.queues.queue import Queue


def own_on_record(records: RowRecords, row: Record) -> datetime | None:
    """The instant at which a row has ended, if there is a record of it."""
    instant: datetime | None = row.job_scheduled_for
    return instant if instant and row.job_state != PENDING and records.covering(instant) else None


def to_retry(records: RowRecords, row: Record) -> datetime | None:
    """The instant on record that a plain `retry` of this row means, if there is one."""
    if (own := own_on_record(records, row)) or row.job_state not in (PENDING, CANCELLED):
        return own
    is_waiting = not row.job_attempts and row.job_scheduled_for in (row.job_due_at, None)
    is_waiting |= row.job_state == CANCELLED and bool(records.settled_until(row.job_scheduled_for))
    # With no misfire policy, an older failure is not run: yesterday's digest has been overtaken by today's.
    return records.latest_failure() if is_waiting and (records.queue.spec.misfire or row.job_error) else None


def retry(locked: RecurringRow, instant: datetime, schedule: Schedule | None, *, revives: bool = False) -> None:
    """Send the row on a detour to this instant, or add the instant to the detour that it is on.

    A cancelled row is cancelled again afterwards, unless the retry `revives` it.
    """
    transaction, records, returns_to = locked.transaction, locked.records, locked.position
    instants, now = transaction.tables.instants, transaction.read_clock()
    record = _record_of_only(records, instant, schedule)
    if revives and returns_to.state == CANCELLED:
        if not (settled_until := records.settled_until(returns_to.scheduled_for)):
            returns_to = returns_to._replace(state=PENDING, error=None)
        elif schedule and (next_at := following(schedule, settled_until)):
            returns_to = Position(next_at, next_at)
    retried = {"is_retried": True, "returns_to": instant_records.stored(returns_to), "expires_at": None}
    detour = locked.detour if locked.row.job_state == PENDING else None
    if detour is None:  # An earlier detour may never have ended, and would take the row back to where it was then.
        records.end_retries()
    transaction.execute(update(instants).where(instants.c.id == record.id).values(retried))
    if detour is None or detour.id == record.id:
        values = locked_rows.pending(now) | outcomes.columns_of(intent_times.retried_at(instant, record.attempts, now))
        locked_rows.change(transaction, locked.queue, [records.id], values)


def retry_failed(queue: Queue, wanted: RowFilter) -> int:
    """Retry the failed records that a filter lists, oldest first, unless their row is running or has been deleted."""
    c, count = queue.database.tables.instants.c, 0
    found = listing.failed(queue, wanted).with_only_columns(c.row_key, c.scheduled_for).order_by(c.scheduled_for)
    for key, instant in queue.database.read(lambda transaction: transaction.execute(found).all()):
        with suppress(NotFound, Refused):
            _retry_one(queue, read_key(queue, key), instant)
            count += 1
    return count


def dismiss(records: RowRecords, instant: datetime, schedule: Schedule | None, *, has_row: bool) -> None:
    record, instants = records.covering(instant), records.transaction.tables.instants
    # A stretch that could not be counted is listed by a time that is no instant, and is dismissed whole.
    if not (record and not record.missed and record.scheduled_for == instant):
        record = _record_of_only(records, instant, schedule)
    if has_row and record.is_retried:
        name = records.queue.spec.name
        raise Refused(f"{name} {records.id} is to run {instant} again; to stop that, cancel the row")
    values = records.not_retried(CANCELLED) | {"state": CANCELLED, "late_from": None}
    records.transaction.execute(update(instants).where(instants.c.id == record.id).values(values))


def _retry_one(queue: Queue, id: RowId, instant: datetime) -> None:
    def write(transaction: Transaction) -> None:
        row = locked_rows.lock(transaction, queue, id)
        locked_rows.refuse_if_claimed(queue, row, transaction.clock.now())
        retry(RecurringRow(transaction, queue, row), instant, None)

    queue.database.write(write)


def _record_of_only(records: RowRecords, instant: datetime, schedule: Schedule | None) -> Record:
    """The record of just this instant, for which a stretch is split."""
    transaction, queue, id = records.transaction, records.queue, records.id
    instants, name = transaction.tables.instants, queue.spec.name
    if (record := records.covering(instant)) is None:
        advice = "list the job's failed or skipped rows to see their exact times"
        raise NotFound(f"{name} {id} has no failed or skipped instant at {instant}; {advice}")
    if record.missed_until is None or record.missed == 1:
        return record
    whole = Missed(
        record.scheduled_for, record.missed_until, record.missed, record.reason, record.finished_at, record.error
    )
    try:
        parts = intent_times.split(whole, schedule, instant)
    except ValueError as error:
        raise Refused(f"{name} {id} cannot run {instant} alone: {error}") from None
    claim = Claim(name, id, 0, "", 0, 0, instant, instant, tenant=record.tenant_key)
    lateness = {} if record.late_from else {"late_from": None}
    transaction.execute(delete(instants).where(instants.c.id == record.id))
    instant_records.add(transaction, [instant_records.of_stretch(queue, claim, each) | lateness for each in parts])
    return _record_of_only(records, instant, schedule)
