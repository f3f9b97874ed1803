"""One attempt from start to end: load, perform, classify, record. Threads, tasks and children all run this."""

import functools
import math
from contextlib import suppress
from datetime import timedelta

from deadpool.executor.attempt import OUTAGE, WORKER_LOST, Control, Ending, Stop
from deadpool.executor.hooks import Hooks
from deadpool.executor.host import RunHost, taken
from deadpool.executor.verdicts import failed
from deadpool.model.errors import WorkerLost, causes_of, signal_in
from deadpool.model.intent import DONE, SKIPPED
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.store import loading, standing
from deadpool.store.database import Database
from deadpool.store.outcomes import ClaimLost, Outcome
from deadpool.store.queue import Claim

HOOKS_AFTER_FAILURE = frozenset({"handle_failure", "gave_up", "recurrence"})


def execute(spec: Spec, database: Database, lease: timedelta, control: Control) -> Ending:
    return Execution(Hooks(RunHost(spec, database, lease, control))).execute()


class Execution:
    """Runs an attempt and returns its ending. It never raises."""

    def __init__(self, hooks: Hooks) -> None:
        host = hooks.host
        self._hooks, self._host, self._spec = hooks, host, host.spec
        self._database, self._control, self._session = host.database, host.control, host.workspace
        self._began = host.database.clock.monotonic()
        self._settled: list[Outcome] = []
        """Rows that do not reach `perform`."""
        self._claims = host.control.claims
        self._errors: dict[Claim, BaseException] = {}
        """Rows that have raised on their own account, with the session's work kept."""
        self._entered = self._committing = self._reusable = False

    def execute(self) -> Ending:
        try:
            return self._follow_up(self._control.cause) if self._control.cause else self._attempt()
        except BaseException as error:
            return Ending(stop=self._interruption(error) or self._lost(error, WORKER_LOST))
        finally:
            self._let_go()

    def _let_go(self) -> None:
        self._control.session = self._control.on_stop = None
        if self._reusable:
            self._session.hand_back()
        else:
            self._host.on_session(self._session.discard)
        self._host.close()
        # After a stop, the rows may already be those of the hooks that follow it.
        for claim in () if self._control.stop else self._control.claims:
            claim.row = None

    def _attempt(self) -> Ending:
        self._load_ahead()
        self._load()
        self._began, self._entered = self._database.clock.monotonic(), True
        try:
            self._perform()
            return self._record(self._classify())
        except BaseException as error:
            if stop := self._interruption(error):
                return Ending(stop=stop)
            self._roll_back(error)
            return self._record(self._classify(error))

    def _follow_up(self, cause: Stop) -> Ending:
        if self._spec.hooks & HOOKS_AFTER_FAILURE:
            # The attempt that was stopped may have committed after all, and then there is nothing to give up on.
            if self._host.retrying(lambda: self._standing(self._claims[0]))[0] is not standing.Standing.LOCKED:
                raise ClaimLost
            self._load()
        return self._record([self._hooks.after_stop(claim, cause) for claim in self._claims])

    def _perform(self) -> None:
        if "may_run" in self._spec.hooks or "recurrence" in self._spec.hooks:
            self._set_aside([outcome for claim in self._claims if (outcome := self._refusal(claim))])
        if live := [claim for claim in self._claims if claim not in self._errors]:
            try:
                self._errors.update(self._hooks.perform(live))
            except Exception as error:
                if not (signal := signal_in(error)):
                    raise
                self._errors.update(dict.fromkeys(live, signal))
        if self._control.stop:
            raise self._control.stop.error

    def _classify(self, raised: BaseException | None = None) -> list[Outcome]:
        """Each row's outcome: by its own error, or else by what the attempt as a whole raised."""
        errors = self._errors if raised is None else dict.fromkeys(self._claims, raised) | self._errors
        return [
            self._hooks.after_error(each, errors[each]) if each in errors else Outcome(each, DONE)
            for each in self._claims
        ]

    def _roll_back(self, error: BaseException) -> None:
        """Undo the job's work, and give its failure hooks the rows as they were."""
        self._host.on_session(self._session.discard)
        # What they stood for has just been undone, unless the job raised them knowing that its transaction had failed.
        if self._committing and not self._database.had_already_failed(error):
            self._errors.clear()
        for claim in self._claims:
            claim.row = None
        if self._spec.hooks & HOOKS_AFTER_FAILURE:
            self._load()

    def _refusal(self, claim: Claim) -> Outcome | None:
        try:
            run = self._hooks.run_for(claim)
        except Exception as error:  # Its own schedule is invalid.
            return failed(claim, error)
        try:
            return None if self._hooks.ask("may_run", claim, run) else Outcome(claim, SKIPPED, "declined")
        except Exception as error:
            if self._control.stop or not (self._spec.batched or signal_in(error)):
                raise
            self._errors[claim] = error
            return None

    def _record(self, outcomes: list[Outcome]) -> Ending:
        outcomes = self._settled + self._recurring(outcomes)
        duration = self._database.clock.monotonic() - self._began
        for each in outcomes:
            each.began, each.duration, each.trace_id = self._began, duration, self._control.trace_id
        if not self._session.has_work:
            self._seal()
            self._reusable = not self._host.session_seen
            return Ending(outcomes)
        self._committing = True
        try:
            self._host.on_session(lambda: self._session.finish(outcomes, self._seal))
        except Exception:
            if not (self._session.link_failed and self._landed(outcomes[0])):
                raise
        return Ending(outcomes, written=True)

    def _load_ahead(self) -> None:
        prefetch, claim = self._control.prefetch, self._claims[0]
        if prefetch and not prefetch.take(claim):
            self._host.blocking(lambda: prefetch.read(claim))

    def _load(self) -> None:
        self._session.hold(self._claims)
        if self._spec.model and (claims := [claim for claim in self._claims if claim.row is None]):
            load = functools.partial(loading.load, self._database, self._host.queue, self._session, claims)
            unreadable = self._host.retrying(lambda: self._host.blocking(load))
            self._set_aside([failed(claim, error) for claim, error in unreadable.items()])

    def _set_aside(self, outcomes: list[Outcome]) -> None:
        if outcomes:
            self._settled += self._recurring(outcomes)
            aside = {each.claim for each in outcomes}
            self._claims = [claim for claim in self._claims if claim not in aside]

    def _recurring(self, outcomes: list[Outcome]) -> list[Outcome]:
        for each in outcomes if "recurrence" in self._spec.hooks else ():
            self._hooks.recur(each)
        return outcomes

    def _seal(self) -> None:
        self._control.seal(self._database.clock.monotonic() + 2 * self._database.patience)

    def _interruption(self, error: BaseException) -> Stop | None:
        """The stop that this error amounts to, or None if it is the job's own failure."""
        if self._control.stop or isinstance(error, ClaimLost):
            return self._control.stop or taken()
        database, causes = self._database, causes_of(error)
        read_only = database.is_read_only(error)
        refused = self._committing and (database.is_contention(error) or database.is_exhausted(error))
        work_is_lost = self._session.link_failed or read_only or refused
        if not (work_is_lost or any(database.is_passing(each) or database.had_already_failed(each) for each in causes)):
            return None
        if self._is_outage(reuse_connection=not read_only):
            return self._lost(error, OUTAGE)
        return self._control.stop or (self._lost(error, WORKER_LOST) if work_is_lost else None)

    def _is_outage(self, *, reuse_connection: bool) -> bool:
        """Whether the database is failing others too. If it is not, this row may be the cause."""
        try:
            self._seal()  # Finding out must not run into the job's timeout.
            self._host.on_session(lambda: self._session.discard(reuse_connection=reuse_connection))
            self._standing(self._control.claims[0])  # After a restart, this finds coordination's connection dead.
            return self._database.outage_at > self._began or self._probe() is not None
        except BaseException as error:
            return self._database.is_outage(error)
        finally:
            self._control.sealed_until = -math.inf

    def _probe(self) -> Exception | None:
        on_loop = self._session.bind and self._session.bind.dialect.is_async
        return (self._host.on_session if on_loop else self._host.blocking)(self._session.probe)

    def _lost(self, error: BaseException, reason: str) -> Stop:
        return Stop(reason, WorkerLost(f"the attempt could not be recorded: {summarize(error)}"), self._entered)

    def _landed(self, outcome: Outcome) -> bool:
        """Whether a commit that got no reply went through."""
        with suppress(Exception):
            return self._standing(outcome.claim) == (standing.Standing.ENDED, outcome.row_state)
        return False

    def _standing(self, claim: Claim) -> tuple[standing.Standing, str | None]:
        return self._host.blocking(lambda: standing.look(self._database, self._host.queue, claim))
