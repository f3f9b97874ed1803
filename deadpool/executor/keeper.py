"""Keeps this worker's leases alive, and learns of cancels as it does."""

import math
import threading
from collections.abc import Callable

from deadpool.executor.attempt import Attempt
from deadpool.executor.holdings import Holdings
from deadpool.executor.host import taken
from deadpool.executor.setting import Setting
from deadpool.model.text import summarize
from deadpool.store import leases
from deadpool.store.grouping import grouped
from deadpool.store.queue import Claim, Queue
from deadpool.store.standing import Standing

GROUP = 5000


class Keeper:
    def __init__(self, setting: Setting, holdings: Holdings) -> None:
        self._setting, self._holdings = setting, holdings
        self.bell = threading.Event()
        self.on_stop: Callable[[], object] = lambda: None
        self._everything = False
        self._unsettled: set[Attempt] = set()
        """Attempts whose last renewal failed or found the row locked."""

    def look_now(self) -> None:
        """Visit every row at once: one has been cancelled, or has an error to show."""
        self._everything = True
        self.bell.set()

    def step(self) -> float:
        """Renew the leases that are a third used, and return the seconds until more are."""
        clock, lease = self._setting.clock, self._setting.lease_seconds
        held, now = self._holdings.attempts.copy(), clock.monotonic()
        everything, self._everything = self._everything, False
        unsettled, self._unsettled = self._unsettled, set()
        # Those that are nearly due go along, so that one statement serves many.
        due = [key for key, each in held.items() if everything or each in unsettled or now - each.renewed >= lease / 4]
        for queue, claims in grouped(due, lambda claim: held[claim].lane.queue).items():
            for start in range(0, len(claims), GROUP):
                self._renew(queue, {claim: held[claim] for claim in claims[start : start + GROUP]})
        if self._unsettled:
            return min(lease / 10, 1.0)
        return min((attempt.renewed for attempt in held.values()), default=math.inf) + lease / 3 - clock.monotonic()

    def _renew(self, queue: Queue, held: dict[Claim, Attempt]) -> None:
        setting, began = self._setting, self._setting.clock.monotonic()
        errors = {claim: summarize(each.stop.error) for claim, each in held.items() if each.abandoned and each.stop}
        try:
            found = leases.renew(setting.database, queue, list(held), setting.lease, errors)
        except Exception as error:
            setting.reporter.trouble("renewing leases", error)
            self._unsettled.update(held.values())
            return
        for (claim, attempt), (standing, _) in zip(held.items(), found, strict=True):
            # A locked row cannot be recovered either, so it is as safe as a renewed one.
            attempt.renewed = began
            if standing is Standing.LOCKED:
                self._unsettled.add(attempt)
            elif standing is not Standing.HELD:
                claim.cancelled = standing is Standing.CANCELLED
                if attempt.interrupt(taken(), began):
                    self.on_stop()
