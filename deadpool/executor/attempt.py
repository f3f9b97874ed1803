"""One call of a job's code on claimed rows, and the ways in which it can be stopped."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from deadpool.store.loading import Prefetch
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim
from deadpool.store.sessions import RunSession

if TYPE_CHECKING:
    from deadpool.executor.lane import Lane

TIMEOUT, CRASH, WORKER_LOST, SHUTDOWN, TAKEN = "timeout", "crash", "worker_lost", "shutdown", "taken"
OUTAGE = "outage"


class Stop(NamedTuple):
    """Why an attempt ended without a result of its own. TAKEN means that a row was cancelled or recovered."""

    reason: str
    error: Exception
    entered: bool = True
    """False if it is certain that none of the job's code ran."""


@dataclass(slots=True)
class Ending:
    """What running an attempt came to: outcomes, already `written` with the session's work or not, or a stop."""

    outcomes: Sequence[Outcome] = ()
    written: bool = False
    stop: Stop | None = None


class Control:
    """What running code and the watchdog share. An attempt is either stopped or allowed to commit, never both."""

    __slots__ = ("_lock", "cause", "claims", "on_stop", "prefetch", "sealed_until", "session", "stop", "trace_id")

    def __init__(self, claims: list[Claim], cause: Stop | None = None, prefetch: Prefetch | None = None) -> None:
        self.claims, self.prefetch = claims, prefetch
        self.cause = cause
        """Set when an earlier attempt was stopped, and only the job's failure hooks are left to run."""
        self.stop: Stop | None = None
        self.on_stop: Callable[[], object] | None = None
        self.session: RunSession | None = None
        self.trace_id: str | None = None
        self.sealed_until = -math.inf
        self._lock = threading.Lock()

    def interrupt(self, stop: Stop, now: float) -> bool:
        """Tell the code to stop, unless it has been told already or is committing."""
        with self._lock:
            if self.stop or now < self.sealed_until:
                return False
            self.stop = stop
        if wake := self.on_stop:
            wake()
        return True

    def seal(self, until: float) -> None:
        """Claim the right to commit, or raise the reason why it is too late."""
        with self._lock:
            if self.stop:
                raise self.stop.error
            self.sealed_until = until

    def wait(self, seconds: float) -> None:
        """Sleep until told to stop, for at most this long."""
        told = threading.Event()
        earlier, self.on_stop = self.on_stop, told.set
        if not self.stop:
            told.wait(seconds)
        self.on_stop = earlier


class Attempt(Control):
    """A control with the times that the worker keeps for it, all on the monotonic clock."""

    __slots__ = ("_left", "abandoned", "claimed", "crew", "lane", "renewed", "started", "stopped")

    def __init__(self, lane: "Lane", claims: list[Claim], claimed: float, cause: Stop | None = None) -> None:
        super().__init__(claims, cause, lane.prefetch)
        self.lane = lane
        self.crew = lane.hooks_crew if cause else lane.crew
        self.started: float | None = None
        self.stopped: float | None = None
        self.abandoned = self._left = False
        self.claimed = claimed
        self.renewed = claimed
        """When the lease was last known to be safe for its whole length."""

    def leave(self) -> bool:
        """True for the first to ask: the code as it returns, or the watchdog as it abandons it."""
        with self._lock:
            first, self._left = not self._left, True
        return first
