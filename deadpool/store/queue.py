"""A table of claimable rows, a claim on one of them, and the guard on every write after the claim."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import Any, cast

from sqlalchemy import (
    Column,
    ColumnElement,
    ScalarSelect,
    Table,
    Update,
    and_,
    bindparam,
    inspect,
    literal_column,
    select,
    type_coerce,
    update,
)
from sqlalchemy.orm import Mapper

from deadpool.model.columns import AsStored, Clamped, is_plain
from deadpool.model.intent import CANCELLED, RUNNING, Intent, key_column, tenant_column
from deadpool.model.spec import Spec
from deadpool.store.dialects import Dialect
from deadpool.store.grouping import grouped
from deadpool.store.link import Record
from deadpool.store.tables import ledger

_claim_numbers = itertools.count(1)


@dataclass(slots=True, eq=False)
class Claim:
    """A row that a worker holds, as the claim left it."""

    job: str
    key: Any
    version: int
    worker: str
    attempt: int
    recoveries: int
    scheduled_for: datetime
    claimed_at: datetime
    origin: str = "intent"
    payload: str | None = None
    checkpoint: str | None = None
    first_started_at: datetime | None = None
    due_at: datetime | None = None
    row: Any = None
    """The application's object, once it is loaded."""
    cancelled: bool = False


def signature(worker: str) -> str:
    """What one claim writes to `job_worker`.

    The name alone would not do: a row that is deleted while it runs may be followed by one with the same key, which
    the same worker claims at the same version.
    """
    return f"{worker}/{next(_claim_numbers)}"


def signer(signed: str) -> str:
    """The worker's own name, which is what stays on a row once its attempt has ended."""
    return signed.partition("/")[0]


def in_state(columns: Any, *states: str) -> ColumnElement[bool]:
    # Spelt out, not bound, or a partial index could not serve a prepared statement.
    names: list[ColumnElement[str]] = [literal_column(f"'{state}'") for state in states]
    return cast(ColumnElement[bool], columns.job_state.in_(names) if names[1:] else columns.job_state == names[0])


def is_held(columns: Any) -> ColumnElement[bool]:
    """Rows that some worker has. One that is cancelled while it runs keeps its lease and its slot until it stops."""
    unfinished = columns.job_finished_at.is_(None)
    return and_(in_state(columns, RUNNING, CANCELLED), unfinished, columns.job_lease_until.is_not(None))


def first(column: ColumnElement[Any], *conditions: ColumnElement[bool]) -> ScalarSelect[Any]:
    """The earliest time in an indexed column, read from one end of the index."""
    return select(Clamped(column)).where(*conditions).order_by(column).limit(1).scalar_subquery()


class Queue:
    """The ledger or an intent table. The ledger is a table like any other, whose tenants are jobs."""

    def __init__(self, model: type[Intent] | None, dialect: Dialect) -> None:
        self.model = model
        self.dialect = dialect
        self.mapper: Mapper[Any] | None = inspect(model, raiseerr=True) if model else None
        self.table = ledger if self.mapper is None else cast(Table, self.mapper.local_table)
        self.tenant_column: Column[Any] | None = ledger.c.job if self.mapper is None else tenant_column(self.mapper)
        self.tenant: ColumnElement[Any] | None = self.tenant_column
        """The tenant as it is stored. A type's conversions need not bring a value back to the one that was read."""
        if self.model and self.tenant_column is not None and not is_plain(self.tenant_column.type):
            self.tenant = type_coerce(self.tenant_column, AsStored())
        self.c = c = self.table.c
        self.key = ledger.c.id if self.mapper is None else key_column(self.mapper)
        self.keys = dialect.among_keys(self.key, "dp_keys")
        self.unchanged = and_(self.keys, c.job_version == bindparam("dp_version"))
        self.guard = and_(self.unchanged, c.job_worker == bindparam("dp_worker"))
        self.due_at = Clamped(c.job_due_at).label("job_due_at")
        self.scheduled_for = Clamped(c.job_scheduled_for).label("job_scheduled_for")
        self.claim_columns: list[ColumnElement[Any]] = [
            *(self.key, c.job_version, c.job_attempts, c.job_recoveries, self.scheduled_for, self.due_at),
            *(() if model else (c.job, c.origin, c.payload, c.checkpoint, c.first_started_at)),
        ]
        # Both set whichever columns their parameters name.
        self.guarded_touch = self.update().where(self.guard)
        self.guarded_change = self.change().where(self.guard)

    def update(self) -> Update:
        """An UPDATE that leaves the application's `onupdate` columns alone: our bookkeeping is no edit of theirs."""
        return update(self.table).values({column: column for column in self.c if column.onupdate is not None})

    def change(self) -> Update:
        """An UPDATE of a row's state, which always raises its version."""
        return self.update().values(job_version=self.c.job_version + 1)

    def claim_from(self, row: Record, job: str, worker: str, now: datetime, *, taking: bool = False) -> Claim:
        """A claim on a row of `claim_columns`, as it stands, or as `taking` it will leave it."""
        key, version, attempts, recoveries, scheduled_for, due_at, *rest = row
        claim = Claim(job, key, version + taking, worker, attempts + taking, recoveries, scheduled_for or due_at, now)
        if self.model is None:
            claim.job, claim.origin, claim.payload, claim.checkpoint, claim.first_started_at = rest[:5]
            claim.due_at = due_at
        elif claim.attempt > 1:
            claim.first_started_at = claim.scheduled_for  # The nearest thing that an intent row has.
        return claim


def queue_of(spec: Spec, dialect: Dialect) -> Queue:
    return _queue(spec.model, dialect)


_queue: Callable[..., Queue] = functools.cache(Queue)


def guard_parameters(claims: Iterable[Claim]) -> list[dict[str, Any]]:
    """One set for each version and worker: those claims can go through the guard in one statement."""
    return [
        {"dp_keys": [claim.key for claim in group], "dp_version": version, "dp_worker": worker}
        for (version, worker), group in grouped(claims, attrgetter("version", "worker")).items()
    ]
