"""How long each tenant's turn lasts, while a job's tenants have different weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from deadpool.rules.allocation import DemandResult
from deadpool.rules.limits import Demand


class WeightedTurns:
    """In each lap of the tenants, a turn lasts until the tenant has had rows in proportion to its weight."""

    def __init__(self, tenants_in_a_claim: int) -> None:
        self._tenants_in_a_claim, self._rows_for_each_weight = tenants_in_a_claim, 1
        self.rows_left: dict[Any, int] = {}
        """How many more rows each tenant is to have in this lap. It is empty in a lap without weights."""

    def begin_lap(self, weights: Mapping[Any, int], rows_in_a_claim: int) -> None:
        """A lap grows to the size of a claim while the job's limits allow. A longer one would delay newcomers."""
        if weights:
            weight_in_a_claim = sum(list(weights.values())[: self._tenants_in_a_claim])
            doubled = 2 * self._rows_for_each_weight
            self._rows_for_each_weight = max(1, min(doubled, rows_in_a_claim // weight_in_a_claim))
        self.rows_left = {tenant: weight * self._rows_for_each_weight for tenant, weight in weights.items()}

    def count(self, demand: Demand, fared: DemandResult, has_idle_rows: bool, rows_wait: bool) -> DemandResult:
        """Count a claim's rows against the tenant's turn. The result's `had_turn` says whether that turn is over."""
        self.rows_left[demand.tenant] = left = self.rows_left[demand.tenant] - fared.claimed
        is_at_most = fared.blocked and not (fared.free_at or fared.job_is_full)
        is_out_of_streams = demand.spec.streams and rows_wait and not (fared.has_more or fared.blocked)
        # Claimed rows that are not running count against `at_most`, and hold their streams. If they ended a heavy
        # tenant's turn, every tenant would get the same share. So it keeps its turn, as when the whole job is full.
        if left > 0 and demand.weight > 1 and (is_at_most or is_out_of_streams):
            had_turn = fared.had_turn and not has_idle_rows
            fared = replace(fared, has_more=fared.claimed > 0, job_is_full=has_idle_rows, had_turn=had_turn)
        if fared.job_is_full:
            self._rows_for_each_weight = 1
        return replace(fared, had_turn=left <= 0 or (fared.had_turn and not fared.claimed))
