"""What a running job can ask of the worker: its session, the time, a checkpoint."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from deadpool.executor.attempt import TAKEN, Control, Stop
from deadpool.model.errors import JobCancelled, SetupError
from deadpool.model.run import Run
from deadpool.model.spec import Spec
from deadpool.model.text import to_json
from deadpool.store import bridge
from deadpool.store.database import Database
from deadpool.store.outcomes import ClaimLost
from deadpool.store.queue import queue_of
from deadpool.store.sessions import RunSession

T = TypeVar("T")


def taken() -> Stop:
    return Stop(TAKEN, JobCancelled("the row was cancelled, or recovered by another worker"))


class RunHost:
    """Carries one attempt's `Run`. For an async job its methods run in a greenlet, from which they can await."""

    def __init__(self, spec: Spec, database: Database, lease: timedelta, control: Control) -> None:
        self.spec, self.database, self.lease, self.control = spec, database, lease, control
        self.queue = queue_of(spec, database.dialect)
        self._async_engine = database.async_sessions if spec.is_async else None
        engine = self._async_engine
        self.workspace = RunSession(database, self.queue, engine) if engine else RunSession.obtain(database, self.queue)
        control.session = self.workspace
        self.session_seen = bool(engine)
        """Whether the job may have kept a reference to the session."""
        self._async_session: Any = None
        self._in_coroutine = False

    def session(self) -> RunSession:
        if self._in_coroutine:
            raise RuntimeError(f"run.session would block the event loop; {self.spec.name} must use run.async_session")
        self.session_seen = True
        return self.workspace

    def async_session(self) -> Any:
        if not self.spec.is_async:
            raise RuntimeError(f"run.async_session is for an async perform; {self.spec.name} must use run.session")
        if self._async_engine is None:
            raise SetupError("run.async_session needs Deadpool(..., async_engine=create_async_engine(...))")
        self._async_session = self._async_session or self.workspace.as_async()
        return self._async_session

    def stop_error(self) -> Exception | None:
        return self.control.stop.error if self.control.stop else None

    def now(self) -> datetime:
        return self.database.clock.now()

    def sleep(self, seconds: float) -> None:
        if self._in_coroutine:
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

        return bridge.greenlet_spawn(self.on_session, save) if self._in_coroutine else self.on_session(save)

    def call(self, hook: Callable[..., Any], *arguments: object) -> Any:
        """Call the job's code, and wait for it if it is async."""
        result = hook(*arguments)
        if result is None or not inspect.isawaitable(result):
            return result
        if not self.spec.is_async:
            return asyncio.run(_awaited(result))
        self._in_coroutine = True
        try:
            return bridge.await_only(result)
        finally:
            self._in_coroutine = False

    def blocking(self, work: Callable[[], T]) -> T:
        """Do work that waits on a synchronous connection."""
        return bridge.off_loop(work) if self.spec.is_async else work()

    def on_session(self, work: Callable[[], T]) -> T:
        """Do work that waits on the session's connection."""
        return work() if self._async_engine or not self.workspace.has_work else self.blocking(work)


async def _awaited(result: Awaitable[T]) -> T:
    return await result
