"""Finds the tenants that have due rows, at a cost that depends on neither their number nor their backlog."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Integer, bindparam, literal, literal_column, select

from deadpool.model.column_types import Clamped
from deadpool.model.intent import PENDING
from deadpool.store.db.session_classes import BoundSession, SessionClasses
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query
from deadpool.store.queues.holds import has_holds
from deadpool.store.queues.table import QueueTable, in_state
from deadpool.store.schema.tables import Tables

if TYPE_CHECKING:
    from deadpool.store.queues.intents import IntentQueue

TENANTS_PER_PAGE = 100
ASKING_IN_ONE_READ = 0.05
"""The seconds after which the next call of `quota` gets a read of its own."""


class TenantPage(NamedTuple):
    """One page of the tenants that have pending rows, in the tenant index's order."""

    due: list[Any]
    """Those of the page that have a due row."""
    oldest_and_newest: list[Any]
    """The tenants of the table's oldest and newest due rows, whatever page they are on."""
    size: int
    """How many tenants the page has, due or not."""
    next_after: Any
    """The tenant after which the next page starts, or None if this page is the last."""


class QuotaAnswer(NamedTuple):
    """What the job's `quota` returned, or raised, for one tenant, and the name under which its claims are counted."""

    quota: object
    tenant_name: str | None


def next_page(transaction: Transaction, queue: "IntentQueue", after: Any) -> TenantPage:
    table, now = queue.table, transaction.clock.now()
    assert table.split_by is not None and queue.tenant_column is not None
    parameters = {"dp_now": now, "dp_job": queue.spec.name}
    found = transaction.execute(_tenants_of_due_rows(table, transaction.tables, False), parameters).all()
    oldest = [tenant for tenant, _ in found]
    if found:
        queue.holds.refresh(transaction, are_any=found[0][1])
    if len(oldest) < TENANTS_PER_PAGE:  # These are all the due rows, so the pages would add only idle tenants.
        return TenantPage(list(dict.fromkeys(oldest)), [], 0, None)
    newest = transaction.execute(_tenants_of_due_rows(table, transaction.tables, True), parameters).scalars().all()
    first_rows = _first_pending_row(table)
    of_null = []
    if after is None and queue.tenant_column.nullable:
        of_null = list(transaction.execute(first_rows.where(table.split_by.is_(None))))
    page = table.dialect.next_tenants(transaction.connection, first_rows, table.split_by, after, TENANTS_PER_PAGE)
    due = [tenant for tenant, due_at in of_null + page if due_at <= now]
    next_after = page[-1][0] if len(page) == TENANTS_PER_PAGE else None
    return TenantPage(due, list(dict.fromkeys([*newest, *oldest])), len(page), next_after)


def ask_quotas(queue: "IntentQueue", stored_tenants: list[Any], quota: Callable[..., object]) -> dict[Any, QuotaAnswer]:
    answers, unasked = {}, deque(stored_tenants)

    def ask_some(transaction: Transaction) -> None:
        connection, options = transaction.connection, transaction.connection.get_execution_options()
        # A read is kept short, since many slow answers together would pass for a connection that has hung.
        until = transaction.clock.monotonic() + ASKING_IN_ONE_READ
        while unasked and transaction.clock.monotonic() < until:
            stored = unasked.popleft()
            with SessionClasses.plain(BoundSession) as session:
                session.bind = connection
                try:
                    for tenant in _as_the_application_sees(transaction, queue, stored):
                        answers[stored] = QuotaAnswer(quota(tenant, session), _name(tenant, stored))
                except Exception as error:
                    answers[stored] = QuotaAnswer(error, None)
            if connection.invalidated or connection.in_transaction() or connection.get_execution_options() != options:
                return  # The next tenant must not inherit what this call has left on the connection.

    while unasked:
        queue.database.read(ask_some)
    return answers


def _name(tenant: object, stored: object) -> str | None:
    if stored is None:
        return None
    # An object's default text holds its address, which differs from worker to worker.
    return str(stored if str(tenant) == object.__repr__(tenant) else tenant)


def _as_the_application_sees(transaction: Transaction, queue: "IntentQueue", stored: Any) -> Sequence[Any]:
    """The tenant as its column's type converts it, in a list that is empty if it has no pending row."""
    table, column = queue.table, queue.tenant_column
    assert table.split_by is not None and column is not None
    if stored is None or table.split_by is column:
        return [stored]
    exactly = table.dialect.exactly
    same = map(operator.eq, exactly(table.split_by), exactly(literal(stored, table.split_by.type)))
    return (
        transaction.execute(select(column).where(in_state(table.c, PENDING), *table.in_stage, *same).limit(1))
        .scalars()
        .all()
    )


@functools.cache
def _first_pending_row(table: QueueTable) -> Query:
    assert table.split_by is not None
    rows = select(table.split_by.label("tenant"), Clamped(table.c.job_due_at).label("due_at"))
    rows = rows.where(in_state(table.c, PENDING), *table.in_stage).order_by(table.split_by, table.c.job_due_at)
    return rows.limit(literal_column("1", Integer))


@functools.cache
def _tenants_of_due_rows(table: QueueTable, tables: Tables, newest_first: bool) -> Query:
    """Each comes with whether the job has any holds."""
    assert table.split_by is not None
    due_at = table.c.job_due_at
    due = select(table.split_by, has_holds(tables, bindparam("dp_job"))).where(
        in_state(table.c, PENDING), *table.in_stage, due_at <= bindparam("dp_now")
    )
    return due.order_by(due_at.desc() if newest_first else due_at).limit(TENANTS_PER_PAGE)
