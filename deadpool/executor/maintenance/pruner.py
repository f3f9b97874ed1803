"""Enforces `keep`: deletes what is past keeping, in the background."""

import functools
from collections.abc import Callable, Sequence

from deadpool.executor.options import Options
from deadpool.executor.reporting.events import Events
from deadpool.grouping import grouped
from deadpool.store import Queue, Store


class Pruner:
    def __init__(self, store: Store, queues: Sequence[Queue], options: Options, events: Events) -> None:
        self._events = events
        self._deletions: dict[str, Callable[[], bool]] = {"bookkeeping": store.prune_bookkeeping}
        intervals = [60.0]
        for (table, keep), alike in grouped(queues, lambda queue: (queue.table, queue.spec.keep)).items():
            if keep is not None:
                jobs = [queue.spec.name for queue in alike]
                what = f"{jobs[0]}'s rows" if len(jobs) == 1 else f"rows of {table.name} after {keep}"
                self._deletions[what] = functools.partial(alike[0].prune, jobs, keep)
                intervals.append(keep.total_seconds() / 2)
        self._interval = max(min(intervals), options.poll_seconds)

    def step(self) -> float:
        # The pause between batches leaves SQLite's write lock free for others.
        return 0.01 if self.prune_a_batch() else self._interval

    def prune_a_batch(self) -> bool:
        """Delete one batch of each kind. Returns whether more is left."""
        more = False
        for what, delete in self._deletions.items():
            try:
                more |= delete()
            except Exception as error:
                self._events.trouble(f"deleting {what}", error)
        return more
