"""Finding tenants that have due work, at a cost that depends on neither their number nor their backlog."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Integer, bindparam, literal, literal_column, select, true
from sqlalchemy.orm import Session

from deadpool.model.columns import Clamped
from deadpool.model.intent import PENDING
from deadpool.model.spec import Spec
from deadpool.store.database import reads, writes
from deadpool.store.link import Link, Query
from deadpool.store.queue import Queue, in_state

STRIDE = 100


@dataclass(slots=True)
class Stretch:
    """Tenants with due rows: `ahead` on the next stretch of the lap, and `ends` among the oldest and newest rows."""

    ahead: list[Any]
    ends: list[Any]
    passed: int
    """How many tenants the stretch holds, due or not."""
    cursor: Any
    """Where the next stretch starts, or None if this one ends the lap."""


@writes
def walk(link: Link, queue: Queue, cursor: Any) -> Stretch:
    """Hop along the tenant index, from one tenant's first row to the next one's."""
    now = {"dp_now": link.clock.now()}
    oldest = link.execute(_at_end(queue, False), now).scalars().all()
    if len(oldest) < STRIDE:  # These are all the due rows, so a lap would pass only idle tenants.
        return Stretch(list(dict.fromkeys(oldest)), [], 0, None)
    ends = [*link.execute(_at_end(queue, True), now).scalars(), *oldest]
    heads = list(link.execute(_first_of_null(queue)).all()) if cursor is None and _is_nullable(queue) else []
    if link.dialect.arrays:
        hops = list(link.execute(_hops(queue, cursor is None), {"dp_after": cursor}).all())
    else:
        hops = []
        while len(hops) < STRIDE and (hop := link.execute(_hop(queue, cursor is None), {"dp_after": cursor}).first()):
            hops.append(hop)
            cursor = hop[0]
    ahead = [tenant for tenant, due_at in heads + hops if due_at <= now["dp_now"]]
    return Stretch(ahead, list(dict.fromkeys(ends)), len(hops), hops[-1][0] if len(hops) == STRIDE else None)


class Answer(NamedTuple):
    """What the job's `quota` returned, or raised, for one tenant, and the name under which its claims are counted."""

    quota: object
    name: str


@reads
def ask_quotas(link: Link, queue: Queue, spec: Spec, tenants: list[Any]) -> dict[Any, Answer]:
    """The answer for each tenant, except for any whose rows have gone meanwhile."""
    answers = {}
    with Session(link.connection) as session:
        for stored in tenants:
            try:
                for tenant in _as_application_sees(link, queue, stored):
                    # An object's default text holds its address, which differs from worker to worker.
                    nameless = str(tenant) == object.__repr__(tenant)
                    answers[stored] = Answer(spec.job.quota(tenant, session), str(stored if nameless else tenant))
            except Exception as error:
                session.rollback()
                answers[stored] = Answer(error, str(stored))
    return answers


def _as_application_sees(link: Link, queue: Queue, stored: Any) -> Sequence[Any]:
    """The tenant as its column's type converts it, in a list that is empty if it has no pending row."""
    if stored is None or queue.tenant is queue.tenant_column:
        return [stored]
    assert queue.tenant_column is not None
    exactly = queue.dialect.exactly
    same = map(operator.eq, exactly(_tenant(queue)), exactly(literal(stored, _tenant(queue).type)))
    return link.execute(select(queue.tenant_column).where(in_state(queue.c, PENDING), *same).limit(1)).scalars().all()


def _tenant(queue: Queue) -> Any:
    return queue.tenant


def _is_nullable(queue: Queue) -> bool:
    return queue.tenant_column is not None and bool(queue.tenant_column.nullable)


def _first(queue: Queue) -> Query:
    columns = _tenant(queue).label("tenant"), Clamped(queue.c.job_due_at).label("due_at")
    order = _tenant(queue), queue.c.job_due_at
    return select(*columns).where(in_state(queue.c, PENDING)).order_by(*order).limit(literal_column("1", Integer))


@functools.cache
def _first_of_null(queue: Queue) -> Query:
    return _first(queue).where(_tenant(queue).is_(None))


@functools.cache
def _hop(queue: Queue, first: bool) -> Query:
    tenant = _tenant(queue)
    return _first(queue).where(tenant.is_not(None) if first else tenant > bindparam("dp_after"))


@functools.cache
def _hops(queue: Queue, first: bool) -> Query:
    hops = select(_hop(queue, first).subquery()).cte("dp_hops", recursive=True)
    following = _first(queue).where(_tenant(queue) > hops.c.tenant).correlate(hops).lateral()
    return select(hops.union_all(select(following).select_from(hops.join(following, true())))).limit(STRIDE)


@functools.cache
def _at_end(queue: Queue, newest: bool) -> Query:
    due_at = queue.c.job_due_at
    due = select(_tenant(queue)).where(in_state(queue.c, PENDING), due_at <= bindparam("dp_now"))
    return due.order_by(due_at.desc() if newest else due_at).limit(STRIDE)
