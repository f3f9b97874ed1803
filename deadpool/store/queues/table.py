"""A table of claimable rows, and the guard on every write that follows a claim."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    ScalarSelect,
    Table,
    Update,
    and_,
    bindparam,
    func,
    literal_column,
    null,
    select,
    update,
)
from sqlalchemy.sql import Executable

from deadpool.grouping import grouped
from deadpool.model.claim import Claim
from deadpool.model.column_types import Clamped, Rare
from deadpool.model.intent import CANCELLED, FAILED, RUNNING, SKIPPED
from deadpool.store.db.transaction import Transaction, shared_id
from deadpool.store.dialects import Dialect
from deadpool.store.dialects.base import Query, Record, skipping_locked

BY_DUE_TIME_AND_ID = itemgetter(5, 0)
"""For rows of `claim_columns`. By position, which is far quicker than by name."""
RARE_STATES = frozenset({RUNNING, FAILED, SKIPPED, CANCELLED})
"""The states that few rows are in. SQLite must be told so, or it may scan the table for them."""
_ONE: ColumnElement[int] = literal_column("1")
"""Constants are spelt out in the claim, where each parameter adds to the time from a commit to the job's start."""


class QueueTable:
    """The ledger or an intent table, as SQL. There is one for each table and dialect, so statements are built once.

    `split_by` is the column by which a claim's rows are shared out: the ledger's job, or an intent's tenant.
    `scope` narrows the table to the rows of the job in the parameter `dp_job`. A table with stages is one
    `QueueTable` for each, and `in_stage` is the condition for its rows.
    """

    def __init__(
        self,
        dialect: Dialect,
        table: Table,
        id: Column[Any],
        *,
        split_by: ColumnElement[Any] | None,
        scope: Sequence[ColumnElement[bool]] = (),
        in_stage: Sequence[ColumnElement[bool]] = (),
        extra_claim_columns: Sequence[ColumnElement[Any]] = (),
        extra_claim_values: Mapping[str, Any] | None = None,
    ) -> None:
        self.dialect, self.table, self.name, self.id = dialect, table, table.name, id
        self.split_by, self.scope, self.extra_claim_columns = split_by, [*scope, *in_stage], extra_claim_columns
        self.in_stage = in_stage
        self.c = c = table.c
        self.due_at = Clamped(c.job_due_at).label("job_due_at")
        self.scheduled_for = Clamped(c.job_scheduled_for).label("job_scheduled_for")
        self.claim_columns: list[ColumnElement[Any]] = [
            *(id, c.job_version, c.job_attempts, c.job_recoveries, self.scheduled_for, self.due_at),
            *extra_claim_columns,
        ]

        self.among_ids = dialect.among_ids(id, "dp_ids")
        self.unchanged = and_(self.among_ids, c.job_version == bindparam("dp_version"))
        """The optimistic lock: these rows, if nobody has changed their state since they were read."""
        self.guard = and_(self.unchanged, c.job_worker == bindparam("dp_token"))
        """The guard: these rows, if this claim still has them. It is what stops a stale worker from committing."""

        # Each UPDATE below also sets whichever columns its parameters name.
        # Our bookkeeping is no edit of the application's, so its `onupdate` columns keep their values.
        self.update_keeping_version = update(table).values(
            {column: column for column in c if column.onupdate is not None}
        )
        self.update_raising_version = self.update_keeping_version.values(job_version=c.job_version + _ONE)
        """An UPDATE of a row's state, which always raises its version."""
        self.state_change_by_id = self.update_raising_version.where(self.among_ids)
        self.state_change_if_unchanged = self.update_raising_version.where(self.unchanged)
        self.guarded_update, self.guarded_state_change = (
            self.update_keeping_version.where(self.guard),
            self.update_raising_version.where(self.guard),
        )
        self.mark_running: Update = self.update_raising_version.values(
            job_state=literal_column(f"'{RUNNING}'"),
            job_attempts=c.job_attempts + _ONE,
            job_finished_at=null(),
            job_due_at=Clamped(c.job_due_at),  # Clamped in the table too, or the ORM could not load the row.
            job_scheduled_for=Clamped(func.coalesce(c.job_scheduled_for, c.job_due_at)),
        ).values(**extra_claim_values or {})
        self.mark_running_if_unchanged = self.mark_running.where(self.unchanged)
        self.statements: dict[object, Any] = {}
        """Further statements for this table, kept by the modules that build them."""

    def lock_first(
        self, transaction: Transaction, query: Query, most: int, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Record]:
        """Lock up to `most` rows of a query whose first column is the id, passing over those that are locked."""
        return self.dialect.lock_rows(transaction.connection, query, self.id, most, parameters or {})

    def lock_versions(self, transaction: Transaction, ids: Sequence[Any]) -> dict[Any, int]:
        """Lock these rows, passing over those that are locked, and return each one's `job_version` by its id."""
        locking = skipping_locked(select(self.id, self.c.job_version).where(self.among_ids), self.id)
        return dict(transaction.execute(locking, {"dp_ids": ids}).all())

    def refuse_shared_ids(self, transaction: Transaction, ids: Sequence[object]) -> None:
        """Raise if one of these ids belongs to several rows, since the ORM could then load or delete the wrong one."""
        shared = select(self.id).where(self.among_ids).group_by(self.id).having(func.count() > 1)
        if found := transaction.execute(shared, {"dp_ids": ids}).scalars().all():
            raise shared_id(self.name, found[:1])


@functools.lru_cache
def returning_claims(update: Update, table: QueueTable) -> Executable:
    return update.returning(*table.claim_columns)


def guard_parameters(claims: Iterable[Claim]) -> list[dict[str, Any]]:
    """One set of the guard's parameters for each version and token: those claims can share a statement."""
    return [
        {"dp_ids": [claim.id for claim in group], "dp_version": version, "dp_token": token}
        for (version, token), group in grouped(claims, attrgetter("version", "token")).items()
    ]


def in_state(columns: Any, *states: str) -> ColumnElement[bool]:
    # Spelt out, not bound, or a partial index could not serve a prepared statement.
    names: list[ColumnElement[str]] = [literal_column(f"'{state}'") for state in states]
    condition: ColumnElement[bool] = columns.job_state.in_(names) if names[1:] else columns.job_state == names[0]
    return Rare(condition) if RARE_STATES.issuperset(states) else condition


def is_claimed(columns: Any) -> ColumnElement[bool]:
    """Rows that some worker has. One that is cancelled while it runs keeps its lease and its slot until it stops."""
    unfinished = columns.job_finished_at.is_(None)
    return and_(in_state(columns, RUNNING, CANCELLED), unfinished, columns.job_lease_until.is_not(None))


def has_started(row: Record) -> bool:
    """Whether this job has started the row. One that has just left another stage has a worker, but no instant."""
    return bool(row.job_attempts or (row.job_worker and row.job_scheduled_for))


def earliest(column: ColumnElement[Any], *conditions: ColumnElement[bool]) -> ScalarSelect[Any]:
    """The earliest time in an indexed column, read from one end of the index."""
    return select(Clamped(column)).where(*conditions).order_by(column).limit(1).scalar_subquery()


def between(column: ColumnElement[Any], since: datetime | None, until: datetime | None) -> list[ColumnElement[bool]]:
    return [*([column >= since] if since else []), *([column <= until] if until else [])]


def count_up_to(rows: Query, cap: int) -> ScalarSelect[int]:
    some: Query = rows.with_only_columns(literal_column("1"), maintain_column_froms=True).limit(cap)
    return select(func.count()).select_from(some.subquery()).scalar_subquery()
