"""Holds on tenants: those of `pause_tenant`, and of a `Snooze` for a whole tenant."""

from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, delete, exists, or_, select, update

from deadpool.model.claim import Claim, Outcome
from deadpool.model.column_types import LATEST
from deadpool.model.text import stored_from_json, stored_to_json
from deadpool.rules.limits import rate_key
from deadpool.store.db.transaction import Transaction
from deadpool.store.schema.tables import Tables

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue


def has_holds(tables: Tables, job: ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(tables.holds.c.job == job).correlate_except(tables.holds)


class Holds:
    """One job's holds, as this process last knew them. Any thread may call it; each change is one atomic operation."""

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self._until: dict[str, datetime] = {}
        self._unwritten: dict[Claim, tuple[str, datetime]] = {}

    def __bool__(self) -> bool:
        return bool(self._until or self._unwritten)

    def covers(self, stored_tenant: object, now: datetime) -> bool:
        key = _key(stored_tenant)
        unwritten = (until for each, until in self._unwritten.copy().values() if each == key)
        return max([self._until.get(key, now), *unwritten]) > now

    def covers_any(self, claims: Sequence[Claim], now: datetime) -> bool:
        return any(self.covers(self._queue.stored_tenant(claim.tenant), now) for claim in claims)

    def first_end(self, now: datetime) -> datetime | None:
        return min((until for until in self._until.copy().values() if now < until < LATEST), default=None)

    def expect(self, outcomes: Sequence[Outcome]) -> None:
        """Honour these outcomes' holds at once, before they are in the database."""
        for each in outcomes:
            if each.holds_tenant and each.due_at:
                self._unwritten[each.claim] = _key(self._queue.stored_tenant(each.claim.tenant)), each.due_at

    def settle(self, written: Sequence[Outcome], lost: Sequence[Outcome]) -> None:
        for each in (*written, *lost) if self._unwritten else ():
            if (hold := self._unwritten.get(each.claim)) and each.holds_tenant and each not in lost:
                self._until[hold[0]] = max(hold[1], self._until.get(hold[0], hold[1]))
            self._unwritten.pop(each.claim, None)

    def refresh(self, transaction: Transaction, *, are_any: bool) -> None:
        self._until = self._read(transaction) if are_any else {}

    def ends(self, transaction: Transaction) -> Callable[[object], datetime | None] | None:
        """What gives the end of a stored tenant's hold, as the database has it now. None if no tenant is held."""
        until = self._read(transaction)
        return (lambda stored_tenant: until.get(_key(stored_tenant))) if until else None

    def stored_tenants(self, transaction: Transaction, most: int) -> list[Any]:
        """The tenants that are held, as JSON has kept them."""
        c = transaction.tables.holds.c
        held = select(c.tenant).where(*self._current(transaction)).order_by(c.tenant).limit(most)
        return list(map(stored_from_json, transaction.execute(held).scalars()))

    def add(self, transaction: Transaction, tenant: object, until: datetime | None) -> None:
        """Hold a tenant until then, or with None until it is resumed. A hold is never shortened."""
        holds, stored = transaction.tables.holds, self._queue.stored_tenant(tenant)
        row = {"job": self._queue.spec.name, "tenant_key": _key(stored), "tenant": stored_to_json(stored)}
        # Replacing a column locks the row, which keeps it from being pruned before the UPDATE.
        transaction.execute(transaction.dialect.upsert(holds, replace=("tenant",)), row | {"expires_at": until})
        is_shorter = holds.c.expires_at < until if until else holds.c.expires_at.is_not(None)
        transaction.execute(update(holds).where(*self._of(transaction, tenant), is_shorter).values(expires_at=until))

    def add_for(self, transaction: Transaction, outcomes: Sequence[Outcome]) -> None:
        holding = sorted((each for each in outcomes if each.holds_tenant), key=lambda each: each.due_at or LATEST)
        longest = {_key(self._queue.stored_tenant(each.claim.tenant)): each for each in holding}
        for _, each in sorted(longest.items()):
            self.add(transaction, each.claim.tenant, each.due_at)

    def remove(self, transaction: Transaction, tenant: object) -> None:
        transaction.execute(delete(transaction.tables.holds).where(*self._of(transaction, tenant)))

    def _read(self, transaction: Transaction) -> dict[str, datetime]:
        c = transaction.tables.holds.c
        found = transaction.execute(select(c.tenant_key, c.expires_at).where(*self._current(transaction)))
        return {key: until or LATEST for key, until in found}

    def _of(self, transaction: Transaction, tenant: object) -> list[ColumnElement[bool]]:
        c = transaction.tables.holds.c
        return [c.job == self._queue.spec.name, c.tenant_key == _key(self._queue.stored_tenant(tenant))]

    def _current(self, transaction: Transaction) -> list[ColumnElement[bool]]:
        c = transaction.tables.holds.c
        return [c.job == self._queue.spec.name, or_(c.expires_at.is_(None), c.expires_at > transaction.clock.now())]


def _key(stored_tenant: object) -> str:
    if isinstance(stored_tenant, float | Decimal):  # A database may give 1 back as 1.0 or 1.00.
        stored_tenant = int(stored_tenant) if stored_tenant % 1 == 0 else float(stored_tenant)
    return rate_key(None if stored_tenant is None else str(stored_tenant))
