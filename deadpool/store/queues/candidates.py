"""The claim's candidates: the first due rows of each job or tenant, read and locked."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import ColumnElement, Update, bindparam, exists, select

from deadpool.model.column_types import is_plain
from deadpool.model.intent import PENDING
from deadpool.rules.allocation import ClaimRequest
from deadpool.rules.limits import Demand
from deadpool.rules.streams import PARKED_TIMES, due_in_its_turn
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues.table import in_state

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

T = TypeVar("T")
DueRows = Callable[[ColumnElement[Any] | None], Query]
"""Given a value of the table's `split_by`, the query for its due rows."""


def read(
    transaction: Transaction, queue: "Queue", request: ClaimRequest, shares: Mapping[Demand, int], now: datetime
) -> dict[Demand, Sequence[Record]]:
    """Up to its share of rows for each demand."""
    found: dict[Demand, Any] = {demand: [] for demand in shares}
    common = {"dp_now": now, "dp_job": queue.spec.name}
    together = [demand for demand in shares if queue.split_value(demand) is not None] if len(shares) > 1 else []
    if together and (query := _built(_of_many, queue, request)) is not None:
        lists = {"dp_tenants": list(map(queue.split_value, together)), "dp_shares": [shares[each] for each in together]}
        for row in transaction.execute(query, common | lists).all():
            found[together[row[-1] - 1]].append(row)
    else:
        together = []
    for demand in shares.keys() - together:
        value = queue.split_value(demand)
        query = _built(_of_null if value is None else _of_one, queue, request)
        found[demand] = queue.table.lock_first(transaction, query, shares[demand], common | {"dp_split": value})
    return _each_row_once(found) if queue.tenant_column is not None and len(found) > 1 else found


def read_with_heads(
    transaction: Transaction,
    queue: "Queue",
    request: ClaimRequest,
    shares: Mapping[Demand, int],
    heads: Sequence[Record],
    now: datetime,
) -> tuple[dict[Demand, Sequence[Record]], Sequence[Record]]:
    """`read`, with these heads of streams among the due rows. Also returns the heads that it has left parked.

    The UPDATE that claims a row can unpark it too. So they are unparked here only if SQL must judge one of them.
    """
    if not (heads and all(_lacks_only_due_time(queue, request, row) for row in heads)):
        if queue.streams:
            queue.streams.make_due(transaction, heads, now)
        return read(transaction, queue, request, shares, now), ()
    due = read(transaction, queue, request, shares, now) if heads[0].dp_any_row_is_due else {}
    ids_have_order = is_plain(queue.table.id.type)

    def position(row: Record) -> tuple[datetime, Any]:
        return due_in_its_turn(row.job_scheduled_for, row.job_due_at, now), row[0] if ids_have_order else 0

    return {each: sorted([*due.get(each, ()), *heads], key=position)[:share] for each, share in shares.items()}, heads


def due_for(transaction: Transaction, queue: "Queue", demand: Demand, most: int, now: datetime) -> Sequence[Record]:
    """Lock one tenant's first due rows, whether or not the job finds them eligible."""
    value = queue.split_value(demand)
    query = (_of_null if value is None else _of_one)(queue, functools.partial(_due_rows, queue, None, (), True))
    return queue.table.lock_first(
        transaction, query, most, {"dp_now": now, "dp_job": queue.spec.name, "dp_split": value}
    )


def _lacks_only_due_time(queue: "Queue", request: ClaimRequest, head: Record) -> bool:
    """Whether this is a parked row that is known to meet every other condition of `_due_rows`, in the usual order."""
    if request.eligible is not None or request.order or queue.tenant_column is not None:
        return False
    is_parked = head.job_due_at in PARKED_TIMES and head.job_scheduled_for is not None
    return is_parked and not head.dp_is_paused and not head.job_recoveries


def is_paused(queue: "Queue", job: ColumnElement[str]) -> ColumnElement[bool]:
    jobs = queue.database.tables.jobs
    return exists().where(jobs.c.name == job, jobs.c.paused).correlate_except(jobs)


def _each_row_once(found: Mapping[Demand, Sequence[Record]]) -> dict[Demand, Sequence[Record]]:
    """Two tenants are offered the same rows if the database compares them more loosely than the model says."""
    first = {row[0]: demand for demand, rows in reversed(list(found.items())) for row in rows}
    if len(first) == sum(map(len, found.values())):
        return dict(found)
    return {demand: [row for row in rows if first[row[0]] is demand] for demand, rows in found.items()}


def claiming_at_once(queue: "Queue") -> Update | None:
    """The statement that reads and claims the candidates of a table with no `split_by`, if the database has one."""
    table, key = queue.table, (claiming_at_once, queue.spec.batched)
    if key not in table.statements:
        # A row that must run alone needs a decision: one that was tried before in a batch, or else a recovered one.
        runs_alone = "job_attempts" if queue.spec.batched else "job_recoveries"
        due = _due_rows(queue, None, (), True, None)
        table.statements[key] = table.dialect.claim_at_once(due, table.mark_running, table.id, runs_alone)
    return table.statements[key]  # type: ignore[no-any-return]


def _built(build: Callable[["Queue", DueRows], T], queue: "Queue", request: ClaimRequest) -> T:
    eligible = queue.is_scheduled_run if request.only_scheduled else request.eligible
    due_rows = functools.partial(_due_rows, queue, eligible, request.order, request.may_claim_recovered)
    if request.eligible is not None or request.order:  # The job's own SQL may change from one claim to the next.
        return build(queue, due_rows)
    statements, key = queue.table.statements, (build, request.may_claim_recovered, request.only_scheduled)
    if key not in statements:
        statements[key] = build(queue, due_rows)
    return statements[key]  # type: ignore[no-any-return]


def _of_null(queue: "Queue", due_rows: DueRows) -> Query:
    return due_rows(None)


def _of_one(queue: "Queue", due_rows: DueRows) -> Query:
    assert queue.table.split_by is not None
    return due_rows(bindparam("dp_split", type_=queue.table.split_by.type))


def _of_many(queue: "Queue", due_rows: DueRows) -> Query | None:
    assert queue.table.split_by is not None
    return queue.table.dialect.candidates_of_many(due_rows, queue.table.id, queue.table.split_by)


def _due_rows(
    queue: "Queue",
    eligible: Any,
    order: Sequence[Any],
    may_claim_recovered: bool,
    split_value: ColumnElement[Any] | None,
) -> Query:
    """The rows that may be claimed, in order. A new condition on claims goes here, and in `_lacks_only_due_time`."""
    table, dialect, c = queue.table, queue.table.dialect, queue.table.c
    pending = [in_state(c, PENDING)]
    if queue.tenant_column is not None and not order and (on_index := dialect.pending_on_tenant_index(c.job_state)):
        pending, order = on_index, [table.split_by]
    paused = is_paused(queue, queue.job_of(split_value))
    conditions = [*pending, *table.in_stage, c.job_due_at <= bindparam("dp_now"), ~paused]
    if table.split_by is not None and split_value is None:
        conditions.append(table.split_by.is_(None))
    elif table.split_by is not None and split_value is not None:
        conditions += map(operator.eq, dialect.exactly(table.split_by), dialect.exactly(split_value))
    if eligible is not None:
        conditions.append(eligible)
    if not may_claim_recovered:
        conditions.append(c.job_recoveries == 0)
    in_order = (*order, c.job_due_at, *dialect.index_tiebreak(table.table))
    return select(*table.claim_columns).where(*conditions).order_by(*in_order)
