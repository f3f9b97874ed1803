"""Writes, in groups, the outcomes of attempts that have not connected, with any changes that they carry."""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from deadpool.executor.bulkheads import Call, MakeBulkheads
from deadpool.executor.maintenance.troubles import Activity
from deadpool.executor.reporting.events import Events
from deadpool.grouping import grouped
from deadpool.model.claim import Outcome
from deadpool.store import Busy, Clock, Queue, QueueTable, RecordResult, Unavailable

LINGER = 0.04
"""How long an outcome that nothing waits for may wait for others to share its statement."""
GROUP = 500
LARGEST_GROUP = 10_000
TRY_AGAIN_AFTER = 0.1
STUCK_AFTER = 1.0
_JOB = attrgetter("claim.job")

OnRecorded = Callable[[Queue, Sequence[Outcome], Sequence[Outcome]], None]
"""Given one job's queue, the outcomes that were written, and those that the guard refused."""


class Backlog:
    """One table's unwritten outcomes. Any thread adds to `new`; all else belongs to the call that is writing."""

    def __init__(self, queue: Queue) -> None:
        self.activity = Activity.on_table("recording outcomes in", queue)
        self.queues: dict[str, Queue] = {}
        """By the name of their job."""
        self.new: deque[Outcome] = deque()
        self.to_try_again: deque[Outcome] = deque()
        self.being_written: list[Outcome] = []
        self.largest_group = LARGEST_GROUP
        """It shrinks when a group cannot be written, which may be because it takes too long."""
        self.is_blocked = False
        """Whether the last try at `to_try_again` wrote nothing."""


class Recorder:
    """Any thread may `add`, `hurry`, and ask what is waiting. All else belongs to the recorder's own thread."""

    def __init__(
        self,
        clock: Clock,
        patience: float,
        events: Events,
        make_bulkheads: MakeBulkheads,
        recorded: OnRecorded,
        commit_alone: Callable[[Sequence[Outcome]], None],
    ) -> None:
        """An outcome with changes is tried once here. If that fails, `commit_alone` is given it."""
        self._clock, self._events, self._recorded, self._commit_alone = clock, events, recorded, commit_alone
        self._quick_write = patience / 3
        self._bulkheads = make_bulkheads(self.hurry)
        self.wakeup, self._urgent = threading.Event(), threading.Event()
        self._backlogs: dict[QueueTable, Backlog] = {}
        self._flush_at: float | None = None

    def waiting(self, table: QueueTable) -> int:
        backlog = self._backlogs.get(table)
        return len(backlog.new) + len(backlog.to_try_again) if backlog else 0

    def oldest_unwritten(self) -> list[Outcome]:
        """For each table, the unwritten outcome that has waited longest."""
        return [min(outcomes, key=attrgetter("queued_at")) for outcomes in self._unwritten() if outcomes]

    def stuck(self) -> list[Outcome]:
        """The outcomes that should have been written by now, such as those whose row the application has locked."""
        since = self._clock.monotonic() - STUCK_AFTER
        return [each for outcomes in self._unwritten() for each in outcomes if each.queued_at < since]

    def add(self, queue: Queue, outcomes: Sequence[Outcome], *, urgent: bool) -> None:
        backlog = self._backlogs.get(queue.table) or self._backlogs.setdefault(queue.table, Backlog(queue))
        backlog.queues[queue.spec.name], now = queue, self._clock.monotonic()
        for each in outcomes:
            each.queued_at = now
        backlog.new.extend(outcomes)
        # Setting an event takes its lock, which is too costly to do for every row.
        if (urgent or len(backlog.new) >= GROUP or len(outcomes) > 1) and not self._urgent.is_set():
            self._urgent.set()
        if (self._urgent.is_set() or self._flush_at is None) and not self.wakeup.is_set():
            self.wakeup.set()

    def step(self) -> float:
        """Write what has waited long enough, and return the seconds until there may be more."""
        self._bulkheads.collect()
        now = self._clock.monotonic()
        if self._flush_at is None and any(each.new for each in list(self._backlogs.values())):
            # From when the outcome came, which may have been during the last write.
            queued = (each.new[0].queued_at for each in self._ready_to_write() if each.new)
            self._flush_at = min(queued, default=now) + LINGER
        if self._flush_at is not None and now < self._flush_at and not self._urgent.is_set():
            return self._flush_at - now
        self.flush()
        left = self._ready_to_write()
        if any(each.new or not each.is_blocked for each in left):
            return 0
        return TRY_AGAIN_AFTER if left else math.inf

    def flush(self) -> bool:
        """Write what is waiting. Returns whether there was anything new."""
        self._urgent.clear()
        self._flush_at, backlogs = None, self._ready_to_write()
        any_new = any(each.new for each in backlogs)
        self._bulkheads.run(Call(each.activity, functools.partial(self._write_backlog, each)) for each in backlogs)
        return any_new

    def hurry(self) -> None:
        self._urgent.set()
        self.wakeup.set()

    def _unwritten(self) -> list[list[Outcome]]:
        backlogs = list(self._backlogs.values())
        return [[*each.being_written, *each.to_try_again.copy(), *each.new.copy()] for each in backlogs]

    def _ready_to_write(self) -> list[Backlog]:
        idle = (each for each in list(self._backlogs.values()) if each.activity not in self._bulkheads.under_way)
        return [each for each in idle if each.new or each.to_try_again]

    # Behind the table's bulkhead

    def _write_backlog(self, backlog: Backlog) -> None:
        """Write one group of new outcomes, and one of those that have failed before."""
        tried_before, backlog.is_blocked = len(backlog.to_try_again), True
        self._write_group(backlog, backlog.new, len(backlog.new))
        self._write_group(backlog, backlog.to_try_again, tried_before)
        backlog.is_blocked = len(backlog.to_try_again) >= tried_before

    def _write_group(self, backlog: Backlog, source: deque[Outcome], count: int) -> None:
        if not count:
            return
        began = self._clock.monotonic()
        backlog.being_written = group = [source.popleft() for _ in range(min(count, backlog.largest_group))]
        unwritten = [group]
        try:
            while unwritten:
                unwritten[-1:] = self._write(backlog, unwritten[-1], again=source is not backlog.new)
        except (Busy, Unavailable):
            self._try_again(backlog, [each for part in reversed(unwritten) for each in part])
            if len(group) > 1:
                backlog.largest_group = max(1, len(group) // 4)
            raise
        finally:
            backlog.being_written = []
        if self._clock.monotonic() - began < self._quick_write:
            backlog.largest_group = min(2 * backlog.largest_group, LARGEST_GROUP)

    def _write(self, backlog: Backlog, outcomes: list[Outcome], *, again: bool) -> list[list[Outcome]]:
        """Write these outcomes in one transaction, or return the halves into which they must be split."""
        try:
            result = backlog.queues[outcomes[0].claim.job].record(outcomes, again=again)
        except (Busy, Unavailable):
            raise
        except Exception as error:
            # Some row refuses its write, by a trigger or a constraint. It must not hold the others back.
            if half := len(outcomes) // 2:
                return [outcomes[half:], outcomes[:half]]
            if outcomes[0].changes:
                self._commit_alone(outcomes)
                return []
            self._events.trouble(backlog.activity.what, error, outcomes[0].claim.job)
            result = RecordResult(lost=outcomes)
        self._try_again(backlog, result.locked)
        written, lost = grouped(result.written, _JOB), grouped(result.lost, _JOB)
        for job in written | lost:
            self._recorded(backlog.queues[job], written.get(job, ()), lost.get(job, ()))
        return []

    def _try_again(self, backlog: Backlog, outcomes: list[Outcome]) -> None:
        backlog.to_try_again.extend(each for each in outcomes if not each.changes)
        if with_changes := [each for each in outcomes if each.changes]:
            self._commit_alone(with_changes)
