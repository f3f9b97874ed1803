"""When an intent first runs, and when a recurring one runs next."""

from dataclasses import replace
from datetime import datetime, timedelta

from deadpool.model.claim import Claim, Outcome
from deadpool.model.errors import PolicyError
from deadpool.model.intent import FAILED, PENDING, SKIPPED
from deadpool.model.spec import Spec
from deadpool.model.text import describe
from deadpool.rules.failures import failed
from deadpool.schedules import Schedule, following


def own_schedule(spec: Spec, claim: Claim) -> Schedule | None:
    """What the job's `recurrence` says of this row, if the row has been loaded."""
    schedule = spec.recurrence(claim.row) if spec.recurrence and claim.row is not None else None
    if not isinstance(schedule, Schedule | None):
        raise PolicyError(f"{spec.name}.recurrence returned {schedule!r}; return a Schedule or None")
    return schedule


def first_instant(spec: Spec, claim: Claim) -> Outcome:
    """A new row waits `delay` from its `scheduled_for`, and then for its own schedule or else for `repeat`."""
    try:
        at: datetime | None = claim.scheduled_for + (spec.delay or timedelta(0))
        schedule = own_schedule(spec, claim) or spec.repeat
        if at and isinstance(schedule, Schedule):
            at = following(schedule, at)
    except Exception as error:
        return failed(claim, error)
    if at is None:
        return Outcome(claim, SKIPPED, error="its schedule has ended")
    return Outcome(claim, PENDING, due_at=at, spent=False)


def with_next_instant(spec: Spec, outcome: Outcome, now: datetime) -> Outcome:
    """A recurring row that has ended goes on to its next instant. If its schedule is invalid, it fails."""
    if outcome.state == PENDING:
        return outcome
    try:
        schedule = own_schedule(spec, outcome.claim)
        next_at = following(schedule, max(outcome.claim.scheduled_for, now)) if schedule else None
    except Exception as error:
        return replace(outcome, state=FAILED, reason="error", error=describe(error), exception=error)
    return replace(outcome, recurs_at=next_at)
