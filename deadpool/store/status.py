"""How jobs stand, at a cost that does not grow with their tables."""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, ScalarSelect, bindparam, func, literal_column, select

from deadpool.model.intent import DONE, FAILED, PENDING, RUNNING
from deadpool.model.records import JobStatus
from deadpool.model.spec import Spec
from deadpool.store.database import reads
from deadpool.store.link import Link, Query
from deadpool.store.queue import Queue, first, in_state, queue_of
from deadpool.store.registry import Peer
from deadpool.store.tables import jobs

COUNT_CAP = 100_000


@reads
def statuses(link: Link, specs: Collection[Spec], peers: Sequence[Peer]) -> list[JobStatus]:
    now = link.read_clock()
    plans = {row.name: row for row in link.execute(select(jobs))}
    workers = Counter(job for peer in peers for job in peer.jobs)
    return [_status(link, spec, plans.get(spec.name), workers[spec.name], now) for spec in specs]


@reads
def backlog_by_tenant(link: Link, spec: Spec, limit: int) -> list[tuple[Any, int]]:
    """The tenants with most rows among the job's oldest pending ones."""
    queue = queue_of(spec, link.dialect)
    if queue.model is None or queue.tenant_column is None:
        return []
    pending = select(queue.tenant_column.label("tenant")).where(in_state(queue.c, PENDING))
    oldest = pending.order_by(queue.c.job_due_at).limit(COUNT_CAP).subquery()
    groups = queue.dialect.exactly(oldest.c.tenant)
    counted = select(oldest.c.tenant, func.count()).group_by(*groups).order_by(func.count().desc()).limit(limit)
    return list(link.execute(counted))


def _status(link: Link, spec: Spec, plan: Any, workers: int, now: datetime) -> JobStatus:
    figures = link.execute(_figures(queue_of(spec, link.dialect)), {"dp_job": spec.name}).one()
    pending, running, failed, oldest, last_done = figures
    paused = bool(plan and plan.paused)
    planned = None if plan is None or paused else plan.next_at
    coming = [at for at in (oldest, planned) if at]
    successes = [at for at in (last_done, plan and plan.last_success_at) if at]
    return JobStatus(
        name=spec.name,
        paused=paused,
        next_at=None if paused else planned or oldest,
        pending=pending,
        running=running,
        failed=failed,
        lag=max(now - min(coming, default=now), timedelta(0)),
        last_success_at=max(successes, default=None),
        workers=workers,
    )


@functools.cache
def _figures(queue: Queue) -> Query:
    c = queue.c
    scope = [] if queue.model else [c.job == bindparam("dp_job")]
    # Saying whether a row has finished lets the ledger's partial indexes serve.
    ended = [*scope, c.job_finished_at.is_not(None)]
    last_done = select(c.job_finished_at).where(in_state(c, DONE), *ended).order_by(c.job_finished_at.desc()).limit(1)
    return select(
        _count(queue, in_state(c, PENDING), *scope),
        _count(queue, in_state(c, RUNNING), *scope),
        _count(queue, in_state(c, FAILED), *(scope and ended)),
        first(c.job_due_at, in_state(c, PENDING), *scope),
        last_done.scalar_subquery(),
    )


def _count(queue: Queue, *conditions: ColumnElement[bool]) -> ScalarSelect[int]:
    some: Query = select(literal_column("1")).select_from(queue.table).where(*conditions).limit(COUNT_CAP)
    return select(func.count()).select_from(some.subquery()).scalar_subquery()
