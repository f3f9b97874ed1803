"""One turn of a worker's loop: survey, recover, plan, claim."""

import math
import threading
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from deadpool.executor.claimer import Claimer
from deadpool.executor.drains import Drains
from deadpool.executor.holdings import Holdings
from deadpool.executor.keeper import Keeper
from deadpool.executor.lane import HORIZON, Lane
from deadpool.executor.planner import Planner
from deadpool.executor.recovery import Recovery
from deadpool.executor.setting import Setting
from deadpool.model.intent import PENDING
from deadpool.store import hints
from deadpool.store.grouping import grouped
from deadpool.store.outcomes import Outcome
from deadpool.store.survey import Findings, Survey

SOON = 2.5 * hints.QUIET
TOO_LONG_WAITING = 2 * HORIZON


class Loop:
    def __init__(
        self, setting: Setting, holdings: Holdings, keeper: Keeper, lanes: Mapping[str, Lane], started_at: datetime
    ) -> None:
        self._setting, self._clock, self._holdings, self._keeper = setting, setting.clock, holdings, keeper
        self._lanes = lanes
        self._topics = grouped(lanes.values(), lambda lane: hints.topic_of(lane.spec, setting.database))
        self._sharing_keys = [lane for lane in lanes.values() if lane.spec.shared_key]
        self._survey = Survey(setting.database, list(dict.fromkeys(lane.queue for lane in lanes.values())))
        self.planner = Planner(setting, started_at)
        self.claimer = Claimer(setting, holdings, lanes)
        self._recovery = Recovery(setting, holdings, lanes)
        self.bell = threading.Event()
        self.errors: dict[str, Exception] = {}
        """By table, for those that the last survey could not read."""
        self._survey_at = -math.inf
        self._first_expiry: datetime | None = None
        self.drains = Drains(setting, holdings, self._ring)
        holdings.on_room, holdings.on_recorded = self._ring, self._recorded

    def step(self) -> float:
        """Do what is due. Returns the seconds until more is known to be, apart from the next poll."""
        try:
            claimed = self._turn()
        except Exception:
            self.drains.doubt()
            raise
        if claimed:
            return 0
        passing = any(map(self._setting.database.is_passing, self.errors.values()))
        if self.claimer.contention or self.claimer.held_back or passing:
            self.drains.doubt()
        wait = self._until_known_work()
        if wait > 0 and self._recovery.second_look() == math.inf:
            self.drains.nothing_is_due()
        return wait

    def plan(self) -> None:
        """Take up the schedules, without starting anything."""
        self.planner.refresh(self._survey.take().plans)
        self.planner.step()

    def until_poll(self) -> float:
        return self._survey_at - self._clock.monotonic()

    def look_soon(self, after: float = SOON) -> None:
        self._survey_at = min(self._survey_at, self._clock.monotonic() + after)

    def hint(self, topic: int) -> None:
        """Something was committed for the jobs of this topic. Safe to call from any thread."""
        for lane in self._topics.get(topic, ()):
            lane.wake()
            # Hints that follow this one closely are not sent, and a row may be for later.
            self.look_soon()
            self._ring()

    def _turn(self) -> bool:
        self._wake_timers()
        if self.drains.need_survey() or self._clock.monotonic() >= min(self._survey_at, self._recovery.second_look()):
            self._take_survey()
        for job in self.planner.step():
            self._lanes[job].wake()
        self._hand_back_stale()
        return self.claimer.step()

    def _take_survey(self) -> None:
        self._survey_at = self._clock.monotonic() + self._setting.poll_seconds
        self._setting.tracer.refresh()
        self.claimer.contention = None
        findings = self._survey.take()
        self.planner.refresh(findings.plans)
        self.errors = {queue.table.name: error for queue, error in findings.errors.items()}
        for queue, error in findings.errors.items():
            self._setting.reporter.trouble(f"reading {queue.table.name}", error)
        if findings.cancels:
            self._keeper.look_now()
        self._wake_due(findings)
        self._recover(findings)

    def _wake_due(self, findings: Findings) -> None:
        now = self._clock.now()
        for name, lane in self._lanes.items():
            backlog = findings.backlogs.get(lane.queue if lane.spec.model else name)
            if backlog is None or (name in findings.plans and findings.plans[name].paused):
                continue
            if backlog.oldest and backlog.oldest <= now:
                lane.wake()
            lane.wake_by(backlog.upcoming if backlog.upcoming and backlog.upcoming > now else None)

    def _recover(self, findings: Findings) -> None:
        now = self._clock.now()
        self._first_expiry = min((at for at in findings.first_expiry.values() if at and at >= now), default=None)
        for queue in (*findings.first_expiry, *findings.errors):
            expiry = findings.first_expiry.get(queue)
            if expiry and expiry < now:
                self._recovery.look(queue)
            else:
                self._recovery.forget(queue)

    def _wake_timers(self) -> None:
        now = self._clock.now()
        for lane in self._lanes.values():
            if lane.wake_at and lane.wake_at <= now:
                lane.wake_at = None
                lane.wake()
                self.look_soon()
        if self._first_expiry and self._first_expiry < now:
            self._first_expiry = None
            self.look_soon()

    def _hand_back_stale(self) -> None:
        """Rows that turned out slower than expected go back, for workers that are free."""
        now = self._clock.monotonic()
        for lane in self._waiting_lanes():
            if any(now - first.claimed >= TOO_LONG_WAITING for first in list(lane.waiting.copy())[:1]):
                lane.forget_pace()
                self._holdings.hand_back(lane)

    def _recorded(self, lane: Lane, outcomes: Sequence[Outcome]) -> None:
        self.planner.run_ended(lane.spec)
        again = [
            each.recurs_at or each.due_at or each.claim.claimed_at for each in outcomes if each.row_state == PENDING
        ]
        lane.wake_by(min(again, default=None))
        if lane.spec.limited:
            for each in (lane, *self._sharing_keys):
                # Also while a claim is under way, which may have counted this row as running.
                each.due = each.due or each.blocked or each.claiming
        self._ring()

    def _until_known_work(self) -> float:
        now, monotonic = self._clock.now(), self._clock.monotonic()
        expiry = self._first_expiry and self._first_expiry + timedelta(milliseconds=1)
        times = [self.planner.next_at, expiry, *(lane.wake_at for lane in self._lanes.values())]
        waits = [(at - now).total_seconds() for at in times if at] + [self._recovery.second_look() - monotonic]
        return min(*waits, HORIZON if self._waiting_lanes() else math.inf)

    def _waiting_lanes(self) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.waiting]

    def _ring(self) -> None:
        if not self.bell.is_set():
            self.bell.set()
