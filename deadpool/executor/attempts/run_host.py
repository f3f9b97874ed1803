"""What a running job can ask of the worker, and how its code is called: directly, or on an event loop."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple, TypeVar

from deadpool.executor.attempts.attempt import Attempt
from deadpool.executor.attempts.uncommitted import Uncommitted
from deadpool.executor.event_loops import run_to_end
from deadpool.model.claim import NOT_LOADED, Claim, Stop
from deadpool.model.errors import ClaimLost, PolicyError
from deadpool.model.intent import check_stage
from deadpool.model.policies import is_stage, require
from deadpool.model.run import Finished, Run
from deadpool.model.text import from_json, to_json
from deadpool.model.validation import require_finished
from deadpool.rules.intent_times import own_schedule
from deadpool.schedules import zone_of
from deadpool.store import Store, Unavailable, WouldConnect, await_only, greenlet_spawn, in_greenlet, off_loop

T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0
RELOAD_AFTER = 0.048
"""The age, in seconds, at which a row that has waited for the event loop is loaded again."""


class SharedLoop(NamedTuple):
    """What one job's attempts have on an event loop that many attempts share."""

    loading: asyncio.Lock
    """They hold this, one at a time, to load stale rows again."""
    threads: Executor
    """For their blocking work. Each job has its own, so that one whose table is locked holds no other up."""


class RunHost:
    """Carries one attempt's `Run`.

    An async job's attempt runs in SQLAlchemy's greenlet, from which synchronous code can await. A threaded job's code
    may turn out to be async too: a hook, or a `perform` behind a plain decorator. That runs on an event loop of the
    attempt's own, where it is free to block.
    """

    def __init__(
        self,
        store: Store,
        lease: timedelta,
        attempt: Attempt,
        uncommitted: Uncommitted | None = None,
        shared: SharedLoop | None = None,
    ) -> None:
        self.store, self.attempt, self._spec, self._lease = store, attempt, attempt.spec, lease
        self.run_session = attempt.session = attempt.queue.session(attempt.claims, self._connect_session)
        self._shared, self._uncommitted, self._thread = shared, uncommitted, threading.get_ident()
        self._async_session: Any = None
        self._in_coroutine = False
        self._own_loop: asyncio.Runner | None = None
        self._began = time.monotonic()
        self._zones: dict[Claim, tzinfo] = {}

    # What the Run asks

    def session(self) -> Any:
        if self._in_coroutine and self._spec.is_async:
            raise RuntimeError(f"run.session would block the event loop; {self._spec.name} must use run.async_session")
        return self.run_session.for_job()

    def async_session(self) -> Any:
        if not (self._spec.is_async or self._in_coroutine):
            raise RuntimeError(f"run.async_session is for an async perform; {self._spec.name} must use run.session")
        self._async_session = self._async_session or self.run_session.for_async_job()
        return self._async_session

    def stop_error(self) -> Exception | None:
        return self.attempt.stop.error if self.attempt.stop else None

    def now(self) -> datetime:
        return self.store.clock.now()

    def sleep(self, seconds: float) -> None:
        if self._in_coroutine and self._spec.is_async:
            raise RuntimeError("run.sleep() would block the event loop; use await asyncio.sleep(), which is cancelled")
        self._sleep(max(0, seconds.total_seconds() if isinstance(seconds, timedelta) else seconds))

    def check_stage(self, stage: object) -> None:
        spec = self._spec
        if spec.model is None or spec.stage is None or spec.recurrence:
            why = (
                "its rows recur" if spec.stage else "it has no stage; set __stage__ on its model, and stage on the job"
            )
            raise PolicyError(f"{spec.name} cannot call next_stage, since {why}")
        require(is_stage(stage), "the next stage", stage, "text, an integer or an enum")
        check_stage(spec.model, stage, "the next stage")

    def checkpoint(self, run: Run, state: object) -> Any:
        if state is not None and self._spec.model:
            raise TypeError("an intent keeps its progress in its own columns; set them, and call run.checkpoint()")
        saved = {} if state is None else {"checkpoint": to_json(state, f"{self._spec.name}'s checkpoint")}

        def save() -> None:
            run.check()
            try:
                # The job may have kept its row locked, and so kept the lease from being renewed.
                self.run_session.checkpoint({"job_lease_until": self.now() + self._lease, **saved}, run.check)
            except ClaimLost:
                self.attempt.interrupt(stop := Stop.claim_lost(), self.store.clock.monotonic())
                raise stop.error from None
            run.state = run.state if state is None else state

        if self._in_coroutine and self._awaits:
            return greenlet_spawn(self.on_session, save)
        self.on_session(save)
        return Finished() if self._in_coroutine else None

    # What the attempt asks

    def new_run(self, claims: Sequence[Claim], *, asks_recurrence: bool = True) -> Run:
        """The run for one row, or for a batch, which takes after its first."""
        claim, spec = claims[0], self._spec
        zone = self.zone_of_row(claim) if spec.recurrence and asks_recurrence else spec.zone
        scheduled_for = claim.scheduled_for.astimezone(zone)
        run: Run = Run(self, claim.id, claim.job, scheduled_for, claim.claimed_at, claim.attempt, claim.trigger)
        # The default failure policy needs no payload, so after a stop a large one is not loaded.
        if (claim.payload or spec.has_typed_payload) and claim.payload != NOT_LOADED:
            run.payload = spec.payloads.from_stored(claim.payload)
        if claim.checkpoint:
            run.state = from_json(claim.checkpoint)
        if claim.tenant is not None and all(each.tenant == claim.tenant for each in claims):
            run.tenant = claim.tenant
        run._recoveries = claim.recoveries
        # An intent does not store when it first started, and its scheduled time is the nearest thing that it has.
        run._first_started_at = claim.first_started_at or (claim.scheduled_for if claim.attempt > 1 else None)
        return run

    def zone_of_row(self, claim: Claim) -> tzinfo:
        """The zone of a recurring row's own schedule. It raises if that is invalid."""
        if claim not in self._zones and (schedule := self.off_shared_loop(lambda: own_schedule(self._spec, claim))):
            self._zones[claim] = zone_of(schedule)
        return self._zones.get(claim, self._spec.zone)

    def call(self, hook: Callable[..., Any], *arguments: object) -> Any:
        """Call the job's code, and wait for it if it is async."""
        if self._async_session and not in_greenlet():
            return self._on_own_loop(lambda: self.call(hook, *arguments))
        result = hook(*arguments)
        if result is None:
            return None
        if not inspect.isawaitable(result):
            return require_finished(result, f"a method of {self._spec.name}")
        return self._await(result) if self._awaits else self._on_own_loop(lambda: self._await(result))

    def load_rows(self, claims: Sequence[Claim]) -> dict[Claim, Exception]:
        """Load rows, and return the errors of those that cannot be read."""
        clock = self.store.clock

        def load() -> tuple[dict[Claim, Exception], float]:
            return self.run_session.load_rows(claims), clock.monotonic()

        unreadable, loaded_at = self.waiting_for_connection(lambda: self.blocking(load))
        now = clock.monotonic()
        if self._shared is None or now - loaded_at < 0.005 or now - claims[0].read_at < RELOAD_AFTER:
            return unreadable
        # The rows have grown old while other attempts had the loop. Loading in turn, they wait for fewer of those.
        await_only(self._shared.loading.acquire())
        try:
            for claim in claims:
                claim.row = None
            return self.waiting_for_connection(lambda: self.blocking(load))[0]
        finally:
            self._shared.loading.release()

    def begin_commit(self) -> None:
        """Take the right to commit, or raise the reason why it is too late."""
        self.attempt.begin_commit(self.store.clock.monotonic() + self.store.longest_commit)

    def blocking(self, work: Callable[[], T]) -> T:
        """Do work that waits on a synchronous connection, without blocking an event loop that others share."""
        return off_loop(work, self._shared.threads if self._shared else None) if self._spec.is_async else work()

    def off_shared_loop(self, work: Callable[[], T]) -> T:
        """Call the job's `recurrence` where it cannot hold other jobs up, unless it needs the loop for a lazy load."""
        if self._shared:
            with suppress(WouldConnect), self.run_session.kept_from_connecting():
                return self.blocking(work)
        return work()

    def on_session(self, work: Callable[[], T]) -> T:
        """Do work that waits on the session's connection."""
        if self.run_session.is_async:
            return work() if in_greenlet() else self._on_own_loop(work)
        return self.blocking(work) if self.run_session.has_work else work()

    def waiting_for_connection(self, connect: Callable[[], T]) -> T:
        """Call a function again while the server refuses it a connection, which keeps what the job has done so far.

        It gives up after a lease, and before the timeout, which would cost the row an attempt.
        """
        timeout = self._spec.timeout.total_seconds() if self._spec.timeout else math.inf
        until, pause = min(time.monotonic() + self._lease.total_seconds(), self._began + 0.9 * timeout), FIRST_PAUSE
        while True:
            try:
                return connect()
            except Unavailable as error:
                if pause == FIRST_PAUSE:
                    self.store.note_outage()
                if not error.could_not_connect or time.monotonic() + pause > until:
                    raise
            self._pause(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def close(self) -> None:
        """Let go of the session, the rows and any event loop of the attempt's own."""
        attempt = self.attempt
        attempt.session = None
        if attempt.stop or not self.run_session.recycle():
            self.on_session(self.run_session.close)
        if attempt.stop and self.run_session.wait_for_backend:  # Or the next attempt could start beside its statement.
            self.blocking(self.run_session.wait_for_backend)
        if self._own_loop:
            self._own_loop.close()
        if not attempt.stop:  # After a stop, the rows may already be those of the failure hooks that follow it.
            for claim in attempt.claims:
                claim.row = None

    @property
    def _awaits(self) -> bool:
        """Whether the job's code is called from SQLAlchemy's greenlet."""
        return self._spec.is_async or self._async_session is not None

    def _connect_session(self, connect: Callable[[], Any]) -> Any:
        if uncommitted := self._uncommitted:
            uncommitted.wait(self.attempt, self._thread, self._pause)
            self._uncommitted = None
        connection = self.waiting_for_connection(connect)
        while self.attempt.queue.is_locked:  # It could only wait, on a connection that other jobs need.
            connection.release()
            while self.attempt.queue.is_locked:
                self._pause(FIRST_PAUSE)
            connection = self.waiting_for_connection(connect)
        self.attempt.note_backend(connection.backend)
        return connection

    def _pause(self, seconds: float) -> None:
        if in_greenlet():
            await_only(asyncio.sleep(seconds))
        else:
            self.attempt.sleep(seconds)
        if self.attempt.stop:
            raise self.attempt.stop.error

    def _sleep(self, seconds: float) -> None:
        self.attempt.sleep(seconds)

    def _await(self, result: Awaitable[T]) -> T:
        self._in_coroutine = True
        try:
            return await_only(result)
        finally:
            self._in_coroutine = False

    def _on_own_loop(self, work: Callable[[], T]) -> T:
        self._own_loop = self._own_loop or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = self._own_loop.get_loop()

        async def cancellable() -> T:
            task = asyncio.current_task()
            assert task is not None
            with self.attempt.waking(lambda: loop.is_closed() or loop.call_soon_threadsafe(task.cancel)):
                return await greenlet_spawn(work)

        return run_to_end(loop, cancellable())
