"""The claim, for ledger rows and intent rows alike."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Update, bindparam, func, select

from deadpool.model.intent import RUNNING, SKIPPED
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.store import candidates
from deadpool.store.database import Link, Query, Record, writes
from deadpool.store.limits import Limits, Want
from deadpool.store.locking import lock_first
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, Queue

Pick = tuple[Want, Record]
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


@writes
def claim(link: Link, request: Request) -> Haul:
    """Take what the limits allow, and note on each want how it fared."""
    haul = Haul()
    limits = Limits(link, request.queue, request.wants)
    shares = _deal(request, limits)
    found = candidates.read(link, request.queue, shares, limits.now, recovered=request.recovered) if shares else {}
    calls = _as_calls(request, limits, _startable(request, found, haul))
    haul.calls = _take(link, request, calls, limits.now)
    taken: dict[Want, int] = defaultdict(int)
    for want, _ in itertools.chain.from_iterable(calls):
        taken[want] += 1
    if request.queue.model:
        for want, rows in taken.items():
            limits.take(want, rows)
    for want in request.wants:
        rows = len(found.get(want, ()))
        exhausted = want in shares and rows < shares[want] and taken[want] == rows
        want.served = want in shares
        want.blocked = not exhausted and not min(limits.room(want.spec), limits.tenant_room(want))
        want.more = not exhausted and not want.blocked
        want.free_at = limits.free_at(want) if want.blocked else None
    limits.log()
    if request.queue.model is None:
        haul.skipped = _turn_away(link, request, limits)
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


def _startable(request: Request, found: dict[Want, Sequence[Record]], haul: Haul) -> list[Pick]:
    """The candidates that may start, with the tenants taking turns."""
    picks, recovered, seen = [], request.recovered, set()
    for turn in itertools.zip_longest(*found.values()):
        for want, row in zip(found, turn, strict=True):
            # An eligible() that joins another table can yield a row twice.
            if row is None or row[0] in seen:
                continue
            seen.add(row[0])
            _, _, _, recoveries, scheduled_for, due_at = row[:6]
            if scheduled_for is None and want.spec.places_rows:
                haul.unplaced_since = min(haul.unplaced_since or due_at, due_at)
            elif recovered or not recoveries:
                recovered = recovered and not recoveries
                picks.append((want, row))
    return picks


def _as_calls(request: Request, limits: Limits, picks: list[Pick]) -> list[list[Pick]]:
    spec = request.wants[0].spec
    if request.queue.model is None:
        # Jobs that share a key were each dealt all of its room. The row that has waited longest gets it.
        calls = []
        for want, row in sorted(picks, key=lambda pick: (pick[1].job_due_at, pick[1].id)):
            if limits.slots(want.spec):
                limits.take(want, 1)
                calls.append([(want, row)])
        return calls
    if not spec.batched:
        return [[pick] for pick in picks]
    # A row that has been tried before runs alone, so that a bad one cannot fail its neighbours twice.
    calls = [[pick] for pick in picks if pick[1].job_attempts]
    if batch := [pick for pick in picks if not pick[1].job_attempts]:
        calls.insert(0 if batch[0] is picks[0] else len(calls), batch)
    return calls[: min(request.calls, limits.slots(spec))]


def _take(link: Link, request: Request, calls: list[list[Pick]], now: datetime) -> list[list[Claim]]:
    queue, spec = request.queue, request.wants[0].spec
    claimed = []
    groups: dict[tuple[int, str], list[Any]] = defaultdict(list)
    for call in calls:
        worker = f"{request.worker}/{next(_batch_numbers)}" if spec.batched and spec.concurrency else request.worker
        claimed.append([queue.claim_from(row, spec.name, worker, now) for _, row in call])
        for each in claimed[-1]:
            groups[each.version - 1, worker].append(each.key)
    for (version, worker), keys in groups.items():
        values = {"job_worker": worker, "job_lease_until": now + request.lease} | (
            {} if queue.model else {"dp_now": now}
        )
        if link.execute(_taking(queue), values | {"dp_keys": keys, "dp_version": version}).rowcount != len(keys):
            raise RaceLost(f"{spec.name}: a row changed between being read and being claimed")
    return claimed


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
def _taking(queue: Queue) -> Update:
    c, now = queue.c, bindparam("dp_now", type_=queue.c.job_due_at.type)
    statement = (
        queue.change()
        .where(queue.unchanged)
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
