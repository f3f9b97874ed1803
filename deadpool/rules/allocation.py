"""What a worker asks of a claim, and which job or tenant gets how many rows, and which.

A claim reads candidates for each demand's *share*, and then *chooses* among them. The ledger's rows are shared among
jobs, and an intent table's among tenants.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any

from deadpool.grouping import in_slices
from deadpool.model.claim import Claim, Outcome, new_claim_token, worker_id_of
from deadpool.model.intent import SKIPPED
from deadpool.rules.limits import Allowance, Demand

Candidates = Mapping[Demand, list[Claim]]
"""For each demand, the claims that its first due rows would become."""


@dataclass(frozen=True, slots=True)
class ClaimRequest:
    """What a worker could start: up to `rows` rows in up to `attempts` attempts. Demands are in order of turn."""

    demands: Sequence[Demand]
    rows: int
    attempts: int
    claim_token: str
    lease: timedelta
    may_claim_recovered: bool
    """Whether the worker may claim one row that has been recovered before."""
    eligible: Any = None
    """The SQL that the job's `eligible` returned, if it has one."""
    order: Sequence[Any] = ()
    """The SQL that the job's `order` returned."""
    only_scheduled: bool = False
    """Whether the worker has room only for the runs that a schedule has made."""
    starts_at_once: bool = False
    """Whether the first attempt will not have to wait, so that a batch's rows may as well be loaded by the claim."""
    may_load_rows: bool = True
    """False when a claim is repeated because it failed, which loading one of its rows may have caused."""


@dataclass(frozen=True, slots=True)
class DemandResult:
    """How one demand fared."""

    has_more: bool
    """Whether it may have further rows that could be claimed now."""
    had_turn: bool = True
    blocked: bool = False
    """Whether a limit stopped it before its rows ran out."""
    job_is_full: bool = False
    """Whether a limit on the whole job did, which is no reason for this tenant to lose its turn."""
    free_at: datetime | None = None
    """When a rate that stopped it will let it through again."""
    claimed: int = 0
    lacks_slot: bool = False
    """Whether the job's `concurrency` has stopped it."""
    parked: int = 0
    """How many of its candidates were found behind another row of their stream."""


@dataclass(frozen=True, slots=True)
class ClaimResult:
    """What a claim got. Each item of `attempts` is one row, or the rows of one batch."""

    attempts: Sequence[list[Claim]]
    by_demand: Mapping[Demand, DemandResult]
    skipped: Sequence[Outcome] = ()
    unscheduled_since: datetime | None = None
    """The due time of the oldest candidate that is new and has not been given its first instant."""

    @property
    def parked(self) -> int:
        return sum(each.parked for each in self.by_demand.values())


def has_decisions(request: ClaimRequest) -> bool:
    """Whether any rule stands between reading a due row and claiming it. If none does, one statement can do both."""
    if request.eligible is not None or request.order:
        return True
    return any(each.spec.limit_keys or each.spec.schedules_new_rows for each in request.demands)


def share_among_jobs(request: ClaimRequest, allowance: Allowance) -> dict[Demand, int]:
    """Give each job what it asks for, within its limit."""
    # One candidate more than a limit allows shows whether any are left waiting for it.
    return {demand: min(demand.most, allowed + 1) for demand, allowed in _allowed(request, allowance).items()}


def share_among_tenants(request: ClaimRequest, allowance: Allowance) -> dict[Demand, int]:
    """Share one job's rows evenly among the tenants whose quotas allow any. Of too few rows, the first get one."""
    allowed = _allowed(request, allowance)
    left = min(request.rows, allowance.for_job(request.demands[0].spec))
    if any(demand.weight > 1 for demand in allowed):
        return _by_weight(allowed, left)
    smallest_first = sorted(list(allowed)[:left], key=allowed.__getitem__)
    shares = {}
    for position, demand in enumerate(smallest_first):
        shares[demand] = min(allowed[demand], left // (len(smallest_first) - position))
        left -= shares[demand]
    return {demand: shares[demand] for demand in allowed if demand in shares}


def choose_by_priority_and_age(
    request: ClaimRequest, allowance: Allowance, candidates: Candidates
) -> list[list[Claim]]:
    """Choose among several jobs' rows. A shared slot goes to the highest priority, and then to the longest wait."""
    demands, attempts = {demand.spec.name: demand for demand in candidates}, []
    claims = itertools.chain(*candidates.values())
    in_order = sorted(claims, key=lambda claim: (-demands[claim.job].spec.priority, claim.due_at, claim.id))
    for claim in _with_one_recovered(in_order):
        if allowance.slots(demands[claim.job].spec):
            allowance.count(demands[claim.job], 1)
            attempts.append([claim])
    return attempts


def choose_in_turn(request: ClaimRequest, allowance: Allowance, candidates: Candidates) -> list[list[Claim]]:
    """Choose among one job's rows, taking from each tenant in turn as many as its weight."""
    weighted = ((demand.weight, claims) for demand, claims in candidates.items())
    rounds = [(at // weight, claim) for weight, claims in weighted for at, claim in enumerate(claims)]
    in_turn = _with_one_recovered(claim for _, claim in sorted(rounds, key=itemgetter(0)))
    batched = request.demands[0].spec.batched
    attempts = _as_batches(request, allowance, in_turn) if batched else [[claim] for claim in in_turn]
    chosen = set(itertools.chain.from_iterable(attempts))
    for demand, claims in candidates.items():
        allowance.count(demand, len(chosen.intersection(claims)))
    return attempts


def results(
    request: ClaimRequest, allowance: Allowance, shares: Mapping[Demand, int], found: Mapping[Demand, int]
) -> dict[Demand, DemandResult]:
    """Say of each demand whether a limit stopped it and whether to come back. `found` counts its candidates."""

    def result(demand: Demand) -> DemandResult:
        had_turn = demand in shares
        if had_turn and allowance.claimed[demand] == found[demand] < shares[demand]:
            return DemandResult(has_more=False, claimed=found[demand])
        job_is_full = not allowance.for_job(demand.spec)
        blocked = job_is_full or not allowance.for_tenant(demand)
        free_at = allowance.free_at(demand) if blocked else None
        claimed, lacks_slot = allowance.claimed[demand], not allowance.slots(demand.spec)
        return DemandResult(not blocked, had_turn, blocked, job_is_full, free_at, claimed, lacks_slot)

    return {demand: result(demand) for demand in request.demands}


def overlapping(request: ClaimRequest, allowance: Allowance, unclaimed: Iterable[Claim]) -> list[Outcome]:
    """Of the pending occurrences that do not wait for a slot, oldest first, skip those for which none is left."""
    demands, skipped = {demand.spec.name: demand for demand in request.demands}, []
    for claim in unclaimed:
        if allowance.slots(demands[claim.job].spec):
            allowance.count(demands[claim.job], 1)  # It lacks only a thread, and keeps its slot against later ones.
        else:
            skipped.append(Outcome(claim, SKIPPED, "overlap"))
    return skipped


def _allowed(request: ClaimRequest, allowance: Allowance) -> dict[Demand, int]:
    """How many rows each demand could have if it were alone, leaving out those that could have none."""
    most = {each: min(each.most, allowance.for_job(each.spec), allowance.for_tenant(each)) for each in request.demands}
    return {demand: rows for demand, rows in most.items() if rows}


def _by_weight(allowed: Mapping[Demand, int], rows: int) -> dict[Demand, int]:
    """Give each row to the tenant that has most of its turn left. A demand's `most` is what remains of its turn."""
    offers = (
        zip((-left / demand.weight for left in range(demand.most, demand.most - most, -1)), itertools.repeat(demand))
        for demand, most in allowed.items()
    )
    shares = Counter(demand for _, demand in itertools.islice(heapq.merge(*map(list, offers), key=itemgetter(0)), rows))
    return {demand: shares[demand] for demand in allowed if demand in shares}


def _with_one_recovered(claims: Iterable[Claim]) -> list[Claim]:
    """These claims, with only the first of those that have been recovered."""
    claims = list(claims)
    first_recovered = next((claim for claim in claims if claim.recoveries), None)
    return [claim for claim in claims if not claim.recoveries or claim is first_recovered]


def _as_batches(request: ClaimRequest, allowance: Allowance, in_turn: list[Claim]) -> list[list[Claim]]:
    spec = request.demands[0].spec
    # A row that has been tried before runs alone, so that a bad one cannot fail its neighbours twice.
    attempts = [[claim] for claim in in_turn if claim.attempt > 1]
    batches = in_slices([claim for claim in in_turn if claim.attempt == 1], spec.batch_size)
    attempts = batches + attempts if in_turn and in_turn[0].attempt == 1 else attempts + batches
    attempts = attempts[: min(request.attempts, allowance.slots(spec))]
    if spec.concurrency:
        # Running batches are counted by their tokens, so each needs its own.
        for claims in attempts:
            token = new_claim_token(worker_id_of(request.claim_token))
            for claim in claims:
                claim.token = token
    return attempts
