"""How long tenants' turns last."""

from deadpool import Quota
from deadpool.rules.allocation import DemandResult
from deadpool.rules.limits import Demand
from deadpool.rules.weights import WeightedTurns
from tests.rules.values import spec
from tests.support.scripted import Each

WEIGHTS = {"paying": 4, "free": 1}


def claimed(turns, rows, **fared):
    demand = Demand(spec(Each()), turns.rows_left["paying"], "paying", Quota(weight=4))
    return turns.count(demand, DemandResult(True, claimed=rows, **fared), has_idle_rows=False, rows_wait=False)


def test_laps_double_until_one_fills_a_claim_and_shrink_when_the_job_is_full():
    turns, laps = WeightedTurns(tenants_in_a_claim=50), []
    for _ in range(4):
        turns.begin_lap(WEIGHTS, rows_in_a_claim=25)
        laps.append(list(turns.rows_left.values()))
    assert laps == [[8, 2], [16, 4], [20, 5], [20, 5]]
    claimed(turns, 1, job_is_full=True)
    turns.begin_lap(WEIGHTS, rows_in_a_claim=25)
    assert turns.rows_left == {"paying": 8, "free": 2}


def test_a_turn_lasts_until_the_tenant_has_had_its_rows():
    turns = WeightedTurns(tenants_in_a_claim=50)
    turns.begin_lap(WEIGHTS, rows_in_a_claim=5)
    assert [claimed(turns, rows).had_turn for rows in (1, 2, 1)] == [False, False, True]
