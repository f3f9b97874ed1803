"""The outcome of a row whose attempt raised an error, was stopped, or died with its worker."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from deadpool.model.claim import (
    CRASH,
    ERROR,
    OUTAGE,
    SHUTDOWN,
    TIMEOUT,
    WORKER_LOST,
    Claim,
    Outcome,
    Stop,
    worker_id_of,
)
from deadpool.model.errors import LONGEST_WAIT, GiveUp, Snooze, WorkerLost, leaves_of, signal_in
from deadpool.model.intent import CANCELLED, FAILED, PENDING
from deadpool.model.spec import Spec
from deadpool.model.text import describe

TRIES_AT_FAILURE_HOOKS = 3
"""If this many workers die in turn with a row whose recoveries are spent, it fails without the job's hooks."""
FREE_OUTAGES = 3
"""A row that meets more outages than this in a row may be their cause, and starts to spend its recoveries."""


def failed(claim: Claim, error: BaseException, reason: str = ERROR) -> Outcome:
    return Outcome(claim, FAILED, reason, describe(error), exception=error)


def released(claim: Claim) -> Outcome:
    """The row goes back as it was, since its attempt never started."""
    return Outcome(claim, PENDING, spent=False)


def after_error(claim: Claim, error: BaseException, now: datetime, reason: str = ERROR) -> Outcome:
    """The row is pending after a Snooze, and otherwise failed. The caller may then have it `retried`."""
    error = signal_in(error) or error
    if isinstance(error, Snooze):
        return Outcome(
            claim,
            PENDING,
            "snooze",
            due_at=_after(now, error.wait),
            spent=False,
            holds_tenant=bool(error.whole_tenant) and claim.tenant is not None,
        )
    gives_up = any(isinstance(each, GiveUp) for each in leaves_of(error))
    return failed(claim, error, "gave_up" if gives_up else reason)


def signal_for_each(claims: Sequence[Claim], signal: Exception) -> Exception:
    """What a signal that an attempt raised means for its rows. With no single tenant to hold, a Snooze holds none."""
    if isinstance(signal, Snooze) and any(each.tenant != claims[0].tenant for each in claims):
        return Snooze(signal.wait)
    return signal


def asks_failure_policy(outcome: Outcome) -> bool:
    """Whether the job's `handle_failure`, and so by default its `Retry`, is asked about this outcome."""
    return outcome.state == FAILED and outcome.reason not in ("gave_up", WORKER_LOST)


def retried(failure: Outcome, wait: timedelta, now: datetime) -> Outcome:
    """The failed row is pending again, after the wait that the job's failure policy gave."""
    return Outcome(
        failure.claim, PENDING, failure.reason, failure.error, _after(now, wait), exception=failure.exception
    )


def after_stop(spec: Spec, claim: Claim, stop: Stop, *, was_left_out: bool = False) -> Outcome | Stop:
    """The outcome of a row whose `perform` was stopped.

    A Stop in its place means that the row has failed, and that the job's failure hooks must be run with that error.
    """
    if claim.cancelled or claim.cancel_requested:
        return Outcome(claim, CANCELLED)
    if was_left_out:  # If it counted as started, an instant that was to be skipped would run.
        return released(claim)
    if stop.reason in (ERROR, TIMEOUT, CRASH):
        return stop
    if stop.reason == WORKER_LOST:
        return _recovered(spec, claim, stop.error) or stop
    if stop.reason == OUTAGE:
        if spec.recoveries or not stop.job_was_called:
            due_at = _as_started(spec, claim) if stop.job_was_called else None
            return Outcome(claim, PENDING, OUTAGE, describe(stop.error), due_at, spent=False, exception=stop.error)
        return Stop(WORKER_LOST, stop.error)
    if spec.recoveries:
        return Outcome(claim, PENDING, stop.reason, due_at=_as_started(spec, claim), spent=False)
    return Stop(WORKER_LOST, WorkerLost(f"{stop.error}, and with recoveries = 0 it may not start again"))


def after_stopped_hooks(spec: Spec, claim: Claim, stop: Stop, earlier_stop: Stop) -> Outcome | Stop:
    """As `after_stop`, when it was the failure hooks for `earlier_stop` that were stopped."""
    if claim.cancelled or claim.cancel_requested:
        return Outcome(claim, CANCELLED)
    if stop.reason == OUTAGE:
        return earlier_stop
    return _recovered(spec, claim, stop.error) or failed(claim, earlier_stop.error, earlier_stop.reason)


def after_dead_worker(spec: Spec, claim: Claim) -> Outcome | None:
    """The outcome of a row whose lease has run out, or None if that is for the job's failure hooks to say."""
    error = WorkerLost(f"worker {worker_id_of(claim.token)} stopped renewing its lease")
    if claim.cancelled:
        return Outcome(claim, CANCELLED)
    if claim.recoveries >= spec.recoveries + TRIES_AT_FAILURE_HOOKS:
        return failed(claim, error, WORKER_LOST)
    return _recovered(spec, claim, error)


def recoveries_after_hooks(spec: Spec, claim: Claim) -> int:
    """The count to store once a lost row's failure hooks have run. Taking the row over for them is no recovery."""
    return min(claim.recoveries, spec.recoveries)


def blamed(stop: Stop, outages_in_a_row: int) -> Stop:
    """An outage is free, but once a row has met more than `FREE_OUTAGES` in a row, each spends a recovery."""
    return stop._replace(reason=OUTAGE if outages_in_a_row <= FREE_OUTAGES else WORKER_LOST)


def keeps_slot(spec: Spec, stop: Stop, *, in_failure_hooks: bool) -> bool:
    """Whether a row stays running until its abandoned code exits, so that no other attempt runs beside that code."""
    is_limited = bool(spec.concurrency or spec.quota or spec.streams)
    return stop.reason == SHUTDOWN or (is_limited and not in_failure_hooks)


def _recovered(spec: Spec, claim: Claim, error: Exception) -> Outcome | None:
    """The outcome that starts an interrupted row again, if the job's `recoveries` allow one more."""
    if claim.recoveries >= spec.recoveries:
        return None
    return Outcome(claim, PENDING, WORKER_LOST, describe(error), recoveries=claim.recoveries + 1, exception=error)


def _as_started(spec: Spec, claim: Claim) -> datetime | None:
    """The due time that keeps a row which goes back with no attempt spent from being skipped as never started."""
    may_be_skipped = spec.expires_after or spec.recurrence
    return claim.scheduled_for + timedelta.resolution if may_be_skipped and claim.is_untouched else None


def _after(now: datetime, wait: timedelta) -> datetime:
    return now + min(max(wait, timedelta(0)), LONGEST_WAIT)
