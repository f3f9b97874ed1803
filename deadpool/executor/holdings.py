"""The rows that this worker holds, from their claim until their outcome is in the database."""

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from deadpool.executor import verdicts
from deadpool.executor.attempt import OUTAGE, SHUTDOWN, WORKER_LOST, Attempt, Ending, Stop
from deadpool.executor.lane import Lane
from deadpool.executor.outages import Outages
from deadpool.executor.recorder import Recorder
from deadpool.executor.setting import Setting
from deadpool.model.errors import JobCancelled, WorkerLost
from deadpool.model.intent import PENDING
from deadpool.model.text import summarize
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim

SAFE_PART_OF_LEASE = 0.9


class Holdings:
    """Sees each attempt in, through its runner, and out to the recorder."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._clock = setting, setting.clock
        self.attempts: dict[Claim, Attempt] = {}
        self.abandoned: set[Attempt] = set()
        """Attempts whose code was given up on and has not returned."""
        self.recorder = Recorder(setting, self._recorded)
        self.on_room: Callable[[], object] = lambda: None
        self.on_recorded: Callable[[Lane, Sequence[Outcome]], object] = lambda lane, outcomes: None
        self.arrivals = 0
        """Goes up whenever rows are taken on."""
        self.emptied = threading.Event()
        self.outages = Outages(setting)
        self._deferred: list[Attempt] = []
        """Failure hooks that wait for the database to be back."""
        self._recovered: Claim | None = None

    @property
    def takes_recovered(self) -> bool:
        """Recovered rows run one at a time, so that one which kills its worker takes no other with it twice.

        One that has run for a whole lease is no longer waited for: it may be an export with hours to go.
        """
        attempt = self.attempts.get(self._recovered) if self._recovered else None
        return attempt is None or self._clock.monotonic() - attempt.claimed > self._setting.lease_seconds

    def accept(self, lane: Lane, calls: list[list[Claim]]) -> None:
        claimed = self._clock.monotonic() - (self._clock.now() - calls[0][0].claimed_at).total_seconds()
        self.arrivals += 1
        if lane.prefetch:
            lane.prefetch.expect([claim for (claim,) in calls])
        attempts = [Attempt(lane, claims, claimed) for claims in calls]
        self.attempts.update({claim: attempt for attempt in attempts for claim in attempt.claims})
        self._recovered = next((claims[0] for claims in calls if claims[0].recoveries), self._recovered)
        lane.crew.add(lane, attempts)

    def follow_up(self, lane: Lane, claim: Claim, cause: Stop, renewed: float) -> None:
        """Have the job's hooks say what becomes of a row whose attempt did not end by itself."""
        self.arrivals += 1
        claim.row = None
        self.attempts[claim] = attempt = Attempt(lane, [claim], renewed, cause)
        attempt.crew.add_follow_up(attempt)

    def carry(self, attempt: Attempt, execute: Callable[[Attempt], Ending]) -> bool:
        """Run an attempt and pass its ending on. Returns False if it was abandoned, and its runner replaced."""
        lane, began = attempt.lane, self._clock.monotonic()
        if attempt.cause and not self._can_commit(attempt):
            self._deferred.append(attempt)
            self.outages.bell.set()
            return True
        if not attempt.cause and (attempt.stop or not self._can_commit(attempt)):
            self._give_back(lane, [attempt])
            return True
        attempt.started = began
        attempt.crew.running.add(attempt)
        try:
            ending = self._setting.tracer.around(attempt, execute)
        except BaseException as error:  # Such as its task being cancelled by someone else. The row must not be left.
            ending = Ending(stop=attempt.stop or Stop(WORKER_LOST, WorkerLost(summarize(error))))
        in_time = attempt.leave()
        if not attempt.cause:
            lane.took(self._clock.monotonic() - began)
        attempt.crew.running.discard(attempt)
        if in_time or self._keeps_slot(attempt):
            self._conclude(attempt, ending)
        if not in_time:
            self.abandoned.discard(attempt)
        if not in_time or not lane.waiting or len(lane.waiting) == lane.low_water:
            self.on_room()
        return in_time

    def resume_deferred(self) -> bool:
        """Queue the failure hooks that can now commit. Returns whether any are still waiting."""
        for attempt in [each for each in self._deferred.copy() if self._can_commit(each)]:
            self._deferred.remove(attempt)
            attempt.crew.add_follow_up(attempt)
        return bool(self._deferred)

    def abandon(self, attempt: Attempt) -> bool:
        """Stop waiting for code that was told to stop and has not. Returns False if it has just returned."""
        self.abandoned.add(attempt)
        if not attempt.leave():
            self.abandoned.discard(attempt)
            return False
        attempt.abandoned = True
        attempt.crew.running.discard(attempt)
        attempt.crew.on_abandon()
        if attempt.session:
            threading.Thread(target=attempt.session.revoke, name="deadpool-revoke", daemon=True).start()
        if not self._keeps_slot(attempt):
            self._conclude(attempt, Ending(stop=attempt.stop))
        self.on_room()
        return True

    def hand_back(self, lane: Lane) -> None:
        """Return the rows that have not started, as they were."""
        unstarted = []
        with suppress(IndexError):
            while True:
                unstarted.append(lane.waiting.popleft())
        self._give_back(lane, unstarted)

    def cancel_all(self) -> None:
        """Tell all running code that the worker is stopping. Hooks that are seeing a row out are left to finish."""
        for attempt in self.active():
            if not attempt.cause:
                attempt.interrupt(Stop(SHUTDOWN, JobCancelled("the worker is stopping")), self._clock.monotonic())

    def announce(self, lane: Lane, outcomes: Sequence[Outcome]) -> None:
        """Pass on outcomes that were written for rows which this worker never held."""
        self._setting.reporter.outcomes(lane.spec, outcomes)
        self.on_recorded(lane, outcomes)

    def lease_ends(self, attempt: Attempt) -> float:
        return attempt.renewed + self._setting.lease_seconds * SAFE_PART_OF_LEASE

    def active(self) -> set[Attempt]:
        """The attempts that are waiting, running or being recorded."""
        return set(self.attempts.copy().values()) - self.abandoned

    def _can_commit(self, attempt: Attempt) -> bool:
        return self._clock.monotonic() < self.lease_ends(attempt) and not self.outages.hold(attempt.lane.spec)

    def _keeps_slot(self, attempt: Attempt) -> bool:
        spec = attempt.lane.spec
        limited = bool(spec.concurrency or "quota" in spec.hooks)
        return (limited and not attempt.cause) or bool(attempt.stop and attempt.stop.reason == SHUTDOWN)

    def _give_back(self, lane: Lane, attempts: list[Attempt]) -> None:
        if outcomes := [Outcome(claim, PENDING, spent=False) for each in attempts for claim in each.claims]:
            if lane.prefetch:
                for each in outcomes:
                    lane.prefetch.forget(each.claim)
            self.recorder.add(lane, outcomes, urgent=True)

    def _conclude(self, attempt: Attempt, ending: Ending) -> None:
        lane, spec = attempt.lane, attempt.lane.spec
        if ending.stop is None:
            self.outages.forget(attempt.claims[0])
        elif ending.stop.reason in (WORKER_LOST, OUTAGE):
            ending = Ending(stop=self._attribute(attempt, ending.stop))
            self.hand_back(lane)  # With the database away, each of them would run only to lose its work too.
        if ending.written:
            self._recorded(lane, ending.outcomes, [])
        elif ending.stop is None:
            waited_for = spec.limited or not spec.recoveries or attempt.claims[0] is self._recovered
            self.recorder.add(lane, ending.outcomes, urgent=waited_for or not lane.waiting)
        else:
            self._after_stop(attempt, ending.stop)

    def _attribute(self, attempt: Attempt, stop: Stop) -> Stop:
        """Put lost work down to an outage, which is free, or to the row, which spends a recovery."""
        if stop.reason == WORKER_LOST and self._setting.database.outage_at <= attempt.claimed:
            return stop
        self.outages.note(attempt.lane.spec, stop.error)
        return stop._replace(reason=OUTAGE if self.outages.excuse(attempt.claims[0]) else WORKER_LOST)

    def _after_stop(self, attempt: Attempt, stop: Stop) -> None:
        now, outcomes = self._clock.monotonic(), []
        began = now if attempt.started is None else attempt.started
        for claim in attempt.claims:
            verdict = verdicts.stopped(attempt.lane.spec, claim, stop, attempt.cause)
            if isinstance(verdict, Stop):
                self.follow_up(attempt.lane, claim, verdict, attempt.renewed)
            else:
                verdict.began, verdict.duration, verdict.trace_id = began, now - began, attempt.trace_id
                outcomes.append(verdict)
        if outcomes:
            self.recorder.add(attempt.lane, outcomes, urgent=True)

    def _recorded(self, lane: Lane, written: Sequence[Outcome], lost: Sequence[Outcome]) -> None:
        self._setting.reporter.outcomes(lane.spec, written, lost)
        held_recovered = self._recovered in self.attempts
        for each in itertools.chain(written, lost):
            self.attempts.pop(each.claim, None)
        if held_recovered and self.takes_recovered:
            lane.wake()  # The next recovered row may have been waiting for this one.
        self.on_recorded(lane, written)
        if not self.attempts:
            self.emptied.set()
