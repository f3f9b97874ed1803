"""Knowing when `drain()` may return."""

import threading
from collections.abc import Callable

from deadpool.executor.holdings import Holdings
from deadpool.executor.setting import Setting


class Drains:
    """A worker is drained when a survey that began with nothing held has led to no claim."""

    def __init__(self, setting: Setting, holdings: Holdings, wake_loop: Callable[[], None]) -> None:
        self._setting, self._holdings, self._wake_loop = setting, holdings, wake_loop
        self._new: list[threading.Event] = []
        self._waiting: list[threading.Event] = []
        self._surveyed_at_arrival: int | None = None

    def request(self) -> threading.Event:
        """An event that is set once the worker is drained. Safe to call from any thread."""
        self._new.append(drained := threading.Event())
        self._wake_loop()
        return drained

    def need_survey(self) -> bool:
        """Whether the loop must take a survey now."""
        while self._new:
            self._waiting.append(self._new.pop())
            self.doubt()
        arrivals = self._holdings.arrivals
        if not self._waiting or self._surveyed_at_arrival == arrivals or self._is_busy():
            return False
        self._surveyed_at_arrival = arrivals
        return True

    def doubt(self) -> None:
        """Something failed, so that finding no work proves nothing."""
        self._surveyed_at_arrival = None

    def nothing_is_due(self) -> None:
        while self._waiting and self._surveyed_at_arrival == self._holdings.arrivals:
            self._waiting.pop().set()

    def _is_busy(self) -> bool:
        if not self._holdings.abandoned:
            return bool(self._holdings.attempts)
        # Abandoned code that keeps its slot is waited for, but not for ever.
        since = self._setting.clock.monotonic() - self._setting.options.shutdown_timeout.total_seconds()
        return any(
            not each.abandoned or (each.stopped or 0) > since for each in self._holdings.attempts.copy().values()
        )
