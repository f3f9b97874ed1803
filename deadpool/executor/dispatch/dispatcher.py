"""The dispatcher's step: read the inbox, poll, recover, plan, claim."""

import math
import threading
from collections.abc import Mapping
from datetime import datetime, timedelta

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.bulkheads import Bulkheads
from deadpool.executor.dispatch.capacity import HORIZON
from deadpool.executor.dispatch.claimer import Claimer
from deadpool.executor.dispatch.job_state import JobState
from deadpool.executor.dispatch.planner import Planner
from deadpool.executor.dispatch.recovery import Recovery
from deadpool.executor.dispatch.stalls import Stalls, find_stalls
from deadpool.executor.dispatch.table_polls import TablePolls
from deadpool.executor.inbox import DrainRequested, Inbox, PollRequested, RowsRecorded, WakeUp
from deadpool.executor.maintenance.leases import LeaseRenewer
from deadpool.executor.options import Options
from deadpool.executor.reporting.tracing import Tracer
from deadpool.grouping import grouped
from deadpool.store import WAKEUP_GAP, Backlog, Clock, Poller, QueueTable, TableLocked, TablePoll

POLL_AFTER_WAKEUP = 2.5 * WAKEUP_GAP
TOO_LONG_WAITING = 2 * HORIZON


class Dispatcher:
    """Finds due work, and claims it. One thread calls `step`, and owns all the state here and in the parts.

    Other threads send messages to the inbox, and read only `stalls`. The thread itself uses only Deadpool's own tables,
    and runs none of the application's code: all else is a call through `bulkheads`.
    """

    def __init__(
        self,
        *,
        jobs: Mapping[str, JobState],
        inbox: Inbox,
        bulkheads: Bulkheads,
        poller: Poller,
        planner: Planner,
        recovery: Recovery,
        claimer: Claimer,
        tracker: AttemptTracker,
        renewer: LeaseRenewer,
        tracer: Tracer,
        clock: Clock,
        options: Options,
    ) -> None:
        self._jobs, self._inbox, self._poller = jobs, inbox, poller
        self._planner, self._recovery, self.claimer = planner, recovery, claimer
        self._tracker, self._renewer, self._tracer, self.bulkheads = tracker, renewer, tracer, bulkheads
        self._table_polls = TablePolls(poller, (job.queue for job in jobs.values()), clock, bulkheads)
        self._by_table = grouped(jobs.values(), lambda job: job.queue.table)
        self._clock, self._options = clock, options
        self._by_topic = grouped(jobs.values(), lambda job: job.queue.topic)
        self._with_shared_keys = [job for job in jobs.values() if job.spec.shared_key]
        self._poll_at = -math.inf
        self._throttled_until = -math.inf
        """Until this time, commits may send no wake-up. A poll that begins earlier must be followed by another."""
        self._paused: set[str] = set()
        self._first_expiry: dict[QueueTable, datetime] = {}
        self._drain_waiters: list[threading.Event] = []
        self._arrivals_at_drain_poll: int | None = None
        """The tracker's `arrivals` when a poll began with no attempt left. If no claim follows, all is drained."""
        self._drain_poll_number, self._drain_poll_at = 0, math.inf
        self.stalls = Stalls([], [])

    def step(self) -> float:
        """Find due work, and claim it. Returns the seconds until more is known to be due, apart from the next poll."""
        try:
            claimed = self._find_and_claim_work()
        except Exception:
            self._mark_not_drained()
            raise
        if self.bulkheads.passing_error:
            self._poll_within(self._options.pause_after_error)
        if claimed:
            return 0
        wait = self._until_known_work()
        if wait > 0 and not self._inbox.has_messages:  # One may say that a row is due, such as one just recovered.
            self._end_drains()
        return wait

    def until_poll(self) -> float:
        return min(self._poll_at, self._table_polls.missed_poll_at()) - self._clock.monotonic()

    def plan_only(self) -> None:
        """Take up the jobs' schedules, without starting anything."""
        self._planner.refresh(self._poller.poll_jobs().plans)
        self._planner.step()

    def sweep_all_streams(self) -> None:
        """Have the next claims notice whatever the application has done to streams' rows."""
        for job in self._jobs.values():
            job.upkeep.sweeps_all = True

    def _find_and_claim_work(self) -> bool:
        self._read_inbox()
        self.bulkheads.collect()
        self._wake_jobs_whose_time_has_come()
        if self._drain_needs_poll() or self.until_poll() <= 0 or self._clock.monotonic() >= self._second_look_at():
            self._poll()
        for name in self._planner.step():
            self._jobs[name].wake()
        self._release_rows_that_waited_too_long()
        return self.claimer.step()

    # The inbox

    def _read_inbox(self) -> None:
        for message in self._inbox.pop_all():
            match message:
                case WakeUp(topic) if topic in self._by_topic:
                    for job in self._by_topic[topic]:
                        job.wake()
                    # Wake-ups are throttled and carry no due time, so a poll must follow.
                    self._poll_within(POLL_AFTER_WAKEUP)
                    self._throttled_until = self._clock.monotonic() + WAKEUP_GAP
                case RowsRecorded():
                    self._note_recorded(message)
                case PollRequested():
                    self._poll_within(0)
                    # The listener has just begun, and may have missed a wake-up that throttles the next commits.
                    self._throttled_until = self._clock.monotonic() + WAKEUP_GAP
                case DrainRequested(drained):
                    self._drain_waiters.append(drained)
                    self.sweep_all_streams()
                    self._mark_not_drained()

    def _note_recorded(self, message: RowsRecorded) -> None:
        job = self._jobs[message.job]
        self._planner.note_run_ended(job.spec)
        job.wake_by(message.due_again_at)
        # Another recovered row, the next of its stream or a request to run it again may have been waiting for that one.
        if message.ended_recovered_row or job.spec.streams or job.upkeep.has_had_reruns:
            job.wake()
        if job.spec.limit_keys:
            for each in (job, *self._with_shared_keys):
                each.note_slot_freed()

    # The poll

    def _poll_within(self, seconds: float) -> None:
        self._poll_at = min(self._poll_at, self._clock.monotonic() + seconds)

    def _poll(self) -> None:
        self._poll_at = self._clock.monotonic() + self._options.poll_seconds
        if self._clock.monotonic() < self._throttled_until:
            self._poll_within(POLL_AFTER_WAKEUP)
        self._tracer.look_for_provider()
        self.bulkheads.passing_error = None
        if self._drain_waiters:
            self._poller.look_thoroughly()
        poll = self._poller.poll_jobs()
        self._planner.refresh(poll.plans)
        self._paused = {name for name, plan in poll.plans.items() if plan.paused}
        for request in poll.cancel_requests:
            self._tracker.cancel(request)
        for name in poll.with_reruns & self._jobs.keys() - self._paused:
            self._jobs[name].upkeep.has_had_reruns = True
            self._wake_unless_claiming_for_a_drain(self._jobs[name])
        for name, job in self._jobs.items():
            if job.spec.has_plan:
                job.lacks_slot = False
            if name in self._paused:
                job.due_since = None
                if job.line.waiting:
                    job.runner.release(job.line)
            elif job.spec.has_plan and name in poll.backlogs:
                self._note_backlog(job, poll.backlogs[name])
        self._table_polls.poll(self._note_table, suspects=self._tables_that_hold_every_place())
        self.stalls = find_stalls(self._jobs.values(), self._clock.monotonic(), self._options.stalled_after)

    def _tables_that_hold_every_place(self) -> set[QueueTable]:
        """The tables of the slow attempts on a full runner, which may be waiting for a lock that lets reads through."""
        full = {job.runner for job in self._jobs.values() if not job.runner.places.free}
        long_ago = self._clock.monotonic() - TOO_LONG_WAITING
        holders = (attempt for runner in full for attempt in runner.places.holders.copy())
        return {each.queue.table for each in holders if (each.started_at or math.inf) < long_ago}

    def _note_backlog(self, job: JobState, backlog: Backlog) -> None:
        now, (oldest, upcoming) = self._clock.now(), backlog
        is_due = oldest is not None and oldest <= now
        if is_due or (upcoming and job.spec.streams):  # A parked row may be waiting for one that has been deleted.
            self._wake_unless_claiming_for_a_drain(job)
        if upcoming and upcoming > now:
            job.wake_by(upcoming)
        has_moved_on = oldest is not None and job.oldest_due_at is not None and oldest > job.oldest_due_at
        others_make_progress = has_moved_on and not job.line.waiting
        if not is_due and not job.line.waiting:
            job.due_since = None
        elif job.due_since is None or others_make_progress:
            job.due_since = self._clock.monotonic()
        job.oldest_due_at = oldest

    def _wake_unless_claiming_for_a_drain(self, job: JobState) -> None:
        # A job whose claims are slow and find nothing would otherwise claim without a break, and never be drained.
        if not (self._drain_waiters and job.is_claiming and job.claim_began_at > self._drain_poll_at):
            job.wake()

    def _note_table(self, table: QueueTable, found: TablePoll | BaseException) -> None:
        self._first_expiry.pop(table, None)
        for job in self._by_table[table]:
            job.queue.is_locked = isinstance(found, TableLocked)
            if not job.spec.has_plan:
                job.lacks_slot = False
            if job.queue.is_locked:
                job.runner.release(job.line)
                job.runner.set_aside(table)
        if isinstance(found, BaseException):
            self._recovery.forget(table)
            return
        if found.any_cancelled:
            self._renewer.renew_all_now()
        for name in found.backlogs.keys() - self._paused:
            self._note_backlog(self._jobs[name], found.backlogs[name])
        if found.first_expiry and found.first_expiry < self._clock.now():
            self._recovery.look(table)
        else:
            self._recovery.forget(table)
            if found.first_expiry:
                self._first_expiry[table] = found.first_expiry

    # Timers

    def _wake_jobs_whose_time_has_come(self) -> None:
        now = self._clock.now()
        for job in self._jobs.values():
            if job.wake_at and job.wake_at <= now:
                job.wake_at = None
                job.wake()
                self._poll_within(POLL_AFTER_WAKEUP)  # To learn when its next row is due.
        for table in [table for table, at in self._first_expiry.items() if at < now]:
            del self._first_expiry[table]
            self._poll_within(POLL_AFTER_WAKEUP)

    def _release_rows_that_waited_too_long(self) -> None:
        """The job has turned out slower than expected, so its rows go back, for workers that are free."""
        now = self._clock.monotonic()
        for job in self._jobs.values():
            if job.line.waiting and now - job.line.oldest_claimed_at() >= TOO_LONG_WAITING:
                job.runner.release(job.line)

    def _second_look_at(self) -> float:
        """When recovery needs a poll. While a slow one is under way, a further one would only spin."""
        return self._recovery.second_look_at() if self._table_polls.all_answered(self._table_polls.number) else math.inf

    def _until_known_work(self) -> float:
        now, jobs = self._clock.now(), self._jobs.values()
        expiries = (at + timedelta(milliseconds=1) for at in self._first_expiry.values())
        times = (self._planner.next_at, *expiries, *(job.wake_at for job in jobs))
        waits = [(at - now).total_seconds() for at in times if at]
        waits.append(self._second_look_at() - self._clock.monotonic())
        return min(*waits, HORIZON if any(job.line.waiting for job in jobs) else math.inf)

    # Draining

    def _drain_needs_poll(self) -> bool:
        arrivals = self._tracker.arrivals
        if not self._drain_waiters or self._arrivals_at_drain_poll == arrivals or self._has_attempts_to_wait_for():
            return False
        if self._renewer.is_renewing:  # Claims would skip a due row that the renewal has locked, and end the drain.
            self._poll_within(POLL_AFTER_WAKEUP)
            return False
        self._arrivals_at_drain_poll, self._drain_poll_number = arrivals, self._table_polls.number + 1
        self._drain_poll_at = self._clock.monotonic()
        return True

    def _has_attempts_to_wait_for(self) -> bool:
        if not self._tracker.abandoned:
            return bool(self._tracker.by_claim)
        # Abandoned code that keeps its slot is waited for, but not for ever.
        since = self._clock.monotonic() - self._options.shutdown_timeout.total_seconds()
        return any(not each.was_abandoned or each.stopped_at > since for each in self._tracker.by_claim.copy().values())

    def _mark_not_drained(self) -> None:
        self._arrivals_at_drain_poll = None

    def _end_drains(self) -> None:
        """Let `drain()` return, after a step that claimed nothing, unless that may be because something failed."""
        if self.bulkheads.passing_error or self.claimer.held_back:
            self._mark_not_drained()
        elif self._drain_waiters and not self._may_yet_find_work():
            while self._drain_waiters:
                self._drain_waiters.pop().set()

    def _may_yet_find_work(self) -> bool:
        return (
            any(job.is_claiming or job.queue.is_locked for job in self._jobs.values())
            or self._arrivals_at_drain_poll != self._tracker.arrivals
            or not self._table_polls.all_answered(self._drain_poll_number)
            or bool(self._planner.being_planned or self._recovery.being_looked_at)
            or self._recovery.second_look_at() < math.inf
        )
