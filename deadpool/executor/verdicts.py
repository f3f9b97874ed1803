"""What a job's declared policy makes of a row when none of its code is running."""

from datetime import datetime, timedelta

from deadpool.executor.attempt import CRASH, OUTAGE, TIMEOUT, WORKER_LOST, Stop
from deadpool.model.errors import PolicyError, WorkerLost
from deadpool.model.intent import CANCELLED, FAILED, PENDING, SKIPPED
from deadpool.model.spec import Spec
from deadpool.model.text import describe
from deadpool.schedules import Schedule, following
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, signer

TRIES_AT_GIVING_UP = 3
"""If this many workers die in turn with a row whose recoveries are spent, it fails without the job's hooks."""


def failed(claim: Claim, error: BaseException, reason: str = "error") -> Outcome:
    return Outcome(claim, FAILED, reason, describe(error), exception=error)


def orphaned(spec: Spec, claim: Claim) -> Outcome | None:
    """What becomes of a row whose worker died, or None if that is for the job's hooks to say."""
    error = WorkerLost(f"worker {signer(claim.worker)} stopped renewing its lease")
    if claim.cancelled:
        return Outcome(claim, CANCELLED)
    if claim.recoveries >= spec.recoveries + TRIES_AT_GIVING_UP:
        return failed(claim, error, WORKER_LOST)
    return _recovered(spec, claim, error)


def stopped(spec: Spec, claim: Claim, stop: Stop, cause: Stop | None) -> Outcome | Stop:
    """What becomes of a row whose attempt was stopped, or else the stop to put to the job's hooks.

    With a `cause`, it was those hooks that were stopped.
    """
    if claim.cancelled:
        return Outcome(claim, CANCELLED)
    if stop.reason == OUTAGE:
        return cause or _after_outage(spec, claim, stop)
    if cause:
        return _recovered(spec, claim, stop.error) or failed(claim, cause.error, cause.reason)
    if stop.reason in (TIMEOUT, CRASH):
        return stop
    if stop.reason == WORKER_LOST:
        return _recovered(spec, claim, stop.error) or stop
    if spec.recoveries:
        return Outcome(claim, PENDING, stop.reason, spent=False)
    return Stop(WORKER_LOST, WorkerLost(f"{stop.error}, and with recoveries = 0 it may not start again"))


def _after_outage(spec: Spec, claim: Claim, stop: Stop) -> Outcome | Stop:
    if spec.recoveries or not stop.entered:
        return Outcome(claim, PENDING, OUTAGE, describe(stop.error), spent=False)
    return Stop(WORKER_LOST, stop.error)


def _recovered(spec: Spec, claim: Claim, error: Exception) -> Outcome | None:
    """The outcome that starts an interrupted row again, if the job's `recoveries` allow one more."""
    if claim.recoveries >= spec.recoveries:
        return None
    return Outcome(claim, PENDING, WORKER_LOST, describe(error), recoveries=claim.recoveries + 1)


def recurrence_of(spec: Spec, claim: Claim) -> Schedule | None:
    schedule = spec.job.recurrence(claim.row) if "recurrence" in spec.hooks else None
    if not isinstance(schedule, Schedule | None):
        raise PolicyError(f"{spec.name}.recurrence returned {schedule!r}; return a Schedule or None")
    return schedule


def placed(spec: Spec, claim: Claim, unreadable: Exception | None) -> Outcome:
    """When a new row first runs: after `delay`, at the next instant of its own schedule or else of `repeat`."""
    if unreadable:
        return failed(claim, unreadable)
    try:
        at: datetime | None = claim.scheduled_for + (spec.delay or timedelta(0))
        schedule = recurrence_of(spec, claim) or spec.repeat
        at = following(schedule, at) if at and isinstance(schedule, Schedule) else at
    except Exception as error:
        return failed(claim, error)
    return (
        Outcome(claim, PENDING, due_at=at, spent=False)
        if at
        else Outcome(claim, SKIPPED, error="its schedule has ended")
    )
