"""Keeps every attempt of a worker, from its claim until its outcome is in the database."""

import itertools
import math
import threading
from collections.abc import Sequence
from datetime import datetime

from deadpool.executor.attempts.attempt import PERFORM, Attempt, Recorded, Result
from deadpool.executor.attempts.recorder import LINGER, Recorder
from deadpool.executor.attempts.uncommitted import Uncommitted
from deadpool.executor.bulkheads import MakeBulkheads
from deadpool.executor.inbox import Inbox, RowsRecorded
from deadpool.executor.maintenance.outages import Outages
from deadpool.executor.options import Options
from deadpool.executor.reporting.events import Events
from deadpool.model.claim import OUTAGE, SHUTDOWN, WORKER_LOST, Claim, Outcome, Stop
from deadpool.model.errors import JobCancelled
from deadpool.model.intent import PENDING
from deadpool.model.spec import Spec
from deadpool.rules import failures
from deadpool.store import CancelRequest, Clock, Queue

SAFE_PART_OF_LEASE = 0.9


class AttemptTracker:
    """Every thread of the worker uses this. Each change to its collections is one atomic operation, and readers copy.

    Only the thread that wins an attempt's move to RECORDING reports that attempt's result.
    """

    def __init__(
        self,
        clock: Clock,
        options: Options,
        events: Events,
        inbox: Inbox,
        outages: Outages,
        make_bulkheads: MakeBulkheads,
    ) -> None:
        self._clock, self._events, self._inbox, self._outages = clock, events, inbox, outages
        self.log, self.trouble = events.log, events.trouble
        self._lease, self._most_abandoned = options.lease_seconds, options.most_abandoned
        self.recorder = Recorder(clock, options.patience, events, make_bulkheads, self._recorded, self._commit_alone)
        self.uncommitted = Uncommitted(self.recorder.hurry, has_one_place=options.threads == 1)
        self.by_claim: dict[Claim, Attempt] = {}
        self.abandoned: set[Attempt] = set()
        """Attempts whose code was given up on and has not returned."""
        self.arrivals = 0
        """Changes whenever attempts are added."""
        self._arrival_numbers = itertools.count(1)
        self._deferred: list[Attempt] = []
        """Failure hooks and commits that wait for the prober: for an outage to end, or for their table's lock."""
        self._recovered: Claim | None = None
        self._recovered_lock = threading.Lock()
        self._woke_dispatcher_at = -math.inf
        self.interrupted, self.emptied = threading.Event(), threading.Event()

    # Adding attempts

    def accept(self, queue: Queue, attempts_claims: Sequence[list[Claim]]) -> list[Attempt]:
        """Make attempts of what has just been claimed, for the caller to give to a runner."""
        claimed_at = self._clock.monotonic() - (self._clock.now() - attempts_claims[0][0].claimed_at).total_seconds()
        attempts = [Attempt(queue, claims, claimed_at) for claims in attempts_claims]
        if not queue.spec.batched and queue.spec.isolation == "thread":
            queue.expect([claim for (claim,) in attempts_claims])
        recovered = next((each for each in attempts if each.claims[0].recoveries), None)
        with self._recovered_lock:
            # Claims on two tables may be under way at once, and each may have got a recovered row.
            is_one_too_many = recovered is not None and not self.may_claim_recovered
            self._add(attempts)
            if recovered and not is_one_too_many:
                self._recovered = recovered.claims[0]
        if recovered and is_one_too_many:
            attempts.remove(recovered)
            self.release([recovered])
        return attempts

    def failure_hooks(self, queue: Queue, claim: Claim, stop: Stop, renewed_at: float) -> Attempt:
        """Make an attempt in which the job's hooks say what becomes of a row whose own attempt was stopped."""
        claim.row = None
        return self._add([Attempt(queue, [claim], renewed_at, stop)])[0]

    @property
    def may_claim_recovered(self) -> bool:
        """Recovered rows run one at a time, so that a row which kills workers cannot use up others' recoveries.

        One that has run for a whole lease is no longer waited for: it may be an export with hours to go.
        """
        attempt = self.by_claim.get(self._recovered) if self._recovered else None
        return attempt is None or self._clock.monotonic() - attempt.claimed_at > self._lease

    # An attempt's way from WAITING to RECORDING

    def start(self, attempt: Attempt, now: float) -> bool:
        """Move an attempt to RUNNING. If it is not safe to start, release or defer it and return False."""
        is_safe = self._is_safe_to_start(attempt, now)
        if is_safe and attempt.start(now):
            return True
        if attempt.kind is PERFORM:
            self.release([attempt])
        elif attempt.stop:
            self.conclude(attempt, attempt.stop)
        else:
            self._deferred.append(attempt)
            self._outages.probe_wanted.set()
        return False

    def release(self, attempts: Sequence[Attempt]) -> None:
        """Put back, as they were, the rows of one job's attempts that have not started."""
        claims = [claim for attempt in attempts if attempt.begin_recording() for claim in attempt.claims]
        for claim in claims:
            attempts[0].queue.forget(claim)
        if claims:
            self.recorder.add(attempts[0].queue, list(map(failures.released, claims)), urgent=True)

    def conclude(self, attempt: Attempt, result: Result, *, others_wait: bool = False) -> list[Attempt]:
        """Report what an attempt came to, unless another thread has. Returns any failure hooks that must now run."""
        if not attempt.begin_recording():
            return []
        if isinstance(result, Stop):
            return self._after_stop(attempt, result)
        if attempt.queue.tenant_column is not None:
            attempt.queue.holds.expect(result.outcomes)
        if not result.outcomes[0].changes:  # Writing those may be what causes the row's outages.
            self._outages.forget(attempt.claims[0])
        spec = attempt.spec
        holds_others_up = bool(spec.limit_keys) or not spec.recoveries or attempt.claims[0] is self._recovered
        is_urgent = holds_others_up or not others_wait
        if isinstance(result, Recorded):
            self._recorded(attempt.queue, result.outcomes, (), is_urgent=is_urgent)
        else:
            if result.outcomes[0].changes:
                self.uncommitted.add(attempt)
            self.recorder.add(attempt.queue, result.outcomes, urgent=is_urgent)
        return []

    def interrupt(self, attempt: Attempt, stop: Stop) -> None:
        """Tell an attempt to stop, and have the watchdog see that it does."""
        if attempt.interrupt(stop, self._clock.monotonic()):
            self.interrupted.set()

    def cancel(self, request: CancelRequest) -> None:
        """Stop the attempt that a request is for, if it is this worker's."""
        for claim, attempt in self.by_claim.copy().items():
            if request.is_for(claim):
                claim.cancel_requested = True
                self.interrupt(attempt, Stop.claim_lost())

    def interrupt_for_shutdown(self) -> None:
        """Tell all running code that the worker is stopping. Failure hooks are left to finish."""
        for attempt in self.active():
            if attempt.kind is PERFORM:
                self.interrupt(attempt, Stop(SHUTDOWN, JobCancelled("the worker is stopping")))

    def abandon(self, attempt: Attempt, stop: Stop) -> bool:
        """Stop waiting for code that was told to stop and has not. Returns False if it has just returned."""
        self.abandoned.add(attempt)  # First, so that code which returns at this moment finds itself there to remove.
        if not attempt.abandon(stop):
            self.abandoned.discard(attempt)
            return False
        if attempt.session:
            try:
                threading.Thread(target=attempt.session.revoke, name="deadpool-revoke", daemon=True).start()
            except RuntimeError as error:  # The process is at its limit of threads. The attempt still cannot commit.
                self.trouble("freeing an abandoned attempt's locks", error, attempt.spec.name)
        return True

    def pop_deferred(self) -> list[Attempt]:
        """The attempts that were deferred, and can now run. Only the prober calls this."""
        now = self._clock.monotonic()
        if not self._outages.down() and not self._outages.seen_since(now - self._lease):
            for attempt in self._deferred.copy():
                # With no outage to wait for, the lease will never be renewed: the row's table must be refusing that.
                if now > self.lease_ends_at(attempt) + self._lease:
                    attempt.interrupt(Stop.claim_lost(), now)
        ready = [each for each in self._deferred.copy() if each.stop or self._is_safe_to_start(each, now)]
        for attempt in ready:
            self._deferred.remove(attempt)
        return ready

    def announce(self, queue: Queue, outcomes: Sequence[Outcome]) -> None:
        """Pass on outcomes that were written for rows which had no attempt here, such as skipped or recovered ones."""
        self._events.outcomes(queue.spec, outcomes)
        if queue.streams:
            queue.streams.note_ended(outcomes)
        self._inbox.send(RowsRecorded(queue.spec.name, _due_again_at(outcomes)))

    # What others ask

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def has_too_many_abandoned(self, spec: Spec) -> bool:
        """Whether the job must start no more. Each abandoned attempt keeps a thread or a task, and its descriptors."""
        most = self._most_abandoned
        return len(self.abandoned) >= most and sum(each.spec is spec for each in self.abandoned.copy()) >= most

    def lease_ends_at(self, attempt: Attempt) -> float:
        """The time after which the attempt can no longer count on its lease."""
        return attempt.renewed_at + self._lease * SAFE_PART_OF_LEASE

    def active(self) -> set[Attempt]:
        """The attempts that are waiting, running or being recorded."""
        return set(self.by_claim.copy().values()) - self.abandoned

    def stuck(self) -> set[Attempt]:
        """The active attempts that are waiting for the database to take their row's outcome, or for a locked table."""
        unwritten = {each.claim for each in self.recorder.stuck()}
        waiting = self.by_claim.copy().items()
        return {attempt for claim, attempt in waiting if claim in unwritten or attempt.queue.is_locked} - self.abandoned

    def _add(self, attempts: list[Attempt]) -> list[Attempt]:
        self.by_claim.update({claim: attempt for attempt in attempts for claim in attempt.claims})
        # After `by_claim`. A drain that saw the new number and no attempts would conclude that they had ended.
        self.arrivals = next(self._arrival_numbers)
        return attempts

    def _is_safe_to_start(self, attempt: Attempt, now: float) -> bool:
        if now >= self.lease_ends_at(attempt) or self._outages.hold_back(attempt.spec):
            return False
        if attempt.queue.is_locked:
            return False
        # Failure hooks always run, or the rows of the attempts that were abandoned last would never end.
        if attempt.kind is not PERFORM:
            return True
        if (holds := attempt.queue.holds) and holds.covers_any(attempt.claims, self._clock.now()):
            return False
        return not (self.abandoned and self.has_too_many_abandoned(attempt.spec))

    def _after_stop(self, attempt: Attempt, stop: Stop) -> list[Attempt]:
        spec, now = attempt.spec, self._clock.monotonic()
        self.uncommitted.remove(attempt.claims)
        met_outage = stop.reason == OUTAGE or (
            stop.reason == WORKER_LOST and self._outages.seen_since(attempt.claimed_at)
        )
        if met_outage and not stop.table_was_locked:
            stop = failures.blamed(stop, self._outages.note(spec, attempt.claims[0], stop.error))
        began = now if attempt.started_at is None else attempt.started_at
        outcomes, hooks = [], []
        for claim in attempt.claims:
            if attempt.earlier_stop:
                decided = failures.after_stopped_hooks(spec, claim, stop, attempt.earlier_stop)
            else:
                decided = failures.after_stop(spec, claim, stop, was_left_out=claim.id in attempt.left_out)
            if isinstance(decided, Stop):
                hooks.append(self.failure_hooks(attempt.queue, claim, decided, attempt.renewed_at))
            else:
                decided.began, decided.duration, decided.trace_id = began, now - began, attempt.trace_id
                outcomes.append(decided)
        if outcomes:
            self.recorder.add(attempt.queue, outcomes, urgent=True)
        return hooks

    def _commit_alone(self, outcomes: Sequence[Outcome]) -> None:
        """On a connection of the job's, a lock or an error is dealt with as for any attempt that has connected."""
        for each in outcomes:
            self.uncommitted.note_trouble(each.claim)
            self._deferred += self._add([self.by_claim[each.claim].to_commit(each)])
        self._outages.probe_wanted.set()

    def _recorded(
        self, queue: Queue, written: Sequence[Outcome], lost: Sequence[Outcome], *, is_urgent: bool = True
    ) -> None:
        self._events.outcomes(queue.spec, written, lost)
        queue.holds.settle(written, lost)
        if queue.streams:
            queue.streams.note_ended([*written, *lost])
        self.uncommitted.remove(each.claim for each in itertools.chain(written, lost))
        had_recovered = self._recovered in self.by_claim
        for outcome in itertools.chain(written, lost):
            self.by_claim.pop(outcome.claim, None)
        message = RowsRecorded(queue.spec.name, _due_again_at(written), had_recovered and self.may_claim_recovered)
        now, makes_rows_due = self._clock.monotonic(), bool(message.due_again_at or queue.streams or queue.spec.repeat)
        # Attempts that commit alone would each cost the dispatcher a step, so routine ones wake it once in a LINGER.
        if wake := is_urgent or makes_rows_due or not self.by_claim or now >= self._woke_dispatcher_at + LINGER:
            self._woke_dispatcher_at = now
        self._inbox.send(message, wake=wake)
        if not self.by_claim:
            self.emptied.set()


def _due_again_at(outcomes: Sequence[Outcome]) -> datetime | None:
    pending = [each for each in outcomes if (each.moves_to or each).state == PENDING]
    return min(((each.moves_to or each).due_at or each.claim.claimed_at for each in pending), default=None)
