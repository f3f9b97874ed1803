"""Step one of a claim: read, and lock, the first due rows of each tenant."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ARRAY, ColumnElement, Integer, bindparam, cast, exists, func, literal_column, select, true

from deadpool.model.intent import OTHER_STATES, PENDING
from deadpool.model.spec import Spec
from deadpool.store.link import Link, Query, Record
from deadpool.store.locking import lock_first, skipping_locked
from deadpool.store.queue import Queue, in_state
from deadpool.store.tables import jobs
from deadpool.store.wants import Want


def read(
    link: Link, queue: Queue, shares: Mapping[Want, int], now: datetime, *, recovered: bool
) -> dict[Want, Sequence[Record]]:
    """Up to its share of rows for each want. Rows that have been recovered are passed over unless `recovered`."""
    found: dict[Want, Any] = {want: [] for want in shares}
    spec = next(iter(shares)).spec
    common = {"dp_now": now, "dp_job": spec.name}
    # What the job's own SQL says may change from one claim to the next.
    custom = spec if spec.hooks & {"eligible", "order"} else None
    in_one_array = link.dialect.arrays and len(shares) > 1 and queue.tenant is queue.tenant_column
    together = [want for want in shares if want.tenant is not None] if in_one_array else []
    if together:
        lists = {"dp_tenants": [want.tenant for want in together], "dp_shares": [shares[want] for want in together]}
        for row in link.execute(_built(_of_many, queue, custom, recovered), common | lists).all():
            found[together[row[-1] - 1]].append(row)
    for want in shares.keys() - together:
        statement = _built(of_none if want.tenant is None else _of_one, queue, custom, recovered)
        found[want] = lock_first(link, queue, statement, shares[want], common | {"dp_tenant": want.tenant})
    return found


Builder = Callable[[Queue, Spec | None, bool], Query]


def _built(build: Builder, queue: Queue, custom: Spec | None, recovered: bool) -> Query:
    return build(queue, custom, recovered) if custom else _cached(build, queue, recovered)


@functools.cache
def _cached(build: Builder, queue: Queue, recovered: bool) -> Query:
    return build(queue, None, recovered)


def of_none(queue: Queue, custom: Spec | None, recovered: bool) -> Query:
    return _due(queue, custom, recovered, None)


def _of_one(queue: Queue, custom: Spec | None, recovered: bool) -> Query:
    assert queue.tenant is not None
    tenant = bindparam("dp_tenant", type_=queue.tenant.type)
    return _due(queue, custom, recovered, tenant)


def _of_many(queue: Queue, custom: Spec | None, recovered: bool) -> Query:
    assert queue.tenant is not None
    lists = cast(bindparam("dp_tenants"), ARRAY(queue.tenant.type)), cast(bindparam("dp_shares"), ARRAY(Integer))
    turns = func.unnest(*lists).table_valued("tenant", "share", with_ordinality="place").render_derived("dp_turns")
    rows = (
        skipping_locked(queue, _due(queue, custom, recovered, turns.c.tenant))
        .limit(turns.c.share)
        .correlate(turns)
        .lateral()
    )
    return select(rows, turns.c.place).select_from(turns.join(rows, true()))


def _due(queue: Queue, custom: Spec | None, recovered: bool, tenant: ColumnElement[Any] | None) -> Query:
    c = queue.c
    order = custom.job.order() if custom else ()
    order = list(order) if isinstance(order, Sequence) else [order]
    job = bindparam("dp_job", type_=jobs.c.name.type) if queue.model else tenant
    paused = exists().where(jobs.c.name == job, jobs.c.paused).correlate_except(jobs)
    pending = [in_state(c, PENDING)]
    if queue.tenant is not None and queue.model and queue.dialect.arrays and not order:
        pending, order = _pending_by_tenant_index(c), [queue.tenant]
    conditions = [*pending, c.job_due_at <= bindparam("dp_now"), ~paused]
    if queue.tenant is not None:
        conditions += _is_tenant(queue, queue.tenant, tenant)
    if custom and "eligible" in custom.hooks:
        conditions.append(custom.job.eligible())
    if not recovered:
        conditions.append(c.job_recoveries == 0)
    order += [c.job_due_at, *queue.table.primary_key] if queue.dialect.indexes_end_in_key else [c.job_due_at]
    return select(*queue.claim_columns).where(*conditions).order_by(*order)


def _pending_by_tenant_index(c: Any) -> list[ColumnElement[bool]]:
    """Hides "pending" from the planner in a subquery, which leaves it only the tenant index (see OTHER_STATES)."""
    pending = select(literal_column(f"'{PENDING}'")).scalar_subquery()
    return [c.job_state == pending, c.job_state.op("NOT IN", is_comparison=True)(literal_column(OTHER_STATES))]


def _is_tenant(queue: Queue, column: ColumnElement[Any], tenant: ColumnElement[Any] | None) -> list[Any]:
    if tenant is None:
        return [column.is_(None)]
    return list(map(operator.eq, queue.dialect.exactly(column), queue.dialect.exactly(tenant)))
