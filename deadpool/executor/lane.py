"""What a worker knows of each job."""

from collections import deque
from datetime import datetime
from typing import TYPE_CHECKING

from deadpool.executor.attempt import Attempt
from deadpool.model.spec import Spec
from deadpool.store.database import Database
from deadpool.store.loading import Prefetch
from deadpool.store.queue import queue_of

if TYPE_CHECKING:
    from deadpool.executor.crew import Crew

HORIZON = 1.0
"""A worker claims only what it can start within about this many seconds."""


class Lane:
    """One job in one worker."""

    def __init__(self, spec: Spec, database: Database, threads: "Crew", tasks: "Crew") -> None:
        self.spec, self.queue = spec, queue_of(spec, database.dialect)
        one_by_one = spec.model and not spec.batched and spec.isolation == "thread"
        self.prefetch = Prefetch(database, self.queue) if one_by_one else None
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

    def begin_claim(self) -> None:
        # Cleared first, so that a hint which comes during the claim is not lost.
        self.due, self.news, self.claiming = False, False, True
        ahead = min(self.spec.batch_size, int(self.crew.size * HORIZON / self.cost / 2))
        self.low_water = 0 if self.spec.batched else ahead

    def wake(self) -> None:
        self.due = self.news = True

    def wake_by(self, at: datetime | None) -> None:
        if at and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at
