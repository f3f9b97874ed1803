"""What a request to run an intent again does to its row."""

from dataclasses import replace
from datetime import datetime, timedelta

from deadpool.model.claim import Claim, Position
from deadpool.model.spec import Spec
from deadpool.rules.deadlines import has_expired
from deadpool.rules.intent_times import afresh, first_instant
from deadpool.rules.streams import PARKED_AT, PARKED_TIMES
from deadpool.schedules.instants import TICK


def after_request(
    spec: Spec, row: Claim, now: datetime, *, is_pending: bool, has_started: bool, has_instant: bool
) -> Position | None:
    """For a row that is not running. None if it is still to start, and so will see the edit as it is."""
    if row.due_at == PARKED_AT:
        row = replace(row, due_at=row.scheduled_for)  # As it will be once it is unparked.
    if is_pending and not has_started and not has_expired(spec, row, now):
        return _spared_from_expiry(spec, row, now, has_instant) if spec.expires_after and row.is_untouched else None
    assert row.due_at is not None
    if is_pending and now + (spec.delay or timedelta(0)) < row.due_at and row.due_at not in PARKED_TIMES:
        # It keeps the wait that its retry or its snooze has asked for.
        return Position(max(now, row.scheduled_for + TICK), row.due_at)
    return afresh(row, now, spec)


def _spared_from_expiry(spec: Spec, row: Claim, now: datetime, has_instant: bool) -> Position | None:
    """A row that is due would expire too soon for the request. One whose due time has been moved does not expire."""
    instant = row.scheduled_for if has_instant or not spec.schedules_new_rows else first_instant(spec, row).due_at
    return Position(instant, instant - TICK) if instant and instant < now else None
