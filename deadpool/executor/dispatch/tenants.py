"""Whose turn it is among the tenants of one intent job, and their cached quotas."""

import math
from collections import deque
from collections.abc import Container, Mapping
from datetime import datetime
from typing import Any

from deadpool.executor.maintenance.troubles import Activity, Troubles
from deadpool.model.errors import PolicyError
from deadpool.model.policies import Quota
from deadpool.rules.allocation import DemandResult
from deadpool.rules.limits import Demand, allows_nothing
from deadpool.rules.weights import WeightedTurns
from deadpool.store import TENANTS_PER_PAGE, Clock, IntentQueue

QUOTA_LIFE = 2.0
FEWEST_IN_A_CLAIM, MOST_IN_A_CLAIM = 8, 50
NOTHING = Quota(at_most=0)


class TenantRotation:
    """Goes round the tenants in laps, a page at a time, so that its memory does not grow with their number."""

    def __init__(self, queue: IntentQueue, clock: Clock, troubles: Troubles) -> None:
        self._queue, self._spec, self._clock, self._troubles = queue, queue.spec, clock, troubles
        self._next_up: deque[Any] = deque()
        self._next_page_after: Any = None
        self._had_more: dict[Any, None] = {}
        """The tenants that had more rows at their last turn."""
        self._lap_got_any = False
        self._quotas: dict[Any, tuple[Quota | None, str | None]] = {}
        """Each tenant's quota, and the name under which its claims are counted."""
        self._rate_free_at: dict[Any, datetime] = {}
        self._forget_quotas_at = -math.inf
        self._turns = WeightedTurns(MOST_IN_A_CLAIM)

    def forget_quotas(self) -> None:
        self._quotas, self._rate_free_at = {}, {}
        self._forget_quotas_at = self._clock.monotonic() + QUOTA_LIFE

    def next_demands(self, rows: int) -> list[Demand]:
        """The demands of the tenants whose turn it is, for a claim of up to `rows` rows."""
        if self._clock.monotonic() >= self._forget_quotas_at:
            self.forget_quotas()
        if not self._next_up:
            self._read_next_page()
            self._turns.begin_lap(self._weights(), rows)
        count = min(max(rows, FEWEST_IN_A_CLAIM), MOST_IN_A_CLAIM, len(self._next_up))
        tenants = self._allowed_now([self._next_up.popleft() for _ in range(count)])
        rows_left = self._turns.rows_left
        return [
            Demand(self._spec, rows_left.get(tenant, rows), tenant, *self._quotas.get(tenant, (None, None)))
            for tenant in tenants
        ]

    @property
    def has_weights(self) -> bool:
        return bool(self._turns.rows_left)

    def note(
        self, results: Mapping[Demand, DemandResult], got_any: bool, with_idle_rows: Container[Any], *, rows_wait: bool
    ) -> bool:
        """Take in how a claim went. Returns False if the job is at its limit, or a whole lap has got nothing.

        `with_idle_rows` has the tenants of this worker's earlier rows that wait for a thread, or have ended since.
        `rows_wait` says whether the job has more rows in line than there are free threads.
        """
        if self.has_weights:
            results = {
                each: self._turns.count(each, fared, each.tenant in with_idle_rows, rows_wait)
                for each, fared in results.items()
            }
        unfinished = {demand.tenant: fared for demand, fared in results.items() if fared.has_more or fared.job_is_full}
        self._next_up.extendleft(tenant for tenant, fared in reversed(unfinished.items()) if not fared.had_turn)
        self._had_more.update({tenant: None for tenant, fared in unfinished.items() if fared.had_turn})
        for demand, fared in results.items():
            if fared.free_at and not fared.job_is_full:
                self._rate_free_at[demand.tenant] = fared.free_at
        self._lap_got_any |= got_any
        if any(fared.job_is_full for fared in results.values()):
            return False
        if self._next_up or self._next_page_after is not None:
            return True
        another_lap, self._lap_got_any = self._lap_got_any, False
        return another_lap

    def first_free_at(self) -> datetime | None:
        """When the first tenant that is waiting for its rate, or is held, may claim again."""
        now = self._clock.now()
        times = (*self._rate_free_at.values(), self._queue.holds.first_end(now))
        return min((at for at in times if at and at > now), default=None)

    def _weights(self) -> dict[Any, int]:
        """The weights of the tenants that are next up, or nothing if no known tenant has a weight above 1."""
        if not any(quota and quota.weight > 1 for quota, _ in self._quotas.values()):
            return {}
        quotas = {tenant: self._quotas.get(tenant, (None, None))[0] for tenant in self._next_up}
        return {tenant: quota.weight if quota else 1 for tenant, quota in quotas.items()}

    def _read_next_page(self) -> None:
        page = self._queue.due_tenants(self._next_page_after)
        is_whole_lap = self._next_page_after is None and page.next_after is None
        self._next_page_after, had_more, self._had_more = page.next_after, self._had_more, {}
        tenants = self._allowed_now(page.due)
        if is_whole_lap or 2 * len(tenants) <= page.size:
            # Among many tenants that are idle or throttled, the few with work would get one turn in a long lap.
            busy = self._allowed_now([*page.oldest_and_newest, *had_more])
            tenants = list(dict.fromkeys(tenants + busy))[: 2 * TENANTS_PER_PAGE]
        self._next_up.extend(sorted(tenants, key=lambda tenant: tenant in had_more))

    def _allowed_now(self, tenants: list[Any]) -> list[Any]:
        """These tenants, without those that are held, or whose quota allows nothing at present."""
        if holds := self._queue.holds:
            tenants = [each for each in tenants if not holds.covers(each, self._clock.now())]
        if (quota := self._spec.quota) is None:
            return tenants
        if unasked := list({each for each in tenants if each not in self._quotas}):
            began = self._clock.monotonic()
            for tenant, answer in self._queue.quotas(unasked, quota).items():
                self._quotas[tenant] = self._checked(answer.quota), answer.tenant_name
            # Time spent in `quota` does not age the cache, or a slow hook's answers would expire as they arrived.
            self._forget_quotas_at += self._clock.monotonic() - began
        now = self._clock.now()
        with_room = [each for each in tenants if each in self._quotas and not allows_nothing(self._quotas[each][0])]
        return [each for each in with_room if self._rate_free_at.get(each, now) <= now]

    def _checked(self, answer: object) -> Quota | None:
        if isinstance(answer, Quota | None):
            return answer
        name = self._spec.name
        wrong = PolicyError(f"{name}.quota returned {answer!r}; return a Quota or None")
        activity = Activity(f"{name}.quota", name)
        self._troubles.begin(activity)
        self._troubles.end(activity, answer if isinstance(answer, Exception) else wrong)
        return NOTHING  # A limit that cannot be read is not thereby lifted.
