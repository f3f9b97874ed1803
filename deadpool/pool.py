"""The pool: a set of jobs, a database, and everything that can be asked of them."""

import asyncio
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from sqlalchemy import URL, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from deadpool.executor import health, timetable, verdicts
from deadpool.executor.launch import Launch, Launcher
from deadpool.executor.setting import Options
from deadpool.executor.signals import Signals
from deadpool.model.columns import EARLIEST
from deadpool.model.errors import Refused
from deadpool.model.intent import STATES
from deadpool.model.job import IntentJob, Job
from deadpool.model.policies import MOST_AT_ONCE, is_count
from deadpool.model.records import Event, Health, JobStatus, Occurrence
from deadpool.model.roster import JobRef, find_spec, read_specs
from deadpool.model.spec import Spec
from deadpool.model.text import to_json
from deadpool.schedules import Schedule, utc
from deadpool.store import asking, hints, lookup, plans, reading, registry, status, steering
from deadpool.store.database import Database
from deadpool.store.schema import Schema

log = logging.getLogger("deadpool")
P = ParamSpec("P")
T = TypeVar("T")


class Deadpool:
    """Runs `jobs` against `database`, a URL or an Engine. Building a pool touches nothing.

    `threads` attempts, and `tasks` async ones, run at once. A worker that has not renewed a row for `lease` is
    taken for dead. It looks for work every `poll`, and on stopping waits `shutdown_timeout` for what is running.
    No work starts until `ready()` is true. `on_event` hears of every outcome. Deadpool creates and upgrades its
    own tables on first use, unless `migrate` is false. Wherever a job is named, its instance, class or name will do.
    """

    def __init__(
        self,
        database: str | URL | Engine,
        jobs: Iterable[Job | IntentJob[Any]],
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
    ) -> None:
        self._specs = read_specs(jobs)
        self._options = Options(threads, tasks, lease, poll, shutdown_timeout, ready, [on_event] if on_event else [])
        self._database = Database(database, patience=self._options.patience, threads=threads, async_engine=async_engine)
        self._schema = Schema(self._database, migrate=migrate)
        self._launcher = Launcher()
        for warning in self._warnings():
            log.warning("%s", warning)

    def run(self) -> None:
        """Work until SIGINT, SIGTERM or `stop()`, then stop cleanly. A second signal cuts the wait short."""
        self._work(until_drained=False)

    def drain(self) -> None:
        """Work until nothing is due or running here. Work that a limit or a pause holds back is left."""
        if launch := self._launcher.running:
            launch.wait(until_drained=True)
        else:
            with self:
                self.drain()

    def start(self) -> None:
        """Start working on background threads."""
        self._start()

    def stop(self) -> None:
        """Claim nothing new, wait `shutdown_timeout` for running work, then cancel it and put it back."""
        self._launcher.stop()
        self._database.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self._start, asyncio.get_running_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.stop)
        if engine := self._database.async_engine:
            await engine.dispose()  # Its connections belong to this event loop, and the next start may have another.

    @overload
    def submit(
        self, job: JobRef, payload: object = None, *, at: datetime | None = None, session: AsyncSession
    ) -> Awaitable[int]: ...
    @overload
    def submit(
        self, job: JobRef, payload: object = None, *, at: datetime | None = None, session: Session | None = None
    ) -> int: ...
    def submit(self, job: JobRef, payload: object = None, *, at: datetime | None = None, session: Any = None) -> Any:
        """Ask for one run, with a JSON `payload`, at `at` or after the job's `delay`. Returns its id.

        With a `session`, the request commits or rolls back with it. With an `AsyncSession`, await the result.
        """
        spec = self._ledger_job(job, "submitted")
        text, when = to_json(payload, f"the payload for {spec.name}"), None if at is None else utc(at, "at")

        def row(now: datetime) -> dict[str, Any]:
            return plans.new_row(spec.name, "submit", when or now + (spec.delay or timedelta(0)), payload=text)

        if session is None:
            return self._change(spec, asking.add, row)
        add = functools.partial(asking.add_within, self._database, self._schema, spec, row)
        return session.run_sync(add) if hasattr(session, "run_sync") else add(session)

    def trigger(self, job: JobRef, *, scheduled_for: datetime | None = None) -> int:
        """Run the job now, as if for the instant `scheduled_for`, under its usual limits. Returns the id."""
        spec = self._ledger_job(job, "triggered")
        when = None if scheduled_for is None else utc(scheduled_for, "scheduled_for")

        def row(now: datetime) -> dict[str, Any]:
            return plans.new_row(spec.name, "trigger", when or now, job_due_at=now, impatient=spec.skips_overlap)

        return self._change(spec, asking.add, row)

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
            schedule = timetable.in_force(spec, schedule, plans.first_seen_at(self._schema.open(), spec.name))
        instants = list(itertools.islice(schedule.between(start - timedelta.resolution, end), MOST_AT_ONCE + 1))
        if len(instants) > MOST_AT_ONCE:
            raise Refused(f"{spec.name} has over {MOST_AT_ONCE:,} instants in that range; backfill it in parts")
        return self._change(spec, asking.backfill, spec.name, instants) if instants else []

    def retry(self, job: JobRef, id: object) -> None:
        """Give a failed, skipped, cancelled or waiting row another attempt now, with the same id and key."""
        self._steer(self._spec(job), steering.retry, id)

    def retry_failed(self, job: JobRef) -> int:
        """Retry all of the job's failed rows. Returns how many there were."""
        spec = self._spec(job)
        return self._change(spec, steering.retry_failed, spec)

    def cancel(self, job: JobRef, id: object) -> None:
        """Cancel a pending row, or a running one on any worker, which from now on cannot commit."""
        self._steer(self._spec(job), steering.cancel, id)

    def reschedule(self, job: JobRef, id: object, *, at: datetime | None = None) -> None:
        """Move a pending row to `at`; by default to now, or for an intent, to the next instant of its schedule."""
        spec, when = self._spec(job), None if at is None else utc(at, "at")
        place = functools.partial(verdicts.placed, spec)
        self._steer(spec, functools.partial(steering.reschedule, at=when, place=place), id)

    def pause(self, job: JobRef) -> None:
        """Start nothing more of this job, on any worker. Instants that pass meanwhile are not run."""
        spec = self._spec(job)
        self._change(spec, steering.set_paused, spec.name, True)

    def resume(self, job: JobRef) -> None:
        """Undo `pause`."""
        spec = self._spec(job)
        self._change(spec, steering.resume, spec)

    def status(self) -> list[JobStatus]:
        """How each job stands."""
        database = self._schema.open(self._specs.values())
        return status.statuses(database, self._specs.values(), registry.peers(database))

    def occurrences(
        self,
        job: JobRef | None = None,
        *,
        state: str | None = None,
        limit: int = 100,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Occurrence]:
        """A job's rows, newest first. With no job, the ledger's: those of every job that is not an `IntentJob`."""
        specs = [spec for spec in self._specs.values() if not spec.model] if job is None else [self._spec(job)]
        if state is not None and (state := str(state).strip().lower()) not in STATES:
            raise Refused(f"there is no state {state!r}; use one of {', '.join(STATES)}")
        if not is_count(limit):
            raise Refused(f"limit is {limit!r}; use a whole number")
        span = since and utc(since, "since"), until and utc(until, "until")
        return (
            reading.occurrences(self._schema.open(specs), specs, state, *span, min(limit, 2**31 - 1)) if specs else []
        )

    def get(self, job: JobRef, id: object) -> Occurrence:
        """One row, with its attempts. Raises `LookupError` if there is none."""
        spec = self._spec(job)
        database = self._schema.open([spec])
        return reading.get(database, spec, lookup.read_id(database, spec, id))

    def health(self) -> Health:
        """Whether the database answers, the workers are well, and every job with overdue work has one."""
        problems = health.problems(self._schema, self._specs.values(), self._launcher.running)
        return Health(not problems, problems)

    def migrate(self) -> None:
        """Create or upgrade Deadpool's own tables. The application's tables are left to its migrations."""
        self._schema.migrate()

    def _warnings(self) -> list[str]:
        """What can be seen without the database, and deserves a look."""
        return [*self._database.driver_warnings(), *(each for spec in self._specs.values() for each in spec.warnings)]

    def _spec(self, job: JobRef) -> Spec:
        return find_spec(self._specs, job)

    def _ledger_job(self, job: JobRef, verb: str) -> Spec:
        spec = self._spec(job)
        if spec.model:
            raise Refused(f"{spec.name} is an IntentJob and cannot be {verb}; insert a row of {spec.model.__name__}")
        return spec

    def _change(self, spec: Spec, work: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        result = work(self._schema.open([spec]), *args, **kwargs)
        hints.announce(self._database, spec)
        return result

    def _steer(self, spec: Spec, work: Callable[[Database, Spec, lookup.RowId], None], id: object) -> None:
        with steering.refused_if_locked(self._database, spec, id):
            self._change(spec, work, spec, lookup.read_id(self._schema.open([spec]), spec, id))

    def _start(self, event_loop: asyncio.AbstractEventLoop | None = None) -> Launch:
        return self._launcher.start(self._schema, self._specs, self._options, event_loop)

    def _work(self, *, until_drained: bool) -> None:
        signals = Signals()
        with signals.handled():
            launch = self._start()
            signals.direct_at(launch)
            try:
                launch.wait(until_drained=until_drained)
            finally:
                self.stop()
