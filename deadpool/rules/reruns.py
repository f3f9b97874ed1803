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
    if is_pending and not has_started:
        if not (spec.expires_after and row.is_untouched):
            return None
        instant = row.scheduled_for if has_instant or not spec.schedules_new_rows else first_instant(spec, row).due_at
        if instant is None or instant >= now:
            return None
        if not has_expired(spec, replace(row, scheduled_for=instant, due_at=instant), now):
            # The row could expire right after this request. A row whose due time differs from its instant never does.
            return Position(instant, instant - TICK)
    assert row.due_at is not None
    if is_pending and now + (spec.delay or timedelta(0)) < row.due_at and row.due_at not in PARKED_TIMES:
        # It keeps the wait that its retry or its snooze has asked for.
        return Position(max(now, row.scheduled_for + TICK), row.due_at)
    return afresh(row, now, spec)
