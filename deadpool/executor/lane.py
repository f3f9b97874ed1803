"""What a worker knows of each job, and of the threads or tasks that the jobs share."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from datetime import datetime

from deadpool.executor.attempt import Attempt
from deadpool.model.spec import Spec
from deadpool.store.queue import Queue

HORIZON = 1.0
"""A worker claims only what it can start within about this many seconds."""


class Lane:
    """One job in one worker."""

    def __init__(self, spec: Spec, queue: Queue, threads: "Crew", tasks: "Crew") -> None:
        self.spec, self.queue = spec, queue
        self.hooks_crew = tasks if spec.is_async else threads
        """Where the hooks run that follow a stopped attempt."""
        self.crew = threads if spec.isolation == "process" else self.hooks_crew
        self.timeout = spec.timeout.total_seconds() if spec.timeout else None
        self.waiting: deque[Attempt] = deque()
        self.due = False
        """Whether a claim might find something."""
        self.news = False
        """Whether rows may have arrived that no claim has looked at."""
        self.blocked = False
        """Whether its last claim was stopped by a limit."""
        self.claiming = False
        self.wake_at: datetime | None = None
        self.last_turn = 0
        self.low_water = 0
        """With no more than this waiting, it is time to claim again."""
        self._pace: float | None = None

    @property
    def cost(self) -> float:
        """The seconds that one call is expected to take. Until that is known, it gets a thread to itself."""
        return HORIZON if self._pace is None else min(max(self._pace, 1e-5), HORIZON)

    def took(self, seconds: float) -> None:
        self._pace = seconds if self._pace is None else 0.8 * self._pace + 0.2 * seconds

    def forget_pace(self) -> None:
        self._pace = None

    def wake(self) -> None:
        self.due = self.news = True

    def wake_by(self, at: datetime | None) -> None:
        if at and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at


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
