"""After the database has failed us, nothing starts until a trial write has committed."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from deadpool.executor.inbox import ROOM_FREED, Inbox
from deadpool.executor.reporting.events import Events
from deadpool.model.claim import Claim
from deadpool.model.spec import Spec
from deadpool.store import Store

if TYPE_CHECKING:
    from deadpool.executor.attempts.tracker import AttemptTracker
    from deadpool.executor.runners.runner import Runners

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
CALM_AFTER = 10.0
"""Once nothing has failed for this many seconds, pauses start again from the shortest."""
MOST_ROWS_REMEMBERED = 10_000


@dataclass
class Route:
    """One of the two engines through which attempts commit: the async one if `awaited`, and else the plain one."""

    awaited: bool
    proven_at: float = -math.inf
    """When the last probe that succeeded began."""
    failed_at: float = -math.inf
    pause: float = 0.0
    error: Exception | None = None


class Outages:
    """Which jobs are held back by an outage. Any thread may call it; routes and counts change under its lock."""

    def __init__(self, store: Store, specs: Sequence[Spec]) -> None:
        self._store, self._lock = store, threading.Lock()
        plain, awaited = Route(awaited=False), Route(awaited=True)
        # A child has connections of its own, so the worker's event loop says nothing about it.
        self._route_of = {
            spec: awaited if spec.is_async and spec.isolation == "thread" and store.async_engine else plain
            for spec in specs
        }
        self._routes = [route for route in (plain, awaited) if any(route is each for each in self._route_of.values())]
        self._outages_by_row: dict[tuple[str, object], int] = {}
        self.probe_wanted = threading.Event()

    def hold_back(self, spec: Spec) -> bool:
        """Whether this job's attempts could not be relied on to commit."""
        return self._is_down(self._route_of[spec])

    def seen_since(self, time: float) -> bool:
        return self._store.outage_at > time

    def down(self) -> list[Route]:
        return [route for route in self._routes if self._is_down(route)]

    def note(self, spec: Spec, claim: Claim, error: Exception) -> int:
        """Note that an attempt has been lost to an outage. Returns how many its row has now met in a row."""
        self._store.note_outage()
        self.note_failure(self._route_of[spec], error)
        self.probe_wanted.set()
        with self._lock:
            counts, row = self._outages_by_row, (claim.job, claim.id)
            counts[row] = count = counts.pop(row, 0) + 1
            if len(counts) > MOST_ROWS_REMEMBERED:
                del counts[next(iter(counts))]
        return count

    def forget(self, claim: Claim) -> None:
        """Note that a row has got past its outages."""
        if self._outages_by_row:
            with self._lock:
                self._outages_by_row.pop((claim.job, claim.id), None)

    def note_failure(self, route: Route, error: Exception) -> None:
        with self._lock:
            now, route.error = self._store.clock.monotonic(), error
            if now >= route.failed_at + route.pause:  # Attempts that fail together lengthen the pause once.
                calm = now - route.failed_at > CALM_AFTER
                route.failed_at, route.pause = now, FIRST_PAUSE if calm else min(2 * route.pause, LONGEST_PAUSE)

    def note_success(self, route: Route, probed_at: float) -> None:
        with self._lock:
            route.proven_at, route.error = probed_at, None

    def _is_down(self, route: Route) -> bool:
        return route.error is not None or self._store.outage_at > route.proven_at


class Prober:
    """Tries a write on each route that is down, with growing pauses, and lets work go on when one commits."""

    def __init__(
        self,
        store: Store,
        events: Events,
        inbox: Inbox,
        outages: Outages,
        tracker: "AttemptTracker",
        runners: "Runners",
    ) -> None:
        self._store, self._events, self._inbox = store, events, inbox
        self._outages, self._tracker, self._runners = outages, tracker, runners
        self.wakeup = outages.probe_wanted

    def step(self) -> float:
        """Probe the routes that have paused for long enough. Returns the seconds until there is more to do."""
        for route in self._outages.down():
            if self._store.clock.monotonic() >= route.failed_at + route.pause:
                self._probe(route)
        for attempt in self._tracker.pop_deferred():
            self._runners.for_follow_up(attempt.spec).add_follow_up(attempt)
        return self.until_next_step()

    def until_next_step(self) -> float:
        next_at = min((route.failed_at + route.pause for route in self._outages.down()), default=math.inf)
        return min(next_at - self._store.clock.monotonic(), 0.1 if self._tracker.has_deferred else math.inf)

    def _probe(self, route: Route) -> None:
        began, runner = self._store.clock.monotonic(), self._runners.tasks if route.awaited else self._runners.threads
        # If an attempt has failed, the application's pool may be why. If none has, a pool that is busy is no outage.
        probe = functools.partial(self._store.probe, awaited=route.awaited, wait_for_pool=route.error is not None)
        try:
            error = runner.call(probe)
        except TimeoutError:
            error = TimeoutError("a trial write did not finish in time")
        if error:
            self._outages.note_failure(route, error)
            self._events.trouble("committing", error)
        else:
            self._outages.note_success(route, began)
            self._inbox.send(ROOM_FREED)
