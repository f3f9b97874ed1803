"""Calls the job's code, and asks it what becomes of a row. Nothing here decides for it."""

import logging
from datetime import datetime, timedelta
from typing import Any

from deadpool.executor import logs
from deadpool.executor.attempt import WORKER_LOST, Stop
from deadpool.executor.host import RunHost
from deadpool.executor.verdicts import failed, recurrence_of
from deadpool.model.errors import LONGEST_WAIT, GiveUp, PolicyError, Snooze, causes_of, leaves_of, signal_in
from deadpool.model.intent import FAILED, PENDING
from deadpool.model.run import Batch, Run
from deadpool.model.text import describe, from_json
from deadpool.schedules import following, zone_of
from deadpool.store import loading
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
        error = signal_in(error) or error
        if isinstance(error, Snooze):
            return Outcome(claim, PENDING, "snooze", due_at=self._after(error.wait), spent=False)
        gives_up = any(isinstance(each, GiveUp) for each in leaves_of(error))
        outcome = failed(claim, error, "gave_up" if gives_up else reason)
        final = outcome.reason in ("gave_up", WORKER_LOST)
        wait = None if final else self._apart("handle_failure", claim, error)
        if isinstance(wait, timedelta):
            outcome.state, outcome.due_at = PENDING, self._after(wait)
            return outcome
        if wait is not None:
            wrong = PolicyError(f"{self.spec.name}.handle_failure returned {wait!r}; return a timedelta or None")
            self.hook_failed("handle_failure", claim, wrong)
        if "gave_up" in self.spec.hooks:
            # Its writes commit with the outcome, so a crash cannot leave a failed row whose gave_up was never called.
            self._apart("gave_up", claim, error)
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

    def hook_failed(self, hook: str, claim: Claim, error: BaseException) -> None:
        out_of_room = any(map(self.host.database.is_exhausted, causes_of(error))) and self.host.workspace.has_work
        if self.host.control.stop or self.host.workspace.link_failed or out_of_room:
            raise error
        fields = logs.fields_of(claim)
        logs.write(logging.ERROR, "%s.%s raised for row %s", claim.job, hook, claim.key, error=error, fields=fields)

    def _apart(self, hook: str, claim: Claim, error: BaseException) -> object:
        """A failure hook's answer. If it raises, that is logged, its own writes are undone, and the answer is None."""
        host, session, may_write = self.host, self.host.workspace, hook in self.spec.hooks
        savepoint = host.on_session(session.begin_nested) if may_write and session.has_work else None
        try:
            answer = self.ask(hook, claim, self.run_for(claim), error)
            if may_write:
                host.on_session(savepoint.commit if savepoint else session.flush)
        except (Exception, SystemExit) as hook_error:
            self.hook_failed(hook, claim, hook_error)
            if may_write:
                host.on_session(savepoint.rollback if savepoint else session.rollback)
                host.on_session(lambda: loading.refresh(session, host.queue, host.control.claims))
            return None
        return answer

    def _after(self, wait: timedelta) -> datetime:
        return self.host.now() + min(max(wait, timedelta(0)), LONGEST_WAIT)
