"""A runner on greenlets, each of which gives way while its job sleeps, so that a simulation needs no threads."""

import asyncio
import contextvars
import math
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from deadpool.executor.attempts.attempt import Attempt, Result
from deadpool.executor.attempts.perform import Performer
from deadpool.executor.attempts.run_host import RunHost
from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.attempts.watchdog import timed_out
from deadpool.executor.event_loops import run_to_end
from deadpool.executor.inbox import Inbox
from deadpool.executor.options import Options
from deadpool.executor.reporting.tracing import Tracer
from deadpool.executor.runners.runner import Runner
from deadpool.model.claim import SHUTDOWN, Claim, Stop
from deadpool.model.errors import JobCancelled, leaves_of
from deadpool.store import Store, greenlet_spawn
from deadpool.testing.virtual_clock import VirtualClock

T = TypeVar("T")


@dataclass
class VirtualProcess:
    """What one simulated worker's runners share."""

    event_loop: asyncio.Runner
    crashes: list[str]
    """Where the coming attempts are to crash: "before" or "after" `perform`."""
    note_error: Callable[[BaseException], None]
    """Hears of each error that the job's code raises."""
    clock: VirtualClock
    has_one_connection: bool
    crashed: bool = False
    sleepers: dict[greenlet, tuple[Attempt, datetime]] = field(default_factory=dict)

    def wake_sleepers(self, now: datetime) -> bool:
        """Resume the jobs whose sleep has ended or was interrupted. Returns whether there were any."""
        woke = False
        for sleeper, (attempt, until) in list(self.sleepers.items()):
            if (until <= now or attempt.stop) and not self.crashed:
                del self.sleepers[sleeper]
                sleeper.switch()
                woke = True
        return woke

    def until_first_waking(self, now: datetime) -> float:
        return min(((until - now).total_seconds() for _, until in self.sleepers.values()), default=math.inf)

    def crash(self, tracker: AttemptTracker) -> None:
        """From here on nothing of this worker's is committed."""
        self.crashed = True
        for attempt in tracker.active():
            attempt.interrupt(Stop(SHUTDOWN, JobCancelled("the worker has crashed")), math.inf)

    def end(self, tracker: AttemptTracker) -> None:
        """Crash, and unwind the code that is still asleep, so that its connections are closed."""
        self.crash(tracker)
        while self.sleepers:
            self.sleepers.popitem()[0].throw()


class NoThreads(Executor):
    """Makes each call at once, so that none is ever late."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(work(*arguments, **named))
        return future


class VirtualRunner(Runner):
    """Runs nothing until the simulation calls `start_waiting`."""

    def __init__(
        self,
        size: int,
        store: Store,
        options: Options,
        tracker: AttemptTracker,
        inbox: Inbox,
        tracer: Tracer,
        process: VirtualProcess,
    ) -> None:
        super().__init__(size, store, options, tracker, inbox, tracer)
        self._process = process

    @property
    def can_start_failure_hooks(self) -> bool:
        return bool(self._failure_hooks and self.places.free)

    def start_waiting(self) -> bool:
        """Run the waiting attempts until each ends or sleeps. Returns whether there were any."""
        started = False
        while not self._process.crashed and (attempt := self._next_attempt()):
            running = greenlet(self._run)
            running.gr_context = contextvars.Context()
            running.switch(attempt)
            started = True
        return started

    def call(self, work: Callable[[], T]) -> T:
        return run_to_end(self._process.event_loop.get_loop(), greenlet_spawn(work))

    def _wake(self, count: int) -> None:
        pass

    def _replace_thread(self) -> None:
        pass

    def _execute(self, attempt: Attempt) -> Result:
        host = _VirtualHost(self._store, self._lease, attempt, self._process)
        performer = _CrashingPerformer(host, self._process, self._tracker)
        return self.call(performer.run) if attempt.spec.is_async else performer.run()


class _VirtualHost(RunHost):
    def __init__(self, store: Store, lease: timedelta, attempt: Attempt, process: VirtualProcess) -> None:
        super().__init__(store, lease, attempt)
        self._process = process

    def blocking(self, work: Callable[[], T]) -> T:
        return work()  # No other attempt is waiting for the event loop.

    def _sleep(self, seconds: float) -> None:
        current = getcurrent()
        assert current.parent is not None
        if self.attempt.stop:
            return
        if self._process.has_one_connection and self.run_session.is_connected:
            self._sleep_alone(seconds)
        else:
            self._process.sleepers[current] = self.attempt, self.now() + timedelta(seconds=seconds)
            current.parent.switch()

    def _sleep_alone(self, seconds: float) -> None:
        """Move the clock on and let nothing else run, since this attempt's rollback would undo that too."""
        attempt, clock = self.attempt, self._process.clock
        assert attempt.started_at is not None
        timeout = attempt.spec.timeout.total_seconds() if attempt.spec.timeout else math.inf
        left = attempt.started_at + timeout - clock.monotonic()
        clock.time += timedelta(seconds=min(seconds, left))
        for each in (attempt, *(sleeper for sleeper, _ in self._process.sleepers.values())):
            each.renewed_at = clock.monotonic()
        if seconds >= left:
            attempt.interrupt(timed_out(attempt.spec), clock.monotonic())


class _CrashingPerformer(Performer):
    def __init__(self, host: RunHost, process: VirtualProcess, tracker: AttemptTracker) -> None:
        super().__init__(host, tracker.log)
        self._process, self._tracker = process, tracker

    def _call_perform(self, claims: list[Claim]) -> None:
        when = self._process.crashes.pop(0) if self._process.crashes else None
        try:
            if when == "before":
                raise JobCancelled("the worker has crashed")
            super()._call_perform(claims)
        except Exception as error:
            for each in leaves_of(error):
                self._process.note_error(each)
            raise
        finally:
            if when:
                self._process.crash(self._tracker)

    def _hook_raised(self, name: str, claim: Claim, error: BaseException) -> None:
        self._process.note_error(error)
        super()._hook_raised(name, claim, error)
