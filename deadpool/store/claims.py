"""The claim, for ledger rows and intent rows alike."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sqlalchemy import Integer, Update, any_, bindparam, exists, func, select

from deadpool.model.intent import RUNNING, SKIPPED
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.store import candidates
from deadpool.store.database import Database, Link, Query, Record, reads, writes
from deadpool.store.limits import Limits, Want
from deadpool.store.locking import lock_first, skipping_locked
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, Queue, by_owner

_DUE_AND_KEY = operator.itemgetter(5, 0)
_batch_numbers = itertools.count(1)


class RaceLost(Exception):
    """Another worker changed a candidate first. With the row locks that we take, this should never be seen."""


@dataclass(slots=True)
class Request:
    """What a worker could start: up to `rows` rows, in up to `calls` batches, for wants in order of their turn."""

    queue: Queue
    wants: Sequence[Want]
    rows: int
    calls: int
    worker: str
    lease: timedelta
    recovered: bool
    """Whether the worker can take one recovered row."""


@dataclass(slots=True)
class Haul:
    """The result of a claim. Each item of `calls` is a row, or the rows of a batch."""

    calls: list[list[Claim]] = field(default_factory=list)
    skipped: list[Outcome] = field(default_factory=list)
    unplaced_since: datetime | None = None
    """The due time of the oldest candidate that is new and needs its first instant."""


def claim(database: Database, request: Request) -> Haul:
    """Take what the limits allow, and note on each want how it fared."""
    spec = request.wants[0].spec
    plain = not (spec.limited or spec.places_rows or spec.hooks & {"eligible", "order"})
    at_once = plain and database.dialect.arrays and request.queue.tenant is None
    return (at_once and _in_one_statement(database, request)) or _in_steps(database, request)


@reads
def _in_one_statement(link: Link, request: Request) -> Haul | None:
    """Where there is nothing to decide between reading and updating. None if there was, or if no row is due."""
    queue, (want,), now = request.queue, request.wants, link.clock.now()
    values = {"dp_job": want.spec.name, "dp_now": now, "dp_most": request.rows}
    values |= {"job_worker": request.worker, "job_lease_until": now + request.lease}
    rows = link.execute(_reading_and_taking(queue, want.spec.batched), values).all()
    claims = [queue.claim_from(row, want.spec.name, request.worker, now, 0) for row in sorted(rows, key=_DUE_AND_KEY)]
    want.more = len(claims) == request.rows
    return Haul([claims] if want.spec.batched else [[claim] for claim in claims]) if claims else None


@writes
def _in_steps(link: Link, request: Request) -> Haul:
    haul, queue = Haul(), request.queue
    limits = Limits(link, queue, request.wants)
    shares = _deal(request, limits)
    found = candidates.read(link, queue, shares, limits.now, recovered=request.recovered) if shares else {}
    offers = {want: _offers(request, want, rows, limits.now, haul) for want, rows in found.items()}
    haul.calls = (
        _choose_intents(request, limits, offers) if queue.model else _choose_occurrences(request, limits, offers)
    )
    _take(link, request, haul.calls, limits.now)
    taken = set(itertools.chain.from_iterable(haul.calls))
    counts = {want: len(taken.intersection(claims)) for want, claims in offers.items()}
    for want in counts if queue.model else ():
        limits.take(want, counts[want])
    for want in request.wants:
        want.served = want in shares
        exhausted = want.served and counts[want] == len(found[want]) < shares[want]
        want.blocked = not exhausted and not min(limits.room(want.spec), limits.tenant_room(want))
        want.job_is_full = not exhausted and not limits.room(want.spec)
        want.more = not exhausted and not want.blocked
        want.free_at = limits.free_at(want) if want.blocked else None
    limits.log()
    haul.skipped = [] if queue.model else _turn_away(link, request, limits)
    return haul


def _deal(request: Request, limits: Limits) -> dict[Want, int]:
    """Share the rows out evenly among the wants that have room, the first in line first."""
    rooms = {want: min(want.most, limits.room(want.spec), limits.tenant_room(want)) for want in request.wants}
    shares = {want: room for want, room in rooms.items() if room}
    if request.queue.model is None:
        # One candidate more than a limit has room for shows whether any are left waiting for it.
        return {want: min(want.most, room + 1) for want, room in shares.items()}
    left = min(request.rows, limits.room(request.wants[0].spec))
    smallest_first = sorted(list(shares)[:left], key=rooms.__getitem__)
    dealt = {}
    for position, want in enumerate(smallest_first):
        dealt[want] = min(rooms[want], left // (len(smallest_first) - position))
        left -= dealt[want]
    return {want: dealt[want] for want in shares if want in dealt}


def _offers(request: Request, want: Want, rows: Sequence[Record], now: datetime, haul: Haul) -> list[Claim]:
    """The claims that these candidates would become, leaving out those that have no first instant yet."""
    if "eligible" in want.spec.hooks:
        rows = list({row[0]: row for row in rows}.values())  # A condition that joins a table can repeat a row.
    if want.spec.places_rows and (new := [row.job_due_at for row in rows if row.job_scheduled_for is None]):
        haul.unplaced_since = min([*new, haul.unplaced_since or now])
        rows = [row for row in rows if row.job_scheduled_for]
    return [request.queue.claim_from(row, want.spec.name, request.worker, now) for row in rows]


def _one_recovered(claims: Iterable[Claim]) -> list[Claim]:
    """These claims, with only the first of those that have been recovered."""
    recovered = itertools.count()
    return [claim for claim in claims if not claim.recoveries or not next(recovered)]


def _choose_occurrences(request: Request, limits: Limits, offers: dict[Want, list[Claim]]) -> list[list[Claim]]:
    # Jobs that share a key were each dealt all of its room. The row that has waited longest gets it.
    wants, calls = {want.spec.name: want for want in offers}, []
    oldest_first = sorted(itertools.chain(*offers.values()), key=lambda claim: (claim.due_at, claim.key))
    for claim in _one_recovered(oldest_first):
        if limits.slots(wants[claim.job].spec):
            limits.take(wants[claim.job], 1)
            calls.append([claim])
    return calls


def _choose_intents(request: Request, limits: Limits, offers: dict[Want, list[Claim]]) -> list[list[Claim]]:
    spec = request.wants[0].spec
    in_turn = _one_recovered(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*offers.values()))))
    if not spec.batched:
        return [[claim] for claim in in_turn]
    # A row that has been tried before runs alone, so that a bad one cannot fail its neighbours twice.
    calls = [[claim] for claim in in_turn if claim.attempt > 1]
    if batch := [claim for claim in in_turn if claim.attempt == 1]:
        calls.insert(0 if batch[0] is in_turn[0] else len(calls), batch)
    calls = calls[: min(request.calls, limits.slots(spec))]
    for call in calls if spec.concurrency else ():
        worker = f"{request.worker}/{next(_batch_numbers)}"  # So that running batches can be counted.
        for claim in call:
            claim.worker = worker
    return calls


def _take(link: Link, request: Request, calls: list[list[Claim]], now: datetime) -> None:
    queue = request.queue
    values = {"job_lease_until": now + request.lease} | ({} if queue.model else {"dp_now": now})
    for (version, worker), keys in by_owner(itertools.chain.from_iterable(calls)).items():
        unchanged = {"dp_keys": keys, "dp_version": version - 1}
        if link.execute(_taking_unchanged(queue), {**values, **unchanged, "job_worker": worker}).rowcount != len(keys):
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
            skipped.append(Outcome(queue.claim_from(row, row.job, request.worker, limits.now, 0), SKIPPED, "overlap"))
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
        .values(job_scheduled_for=func.coalesce(c.job_scheduled_for, c.job_due_at))
    )
    if queue.model:
        return statement
    return statement.values(impatient=False, started_at=now, first_started_at=func.coalesce(c.first_started_at, now))


@functools.cache
def _impatient(queue: Queue) -> Query:
    statement = select(*queue.claim_columns).where(queue.c.impatient, queue.dialect.among(queue.c.job, "dp_jobs"))
    return statement.order_by(queue.c.job_due_at, queue.key)
