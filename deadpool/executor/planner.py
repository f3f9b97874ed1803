"""Turns schedules into ledger rows: each instant becomes one row, or is counted in a skipped one."""

import itertools
from datetime import datetime, timedelta
from typing import Any

from deadpool.executor.setting import Setting
from deadpool.model.intent import SKIPPED
from deadpool.model.policies import AfterEach
from deadpool.model.spec import Spec
from deadpool.schedules import Once, Schedule, anchored, count_between, following, newest_between
from deadpool.store import plans, registry
from deadpool.store.outcomes import Outcome
from deadpool.store.plans import Move, Plan
from deadpool.store.queue import Claim

TICK = timedelta(microseconds=1)
MOST_LATE = 1000


class Planner:
    def __init__(self, setting: Setting, started_at: datetime) -> None:
        self._setting, self._started_at = setting, started_at
        self._specs = {name: spec for name, spec in setting.specs.items() if spec.model is None}
        self._plans: dict[str, Plan] = {}
        self._agreed: dict[str, int] = {}
        """The version of each plan that was found to follow from our schedule."""
        self._left_alone: set[str] = set()
        self._last_pass = started_at
        self._peers: list[registry.Peer] | None = None
        self._stale = False
        self.next_at: datetime | None = None
        self.errors: dict[str, Exception] = {}

    def refresh(self, stored: dict[str, Plan]) -> None:
        self._plans = {name: stored[name] for name in self._specs if name in stored}
        self._left_alone, self._peers, self._stale = set(), None, True

    def run_ended(self, spec: Spec) -> None:
        self._stale = self._stale or isinstance(spec.repeat, AfterEach)

    def step(self) -> list[str]:
        """Plan what is due. Returns the jobs that were given rows."""
        now = self._setting.clock.now()
        if not self._stale and (self.next_at is None or now < self.next_at):
            return []
        self._stale = False
        moves = [move for plan in self._live() if (move := self._try_move(self._specs[plan.name], plan, now))]
        if moves:
            stored, skips = plans.advance(self._setting.database, moves)
            self._plans.update({plan.name: plan for plan in stored})
            mine = {move.plan._replace(version=move.plan.version + 1) for move in moves}
            self._agreed.update({plan.name: plan.version for plan in stored if plan in mine})
            self._report(skips)
            self._stale = any(not move.rows for move in moves)
        self._last_pass = now
        self.next_at = (
            now if self._stale else min((each.next_at for each in self._live() if each.next_at), default=None)
        )
        return [move.plan.name for move in moves if move.rows]

    def _live(self) -> list[Plan]:
        return [plan for plan in self._plans.values() if not plan.paused and plan.name not in self._left_alone]

    def _try_move(self, spec: Spec, plan: Plan, now: datetime) -> Move | None:
        try:
            move = self._move(spec, plan, now)
        except Exception as error:
            if self._setting.database.is_outage(error):
                raise
            self._setting.reporter.trouble(f"planning {spec.name}", error, spec.name)
            self.errors[spec.name] = error
            self._left_alone.add(spec.name)
            return None
        self.errors.pop(spec.name, None)
        return move

    def _move(self, spec: Spec, plan: Plan, now: datetime) -> Move | None:
        if self._agreed.get(spec.name) != plan.version:
            if plan.schedule != _words(spec) or not _follows(spec, plan):
                return self._adopt(spec, plan)
            self._agreed[spec.name] = plan.version
        if plan.next_at is None:
            return self._after_last_run(spec.repeat, spec, plan) if isinstance(spec.repeat, AfterEach) else None
        return _plan_due(spec, plan, plan.next_at, now) if plan.next_at <= now else None

    def _adopt(self, spec: Spec, plan: Plan) -> Move | None:
        """Put our schedule in place of another, unless a worker that started after us has the job."""
        self._peers = registry.peers(self._setting.database) if self._peers is None else self._peers
        mine = (self._started_at, self._setting.worker)
        if any((peer.started_at, peer.id) > mine and spec.name in peer.jobs for peer in self._peers):
            self._left_alone.add(spec.name)
            return None
        plan = plan._replace(schedule=_words(spec))
        if isinstance(spec.repeat, Schedule) and _follows(spec, plan):
            return Move(plan)  # The next instant is one of ours too, so it stands even if it is overdue.
        # Never the past: only what follows the last moment at which we knew the old schedule to be in force.
        since = max(self._last_pass, plan.planned_to or self._last_pass)
        if plan.first_seen_at is None and spec.repeat:
            plan = plan._replace(first_seen_at=since)
            since -= TICK if spec.delay == timedelta(0) else timedelta(0)
        plan = plan._replace(planned_to=since)
        return Move(plan._replace(next_at=_next_at(spec, plan)))

    def _after_last_run(self, repeat: AfterEach, spec: Spec, plan: Plan) -> Move | None:
        assert plan.first_seen_at and plan.planned_to
        has_run, ended_at = plans.last_scheduled(self._setting.database, spec.name)
        if has_run and ended_at is None:
            return None
        next_at = ended_at + repeat.gap if ended_at else plan.first_seen_at + (spec.delay or timedelta(0))
        return Move(plan._replace(next_at=max(next_at, plan.planned_to)))

    def _report(self, skips: list[tuple[Any, dict[str, Any]]]) -> None:
        for key, row in skips:
            claim = Claim(row["job"], key, 0, "", 0, 0, row["job_scheduled_for"], row["job_finished_at"])
            outcome = Outcome(claim, SKIPPED, row["reason"], row["job_error"] or f"missed {row['missed']:,} instant(s)")
            self._setting.reporter.outcomes(self._specs[claim.job], [outcome])


def _words(spec: Spec) -> str | None:
    return None if spec.repeat is None else str(spec.repeat)


def _follows(spec: Spec, plan: Plan) -> bool:
    """Whether the stored next instant is the one that we would give. This sees changes that words cannot show."""
    if not isinstance(spec.repeat, Schedule):
        return True
    return bool(plan.planned_to and plan.first_seen_at) and _next_at(spec, plan) == plan.next_at


def _next_at(spec: Spec, plan: Plan) -> datetime | None:
    if not isinstance(spec.repeat, Schedule):
        return None
    assert plan.first_seen_at and plan.planned_to
    if spec.delay is not None and plan.planned_to < plan.first_seen_at + spec.delay:
        return plan.first_seen_at + spec.delay
    return following(_in_force(spec, spec.repeat, plan), plan.planned_to)


def _in_force(spec: Spec, repeat: Schedule, plan: Plan) -> Schedule:
    return repeat if spec.delay is None or not plan.first_seen_at else anchored(repeat, plan.first_seen_at + spec.delay)


def _plan_due(spec: Spec, plan: Plan, first: datetime, now: datetime) -> Move:
    """Rows for the instants from `first` to `now`, as the job's `misfire` says."""
    schedule = _in_force(spec, spec.repeat, plan) if isinstance(spec.repeat, Schedule) else Once(first)
    if plan.resumed_at and first <= plan.resumed_at:
        through = plan.resumed_at
        rows, _ = _skip(spec, schedule, first, through, 0, "paused", now)
    else:
        in_grace = now - spec.misfire.grace
        rows, instants, through = [], [first], first
        if first < in_grace:
            through = in_grace - TICK
            rows, instants = _skip(spec, schedule, first, through, spec.misfire.runs, "misfire", now)
        late = list(itertools.islice(schedule.between(through, now), MOST_LATE))
        instants, through = instants + late, late[-1] if late else through
        # Several that are planned together would otherwise all but the first be skipped for overlapping it.
        alone = len(instants) == 1 and instants[0] >= in_grace
        rows += [plans.new_row(spec.name, "schedule", at, impatient=alone and spec.skips_overlap) for at in instants]
    plan = plan._replace(planned_to=through)
    return Move(plan._replace(next_at=_next_at(spec, plan)), rows)


def _skip(
    spec: Spec, schedule: Schedule, first: datetime, end: datetime, spare: int, reason: str, now: datetime
) -> tuple[list[dict[str, Any]], list[datetime]]:
    """One skipped row for the instants from `first` to `end`, and the newest `spare` of them, which it leaves out."""
    newest = [first, *newest_between(schedule, first, end, spare + 1)][-spare - 1 :]
    if len(newest) <= spare:
        return [], newest
    later, exact = count_between(schedule, first, end)
    missed = 1 + later - spare
    row = plans.new_row(spec.name, "schedule", first, job_state=SKIPPED, reason=reason, job_finished_at=now)
    note = None if exact else f"missed at least {missed:,} instants"
    return [row | {"missed": missed, "missed_until": newest[0], "job_error": note}], newest[1:]
