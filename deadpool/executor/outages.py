"""After the database has failed us, nothing starts until a trial write has committed."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

from deadpool.executor.setting import Setting
from deadpool.model.spec import Spec
from deadpool.store.queue import Claim

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
CALM_AFTER = 10.0
"""Once nothing has failed for this many seconds, pauses start again from the shortest."""
FREE_RESTARTS = 3
"""A row that meets more outages than this on one worker may be their cause, and spends its recoveries."""
MOST_REMEMBERED = 10_000


@dataclass
class _Route:
    """One of the two engines through which attempts commit."""

    proven_at: float
    """When the last probe that succeeded began."""
    failed_at: float = -math.inf
    pause: float = 0.0
    error: Exception | None = None


class Outages:
    """Which jobs may start. Safe to call from any thread."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._database, self._clock = setting, setting.database, setting.clock
        self._routes = {self._is_async(spec): _Route(-math.inf) for spec in setting.specs.values()}
        self._restarts: dict[tuple[str, object], int] = {}
        self._lock = threading.Lock()
        self.bell = threading.Event()

    def hold(self, spec: Spec) -> bool:
        """Whether this job's attempts could not be relied on to commit."""
        return self._is_down(self._routes[self._is_async(spec)])

    def note(self, spec: Spec, error: Exception) -> None:
        """An attempt of this job has been lost to an outage."""
        self._database.note_outage()
        self._back_off(self._routes[self._is_async(spec)], error)
        self.bell.set()

    def excuse(self, claim: Claim) -> bool:
        """Count an outage against a row, and say whether it may still start again for free."""
        with self._lock:
            count = self._restarts[claim.job, claim.key] = self._restarts.pop((claim.job, claim.key), 0) + 1
            if len(self._restarts) > MOST_REMEMBERED:
                del self._restarts[next(iter(self._restarts))]
        return count <= FREE_RESTARTS

    def forget(self, claim: Claim) -> None:
        """The row has got past its outages."""
        if self._restarts:
            self._restarts.pop((claim.job, claim.key), None)

    def step(self, probe: Callable[[bool], Exception | None]) -> float:
        """Probe each route that is down and has paused for long enough. Returns the seconds until the next probe."""
        for is_async, route in self._routes.items():
            if self._is_down(route) and (began := self._clock.monotonic()) >= route.failed_at + route.pause:
                if error := probe(is_async):
                    self._back_off(route, error)
                    self._setting.reporter.trouble("committing", error)
                else:
                    route.proven_at, route.error = began, None
        return self.next_probe()

    def next_probe(self) -> float:
        down = [route.failed_at + route.pause for route in self._routes.values() if self._is_down(route)]
        return min(down, default=math.inf) - self._clock.monotonic()

    def errors(self) -> list[Exception]:
        return [route.error for route in self._routes.values() if route.error]

    def _is_async(self, spec: Spec) -> bool:
        # A child has connections of its own, so the application's event loop says nothing about it.
        return spec.is_async and spec.isolation == "thread" and self._database.async_engine is not None

    def _is_down(self, route: _Route) -> bool:
        return route.error is not None or self._database.outage_at > route.proven_at

    def _back_off(self, route: _Route, error: Exception) -> None:
        with self._lock:
            now, route.error = self._clock.monotonic(), error
            if now >= route.failed_at + route.pause:  # Attempts that fail together lengthen the pause once.
                calm = now - route.failed_at > CALM_AFTER
                route.failed_at, route.pause = now, FIRST_PAUSE if calm else min(2 * route.pause, LONGEST_PAUSE)
