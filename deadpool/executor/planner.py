"""Turns schedules into ledger rows: each instant becomes one row, or is counted in a skipped one."""

from datetime import datetime
from typing import Any

from deadpool.executor import timetable
from deadpool.executor.setting import Setting
from deadpool.model.intent import SKIPPED
from deadpool.model.policies import AfterEach
from deadpool.model.spec import Spec
from deadpool.store import plans, registry
from deadpool.store.outcomes import Outcome
from deadpool.store.plans import Move, Plan
from deadpool.store.queue import Claim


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
            mine = {move.result for move in moves}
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
            if plan.schedule != timetable.words(spec) or not timetable.follows(spec, plan):
                return self._adopt(spec, plan)
            self._agreed[spec.name] = plan.version
        if plan.next_at is None:
            return self._after_last_run(spec.repeat, spec, plan) if isinstance(spec.repeat, AfterEach) else None
        return timetable.plan_due(spec, plan, plan.next_at, now) if plan.next_at <= now else None

    def _adopt(self, spec: Spec, plan: Plan) -> Move | None:
        """Put our schedule in place of another, unless a worker that started after us has the job."""
        self._peers = registry.peers(self._setting.database) if self._peers is None else self._peers
        mine = (self._started_at, self._setting.worker)
        if any((peer.started_at, peer.id) > mine and spec.name in peer.jobs for peer in self._peers):
            self._left_alone.add(spec.name)
            return None
        return timetable.adopt(spec, plan, self._last_pass)

    def _after_last_run(self, repeat: AfterEach, spec: Spec, plan: Plan) -> Move | None:
        has_run, ended_at = plans.last_scheduled(self._setting.database, spec.name)
        return None if has_run and ended_at is None else timetable.after_each(spec, repeat, plan, ended_at)

    def _report(self, skips: list[tuple[Any, dict[str, Any]]]) -> None:
        for key, row in skips:
            claim = Claim(row["job"], key, 0, "", 0, 0, row["job_scheduled_for"], row["job_finished_at"])
            outcome = Outcome(claim, SKIPPED, row["reason"], row["job_error"] or f"missed {row['missed']:,} instant(s)")
            self._setting.reporter.outcomes(self._specs[claim.job], [outcome])
