"""One attempt from start to end: load, perform, classify, record. Threads, tasks and children all run this."""

from contextlib import suppress
from datetime import timedelta

from deadpool.executor.attempt import WORKER_LOST, Control, Ending, Stop
from deadpool.executor.host import taken
from deadpool.executor.verdicts import Verdicts, failed
from deadpool.model.errors import GiveUp, Snooze, WorkerLost
from deadpool.model.intent import DONE, SKIPPED
from deadpool.model.run import Batch, Run
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.store import loading, standing
from deadpool.store.database import Database
from deadpool.store.outcomes import ClaimLost, Outcome
from deadpool.store.queue import Claim

HOOKS_AFTER_FAILURE = frozenset({"handle_failure", "gave_up", "recurrence"})


class Execution(Verdicts):
    """Runs an attempt and returns its ending. It never raises."""

    def __init__(self, spec: Spec, database: Database, lease: timedelta, control: Control) -> None:
        super().__init__(spec, database, lease, control)
        self._began = database.clock.monotonic()
        self._settled: list[Outcome] = []
        """Rows that do not reach `perform`."""
        self._claims = control.claims
        self._errors: dict[Claim, BaseException] = {}
        """Rows that have raised on their own account, with the session's work kept."""
        self._committing = self._reusable = False

    def execute(self) -> Ending:
        try:
            return self._follow_up(self.control.cause) if self.control.cause else self._attempt()
        except ClaimLost:
            return Ending(stop=taken())
        except BaseException as error:
            lost = WorkerLost(f"the attempt could not be recorded: {summarize(error)}")
            return Ending(stop=self.control.stop or Stop(WORKER_LOST, lost))
        finally:
            self._let_go()

    def perform(self, claims: list[Claim], run: Run) -> dict[Claim, Exception]:
        """Call the job. Returns the errors of rows that failed alone."""
        if not self.spec.batched:
            self.ask("perform", claims[0], run)
            return {}
        batch = Batch(run.job, [each.row for each in claims], [(each.key, each.scheduled_for) for each in claims])
        self.call(self.spec.job.perform_batch, batch, run)
        return {claims[position]: error for position, error in batch._failures.items()}

    def _let_go(self) -> None:
        self.control.session = self.control.on_stop = None
        if self._reusable:
            self.workspace.hand_back()
        else:
            self.on_session(self.workspace.discard)
        # After a stop, the rows may already be those of the hooks that follow it.
        for claim in () if self.control.stop else self.control.claims:
            claim.row = None

    def _attempt(self) -> Ending:
        if (lot := self.control.lot) and lot.unloaded:
            self.blocking(lot.load)
        self._load()
        self._began = self.database.clock.monotonic()
        try:
            return self._record(self._work())
        except BaseException as error:
            if self._is_not_the_jobs_fault(error):
                raise
            self.on_session(self.workspace.discard)
            if self._committing:  # What they stood for has just been undone.
                self._errors.clear()
            for claim in self._claims:
                claim.row = None
            if self.spec.hooks & HOOKS_AFTER_FAILURE:
                self._load()
            return self._record([self.after_error(claim, self._errors.get(claim, error)) for claim in self._claims])

    def _follow_up(self, cause: Stop) -> Ending:
        if self.spec.hooks & HOOKS_AFTER_FAILURE:
            # The attempt that was stopped may have committed after all, and then there is nothing to give up on.
            if self._standing(self._claims[0])[0] is not standing.Standing.LOCKED:
                raise ClaimLost
            self._load()
        return self._record([self.after_stop(claim, cause) for claim in self._claims])

    def _work(self) -> list[Outcome]:
        if "may_run" in self.spec.hooks or "recurrence" in self.spec.hooks:
            self._set_aside([outcome for claim in self._claims if (outcome := self._refusal(claim))])
        if live := [claim for claim in self._claims if claim not in self._errors]:
            try:
                self._errors.update(self.perform(live, self.run_for(live[0])))
            except (Snooze, GiveUp) as signal:
                self._errors.update(dict.fromkeys(live, signal))
        if self.control.stop:
            raise self.control.stop.error
        errors = self._errors
        return [
            self.after_error(each, errors[each]) if each in errors else Outcome(each, DONE) for each in self._claims
        ]

    def _refusal(self, claim: Claim) -> Outcome | None:
        try:
            run = self.run_for(claim)
        except Exception as error:  # Its own schedule is invalid.
            return failed(claim, error)
        try:
            return None if self.ask("may_run", claim, run) else Outcome(claim, SKIPPED, "declined")
        except Exception as error:
            if self.control.stop or not (self.spec.batched or isinstance(error, Snooze | GiveUp)):
                raise
            self._errors[claim] = error
            return None

    def _record(self, outcomes: list[Outcome]) -> Ending:
        outcomes = self._settled + outcomes
        duration = self.database.clock.monotonic() - self._began
        for each in outcomes:
            each.began, each.duration, each.trace_id = self._began, duration, self.control.trace_id
            if "recurrence" in self.spec.hooks:
                self.recur(each)
        if not self.workspace.has_work:
            self._seal()
            self._reusable = not self.session_seen
            return Ending(outcomes)
        self._committing = True
        try:
            self.on_session(lambda: self.workspace.finish(outcomes, self._seal))
        except Exception:
            if not (self.workspace.link_failed and self._landed(outcomes[0])):
                raise
        return Ending(outcomes, written=True)

    def _load(self) -> None:
        self.workspace.hold(self._claims)
        if self.spec.model and (claims := [claim for claim in self._claims if claim.row is None]):
            unreadable = self.blocking(lambda: loading.load(self.database, self.queue, self.workspace, claims))
            self._set_aside([failed(claim, error) for claim, error in unreadable.items()])

    def _set_aside(self, outcomes: list[Outcome]) -> None:
        if outcomes:
            self._settled += outcomes
            aside = {each.claim for each in outcomes}
            self._claims = [claim for claim in self._claims if claim not in aside]

    def _seal(self) -> None:
        self.control.seal(self.database.clock.monotonic() + 2 * self.database.patience)

    def _is_not_the_jobs_fault(self, error: BaseException) -> bool:
        if self.control.stop or self.workspace.link_failed or isinstance(error, ClaimLost):
            return True
        if self.database.is_read_only(error):
            self.workspace.revoke()  # After a failover, this connection leads to what is now a replica.
            return True
        return self._committing and self.database.is_contention(error)

    def _landed(self, outcome: Outcome) -> bool:
        """Whether a commit that got no reply went through."""
        with suppress(Exception):
            return self._standing(outcome.claim) == (standing.Standing.ENDED, outcome.row_state)
        return False

    def _standing(self, claim: Claim) -> tuple[standing.Standing, str | None]:
        return self.blocking(lambda: standing.look(self.database, self.queue, claim))
