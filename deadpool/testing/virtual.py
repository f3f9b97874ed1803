"""Stand-ins for a worker's clock and threads."""

import asyncio
import contextvars
import math
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import TypeVar

from greenlet import getcurrent, greenlet

from deadpool.executor.attempt import SHUTDOWN, Attempt, Ending, Stop
from deadpool.executor.event_loops import run_to_end
from deadpool.executor.execution import Execution
from deadpool.executor.hooks import Hooks
from deadpool.executor.host import RunHost
from deadpool.executor.worker import Worker
from deadpool.model.errors import JobCancelled, leaves_of
from deadpool.store import bridge
from deadpool.store.clock import Clock
from deadpool.store.queue import Claim

T = TypeVar("T")


class VirtualClock(Clock):
    """Moves only when told to."""

    def __init__(self, start: datetime) -> None:
        self.time = start
        self.monotonic = lambda: (self.time - start).total_seconds()

    def now(self) -> datetime:
        return self.time

    def read(self, ask_database: Callable[[], datetime]) -> datetime:
        ask_database()
        return self.time


class Stage:
    """Runs one worker's attempts, each in a greenlet that gives way while its job sleeps."""

    def __init__(self, worker: Worker, crashes: list[str], event_loop: asyncio.Runner) -> None:
        self.worker, self.event_loop = worker, event_loop
        self.crashes = crashes
        """Where the coming attempts are to crash."""
        self.crashed = False
        self._sleepers: dict[greenlet, tuple[Attempt, datetime]] = {}

    def run(self) -> bool:
        """Wake the sleepers whose time has come, and start what is waiting. Returns whether anything ran."""
        now, ran = self.worker.setting.clock.now(), False
        for sleeper, (attempt, until) in list(self._sleepers.items()):
            if (until <= now or attempt.stop) and not self.crashed:
                del self._sleepers[sleeper]
                sleeper.switch()
                ran = True
        for crew in (self.worker.threads, self.worker.tasks):
            while not self.crashed and len(crew.running) < crew.size and (waiting := crew.take()):
                runner = greenlet(self.worker.holdings.carry)
                runner.gr_context = contextvars.Context()
                runner.switch(waiting, self._execute)
                ran = True
        return ran

    def first_waking(self) -> float:
        now = self.worker.setting.clock.now()
        return min(((until - now).total_seconds() for _, until in self._sleepers.values()), default=math.inf)

    def crash(self) -> None:
        """From here on nothing of this worker's is committed."""
        self.crashed = True
        for attempt in self.worker.holdings.active():
            attempt.interrupt(Stop(SHUTDOWN, JobCancelled("the worker has crashed")), math.inf)

    def clear(self) -> None:
        """Unwind the code that is still asleep, so that its connections are closed."""
        self.crash()
        while self._sleepers:
            self._sleepers.popitem()[0].throw()

    def sleep(self, attempt: Attempt, seconds: float) -> None:
        current = getcurrent()
        assert current.parent is not None
        if not attempt.stop:
            self._sleepers[current] = attempt, self.worker.setting.clock.now() + timedelta(seconds=seconds)
            current.parent.switch()

    def on_loop(self, work: Callable[[], T]) -> T:
        return run_to_end(self.event_loop.get_loop(), bridge.greenlet_spawn(work))

    def _execute(self, attempt: Attempt) -> Ending:
        execution = Execution(_StagedHooks(self, attempt))
        if attempt.lane.spec.is_async:
            return self.on_loop(execution.execute)
        return execution.execute()


class _StagedHost(RunHost):
    def __init__(self, stage: Stage, attempt: Attempt) -> None:
        setting = stage.worker.setting
        super().__init__(attempt.lane.spec, setting.database, setting.lease, attempt)
        self._stage, self._attempt = stage, attempt

    def wait(self, seconds: float) -> None:
        self._stage.sleep(self._attempt, seconds)


class _StagedHooks(Hooks):
    def __init__(self, stage: Stage, attempt: Attempt) -> None:
        super().__init__(_StagedHost(stage, attempt))
        self._stage = stage

    def perform(self, claims: list[Claim]) -> dict[Claim, Exception]:
        when = self._stage.crashes.pop(0) if self._stage.crashes else None
        try:
            if when == "before":
                raise JobCancelled("the worker has crashed")
            return super().perform(claims)
        except Exception as error:
            for each in leaves_of(error):
                self._stage.worker.setting.reporter.on_error(each, False)
            raise
        finally:
            if when:
                self._stage.crash()

    def hook_failed(self, hook: str, claim: Claim, error: BaseException) -> None:
        self._stage.worker.setting.reporter.on_error(error, False)
        super().hook_failed(hook, claim, error)
