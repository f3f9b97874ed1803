"""The claim, for occurrences and intents alike: lock the limits, read candidates, allocate, update.

It is an optimistic lock: the UPDATE claims a row only if its `job_version` is still the one that was read. Reading
with SKIP LOCKED is not needed for that. It keeps workers from choosing the same rows, and so from losing races.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy.exc import DataError

from deadpool.grouping import in_slices
from deadpool.model.claim import Claim
from deadpool.rules import allocation
from deadpool.rules.allocation import ClaimRequest, ClaimResult, DemandResult
from deadpool.rules.streams import due_in_its_turn
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Record
from deadpool.store.queues import candidates, instant_records, limits
from deadpool.store.queues.streams import LockedHeads
from deadpool.store.queues.table import guard_parameters

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue


class RaceLost(Exception):
    """Another worker changed a candidate first. With the row locks that we take, this should never be seen."""


def claim(queue: "Queue", request: ClaimRequest) -> ClaimResult:
    if result := _in_one_statement(queue, request):
        return result
    try:
        return _in_a_transaction(queue, request)
    except DataError:  # A row with a value that the server cannot send must fail alone, when its attempt loads it.
        return _in_a_transaction(queue, replace(request, may_load_rows=False))


def _in_a_transaction(queue: "Queue", request: ClaimRequest) -> ClaimResult:
    if not queue.streams:
        return queue.database.write(lambda each: _in_steps(each, queue, request, []))
    with queue.streams.taking_ended() as ended_streams:
        return queue.database.write(lambda each: _in_steps(each, queue, request, ended_streams))


def _in_steps(transaction: Transaction, queue: "Queue", request: ClaimRequest, ended_streams: list[Any]) -> ClaimResult:
    """A rule that is added here must also be named in `allocation.has_decisions`, or some claims will bypass it."""
    locked = limits.lock(transaction, request.demands)
    allowance = limits.count(transaction, queue, request.demands)
    now = allowance.now
    shares = queue.share(request, allowance)
    heads = queue.streams.lock_heads(transaction, ended_streams, now) if queue.streams else LockedHeads([], {})

    rows, parked = candidates.read_with_heads(transaction, queue, request, shares, heads.rows, now)
    offered = {demand: _as_claims(queue, request, found, now) for demand, found in rows.items()}
    waiting = set(queue.must_wait(transaction, list(itertools.chain(*offered.values())), heads.ids))
    held_up = {}
    if waiting:
        held_up = {demand: len(waiting.intersection(claims)) for demand, claims in offered.items()}
        offered = {demand: [each for each in claims if each not in waiting] for demand, claims in offered.items()}
    attempts = queue.choose(request, allowance, offered)
    claims = list(itertools.chain.from_iterable(attempts))
    _mark_running(transaction, queue, request, claims, now)
    if queue.streams:
        claimed = {each.id for each in claims}
        queue.streams.make_due(transaction, [row for row in parked if row[0] not in claimed], now)
    if claims and queue.spec.recurrence:
        instant_records.describe(transaction, queue, claims)

    limits.note_claimed(transaction, allowance, locked)
    results = allocation.results(request, allowance, shares, {demand: len(found) for demand, found in rows.items()})
    if queue.streams:
        results |= {demand: replace(results[demand], parked=count) for demand, count in held_up.items()}
    skipped = queue.skip_unclaimed(transaction, request, allowance, claims)
    may_be_unscheduled = itertools.chain(*rows.values()) if queue.spec.schedules_new_rows else ()
    unscheduled = [row.job_due_at for row in may_be_unscheduled if row.job_scheduled_for is None]
    return ClaimResult(attempts, results, skipped, min(unscheduled, default=None))


def _as_claims(queue: "Queue", request: ClaimRequest, rows: Sequence[Record], now: datetime) -> list[Claim]:
    """The claims that these candidates would become, leaving out those that have no first instant yet."""
    if request.eligible is not None:
        rows = list({row[0]: row for row in rows}.values())  # A condition that joins a table can repeat a row.
    if queue.spec.schedules_new_rows:
        rows = [row for row in rows if row.job_scheduled_for is not None]
    claims = [queue.to_claim(row, request.claim_token, now) for row in rows]
    for each in claims:  # As the UPDATE will leave them.
        each.version += 1
        each.attempt += 1
        if queue.streams and each.due_at:
            each.due_at = due_in_its_turn(each.scheduled_for, each.due_at, now)
    return claims


def _mark_running(
    transaction: Transaction, queue: "Queue", request: ClaimRequest, claims: list[Claim], now: datetime
) -> None:
    if claims and not queue.ids_are_unique:
        queue.table.refuse_shared_ids(transaction, [each.id for each in claims])
    values = {"job_lease_until": now + request.lease, **queue.claim_parameters(now)}
    groups = [
        values | {"dp_ids": guard["dp_ids"], "dp_version": guard["dp_version"] - 1, "job_worker": guard["dp_token"]}
        for guard in guard_parameters(claims)
    ]
    if queue.mark_running(transaction, request, claims, groups) != len(claims):
        raise RaceLost("a row changed between being read and being claimed")


def _in_one_statement(queue: "Queue", request: ClaimRequest) -> ClaimResult | None:
    """Read and update at once, where there is nothing to decide in between. None if there is, or if it takes no row."""
    spec = queue.spec
    # One statement cannot be rolled back, so it must be certain that an id names one row.
    if allocation.has_decisions(request) or queue.table.split_by is not None or not queue.ids_are_unique:
        return None
    if (statement := candidates.claiming_at_once(queue)) is None:
        return None
    now = queue.database.clock.now()
    values = {"dp_job": spec.name, "dp_now": now, "dp_most": request.rows}
    values |= {"job_worker": request.claim_token, "job_lease_until": now + request.lease}
    if not (claims := queue.claims_made_by(statement, values, request, now)):
        return None
    results = {request.demands[0]: DemandResult(has_more=len(claims) == request.rows)}
    attempts = in_slices(claims, spec.batch_size) if spec.batched else [[each] for each in claims]
    return ClaimResult(attempts, results)
