"""What a job's `repeat`, `delay` and `misfire` make of its stored plan. Arithmetic, with no clock and no database."""

import itertools
from datetime import datetime, timedelta
from typing import Any

from deadpool.model.intent import SKIPPED
from deadpool.model.policies import AfterEach
from deadpool.model.spec import Spec
from deadpool.schedules import Once, Schedule, anchored, count_between, following, newest_between
from deadpool.schedules.instants import TICK
from deadpool.store import plans
from deadpool.store.plans import Move, Plan

MOST_LATE = 1000


def words(spec: Spec) -> str | None:
    """The schedule as the plan stores it."""
    return None if spec.repeat is None else str(spec.repeat)


def follows(spec: Spec, plan: Plan) -> bool:
    """Whether the stored next instant is the one that we would give. This sees changes that words cannot show."""
    if not isinstance(spec.repeat, Schedule):
        return True
    return bool(plan.planned_to and plan.first_seen_at) and _next_at(spec, plan) == plan.next_at


def adopt(spec: Spec, plan: Plan, last_pass: datetime) -> Move:
    """Put the job's schedule in place of the stored one, which was known to be in force until `last_pass`."""
    plan = plan._replace(schedule=words(spec))
    if isinstance(spec.repeat, Schedule) and follows(spec, plan):
        return Move(plan)  # The next instant is one of ours too, so it stands even if it is overdue.
    since = max(last_pass, plan.planned_to or last_pass)  # A new schedule never applies to the past.
    if plan.first_seen_at is None and spec.repeat:
        plan = plan._replace(first_seen_at=since)
        since -= TICK if spec.delay == timedelta(0) else timedelta(0)
    return _moved_to(spec, plan, since, _shared_and_overdue(spec, plan, since))


def _shared_and_overdue(spec: Spec, plan: Plan, now: datetime) -> list[dict[str, Any]]:
    """The row for an instant of both the old schedule and the new, which came while no worker was up."""
    at = plan.next_at
    if at is None or at > now or not isinstance(spec.repeat, Schedule):
        return []
    shared = following(in_force(spec, spec.repeat, plan.first_seen_at), at - TICK) == at
    return _rows(spec, plan, Once(at), at, now)[0] if shared else []


def after_each(spec: Spec, repeat: AfterEach, plan: Plan, ended_at: datetime | None) -> Move:
    """The next run, a gap after the last one ended, or after `delay` if there has been none."""
    assert plan.first_seen_at and plan.planned_to
    next_at = ended_at + repeat.gap if ended_at else plan.first_seen_at + (spec.delay or timedelta(0))
    return Move(plan._replace(next_at=max(next_at, plan.planned_to)))


def _next_at(spec: Spec, plan: Plan) -> datetime | None:
    if not isinstance(spec.repeat, Schedule):
        return None
    assert plan.first_seen_at and plan.planned_to
    if spec.delay is not None and plan.planned_to < plan.first_seen_at + spec.delay:
        return plan.first_seen_at + spec.delay
    return following(in_force(spec, spec.repeat, plan.first_seen_at), plan.planned_to)


def in_force(spec: Spec, repeat: Schedule, first_seen_at: datetime | None) -> Schedule:
    """The schedule, with any `Every` that has no anchor counting from the job's delayed first run."""
    return repeat if spec.delay is None or not first_seen_at else anchored(repeat, first_seen_at + spec.delay)


def plan_due(spec: Spec, plan: Plan, first: datetime, now: datetime) -> Move:
    """Rows for the instants from `first` to `now`, as the job's `misfire` says."""
    schedule = in_force(spec, spec.repeat, plan.first_seen_at) if isinstance(spec.repeat, Schedule) else Once(first)
    rows, through = _rows(spec, plan, schedule, first, now)
    return _moved_to(spec, plan, through, rows)


def _moved_to(spec: Spec, plan: Plan, planned_to: datetime, rows: list[dict[str, Any]]) -> Move:
    plan = plan._replace(planned_to=planned_to)
    return Move(plan._replace(next_at=_next_at(spec, plan)), rows)


def _rows(
    spec: Spec, plan: Plan, schedule: Schedule, first: datetime, now: datetime
) -> tuple[list[dict[str, Any]], datetime]:
    """The rows, and the time up to which they stand for every instant."""
    if plan.resumed_at and first <= plan.resumed_at:
        return _skip(spec, schedule, first, plan.resumed_at, 0, "paused", now)[0], plan.resumed_at
    in_grace = now - spec.misfire.grace
    rows: list[dict[str, Any]] = []
    instants, through = [first], first
    if first < in_grace:
        through = in_grace - TICK
        rows, instants = _skip(spec, schedule, first, through, spec.misfire.runs, "misfire", now)
    late = list(itertools.islice(schedule.between(through, now), MOST_LATE))
    instants += late
    # Several that are planned together would otherwise all but the first be skipped for overlapping it.
    alone = len(instants) == 1 and instants[0] >= in_grace
    rows += [plans.new_row(spec.name, "schedule", at, impatient=alone and spec.skips_overlap) for at in instants]
    return rows, late[-1] if late else through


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
