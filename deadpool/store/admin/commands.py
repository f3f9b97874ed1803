"""An operator's changes to rows and jobs: retry, cancel, reschedule, pause and resume."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import and_, select, update

from deadpool.model.claim import Claim
from deadpool.model.errors import NotFound, Refused
from deadpool.model.intent import CANCELLED, DONE, FAILED, PENDING, RUNNING
from deadpool.model.listing import RowFilter
from deadpool.rules.intent_times import RowSchedule
from deadpool.store.admin import tenants
from deadpool.store.admin.instants import listing, moves, retries, row_schedules
from deadpool.store.admin.instants.row_records import RecurringRow, RowRecords
from deadpool.store.admin.locked_rows import change, lock, pending, refuse_if_claimed
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues import first_instants, instant_records, outcomes, reruns
from deadpool.store.queues.attempt_history import id_as_text
from deadpool.store.queues.lookup import RowId, find, read_id, stored_id
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import between, count_up_to, has_started, in_state
from deadpool.store.requests import CancelRequest

BATCH = 1000
PAUSES_KEPT_FOR = timedelta(days=400)
_PENDING_WITH_SAME_DUE_TIME = {"job_state": PENDING, "job_finished_at": None}
"""For a row that failed before it had an instant. It keeps its due time, so the instants since then count as missed."""


def retry(queue: Queue, id: RowId, instant: datetime | None) -> None:
    spec, own = queue.spec, _schedule_of(queue, id)

    def write(transaction: Transaction) -> None:
        row, now = lock(transaction, queue, id), transaction.read_clock()
        is_rows_own = instant in (None, row.job_scheduled_for or row.job_due_at)
        if not is_rows_own and not spec.recurrence:
            raise Refused(f"{spec.name} {row[0]} is for {row.job_scheduled_for or row.job_due_at}, not for {instant}")
        on_record = None if is_rows_own else instant
        if spec.recurrence and instant is None:
            on_record = retries.to_retry(RowRecords(transaction, queue, row[0]), row)
        elif spec.recurrence and is_rows_own:
            on_record = retries.own_on_record(RowRecords(transaction, queue, row[0]), row)
        if not on_record and (row.job_state == DONE or row.dp_missed > 1):
            what = "is done, and finished work is not retried" if row.job_state == DONE else "cannot be retried"
            raise Refused(f"{spec.name} {row[0]} {what}; {_how_to_run(queue, row, now)}")
        refuse_if_claimed(queue, row, now)
        if on_record:
            retries.retry(RecurringRow(transaction, queue, row), on_record, own.schedule, revives=instant is None)
            return
        if _retries_records(queue) and row.job_state == FAILED and row.job_scheduled_for is None:
            change(transaction, queue, [row[0]], _PENDING_WITH_SAME_DUE_TIME)
            return
        if spec.recurrence:
            instant_records.add(transaction, moves.records_of_restart(queue, row, own, now))
        change(transaction, queue, [row[0]], _asked_for(queue, row, now))

    queue.database.write(write)


def retry_failed(queue: Queue, wanted: RowFilter) -> int:
    ended, now = queue.table.c.job_finished_at, queue.database.read(Transaction.read_clock)
    # Rows that fail again meanwhile are not taken a second time.
    failed, count = _failed(queue, wanted).where(ended.is_(None) | (ended <= now)), 0
    if queue.spec.recurrence:
        instant = queue.table.c.job_scheduled_for
        with_no_instant, failed = failed.where(instant.is_(None)), failed.where(instant.is_not(None))
        if queue.spec.misfire:
            count = _change_all(queue, with_no_instant, _PENDING_WITH_SAME_DUE_TIME)
        else:
            count = moves.restart_all(queue, with_no_instant, now)
    count += _change_all(queue, failed, pending(now))
    return count + (retries.retry_failed(queue, wanted) if _retries_records(queue) else 0)


def count_failed(transaction: Transaction, queue: Queue, wanted: RowFilter, cap: int) -> int:
    """How many rows and records `retry_failed` would take, up to `cap`."""
    failed = [_failed(queue, wanted), *([listing.failed(queue, wanted)] if _retries_records(queue) else [])]
    counts = transaction.execute(select(*(count_up_to(each, cap) for each in failed))).one()
    return min(int(sum(counts)), cap)


def _failed(queue: Queue, wanted: RowFilter) -> Query:
    return select(queue.table.id).where(
        in_state(queue.table.c, FAILED),
        *queue.among_jobs([queue.spec.name]),
        *tenants.conditions(queue, wanted.tenant),
        *between(queue.failure_listed_at, wanted.since, wanted.until),
    )


def _retries_records(queue: Queue) -> bool:
    """Without a misfire policy, a job's past instants are not wanted any more."""
    return bool(queue.spec.recurrence and queue.spec.misfire)


def dismiss(queue: Queue, id: object, instant: datetime) -> None:
    """The row itself may have been deleted."""
    if not queue.spec.recurrence:
        raise Refused(f"{queue.spec.name} has no recurrence, and so no instants on record; leave scheduled_for out")
    schedule, has_row = None, False
    with suppress(NotFound):
        row_id = read_id(queue, id)
        id, schedule, has_row = stored_id(queue, row_id), row_schedules.of_row(queue, row_id).schedule, True
    queue.database.write(
        lambda transaction: retries.dismiss(RowRecords(transaction, queue, id), instant, schedule, has_row=has_row)
    )


def cancel(transaction: Transaction, queue: Queue, id: RowId) -> None:
    row, table = lock(transaction, queue, id), queue.table
    was_to_run_again = bool(queue.spec.model) and reruns.withdraw(transaction, queue, row[0])
    # A failed row holds its stream until it is retried or cancelled.
    if row.job_state == PENDING or (row.job_state == FAILED and queue.streams):
        cancelling, now = table.state_change_by_id, transaction.read_clock()
        outcomes.end_rows(transaction, queue, cancelling, [{"dp_ids": [row[0]]}], CANCELLED, None, now)
    elif row.job_state == RUNNING:
        # The row ends when its worker has stopped it. The new version already bars that worker's commit.
        change(transaction, queue, [row[0]], {"job_state": CANCELLED, "job_finished_at": None})
    elif row.job_state != CANCELLED and not was_to_run_again:
        raise Refused(f"{queue.spec.name} {row[0]} is {row.job_state}; only pending or running work can be cancelled")
    if queue.spec.recurrence:
        moves.note_cancelled(RecurringRow(transaction, queue, row))


def cancel_request(transaction: Transaction, queue: Queue, id: RowId) -> CancelRequest | None:
    """The request to the row's worker, if it has one."""
    table = queue.table
    row_id, state, token = find(transaction, queue, select(table.id, table.c.job_state, table.c.job_worker), id)
    return CancelRequest(queue.spec.name, id_as_text(row_id), token) if state == RUNNING and token else None


def reschedule(queue: Queue, id: RowId, at: datetime | None, first_instant: first_instants.Decide) -> None:
    while not _reschedule_unless_changed(queue, id, at, first_instant):
        pass


def _reschedule_unless_changed(queue: Queue, id: RowId, at: datetime | None, decide: first_instants.Decide) -> bool:
    """The job's `recurrence` is asked between two transactions. Returns False if the row has changed meanwhile."""
    database, spec, table = queue.database, queue.spec, queue.table
    now, next_instant = database.read(Transaction.read_clock), None
    own = _schedule_of(queue, id)

    def as_new(transaction: Transaction) -> Claim:
        claim = queue.to_claim(row := lock(transaction, queue, id), "", now)
        claim.scheduled_for = now
        if spec.recurrence:
            claim.scheduled_for = moves.reschedules_from(RecurringRow(transaction, queue, row), now)
        return claim

    if at is None and spec.schedules_new_rows:
        (next_instant,) = first_instants.decide_each(queue, [database.write(as_new)], decide)

    def move(transaction: Transaction) -> bool:
        row = lock(transaction, queue, id)
        refuse_if_claimed(queue, row, now)
        recurring = RecurringRow(transaction, queue, row) if spec.recurrence else None
        if next_instant and recurring and moves.keeps_its_place(recurring, next_instant, now):
            return True
        if next_instant and next_instant.claim.version != row.job_version:
            return False
        if row.job_state != PENDING and not spec.recurrence:
            advice = _how_to_run(queue, row, now)
            raise Refused(f"{spec.name} {row[0]} is {row.job_state}, and only pending work can be moved; {advice}")
        if at and recurring:
            moves.refuse_going_back(recurring, own.schedule, at)
        values = pending(at or now) | queue.values_for(None) | {"dp_ids": [row[0]], "job_scheduled_for": at or now}
        if next_instant:
            values |= {"job_due_at": next_instant.claim.scheduled_for} | first_instants.values_of(next_instant)
        if recurring:
            values |= {"job_attempts": 0, "job_recoveries": 0}
            moves.note_rescheduled(
                recurring, own, moves.goes_on_from(queue, next_instant) if next_instant else at or now
            )
        # Work that has been started keeps its key, and a schedule's occurrence stays the one for its instant.
        elif has_started(row) or queue.to_claim(row, "", now).trigger not in ("submit", "intent"):
            del values["job_scheduled_for"]
        first_instants.write(transaction, queue, table.state_change_by_id, [values], next_instant, now)
        return True

    return database.write(move)


def resume(queue: Queue) -> None:
    spec, jobs = queue.spec, queue.database.tables.jobs
    pause = select(jobs.c.resumed_at).where(jobs.c.name == spec.name, jobs.c.paused)
    # A recurring row skips the pause's instants when it is next claimed, so that each is put on record.
    rows_have_instants = spec.schedules_new_rows and spec.repeat and not spec.recurrence
    if rows_have_instants and (paused := queue.database.read(lambda transaction: transaction.execute(pause).first())):
        _skip_instants_since(queue, paused[0])
    set_paused(queue, False)


def set_paused(queue: Queue, paused: bool) -> None:
    def write(transaction: Transaction) -> None:
        job, jobs, pauses = queue.spec.name, transaction.tables.jobs, transaction.tables.pauses
        transaction.execute(transaction.dialect.upsert(jobs), {"name": job})
        to_change = jobs.c.name == job, jobs.c.paused != paused
        began_at = transaction.execute(select(jobs.c.resumed_at).where(*to_change).with_for_update()).scalar()
        now = transaction.read_clock()
        values = {"paused": paused, "version": jobs.c.version + 1, "resumed_at": now}
        transaction.execute(update(jobs).where(*to_change).values(values))
        if began_at and not paused and queue.spec.recurrence:
            ended = {"job": job, "began_at": began_at, "ended_at": now, "expires_at": now + PAUSES_KEPT_FOR}
            transaction.execute(transaction.dialect.upsert(pauses), ended)

    queue.database.write(write)


def _schedule_of(queue: Queue, id: RowId) -> RowSchedule:
    return row_schedules.of_row(queue, id) if queue.spec.recurrence else RowSchedule(None)


def _asked_for(queue: Queue, row: Record, now: datetime) -> dict[str, Any]:
    """The values that make a row due on request. A due time that differs from its instant spares it from expiring."""
    instant = row.job_scheduled_for or row.job_due_at
    due_at = min(now, row.job_due_at) if row.job_state == PENDING else now
    if not (queue.spec.expires_after or queue.spec.recurrence) or (
        queue.spec.schedules_new_rows and not row.job_scheduled_for
    ):
        return pending(due_at)
    return pending(due_at - timedelta.resolution if due_at == instant else due_at) | {"job_scheduled_for": instant}


def _skip_instants_since(queue: Queue, since: datetime | None) -> None:
    """Make the intents whose instant has passed since then new again, so that they are given their next one."""
    c, now = queue.table.c, queue.database.read(Transaction.read_clock)
    as_if_added_at = now - (queue.spec.delay or timedelta(0))
    unscheduled = and_(c.job_scheduled_for.is_(None), c.job_due_at < as_if_added_at)
    missed = and_(c.job_scheduled_for == c.job_due_at, *([c.job_due_at > since] if since else []))
    unstarted = select(queue.table.id).where(
        in_state(c, PENDING), *queue.table.in_stage, c.job_due_at <= now, c.job_attempts == 0
    )
    _change_all(queue, unstarted.where(unscheduled | missed), {"job_scheduled_for": None, "job_due_at": as_if_added_at})


def _how_to_run(queue: Queue, row: Record, now: datetime) -> str:
    """The call that will run a row that has ended, or its like."""
    if row.dp_missed > 1:
        return f"it stands for {row.dp_missed:,} instants; to run them, use backfill"
    if row.job_state != DONE:
        return "to run it, use retry"
    by_trigger = {
        "intent": "insert a new row" if queue.spec.recurrence else "use rerun",
        "submit": "submit its payload again",
    }
    return f"to run it again, {by_trigger.get(queue.to_claim(row, '', now).trigger, 'use trigger')}"


def _change_all(queue: Queue, rows: Query, values: dict[str, Any]) -> int:
    """Change rows a batch at a time, until the query, which the change must take them out of, finds none."""

    def change_batch(transaction: Transaction) -> int:
        ids = [row[0] for row in queue.table.lock_first(transaction, rows, BATCH)]
        return change(transaction, queue, ids, values) if ids else 0

    total = 0
    while changed := queue.database.write(change_batch):
        total += changed
    return total
