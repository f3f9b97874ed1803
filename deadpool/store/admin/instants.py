"""An operator's requests about the records of recurring rows' instants: list, retry and dismiss."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, delete, func, null, select, update

from deadpool.model.claim import Claim, Missed, Outcome, Position
from deadpool.model.column_types import EARLIEST
from deadpool.model.errors import NotFound, Refused
from deadpool.model.intent import CANCELLED, DONE, FAILED, PENDING, SKIPPED
from deadpool.model.listing import ALL_TENANTS, RowFilter
from deadpool.model.records import InstantRecord, Occurrence
from deadpool.rules import intent_times
from deadpool.rules.misfire import pass_over
from deadpool.schedules import Once, Schedule, following
from deadpool.schedules.instants import TICK, shifted
from deadpool.store.admin import locked_rows
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues import first_instants, instant_records, outcomes
from deadpool.store.queues.attempt_history import id_as_text
from deadpool.store.queues.instant_records import EARLY, MARKERS, PERFORMED, row_key
from deadpool.store.queues.lookup import DeletedId, RowId, find, read_key
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.stretches import Stretch
from deadpool.store.queues.table import between

RESCHEDULED = "rescheduled"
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
        for start in range(0, len(rows), KEYS_AT_ONCE):
            some = rows[start : start + KEYS_AT_ONCE]
            keys, times = (
                {row_key(queue, each.id) for each in some},
                {each.scheduled_for.astimezone(UTC) for each in some},
            )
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


def schedule_of(queue: Queue, id: RowId) -> Schedule | None:
    """What the job's `recurrence` says of a row, or None if it cannot say. Call it outside any transaction."""
    now, found = queue.database.clock.now(), []
    row = queue.database.read(lambda transaction: find(transaction, queue, select(*queue.table.claim_columns), id))
    claim = replace(queue.to_claim(row, "", now), scheduled_for=EARLIEST)  # To load past markers too.
    with first_instants.loaded(queue, [claim]), suppress(Exception):
        found.append(intent_times.own_schedule(queue.spec, claim))
    return found[0] if found else None


def own_on_record(transaction: Transaction, queue: Queue, row: Record) -> datetime | None:
    """The instant at which a row has ended, if there is a record of it."""
    instant: datetime | None = row.job_scheduled_for
    return instant if instant and row.job_state != PENDING and _covering(transaction, queue, row[0], instant) else None


def to_retry(transaction: Transaction, queue: Queue, row: Record) -> datetime | None:
    """The instant on record that a plain `retry` of this row means, if there is one."""
    c = transaction.tables.instants.c
    if (own := own_on_record(transaction, queue, row)) or row.job_state not in (PENDING, CANCELLED):
        return own
    is_waiting = not row.job_attempts and row.job_scheduled_for in (row.job_due_at, None)
    is_waiting |= row.job_state == CANCELLED and bool(_settled_until(transaction, queue, row[0], row.job_scheduled_for))
    # With no misfire policy, an older failure is not run: yesterday's digest has been overtaken by today's.
    if not is_waiting or not (queue.spec.misfire or row.job_error):
        return None
    failed = select(func.max(c.scheduled_for)).where(*_of_row(queue, row[0]), c.state == FAILED, ~c.is_retried)
    return transaction.execute(failed).scalar()


def retry(
    transaction: Transaction,
    queue: Queue,
    row: Record,
    instant: datetime,
    schedule: Schedule | None,
    *,
    revives: bool = False,
) -> None:
    """Send a locked row on a detour to this instant, or add the instant to the detour that it is on.

    A cancelled row is cancelled again afterwards, unless the retry `revives` it.
    """
    instants, now = transaction.tables.instants, transaction.read_clock()
    record = _single(transaction, queue, row[0], instant, schedule)
    returns_to = _position(transaction, queue, row)
    if revives and returns_to.state == CANCELLED:
        if not (settled_until := _settled_until(transaction, queue, row[0], returns_to.scheduled_for)):
            returns_to = returns_to._replace(state=PENDING, error=None)
        elif schedule and (next_at := following(schedule, settled_until)):
            returns_to = Position(next_at, next_at)
    retried = {"is_retried": True, "returns_to": instant_records.stored(returns_to), "expires_at": None}
    current = _current(transaction, queue, row) if row.job_state == PENDING else None
    if current is None:  # An earlier detour may never have ended, and would take the row back to where it was then.
        _end_retries(transaction, queue, row)
    transaction.execute(update(instants).where(instants.c.id == record.id).values(retried))
    if current is None or current.id == record.id:
        position = intent_times.retried_at(instant, record.attempts, now)
        locked_rows.change(transaction, queue, [row[0]], locked_rows.pending(now) | outcomes.columns_of(position))


def retry_failed(queue: Queue, wanted: RowFilter) -> int:
    """Retry the failed records that a filter lists, oldest first, unless their row is running or has been deleted."""
    c, count = queue.database.tables.instants.c, 0
    found = failed(queue, wanted).with_only_columns(c.row_key, c.scheduled_for).order_by(c.scheduled_for)
    for key, instant in queue.database.read(lambda transaction: transaction.execute(found).all()):
        with suppress(NotFound, Refused):
            _retry_one(queue, read_key(queue, key), instant)
            count += 1
    return count


def dismiss(
    transaction: Transaction, queue: Queue, id: object, instant: datetime, schedule: Schedule | None, *, has_row: bool
) -> None:
    record, instants = _single(transaction, queue, id, instant, schedule), transaction.tables.instants
    if has_row and record.is_retried:
        raise Refused(f"{queue.spec.name} {id} is to run {instant} again; to stop that, cancel the row")
    values = _not_retried(queue, CANCELLED, transaction.read_clock()) | {"state": CANCELLED, "late_from": None}
    transaction.execute(update(instants).where(instants.c.id == record.id).values(values))


def note_cancelled(transaction: Transaction, queue: Queue, row: Record) -> None:
    """The row's retries end, and if it was on a detour, it is left cancelled at its own position."""
    if _current(transaction, queue, row):
        table, position = queue.table, _position(transaction, queue, row)
        # The version stays as the cancel has left it, since a running row's worker must still pass the guard.
        returning = table.update_keeping_version.where(table.among_ids)
        transaction.execute(returning, outcomes.columns_of(position) | {"dp_ids": [row[0]]})
        _settle_if_ended(transaction, queue, row, position)
    _end_retries(transaction, queue, row)


def refuse_going_back(
    transaction: Transaction, queue: Queue, row: Record, schedule: Schedule | None, to: datetime
) -> None:
    """Under a misfire policy, a row that was moved back over instants that it has had would run them again."""
    spec, position, now = queue.spec, _position(transaction, queue, row), transaction.read_clock()
    is_new = row.job_version <= 1  # At most, it has been given its first instant.
    if spec.misfire is None or is_new:
        return
    if (instant := position.scheduled_for) is None:
        behind_until = _first_comes_after(queue, position)
    elif position.state == DONE:
        behind_until = instant
    else:
        behind_until = _settled_until(transaction, queue, row[0], instant) or instant - TICK
    # A caller's "now" is a little in the past, so the grace is allowed for, unless an instant falls in it.
    first = following(schedule, to - TICK) if schedule and to >= now - spec.misfire.grace else to
    if (first and first <= min(behind_until, now)) or _is_marked(transaction, queue, row[0], to, *MARKERS):
        advice = "choose a later time, or to run a failed or skipped instant, use retry with scheduled_for"
        raise Refused(f"{spec.name} {row[0]} is already past {to}, and could run an instant twice; {advice}")


def keeps_its_place(transaction: Transaction, queue: Queue, row: Record, next_instant: Outcome, now: datetime) -> bool:
    """Whether a plain `reschedule` leaves a row where it is. Its further instants follow its new schedule anyway."""
    position = _position(transaction, queue, row)
    is_waiting = row.job_state == PENDING and position.state == PENDING
    owes_one = is_waiting and position.scheduled_for is not None and position.scheduled_for <= now
    if next_instant.state == FAILED and (owes_one or position.state == FAILED):
        return True  # With its schedule invalid, nobody could tell which instants it would leave behind.
    has_not_begun = is_waiting and position.scheduled_for is None and position.due_at > now
    return queue.spec.catches_up and (owes_one or has_not_begun)


def reschedules_from(transaction: Transaction, queue: Queue, row: Record, now: datetime) -> datetime:
    """The time from which the row counts as new, and so waits the job's `delay` and then for its next instant."""
    spec, position = queue.spec, _position(transaction, queue, row)
    instant, delay = position.scheduled_for, spec.delay or timedelta(0)
    if spec.catches_up and (position.state == FAILED or (position.state == PENDING and instant is None)):
        return instant - delay if instant else position.due_at
    if not (spec.misfire or row.job_worker):
        return now
    # Only what is left of the delay is waited. A row that has not run yet has at most until its instant left.
    began = position.due_at if instant is None else EARLIEST if row.job_worker else instant - TICK - delay
    return max(now - delay, min(began, now))


def note_rescheduled(
    transaction: Transaction, queue: Queue, row: Record, schedule: Schedule | None, to: datetime | None
) -> None:
    """Put on record the instants that were due, and that a row leaves behind in moving to another."""
    now, position = transaction.read_clock(), _position(transaction, queue, row)
    _end_retries(transaction, queue, row)
    first = position.scheduled_for
    if position.state == DONE or (first and first == to):
        return
    _settle_if_ended(transaction, queue, row, position)
    if after := _settled_until(transaction, queue, row[0], first) if first else _first_comes_after(queue, position):
        first = following(schedule, after) if schedule else None
    owed_until = now if position.state in (PENDING, FAILED) else row.job_finished_at or now
    until = min(owed_until, to - TICK) if to else owed_until
    if first and first <= until and position.state != SKIPPED:
        missed = pass_over(schedule or Once(first), first, until, 0, RESCHEDULED, now)
        assert missed is not None
        instant_records.add(transaction, [instant_records.of_stretch(queue, queue.to_claim(row, "", now), missed)])


def _settle_if_ended(transaction: Transaction, queue: Queue, row: Record, position: Position) -> None:
    """A row that has ended is its last instant's only record, so one is written before the row changes."""
    instant, now = position.scheduled_for, transaction.read_clock()
    if not instant or position.state in (PENDING, CANCELLED) or _settled_until(transaction, queue, row[0], instant):
        return
    ended = replace(queue.to_claim(row, "", now), scheduled_for=instant, attempt=position.attempts)
    if position.state == DONE:
        records = [instant_records.marker(queue, ended, PERFORMED, now)]
    else:
        reason = "error" if position.state == FAILED else "declined"
        records = [instant_records.of_instant(queue, ended, position.state, reason, position.error, now)]
        records += [instant_records.marker(queue, ended, EARLY, now)] if instant > now else []
    instant_records.add(transaction, records)


def _settled_until(transaction: Transaction, queue: Queue, id: object, instant: datetime | None) -> datetime | None:
    """The row's last instant that is on record or performed, or None if `instant` itself is neither."""
    if instant and (
        _covering(transaction, queue, id, instant) or _is_marked(transaction, queue, id, instant, PERFORMED)
    ):
        c = transaction.tables.instants.c
        last = select(func.max(func.coalesce(c.missed_until, c.scheduled_for)))
        return transaction.execute(last.where(*_of_row(queue, id), c.state != EARLY)).scalar()
    return None


def _first_comes_after(queue: Queue, position: Position) -> datetime:
    """The time after which a row with no instant gets its first: its due time plus the job's delay."""
    return shifted(position.due_at, queue.spec.delay or timedelta(0))


def _retry_one(queue: Queue, id: RowId, instant: datetime) -> None:
    def write(transaction: Transaction) -> None:
        row = locked_rows.lock(transaction, queue, id)
        locked_rows.refuse_if_claimed(queue, row, transaction.clock.now())
        retry(transaction, queue, row, instant, None)

    queue.database.write(write)


def _end_retries(transaction: Transaction, queue: Queue, row: Record) -> None:
    """The row will not run the instants that it was asked to, so their records stand for them again."""
    instants, now = transaction.tables.instants, transaction.read_clock()
    retried = update(instants).where(*_of_row(queue, row[0]), instants.c.returns_to.is_not(None))
    for state in (FAILED, SKIPPED, CANCELLED):
        transaction.execute(retried.where(instants.c.state == state).values(_not_retried(queue, state, now)))


def _not_retried(queue: Queue, state: str, now: datetime) -> dict[str, Any]:
    return {"is_retried": False, "returns_to": None, "expires_at": instant_records.expiry(queue.spec, state, now)}


def _position(transaction: Transaction, queue: Queue, row: Record) -> Position:
    """Where the row stands, apart from any detour."""
    if current := _current(transaction, queue, row):
        position = instant_records.position_in(current.returns_to)
        was_cancelled = row.job_state == CANCELLED and position.state == PENDING
        return position._replace(state=CANCELLED) if was_cancelled else position
    error = None if row.job_state == PENDING else row.job_error
    return Position(row.job_scheduled_for, row.job_due_at, row.job_attempts, row.job_recoveries, row.job_state, error)


def _current(transaction: Transaction, queue: Queue, row: Record) -> Record | None:
    """The record whose instant the row is on a detour to."""
    if row.job_scheduled_for in (row.job_due_at, None):
        return None
    record = _covering(transaction, queue, row[0], row.job_scheduled_for)
    return record if record and record.returns_to else None


def _covering(transaction: Transaction, queue: Queue, id: object, instant: datetime) -> Record | None:
    instants = transaction.tables.instants
    c = instants.c
    covers = c.scheduled_for <= instant, func.coalesce(c.missed_until, c.scheduled_for) >= instant
    records = select(instants).where(*_of_row(queue, id), *covers, c.state.not_in(MARKERS))
    return transaction.execute(records.order_by(c.scheduled_for.desc(), c.id.desc()).limit(1).with_for_update()).first()


def _is_marked(transaction: Transaction, queue: Queue, id: object, instant: datetime, *states: str) -> bool:
    c = transaction.tables.instants.c
    markers = select(c.id).where(*_of_row(queue, id), c.scheduled_for == instant, c.state.in_(states))
    return transaction.execute(markers).first() is not None


def _single(transaction: Transaction, queue: Queue, id: object, instant: datetime, schedule: Schedule | None) -> Record:
    """The record of just this instant, for which a stretch is split."""
    instants, name = transaction.tables.instants, queue.spec.name
    if (record := _covering(transaction, queue, id, instant)) is None:
        advice = "occurrences(job, state=...) lists those that there are"
        raise NotFound(f"{name} {id} has no failed or skipped instant at {instant}; {advice}")
    if record.missed <= 1:
        return record
    whole = Missed(record.scheduled_for, record.missed_until, record.missed, record.reason, record.finished_at, None)
    try:
        parts = intent_times.split(whole, schedule, instant)
    except ValueError as error:
        raise Refused(f"{name} {id} cannot run {instant} alone: {error}") from None
    claim = Claim(name, id, 0, "", 0, 0, instant, instant, tenant=record.tenant_key)
    parts.append(whole._replace(first=instant, until=instant, instants=1))
    records = [instant_records.of_stretch(queue, claim, each) for each in parts]
    transaction.execute(delete(instants).where(instants.c.id == record.id))
    instant_records.add(transaction, [each | ({} if record.late_from else {"late_from": None}) for each in records])
    return _single(transaction, queue, id, instant, schedule)


def _of_row(queue: Queue, id: object) -> list[ColumnElement[bool]]:
    c = queue.database.tables.instants.c
    return [c.job == queue.spec.name, c.row_key == row_key(queue, id)]


def _id_and_tenant(queue: Queue, key: str) -> tuple[Any, Any] | None:
    rows = select(queue.table.id, null() if queue.tenant_column is None else queue.table.extra_claim_columns[0])
    with suppress(NotFound):
        id = read_key(queue, key)
        row = queue.database.read(lambda transaction: find(transaction, queue, rows, id))
        return row[0], row[1]
    return None
