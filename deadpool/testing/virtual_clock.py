"""A simulation's clock, and the moving of new intents onto it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime

from sqlalchemy.exc import OperationalError

from deadpool.store import Clock, IntentQueue, Queue, Store


class VirtualClock(Clock):
    """A clock that moves only when its `time` is set."""

    def __init__(self, start: datetime) -> None:
        self.time = start
        self.monotonic = lambda: (self.time - start).total_seconds()

    def now(self) -> datetime:
        return self.time

    def read(self, ask_database: Callable[[], datetime]) -> datetime:
        ask_database()
        return self.time


class NewIntents:
    """Gives new intents the virtual time in place of the real one that they got from their column's default.

    It knows them by their due time, which lies between two readings of the database's real clock.
    """

    def __init__(self, store: Store, queues: Iterable[Queue]) -> None:
        self._store = store
        self._queues = [queue for queue in queues if isinstance(queue, IntentQueue)]
        self._since = store.database_time()

    def move_to_virtual_time(self) -> None:
        if not self._queues:
            return
        with suppress(OperationalError):  # A job that is asleep has them locked. The next call covers them too.
            until = self._store.database_time()
            for queue in self._queues:
                queue.move_new_rows(self._since, until, self._store.clock.now())
            self._since = until
