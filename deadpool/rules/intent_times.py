"""When an intent first runs, which of a recurring one's instants are too late to run, and where it goes next."""

import functools
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from deadpool.model.claim import Claim, Missed, Outcome, Position
from deadpool.model.errors import PolicyError
from deadpool.model.intent import DONE, FAILED, PENDING, SKIPPED
from deadpool.model.spec import Spec
from deadpool.model.text import describe
from deadpool.rules.deadlines import expired, has_expired
from deadpool.rules.failures import failed
from deadpool.rules.misfire import EXPIRED, MISFIRE, PAUSED, RESCHEDULED, pass_over
from deadpool.schedules import Daily, Monthly, Once, Schedule, Weekly, count_between, following
from deadpool.schedules.instants import TICK


class RowSchedule(NamedTuple):
    """What a job's `recurrence` has said of a row. It is invalid if that raised, or the row could not be loaded."""

    schedule: Schedule | None
    is_valid: bool = True


INVALID_SCHEDULE = RowSchedule(None, is_valid=False)


def own_schedule(spec: Spec, claim: Claim) -> Schedule | None:
    """What the job's `recurrence` says of this row, if the row has been loaded, less the instants that it has had."""
    schedule = spec.recurrence(claim.row) if spec.recurrence and claim.row is not None else None
    if not isinstance(schedule, Schedule | None):
        raise PolicyError(f"{spec.name}.recurrence returned {schedule!r}; return a Schedule or None")
    if schedule and claim.already_had:
        return schedule.only(lambda instant: instant.astimezone(UTC) not in claim.already_had)
    return schedule


def first_instant(spec: Spec, claim: Claim) -> Outcome:
    """A new row waits `delay` from its `scheduled_for`, and then for its own schedule or else for `repeat`."""
    try:
        at: datetime | None = claim.scheduled_for + (spec.delay or timedelta(0))
        schedule = own_schedule(spec, claim) or spec.repeat
        if at and isinstance(schedule, Schedule):
            at = _next_instant(schedule, at)
    except Exception as error:
        return failed(claim, error)
    if at is None:
        return Outcome(claim, SKIPPED, error="its schedule has ended")
    return Outcome(claim, PENDING, due_at=at, spent=False)


def afresh(earlier: Claim, now: datetime, job: Spec | None) -> Position:
    """A row that starts again as new, for this job if that is known. Its key must differ from `earlier`'s."""
    if now > earlier.scheduled_for or (job and job.recurrence):
        return Position(None, now)
    # It has run ahead of its instant, or the clock stands still, so as a new row it might get that instant again.
    due_at = first_instant(job, replace(earlier, scheduled_for=now)).due_at if job and job.schedules_new_rows else now
    if due_at is None or due_at > earlier.scheduled_for:
        return Position(None, now)
    return Position(earlier.scheduled_for + TICK, due_at)


def may_be_too_late(spec: Spec, claim: Claim, now: datetime) -> bool:
    """Whether `too_late` need be asked, which calls the job's `recurrence`."""
    if not (claim.pauses or spec.misfire or spec.expires_after) or not claim.is_untouched:
        return False
    is_past_grace = spec.misfire is not None and claim.scheduled_for < now - spec.misfire.grace
    return is_past_grace or has_expired(spec, claim, now) or _end_of_pause(spec, claim, claim.scheduled_for) is not None


def too_late(spec: Spec, claim: Claim, now: datetime) -> Outcome | None:
    """The outcome of a row whose instant is not to run after all: it fell in a pause, was missed, or has expired."""
    try:
        own, first, missed = own_schedule(spec, claim), claim.scheduled_for, None
        schedule = own or spec.repeat
        if isinstance(schedule, Schedule) and (resumed_at := _end_of_pause(spec, claim, first)):
            missed = pass_over(schedule, first, resumed_at, 0, PAUSED, now)
        elif own and spec.misfire and first < now - spec.misfire.grace:
            # The instants of a later pause will be skipped anyway, and must not use up a CatchUp's limit.
            pauses = () if spec.catches_up_after_pause else claim.pauses
            end = min([now - spec.misfire.grace - TICK, *(began for began, _ in pauses if began >= first)])
            missed = pass_over(own, first, end, spec.misfire.runs, MISFIRE, now)
        if not missed and has_expired(spec, claim, now):
            assert spec.expires_after is not None
            if not own:
                return expired(spec, claim)
            missed = pass_over(own, first, now - spec.expires_after - TICK, 0, EXPIRED, now)
        if not missed or not isinstance(schedule, Schedule):
            return None
        moves_to = _at(following(schedule, missed.until))
        return Outcome(claim, SKIPPED, missed.reason, spent=False, moves_to=moves_to, missed=missed)
    except Exception as error:
        return failed(claim, error)


def with_next_instant(spec: Spec, outcome: Outcome, now: datetime) -> Outcome:
    """A recurring row that has ended an instant goes on to its next. If its schedule is invalid, it fails."""
    claim = outcome.claim
    if outcome.state == PENDING or outcome.missed:
        return outcome
    if detour := claim.detour:
        if detour.next_retry:
            return replace(outcome, moves_to=retried_at(*detour.next_retry, now))
        position = detour.returns_to
        if outcome.state == DONE and position.state == SKIPPED and position.scheduled_for == claim.scheduled_for:
            position = position._replace(state=DONE, error=None)  # The row had ended by skipping this very instant.
        return replace(outcome, moves_to=position)
    try:
        schedule, missed = own_schedule(spec, claim), None
        next_at = _next_instant(schedule, claim.scheduled_for) if schedule else None
        if schedule and next_at and next_at <= now and not spec.misfire:
            reason = PAUSED if _end_of_pause(spec, claim, next_at) else MISFIRE
            missed, next_at = pass_over(schedule, next_at, now, 0, reason, now), following(schedule, now)
    except Exception as error:
        is_performed, text = outcome.state == DONE, describe(error)
        return replace(outcome, state=FAILED, reason="error", error=text, exception=error, is_performed=is_performed)
    outcome.moves_to, outcome.missed = _at(next_at), missed  # Every run comes here, and `replace` is slow.
    return outcome


def retried_at(instant: datetime, attempts: int, now: datetime) -> Position:
    """A row that is to run this instant on request. Its due time differs from the instant, which spares it misfire."""
    return Position(instant, now - TICK if now == instant else now, attempts)


def left_behind(
    own: RowSchedule, start: datetime, until: datetime, now: datetime, *, owes_start: bool = False
) -> list[Missed]:
    """The instants after `start` and up to `until`, which a row is moved past. `start` is one too, if it is owed."""
    try:
        first = start if owes_start else following(own.schedule, start) if own.schedule else None
        counted = None
        if first and first <= until:
            counted = pass_over(own.schedule or Once(first), first, until, 0, RESCHEDULED, now)
    except Exception:  # A schedule may raise only when it is asked for its instants.
        if own.schedule is None:
            raise
        return left_behind(INVALID_SCHEDULE, start, until, now, owes_start=owes_start)
    stretches = [counted] if counted else []
    if not own.is_valid and start < until:
        note = "its schedule was invalid, so any instants in this time could not be counted"
        stretches.append(Missed(start + TICK, until, 0, RESCHEDULED, now, note))
    return stretches


def split(missed: Missed, schedule: Schedule | None, instant: datetime) -> list[Missed]:
    """One instant of a stretch, and what is left on each side. Raises `ValueError` if it has no such instant."""
    is_counted = missed.instants > 0
    later, exact = count_between(schedule, missed.first, missed.until) if schedule and is_counted else (0, False)
    if schedule is None or (exact and 1 + later != missed.instants):
        raise ValueError("the row's schedule is invalid, or has changed since those instants were skipped")
    if not (is_counted and instant == missed.first) and following(schedule, instant - TICK) != instant:
        raise ValueError("the row's schedule has no such instant")
    alone = missed._replace(first=instant, until=instant, instants=1, note=None)
    after = following(schedule, instant) if is_counted else instant + TICK
    sides = [(at, end) for at, end in [(missed.first, instant - TICK), (after, missed.until)] if at and at <= end]
    if not is_counted:
        return [alone, *(missed._replace(first=at, until=end) for at, end in sides)]
    parts = (pass_over(schedule, at, end, 0, missed.reason, missed.noted_at) for at, end in sides)
    return [alone, *filter(None, parts)]


def _next_instant(schedule: Schedule, after: datetime) -> datetime | None:
    """Thousands of rows may have equal calendars, whose answers depend on nothing else, and so are remembered."""
    if type(schedule) in (Daily, Weekly, Monthly):
        return _cached_following(schedule, after.astimezone(UTC))
    return following(schedule, after.astimezone(UTC))


_cached_following = functools.lru_cache(maxsize=4096)(following)


def _at(instant: datetime | None) -> Position | None:
    return Position(instant, instant) if instant else None


def _end_of_pause(spec: Spec, claim: Claim, instant: datetime) -> datetime | None:
    """The end of the pause that skips this instant, if there is one."""
    if spec.catches_up_after_pause:
        return None
    return next((ended for began, ended in claim.pauses if began < instant <= ended), None)
