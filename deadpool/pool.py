"""The pool: a set of jobs, a database, and everything that can be asked of them."""

import asyncio
import contextvars
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any, Self, overload

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from deadpool.executor.lifecycle import Lifecycle
from deadpool.executor.maintenance import health
from deadpool.executor.options import Options
from deadpool.executor.reporting.tracing import current_trace_parent
from deadpool.executor.signals import Signals
from deadpool.model.column_types import EARLIEST
from deadpool.model.errors import PolicyError, Refused
from deadpool.model.intent import STATES
from deadpool.model.job import BaseJob
from deadpool.model.listing import ALL_TENANTS, RowFilter, listed_at
from deadpool.model.policies import MOST_AT_ONCE, is_count
from deadpool.model.records import Event, Health, JobStatus, Occurrence, WorkerRecord
from deadpool.model.spec import JobRef, Spec, find_spec, read_specs
from deadpool.rules import intent_times, planning
from deadpool.rules.duplicates import unique_key
from deadpool.rules.planning import NewOccurrence
from deadpool.schedules import Schedule, utc
from deadpool.store import Queue, Sessions, Store

AnySession = Session | scoped_session[Any]
AnyAsyncSession = AsyncSession | async_scoped_session[Any]
log = logging.getLogger("deadpool")


class Deadpool:
    """Runs `jobs` against `database`, a URL or an Engine. Building a pool touches nothing.

    `threads` attempts, and `tasks` async ones, run at once. A worker that has not renewed a row for `lease` is
    taken for dead. It looks for work every `poll`, and on stopping waits `shutdown_timeout` for what is running.
    No work starts until `ready()` is true. `on_event` hears of every outcome. Deadpool creates and upgrades its
    own tables on first use, unless `migrate` is false, and keeps them in `schema`. `run.session` is of the class of
    `sessions`. Wherever a job is named, its instance, class or name will do.
    """

    def __init__(
        self,
        database: str | URL | Engine,
        jobs: Iterable[BaseJob],
        *,
        threads: int = 10,
        tasks: int = 100,
        lease: timedelta = timedelta(seconds=60),
        poll: timedelta = timedelta(seconds=1),
        shutdown_timeout: timedelta = timedelta(seconds=25),
        ready: Callable[[], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        async_engine: AsyncEngine | None = None,
        migrate: bool = True,
        sessions: Sessions | None = None,
        schema: str | None = None,
    ) -> None:
        self._specs = read_specs(jobs)
        self._options = Options(threads, tasks, lease, poll, shutdown_timeout, ready, on_event)
        self._store = self._make_store(
            database,
            patience=self._options.patience,
            threads=threads,
            async_engine=async_engine,
            migrate=migrate,
            sessions=sessions,
            schema=schema,
        )
        isolated = next((spec.name for spec in self._specs.values() if spec.isolation == "process"), None)
        if isolated and not isinstance(sessions, str | None) and not self._store.is_simulated:
            raise PolicyError(
                f'{isolated} has isolation = "process", so its process must import the sessions; '
                'give their name, such as sessions="shop.db:SessionLocal"'
            )
        self._lifecycle = Lifecycle(self._store)
        for warning in self._warnings():
            log.warning("%s", warning)

    def run(self) -> None:
        """Work until SIGINT, SIGTERM or `stop()`, then stop cleanly. A second signal cuts the wait short."""
        self._work(until_drained=False)

    def drain(self) -> None:
        """Work until nothing is due or running here. Work that a limit or a pause holds back is left."""
        with ExitStack() as stack:
            with self._lifecycle.checking_if_stopped() as is_stopped:
                if is_stopped:
                    stack.enter_context(self)
            self._lifecycle.wait(until_drained=True)

    def start(self) -> None:
        """Start working on background threads."""
        self._start()

    def stop(self) -> None:
        """Claim nothing new, wait `shutdown_timeout` for running work, then cancel it and put it back."""
        self._lifecycle.stop()
        self._store.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        loop, starter = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        starting = starter.submit(contextvars.copy_context().run, self._start, loop)
        starter.shutdown(wait=False)

        def stop_if_started() -> None:
            if not starting.cancelled() and starting.exception() is None:
                self.stop()

        try:
            await asyncio.wrap_future(starting)
        except asyncio.CancelledError:  # The start goes on regardless, and `__aexit__` will not be called.
            await asyncio.wait([loop.run_in_executor(None, stop_if_started)], timeout=1)  # It may end later.
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.stop))
        if engine := self._store.async_engine:
            await engine.dispose()  # Its connections belong to this event loop, and the next start may have another.

    @overload
    def submit(
        self, job: JobRef, payload: object = None, *, at: datetime | None = None, session: AnyAsyncSession
    ) -> Awaitable[int]: ...
    @overload
    def submit(
        self, job: JobRef, payload: object = None, *, at: datetime | None = None, session: AnySession | None = None
    ) -> int: ...
    def submit(self, job: JobRef, payload: object = None, *, at: datetime | None = None, session: Any = None) -> Any:
        """Ask for one run at `at`, or after the job's `delay`, and return its id. `payload` is JSON, or the job's type.

        With a `session`, the request commits or rolls back with it. With an `AsyncSession`, await the result.
        """
        return self._submit(job, [payload], at, session, itemgetter(0))

    @overload
    def submit_many(
        self, job: JobRef, payloads: Iterable[object], *, at: datetime | None = None, session: AnyAsyncSession
    ) -> Awaitable[list[int]]: ...

    @overload
    def submit_many(
        self, job: JobRef, payloads: Iterable[object], *, at: datetime | None = None, session: AnySession | None = None
    ) -> list[int]: ...

    def submit_many(
        self, job: JobRef, payloads: Iterable[object], *, at: datetime | None = None, session: Any = None
    ) -> Any:
        """As `submit`, for one run with each payload: all of them or none. Returns their ids, in order."""
        if (
            isinstance(payloads, str | bytes | Mapping)
            or hasattr(payloads, "model_dump")
            or not isinstance(payloads, Iterable)
        ):
            raise Refused(f"payloads is of type {type(payloads).__name__}; use a list, or submit for a single payload")
        return self._submit(job, payloads, at, session, list)

    def trigger(self, job: JobRef, *, scheduled_for: datetime | None = None) -> int:
        """Run the job now, as if for the instant `scheduled_for`, under its usual limits. Returns the id."""
        spec = self._ledger_job(job, "triggered")
        when = None if scheduled_for is None else utc(scheduled_for, "scheduled_for")
        if not spec.takes_no_payload:
            raise Refused(f"{spec.name} needs a payload, and a trigger has none; use submit")
        run = functools.partial(
            NewOccurrence, skip_on_overlap=spec.skip_on_overlap, trace_parent=current_trace_parent()
        )
        return self._store.admin.add(
            self._store.queue(spec), lambda now: [run(spec.name, "trigger", when or now, now)]
        )[0]

    def backfill(self, job: JobRef, start: datetime, end: datetime) -> list[int]:
        """Run the past instants from `start` to `end`, both included, that are not done or queued. Returns the ids."""
        spec, start, end = self._ledger_job(job, "backfilled"), utc(start, "start"), utc(end, "end")
        if not isinstance(spec.repeat, Schedule):
            raise Refused(f"{spec.name} has no schedule, and so no instants to backfill; use trigger")
        if end < start:
            raise Refused(f"the backfill's end, {end}, is before its start, {start}; swap them")
        if start < EARLIEST:
            raise Refused(f"the backfill's start, {start}, is the start of the calendar; give the first day to run")
        schedule = spec.repeat
        if spec.delay is not None:
            self._store.open()
            schedule = planning.in_force(spec, schedule, self._store.plans.first_seen_at(spec.name))
        instants = list(itertools.islice(schedule.between(start - timedelta.resolution, end), MOST_AT_ONCE + 1))
        if len(instants) > MOST_AT_ONCE:
            raise Refused(f"{spec.name} has over {MOST_AT_ONCE:,} instants in that range; backfill it in parts")
        return self._store.admin.backfill(self._store.queue(spec), instants) if instants else []

    def retry(self, job: JobRef, id: object, *, scheduled_for: datetime | None = None) -> None:
        """Give a failed, skipped, cancelled or waiting row another attempt now, with the same id and key.

        A recurring row runs its last failed instant again, or the failed or skipped one at `scheduled_for`, and then
        goes back to the instant that it was waiting for.
        """
        instant = None if scheduled_for is None else utc(scheduled_for, "scheduled_for")
        self._store.admin.retry(self._queue(job), id, instant)

    def retry_failed(
        self, job: JobRef, *, tenant: object = ALL_TENANTS, since: datetime | None = None, until: datetime | None = None
    ) -> int:
        """Retry the failed rows that `occurrences` lists with these filters, and return how many.

        The failed instants of recurring rows are among them only if the job has a `misfire`.
        """
        queue = self._queue(job)
        return self._store.admin.retry_failed(queue, self._filter(queue, None, since, until, tenant))

    def cancel(self, job: JobRef, id: object, *, scheduled_for: datetime | None = None) -> None:
        """Cancel a pending row, or a running one on any worker, which from now on cannot commit.

        If its attempt has locked the row, this waits until the worker has stopped it, and refuses if it commits first.
        In a job with streams it also cancels a failed row, which lets that stream go on.
        With `scheduled_for`, it only dismisses that failed or skipped instant of a recurring row.
        """
        admin, queue = self._store.admin, self._queue(job)
        if scheduled_for is None:
            admin.cancel(queue, id, self._options.patience + min(self._options.poll_seconds, 60))
        else:
            admin.dismiss(queue, id, utc(scheduled_for, "scheduled_for"))

    @overload
    def rerun(self, job: JobRef, id: object, *, session: AnyAsyncSession) -> Awaitable[None]: ...
    @overload
    def rerun(self, job: JobRef, id: object, *, session: AnySession | None = None) -> None: ...
    def rerun(self, job: JobRef, id: object, *, session: Any = None) -> Any:
        """Say that an intent's row needs doing again, with a fresh key. A row that has yet to start runs just once.

        With a `session`, the request commits or rolls back with it. With an `AsyncSession`, await the result.
        """
        spec = self._spec(job)
        if not spec.model or spec.recurrence:
            fix = "use retry or reschedule" if spec.model else "submit it again"
            raise Refused(f"{spec.name} {'has a recurrence' if spec.model else 'is not an IntentJob'}; {fix}")
        return _with_session(session, functools.partial(self._store.admin.rerun, self._store.queue(spec), id))

    def reschedule(self, job: JobRef, id: object, *, at: datetime | None = None) -> None:
        """Move a pending row to `at`; by default to now, or for an intent, to the next instant of its schedule.

        A recurring row that has ended or been cancelled starts again. Under `CatchUp`, one that owes an instant stays
        where it is unless `at` is given.
        """
        queue, when = self._queue(job), None if at is None else utc(at, "at")
        self._store.admin.reschedule(queue, id, when, functools.partial(intent_times.first_instant, queue.spec))

    def pause(self, job: JobRef) -> None:
        """Start nothing more of this job, on any worker. Instants that pass meanwhile are skipped, as a rule."""
        self._store.admin.pause(self._queue(job))

    def resume(self, job: JobRef) -> None:
        """Undo `pause`."""
        self._store.admin.resume(self._queue(job))

    def pause_tenant(self, job: JobRef, tenant: object) -> None:
        """Start no more of this tenant's rows of the job, on any worker. None is the NULL tenant."""
        self._store.admin.pause_tenant(self._queue(job), tenant)

    def resume_tenant(self, job: JobRef, tenant: object) -> None:
        """Undo `pause_tenant`, or end the hold of a `Snooze` early."""
        self._store.admin.resume_tenant(self._queue(job), tenant)

    def status(self) -> list[JobStatus]:
        """How each job stands."""
        return self._store.admin.statuses([self._store.queue(spec) for spec in self._specs.values()])

    def occurrences(
        self,
        job: JobRef | None = None,
        *,
        state: str | None = None,
        limit: int = 100,
        since: datetime | None = None,
        until: datetime | None = None,
        tenant: object = ALL_TENANTS,
        before: Occurrence | None = None,
    ) -> list[Occurrence]:
        """A job's rows, newest first. With no job, the ledger's: those of every job that is not an `IntentJob`.

        The order, `since` and `until` go by a run's `scheduled_for`, and by when an intent finished or else is due.
        With neither `since` nor `until`, the newest run is the one that was added last.
        A `tenant` of None is the NULL tenant. For the next page, give the last row of this one as `before`.
        """
        specs = [spec for spec in self._specs.values() if not spec.model] if job is None else [self._spec(job)]
        if not is_count(limit):
            raise Refused(f"limit is {limit!r}; use a whole number")
        if job is None and tenant is not ALL_TENANTS:
            raise Refused("only an IntentJob has tenants; name the job")
        if before is not None and getattr(before, "job", None) not in [spec.name for spec in specs]:
            found = f"a row of {before.job}" if isinstance(before, Occurrence) else repr(before)
            raise Refused(f"before is {found}; use the last Occurrence of the previous page")
        if not (queues := list(map(self._store.queue, specs))):
            return []
        # Programs written for 0.1 count on finding the run that they have just added first, whatever its instant.
        is_by_id = not specs[0].model and since is None and until is None
        wanted, limit = (
            self._filter(queues[0], state, since, until, tenant)._replace(is_by_id=is_by_id),
            min(limit, 2**31 - 2),
        )
        rows = [row for queue in queues for row in self._store.admin.occurrences(queue, wanted, before, limit)]
        if queues[1:]:
            rows.sort(key=lambda row: row.id if is_by_id else (listed_at(row), row.id), reverse=True)
        return rows[:limit]

    def get(self, job: JobRef, id: object) -> Occurrence:
        """One row, with its attempts. Raises `LookupError` if there is none."""
        return self._store.admin.get(self._queue(job), id)

    def workers(self) -> list[WorkerRecord]:
        """The database's live workers, oldest first, each with its jobs, its release and its problems."""
        self._store.open()
        return self._store.workers.alive()

    def forget(self, name: str) -> int:
        """Delete a removed job's plan, ledger rows and history, and return how many ledger rows there were.

        It is refused for a job of this pool, and for one that a worker had in the last ten minutes.
        """
        name = name.strip() if isinstance(name, str) else self._spec(name).name
        if name in self._specs:
            raise Refused(f"{name} is a job of this pool; remove it from the pool and from every worker first")
        return self._store.admin.forget(name)

    def health(self) -> Health:
        """Whether the database answers, the workers are well, every job with due work has one, and none is late."""
        worker, start_error = self._lifecycle.worker, self._lifecycle.start_error
        problems, warnings = (worker.health.problems(), worker.health.warnings()) if worker else ([], [])
        if start_error:
            problems.append(f"the worker cannot start: {start_error}")
        more_problems, more_warnings = health.in_database(
            self._store, self._specs.values(), worker.id if worker else None
        )
        return Health(not problems and not more_problems, problems + more_problems, warnings + more_warnings)

    def migrate(self) -> None:
        """Create or upgrade Deadpool's own tables. The application's tables are left to its migrations."""
        self._store.schema.migrate()

    def _make_store(self, database: str | URL | Engine, **options: Any) -> Store:
        return Store(database, **options)

    def _warnings(self) -> list[str]:
        """What can be seen without the database, and deserves a look."""
        of_jobs = dict.fromkeys(each for spec in self._specs.values() for each in spec.warnings)
        return [*self._store.driver_warnings(), *of_jobs]

    def _submit(
        self,
        job: JobRef,
        payloads: Iterable[object],
        at: datetime | None,
        session: Any,
        shape: Callable[[list[int]], Any],
    ) -> Any:
        spec, when = self._ledger_job(job, "submitted"), None if at is None else utc(at, "at")
        queue, trace_parent = self._store.queue(spec), current_trace_parent()
        stored = list(map(spec.payloads.to_stored, payloads))
        keys = [None if when else unique_key(spec, each) for each in stored]

        def occurrences_at(now: datetime) -> list[NewOccurrence]:
            due_at = when or now + (spec.delay or timedelta(0))
            return [
                NewOccurrence(spec.name, "submit", due_at, payload=each, trace_parent=trace_parent, unique_key=key)
                for each, key in zip(stored, keys, strict=True)
            ]

        def add(session: Session | None) -> Any:
            if session is None:
                return shape(self._store.admin.add(queue, occurrences_at))
            return shape(self._store.admin.add_within(queue, occurrences_at, session))

        return _with_session(session, add)

    def _spec(self, job: JobRef) -> Spec:
        return find_spec(self._specs, job)

    def _queue(self, job: JobRef) -> Queue:
        return self._store.queue(self._spec(job))

    def _filter(
        self, queue: Queue, state: str | None, since: datetime | None, until: datetime | None, tenant: object
    ) -> RowFilter:
        if state is not None and (state := str(state).strip().lower()) not in STATES:
            raise Refused(f"there is no state {state!r}; use one of {', '.join(STATES)}")
        since, until = (None if at is None else utc(at, name) for name, at in (("since", since), ("until", until)))
        return RowFilter(state, since, until, self._store.admin.read_tenant(queue, tenant))

    def _ledger_job(self, job: JobRef, verb: str) -> Spec:
        spec = self._spec(job)
        if spec.model:
            raise Refused(f"{spec.name} is an IntentJob and cannot be {verb}; insert a row of {spec.model.__name__}")
        return spec

    def _start(self, event_loop: asyncio.AbstractEventLoop | None = None, signals: Signals | None = None) -> None:
        self._lifecycle.start(self._specs.values(), self._options, event_loop, signals or Signals())

    def _work(self, *, until_drained: bool) -> None:
        signals = Signals()
        with signals.handled():
            self._start(signals=signals)
            try:
                self._lifecycle.wait(until_drained=until_drained)
            finally:
                self.stop()


def _with_session(session: Any, work: Callable[[Session | None], Any]) -> Any:
    """The work's result, or for an async session, something to await for it."""
    if isinstance(session, Connection | AsyncConnection | Engine | AsyncEngine | sessionmaker):
        raise Refused(f"session is of type {type(session).__name__}; use the Session whose transaction it is to join")
    session = session() if isinstance(session, async_scoped_session) else session
    return session.run_sync(work) if hasattr(session, "run_sync") else work(session)
