"""Works out the first instants of new rows that no worker has seen, so that they can count as overdue.

That calls the job's `recurrence`, which may be slow or hang. So it is done on a thread, and callers wait only so long.
"""

import threading
import time
import weakref
from contextlib import suppress
from datetime import datetime

from sqlalchemy.exc import DBAPIError

from deadpool.rules import intent_times
from deadpool.store.queues import first_instants
from deadpool.store.queues.queue import Queue

MOST_ROWS = 200
LONGEST_WAIT = 2.0


class _Search(threading.Thread):
    """The thread that works out one job's first instants. It adds each to `found` as soon as it has it."""

    def __init__(self, queue: Queue, rows: int) -> None:
        self.found: list[datetime] = []
        self.waited_for_until = time.monotonic() + LONGEST_WAIT
        super().__init__(target=_find, args=(queue, rows, self.found), name="deadpool-unscheduled", daemon=True)


_latest_search: weakref.WeakKeyDictionary[Queue, _Search] = weakref.WeakKeyDictionary()


def first_instants_of_oldest(queue: Queue, rows: int) -> list[datetime]:
    """The first instants of the job's oldest new rows: as many as can be worked out within `LONGEST_WAIT`.

    Callers share a search that is under way, so a `recurrence` that hangs costs one thread.
    """
    search = _latest_search.get(queue)
    if search is None or not search.is_alive():
        search = _Search(queue, min(rows, MOST_ROWS))
        if queue.database.is_simulated:  # Its connection may be the test's own.
            search.run()
            return search.found
        search.start()
        _latest_search[queue] = search
    search.join(max(0, search.waited_for_until - time.monotonic()))
    return search.found.copy()


def _find(queue: Queue, rows: int, found: list[datetime]) -> None:
    oldest, now = first_instants.new_rows(queue.table).limit(rows), queue.database.clock.now()
    with suppress(DBAPIError):  # The caller's own statements report trouble with the database.
        claims = [queue.to_claim(row, "", now) for row in queue.database.read(lambda each: each.execute(oldest).all())]
        with first_instants.loaded(queue, claims) as unreadable:
            for claim in claims:
                if claim not in unreadable and (instant := intent_times.first_instant(queue.spec, claim).due_at):
                    found.append(instant)
