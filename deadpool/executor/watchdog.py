"""Stops attempts at their deadlines. It never waits on the database."""

import logging
import math
import threading
from collections.abc import Callable, Sequence

from deadpool.executor import logs
from deadpool.executor.attempt import SHUTDOWN, TIMEOUT, WORKER_LOST, Attempt, Stop
from deadpool.executor.crew import Crew
from deadpool.executor.holdings import Holdings
from deadpool.executor.setting import Setting
from deadpool.model.errors import JobCancelled, JobTimeout

GRACE = 0.25
"""How long code that has been told to stop gets to return."""
SHUTDOWN_GRACE = 2.0


class Watchdog:
    def __init__(self, setting: Setting, holdings: Holdings, crews: Sequence[Crew], on_abandon: Callable[[], None]):
        self._setting, self._holdings, self._crews, self._on_abandon = setting, holdings, crews, on_abandon
        self.bell = threading.Event()
        timeouts = [spec.timeout.total_seconds() for spec in setting.specs.values() if spec.timeout]
        self.longest_nap = min(*timeouts, setting.lease_seconds / 10, 0.5)
        """No attempt that starts during a nap can have a deadline within it, so starting one need not wake us."""

    def step(self) -> float:
        """Enforce the deadlines that have come, and return the seconds until the next."""
        self._setting.database.sever_stuck()
        now = self._setting.clock.monotonic()
        running = [attempt for crew in self._crews for attempt in crew.running.copy()]
        return min((self._watch(attempt, now) for attempt in running), default=math.inf) - now

    def _watch(self, attempt: Attempt, now: float) -> float:
        if attempt.stop is None:
            started, timeout = attempt.started, attempt.lane.timeout
            times_out = math.inf if timeout is None or started is None else started + timeout
            deadline = max(min(times_out, self._holdings.lease_ends(attempt)), attempt.sealed_until)
            if now < deadline:
                return deadline
            attempt.interrupt(self._reason(attempt, now >= times_out), now)
        if attempt.stop is None:
            return now
        if attempt.stopped is None:
            attempt.stopped = now
        grace = SHUTDOWN_GRACE if attempt.stop.reason == SHUTDOWN else GRACE
        if now < attempt.stopped + grace:
            return attempt.stopped + grace
        self._abandon(attempt, attempt.stop)
        return math.inf

    def _reason(self, attempt: Attempt, timed_out: bool) -> Stop:
        if timed_out:
            return Stop(TIMEOUT, JobTimeout(f"{attempt.lane.spec.name} timed out after {attempt.lane.timeout:g} s"))
        return Stop(WORKER_LOST, JobCancelled("the lease could not be renewed in time"))

    def _abandon(self, attempt: Attempt, stop: Stop) -> None:
        error = type(stop.error)(f"{stop.error}; its code did not stop and was abandoned")
        attempt.stop = Stop(stop.reason, error)
        if self._holdings.abandon(attempt):
            claim = attempt.claims[0]
            fix = 'call run.check() now and then, or set isolation = "process"'
            logs.write(logging.ERROR, "%s %s: %s; %s", claim.job, claim.key, error, fix, fields=logs.fields_of(claim))
            self._on_abandon()
