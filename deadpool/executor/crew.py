"""The threads, or the tasks, that all jobs share."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from deadpool.executor.attempt import Attempt
from deadpool.executor.lane import HORIZON, Lane


class Crew:
    """Attempts that wait for, or run on, one set of threads or tasks. Jobs take turns at it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.running: set[Attempt] = set()
        self.on_work: Callable[[int], object] = lambda count: None
        self.on_abandon: Callable[[], object] = lambda: None
        self._follow_ups: deque[Attempt] = deque()
        self._lanes: deque[Lane] = deque()
        self._lock = threading.Lock()

    def add(self, lane: Lane, attempts: Iterable[Attempt]) -> None:
        with self._lock:
            lane.waiting.extend(attempts)
            if lane not in self._lanes:
                self._lanes.append(lane)
        self.on_work(len(lane.waiting))

    def add_follow_up(self, attempt: Attempt) -> None:
        self._follow_ups.append(attempt)
        self.on_work(1)

    def take(self) -> Attempt | None:
        """The next attempt to run. Each deque call is atomic, so threads need not queue on a lock for every row."""
        while self._follow_ups or self._lanes:
            lane = None
            try:
                if self._follow_ups:
                    return self._follow_ups.popleft()
                lane = self._lanes[0]
                self._lanes.rotate(-1)
                return lane.waiting.popleft()
            except IndexError:
                self._drop_if_empty(lane)
        return None

    def waiting_lanes(self) -> list[Lane]:
        return [lane for lane in self._lanes.copy() if lane.waiting]

    def room(self, now: float) -> float:
        """The seconds of work that could still be started within the horizon."""
        waiting = sum(len(lane.waiting) * lane.cost for lane in self.waiting_lanes())
        running = sum(
            min(max(each.lane.cost, now - (now if each.started is None else each.started)), HORIZON)
            for each in self.running.copy()
        )
        return self.size * HORIZON - waiting - running

    def _drop_if_empty(self, lane: Lane | None) -> None:
        with self._lock:
            if lane and not lane.waiting:
                # Not deque.remove, which fails if another thread rotates meanwhile.
                self._lanes = deque(each for each in self._lanes.copy() if each is not lane)
