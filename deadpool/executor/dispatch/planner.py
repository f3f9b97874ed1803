"""Keeps jobs' plans current: each instant of a schedule becomes one row, or is counted in a skipped one."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from deadpool.executor.reporting.events import Events
from deadpool.model.claim import Claim, Outcome
from deadpool.model.intent import SKIPPED
from deadpool.model.policies import AfterEach
from deadpool.model.spec import Spec
from deadpool.rules import planning
from deadpool.rules.planning import NewOccurrence, Plan, PlanUpdate
from deadpool.store import Store, Unavailable, WorkerRecord


class Planner:
    """A part of the dispatcher, and used only on its thread. The arithmetic is in `rules/planning.py`."""

    def __init__(self, store: Store, specs: Sequence[Spec], worker: WorkerRecord, events: Events) -> None:
        self._store, self._worker, self._events = store, worker, events
        self._specs = {spec.name: spec for spec in specs if spec.has_plan}
        self._plans: dict[str, Plan] = {}
        self._checked_versions: dict[str, int] = {}
        """The version of each plan that was found to be for our schedule."""
        self._left_alone: set[str] = set()
        """Until the next poll: the jobs that fail to be planned, and those that a newer worker plans."""
        self._last_pass = worker.started_at
        self._workers_alive: list[WorkerRecord] | None = None
        self._must_look = False
        self.next_at: datetime | None = None
        self.errors: dict[str, Exception] = {}

    def refresh(self, stored: Mapping[str, Plan]) -> None:
        """Take in the plans that a poll has read."""
        self._plans = {name: stored[name] for name in self._specs if name in stored}
        self._left_alone, self._workers_alive, self._must_look = set(), None, True

    def note_run_ended(self, spec: Spec) -> None:
        self._must_look |= isinstance(spec.repeat, AfterEach)

    def step(self) -> list[str]:
        """Plan what is due. Returns the jobs that were given rows."""
        now = self._store.clock.now()
        if not self._must_look and (self.next_at is None or now < self.next_at):
            return []
        self._must_look = False
        updates = [update for plan in self._active_plans() if (update := self._try_update(plan, now))]
        if updates:
            plans, skipped = self._store.plans.update(updates)
            self._plans.update({plan.name: plan for plan in plans})
            ours = {update.stored for update in updates}
            self._checked_versions.update({plan.name: plan.version for plan in plans if plan in ours})
            for id, occurrence in skipped.items():
                self._report_missed(id, occurrence)
            # An update that made no rows has only changed the plan, which may now have something due.
            self._must_look = any(not update.occurrences for update in updates)
        self._last_pass = now
        coming = [plan.next_at for plan in self._active_plans() if plan.next_at]
        self.next_at = now if self._must_look else min(coming, default=None)
        return [update.plan.name for update in updates if update.occurrences]

    def _active_plans(self) -> list[Plan]:
        return [plan for plan in self._plans.values() if not plan.paused and plan.name not in self._left_alone]

    def _try_update(self, plan: Plan, now: datetime) -> PlanUpdate | None:
        try:
            update = self._update(self._specs[plan.name], plan, now)
        except Unavailable:
            raise
        except Exception as error:
            self._events.trouble(f"planning {plan.name}", error, plan.name)
            self.errors[plan.name] = error
            self._left_alone.add(plan.name)
            return None
        self.errors.pop(plan.name, None)
        return update

    def _update(self, spec: Spec, plan: Plan, now: datetime) -> PlanUpdate | None:
        if self._checked_versions.get(spec.name) != plan.version:
            if not planning.is_current(spec, plan):
                return self._replace_schedule(spec, plan)
            self._checked_versions[spec.name] = plan.version
        if plan.next_at is None and isinstance(spec.repeat, AfterEach):
            has_run, ended_at = self._store.plans.last_scheduled(spec.name)
            return None if has_run and ended_at is None else planning.after_each(spec, spec.repeat, plan, ended_at)
        return planning.due_occurrences(spec, plan, now)

    def _replace_schedule(self, spec: Spec, plan: Plan) -> PlanUpdate | None:
        """Put our schedule in place of another, unless a worker that started after us has the job."""
        if self._workers_alive is None:
            self._workers_alive = self._store.workers.alive()
        ours = self._worker.started_at, self._worker.id
        if any((each.started_at, each.id) > ours and spec.name in each.jobs for each in self._workers_alive):
            self._left_alone.add(spec.name)
            return None
        return planning.with_new_schedule(spec, plan, self._last_pass)

    def _report_missed(self, id: int, occurrence: NewOccurrence) -> None:
        missed = occurrence.missed
        assert missed is not None
        row = Claim(occurrence.job, id, 0, "", 0, 0, occurrence.scheduled_for, missed.noted_at)
        outcome = Outcome(row, SKIPPED, missed.reason, missed.note or f"missed {missed.instants:,} instant(s)")
        self._events.outcomes(self._specs[occurrence.job], [outcome])
