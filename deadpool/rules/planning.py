"""A job's plan, and the occurrences that are due under its `repeat`, `delay` and `misfire`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from deadpool.model.claim import Missed
from deadpool.model.policies import AfterEach
from deadpool.model.records import WorkerRecord
from deadpool.model.spec import Spec
from deadpool.rules.misfire import MISFIRE, PAUSED, pass_over
from deadpool.schedules import Once, Schedule, anchored, following
from deadpool.schedules.instants import TICK

MOST_PLANNED_AT_ONCE = 1000


class Plan(NamedTuple):
    """A job's place in its schedule: every instant up to `planned_to` is in the ledger, and `next_at` follows."""

    name: str
    version: int
    paused: bool
    resumed_at: datetime | None
    schedule: str | None
    first_seen_at: datetime | None
    planned_to: datetime | None
    next_at: datetime | None


class NewOccurrence(NamedTuple):
    """A row to add to the ledger. It is due at `scheduled_for`, unless `due_at` says otherwise."""

    job: str
    trigger: str
    scheduled_for: datetime
    due_at: datetime | None = None
    payload: str | None = None
    skip_on_overlap: bool = False
    missed: Missed | None = None
    trace_parent: str | None = None
    unique_key: str | None = None


@dataclass(frozen=True, slots=True)
class PlanUpdate:
    """A new plan, to replace the stored one of the same version, and the occurrences that go with it."""

    plan: Plan
    occurrences: Sequence[NewOccurrence] = ()

    @property
    def stored(self) -> Plan:
        """The plan as it is stored once this update has been made."""
        return self.plan._replace(version=self.plan.version + 1)


def is_current(spec: Spec, plan: Plan) -> bool:
    """Whether the stored plan is for the job's schedule as it is now."""
    return plan.schedule == _schedule_text(spec) and _next_instant_agrees(spec, plan)


def may_replace_schedule(job: str, worker: WorkerRecord, alive: Sequence[WorkerRecord]) -> bool:
    """A worker's schedule goes in place of another, unless a worker that started after it has the job."""
    return not any((each.started_at, each.id) > (worker.started_at, worker.id) and job in each.jobs for each in alive)


def with_new_schedule(spec: Spec, plan: Plan, last_pass: datetime) -> PlanUpdate:
    """Put the job's schedule in place of the stored one, which was known to be in force until `last_pass`."""
    plan = plan._replace(schedule=_schedule_text(spec))
    if isinstance(spec.repeat, Schedule) and _next_instant_agrees(spec, plan):
        return PlanUpdate(plan)  # Both schedules have the next instant, so it stays even if it is overdue.
    since = max(last_pass, plan.planned_to or last_pass)  # A new schedule never applies to the past.
    if plan.first_seen_at is None and spec.repeat:
        plan = plan._replace(first_seen_at=since)
        if spec.delay == timedelta(0):
            since -= TICK
    return _planned_to(spec, plan, since, _overdue_in_both_schedules(spec, plan, since))


def after_each(spec: Spec, repeat: AfterEach, plan: Plan, ended_at: datetime | None) -> PlanUpdate:
    """Plan the next run a gap after the last one ended, or after `delay` if there has been none."""
    assert plan.first_seen_at and plan.planned_to
    next_at = ended_at + repeat.gap if ended_at else plan.first_seen_at + (spec.delay or timedelta(0))
    return PlanUpdate(plan._replace(next_at=max(next_at, plan.planned_to)))


def due_occurrences(spec: Spec, plan: Plan, now: datetime) -> PlanUpdate | None:
    """Plan the instants from the plan's next one to `now`, as the job's `misfire` says. None if none is due."""
    first = plan.next_at
    if first is None or first > now:
        return None
    schedule = in_force(spec, spec.repeat, plan.first_seen_at) if isinstance(spec.repeat, Schedule) else Once(first)
    occurrences, through = _occurrences(spec, plan, schedule, first, now)
    return _planned_to(spec, plan, through, occurrences)


def in_force(spec: Spec, repeat: Schedule, first_seen_at: datetime | None) -> Schedule:
    """The schedule, with any `Every` that has no anchor counting from the job's delayed first run."""
    return repeat if spec.delay is None or not first_seen_at else anchored(repeat, first_seen_at + spec.delay)


def _schedule_text(spec: Spec) -> str | None:
    return None if spec.repeat is None else str(spec.repeat)


def _next_instant_agrees(spec: Spec, plan: Plan) -> bool:
    """Whether the stored next instant is the schedule's. This sees a changed lambda, which its text cannot show."""
    if not isinstance(spec.repeat, Schedule):
        return True
    return bool(plan.planned_to and plan.first_seen_at) and _next_at(spec, plan) == plan.next_at


def _overdue_in_both_schedules(spec: Spec, plan: Plan, now: datetime) -> list[NewOccurrence]:
    """The occurrence for an instant of both the old schedule and the new, which came while no worker was up."""
    at = plan.next_at
    if at is None or at > now or not isinstance(spec.repeat, Schedule):
        return []
    shared = following(in_force(spec, spec.repeat, plan.first_seen_at), at - TICK) == at
    return _occurrences(spec, plan, Once(at), at, now)[0] if shared else []


def _next_at(spec: Spec, plan: Plan) -> datetime | None:
    if not isinstance(spec.repeat, Schedule):
        return None
    assert plan.first_seen_at and plan.planned_to
    if spec.delay is not None and plan.planned_to < plan.first_seen_at + spec.delay:
        return plan.first_seen_at + spec.delay
    return following(in_force(spec, spec.repeat, plan.first_seen_at), plan.planned_to)


def _planned_to(spec: Spec, plan: Plan, planned_to: datetime, occurrences: list[NewOccurrence]) -> PlanUpdate:
    plan = plan._replace(planned_to=planned_to)
    return PlanUpdate(plan._replace(next_at=_next_at(spec, plan)), occurrences)


def _occurrences(
    spec: Spec, plan: Plan, schedule: Schedule, first: datetime, now: datetime
) -> tuple[list[NewOccurrence], datetime]:
    """The occurrences from `first` on, and the time up to which they account for every instant."""
    policy = spec.misfire
    assert policy is not None

    def skipped_row(missed: Missed | None) -> list[NewOccurrence]:
        return [NewOccurrence(spec.name, "schedule", first, missed=missed)] if missed else []

    if plan.resumed_at and first <= plan.resumed_at and not spec.catches_up_after_pause:
        return skipped_row(pass_over(schedule, first, plan.resumed_at, 0, PAUSED, now)), plan.resumed_at
    in_grace, missed = now - policy.grace, None
    instants, through = [first], first
    if first < in_grace:
        through = in_grace - TICK
        missed = pass_over(schedule, first, through, policy.runs, MISFIRE, now)
        instants = [*([] if missed else [first]), *schedule.between(missed.until if missed else first, through)]
    late = list(itertools.islice(schedule.between(through, now), MOST_PLANNED_AT_ONCE))
    instants += late
    # Of several instants that are planned together, all but the first would be skipped for overlapping it.
    may_skip = spec.skip_on_overlap and len(instants) == 1 and instants[0] >= in_grace
    to_run = [NewOccurrence(spec.name, "schedule", at, skip_on_overlap=may_skip) for at in instants]
    return skipped_row(missed) + to_run, late[-1] if late else through
