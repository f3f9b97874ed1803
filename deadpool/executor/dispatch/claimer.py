"""Makes one claim for each job that has due rows and a turn, and gives the attempts to their runners."""

import functools
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.bulkheads import Bulkheads, Call
from deadpool.executor.dispatch import capacity
from deadpool.executor.dispatch.job_state import JobState
from deadpool.executor.dispatch.tenants import TenantRotation
from deadpool.executor.maintenance.outages import Outages
from deadpool.executor.maintenance.troubles import Activity, Troubles
from deadpool.executor.options import Options
from deadpool.executor.reporting.events import Events
from deadpool.executor.runners.runner import Runner
from deadpool.grouping import grouped
from deadpool.model.claim import new_claim_token
from deadpool.rules import intent_times
from deadpool.rules.allocation import ClaimRequest, ClaimResult
from deadpool.rules.limits import Demand
from deadpool.store import Busy, Clock, IntentQueue, Unavailable

MOST_UNRECORDED = 2000
"""With this many of a table's outcomes waiting to be written, nothing more is claimed from it."""
NOTHING_CLAIMED = ClaimResult([], {})
Portions = dict[JobState, int]
"""How many attempts each job may claim."""


class Fared(NamedTuple):
    """How one job fared in a claim."""

    got_attempts: bool
    has_more: bool
    blocked: bool
    free_at: datetime | None
    may_leave_due_rows: bool
    """Whether a rule of the job's could be why the claim got nothing."""
    needs_upkeep: bool = False
    """Whether more is to be done to its rows, even if it has no room to claim any."""
    lacks_slot: bool = False
    most_parked: Demand | None = None
    """Of the tenants that had more rows parked than claimed, the one that had most parked."""


class Claimer:
    """A part of the dispatcher. Each claim, with the job's `eligible`, `order` and `quota`, is behind a bulkhead."""

    def __init__(
        self,
        clock: Clock,
        options: Options,
        worker_id: str,
        jobs: Mapping[str, JobState],
        events: Events,
        tracker: AttemptTracker,
        outages: Outages,
        bulkheads: Bulkheads,
        troubles: Troubles,
    ) -> None:
        self._clock, self._lease, self._worker_id, self._jobs = clock, options.lease, worker_id, jobs
        self._events, self._tracker, self._outages, self._bulkheads = events, tracker, outages, bulkheads
        self.rotations = {
            job: TenantRotation(job.queue, clock, troubles)
            for job in jobs.values()
            if isinstance(job.queue, IntentQueue) and job.queue.tenant_column is not None
        }
        """Each belongs to its job's claim, while one is under way."""
        sharing = (job for job in jobs.values() if job.spec.shared_key)
        self._by_shared_key = grouped(sharing, lambda job: job.spec.shared_key)
        self._runners = {job.runner for job in jobs.values()}
        self._turn_numbers = itertools.count(1)
        self.held_back = False
        """Whether a job with due rows is waiting for something that will pass, such as an outage."""
        self._is_stopped = False
        self.threads_in_claims: set[int] = set()
        """The threads whose claim is in the database, and so may yet add attempts."""

    def step(self) -> bool:
        """Claim for each job that has due rows and a turn. Returns whether any did."""
        due = [job for job in self._jobs.values() if job.may_have_due_rows and not job.is_claiming]
        for runner in self._runners:
            runner.room_is_wanted = any(job.runner is runner for job in due)
        ordinary, of_reserve = self._portions(due)
        calls = [*self._calls(of_reserve, only_scheduled=True), *self._calls(ordinary, only_scheduled=False)]
        self._bulkheads.run(calls)
        return bool(calls)

    def stop(self) -> None:
        """From any thread: begin no further claim, not even for a job whose own code is about to return."""
        self._is_stopped = True

    def _portions(self, due: list[JobState]) -> tuple[Portions, Portions]:
        """The portions of the runners' ordinary places, and of their reserves."""
        self.held_back = False
        due = sorted(filter(self._may_make_events, due), key=_by_turn)
        ordinary: Portions = {}
        of_reserve: Portions = {}
        for runner, jobs in grouped(filter(self._may_start_attempts, due), lambda job: job.runner).items():
            on_runner = self._attempts_on(runner) if any(not job.spec.recoveries for job in jobs) else 0
            ordinary |= capacity.portions(runner, jobs, on_runner, self._clock.monotonic())
            for line in capacity.lines_to_give_way(runner, jobs, ordinary):
                runner.release(line)
            if runner.needs_reserve and (
                left := [job for job in jobs if job.may_have_scheduled_run and job not in ordinary]
            ):
                of_reserve |= capacity.portions_of_reserve(runner, left, self._clock.monotonic())
        for job in [job for job in ordinary if self._leaves_slot_to_another(job, ordinary)]:
            del ordinary[job]
            job.due_since = None
        # Even with no thread free, a new occurrence must be checked against its limit, or overlaps would pile up.
        # Nor can upkeep wait, since other workers may have room for the rows that it frees.
        to_check = [
            job
            for job in due
            if job.may_have_new_rows and (job.spec.skip_on_overlap or job.upkeep.is_needed) and job not in of_reserve
        ]
        return dict.fromkeys(to_check, 0) | ordinary, of_reserve

    def _attempts_on(self, runner: Runner) -> int:
        """Stuck attempts hold no place. Counting them would stall a job with no recoveries, and each job after it."""
        attempts = self._tracker.active() - self._tracker.stuck()
        return sum(self._jobs[each.spec.name].runner is runner and not each.was_replaced for each in attempts)

    def _leaves_slot_to_another(self, job: JobState, portions: Portions) -> bool:
        """Whether a job of higher priority under the same key is claiming, or is waiting to hear of a free slot."""

        def goes_first(other: JobState) -> bool:
            if other in portions:  # Jobs on one table claim together, and that claim chooses between them.
                return other.queue.table is not job.queue.table
            return other.is_claiming or (other.lacks_slot and not other.may_have_due_rows)

        sharing = self._by_shared_key.get(job.spec.shared_key, ())
        return any(other.spec.priority > job.spec.priority and goes_first(other) for other in sharing)

    def _may_make_events(self, job: JobState) -> bool:
        is_held = self._events.queue.holds_back(job.spec.name)
        self.held_back |= is_held
        return not is_held

    def _may_start_attempts(self, job: JobState) -> bool:
        tracker, table = self._tracker, job.queue.table
        if in_outage := self._outages.hold_back(job.spec):
            self._outages.probe_wanted.set()
        is_held = in_outage or job.queue.is_locked or tracker.recorder.waiting(table) >= MOST_UNRECORDED
        if not (is_held or job.spec.recoveries):  # A crash would fail each row whose outcome is stuck.
            is_held = sum(each.spec is job.spec for each in tracker.stuck()) >= job.runner.places.size
        self.held_back |= is_held
        return not is_held and not tracker.has_too_many_abandoned(job.spec)

    def _calls(self, portions: Portions, *, only_scheduled: bool) -> Iterator[Call[dict[JobState, Fared]]]:
        # One transaction for each table and shared key, the least recently served first, so that jobs which share a
        # limit get its free slots in turn.
        groups = grouped(portions, lambda job: (job.queue.table, job.spec.shared_key)).values()
        for jobs in sorted(groups, key=lambda jobs: max(map(_by_turn, jobs))):
            what = "claiming scheduled runs" if only_scheduled else "claiming"
            under_key = f" under the key {key}" if (key := jobs[0].spec.shared_key) else ""
            activity = Activity.on_table(f"{what}{under_key} from", jobs[0].queue)
            if activity in self._bulkheads.under_way:
                continue
            for job in jobs:
                job.is_claiming, job.claim_began_at, job.may_have_new_rows = True, self._clock.monotonic(), False
                if only_scheduled:
                    job.may_have_scheduled_run = False
                else:
                    job.may_have_due_rows = False
            group = {job: portions[job] for job in jobs}
            work = functools.partial(self._claim_unless_given_up, group, only_scheduled)
            yield Call(activity, work, functools.partial(self._note, group, only_scheduled))

    def _note(self, portions: Portions, only_scheduled: bool, call: Call[dict[JobState, Fared]]) -> None:
        for job, fared in (call.result or {}).items():
            if only_scheduled:
                job.may_have_scheduled_run |= fared.has_more
            else:
                job.may_have_due_rows |= fared.has_more
            # A job with tenants stays blocked until every one of them has been tried.
            job.blocked = fared.blocked or (job in self.rotations and fared.has_more and job.blocked)
            job.lacks_slot = fared.lacks_slot
            job.may_have_new_rows |= fared.needs_upkeep
            job.wake_by(fared.free_at)
            if fared.got_attempts:
                job.last_turn = next(self._turn_numbers)
            elif fared.blocked or (fared.may_leave_due_rows and portions[job] and not only_scheduled):
                job.due_since = None
        for job, attempts in portions.items():
            job.is_claiming = False
            if attempts and not job.blocked:  # A job that a limit has turned away keeps its turn.
                job.last_turn = next(self._turn_numbers)

    # Behind the group's bulkhead. These leave the jobs' states as they are.

    def _claim_unless_given_up(self, portions: Portions, only_scheduled: bool) -> dict[JobState, Fared]:
        try:
            return self._claim_for_group(portions, only_scheduled)
        except (Busy, Unavailable):
            if self._is_stopped:  # A stop ends the statements of a claim that is slow.
                return {}
            raise

    def _claim_for_group(self, portions: Portions, only_scheduled: bool) -> dict[JobState, Fared]:
        first = next(iter(portions))
        if any(job.upkeep.run(claim_follows=portions[job] > 0) for job in portions if job.upkeep.is_needed):
            return dict.fromkeys(portions, Fared(False, True, False, None, True, needs_upkeep=True))
        by_job = self._claim_portions(portions, only_scheduled)
        if not first.queue.streams or self._is_stopped:
            return by_job
        fared = by_job[first]
        # With no claim to park them, rows that are behind another would count as lag.
        is_idle = not (fared.got_attempts or first.line.waiting)
        if (fared.needs_upkeep or is_idle) and first.queue.streams.park_ahead(fared.most_parked):
            return {first: fared._replace(has_more=True, may_leave_due_rows=True, needs_upkeep=True)}
        return {first: fared._replace(needs_upkeep=False)}

    def _claim_portions(self, portions: Portions, only_scheduled: bool) -> dict[JobState, Fared]:
        first = next(iter(portions))
        if not first.spec.has_plan and not portions[first]:
            return {first: Fared(False, True, False, None, False)}
        if first in self.rotations:
            return {first: self._claim_for_tenants(first, portions[first])}
        demands = {job: Demand(job.spec, capacity.most_rows(job, attempts)) for job, attempts in portions.items()}
        rows, attempts = sum(each.most for each in demands.values()), sum(portions.values())
        result, got_any = self._claim(first, list(demands.values()), rows, attempts, only_scheduled)
        may_leave = self._may_leave_due_rows(first, got_any)
        served = {claims[0].job for claims in result.attempts}
        return {
            # If rows were asked for and none could be had, asking again at once would only spin.
            job: Fared(
                job.spec.name in served,
                each.has_more and (got_any or not demand.most),
                each.blocked,
                each.free_at,
                may_leave,
                result.parked > len(result.attempts),
                each.lacks_slot,
            )
            for job, demand in demands.items()
            if (each := result.by_demand.get(demand))
        }

    def _claim_for_tenants(self, job: JobState, attempts: int) -> Fared:
        rotation, rows = self.rotations[job], capacity.most_rows(job, attempts)
        demands = rotation.next_demands(rows)
        earlier = [each for each in self._tracker.active() if each.queue is job.queue] if rotation.has_weights else []
        result, got_any = self._claim(job, demands, rows, attempts, False) if demands else (NOTHING_CLAIMED, False)
        idle_rows = (claim for each in earlier if not each.is_running for claim in each.claims)
        with_idle_rows = {job.queue.stored_tenant(each.tenant) for each in idle_rows}
        rows_wait = len(job.line.waiting) + len(job.runner.places.holders) > job.runner.places.size
        has_more = rotation.note(result.by_demand, got_any, with_idle_rows, rows_wait=rows_wait)
        fared = result.by_demand.values()
        free_at = min(filter(None, (*(each.free_at for each in fared), rotation.first_free_at())), default=None)
        blocked = any(each.blocked for each in fared)
        crowded = {demand: each.parked for demand, each in result.by_demand.items() if each.parked > each.claimed}
        return Fared(
            bool(result.attempts),
            has_more,
            blocked,
            free_at,
            self._may_leave_due_rows(job, got_any),
            bool(crowded),
            any(each.lacks_slot for each in fared),
            max(crowded, key=crowded.__getitem__, default=None),
        )

    def _may_leave_due_rows(self, job: JobState, got_any: bool) -> bool:
        return (
            got_any
            or bool(job.spec.eligible or job.spec.quota or job.queue.holds)
            or not self._tracker.may_claim_recovered
        )

    def _claim(
        self, first: JobState, demands: list[Demand], rows: int, attempts: int, only_scheduled: bool
    ) -> tuple[ClaimResult, bool]:
        """Claim, and pass on what comes of it. Also says whether any row was claimed, parked or scheduled."""
        spec, token = first.spec, new_claim_token(self._worker_id)
        eligible, order = spec.eligible() if spec.eligible else None, _as_list(spec.order()) if spec.order else ()
        may_claim_recovered = self._tracker.may_claim_recovered
        at_once = first.runner.idle_places > 0
        request = ClaimRequest(
            demands, rows, attempts, token, self._lease, may_claim_recovered, eligible, order, only_scheduled, at_once
        )
        # Before the check, so that a stop either prevents this claim or waits for it.
        self.threads_in_claims.add(threading.get_ident())
        try:
            result = NOTHING_CLAIMED if self._is_stopped else first.queue.claim(request)
            for name, attempts_claims in grouped(result.attempts, lambda claims: claims[0].job).items():
                job = self._jobs[name]
                job.runner.add(job.line, self._tracker.accept(job.queue, attempts_claims), capacity.low_water(job))
        finally:
            self.threads_in_claims.remove(threading.get_ident())
        for outcome in result.skipped:
            self._tracker.announce(self._jobs[outcome.claim.job].queue, [outcome])
        scheduled = result.unscheduled_since is not None and self._schedule_new_rows(first, result.unscheduled_since)
        return result, bool(result.attempts or result.parked) or scheduled

    def _schedule_new_rows(self, job: JobState, since: datetime) -> bool:
        assert isinstance(job.queue, IntentQueue)
        outcomes = job.queue.schedule_new_rows(since, functools.partial(intent_times.first_instant, job.spec))
        self._tracker.announce(job.queue, outcomes)
        return bool(outcomes)


def _by_turn(job: JobState) -> tuple[int, int]:
    return -job.spec.priority, job.last_turn


def _as_list(order: Any) -> Sequence[Any]:
    return list(order) if isinstance(order, Sequence) else [order]
