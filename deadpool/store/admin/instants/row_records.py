"""The records of one recurring row's instants, and where they say that the row stands."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, func, select, update

from deadpool.model.claim import Position
from deadpool.model.intent import CANCELLED, FAILED, PENDING, SKIPPED
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Record
from deadpool.store.queues import instant_records
from deadpool.store.queues.instant_records import EARLY, MARKERS, PERFORMED, row_key
from deadpool.store.queues.queue import Queue


@dataclass
class RowRecords:
    """The records under one row's id, as a transaction sees them. The row itself may have been deleted."""

    transaction: Transaction
    queue: Queue
    id: Any

    def covering(self, instant: datetime) -> Record | None:
        """The record of this instant, or of a stretch that includes it."""
        instants = self.transaction.tables.instants
        c = instants.c
        covers = c.scheduled_for <= instant, func.coalesce(c.missed_until, c.scheduled_for) >= instant
        records = select(instants).where(*self._conditions(), *covers, c.state.not_in(MARKERS))
        newest = records.order_by(c.scheduled_for.desc(), c.id.desc()).limit(1)
        return self.transaction.execute(newest.with_for_update()).first()

    def is_marked(self, instant: datetime, *states: str) -> bool:
        c = self.transaction.tables.instants.c
        markers = select(c.id).where(*self._conditions(), c.scheduled_for == instant, c.state.in_(states))
        return self.transaction.execute(markers).first() is not None

    def settled_until(self, instant: datetime | None) -> datetime | None:
        """The row's last instant that is on record or performed, or None if `instant` itself is neither."""
        if not (instant and (self.covering(instant) or self.is_marked(instant, PERFORMED))):
            return None
        c = self.transaction.tables.instants.c
        last = select(func.max(func.coalesce(c.missed_until, c.scheduled_for)))
        return self.transaction.execute(last.where(*self._conditions(), c.state != EARLY)).scalar()

    def latest_failure(self) -> datetime | None:
        """The row's newest failed instant that is not being retried."""
        c = self.transaction.tables.instants.c
        latest = select(func.max(c.scheduled_for)).where(*self._conditions(), c.state == FAILED, ~c.is_retried)
        return self.transaction.execute(latest).scalar()

    def end_retries(self) -> None:
        """The row will not run the instants that it was asked to, so their records stand for them again."""
        instants = self.transaction.tables.instants
        retried = update(instants).where(*self._conditions(), instants.c.returns_to.is_not(None))
        for state in (FAILED, SKIPPED, CANCELLED):
            self.transaction.execute(retried.where(instants.c.state == state).values(self.not_retried(state)))

    def not_retried(self, state: str) -> dict[str, Any]:
        """The values for a record in this state that no retry is waiting on."""
        expires_at = instant_records.expiry(self.queue.spec, state, self.transaction.read_clock())
        return {"is_retried": False, "returns_to": None, "expires_at": expires_at}

    def _conditions(self) -> list[ColumnElement[bool]]:
        c = self.transaction.tables.instants.c
        return [c.job == self.queue.spec.name, c.row_key == row_key(self.queue, self.id)]


class RecurringRow:
    """A recurring row that an operator's command has locked, with its records and its place in its schedule."""

    def __init__(self, transaction: Transaction, queue: Queue, row: Record) -> None:
        self.transaction, self.queue, self.row = transaction, queue, row
        self.records = RowRecords(transaction, queue, row[0])
        self.detour = self._detour()
        """The record whose instant the row has been sent back to, if any."""
        self.position = self._position()
        """Where the row stands, apart from that detour."""

    def _detour(self) -> Record | None:
        if self.row.job_scheduled_for in (self.row.job_due_at, None):
            return None
        record = self.records.covering(self.row.job_scheduled_for)
        return record if record and record.returns_to else None

    def _position(self) -> Position:
        row = self.row
        if self.detour:
            position = instant_records.position_in(self.detour.returns_to)
            was_cancelled = row.job_state == CANCELLED and position.state == PENDING
            return position._replace(state=CANCELLED) if was_cancelled else position
        error = None if row.job_state == PENDING else row.job_error
        return Position(
            row.job_scheduled_for, row.job_due_at, row.job_attempts, row.job_recoveries, row.job_state, error
        )
