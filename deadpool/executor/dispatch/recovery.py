"""Takes back the rows of workers that have died."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.bulkheads import Bulkheads, Call
from deadpool.executor.dispatch.job_state import JobState
from deadpool.executor.maintenance.troubles import Activity
from deadpool.executor.options import Options
from deadpool.executor.runners.runner import Runners
from deadpool.model.claim import WORKER_LOST, Claim, Outcome, Stop
from deadpool.model.errors import WorkerLost
from deadpool.rules import failures
from deadpool.store import Clock, Expired, QueueTable

Sighting = tuple[Any, int, datetime]
"""An expired row's id, version and lease. If any of them changes, its worker is alive."""


class Recovery:
    """Recovers a row only when it has been seen expired twice, a third of a lease apart.

    In between, a worker that is alive gets to renew: after a database outage, say, or after its job's long lock.
    It is a part of the dispatcher. Each look is behind its table's bulkhead.
    """

    def __init__(
        self,
        clock: Clock,
        options: Options,
        worker_id: str,
        jobs: Mapping[str, JobState],
        tracker: AttemptTracker,
        runners: Runners,
        bulkheads: Bulkheads,
    ) -> None:
        self._bulkheads = bulkheads
        self.being_looked_at: set[QueueTable] = set()
        self._clock, self._lease, self._worker_id = clock, options.lease, worker_id
        self._jobs, self._tracker, self._runners = jobs, tracker, runners
        self._between_sightings = options.lease_seconds / 3
        self._first_seen: dict[QueueTable, dict[Sighting, float]] = {}

    def second_look_at(self) -> float:
        """When, on the monotonic clock, the first row that has been seen once may be recovered."""
        times = (at for sightings in self._first_seen.values() for at in sightings.values())
        return min(times, default=math.inf) + self._between_sightings

    def forget(self, table: QueueTable) -> None:
        self._first_seen.pop(table, None)

    def look(self, table: QueueTable) -> None:
        """Note the table's expired rows, and recover those that were already expired at an earlier look."""
        if table in self.being_looked_at:
            return
        self.being_looked_at.add(table)
        names = [name for name, job in self._jobs.items() if job.queue.table is table]
        # If this look fails, the database was away, and earlier sightings say nothing about their workers.
        earlier = self._first_seen.pop(table, {})
        still_waiting: dict[Sighting, float] = {}

        def decide(expired: list[Expired]) -> tuple[list[Outcome], list[Claim]]:
            now, to_write, for_failure_hooks = self._clock.monotonic(), [], []
            still_waiting.clear()
            for claim, lease_until in expired:
                first_seen = earlier.get(sighting := (claim.id, claim.version, lease_until), now)
                if now < first_seen + self._between_sightings:
                    still_waiting[sighting] = first_seen
                elif outcome := failures.after_dead_worker(self._jobs[claim.job].spec, claim):
                    to_write.append(outcome)
                else:
                    for_failure_hooks.append(claim)
            return to_write, for_failure_hooks

        def recover() -> None:
            written, taken_over = queue.recover(names, decide, self._worker_id, self._lease)
            # Here, since a dispatcher that is stopping would not collect them.
            for outcome in written:
                self._tracker.announce(self._jobs[outcome.claim.job].queue, [outcome])
            for claim, refusal in taken_over.items():
                self._run_failure_hooks(self._jobs[claim.job], claim, refusal)

        def note(call: Call[None]) -> None:
            self.being_looked_at.remove(table)
            if not call.error:
                self._first_seen[table] = still_waiting

        queue = self._jobs[names[0]].queue
        self._bulkheads.run([Call(Activity.on_table("recovering rows of", queue), recover, note)])

    def _run_failure_hooks(self, job: JobState, claim: Claim, refusal: str | None) -> None:
        spent = f"its worker died, and its {job.spec.recoveries} recoveries are spent"
        error = WorkerLost(f"its table refuses to have it pending again: {refusal}" if refusal else spent)
        attempt = self._tracker.failure_hooks(job.queue, claim, Stop(WORKER_LOST, error), self._clock.monotonic())
        self._runners.for_follow_up(job.spec).add_follow_up(attempt)
