"""Keeps one job's trouble from the threads that all jobs depend on."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from deadpool.executor.maintenance.troubles import Activity, Troubles
from deadpool.grouping import taken_from
from deadpool.store import Busy, Unavailable

T = TypeVar("T")
LONGEST_WAIT = 0.1
"""The seconds for which the owner waits for a call, before it goes on without it."""


@dataclass(slots=True)
class Call(Generic[T]):
    """`work` runs behind a bulkhead. Once it has ended, `then` is given the call, on the owner's thread."""

    activity: Activity
    work: Callable[[], T]
    then: Callable[["Call[T]"], None] | None = None
    result: T | None = None
    error: BaseException | None = None
    seconds: float = 0.0


class Bulkheads:
    """The one way in which a background thread, its *owner*, runs the application's code or touches its tables.

    Calls run in order on another thread while the owner waits. If one is slow, the rest move on to a further thread,
    and the owner carries on. Each activity has at most one call under way, which bounds threads and connections.
    """

    def __init__(self, threads: Executor, troubles: Troubles, wake_owner: Callable[[], object]) -> None:
        self._threads, self._troubles, self._wake_owner = threads, troubles, wake_owner
        self.under_way: set[Activity] = set()
        """The activities whose call has not been collected."""
        self.passing_error: Busy | Unavailable | None = None
        """The latest error of a kind that may pass. The owner clears it."""
        self._ended: deque[Call[Any]] = deque()
        self._slow: set[Activity] = set()
        """The activities whose last call was slow. They are not waited for at all."""
        self._owner_waits = False

    def run(self, calls: Iterable[Call[Any]]) -> None:
        """Make the calls whose activity is not under way, and collect those that end in time."""
        slow, waiting = deque[Call[Any]](), deque[Call[Any]]()
        for call in calls:
            if call.activity not in self.under_way:
                self.under_way.add(call.activity)
                (slow if call.activity in self._slow else waiting).append(call)
        has_to_wait = bool(waiting)
        try:
            while slow:
                self._threads.submit(self._work_through, deque([slow[0]]))
                slow.popleft()
            self._owner_waits = has_to_wait
            while waiting:
                self._wait_while_calls_end(waiting)
        except RuntimeError as error:  # No thread could be started. A call that never ended would never be made again.
            for call in (*slow, *taken_from(waiting)):
                call.error = error
                self._ended.append(call)
            raise
        finally:
            self._owner_waits = False
        if has_to_wait:
            self.collect()

    def collect(self) -> None:
        """Pass on the calls that have ended. The owner begins each of its steps with this."""
        while self._ended:
            call = self._ended.popleft()
            self.under_way.discard(call.activity)
            (self._slow.add if call.seconds > LONGEST_WAIT else self._slow.discard)(call.activity)
            if isinstance(call.error, Busy | Unavailable):
                self.passing_error = call.error
            if call.then:
                call.then(call)

    def _wait_while_calls_end(self, waiting: deque[Call[Any]]) -> None:
        ended = len(self._ended)
        thread = self._threads.submit(self._work_through, waiting)
        while not wait([thread], LONGEST_WAIT).done and len(self._ended) > ended:
            ended = len(self._ended)

    def _work_through(self, waiting: deque[Call[Any]]) -> None:
        for call in taken_from(waiting):
            self._troubles.begin(call.activity)
            try:
                call.result = call.work()
            except BaseException as error:
                call.error = error
            call.seconds = self._troubles.end(call.activity, call.error)
            self._ended.append(call)
            if not self._owner_waits:
                self._wake_owner()


MakeBulkheads = Callable[[Callable[[], object]], Bulkheads]
"""Given the function that wakes the owner."""
