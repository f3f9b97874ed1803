"""How jobs stand, at a cost that does not grow with their tables."""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, ScalarSelect, func, select

from deadpool.model.intent import DONE, FAILED, PENDING, RUNNING
from deadpool.model.listing import RowFilter
from deadpool.model.records import JobStatus, WorkerRecord
from deadpool.rules.deadlines import Overdue
from deadpool.rules.planning import Plan
from deadpool.rules.streams import PARKED_TIMES
from deadpool.store.admin import latest_attempts, overdue, tenants
from deadpool.store.admin.instants import listing as instant_listing
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import QueueTable, count_up_to, earliest, in_state

COUNT_CAP = 100_000


def statuses(
    transaction: Transaction, queues: Collection[Queue], alive: Sequence[WorkerRecord], cap: int
) -> list[JobStatus]:
    now, recent = transaction.read_clock(), latest_attempts.among_recent(transaction)
    plans = {row.name: row for row in transaction.execute(select(transaction.tables.jobs))}
    workers, found = Counter(job for worker in alive for job in worker.jobs), []
    for queue in queues:
        name = queue.spec.name
        status = _status(transaction, queue, plans.get(name), workers[name], now, cap)
        found.append(replace(status, condition=_condition(transaction, queue, status, recent.get(name))))
    return found


def overdue_now(transaction: Transaction, queue: Queue) -> Overdue:
    jobs = transaction.tables.jobs
    plan = _as_plan(transaction.execute(select(jobs).where(jobs.c.name == queue.spec.name)).first())
    now = transaction.read_clock()
    return overdue.find(transaction, queue, plan, overdue.backlog(transaction, queue, plan, now), now)


def backlog_by_tenant(
    transaction: Transaction, queue: Queue, limit: int, offset: int, among: int
) -> list[tuple[Any, int]]:
    if queue.tenant_column is None:
        return []
    c = queue.table.c
    pending = select(queue.tenant_column.label("tenant")).where(in_state(c, PENDING), *queue.table.in_stage)
    oldest = pending.order_by(c.job_due_at).limit(among).subquery()
    counted = select(oldest.c.tenant, func.count()).group_by(*transaction.dialect.exactly(oldest.c.tenant))
    return list(transaction.execute(counted.order_by(func.count().desc(), oldest.c.tenant).limit(limit).offset(offset)))


def _status(transaction: Transaction, queue: Queue, plan: Any, workers: int, now: datetime, cap: int) -> JobStatus:
    backlog = overdue.backlog(transaction, queue, _as_plan(plan), now, only_counts=True)
    figures = _figures(queue.table, cap, pending_cap=0 if backlog else cap)  # A backlog has been counted already.
    pending, running, failed, oldest, last_done = transaction.execute(figures, {"dp_job": queue.spec.name}).one()
    if queue.spec.recurrence:
        records = count_up_to(instant_listing.failed(queue, RowFilter()), cap - failed)
        failed += transaction.execute(select(records)).scalar()
    oldest = None if oldest in PARKED_TIMES else oldest
    paused = bool(plan and plan.paused)
    planned = None if plan is None or paused else plan.next_at
    coming = [at for at in (oldest, planned) if at]
    successes = [at for at in (last_done, plan and plan.last_success_at) if at]
    return JobStatus(
        name=queue.spec.name,
        paused=paused,
        next_at=None if paused else planned or oldest,
        pending=min(backlog.number, cap) if backlog else pending,
        running=running,
        failed=failed,
        lag=max(now - min(coming, default=now), timedelta(0)),
        last_success_at=max(successes, default=None),
        workers=workers,
        overdue=min(overdue.find(transaction, queue, _as_plan(plan), backlog, now).number, cap),
        paused_tenants=tenants.held(transaction, queue),
    )


def _condition(transaction: Transaction, queue: Queue, status: JobStatus, recent: latest_attempts.Ended | None) -> str:
    if status.paused:
        return "paused"
    if status.overdue:
        return "overdue"
    if not status.workers:
        return "no_worker"
    return "failing" if latest_attempts.is_failing(transaction, queue, recent, status.last_success_at) else "ok"


def _as_plan(job: Any) -> Plan | None:
    return job and Plan(*(getattr(job, name) for name in Plan._fields))


@functools.cache
def _figures(table: QueueTable, cap: int, pending_cap: int) -> Query:
    c, scope = table.c, table.scope
    # Saying whether a row has finished lets the ledger's partial indexes serve.
    ended = [*scope, c.job_finished_at.is_not(None)]
    last_done = select(c.job_finished_at).where(in_state(c, DONE), *ended).order_by(c.job_finished_at.desc()).limit(1)
    return select(
        # In the index's order, or PostgreSQL would scan the table for a long backlog, through every finished row.
        count_up_to(select(table.id).where(in_state(c, PENDING), *scope).order_by(c.job_due_at), pending_cap),
        _count(table, cap, in_state(c, RUNNING), *scope),
        _count(table, cap, in_state(c, FAILED), *(ended if scope else [])),
        earliest(c.job_due_at, in_state(c, PENDING), *scope),
        last_done.scalar_subquery(),
    )


def _count(table: QueueTable, cap: int, *conditions: ColumnElement[bool]) -> ScalarSelect[int]:
    return count_up_to(select(table.id).where(*conditions), cap)
