"""What the front ends need of a pool beyond its public calls."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any

from deadpool.frontend.parsing import read_time
from deadpool.model.errors import Refused
from deadpool.model.intent import PENDING
from deadpool.model.listing import ALL_TENANTS, Page, RowFilter
from deadpool.model.records import Event, JobStatus, NextUp, Occurrence
from deadpool.model.spec import Spec
from deadpool.pool import Deadpool
from deadpool.store import COUNT_CAP, JobThroughput

LONGEST_TRAIL = 20
"""How many pages back "Newer" can step. After that it goes to the first."""


class PoolAccess:
    """The front ends' one way to a pool's private names."""

    def __init__(self, pool: Deadpool) -> None:
        self._pool, self._store = pool, pool._store
        self.specs, self.spec, self.work = pool._specs, pool._spec, pool._work
        self.address = str(self._store)

    def only(self, jobs: Iterable[str]) -> Deadpool:
        """A pool of these jobs alone. The original can still submit any job, and stops the worker that this starts."""
        narrowed = copy.copy(self._pool)
        narrowed._specs = {spec.name: spec for spec in map(self.spec, jobs)}
        return narrowed

    def set_threads(self, threads: int) -> None:
        self._pool._options = replace(self._pool._options, threads=threads)

    def listen(self, listener: Callable[[Event], object]) -> None:
        self._pool._options.meters.append(listener)

    def abandoned(self) -> int:
        worker = self._pool._lifecycle.worker
        return len(worker.tracker.abandoned) if worker else 0

    def dropped_events(self) -> int:
        worker = self._pool._lifecycle.worker
        return worker.events.queue.dropped if worker else 0

    def statuses(self, cap: int = COUNT_CAP) -> list[JobStatus]:
        """`pool.status()`, with counts that stop at `cap`."""
        return self._store.admin.statuses(list(map(self._store.queue, self.specs.values())), cap)

    def has_tenants(self, spec: Spec) -> bool:
        return self._store.queue(spec).tenant_column is not None

    def held_tenants(self, spec: Spec) -> tuple[Any, ...]:
        return self._store.admin.held_tenants(self._store.queue(spec)) if self.has_tenants(spec) else ()

    def backlog_by_tenant(
        self, spec: Spec, limit: int, offset: int = 0, among: int = COUNT_CAP
    ) -> list[tuple[Any, int]]:
        return self._store.admin.backlog_by_tenant(self._store.queue(spec), limit, offset, among)

    def latest_ended(self, spec: Spec, limit: int) -> list[Occurrence]:
        return self._store.admin.latest_ended(self._store.queue(spec), limit)

    def read_filter(
        self,
        spec: Spec,
        *,
        state: str | None = None,
        since: str | None = None,
        until: str | None = None,
        tenant: object = ALL_TENANTS,
    ) -> RowFilter:
        """A filter as it was typed. A blank state or time was not given."""
        start = read_time(since, spec.zone) if since and since.strip() else None
        end = read_time(until, spec.zone, end=True) if until and until.strip() else None
        if start and end and end < start:
            raise Refused(f"since is {since!r}, which is after until, {until!r}; swap them")
        return self._pool._filter(self._store.queue(spec), (state or "").strip() or None, start, end, tenant)

    def page(
        self, spec: Spec, wanted: RowFilter, *, before: str | None = None, limit: int = 50, with_newer: bool = True
    ) -> Page:
        """One page of `occurrences`, at a bounded cost. `before` is another page's `older` or `newer`."""
        # A list can only be read from newer to older, so a cursor also holds those of the pages that led to it.
        trail = before.split(".") if before else []
        page = self._store.admin.page(self._store.queue(spec), wanted, trail[-1] if trail else None, limit)
        if not with_newer:
            return page
        older = page.older and ".".join([*trail[-LONGEST_TRAIL:], page.older])
        return page._replace(older=older, newer=".".join(trail[:-1]) if trail else None)

    def count_failed(self, spec: Spec, wanted: RowFilter) -> int:
        """How many rows `retry_failed` would take, up to `COUNT_CAP`."""
        return self._store.admin.count_failed(self._store.queue(spec), wanted)

    def retry_failed(self, spec: Spec, wanted: RowFilter) -> int:
        return self._store.admin.retry_failed(self._store.queue(spec), wanted)

    def next_up(self, spec: Spec) -> NextUp | None:
        return self._store.admin.next_up(self._store.queue(spec))

    def ids_with_dead_worker(self, spec: Spec) -> set[Any]:
        """The ids of the running rows whose worker has died."""
        return self._store.admin.ids_with_dead_worker(self._store.queue(spec))

    def early_instant(self, spec: Spec, row: Occurrence) -> datetime | None:
        """The instant that a recurring row is waiting for, if a retry would do nothing but run that one early."""
        if not spec.recurrence or row.state != PENDING or row.attempt:
            return None
        return self._store.admin.early_instant(self._store.queue(spec), row.id)

    def throughput(self) -> dict[str, JobThroughput]:
        self._store.open()
        return self._store.throughput.of_jobs(list(self.specs))

    def upgrade_sql(self, from_revision: int) -> str:
        return self._store.schema.upgrade_sql(from_revision)

    # Each of these raises if a worker would refuse to start, returns warnings, and changes nothing.

    def check_own_tables(self) -> list[str]:
        return (
            []
            if self._store.schema.is_current()
            else ["the deadpool_* tables will be created or upgraded on first use"]
        )

    def check_setup(self) -> list[str]:
        store = self._store
        return [*self._pool._warnings(), *store.server_warnings(), *store.check_engines(self.specs.values())]

    def check_intent_table(self, spec: Spec) -> list[str]:
        return self._store.schema.check_table(self._store.queue(spec))
