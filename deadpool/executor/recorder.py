"""Writes, in groups, the outcomes that have no session work to commit with."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from deadpool.executor.lane import Lane
from deadpool.executor.setting import Setting
from deadpool.store import outcomes as store
from deadpool.store.grouping import grouped
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Queue

LINGER = 0.04
GROUP = 500
LARGEST_GROUP = 10_000
RETRY_AFTER = 0.1
_JOB = attrgetter("claim.job")

Entry = tuple[Lane, Sequence[Outcome]]


class Recorder:
    def __init__(self, setting: Setting, done: Callable[[Lane, Sequence[Outcome], Sequence[Outcome]], None]) -> None:
        self._setting, self._done = setting, done
        self.bell = threading.Event()
        self._fresh: deque[Entry] = deque()
        self._again: list[Entry] = []
        self._urgent = False
        self._flush_at: float | None = None

    def backlog(self) -> int:
        return sum(len(outcomes) for _, outcomes in self._fresh.copy())

    def add(self, lane: Lane, outcomes: Sequence[Outcome], *, urgent: bool) -> None:
        self._fresh.append((lane, outcomes))
        self._urgent = self._urgent or urgent or len(self._fresh) >= GROUP or len(outcomes) > 1
        if (self._urgent or self._flush_at is None) and not self.bell.is_set():
            self.bell.set()

    def step(self) -> float:
        """Write what has waited long enough, and return the seconds until there may be more."""
        now = self._setting.clock.monotonic()
        if self._flush_at is None and self._fresh:
            self._flush_at = now + LINGER
        if self._flush_at is not None and now < self._flush_at and not self._urgent:
            return self._flush_at - now
        self.flush()
        return 0 if self._fresh else RETRY_AFTER if self._again else math.inf

    def flush(self) -> bool:
        """Write what is waiting. Returns whether there was anything new."""
        self._urgent, self._flush_at = False, None
        again, self._again = self._again, []
        fresh, rows = [], 0
        while self._fresh and rows < LARGEST_GROUP:
            fresh.append(self._fresh.popleft())
            rows += len(fresh[-1][1])
        for entries in (fresh, again):
            for queue, group in grouped(entries, lambda entry: entry[0].queue).items():
                self._write(queue, group, again=entries is again)
        return bool(fresh)

    def _write(self, queue: Queue, entries: list[Entry], *, again: bool) -> None:
        database = self._setting.database
        lanes = {lane.spec.name: lane for lane, _ in entries}
        outcomes = [each for _, group in entries for each in group]
        try:
            receipt = store.record(database, queue, outcomes, again=again)
        except Exception as error:
            self._setting.reporter.trouble("recording outcomes", error)
            if database.is_passing(error):
                self._again += entries
                return
            if len(outcomes) > 1:
                # Some row refuses its write, by a trigger or a constraint. It must not hold the others back.
                for each in outcomes:
                    self._write(queue, [(lanes[each.claim.job], [each])], again=True)
                return
            receipt = store.Receipt(lost=outcomes)
        self._again += [(lanes[each.claim.job], [each]) for each in receipt.locked]
        written, lost = grouped(receipt.written, _JOB), grouped(receipt.lost, _JOB)
        for job in written | lost:
            self._done(lanes[job], written.get(job, ()), lost.get(job, ()))
