"""The real planner, store and policies, stepped on a virtual clock."""

import asyncio
import functools
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from sqlalchemy import URL, Connection, Engine, MetaData, event, make_url
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.orm import Session

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.inbox import Inbox, PollRequested
from deadpool.executor.options import Options
from deadpool.executor.reporting.events import Events
from deadpool.executor.reporting.tracing import Tracer
from deadpool.executor.runners.runner import Runners
from deadpool.executor.worker import Worker
from deadpool.model.claim import Outcome
from deadpool.model.intent import FAILED
from deadpool.model.job import BaseJob
from deadpool.model.policies import is_span
from deadpool.model.spec import Spec, read_specs
from deadpool.pool import Deadpool
from deadpool.schedules import utc
from deadpool.store import Busy, Clock, IntentQueue, Sessions, Store, Unavailable, is_in_memory, read_url
from deadpool.testing.histories import Fault
from deadpool.testing.virtual_clock import NewIntents, VirtualClock
from deadpool.testing.virtual_runner import NoThreads, VirtualProcess, VirtualRunner

ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "psycopg", "mysql": "aiomysql", "mariadb": "aiomysql"}
SETTLING = timedelta(minutes=2)
"""Long enough for a crashed worker's lease to run out and be seen so twice."""
MOST_STEPS_IN_AN_INSTANT = 100_000


class Simulation:
    """One worker running `jobs` from `start`, with no threads. Time moves only in `advance`, `outage` and `play`.

    The tables of `metadata` and of the jobs' intents are created. With `raise_errors`, an error that ends a row
    failed, and any `AssertionError`, is raised from the call that ran it. Given a Connection, it runs inside that
    connection's transaction, and commits nothing. `sessions` and `schema` are as for a pool.
    """

    def __init__(
        self,
        jobs: Iterable[BaseJob],
        *,
        start: datetime,
        metadata: MetaData | None = None,
        database: str | URL | Engine | Connection = "sqlite://",
        raise_errors: bool = True,
        sessions: Sessions | None = None,
        schema: str | None = None,
    ) -> None:
        self._clock, self._raise_errors = VirtualClock(utc(start, "start")), raise_errors
        self._errors: list[BaseException] = []
        self._crashes: list[str] = []
        self._cleanup = ExitStack()
        self._event_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._cleanup.callback(self._event_loop.close)
        self.pool = self._build_pool(read_specs(jobs).values(), database, sessions, schema)
        """The pool, for asking, steering and seeing. Do not start it."""
        self._is_joined = isinstance(database, Connection)
        self._store = store = self.pool._store
        self._queues = [store.queue(spec) for spec in self.pool._specs.values()]
        of_intents = (queue.table.table.metadata for queue in self._queues if isinstance(queue, IntentQueue))
        store.create_tables(filter(None, dict.fromkeys([metadata, *of_intents])))
        store.schema.open(self._queues)
        self._new_intents = NewIntents(store, self._queues)
        self._start_worker()
        self._cleanup.callback(lambda: self._process.end(self._worker.tracker))
        self._worker.dispatcher.plan_only()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def now(self) -> datetime:
        """The virtual time, in UTC."""
        return self._clock.time

    def session(self) -> Session:
        """A new session on the database. The intents that it commits fall due at the virtual time."""
        session = self._store.session()

        @event.listens_for(session, "after_commit")
        def move_new_intents(_: Session) -> None:
            if not session.in_nested_transaction():
                self._new_intents.move_to_virtual_time()

        self._cleanup.callback(session.close)
        return session

    def advance(self, span: timedelta) -> None:
        """Let this much time pass, running everything that falls due up to and including its end."""
        end = self.now + _checked(span)
        for rotation in self._worker.dispatcher.claimer.rotations.values():
            rotation.forget_quotas()
        self._worker.dispatcher.sweep_all_streams()
        self._new_intents.move_to_virtual_time()  # With their real due times, new rows could count as overdue.
        while True:
            self._worker.deadlines.step()
            wait = self._settle()
            if self.now >= end:
                break
            # At least a microsecond, or a wait that rounds down to nothing would never end.
            step = max(timedelta(seconds=min(wait, (end - self.now).total_seconds())), timedelta.resolution)
            self._clock.time = min(self.now + step, end)
        self._worker.heartbeat.step()
        while self._worker.pruner.prune_a_batch():
            pass
        self._raise_first_error()

    def outage(self, span: timedelta) -> None:
        """Stop the worker, let this much time pass, and start a new one, which acts at the next `advance`."""
        self._new_intents.move_to_virtual_time()
        self._worker.runners.release_waiting()
        self._worker.tracker.interrupt_for_shutdown()
        while self._run_attempts() | self._worker.tracker.recorder.flush():
            pass
        self._clock.time += _checked(span)
        self._replace_worker()
        self._raise_first_error()

    def crash_next(self, when: Literal["before", "after"] = "after") -> None:
        """Have the worker die just before the next `perform`, or after it but before it commits. Another takes over."""
        if when not in ("before", "after"):
            raise ValueError(f'when is {when!r}; use "before" or "after"')
        self._crashes.append(when)

    def play(self, faults: Iterable[Fault]) -> None:
        """Go through a history from `faults()`, then let time pass until what it interrupted has been recovered."""
        for method, argument in faults:
            getattr(self, method)(argument)
        for _ in range(len(self._crashes) + 1):
            self.advance(SETTLING)
        self._crashes.clear()
        self.advance(SETTLING)

    def _build_pool(
        self,
        specs: Collection[Spec],
        database: str | URL | Engine | Connection,
        sessions: Sessions | None,
        schema: str | None,
    ) -> Deadpool:
        jobs = [spec.job for spec in specs]
        if isinstance(database, Connection):
            pool = _SimulatedPool(self._clock, database, jobs, sessions=sessions, schema=schema)
            self._cleanup.callback(pool.stop)
            return pool
        url = database.url if isinstance(database, Engine) else make_url(database)
        scratch = url.get_backend_name() == "sqlite" and is_in_memory(url)
        if scratch:
            if isinstance(database, Engine):
                raise ValueError("a simulation cannot share an in-memory Engine; leave database out, and use session()")
            # A file all the same, so that each session has a transaction of its own, as it would in production.
            database = f"sqlite:///{self._cleanup.enter_context(tempfile.TemporaryDirectory())}/simulation.db"
        async_engine = self._async_engine(read_url(database)) if any(spec.is_async for spec in specs) else None
        pool = _SimulatedPool(self._clock, database, jobs, async_engine=async_engine, sessions=sessions, schema=schema)
        if scratch:
            for engine in pool._store.engines():
                event.listen(engine, "connect", _never_wait)
        self._cleanup.callback(pool.stop)
        return pool

    def _async_engine(self, url: URL) -> AsyncEngine | None:
        if _in_event_loop():
            raise RuntimeError("a Simulation runs async jobs on an event loop of its own; make the test a plain def")
        with suppress(ImportError):
            backend = url.get_backend_name()
            engine = create_async_engine(url.set(drivername=f"{backend}+{ASYNC_DRIVERS[backend]}"))
            self._cleanup.callback(lambda: self._event_loop.run(engine.dispose()))
            return engine
        return None

    def _start_worker(self) -> None:
        store, options = self._store, self.pool._options
        self._process = process = VirtualProcess(
            self._event_loop, self._crashes, self._note_error, self._clock, self._is_joined
        )

        def make_runners(tracker: AttemptTracker, inbox: Inbox, tracer: Tracer) -> Runners:
            sizes = options.threads, options.tasks
            self._runners = [VirtualRunner(size, store, options, tracker, inbox, tracer, process) for size in sizes]
            return Runners(*self._runners)

        make_events = functools.partial(_RaisingEvents, note=self._note_error)
        self._worker = Worker(store, self._queues, options, make_events, make_runners, NoThreads())

    def _replace_worker(self) -> None:
        self._process.end(self._worker.tracker)
        self._worker.heartbeat.leave()
        self._start_worker()

    def _run_attempts(self) -> bool:
        """Resume the jobs whose sleep is over, and start those that are waiting. Returns whether anything ran."""
        ran = self._process.wake_sleepers(self.now)
        for runner in self._runners:
            ran |= runner.start_waiting()
        return ran

    def _settle(self) -> float:
        """Do all that is due at this instant, and return the seconds until more is."""
        changed = True
        for _ in range(MOST_STEPS_IN_AN_INSTANT):
            worker = self._worker
            waits = [worker.watchdog.step(), worker.renewer.step()]
            worker.prober.step()
            ran = self._run_attempts()
            if self._process.crashed:
                self._replace_worker()
                continue
            ran |= worker.tracker.recorder.flush()
            self._raise_first_error()
            self._new_intents.move_to_virtual_time()
            # No timer makes the worker poll. Instead it does so whenever anything may have changed.
            if ran or changed:
                worker.inbox.send(PollRequested())
            waits += [self._dispatch(), self._process.until_first_waking(self.now), worker.prober.until_next_step()]
            changed = worker.inbox.has_messages  # The dispatcher itself has skipped, recovered or scheduled rows.
            has_hooks_to_run = any(runner.can_start_failure_hooks for runner in self._runners)
            if not (ran or has_hooks_to_run or changed) and min(waits) > 0:
                return min(waits)
        raise RuntimeError(f"at {self.now}, work keeps falling due at once, so time cannot move on")

    def _dispatch(self) -> float:
        dispatcher = self._worker.dispatcher
        try:
            wait, busy = dispatcher.step(), dispatcher.bulkheads.passing_error
        except Busy as error:
            wait, busy = math.inf, error
        if isinstance(busy, Unavailable):
            raise busy
        if busy and not self._process.sleepers:
            raise RuntimeError("the database is locked; commit or close your session before time moves") from busy
        return wait

    def _note_error(self, error: BaseException, *, ended_its_row: bool = False) -> None:
        if self._raise_errors and (ended_its_row or isinstance(error, AssertionError)):
            self._errors.append(error)

    def _raise_first_error(self) -> None:
        if self._errors:
            error, self._errors = self._errors[0], []
            raise error


class _SimulatedPool(Deadpool):
    def __init__(self, clock: Clock, database: Any, jobs: Iterable[BaseJob], **options: Any) -> None:
        self._clock = clock
        super().__init__(database, jobs, **options)

    def _make_store(self, database: Any, **options: Any) -> Store:
        url = make_url(database.engine.url if isinstance(database, Engine | Connection) else database)
        if url.get_backend_name() == "sqlite":  # With no other thread to free the write lock, waiting for it is futile.
            options["patience"] = 0.05
        return Store(database, simulated_clock=self._clock, **options)


class _RaisingEvents(Events):
    """Also shows the simulation each error, so that it can raise those that a test should hear of."""

    def __init__(self, clock: Clock, options: Options, inbox: Inbox, note: Callable[..., None]) -> None:
        super().__init__(clock, options, inbox)
        self._note = note

    def outcomes(self, spec: Spec, written: Sequence[Outcome], lost: Sequence[Outcome] = ()) -> None:
        for each in written:
            if each.exception:
                self._note(each.exception, ended_its_row=each.state == FAILED)
        super().outcomes(spec, written, lost)

    def trouble(self, what: str, error: BaseException, job: str | None = None) -> None:
        self._note(error)
        super().trouble(what, error, job)


def _in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _never_wait(connection: Any, _: object) -> None:
    connection.execute("PRAGMA synchronous = OFF")
    connection.execute("PRAGMA busy_timeout = 0")


def _checked(span: timedelta) -> timedelta:
    if not is_span(span):
        raise ValueError(f"the span is {span!r}; use a timedelta that is not negative")
    return span
