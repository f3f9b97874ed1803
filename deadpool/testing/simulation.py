"""The real planner, store and policies, stepped on a virtual clock."""

import asyncio
import math
import tempfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from sqlalchemy import URL, Engine, MetaData, event, make_url
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.orm import Session

from deadpool.executor.worker import Worker
from deadpool.model.job import IntentJob, Job
from deadpool.model.policies import is_span
from deadpool.model.roster import read_specs
from deadpool.model.spec import Spec
from deadpool.pool import Deadpool
from deadpool.schedules import utc
from deadpool.store.engines import is_in_memory, read_url
from deadpool.store.queue import queue_of
from deadpool.store.sessions import OWNER
from deadpool.store.stamping import Stamper
from deadpool.testing.histories import Fault
from deadpool.testing.virtual import Stage, VirtualClock

ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "psycopg", "mysql": "aiomysql", "mariadb": "aiomysql"}
SETTLING = timedelta(minutes=2)
"""Long enough for a crashed worker's lease to run out and be seen so twice."""
MOST_STEPS_IN_AN_INSTANT = 100_000


class Simulation:
    """One worker running `jobs` from `start`, with no threads. Time moves only in `advance`, `outage` and `play`.

    The tables of `metadata` and of the jobs' intents are created. With `raise_errors`, an error that ends a row
    failed, and any `AssertionError`, is raised from the call that ran it.
    """

    def __init__(
        self,
        jobs: Iterable[Job | IntentJob[Any]],
        *,
        start: datetime,
        metadata: MetaData | None = None,
        database: str | URL | Engine = "sqlite://",
        raise_errors: bool = True,
    ) -> None:
        self._clock, self._raise_errors = VirtualClock(utc(start, "start")), raise_errors
        self._errors: list[BaseException] = []
        self._crashes: list[str] = []
        self._cleanup = ExitStack()
        self._event_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._cleanup.callback(self._event_loop.close)
        self.pool = self._build_pool(read_specs(jobs).values(), database)
        """The pool, for asking, steering and seeing. Do not start it."""
        specs = self.pool._specs.values()
        of_intents = (queue_of(spec, self.pool._database.dialect).table.metadata for spec in specs if spec.model)
        for each in filter(None, dict.fromkeys([metadata, *of_intents])):
            each.create_all(self.pool._database.application)
        self._stamper = Stamper(self.pool._schema.open(specs), specs)
        self._stage = self._start_worker()
        self._cleanup.callback(lambda: self._stage.clear())
        self._stage.worker.loop.plan()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def now(self) -> datetime:
        """The virtual time, in UTC."""
        return self._clock.time

    def session(self) -> Session:
        """A new session on the database. The intents that it commits are stamped with the virtual time."""
        session = Session(self.pool._database.application, info={OWNER: self.pool._database})
        event.listen(
            session, "after_commit", lambda _: None if session.in_nested_transaction() else self._stamper.stamp()
        )
        self._cleanup.callback(session.close)
        return session

    def advance(self, span: timedelta) -> None:
        """Let this much time pass, running everything that falls due up to and including its end."""
        end = self.now + _checked(span)
        for turns in self._stage.worker.loop.claimer.turns.values():
            turns.forget()
        while True:
            wait = self._settle()
            if self.now >= end:
                break
            # At least a microsecond, or a wait that rounds down to nothing would never end.
            step = max(timedelta(seconds=min(wait, (end - self.now).total_seconds())), timedelta.resolution)
            self._clock.time = min(self.now + step, end)
        self._stage.worker.heartbeat.step()
        while self._stage.worker.sweeper.sweep():
            pass
        self._raise_first_error()

    def outage(self, span: timedelta) -> None:
        """Stop the worker, let this much time pass, and start a new one, which acts at the next `advance`."""
        stage, holdings = self._stage, self._stage.worker.holdings
        self._stamper.stamp()
        stage.worker.hand_back()
        holdings.cancel_all()
        while stage.run() | holdings.recorder.flush():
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

    def _build_pool(self, specs: Collection[Spec], database: str | URL | Engine) -> Deadpool:
        url = database.url if isinstance(database, Engine) else make_url(database)
        scratch = url.get_backend_name() == "sqlite" and is_in_memory(url)
        if scratch:
            if isinstance(database, Engine):
                raise ValueError("a simulation cannot share an in-memory Engine; leave database out, and use session()")
            # A file all the same, so that each session has a transaction of its own, as it would in production.
            database = f"sqlite:///{self._cleanup.enter_context(tempfile.TemporaryDirectory())}/simulation.db"
        jobs, needs_async = [spec.job for spec in specs], any(spec.is_async for spec in specs)
        pool = Deadpool(database, jobs, async_engine=self._async_engine(read_url(database)) if needs_async else None)
        pool._database.clock = self._clock
        if pool._database.dialect.one_writer:
            pool._database.patience = 0.05  # With no other thread to free a lock, waiting for one is futile.
        for engine in (pool._database.application, pool._database.coordination) if scratch else ():
            event.listen(engine, "connect", _hurry)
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

    def _start_worker(self) -> Stage:
        worker = Worker(self.pool._database, self.pool._specs, self.pool._options)
        worker.setting.reporter.on_error = self._note_error
        return Stage(worker, self._crashes, self._event_loop)

    def _replace_worker(self) -> None:
        self._stage.clear()
        self._stage.worker.heartbeat.leave()
        self._stage = self._start_worker()

    def _settle(self) -> float:
        """Do all that is due at this instant, and return the seconds until more is."""
        changed = True
        for _ in range(MOST_STEPS_IN_AN_INSTANT):
            stage, worker = self._stage, self._stage.worker
            waits = [worker.watchdog.step(), worker.keeper.step()]
            worker.probe(stage.on_loop)
            ran = stage.run()
            if stage.crashed:
                self._replace_worker()
                continue
            ran |= worker.holdings.recorder.flush()
            self._raise_first_error()
            self._stamper.stamp()
            # There is no poll: instead the worker looks whenever anything may have changed.
            if ran or changed:
                worker.loop.look_soon(0)
            changed = False
            waits += [self._step(worker), stage.first_waking(), worker.holdings.outages.next_probe()]
            if not ran and min(waits) > 0:
                return min(waits)
        raise RuntimeError(f"at {self.now}, work keeps falling due at once, so time cannot move on")

    def _step(self, worker: Worker) -> float:
        try:
            wait = worker.step()
        except Exception as error:
            if not self.pool._database.is_contention(error):
                raise
            locked: Exception | None = error
            wait = math.inf
        else:
            locked = worker.loop.claimer.contention
        if locked and self._stage.first_waking() == math.inf:
            raise RuntimeError("the database is locked; commit or close your session before time moves") from locked
        return wait

    def _note_error(self, error: BaseException, final: bool) -> None:
        if self._raise_errors and (final or isinstance(error, AssertionError)):
            self._errors.append(error)

    def _raise_first_error(self) -> None:
        if self._errors:
            error, self._errors = self._errors[0], []
            raise error


def _in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _hurry(connection: Any, _: object) -> None:
    connection.execute("PRAGMA synchronous = OFF")
    connection.execute("PRAGMA busy_timeout = 0")


def _checked(span: timedelta) -> timedelta:
    if not is_span(span):
        raise ValueError(f"the span is {span!r}; use a timedelta that is not negative")
    return span
