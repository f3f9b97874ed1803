"""Keeps this worker's leases alive, and learns of cancels and take-overs as it does."""

import functools
import math
import threading

from deadpool.executor.attempts.attempt import Attempt
from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.bulkheads import Call, MakeBulkheads
from deadpool.executor.maintenance.troubles import Activity
from deadpool.executor.options import Options
from deadpool.grouping import grouped, in_slices
from deadpool.model.claim import Claim, ClaimStatus, Stop
from deadpool.model.text import summarize
from deadpool.store import Clock

GROUP = 5000


class LeaseRenewer:
    """Any thread may call `renew_all_now`, and read `is_renewing`. All else belongs to the renewer's own thread."""

    def __init__(self, clock: Clock, options: Options, make_bulkheads: MakeBulkheads, tracker: AttemptTracker) -> None:
        self._clock, self._lease, self._tracker = clock, options.lease, tracker
        self.wakeup, self._all_wanted = threading.Event(), threading.Event()
        self._bulkheads = make_bulkheads(self.wakeup.set)
        self._try_again_at: dict[Attempt, float] = {}
        """For the attempts whose last renewal failed or found the row locked, and those that are wanted at once."""
        self._is_choosing = False
        """Whether `step` has copied the tracker's attempts, and may not yet have begun their renewals."""

    @property
    def is_renewing(self) -> bool:
        """Whether a renewal is under way. It locks its rows, even those whose attempts have ended since it began."""
        return self._is_choosing or bool(self._bulkheads.under_way)

    def renew_all_now(self) -> None:
        """Visit every row at once: one has been cancelled, or has an error to show."""
        self._all_wanted.set()
        self.wakeup.set()

    def step(self) -> float:
        """Renew the leases that are a third used, and return the seconds until more are."""
        self._bulkheads.collect()
        if renews_all := self._all_wanted.is_set():
            self._all_wanted.clear()
        self._is_choosing = True
        attempts, now, lease = self._tracker.by_claim.copy(), self._clock.monotonic(), self._lease.total_seconds()
        if renews_all:
            self._try_again_at = dict.fromkeys(attempts.values(), now)
        by_table = grouped(attempts, lambda claim: attempts[claim].queue.table).values()
        by_activity = {Activity.on_table("renewing leases in", attempts[each[0]].queue): each for each in by_table}
        self._try_again_at = {
            each: self._try_again_at[each] for each in attempts.values() if each in self._try_again_at
        }
        calls = []
        for activity, claims in by_activity.items():
            # Those that are nearly due go along, so that one statement serves many.
            due = {each: attempts[each] for each in claims if self._renew_at(attempts[each], lease / 4) <= now}
            if due and activity not in self._bulkheads.under_way:
                for attempt in due.values():
                    self._try_again_at.pop(attempt, None)
                calls.append(Call(activity, functools.partial(self._renew, due), functools.partial(self._note, due)))
        self._bulkheads.run(calls)
        self._is_choosing = False
        idle = (claims for activity, claims in by_activity.items() if activity not in self._bulkheads.under_way)
        next_at = min(
            (self._renew_at(attempts[each], lease / 3) for claims in idle for each in claims), default=math.inf
        )
        return next_at - self._clock.monotonic()

    def _renew_at(self, attempt: Attempt, interval: float) -> float:
        return self._try_again_at.get(attempt, attempt.renewed_at + interval)

    def _note(self, attempts: dict[Claim, Attempt], call: Call[list[Attempt]]) -> None:
        at = self._clock.monotonic() + min(self._lease.total_seconds() / 10, 1.0)
        for attempt in attempts.values() if call.result is None else call.result:
            self._try_again_at.setdefault(attempt, at)

    # Behind the table's bulkhead

    def _renew(self, attempts: dict[Claim, Attempt]) -> list[Attempt]:
        """Renew one table's leases, and return the attempts whose row was locked."""
        all_claims, locked = list(attempts), []
        errors = {
            claim: summarize(each.stop.error) for claim, each in attempts.items() if each.was_abandoned and each.stop
        }
        for claims in in_slices(all_claims, GROUP):
            began = self._clock.monotonic()
            checks = attempts[claims[0]].queue.renew(claims, self._lease, errors)
            for claim, (status, _) in zip(claims, checks, strict=True):
                attempt = attempts[claim]
                # A locked row cannot be recovered either, so it is as safe as a renewed one.
                attempt.renewed_at = began
                if status is ClaimStatus.VALID:
                    locked.append(attempt)
                elif status is not ClaimStatus.VALID_AND_LOCKED:
                    claim.cancelled = status is ClaimStatus.CANCELLED
                    self._tracker.interrupt(attempt, Stop.claim_lost())
        return locked
