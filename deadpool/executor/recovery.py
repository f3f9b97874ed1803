"""Takes back the rows of workers that have died."""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from deadpool.executor import verdicts
from deadpool.executor.attempt import WORKER_LOST, Stop
from deadpool.executor.holdings import Holdings
from deadpool.executor.lane import Lane
from deadpool.executor.setting import Setting
from deadpool.model.errors import WorkerLost
from deadpool.store import leases
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, Queue

Sighting = tuple[Any, int, datetime]


class Recovery:
    """Recovers a row only when it has been seen expired twice, a third of a lease apart.

    In between, a worker that is alive gets to renew: after a database outage, say, or after its job's long lock.
    """

    def __init__(self, setting: Setting, holdings: Holdings, lanes: Mapping[str, Lane]) -> None:
        self._setting, self._holdings, self._lanes = setting, holdings, lanes
        self._seen: dict[Queue, dict[Sighting, float]] = defaultdict(dict)

    def second_look(self) -> float:
        """When, on the monotonic clock, the first row that has been seen once may be recovered."""
        first = min((at for seen in self._seen.values() for at in seen.values()), default=math.inf)
        return first + self._setting.lease_seconds / 3

    def forget(self, queue: Queue) -> None:
        self._seen.pop(queue, None)

    def look(self, queue: Queue) -> None:
        setting = self._setting
        jobs = [name for name, lane in self._lanes.items() if lane.queue is queue]
        # If this look fails, the database was away, and earlier sightings say nothing about their workers.
        before = self._seen.pop(queue, {})
        seen: dict[Sighting, float] = {}

        def decide(expired: list[leases.Expired]) -> tuple[list[Outcome], list[Claim]]:
            now, ripe = setting.clock.monotonic(), []
            seen.clear()
            for each in expired:
                sighting = (each.claim.key, each.claim.version, each.lease_until)
                if now >= before.get(sighting, now) + setting.lease_seconds / 3:
                    ripe.append((each.claim, verdicts.orphaned(self._lanes[each.claim.job].spec, each.claim)))
                else:
                    seen[sighting] = before.get(sighting, now)
            return [outcome for _, outcome in ripe if outcome], [claim for claim, outcome in ripe if not outcome]

        ended, taken = leases.recover(setting.database, queue, jobs, decide, setting.worker, setting.lease)
        self._seen[queue] = seen
        for each in ended:
            self._holdings.announce(self._lanes[each.claim.job], [each])
        for claim, refusal in taken.items():
            lane = self._lanes[claim.job]
            spent = f"its worker died, and its {lane.spec.recoveries} recoveries are spent"
            error = WorkerLost(f"its table refuses to have it pending again: {refusal.orig}" if refusal else spent)
            self._holdings.follow_up(lane, claim, Stop(WORKER_LOST, error), setting.clock.monotonic())
