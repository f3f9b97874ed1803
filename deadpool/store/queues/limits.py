"""`concurrency`, `rate` and `quota` as one mechanism: lock the limit's row, count, claim."""

import functools
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    ColumnElement,
    String,
    Table,
    bindparam,
    cast,
    column,
    distinct,
    func,
    inspect,
    or_,
    select,
    table,
)

from deadpool.grouping import grouped
from deadpool.model.policies import Rate
from deadpool.model.spec import Spec
from deadpool.rules.limits import Allowance, Demand, RateUse
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects import Dialect
from deadpool.store.dialects.base import Query
from deadpool.store.queues.table import QueueTable, is_claimed
from deadpool.store.workers import Registered, jobs_served_lately

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

BUCKETS = 100
"""Claims that are close in time share a row, so a rate's period has this many rows however busy it is."""
_CLAIM_COLUMNS = ("job_state", "job_worker", "job_finished_at", "job_lease_until")


def lock(transaction: Transaction, demands: Sequence[Demand]) -> Sequence[str]:
    """Lock the demands' limits until the transaction ends, and return their keys."""
    keys = sorted({key for demand in demands for key in demand.spec.limit_keys})
    return (
        transaction.execute(_locking(transaction.dialect, transaction.tables.limits), {"names": keys}).scalars().all()
        if keys
        else []
    )


def count(transaction: Transaction, queue: "Queue", demands: Sequence[Demand]) -> Allowance:
    """Count what is running and what has been claimed.

    Counting must be a later statement than locking, to see what the lock's last holder committed.
    """
    now = transaction.clock.now()
    specs = {demand.spec.limit_keys[-1]: demand.spec for demand in demands if demand.spec.concurrency}
    by_job = queue.count_running(transaction, list(specs.values())) if specs else {}
    by_limit_key = {
        key: by_job.get(spec.name, 0) + _others_under_key(transaction, queue, spec) for key, spec in specs.items()
    }
    has_at_most = any(demand.quota and demand.quota.at_most for demand in demands)
    by_tenant = running_by_split(transaction, queue.table) if has_at_most else {}
    periods = {key: rate.per for demand in demands for key, rate in demand.rates()}
    if periods:
        now = transaction.read_clock()
    rate_use = {}
    for period, keys in grouped(periods, periods.__getitem__).items():
        parameters = {"job": queue.spec.name, "rate_keys": keys, "since": now - period}
        for key, claims, oldest in transaction.execute(
            _claims_since(transaction.dialect, transaction.tables.rate_buckets), parameters
        ):
            rate_use[key] = RateUse(int(claims), oldest)
    return Allowance(now, by_limit_key, by_tenant, rate_use)


def note_claimed(transaction: Transaction, allowance: Allowance, locked: Sequence[str]) -> None:
    """Add what was claimed to its rates' buckets, and let other servers know that the limits were used."""
    if locked and allowance.claimed:
        transaction.dialect.replicate_locks(transaction.connection, transaction.tables.limits.c.name, locked)
    buckets: dict[str, dict[str, Any]] = {}
    for demand, claimed in allowance.claimed.items():
        for key, rate in demand.rates():
            buckets.setdefault(key, _empty_bucket(demand.spec, key, rate, allowance.now))["claimed"] += claimed
    if buckets:
        transaction.dialect.upsert_many(
            transaction.connection,
            transaction.tables.rate_buckets,
            list(buckets.values()),
            replace=("claimed_at", "expires_at"),
            add=("claimed",),
        )


def running_by_split(transaction: Transaction, queue_table: QueueTable) -> dict[Any, int]:
    """How many rows are claimed, for each of the ledger's jobs or of an intent table's tenants."""
    return {value: rows for value, rows in transaction.execute(_running_by_split(queue_table))}  # noqa: C416


def count_claimed(transaction: Transaction, source: Any, batched: bool, *conditions: ColumnElement[bool]) -> int:
    """How many of a table's rows, or batches, are claimed. Each batch under a limit has a token of its own."""
    units = func.count(distinct(source.c.job_worker)) if batched else func.count()
    return int(transaction.execute(select(units).where(is_claimed(source.c), *conditions)).scalar_one())


def _others_under_key(transaction: Transaction, queue: "Queue", spec: Spec) -> int:
    """Count for the other jobs that name this one's shared key, also those whose class this worker does not have."""
    if not spec.shared_key:
        return 0
    jobs, ledger = transaction.tables.jobs, transaction.tables.ledger
    others = transaction.execute(
        select(jobs).where(jobs.c.limit_key == spec.shared_key, jobs.c.name != spec.name)
    ).all()
    served, now, running = jobs_served_lately(transaction) if others else set(), transaction.clock.now(), 0
    # Nobody recovers the rows of a job that has been removed, so they count only while their leases last.
    for registered, alike in grouped(
        others, lambda each: Registered(*(getattr(each, name) for name in Registered._fields))
    ).items():
        schema, name, stage_column, stage = registered
        names = {each.name for each in alike}
        if name is None:
            live = or_(ledger.c.job.in_(names & served), ledger.c.job_lease_until >= now)
            running += count_claimed(transaction, ledger, False, ledger.c.job.in_(names), live)
        # A renamed intent job has left its row in deadpool_jobs, which names the same table as its successor's.
        elif registered != queue.registered_table(transaction) and _exists(transaction, schema, name):
            other = table(name, *(column(each, ledger.c[each].type) for each in _CLAIM_COLUMNS), schema=schema)
            leased = [] if names & served else [other.c.job_lease_until >= now]
            leased += [cast(column(stage_column), String) == stage] if stage_column else []
            batched = next((each for each in alike if each.name in served), alike[0]).batched
            running += count_claimed(transaction, other, batched, *leased)
    return running


def _exists(transaction: Transaction, schema: str | None, name: str) -> bool:
    return inspect(transaction.connection).has_table(name, schema)


def _empty_bucket(spec: Spec, key: str, rate: Rate, now: datetime) -> dict[str, Any]:
    # A bucket takes the time of its latest claim, which can only make the limit stricter.
    number = int(now.timestamp() * BUCKETS / rate.per.total_seconds())
    times = {"claimed_at": now, "expires_at": now + rate.per}
    return {"job": spec.name, "tenant": key, "bucket": number, "claimed": 0, **times}


@functools.cache
def _locking(dialect: Dialect, limits: Table) -> Query:
    name = limits.c.name
    return select(name).where(dialect.among(name, "names")).order_by(name).with_for_update()


@functools.cache
def _running_by_split(queue_table: QueueTable) -> Query:
    split_by = queue_table.split_by
    assert split_by is not None
    return (
        select(split_by, func.count())
        .where(is_claimed(queue_table.c), *queue_table.in_stage)
        .group_by(*queue_table.dialect.exactly(split_by))
    )


@functools.cache
def _claims_since(dialect: Dialect, rate_buckets: Table) -> Query:
    c = rate_buckets.c
    recent = (c.job == bindparam("job"), dialect.among(c.tenant, "rate_keys"), c.claimed_at > bindparam("since"))
    return select(c.tenant, func.sum(c.claimed), func.min(c.claimed_at)).where(*recent).group_by(c.tenant)
