"""WallClock, which turns a rule's wall times into instants.

A *wall time* is what a clock in the zone reads. A clock change skips some (a *gap*) or repeats some (a *fold*).

Subclasses name days and times of day and never see a zone. Python ignores `fold` when it compares two times of one
zone, so arithmetic on aware local times can go backwards.
"""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from heapq import merge
from itertools import takewhile
from typing import Literal

from deadpool.schedules.base import Builtin
from deadpool.schedules.instants import EARLIEST, SECOND, TICK, ascending
from deadpool.schedules.text import choice
from deadpool.schedules.zones import (
    Change,
    change_around,
    change_at_wall,
    instant_at,
    offsets_of,
    parse_zone,
    wall_at,
    wall_in,
)

Gap = Literal["end", "shift", "skip"]
Fold = Literal["first", "last", "both"]
DayTimes = tuple[date, Sequence[int]]  # A date, and its times as sorted seconds since midnight.

_GAPS = {
    "end": "a missing time runs when the gap ends",
    "shift": "a missing time moves by the gap's length",
    "skip": "a missing time is skipped",
}
_FOLDS = {
    "first": "a repeated time runs the first time",
    "last": "a repeated time runs the second time",
    "both": "a repeated time runs twice",
}
# The calendar repeats after this many years. A search that finds nothing in as many years, or in as many clock changes
# in a row, ends there; otherwise it would go on to the year 9999.
CALENDAR_CYCLE = 400


class WallClock(Builtin):
    """A schedule that follows the clocks of a zone."""

    __slots__ = ("_defaults", "_fold", "_gap", "_zone")

    def __init__(
        self, tz: object, gap: Gap | None, fold: Fold | None, defaults: tuple[Gap, Fold] = ("end", "first")
    ) -> None:
        name = type(self).__name__
        self._zone = parse_zone(tz, f"{name}'s tz")
        self._gap = defaults[0] if gap is None else choice(gap, tuple(_GAPS), f"{name}'s gap")
        self._fold = defaults[1] if fold is None else choice(fold, tuple(_FOLDS), f"{name}'s fold")
        self._defaults = defaults

    @abstractmethod
    def _days(self, first: date) -> Iterator[DayTimes]:
        """The days on which the rule fires, from `first` on, each with its times."""

    @abstractmethod
    def _repr_arguments(self) -> str:
        """The arguments before `tz`, as Python source. Equality compares this, so equal rules must spell it alike."""

    @abstractmethod
    def _words(self) -> str:
        """The rule in words, without its zone."""

    def _walls(self, since: datetime) -> Iterator[datetime]:
        """The rule's wall times later than `since`."""
        for day, times in self._days(since.date()):
            midnight = datetime.combine(day, time())
            for index in range(bisect_right(times, (since - midnight) // SECOND), len(times)):
                yield midnight + timedelta(0, times[index])

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        return takewhile(end.__ge__, self._instants(max(start, EARLIEST)))

    def _instants(self, after: datetime) -> Iterator[datetime]:
        """The instants later than `after`. Wall times convert one by one, except around each clock change."""
        since, change = wall_in(after, self._zone), change_around(after, self._zone)
        empty_changes = 0
        while empty_changes < CALENDAR_CYCLE:
            empty_changes += 1
            if change:
                for instant in ascending(merge(*self._sequences_around(change, after)), after):
                    empty_changes = 0
                    yield instant
                since = change.stop + change.length - TICK
            for wall in self._walls(since):
                offset, other = offsets_of(wall, self._zone)
                if offset != other:
                    change = change_at_wall(wall, self._zone)
                    break
                empty_changes = 0
                yield instant_at(wall, offset)
            else:
                return

    def _sequences_around(self, change: Change, after: datetime) -> Iterator[Iterator[datetime]]:
        """The instants around a clock change, as sorted sequences for the caller to merge.

        One sequence would not do: near a change, a later wall time can be an earlier instant.
        """
        start, stop = change.start, change.stop
        if change.is_gap and self._gap == "end" and any(self._walls_within(start, stop)):
            yield iter([change.at])
        uses_old_offset = self._gap == "shift" if change.is_gap else self._fold != "last"
        if uses_old_offset:
            yield self._instants_at_offset(start, stop, change.before, after)
        if not change.is_gap and self._fold != "first":
            yield self._instants_at_offset(start, stop, change.after, after)
        # Times shifted out of a gap land among those just after it, so those must be merged too.
        yield self._instants_at_offset(stop, stop + change.length, change.after, after)

    def _instants_at_offset(
        self, start: datetime, stop: datetime, offset: timedelta, after: datetime
    ) -> Iterator[datetime]:
        """The rule's wall times in [start, stop) as instants at one UTC offset, from `after` on."""
        return (instant_at(wall, offset) for wall in self._walls_within(max(start, wall_at(after, offset)), stop))

    def _walls_within(self, start: datetime, stop: datetime) -> Iterator[datetime]:
        """The rule's wall times in [start, stop)."""
        return takewhile(stop.__gt__, self._walls(start - TICK))

    def _intended_walls(self, instant: datetime, zone: tzinfo) -> set[datetime]:
        change = change_around(instant, zone) if str(zone) == str(self._zone) else None
        if change and change.is_gap and self._gap == "end" and instant == change.at:
            return set(self._walls_within(change.start, change.stop + TICK))
        if change and change.is_gap and self._gap == "shift":
            readings = wall_at(instant, change.before), wall_at(instant, change.after)
            return {wall for wall in readings if any(self._walls_within(wall, wall + TICK))}
        return set()

    def _own_zone(self) -> tzinfo:
        return self._zone

    def _compared_values(self) -> tuple[object, ...]:
        return self._repr_arguments(), str(self._zone), self._gap, self._fold

    def __repr__(self) -> str:
        gap = f", gap={self._gap!r}" if self._gap != self._defaults[0] else ""
        fold = f", fold={self._fold!r}" if self._fold != self._defaults[1] else ""
        return f"{type(self).__name__}({self._repr_arguments()}, tz={str(self._zone)!r}{gap}{fold})"

    def __str__(self) -> str:
        gap = f"; {_GAPS[self._gap]}" if self._gap != self._defaults[0] else ""
        fold = f"; {_FOLDS[self._fold]}" if self._fold != self._defaults[1] else ""
        return f"{self._words()} ({self._zone}{gap}{fold})"


@lru_cache(maxsize=256)
def times_of_day(hours: frozenset[int], minutes: frozenset[int], seconds: frozenset[int]) -> tuple[int, ...]:
    """Every combination of an hour, a minute and a second, as sorted seconds since midnight."""
    return tuple(
        sorted(hour * 3600 + minute * 60 + second for hour in hours for minute in minutes for second in seconds)
    )
