"""What is done to one job's rows before a claim: reruns are applied, streams move on, and late rows expire."""

import math
from typing import Any

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.store import Clock, IntentQueue, Queue

SHARE_FOR_SWEEPING = 0.05
"""The most of its time that a worker spends looking for one job's streams that have been left parked."""


class Upkeep:
    """It belongs to its job's claim, while one is under way. The dispatcher only sets the two flags."""

    def __init__(self, queue: Queue, clock: Clock, tracker: AttemptTracker, poll_seconds: float) -> None:
        self._queue, self._clock, self._tracker, self._poll = queue, clock, tracker, poll_seconds
        self.has_had_reruns = False
        """Set when a poll first sees a request. Every later claim applies requests first, even those that are newer."""
        self.sweeps_all = False
        self._sweep_after: Any = None
        self._sweep_at = -math.inf

    @property
    def is_needed(self) -> bool:
        return bool(self.has_had_reruns or self._queue.streams or self._queue.spec.expires_after)

    def run(self, *, claim_follows: bool) -> bool:
        """Returns whether more rows may have expired, which a claim would take in place of those that can run."""
        queue, has_more = self._queue, False
        if self.has_had_reruns and isinstance(queue, IntentQueue):
            queue.apply_reruns()
        if queue.streams:
            self._sweep()
            # Expiry, and the search for tenants with due rows, come before the claim and must see what is unparked.
            is_needed_sooner = queue.spec.expires_after or queue.tenant_column is not None
            queue.streams.unpark_ended(claim_follows=claim_follows and not is_needed_sooner)
        if queue.spec.expires_after:
            expired, has_more = queue.expire()
            if expired:
                self._tracker.announce(queue, expired)
        return has_more

    def _sweep(self) -> None:
        streams, began = self._queue.streams, self._clock.monotonic()
        assert streams is not None
        if self.sweeps_all:
            self._sweep_after = streams.sweep(None)
            while self._sweep_after is not None:
                self._sweep_after = streams.sweep(self._sweep_after)
            self.sweeps_all, self._sweep_at = False, self._clock.monotonic() + self._poll
        elif began >= self._sweep_at:
            self._sweep_after = streams.sweep(self._sweep_after)
            self._sweep_at = began + max((self._clock.monotonic() - began) / SHARE_FOR_SWEEPING, self._poll / 2)
