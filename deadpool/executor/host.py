"""What a running job can ask of the worker: its session, the time, a checkpoint."""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from deadpool.executor.attempt import TAKEN, Control, Stop
from deadpool.executor.event_loops import run_to_end
from deadpool.model.checks import require_finished
from deadpool.model.errors import JobCancelled, SetupError
from deadpool.model.run import Finished, Run
from deadpool.model.spec import Spec
from deadpool.model.text import to_json
from deadpool.store import bridge
from deadpool.store.database import Database
from deadpool.store.outcomes import ClaimLost
from deadpool.store.queue import queue_of
from deadpool.store.sessions import RunSession

T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0


def taken() -> Stop:
    return Stop(TAKEN, JobCancelled("the row was cancelled, or recovered by another worker"))


class RunHost:
    """Carries one attempt's `Run`. For an async job its methods run in a greenlet, from which they can await.

    A threaded job's code may turn out to be async too: a hook, or a `perform` behind a plain decorator. That runs on
    an event loop of the attempt's own, where it is free to block.
    """

    def __init__(self, spec: Spec, database: Database, lease: timedelta, control: Control) -> None:
        self.spec, self.database, self.lease, self.control = spec, database, lease, control
        self.queue = queue_of(spec, database.dialect)
        self._async_engine = database.async_sessions if spec.is_async else None
        engine = self._async_engine
        self.workspace = RunSession(database, self.queue, engine) if engine else RunSession.obtain(database, self.queue)
        self.workspace.retrying = self.retrying
        control.session = self.workspace
        self.session_seen = bool(engine)
        """Whether the job may have kept a reference to the session."""
        self._async_session: Any = None
        self._in_coroutine = False
        self._own_loop: asyncio.Runner | None = None
        self._began = time.monotonic()

    def session(self) -> RunSession:
        if self._in_coroutine and self.spec.is_async:
            raise RuntimeError(f"run.session would block the event loop; {self.spec.name} must use run.async_session")
        self.session_seen = True
        return self.workspace

    def async_session(self) -> Any:
        if not (self.spec.is_async or self._in_coroutine):
            raise RuntimeError(f"run.async_session is for an async perform; {self.spec.name} must use run.session")
        if self.database.async_sessions is None:
            raise SetupError("run.async_session needs Deadpool(..., async_engine=create_async_engine(...))")
        if self._async_engine is None:
            self.workspace.move_to(self.database.async_sessions)
            self._async_engine, self.session_seen = self.database.async_sessions, True
        self._async_session = self._async_session or self.workspace.as_async()
        return self._async_session

    def stop_error(self) -> Exception | None:
        return self.control.stop.error if self.control.stop else None

    def now(self) -> datetime:
        return self.database.clock.now()

    def sleep(self, seconds: float) -> None:
        if self._in_coroutine and self.spec.is_async:
            raise RuntimeError("run.sleep() would block the event loop; use await asyncio.sleep(), which is cancelled")
        self.wait(max(0, seconds.total_seconds() if isinstance(seconds, timedelta) else seconds))

    def wait(self, seconds: float) -> None:
        self.control.wait(seconds)

    def checkpoint(self, run: Run, state: object) -> Any:
        if state is not None and self.spec.model:
            raise TypeError("an intent keeps its progress in its own columns; set them, and call run.checkpoint()")
        saved = {} if state is None else {"checkpoint": to_json(state, f"{self.spec.name}'s checkpoint")}

        def save() -> None:
            run.check()
            try:
                # The job may have kept its row locked, and so kept the lease from being renewed.
                self.workspace.save({"job_lease_until": self.now() + self.lease, **saved}, run.check)
            except ClaimLost:
                self.control.interrupt(taken(), self.database.clock.monotonic())
                raise taken().error from None
            run.state = run.state if state is None else state

        if self._in_coroutine and (self.spec.is_async or self._async_engine):
            return bridge.greenlet_spawn(self.on_session, save)
        self.on_session(save)
        return Finished() if self._in_coroutine else None

    def call(self, hook: Callable[..., Any], *arguments: object) -> Any:
        """Call the job's code, and wait for it if it is async."""
        if self._async_engine and not bridge.in_greenlet():
            return self._on_own_loop(lambda: self.call(hook, *arguments))
        result = hook(*arguments)
        if result is None or not inspect.isawaitable(result):
            return None if result is None else require_finished(result, f"a method of {self.spec.name}")
        if self.spec.is_async or self._async_engine:
            return self._await(result)
        return self._on_own_loop(lambda: self._await(result))

    def blocking(self, work: Callable[[], T]) -> T:
        """Do work that waits on a synchronous connection."""
        return bridge.off_loop(work) if self.spec.is_async else work()

    def on_session(self, work: Callable[[], T]) -> T:
        """Do work that waits on the session's connection."""
        if self._async_engine:
            return work() if bridge.in_greenlet() else self._on_own_loop(work)
        return self.blocking(work) if self.workspace.has_work else work()

    def retrying(self, connect: Callable[[], T]) -> T:
        """Wait while the server refuses connections, which keeps what the job has done so far.

        It gives up after a lease, and before the timeout, which would cost the row an attempt.
        """
        timeout = self.spec.timeout.total_seconds() if self.spec.timeout else math.inf
        until, pause = min(time.monotonic() + self.lease.total_seconds(), self._began + 0.9 * timeout), FIRST_PAUSE
        while True:
            try:
                return connect()
            except Exception as error:
                if not self.database.is_unreachable(error) or time.monotonic() + pause > until:
                    raise
            if pause == FIRST_PAUSE:
                self.database.note_outage()
            if bridge.in_greenlet():
                bridge.await_only(asyncio.sleep(pause))
            else:
                self.control.wait(pause)
            if self.control.stop:
                raise self.control.stop.error
            pause = min(2 * pause, LONGEST_PAUSE)

    def close(self) -> None:
        if self._own_loop:
            self._own_loop.close()

    def _await(self, result: Awaitable[T]) -> T:
        self._in_coroutine = True
        try:
            return bridge.await_only(result)
        finally:
            self._in_coroutine = False

    def _on_own_loop(self, work: Callable[[], T]) -> T:
        self._own_loop = self._own_loop or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = self._own_loop.get_loop()

        async def cancellable() -> T:
            task = asyncio.current_task()
            assert task is not None
            self.control.on_stop = lambda: loop.is_closed() or loop.call_soon_threadsafe(task.cancel)
            return await bridge.greenlet_spawn(work)

        return run_to_end(loop, cancellable())
