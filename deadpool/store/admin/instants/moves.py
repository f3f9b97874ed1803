"""Keeps a recurring row's instants accounted for when an operator cancels, moves or restarts the row."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from deadpool.grouping import in_slices
from deadpool.model.claim import Missed, Outcome
from deadpool.model.column_types import EARLIEST
from deadpool.model.errors import Refused
from deadpool.model.intent import CANCELLED, DONE, FAILED, PENDING, SKIPPED
from deadpool.rules.intent_times import RowSchedule, left_behind
from deadpool.schedules import Schedule, following
from deadpool.schedules.instants import TICK, shifted
from deadpool.store.admin import locked_rows
from deadpool.store.admin.instants import row_schedules
from deadpool.store.admin.instants.row_records import RecurringRow
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues import instant_records, outcomes
from deadpool.store.queues.instant_records import EARLY, MARKERS, PERFORMED
from deadpool.store.queues.queue import Queue

ROWS_AT_ONCE = 1000


def note_cancelled(locked: RecurringRow) -> None:
    """The row's retries end, and if it was on a detour, it is left cancelled at its own position."""
    if locked.detour:
        table = locked.queue.table
        # The version stays as the cancel has left it, since a running row's worker must still pass the guard.
        returning = table.update_keeping_version.where(table.among_ids)
        locked.transaction.execute(returning, outcomes.columns_of(locked.position) | {"dp_ids": [locked.row[0]]})
        _settle_if_ended(locked)
    locked.records.end_retries()


def refuse_going_back(locked: RecurringRow, schedule: Schedule | None, to: datetime) -> None:
    """Under a misfire policy, a row that was moved back over instants that it has had would run them again."""
    spec, position, now = locked.queue.spec, locked.position, locked.transaction.read_clock()
    is_new = locked.row.job_version <= 1  # At most, it has been given its first instant.
    if spec.misfire is None or is_new:
        return
    if (instant := position.scheduled_for) is None:
        behind_until = _first_comes_after(locked.queue, position.due_at)
    elif position.state == DONE:
        behind_until = instant
    else:
        behind_until = locked.records.settled_until(instant) or instant - TICK
    # A caller's "now" is a little in the past, so the grace is allowed for, unless an instant falls in it.
    first = following(schedule, to - TICK) if schedule and to >= now - spec.misfire.grace else to
    if (first and first <= min(behind_until, now)) or locked.records.is_marked(to, *MARKERS):
        advice = "choose a later time, or to run a failed or skipped instant, use retry with scheduled_for"
        raise Refused(f"{spec.name} {locked.row[0]} is already past {to}, and could run an instant twice; {advice}")


def keeps_its_place(locked: RecurringRow, next_instant: Outcome, now: datetime) -> bool:
    """Whether a plain `reschedule` leaves a row where it is. Its further instants follow its new schedule anyway."""
    position = locked.position
    is_waiting = locked.row.job_state == PENDING and position.state == PENDING
    owes_one = is_waiting and position.scheduled_for is not None and position.scheduled_for <= now
    if next_instant.state == FAILED and (owes_one or position.state == FAILED):
        return True  # With its schedule invalid, nobody could tell which instants it would leave behind.
    has_not_begun = is_waiting and position.scheduled_for is None and position.due_at > now
    return locked.queue.spec.catches_up and (owes_one or has_not_begun)


def reschedules_from(locked: RecurringRow, now: datetime) -> datetime:
    """The time from which the row counts as new, and so waits the job's `delay` and then for its next instant."""
    spec, position, has_run = locked.queue.spec, locked.position, bool(locked.row.job_worker)
    instant, delay = position.scheduled_for, spec.delay or timedelta(0)
    if spec.catches_up and (position.state == FAILED or (position.state == PENDING and instant is None)):
        return instant - delay if instant else position.due_at
    if not (spec.misfire or has_run):
        return now
    # Only what is left of the delay is waited. A row that has not run yet has at most until its instant left.
    began = position.due_at if instant is None else EARLIEST if has_run else instant - TICK - delay
    return max(now - delay, min(began, now))


def goes_on_from(queue: Queue, next_instant: Outcome) -> datetime | None:
    """The earliest time at which a rescheduled row can have an instant. None if its schedule has ended."""
    if next_instant.state == FAILED:
        return _first_comes_after(queue, next_instant.claim.scheduled_for) + TICK
    return next_instant.due_at


def note_rescheduled(locked: RecurringRow, schedule: RowSchedule, to: datetime | None) -> None:
    """Put on record the instants that were due, and that a row leaves behind in going on from another time."""
    transaction, queue, position, row = locked.transaction, locked.queue, locked.position, locked.row
    now, own = transaction.read_clock(), position.scheduled_for
    locked.records.end_retries()
    if position.state == DONE or (own and own == to):
        return
    _settle_if_ended(locked)
    if position.state == SKIPPED:
        return
    owed_until = _owed_until(position.state, row, now)
    until = min(owed_until, to - TICK) if to else owed_until
    after = locked.records.settled_until(own) if own else _first_comes_after(queue, position.due_at)
    if after:
        stretches = left_behind(schedule, after, until, now)
    else:
        assert own is not None
        stretches = left_behind(schedule, own, until, now, owes_start=True)
    instant_records.add(transaction, _records_of(queue, row, stretches, now))


def records_of_restart(queue: Queue, row: Record, schedule: RowSchedule, now: datetime) -> list[dict[str, Any]]:
    """For a row with no instant that now starts as new: the instants that it would have had since it fell due."""
    if row.job_scheduled_for is not None or row.job_state not in (FAILED, CANCELLED):
        return []
    after, until = _first_comes_after(queue, row.job_due_at), _owed_until(row.job_state, row, now)
    return _records_of(queue, row, left_behind(schedule, after, until, now), now)


def restart_all(queue: Queue, failed: Query, now: datetime) -> int:
    """Start these failed rows, which have no instant, as new. Those that are locked or have changed are passed over."""
    rows = failed.with_only_columns(*queue.table.claim_columns, queue.table.c.job_state)
    found = queue.database.read(lambda transaction: transaction.execute(rows).all())
    return sum(_restart(queue, some, now) for some in in_slices(found, ROWS_AT_ONCE))


def _restart(queue: Queue, rows: Sequence[Record], now: datetime) -> int:
    table, schedules = queue.table, row_schedules.of_rows(queue, rows)
    records = {(row[0], row.job_version): records_of_restart(queue, row, schedules[row[0]], now) for row in rows}

    def write(transaction: Transaction) -> int:
        locked = table.lock_versions(transaction, list(schedules)).items()
        if not (unchanged := [each for each in locked if each in records]):
            return 0
        instant_records.add(transaction, [record for each in unchanged for record in records[each]])
        return locked_rows.change(transaction, queue, [id for id, _ in unchanged], locked_rows.pending(now))

    return queue.database.write(write)


def _owed_until(state: str, row: Record, now: datetime) -> datetime:
    """A row has no instants after it was cancelled."""
    return min(row.job_finished_at or now, now) if state == CANCELLED else now


def _records_of(queue: Queue, row: Record, stretches: list[Missed], now: datetime) -> list[dict[str, Any]]:
    claim = queue.to_claim(row, "", now)
    return [instant_records.of_stretch(queue, claim, each) for each in stretches]


def _settle_if_ended(locked: RecurringRow) -> None:
    """A row that has ended is its last instant's only record, so one is written before the row changes."""
    queue, position = locked.queue, locked.position
    instant, now = position.scheduled_for, locked.transaction.read_clock()
    if not instant or position.state in (PENDING, CANCELLED) or locked.records.settled_until(instant):
        return
    ended = replace(queue.to_claim(locked.row, "", now), scheduled_for=instant, attempt=position.attempts)
    if position.state == DONE:
        records = [instant_records.marker(queue, ended, PERFORMED, now)]
    else:
        reason = "error" if position.state == FAILED else "declined"
        records = [instant_records.of_instant(queue, ended, position.state, reason, position.error, now)]
        records += [instant_records.marker(queue, ended, EARLY, now)] if instant > now else []
    instant_records.add(locked.transaction, records)


def _first_comes_after(queue: Queue, due_at: datetime) -> datetime:
    """The time after which a row with no instant gets its first: its due time plus the job's delay."""
    return shifted(due_at, queue.spec.delay or timedelta(0))
