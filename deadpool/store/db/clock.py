"""The one source of time for everything above the store."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

RESOLUTION = 0.001  # SQLite's, the coarsest.


class Clock:
    """The database's time, carried forward between readings by the monotonic clock.

    The machine's own wall clock is never read, so a worker whose clock is wrong behaves like any other.
    """

    def __init__(self) -> None:
        self.monotonic: Callable[[], float] = time.monotonic
        self._zero = datetime.fromtimestamp(0, UTC)

    def now(self) -> datetime:
        return self._zero + timedelta(seconds=time.monotonic())

    def time_at(self, monotonic: float) -> datetime:
        return self.now() - timedelta(seconds=self.monotonic() - monotonic)

    def set(self, now: datetime) -> None:
        """Take the time from another clock."""
        self.read(lambda: now)

    def read(self, ask_database: Callable[[], datetime]) -> datetime:
        """The time now, set by a fresh reading."""
        asked = time.monotonic()
        reading = ask_database()
        answered = time.monotonic()
        zero = reading - timedelta(seconds=answered)
        # A reading is stale by up to its round trip. Keeping an estimate within that stops time jittering.
        if not 0 <= (self._zero - zero).total_seconds() <= answered - asked + RESOLUTION:
            self._zero = zero
        return self.now()
