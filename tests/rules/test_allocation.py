"""Who gets how many rows of a claim, under the limits."""

from hypothesis import given
from hypothesis import strategies as st

from deadpool import AtMost, Quota, Rate
from deadpool.rules import allocation
from deadpool.rules.allocation import ClaimRequest
from deadpool.rules.limits import Allowance, Demand, RateUse, rate_key
from tests.rules.values import claim, spec
from tests.support.scripted import Each, InBatches
from tests.support.waiting import HOUR, MINUTE, START


def request(demands, rows=100, attempts=100):
    return ClaimRequest(demands, rows, attempts, "worker/1", MINUTE, may_claim_recovered=True)


def allowance(by_limit_key=(), by_tenant=(), rate_use=()):
    return Allowance(START, dict(by_limit_key), dict(by_tenant), dict(rate_use))


def ids(attempts):
    return [[each.id for each in claims] for claims in attempts]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.integers(1, 60))
def test_tenants_shares_use_every_row_that_quotas_allow_and_are_even(quotas, rows):
    job = spec(Each())
    demands = [Demand(job, rows, tenant, Quota(at_most=most)) for tenant, most in enumerate(quotas)]
    shares = allocation.share_among_tenants(request(demands, rows), allowance())
    assert sum(shares.values()) == min(rows, sum(quotas))
    assert all(0 < share <= demand.quota.at_most for demand, share in shares.items())
    unsated = [shares.get(each, 0) for each in demands if shares.get(each, 0) < each.quota.at_most]
    assert max(shares.values(), default=0) <= min(unsated, default=rows) + 1


def test_rows_are_chosen_from_each_tenant_in_turn_with_one_recovered_row_at_most():
    first, second = demands = [Demand(job := spec(Each()), 9, "a"), Demand(job, 9, "b")]
    candidates = {first: [claim(id=1), claim(id=2, recoveries=1), claim(id=3)], second: [claim(id=7, recoveries=1)]}
    assert ids(allocation.choose_in_turn(request(demands), allowance(), candidates)) == [[1], [7], [3]]


def test_a_row_that_was_tried_before_is_a_batch_of_its_own_with_its_own_token():
    demand = Demand(spec(InBatches(), concurrency=AtMost(2)), 9)
    candidates = {demand: [claim(id=1), claim(id=2, attempt=2), claim(id=3), claim(id=4, attempt=2)]}
    attempts = allocation.choose_in_turn(request([demand]), allowance(), candidates)
    assert ids(attempts) == [[1, 3], [2]] and len({each.token for claims in attempts for each in claims}) == 2


def test_of_jobs_that_share_a_key_the_oldest_row_gets_the_free_slot():
    a, b = demands = [Demand(spec(name=name, concurrency=AtMost(2, key="bank")), 5) for name in "ab"]
    candidates = {a: [claim(job="a", id=1)], b: [claim(job="b", id=2, due_at=START - HOUR)]}
    left = allowance({"key:bank": 1})
    assert ids(allocation.choose_by_priority_and_age(request(demands), left, candidates)) == [[2]]
    assert left.slots(a.spec) == 0


def test_overlapping_occurrences_are_skipped_once_the_slots_are_spoken_for():
    demand = Demand(spec(concurrency=AtMost(2)), 0)
    skipped = allocation.overlapping(request([demand]), allowance({"job:Scripted": 1}), [claim(id=1), claim(id=2)])
    assert [(each.claim.id, each.state, each.reason) for each in skipped] == [(2, "skipped", "overlap")]


def test_a_tenant_at_its_rate_is_told_when_to_come_back():
    demand = Demand(spec(Each()), 9, 7, Quota(rate=Rate(3, per=HOUR)), "7")
    left = allowance(rate_use={rate_key("7"): RateUse(2, START - MINUTE)})
    shares = allocation.share_among_tenants(request([demand]), left)
    allocation.choose_in_turn(request([demand]), left, {demand: [claim()]})
    fared = allocation.results(request([demand]), left, shares, {demand: 1})[demand]
    assert (shares, fared.blocked, fared.job_is_full, fared.free_at) == ({demand: 1}, True, False, START + 59 * MINUTE)


def test_a_demand_with_fewer_candidates_than_its_share_has_no_more():
    demand, left = Demand(spec(Each()), 9), allowance()
    left.count(demand, 2)
    fared = allocation.results(request([demand]), left, {demand: 9}, {demand: 2})[demand]
    assert (fared.has_more, fared.blocked) == (False, False)


def test_rate_keys_are_those_that_earlier_releases_stored():
    assert (rate_key(None), rate_key("7")) == ("null", "9e287f590d2dcbbf387bfb70928e621d")
