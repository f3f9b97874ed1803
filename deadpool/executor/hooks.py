"""Calls the job's code, and asks it what becomes of a row. Nothing here decides for it."""

import logging
from datetime import datetime, timedelta
from typing import Any

from deadpool.executor import logs
from deadpool.executor.attempt import WORKER_LOST, Stop
from deadpool.executor.host import RunHost
from deadpool.executor.verdicts import failed, recurrence_of
from deadpool.model.errors import LONGEST_WAIT, GiveUp, PolicyError, Snooze
from deadpool.model.intent import FAILED, PENDING
from deadpool.model.run import Batch, Run
from deadpool.model.text import describe, from_json
from deadpool.schedules import following, zone_of
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim


class Hooks:
    """One attempt's calls on its job."""

    def __init__(self, host: RunHost) -> None:
        self.host, self.spec = host, host.spec

    def perform(self, claims: list[Claim]) -> dict[Claim, Exception]:
        """Do the work. Returns the errors of rows that failed alone."""
        run = self.run_for(claims[0])
        if not self.spec.batched:
            self.ask("perform", claims[0], run)
            return {}
        batch = Batch(run.job, [each.row for each in claims], [(each.key, each.scheduled_for) for each in claims])
        self.host.call(self.spec.job.perform_batch, batch, run)
        return {claims[position]: error for position, error in batch._failures.items()}

    def run_for(self, claim: Claim) -> Run:
        own = recurrence_of(self.spec, claim) if "recurrence" in self.spec.hooks and claim.row is not None else None
        scheduled_for = claim.scheduled_for.astimezone(zone_of(own) if own else self.spec.zone)
        run = Run(self.host, claim.key, claim.job, scheduled_for, claim.claimed_at, claim.attempt, claim.origin)
        if self.spec.model is None:
            run.payload, run.state = from_json(claim.payload), from_json(claim.checkpoint)
        run._recoveries, run._first_started_at = claim.recoveries, claim.first_started_at
        return run

    def ask(self, hook: str, claim: Claim, run: Run, *rest: object) -> Any:
        row = (claim.row,) if self.spec.model else ()
        return self.host.call(getattr(self.spec.job, hook), *row, run, *rest)

    def after_error(self, claim: Claim, error: BaseException, reason: str = "error") -> Outcome:
        """The outcome for a row whose code raised, or was stopped."""
        if isinstance(error, Snooze):
            return Outcome(claim, PENDING, "snooze", due_at=self._after(error.wait), spent=False)
        outcome = failed(claim, error, "gave_up" if isinstance(error, GiveUp) else reason)
        try:
            run = self.run_for(claim)
            wait = None if outcome.reason in ("gave_up", WORKER_LOST) else self.ask("handle_failure", claim, run, error)
            if not isinstance(wait, timedelta | None):
                raise PolicyError(f"{self.spec.name}.handle_failure returned {wait!r}; return a timedelta or None")
        except Exception as hook_error:
            self.hook_failed("handle_failure", claim, hook_error)
            wait, run = None, None
        if wait is not None:
            outcome.state, outcome.due_at = PENDING, self._after(wait)
        elif "gave_up" in self.spec.hooks:
            self._give_up(claim, run, error)
        return outcome

    def after_stop(self, claim: Claim, stop: Stop) -> Outcome:
        outcome = self.after_error(claim, stop.error, stop.reason)
        if stop.reason == WORKER_LOST:
            outcome.recoveries = min(claim.recoveries, self.spec.recoveries)
        return outcome

    def recur(self, outcome: Outcome) -> None:
        """Send a row that has ended on to the next instant of its own schedule."""
        claim = outcome.claim
        if outcome.state == PENDING or claim.row is None:
            return
        try:
            if schedule := recurrence_of(self.spec, claim):
                outcome.recurs_at = following(schedule, max(claim.scheduled_for, self.host.now()))
        except Exception as error:
            outcome.state, outcome.reason, outcome.error, outcome.exception = FAILED, "error", describe(error), error

    def hook_failed(self, hook: str, claim: Claim, error: Exception) -> None:
        if self.host.control.stop or self.host.workspace.link_failed:
            raise error
        fields = logs.fields_of(claim)
        logs.write(logging.ERROR, "%s.%s raised for row %s", claim.job, hook, claim.key, error=error, fields=fields)

    def _give_up(self, claim: Claim, run: Run | None, error: BaseException) -> None:
        # Its writes commit with the outcome, so a crash cannot leave a failed row whose gave_up was never called.
        session = self.host.workspace
        savepoint = self.host.on_session(session.begin_nested) if session.has_work else None
        try:
            self.ask("gave_up", claim, run or self.run_for(claim), error)
            self.host.on_session(savepoint.commit if savepoint else session.flush)
        except Exception as hook_error:
            self.hook_failed("gave_up", claim, hook_error)
            self.host.on_session(savepoint.rollback if savepoint else session.rollback)

    def _after(self, wait: timedelta) -> datetime:
        return self.host.now() + min(max(wait, timedelta(0)), LONGEST_WAIT)
