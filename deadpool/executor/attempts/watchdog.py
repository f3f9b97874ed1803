"""Enforces timeouts and leases on running attempts. It never waits on the database."""

import logging
import math
from collections.abc import Sequence

from deadpool.executor.attempts.attempt import Attempt
from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.maintenance.health import Heartbeat
from deadpool.executor.maintenance.leases import LeaseRenewer
from deadpool.executor.options import Options
from deadpool.executor.reporting import logs
from deadpool.executor.runners.runner import Runner, Runners
from deadpool.model.claim import CLAIM_LOST, OUTAGE, SHUTDOWN, TIMEOUT, Stop
from deadpool.model.errors import JobCancelled, JobTimeout
from deadpool.model.spec import Spec
from deadpool.store import Store

GRACE = 0.25
"""How long code that has been told to stop gets to return, before it is abandoned."""
SHUTDOWN_GRACE = 2.0


class Watchdog:
    def __init__(
        self,
        store: Store,
        options: Options,
        specs: Sequence[Spec],
        tracker: AttemptTracker,
        runners: Runners,
        renewer: LeaseRenewer,
        heartbeat: Heartbeat,
    ) -> None:
        self._store, self._tracker, self._runners = store, tracker, runners
        self._renewer, self._heartbeat = renewer, heartbeat
        timeouts = [spec.timeout.total_seconds() for spec in specs if spec.timeout]
        self.longest_wait = min(*timeouts, options.lease_seconds / 10, 0.5)
        """No attempt that starts during a wait can have a deadline within it, so starting one need not wake us."""

    def step(self) -> float:
        """Enforce the deadlines that have come, and return the seconds until the next."""
        self._store.cut_hung_connections()
        now = self._store.clock.monotonic()
        deadlines = [self._watch(runner, each, now) for runner in self._runners for each in runner.running.copy()]
        return min(deadlines, default=math.inf) - now

    def _watch(self, runner: Runner, attempt: Attempt, now: float) -> float:
        """Interrupt or abandon the attempt if it is time to. Returns when to look at it again."""
        if attempt.stop is None:
            started_at, timeout = attempt.started_at, attempt.spec.timeout
            times_out_at = math.inf if timeout is None or started_at is None else started_at + timeout.total_seconds()
            deadline = max(min(times_out_at, self._tracker.lease_ends_at(attempt)), attempt.protected_until)
            if now < deadline:
                return deadline
            attempt.interrupt(timed_out(attempt.spec) if now >= times_out_at else _lease_not_renewed(), now)
        if (stop := attempt.stop) is None:
            return now  # It has just begun to commit, or has returned.
        abandon_at = attempt.stopped_at + (SHUTDOWN_GRACE if stop.reason == SHUTDOWN else GRACE)
        if now < abandon_at:
            return abandon_at
        self._abandon(runner, attempt, stop)
        return math.inf

    def _abandon(self, runner: Runner, attempt: Attempt, stop: Stop) -> None:
        level, what, fix = logging.ERROR, "its code", 'call run.check() now and then, or set isolation = "process"'
        if attempt.is_flushing:
            level = logging.INFO if stop.reason == CLAIM_LOST else logging.ERROR
            what, fix = "the writing of its changes", "it may be waiting for a connection or a lock"
        error, claim = type(stop.error)(f"{stop.error}; {what} did not stop and was abandoned"), attempt.claims[0]
        if runner.abandon(attempt, Stop(stop.reason, error)):
            logs.write(level, "%s %s: %s; %s", claim.job, claim.id, error, fix, fields=logs.fields_of(claim))
            # For other processes, the renewer writes the error to the row, and the heartbeat publishes it to health.
            self._renewer.renew_all_now()
            self._heartbeat.wakeup.set()


def timed_out(spec: Spec) -> Stop:
    assert spec.timeout is not None
    return Stop(TIMEOUT, JobTimeout(f"{spec.name} timed out after {spec.timeout.total_seconds():g} s"))


def _lease_not_renewed() -> Stop:
    return Stop(OUTAGE, JobCancelled("the lease could not be renewed in time"))
