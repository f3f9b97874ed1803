"""Who gets how many rows of a claim, and which. This is arithmetic on the limits, with no SQL."""

import itertools
from collections.abc import Iterable

from deadpool.store.limits import Limits
from deadpool.store.queue import Claim, signature, signer
from deadpool.store.wants import Request, Want


def deal(request: Request, limits: Limits) -> dict[Want, int]:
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


def choose(request: Request, limits: Limits, offers: dict[Want, list[Claim]]) -> list[list[Claim]]:
    """The calls to make of what is on offer, counted against the limits."""
    return (_choose_intents if request.queue.model else _choose_occurrences)(request, limits, offers)


def note_results(request: Request, limits: Limits, shares: dict[Want, int], exhausted: set[Want]) -> None:
    """Tell each want whether a limit stopped it, and whether to come back."""
    for want in request.wants:
        unsated = want not in exhausted
        want.served = want in shares
        want.job_is_full = unsated and not limits.room(want.spec)
        want.blocked = want.job_is_full or (unsated and not limits.tenant_room(want))
        want.more = unsated and not want.blocked
        want.free_at = limits.free_at(want) if want.blocked else None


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
    in_turn = _one_recovered(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*offers.values()))))
    calls = _as_batches(request, limits, in_turn) if request.wants[0].spec.batched else [[each] for each in in_turn]
    chosen = set(itertools.chain.from_iterable(calls))
    for want, claims in offers.items():
        limits.take(want, len(chosen.intersection(claims)))
    return calls


def _as_batches(request: Request, limits: Limits, in_turn: list[Claim]) -> list[list[Claim]]:
    spec = request.wants[0].spec
    # A row that has been tried before runs alone, so that a bad one cannot fail its neighbours twice.
    calls = [[claim] for claim in in_turn if claim.attempt > 1]
    if batch := [claim for claim in in_turn if claim.attempt == 1]:
        calls.insert(0 if batch[0] is in_turn[0] else len(calls), batch)
    calls = calls[: min(request.calls, limits.slots(spec))]
    for call in calls if spec.concurrency else ():
        worker = signature(signer(request.worker))  # So that running batches can be counted.
        for claim in call:
            claim.worker = worker
    return calls
