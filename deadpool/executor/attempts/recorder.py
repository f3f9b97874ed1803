"""Writes, in groups, the outcomes that have no session's work to commit with."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from deadpool.executor.reporting.events import Events
from deadpool.grouping import grouped
from deadpool.model.claim import Outcome
from deadpool.store import Busy, Clock, Queue, RecordResult, Unavailable

LINGER = 0.04
"""How long an outcome that nothing waits for may wait for others to share its statement."""
GROUP = 500
LARGEST_GROUP = 10_000
TRY_AGAIN_AFTER = 0.1
_JOB = attrgetter("claim.job")

Entry = tuple[Queue, Sequence[Outcome]]
OnRecorded = Callable[[Queue, Sequence[Outcome], Sequence[Outcome]], None]
"""Given one job's queue, the outcomes that were written, and those that the guard refused."""


class Recorder:
    """Any thread may `add`. All else belongs to the recorder's own thread."""

    def __init__(self, clock: Clock, events: Events, recorded: OnRecorded) -> None:
        self._clock, self._events, self._recorded = clock, events, recorded
        self.wakeup, self._urgent = threading.Event(), threading.Event()
        self._new: deque[Entry] = deque()
        self._to_try_again: list[Entry] = []
        self._flush_at: float | None = None

    def backlog(self) -> int:
        return sum(len(outcomes) for _, outcomes in self._new.copy())

    def add(self, queue: Queue, outcomes: Sequence[Outcome], *, urgent: bool) -> None:
        self._new.append((queue, outcomes))
        # Setting an event takes its lock, which is too costly to do for every row.
        if (urgent or len(self._new) >= GROUP or len(outcomes) > 1) and not self._urgent.is_set():
            self._urgent.set()
        if (self._urgent.is_set() or self._flush_at is None) and not self.wakeup.is_set():
            self.wakeup.set()

    def step(self) -> float:
        """Write what has waited long enough, and return the seconds until there may be more."""
        now = self._clock.monotonic()
        if self._flush_at is None and self._new:
            self._flush_at = now + LINGER
        if self._flush_at is not None and now < self._flush_at and not self._urgent.is_set():
            return self._flush_at - now
        self.flush()
        if self._new:
            return 0
        return TRY_AGAIN_AFTER if self._to_try_again else math.inf

    def flush(self) -> bool:
        """Write what is waiting. Returns whether there was anything new."""
        self._urgent.clear()
        self._flush_at, to_try_again, self._to_try_again = None, self._to_try_again, []
        new, rows = [], 0
        while self._new and rows < LARGEST_GROUP:
            new.append(self._new.popleft())
            rows += len(new[-1][1])
        for entries in (new, to_try_again):
            for of_one_table in grouped(entries, lambda entry: entry[0].table).values():
                self._write(of_one_table, again=entries is to_try_again)
        return bool(new)

    def _write(self, entries: list[Entry], *, again: bool) -> None:
        queues = {queue.spec.name: queue for queue, _ in entries}
        outcomes = [outcome for _, group in entries for outcome in group]
        try:
            result = entries[0][0].record(outcomes, again=again)
        except (Busy, Unavailable) as error:
            self._events.trouble("recording outcomes", error)
            self._to_try_again += entries
            return
        except Exception as error:
            self._events.trouble("recording outcomes", error)
            if len(outcomes) > 1:
                # Some row refuses its write, by a trigger or a constraint. It must not hold the others back.
                for each in outcomes:
                    self._write([(queues[each.claim.job], [each])], again=True)
                return
            result = RecordResult(lost=outcomes)
        self._to_try_again += [(queues[each.claim.job], [each]) for each in result.locked]
        written, lost = grouped(result.written, _JOB), grouped(result.lost, _JOB)
        for job in written | lost:
            self._recorded(queues[job], written.get(job, ()), lost.get(job, ()))
