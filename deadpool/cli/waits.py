"""Tells an operator when the work that they have just asked for is not going to start."""

from collections.abc import Collection
from datetime import UTC, datetime

from deadpool.cli.output import complain
from deadpool.frontend.formatting import time_text
from deadpool.frontend.pool_access import PoolAccess
from deadpool.frontend.tenants import tenant_as_typed
from deadpool.model.intent import PENDING
from deadpool.model.spec import Spec
from deadpool.pool import Deadpool

MOST_ROWS_NAMED = 10


def note_why_it_waits(pool: Deadpool, job: str, tenants: Collection[object] = ()) -> None:
    [status] = PoolAccess(PoolAccess(pool).only([job])).statuses(cap=1)
    if status.paused:
        complain(f"{status.name} is paused, so this will wait until it is resumed", "note")
    elif not status.workers:
        complain(f"{status.name} has no live worker, so this will wait", "note")
    for tenant in status.paused_tenants:
        if tenant in tenants:
            complain(f"the tenant {tenant_as_typed(tenant)} is held, so its rows will wait until that ends", "note")


def note_rows_still_put_off(pool: Deadpool, spec: Spec, tenant: object) -> None:
    """Ending a tenant's hold does not end the snooze of the row that began it."""
    for row in pool.occurrences(spec.name, state=PENDING, tenant=tenant, limit=MOST_ROWS_NAMED):
        if row.due_at > max(row.scheduled_for, datetime.now(UTC)):
            until, now = time_text(row.due_at, spec.zone), f"`retry {spec.name} {row.id}` runs it now"
            complain(f"row {row.id} still waits for its own snooze or retry, until {until}; {now}", "note")
