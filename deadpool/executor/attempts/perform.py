"""One attempt: load its rows, call the job, classify what happened, and record it.

Threads, tasks, child processes and simulations all run this. What becomes of a row is decided by the job's own hooks
and by `rules/`.
"""

import functools
from asyncio import CancelledError
from contextlib import suppress
from datetime import timedelta
from typing import Any

from deadpool.executor.attempts import around
from deadpool.executor.attempts.attempt import Recorded, Result, Unrecorded
from deadpool.executor.attempts.run_host import RunHost
from deadpool.executor.reporting.outcome_log import OutcomeLog
from deadpool.model.claim import ERROR, OUTAGE, WORKER_LOST, Claim, ClaimCheck, ClaimStatus, Outcome, Stop
from deadpool.model.errors import ClaimLost, PolicyError, WorkerLost, signal_in
from deadpool.model.intent import DONE, FAILED, SKIPPED
from deadpool.model.run import Batch, Run
from deadpool.model.spec import Hook
from deadpool.model.text import summarize
from deadpool.rules import failures, intent_times
from deadpool.store import Fault, IntentQueue, TableLocked, Unavailable, fault_of, had_already_failed, ran_out_of_room


class Performer:
    """Runs one attempt."""

    def __init__(self, host: RunHost, log: OutcomeLog) -> None:
        self._log = log
        self._host, self._attempt, self._session = host, host.attempt, host.run_session
        self._spec, self._clock = host.attempt.spec, host.store.clock
        self._began = self._clock.monotonic()
        self._claims = host.attempt.claims
        """The claims whose rows have not been declined or found unreadable."""
        self._set_aside: list[Outcome] = []
        """The outcomes of the other rows: those that were declined or could not be loaded."""
        self._row_errors: dict[Claim, BaseException] = {}
        """Errors after which the session's work is kept: Snooze, GiveUp, and those of single rows of a batch."""
        self._next_stages: dict[Claim, object] = {}
        self._job_was_called = self._committing = False
        self._leave_around: around.Leave | None = None
        self._raised: BaseException | None = None
        """What the job's code or the commit raised, for `around_attempt` to see."""

    def run(self) -> Result:
        """Run the attempt, and return what it came to. It never raises."""
        try:
            if self._attempt.unwritten:
                return self._run_commit(self._attempt.unwritten)
            earlier_stop = self._attempt.earlier_stop
            return self._run_failure_hooks(earlier_stop) if earlier_stop else self._run_perform()
        except BaseException as error:
            return self._stop_for(error) or self._lost(WORKER_LOST, error)
        finally:
            if self._leave_around:
                stop = self._attempt.stop
                self._leave_around(stop.error if stop and isinstance(self._raised, CancelledError) else self._raised)
            self._host.close()

    def _run_perform(self) -> Result:
        self._load()
        self._began, self._job_was_called = self._clock.monotonic(), True
        try:
            if self._spec.around_attempt:
                self._enter_around()
            self._session.attach(self._claims)
            self._perform()
            return self._record(self._classify(), has_performed=True)
        except BaseException as error:
            self._raised = error
            if stop := self._stop_for(error):
                return stop
            self._roll_back(error)
            return self._record(self._classify(error))

    def _run_failure_hooks(self, stop: Stop) -> Result:
        if self._spec.has_hooks_after_failure or self._spec.around_attempt:
            # The attempt that was stopped may have committed after all, and then there is nothing to give up on.
            if self._host.waiting_for_connection(self._check_claim).status is not ClaimStatus.VALID:
                raise ClaimLost
            self._load()
            try:
                if self._spec.around_attempt:
                    self._enter_around()
            except (Exception, SystemExit) as error:
                self._hook_raised("around_attempt", self._claims[0], error)
            self._session.attach(self._claims)
            # An attempt that was in a child, or was lost, has not shown this error to its own `around_attempt`.
            if self._spec.isolation != "thread" or stop.reason == WORKER_LOST:
                self._raised = stop.error
        outcomes = [self._after_error(claim, stop.error, stop.reason) for claim in self._claims]
        if stop.reason == WORKER_LOST:
            for each in outcomes:
                each.recoveries = failures.recoveries_after_hooks(self._spec, each.claim)
        return self._record(outcomes)

    def _run_commit(self, outcome: Outcome) -> Result:
        self._job_was_called = True
        try:
            self._commit_with([outcome])
        except Exception as error:
            if not self._has_landed(outcome):  # The group's own commit may have gone through with no reply.
                return self._stop_for(error) or Stop(ERROR, error)
        return Recorded([outcome])

    # Load

    def _load(self) -> None:
        """Read the rows, and set aside those that cannot be read or whose payload no longer fits."""
        if unloaded := self._attempt.queue.unloaded(self._claims):
            unreadable = self._host.load_rows(unloaded)
            self._leave_out([failures.failed(claim, error) for claim, error in unreadable.items()])
        if self._spec.has_typed_payload and self._claims:
            try:
                self._spec.payloads.from_stored(self._claims[0].payload)
            except Exception as error:
                self._leave_out([failures.failed(self._claims[0], error)])

    def _enter_around(self) -> None:
        if self._claims:
            # The row's own schedule is not asked for its zone, since `recurrence` may need what is about to be set up.
            run = self._host.new_run(self._claims, asks_recurrence=False)
            self._leave_around = around.enter(self._host, run, self._log)

    def _leave_out(self, outcomes: list[Outcome]) -> None:
        if outcomes:
            self._set_aside += self._with_next_instants(outcomes)
            left_out = {each.claim for each in outcomes}
            self._claims = [claim for claim in self._claims if claim not in left_out]

    # Perform

    def _perform(self) -> None:
        if self._spec.recurrence:
            self._leave_out([Outcome(claim, DONE) for claim in self._claims if claim.is_performed])
        if self._spec.recurrence or self._spec.expires_after:
            self._leave_out_those_too_late()
        if self._spec.may_run or self._spec.recurrence:
            self._leave_out([outcome for claim in self._claims if (outcome := self._ask_may_run(claim))])
        claims = [each for each in self._claims if each not in self._row_errors] if self._row_errors else self._claims
        if claims:
            if self._set_aside:
                self._attempt.note_left_out({each.claim.id for each in self._set_aside})
            try:
                self._call_perform(claims)
            except Exception as error:
                if not (signal := signal_in(error)):
                    raise
                self._row_errors.update(dict.fromkeys(claims, failures.signal_for_each(claims, signal)))
                self._raised = error
        self._raise_if_stopped()

    def _leave_out_those_too_late(self) -> None:
        spec, now = self._spec, self._clock.now()
        if late := [claim for claim in self._claims if intent_times.may_be_too_late(spec, claim, now)]:
            outcomes = self._host.off_shared_loop(lambda: [intent_times.too_late(spec, each, now) for each in late])
            self._leave_out([each for each in outcomes if each])

    def _ask_may_run(self, claim: Claim) -> Outcome | None:
        """The row's outcome, if it is not to be performed."""
        try:
            if not self._spec.may_run:
                self._host.zone_of_row(claim)  # Only to check the row's schedule before it runs.
                return None
            run = self._host.new_run([claim])
        except Exception as error:  # Its own schedule is invalid.
            return failures.failed(claim, error)
        try:
            return None if self._call(self._spec.job.may_run, claim, run) else Outcome(claim, SKIPPED, "declined")
        except Exception as error:
            if self._attempt.stop or not (self._spec.batched or signal_in(error)):
                raise
            self._row_errors[claim] = error
            return None

    def _call_perform(self, claims: list[Claim]) -> None:
        run = self._host.new_run(claims)
        self._raise_if_stopped()
        if self._spec.batched:
            identities = [(each.id, each.scheduled_for) for each in claims]
            batch = Batch(run.job, [each.row for each in claims], identities, self._host.check_stage)
            self._host.call(self._spec.job.perform_batch, batch, run)
            self._row_errors.update({claims[position]: error for position, error in batch._failures.items()})
            self._next_stages = {claims[position]: stage for position, stage in batch._stages.items()}
        elif self._spec.model:
            self._host.call(self._spec.job.perform, claims[0].row, run)
        else:
            self._host.call(self._spec.job.perform, run)
        if run.chosen_stage is not None:
            self._next_stages = dict.fromkeys(claims, run.chosen_stage) | self._next_stages

    def _call(self, hook: Hook, claim: Claim, run: Run, *rest: object) -> Any:
        """Call one of the job's methods. An `IntentJob`'s take the row first."""
        self._raise_if_stopped()
        return self._host.call(hook, claim.row, run, *rest) if self._spec.model else self._host.call(hook, run, *rest)

    def _raise_if_stopped(self) -> None:
        """Once an attempt is stopped, its row may be cancelled or running elsewhere. So no further method begins."""
        if stop := self._attempt.stop:
            raise stop.error

    # Classify

    def _classify(self, raised: BaseException | None = None) -> list[Outcome]:
        """Each row's outcome: by its own error, or else by what the attempt as a whole raised."""
        errors = self._row_errors if raised is None else dict.fromkeys(self._claims, raised) | self._row_errors
        if not (errors or self._next_stages):
            return [Outcome(claim, DONE) for claim in self._claims]
        return [self._after_error(each, errors[each]) if each in errors else self._done(each) for each in self._claims]

    def _done(self, claim: Claim) -> Outcome:
        if claim not in self._next_stages:
            return Outcome(claim, DONE)
        queue, stage = self._attempt.queue, self._next_stages[claim]
        assert isinstance(queue, IntentQueue)
        self._host.on_session(lambda: queue.move_to_stage(self._session, claim, stage))
        next_job = self._spec.job_of_stage(stage)
        return Outcome(claim, DONE, moves_to=intent_times.afresh(claim, self._clock.now(), next_job))

    def _after_error(self, claim: Claim, error: BaseException, reason: str = ERROR) -> Outcome:
        outcome = failures.after_error(claim, error, self._clock.now(), reason)
        if outcome.state != FAILED:
            return outcome
        error = outcome.exception or error
        if failures.asks_failure_policy(outcome):
            # Unless the job has its own, this is the default handle_failure, which asks the job's `Retry`.
            wait = self._ask_failure_hook("handle_failure", claim, error, may_write=bool(self._spec.handle_failure))
            if isinstance(wait, timedelta):
                return failures.retried(outcome, wait, self._clock.now())
            if wait is not None:
                wrong = PolicyError(f"{self._spec.name}.handle_failure returned {wait!r}; return a timedelta or None")
                self._hook_raised("handle_failure", claim, wrong)
        if self._spec.gave_up:
            # Its writes commit with the outcome, so a crash cannot leave a failed row whose gave_up was never called.
            self._ask_failure_hook("gave_up", claim, error, may_write=True)
        return outcome

    def _ask_failure_hook(self, name: str, claim: Claim, error: BaseException, *, may_write: bool) -> object:
        """A hook's answer. If it raises, that is logged, its own writes are undone, and the answer is None."""
        on_session, session = self._host.on_session, self._session
        savepoint = on_session(session.orm.begin_nested) if may_write and session.has_work else None
        try:
            answer = self._call(getattr(self._spec.job, name), claim, self._host.new_run([claim]), error)
            if may_write:
                on_session(functools.partial(session.keep, savepoint) if savepoint else session.orm.flush)
        except (Exception, SystemExit) as hook_error:
            self._hook_raised(name, claim, hook_error)
            if may_write:
                on_session(savepoint.rollback if savepoint else session.orm.rollback)
                on_session(session.reload_expired)
            return None
        return answer

    def _hook_raised(self, name: str, claim: Claim, error: BaseException) -> None:
        if self._attempt.stop or self._session.connection_failed or ran_out_of_room(error, self._session):
            raise error  # Not the hook's fault.
        self._log.hook_raised(name, claim, error)

    def _roll_back(self, error: BaseException) -> None:
        """Undo the job's work, and give its failure hooks the rows as they were."""
        self._host.on_session(self._session.discard)
        self._attempt.is_flushing = False
        # The commit failed, so the writes that went with a Snooze or GiveUp are gone. Forget those signals, and treat
        # the commit's error as the result, unless the job raised them knowing that its transaction had failed.
        if self._committing and not had_already_failed(error, self._session):
            self._row_errors.clear()
        for claim in self._claims:
            claim.row = None
        if self._spec.has_hooks_after_failure:
            self._load()
            self._session.attach(self._claims)

    def _with_next_instants(self, outcomes: list[Outcome]) -> list[Outcome]:
        if not self._spec.recurrence:
            return outcomes
        with_next_instant = functools.partial(intent_times.with_next_instant, self._spec)
        return self._host.off_shared_loop(lambda: [with_next_instant(each, self._clock.now()) for each in outcomes])

    # Record

    def _record(self, outcomes: list[Outcome], *, has_performed: bool = False) -> Result:
        if self._set_aside or self._spec.recurrence:
            outcomes = self._set_aside + self._with_next_instants(outcomes)
        duration = self._clock.monotonic() - self._began
        for each in outcomes:
            each.began, each.duration, each.trace_id = self._began, duration, self._attempt.trace_id
        has_work = self._session.has_work
        if has_work and has_performed and not self._spec.around_attempt:
            joins_group = self._may_join_group(outcomes)
            if self._session.take_changes(outcomes, may_add=joins_group) and joins_group:
                has_work = False
        if has_work:
            self._commit_with(outcomes)
        else:
            self._host.begin_commit()
        for each in outcomes:
            if each.exception:  # Here, so that the record is made in the attempt's context and under its span.
                each.is_logged = self._log.write_line(self._spec, each, each.state)
        return Recorded(outcomes) if has_work else Unrecorded(outcomes)

    def _may_join_group(self, outcomes: list[Outcome]) -> bool:
        """Whether the recorder may write these changes together with other attempts'.

        A batch stands or falls together, a span must show the commit's error, and with no recoveries a crash before
        the group's commit would fail a finished row. So those commit alone.
        """
        spec = self._spec
        if spec.batched or not spec.recoveries or self._attempt.trace_parent:
            return False
        return outcomes[0].state == DONE and self._session.may_join_group

    def _commit_with(self, outcomes: list[Outcome]) -> None:
        self._committing = self._attempt.is_flushing = True
        try:
            self._host.on_session(lambda: self._session.commit_with(outcomes, self._host.begin_commit))
        except Exception as error:
            if self._session.has_committed:
                self._log.hook_raised("after_commit listener", outcomes[0].claim, error)
            elif not (self._session.connection_failed and self._has_landed(outcomes[0])):
                raise
        finally:
            for each in outcomes:
                each.changes = None

    def _has_landed(self, outcome: Outcome) -> bool:
        """Whether a commit that got no reply went through."""
        with suppress(Exception):
            return self._check_claim(outcome.claim) == (ClaimStatus.ENDED, outcome.row_state)
        return False

    def _check_claim(self, claim: Claim | None = None) -> ClaimCheck:
        return self._host.blocking(lambda: self._attempt.queue.check(claim or self._attempt.claims[0]))

    # Errors that are not the job's

    def _stop_for(self, error: BaseException) -> Stop | None:
        """The stop that this error amounts to, or None if it is the job's own failure."""
        if self._attempt.stop or isinstance(error, ClaimLost):
            return self._attempt.stop or Stop.claim_lost()
        self._session.drop_connection_if_read_only(error)
        fault = fault_of(error, self._session, committing=self._committing)
        try:
            if fault is not Fault.JOB and self._is_outage():
                return self._lost(OUTAGE, error)
        except TableLocked:
            return self._lost(OUTAGE, error)._replace(table_was_locked=True)
        return self._attempt.stop or (self._lost(WORKER_LOST, error) if fault is Fault.DATABASE else None)

    def _is_outage(self) -> bool:
        """Whether the database is failing others too. If it is not, this row may be the cause."""
        host, session = self._host, self._session
        try:
            host.begin_commit()  # Nothing is committed, but this suspends the timeout while we find out.
            host.on_session(session.discard)
            self._check_claim()  # After a restart, this finds coordination's connection dead, which notes an outage.
            if host.store.outage_at > self._began:
                return True
            return (host.on_session if session.is_async else host.blocking)(session.probe) is not None
        except TableLocked:
            raise
        except BaseException as error:
            return isinstance(error, Unavailable)
        finally:
            self._attempt.resume_running()

    def _lost(self, reason: str, error: BaseException) -> Stop:
        lost = WorkerLost(f"the attempt could not be recorded: {summarize(error)}")
        return Stop(reason, lost, self._job_was_called)
