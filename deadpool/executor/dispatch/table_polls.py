"""Polls the jobs' tables: all in one statement, but one that is locked, slow or broken by itself."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import suppress

from deadpool.executor.bulkheads import Bulkheads, Call
from deadpool.executor.maintenance.troubles import Activity
from deadpool.store import Clock, Poller, Queue, QueueTable, TablePoll

Found = dict[QueueTable, TablePoll]
OnPolled = Callable[[QueueTable, TablePoll | BaseException], None]
TOGETHER = Activity("polling all tables together")
TOO_SLOW = 0.5


class TablePolls:
    """A part of the dispatcher, and used only on its thread."""

    def __init__(self, poller: Poller, queues: Iterable[Queue], clock: Clock, bulkheads: Bulkheads) -> None:
        self._poller, self._clock, self._bulkheads = poller, clock, bulkheads
        self._activity_of = {queue.table: Activity.on_table("reading", queue) for queue in queues}
        self._apart: set[QueueTable] = set()
        self._failed: set[QueueTable] = set()
        self._together_began_at = 0.0
        self._passed_over: set[Activity] = set()
        self.number = 0
        """The latest poll's sequence number."""
        self._answered = dict.fromkeys(self._activity_of, 0)

    def all_answered(self, number: int) -> bool:
        """Whether each table has been read, or has failed to be, by this poll or a later one."""
        return all(each >= number for each in self._answered.values())

    def missed_poll_at(self) -> float:
        """When to poll again for the tables that the latest poll passed over, since an earlier call was under way."""
        if not self._passed_over <= self._bulkheads.under_way:
            return -math.inf
        return self._together_began_at + TOO_SLOW if TOGETHER in self._passed_over else math.inf

    def poll(self, on_polled: OnPolled, suspects: set[QueueTable]) -> None:
        """Begin a poll. `on_polled` hears of each table, at once or when a slow call is collected.

        A lock is detected only when a table is polled alone, so the `suspects` are polled alone.
        """
        self._apart |= suspects
        self.number += 1
        now, together = self._clock.monotonic(), [table for table in self._activity_of if table not in self._apart]
        self._passed_over = set()
        if TOGETHER in self._bulkheads.under_way:
            if now >= self._together_began_at + TOO_SLOW:
                self._apart.update(together)
            elif together:
                self._passed_over.add(TOGETHER)
        elif together:
            self._together_began_at = now
            note = functools.partial(self._note_together, together, self.number, on_polled)
            self._bulkheads.run([Call(TOGETHER, functools.partial(self._try_together, together), note)])
        self._passed_over |= {self._activity_of[table] for table in self._apart} & self._bulkheads.under_way
        self._bulkheads.run([self._alone(table, on_polled) for table in self._apart])

    def _try_together(self, tables: list[QueueTable]) -> Found:
        with suppress(Exception):  # Each table's own poll then shows which is at fault.
            return self._poller.poll_together(tables)
        return {}

    def _note_together(self, tables: list[QueueTable], number: int, on_polled: OnPolled, call: Call[Found]) -> None:
        if not call.result:
            self._apart.update(tables)
            self._failed.update(tables)
        for table, found in (call.result or {}).items():
            if number > self._answered[table]:
                self._answered[table] = number
                on_polled(table, found)

    def _alone(self, table: QueueTable, on_polled: OnPolled) -> Call[Found]:
        number = self.number

        def note(call: Call[Found]) -> None:
            self._answered[table] = max(number, self._answered[table])
            if call.error:
                self._apart.add(table)
                self._failed.add(table)
                on_polled(table, call.error)
            elif call.result:
                self._failed.discard(table)
                if call.seconds < TOO_SLOW:
                    self._apart.discard(table)
                on_polled(table, call.result[table])

        work = functools.partial(self._poller.poll_alone, table, after_failure=table in self._failed)
        return Call(self._activity_of[table], work, note)
