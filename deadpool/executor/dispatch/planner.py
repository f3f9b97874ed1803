"""Keeps jobs' plans current: each instant of a schedule becomes one row, or is counted in a skipped one."""

import functools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from deadpool.executor.bulkheads import Bulkheads, Call
from deadpool.executor.maintenance.troubles import Activity
from deadpool.executor.reporting.events import Events
from deadpool.model.claim import Claim, Outcome
from deadpool.model.intent import SKIPPED
from deadpool.model.policies import AfterEach
from deadpool.model.records import WorkerRecord
from deadpool.model.spec import Spec
from deadpool.rules import planning
from deadpool.rules.planning import NewOccurrence, Plan, PlanUpdate
from deadpool.store import Store


class Proposal(NamedTuple):
    """What a job's schedule makes of the stored plan."""

    plan: Plan
    update: PlanUpdate | None
    replaces_schedule: bool


class Planner:
    """A part of the dispatcher. The arithmetic is in `rules/planning.py`.

    A schedule may hold the application's code, so each job's is asked behind a bulkhead.
    """

    def __init__(
        self, store: Store, specs: Sequence[Spec], worker: WorkerRecord, events: Events, bulkheads: Bulkheads
    ) -> None:
        self._store, self._worker, self._events, self._bulkheads = store, worker, events, bulkheads
        self._specs = {spec.name: spec for spec in specs if spec.has_plan}
        self._plans: dict[str, Plan] = {}
        self._checked_versions: dict[str, int] = {}
        """The version of each plan that was found to be for our schedule."""
        self._left_alone: set[str] = set()
        """Until the next poll: the jobs that fail to be planned, and those that a newer worker plans."""
        self.being_planned: set[str] = set()
        self._to_look_at_again: set[str] = set()
        self._proposals: list[Proposal] = []
        self._last_pass = worker.started_at
        self._workers_alive: list[WorkerRecord] | None = None
        self._must_look = False
        self.next_at: datetime | None = None

    def refresh(self, stored: Mapping[str, Plan]) -> None:
        """Take in the plans that a poll has read."""
        self._plans = {name: stored[name] for name in self._specs if name in stored}
        self._left_alone, self._workers_alive, self._must_look = set(), None, True

    def note_run_ended(self, spec: Spec) -> None:
        if isinstance(spec.repeat, AfterEach):
            self._must_look = True
            if spec.name in self.being_planned:  # That call may have seen the run still going.
                self._to_look_at_again.add(spec.name)

    def step(self) -> list[str]:
        """Plan what is due. Returns the jobs that were given rows."""
        now = self._store.clock.now()
        if not self._must_look and not self._proposals and (self.next_at is None or now < self.next_at):
            return []
        self._must_look = False
        self._bulkheads.run([self._call(plan, now) for plan in self._active_plans() if self._needs_a_look(plan, now)])
        proposals, self._proposals = self._proposals, []
        self.being_planned -= {each.plan.name for each in proposals}
        updates = [each.update for each in proposals if self._accept(each) and each.update]
        if updates:
            plans, skipped = self._store.plans.update(updates)
            self._plans.update({plan.name: plan for plan in plans})
            ours = {update.stored for update in updates}
            self._checked_versions.update({plan.name: plan.version for plan in plans if plan in ours})
            for id, occurrence in skipped.items():
                self._report_missed(id, occurrence)
            # An update that made no rows has only changed the plan, which may now have something due.
            self._must_look = any(not update.occurrences for update in updates)
        self._must_look |= bool(self._to_look_at_again - self.being_planned)
        self._to_look_at_again &= self.being_planned
        self._last_pass = now
        coming = [plan.next_at for plan in self._active_plans() if plan.next_at]
        self.next_at = now if self._must_look else min(coming, default=None)
        return [update.plan.name for update in updates if update.occurrences]

    def _active_plans(self) -> list[Plan]:
        left_out = self._left_alone | self.being_planned
        return [plan for plan in self._plans.values() if not plan.paused and plan.name not in left_out]

    def _needs_a_look(self, plan: Plan, now: datetime) -> bool:
        if self._checked_versions.get(plan.name) != plan.version:
            return True
        return isinstance(self._specs[plan.name].repeat, AfterEach) if plan.next_at is None else plan.next_at <= now

    def _call(self, plan: Plan, now: datetime) -> Call[Proposal]:
        def note(call: Call[Proposal]) -> None:
            if call.result:
                self._proposals.append(call.result)
            else:
                self.being_planned.discard(plan.name)
                self._left_alone.add(plan.name)

        self.being_planned.add(plan.name)
        is_checked = self._checked_versions.get(plan.name) == plan.version
        propose = functools.partial(self._propose, self._specs[plan.name], plan, is_checked, now, self._last_pass)
        return Call(Activity(f"planning {plan.name}", plan.name), propose, note)

    def _propose(self, spec: Spec, plan: Plan, is_checked: bool, now: datetime, last_pass: datetime) -> Proposal:
        """This runs behind the bulkhead, and so changes nothing here."""
        if not is_checked and not planning.is_current(spec, plan):
            return Proposal(plan, planning.with_new_schedule(spec, plan, last_pass), True)
        if plan.next_at is None and isinstance(spec.repeat, AfterEach):
            has_run, ended_at = self._store.plans.last_scheduled(spec.name)
            is_running = has_run and ended_at is None
            return Proposal(plan, None if is_running else planning.after_each(spec, spec.repeat, plan, ended_at), False)
        return Proposal(plan, planning.due_occurrences(spec, plan, now), False)

    def _accept(self, proposal: Proposal) -> bool:
        """Whether to store what is proposed. A schedule that we may not replace is left alone."""
        name = proposal.plan.name
        if not proposal.replaces_schedule:
            self._checked_versions[name] = proposal.plan.version
            return True
        if self._workers_alive is None:
            self._workers_alive = self._store.workers.alive()
        if not planning.may_replace_schedule(name, self._worker, self._workers_alive):
            self._left_alone.add(name)
            return False
        return True

    def _report_missed(self, id: int, occurrence: NewOccurrence) -> None:
        missed = occurrence.missed
        assert missed is not None
        row = Claim(occurrence.job, id, 0, "", 0, 0, occurrence.scheduled_for, missed.noted_at)
        outcome = Outcome(row, SKIPPED, missed.reason, str(missed))
        self._events.outcomes(self._specs[occurrence.job], [outcome])
