"""Whose turn it is among the tenants of one intent job."""

import math
from collections import deque
from datetime import datetime
from typing import Any

from deadpool.executor.lane import Lane
from deadpool.executor.setting import Setting
from deadpool.model.errors import PolicyError
from deadpool.model.policies import Quota
from deadpool.store import tenants
from deadpool.store.wants import Want

QUOTA_LIFE = 2.0
FEWEST_IN_A_CLAIM, MOST_IN_A_CLAIM = 8, 50
HELD = Quota(at_most=0)


class Turns:
    """Goes round the tenants in laps, a stretch at a time, so that its memory does not grow with their number."""

    def __init__(self, setting: Setting, lane: Lane) -> None:
        self._setting, self._lane = setting, lane
        self._line: deque[Any] = deque()
        self._cursor: Any = None
        self._busy: dict[Any, None] = {}
        """Tenants that had more to give at their last turn."""
        self._lap_yielded = False
        self._quotas: dict[Any, Quota | None] = {}
        self._names: dict[Any, str] = {}
        self._resting: dict[Any, datetime] = {}
        self._forget_at = -math.inf

    def forget(self) -> None:
        """Have quotas asked for again."""
        self._quotas, self._names, self._resting = {}, {}, {}
        self._forget_at = self._setting.clock.monotonic() + QUOTA_LIFE

    def next_wants(self, rows: int) -> list[Want]:
        if self._setting.clock.monotonic() >= self._forget_at:
            self.forget()
        if not self._line:
            self._line_up()
        count = min(max(rows, FEWEST_IN_A_CLAIM), MOST_IN_A_CLAIM, len(self._line))
        next_up = self._not_held([self._line.popleft() for _ in range(count)])
        return [
            Want(self._lane.spec, tenant, rows, self._quotas.get(tenant), self._names.get(tenant)) for tenant in next_up
        ]

    def note(self, wants: list[Want], yielded: bool) -> bool:
        """Take in how a claim went. Returns False if the job is at its limit, or a whole lap has yielded nothing."""
        unsated = [want for want in wants if want.more or want.job_is_full]
        self._line.extendleft(want.tenant for want in reversed(unsated) if not want.served)
        self._busy.update({want.tenant: None for want in unsated if want.served})
        self._resting.update({want.tenant: want.free_at for want in wants if want.free_at and not want.job_is_full})
        self._lap_yielded |= yielded
        if any(want.job_is_full for want in wants):
            return False
        if self._line or self._cursor is not None:
            return True
        again, self._lap_yielded = self._lap_yielded, False
        return again

    def first_free_at(self) -> datetime | None:
        now = self._setting.clock.now()
        return min((at for at in self._resting.values() if at > now), default=None)

    def _line_up(self) -> None:
        stretch = tenants.walk(self._setting.database, self._lane.queue, self._cursor)
        whole_lap = self._cursor is None and stretch.cursor is None
        self._cursor, busy, self._busy = stretch.cursor, self._busy, {}
        line = self._not_held(stretch.ahead)
        if whole_lap or 2 * len(line) <= stretch.passed:
            # Among many tenants that are idle or throttled, the few with work would get one turn in a long lap.
            line = list(dict.fromkeys(line + self._not_held([*stretch.ends, *busy])))[: 2 * tenants.STRIDE]
        self._line.extend(sorted(line, key=busy.__contains__))

    def _not_held(self, candidates: list[Any]) -> list[Any]:
        spec, now = self._lane.spec, self._setting.clock.now()
        if "quota" in spec.hooks and (new := list({each for each in candidates if each not in self._quotas})):
            answers = tenants.ask_quotas(self._setting.database, self._lane.queue, spec, new)
            self._quotas.update({tenant: self._checked(answer.quota) for tenant, answer in answers.items()})
            self._names.update({tenant: answer.name for tenant, answer in answers.items() if tenant is not None})
            candidates = [each for each in candidates if each in self._quotas]
        return [
            each for each in candidates if self._resting.get(each, now) <= now and not _holds(self._quotas.get(each))
        ]

    def _checked(self, answer: object) -> Quota | None:
        if isinstance(answer, Quota | None):
            return answer
        name = self._lane.spec.name
        wrong = PolicyError(f"{name}.quota returned {answer!r}; return a Quota or None")
        self._setting.reporter.trouble(f"{name}.quota", answer if isinstance(answer, Exception) else wrong, name)
        return HELD  # A limit that cannot be read is not thereby lifted.


def _holds(quota: Quota | None) -> bool:
    return quota is not None and (quota.at_most == 0 or (quota.rate is not None and quota.rate.n == 0))
