"""`concurrency`, `rate` and `quota` as one mechanism: lock the limit's row, count, claim."""

import functools
import hashlib
import sys
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import bindparam, func, select

from deadpool.model.policies import Rate
from deadpool.model.spec import Spec
from deadpool.store import occupancy, tables
from deadpool.store.dialects import Dialect
from deadpool.store.grouping import grouped
from deadpool.store.link import Link, Query
from deadpool.store.queue import Queue, is_held
from deadpool.store.wants import Want

UNLIMITED = sys.maxsize
WHOLE_JOB = ""
BUCKETS = 100  # Claims close in time share a row, so a window holds this many however busy it is.


class Limits:
    """The room that is left under the limits of some wants. It holds until the transaction ends."""

    def __init__(self, link: Link, queue: Queue, wants: Sequence[Want]) -> None:
        self._link, self._queue = link, queue
        self._slots: dict[str, int] = {}
        self._running: Counter[Any] = Counter()
        self._windows: dict[str, tuple[int, datetime]] = {}
        self._logged: dict[str, dict[str, Any]] = {}
        self._locked: Sequence[str] = ()
        self.taken: Counter[Want] = Counter()
        specs = {want.spec for want in wants if want.spec.limited}
        self.now = link.clock.now()
        if not specs:
            return
        # Counting must be a later statement than locking, to see what the lock's last holder committed.
        names = sorted({name for spec in specs for name in spec.locks})
        self._locked = link.execute(_locks(link.dialect), {"names": names}).scalars().all()
        if queue.tenant is not None and (queue.model is None or any(w.quota and w.quota.at_most for w in wants)):
            self._running.update({row[0]: row[1] for row in link.execute(_held_by_tenant(queue))})
        for spec in specs:
            if spec.concurrency and (slot := spec.locks[-1]) not in self._slots:
                self._slots[slot] = max(0, spec.concurrency.n - self._occupied(spec))
        self._read_windows(wants)

    def slots(self, spec: Spec) -> int:
        """How many more rows, or batches, of this job may run."""
        return self._slots[spec.locks[-1]] if spec.concurrency else UNLIMITED

    def room(self, spec: Spec) -> int:
        """How many rows the job's own limits allow."""
        slots = self.slots(spec)
        return min(UNLIMITED if spec.batched and slots else slots, self._left(spec.rate, WHOLE_JOB))

    def tenant_room(self, want: Want) -> int:
        """How many rows the tenant's quota allows."""
        if want.quota is None:
            return UNLIMITED
        at_most = UNLIMITED if want.quota.at_most is None else want.quota.at_most - self._running[want.tenant]
        return max(0, min(at_most, self._left(want.quota.rate, _tenant_key(want.tenant_name))))

    def take(self, want: Want, rows: int) -> None:
        """Count claimed rows against the want's limits."""
        if want.spec.concurrency and not want.spec.batched:
            self._slots[want.spec.locks[-1]] -= rows
        self._running[want.tenant] += rows
        self.taken[want] += rows
        for key, rate in _rates(want) if rows else ():
            used, oldest = self._windows.get(key, (0, self.now))
            self._windows[key] = (used + rows, oldest)
            self._logged.setdefault(key, self._log_entry(want.spec, key, rate))["claimed"] += rows

    def free_at(self, want: Want) -> datetime | None:
        """When every rate that has no room for this want will have some."""
        full = [(key, rate) for key, rate in _rates(want) if rate.n and not self._left(rate, key)]
        return max((self._windows[key][1] + rate.per for key, rate in full), default=None)

    def log(self) -> None:
        """Write what was taken under a rate, and let other servers know that the limits were used."""
        if self.taken.total():
            self._link.dialect.replicate_locks(self._link.connection, tables.limits.c.name, self._locked)
        if self._logged:
            self._link.execute(_log_claims(self._link.dialect), list(self._logged.values()))

    def _left(self, rate: Rate | None, key: str) -> int:
        return UNLIMITED if rate is None else max(0, rate.n - self._windows.get(key, (0, None))[0])

    def _log_entry(self, spec: Spec, key: str, rate: Rate) -> dict[str, Any]:
        # A bucket takes the time of its latest claim, which can only make the limit stricter.
        bucket = int(self.now.timestamp() * BUCKETS / rate.per.total_seconds())
        times = {"claimed_at": self.now, "expires_at": self.now + rate.per}
        return {"job": spec.name, "tenant": key, "bucket": bucket, "claimed": 0, **times}

    def _read_windows(self, wants: Sequence[Want]) -> None:
        lengths = {key: rate.per for want in wants for key, rate in _rates(want)}
        if lengths:
            self.now = self._link.read_clock()
        for length, keys in grouped(lengths, lengths.__getitem__).items():
            window = {"job": wants[0].spec.name, "tenants": keys, "since": self.now - length}
            for key, used, oldest in self._link.execute(_claims_since(self._link.dialect), window):
                self._windows[key] = (int(used), oldest)

    def _occupied(self, spec: Spec) -> int:
        if spec.shared_key:
            return occupancy.of_key(self._link, self._queue, spec)
        if spec.model:
            return occupancy.of_table(self._link, self._queue.table, spec.batched)
        return self._running[spec.name]


def _rates(want: Want) -> list[tuple[str, Rate]]:
    rates = [(WHOLE_JOB, want.spec.rate)] if want.spec.rate else []
    return [*rates, (_tenant_key(want.tenant_name), want.quota.rate)] if want.quota and want.quota.rate else rates


@functools.lru_cache(maxsize=4096)
def _tenant_key(tenant: str | None) -> str:
    """A short key for a tenant of any type and length, distinct from that of every other, NULL included."""
    return "null" if tenant is None else hashlib.blake2b(tenant.encode(), digest_size=16).hexdigest()


@functools.cache
def _locks(dialect: Dialect) -> Query:
    name = tables.limits.c.name
    return select(name).where(dialect.among(name, "names")).order_by(name).with_for_update()


@functools.cache
def _held_by_tenant(queue: Queue) -> Query:
    assert queue.tenant is not None
    return select(queue.tenant, func.count()).where(is_held(queue.c)).group_by(*queue.dialect.exactly(queue.tenant))


@functools.cache
def _claims_since(dialect: Dialect) -> Query:
    c = tables.claims.c
    recent = (c.job == bindparam("job"), dialect.among(c.tenant, "tenants"), c.claimed_at > bindparam("since"))
    return select(c.tenant, func.sum(c.claimed), func.min(c.claimed_at)).where(*recent).group_by(c.tenant)


@functools.cache
def _log_claims(dialect: Dialect) -> Any:
    return dialect.upsert(tables.claims, replace=("claimed_at", "expires_at"), add=("claimed",))
