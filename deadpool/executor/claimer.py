"""Sizes claims to what this worker can start soon, and gives each job its turn."""

import functools
import itertools
from collections.abc import Mapping
from datetime import datetime

from deadpool.executor import verdicts
from deadpool.executor.crew import Crew
from deadpool.executor.holdings import Holdings
from deadpool.executor.lane import Lane
from deadpool.executor.setting import Setting
from deadpool.executor.turns import Turns
from deadpool.store import claims, placing
from deadpool.store.grouping import grouped
from deadpool.store.queue import signature
from deadpool.store.wants import Haul, Request, Want

MOST_UNRECORDED = 2000


class Claimer:
    def __init__(self, setting: Setting, holdings: Holdings, lanes: Mapping[str, Lane]) -> None:
        self._setting, self._holdings, self._lanes = setting, holdings, lanes
        tenanted = [lane for lane in lanes.values() if lane.spec.model and lane.queue.tenant is not None]
        self.turns = {lane: Turns(setting, lane) for lane in tenanted}
        self._turn = itertools.count(1)
        self.errors: dict[str, Exception] = {}
        """By table, for those that cannot be claimed from."""
        self.contention: Exception | None = None
        """Set when a claim has given up waiting for a lock."""
        self.held_back = False
        """Whether a job with due work is waiting for an outage to end."""

    def step(self) -> bool:
        """Make one claim for each job that has work and a turn. Returns whether any was made."""
        due = sorted((lane for lane in self._lanes.values() if lane.due), key=lambda lane: lane.last_turn)
        free = [lane for lane in due if not self._holdings.outages.hold(lane.spec)]
        self.held_back = len(free) < len(due)
        if self.held_back:
            self._holdings.outages.bell.set()
        portions: dict[Lane, int] = {}
        if due and self._holdings.recorder.backlog() < MOST_UNRECORDED:
            for crew in {lane.crew for lane in free}:
                hungry = [lane for lane in free if lane.crew is crew and len(lane.waiting) <= lane.low_water]
                portions |= self._portions(crew, hungry)
        # Even with no thread free, a new occurrence must be held against its limit, or overlaps would pile up.
        portions |= {
            lane: 0
            for lane in due
            if lane not in portions and not lane.spec.model and lane.news and lane.spec.skips_overlap
        }
        # Jobs that share a limit get its free slots in turn, so each table and key is claimed for apart, in that order.
        together = grouped(portions, lambda lane: (lane.queue, lane.spec.shared_key)).values()
        for lanes in sorted(together, key=lambda lanes: max(lane.last_turn for lane in lanes)):
            self._try_claim({lane: portions[lane] for lane in lanes})
        return bool(portions)

    def _portions(self, crew: Crew, lanes: list[Lane]) -> dict[Lane, int]:
        """How many calls each lane may claim. One that does not fit holds up the rest, and so cannot starve."""
        room = crew.room(self._setting.clock.monotonic()) + 1e-9
        even = room / max(len(lanes), 1)
        portions: dict[Lane, int] = {}
        for lane in lanes:
            calls = min(int(min(room, max(even, lane.cost)) / lane.cost), lane.spec.batch_size)
            if not lane.spec.recoveries:
                # A row that is claimed and not yet started would be failed if this worker died.
                busy = sum(attempt.crew is crew for attempt in self._holdings.active()) + sum(portions.values())
                calls = min(calls, crew.size - busy)
            if calls < 1:
                break
            limit = lane.spec.concurrency
            portions[lane] = calls
            room -= min(calls, limit.n if limit else calls) * lane.cost
        return portions

    def _try_claim(self, portions: dict[Lane, int]) -> None:
        for lane in portions:
            lane.begin_claim()
        first = next(iter(portions))
        try:
            if first.spec.model:
                self._claim_intents(first, portions[first])
            else:
                self._claim_occurrences(portions)
            self.errors.pop(first.queue.table.name, None)
        except Exception as error:
            if self._setting.database.is_outage(error):
                raise
            if self._setting.database.is_contention(error):
                self.contention = error
            else:
                self.errors[first.queue.table.name] = error
            self._setting.reporter.trouble(f"claiming from {first.queue.table.name}", error, first.spec.name)
        finally:
            for lane, calls in portions.items():
                lane.claiming = False
                if calls and not lane.blocked:  # One that a limit has turned away keeps its place in the line.
                    lane.last_turn = next(self._turn)

    def _claim_occurrences(self, portions: dict[Lane, int]) -> None:
        wants = [Want(lane.spec, lane.spec.name, calls) for lane, calls in portions.items()]
        haul = self._claim(next(iter(portions)), wants, sum(portions.values()), sum(portions.values()))
        for lane, want in zip(portions, wants, strict=True):
            lane.due, lane.blocked = lane.due or want.more, want.blocked
        for each in haul.skipped:
            self._holdings.announce(self._lanes[each.claim.job], [each])

    def _claim_intents(self, lane: Lane, calls: int) -> None:
        rows, turns = lane.spec.batch_size if lane.spec.batched else calls, self.turns.get(lane)
        wants = turns.next_wants(rows) if turns else [Want(lane.spec, None, rows)]
        haul = self._claim(lane, wants, rows, calls) if wants else Haul()
        placed = haul.unplaced_since is not None and self._place(lane, haul.unplaced_since)
        yielded = bool(haul.calls) or placed
        more = turns.note(wants, yielded) if turns else wants[0].more and yielded
        lane.due, lane.blocked = lane.due or more, any(want.blocked for want in wants) or (more and lane.blocked)
        for at in (*(want.free_at for want in wants), turns.first_free_at() if turns else None):
            lane.wake_by(at)

    def _claim(self, lane: Lane, wants: list[Want], rows: int, calls: int) -> Haul:
        setting, holdings = self._setting, self._holdings
        request = Request(
            lane.queue, wants, rows, calls, signature(setting.worker), setting.lease, holdings.takes_recovered
        )
        haul = claims.claim(setting.database, request)
        for job, its_calls in grouped(haul.calls, lambda call: call[0].job).items():
            self._lanes[job].last_turn = next(self._turn)
            holdings.accept(self._lanes[job], its_calls)
        return haul

    def _place(self, lane: Lane, since: datetime) -> bool:
        place = functools.partial(verdicts.placed, lane.spec)
        outcomes = placing.place_new(self._setting.database, lane.spec, since, place)
        self._holdings.announce(lane, outcomes)
        return bool(outcomes)
