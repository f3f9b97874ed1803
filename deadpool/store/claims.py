"""The claim, for ledger rows and intent rows alike."""

import functools
import itertools
import operator
from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Integer, Update, any_, bindparam, exists, func, select

from deadpool.model.columns import Clamped, is_plain
from deadpool.model.intent import RUNNING, SKIPPED
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.store import candidates, dealing
from deadpool.store.database import Database, reads, writes
from deadpool.store.limits import Limits
from deadpool.store.link import Link, Query, Record
from deadpool.store.locking import lock_first, skipping_locked
from deadpool.store.lookup import refuse_shared_keys
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, Queue, guard_parameters
from deadpool.store.wants import Haul, Request, Want

_DUE_AND_KEY = operator.itemgetter(5, 0)


class RaceLost(Exception):
    """Another worker changed a candidate first. With the row locks that we take, this should never be seen."""


def claim(database: Database, request: Request) -> Haul:
    """Take what the limits allow, and note on each want how it fared."""
    spec = request.wants[0].spec
    plain = not (spec.limited or spec.places_rows or spec.hooks & {"eligible", "order"})
    queue = request.queue
    # One statement cannot be rolled back, so there it must be certain that a key names one row.
    unique = queue.table not in database.unenforced_keys
    at_once = plain and unique and database.dialect.arrays and queue.tenant is None and is_plain(queue.key.type)
    return (at_once and _in_one_statement(database, request)) or _in_steps(database, request, unique)


@reads
def _in_one_statement(link: Link, request: Request) -> Haul | None:
    """Where there is nothing to decide between reading and updating. None if there was, or if no row is due."""
    queue, (want,), now = request.queue, request.wants, link.clock.now()
    values = {"dp_job": want.spec.name, "dp_now": now, "dp_most": request.rows}
    values |= {"job_worker": request.worker, "job_lease_until": now + request.lease}
    rows = link.execute(_reading_and_taking(queue, want.spec.batched), values).all()
    claims = [queue.claim_from(row, want.spec.name, request.worker, now) for row in sorted(rows, key=_DUE_AND_KEY)]
    want.more = len(claims) == request.rows
    return Haul([claims] if want.spec.batched else [[claim] for claim in claims]) if claims else None


@writes
def _in_steps(link: Link, request: Request, keys_are_unique: bool) -> Haul:
    haul, queue = Haul(), request.queue
    limits = Limits(link, queue, request.wants)
    shares = dealing.deal(request, limits)
    found = candidates.read(link, queue, shares, limits.now, recovered=request.recovered) if shares else {}
    offers = {want: _offers(request, want, rows, limits.now, haul) for want, rows in found.items()}
    haul.calls = dealing.choose(request, limits, offers)
    if haul.calls and not keys_are_unique:
        refuse_shared_keys(link, queue, [claim.key for call in haul.calls for claim in call])
    _take(link, request, haul.calls, limits.now)
    exhausted = {want for want, share in shares.items() if limits.taken[want] == len(found[want]) < share}
    dealing.note_results(request, limits, shares, exhausted)
    limits.log()
    haul.skipped = [] if queue.model else _turn_away(link, request, limits)
    return haul


def _offers(request: Request, want: Want, rows: Sequence[Record], now: datetime, haul: Haul) -> list[Claim]:
    """The claims that these candidates would become, leaving out those that have no first instant yet."""
    if "eligible" in want.spec.hooks:
        rows = list({row[0]: row for row in rows}.values())  # A condition that joins a table can repeat a row.
    if want.spec.places_rows and (new := [row.job_due_at for row in rows if row.job_scheduled_for is None]):
        haul.unplaced_since = min([*new, haul.unplaced_since or now])
        rows = [row for row in rows if row.job_scheduled_for]
    return [request.queue.claim_from(row, want.spec.name, request.worker, now, taking=True) for row in rows]


def _take(link: Link, request: Request, calls: list[list[Claim]], now: datetime) -> None:
    queue = request.queue
    values = {"job_lease_until": now + request.lease} | ({} if queue.model else {"dp_now": now})
    for guard in guard_parameters(itertools.chain.from_iterable(calls)):
        taking = {"dp_keys": guard["dp_keys"], "dp_version": guard["dp_version"] - 1, "job_worker": guard["dp_worker"]}
        if link.execute(_taking_unchanged(queue), values | taking).rowcount != len(taking["dp_keys"]):
            raise RaceLost("a row changed between being read and being claimed")


def _turn_away(link: Link, request: Request, limits: Limits) -> list[Outcome]:
    """Skip the occurrences that will not wait and for which no slot is left."""
    wants = {want.spec.name: want for want in request.wants if want.spec.skips_overlap}
    if not wants:
        return []
    queue, skipped = request.queue, []
    for row in lock_first(link, queue, _impatient(queue), MOST_AT_ONCE, {"dp_jobs": list(wants)}):
        if limits.slots(wants[row.job].spec):
            limits.take(wants[row.job], 1)  # It only lacks a thread, and holds its place against later ones.
        else:
            skipped.append(Outcome(queue.claim_from(row, row.job, request.worker, limits.now), SKIPPED, "overlap"))
    if skipped:
        values = {"job_state": SKIPPED, "reason": "overlap", "impatient": False, "job_finished_at": limits.now}
        link.execute(queue.change().where(queue.keys), values | {"dp_keys": [each.claim.key for each in skipped]})
    return skipped


@functools.cache
def _reading_and_taking(queue: Queue, batched: bool) -> Update:
    # Not knowing the limit, the planner favours the plan that starts fastest, however stale its statistics.
    most = select(bindparam("dp_most", type_=Integer)).scalar_subquery()
    first = skipping_locked(queue, candidates.of_none(queue, None, True).limit(most))
    # The outer limit keeps the estimated cost below that at which the server would compile the query.
    due = select(first.subquery()).limit(MOST_AT_ONCE).cte("dp_due")
    runs_alone = exists().where((due.c.job_attempts if batched else due.c.job_recoveries) > 0)
    # As an array, the keys are read once. With IN, the planner may run the subquery again and take more than `most`.
    keys = func.array(select(due.c[0]).scalar_subquery())
    return _taking(queue).where(queue.key == any_(keys), ~runs_alone).returning(*queue.claim_columns)


@functools.cache
def _taking_unchanged(queue: Queue) -> Update:
    return _taking(queue).where(queue.unchanged)


def _taking(queue: Queue) -> Update:
    c, now = queue.c, bindparam("dp_now", type_=queue.c.job_due_at.type)
    statement = (
        queue.change()
        .values(job_state=RUNNING, job_attempts=c.job_attempts + 1, job_finished_at=None)
        # Clamped in the table too, or the ORM could not load the row.
        .values(
            job_due_at=Clamped(c.job_due_at),
            job_scheduled_for=Clamped(func.coalesce(c.job_scheduled_for, c.job_due_at)),
        )
    )
    if queue.model:
        return statement
    return statement.values(impatient=False, started_at=now, first_started_at=func.coalesce(c.first_started_at, now))


@functools.cache
def _impatient(queue: Queue) -> Query:
    statement = select(*queue.claim_columns).where(queue.c.impatient, queue.dialect.among(queue.c.job, "dp_jobs"))
    return statement.order_by(queue.c.job_due_at, queue.key)
