"""The one place where wall times become instants, through gaps and folds.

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
    change_over,
    instant_at,
    offsets_of,
    parse_zone,
    wall_at,
    wall_in,
)

Gap = Literal["end", "shift", "skip"]
Fold = Literal["first", "last", "both"]
Day = tuple[date, Sequence[int]]  # A date, and its times as sorted seconds since midnight.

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
CALENDAR_CYCLE = 400  # Years. What does not happen in that many, or in that many gaps, never does.


class WallClock(Builtin):
    """A schedule that follows the clocks of a zone."""

    __slots__ = ("_fold", "_gap", "_usual", "_zone")

    def __init__(
        self, tz: object, gap: Gap | None, fold: Fold | None, usual: tuple[Gap, Fold] = ("end", "first")
    ) -> None:
        name = type(self).__name__
        self._zone = parse_zone(tz, f"{name}'s tz")
        self._gap = usual[0] if gap is None else choice(gap, tuple(_GAPS), f"{name}'s gap")
        self._fold = usual[1] if fold is None else choice(fold, tuple(_FOLDS), f"{name}'s fold")
        self._usual = usual

    @abstractmethod
    def _days(self, first: date) -> Iterator[Day]:
        """The days that have times, from `first` on."""

    @abstractmethod
    def _arguments(self) -> str:
        """The arguments before `tz`, as Python, spelled one way only."""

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
        since, change = wall_in(after, self._zone), change_around(after, self._zone)
        barren = 0
        while barren < CALENDAR_CYCLE:
            barren += 1
            if change:
                for instant in ascending(merge(*self._passes(change, after)), after):
                    barren = 0
                    yield instant
                since = change.stop + change.length - TICK
            for wall in self._walls(since):
                offset, other = offsets_of(wall, self._zone)
                if offset != other:
                    change = change_over(wall, self._zone)
                    break
                barren = 0
                yield instant_at(wall, offset)
            else:
                return

    def _passes(self, change: Change, after: datetime) -> Iterator[Iterator[datetime]]:
        """Around a change, wall order is not real order. Yield runs that are each in order, to be merged."""
        start, stop = change.start, change.stop
        if change.is_gap and self._gap == "end" and any(self._walls_within(start, stop)):
            yield iter([change.at])
        if self._gap == "shift" if change.is_gap else self._fold != "last":
            yield self._read(start, stop, change.before, after)
        if not change.is_gap and self._fold != "first":
            yield self._read(start, stop, change.after, after)
        yield self._read(stop, stop + change.length, change.after, after)  # Shifted times land among these.

    def _read(self, start: datetime, stop: datetime, offset: timedelta, after: datetime) -> Iterator[datetime]:
        return (instant_at(wall, offset) for wall in self._walls_within(max(start, wall_at(after, offset)), stop))

    def _walls_within(self, start: datetime, stop: datetime) -> Iterator[datetime]:
        return takewhile(stop.__gt__, self._walls(start - TICK))

    def _asked_for(self, instant: datetime, zone: tzinfo) -> set[datetime]:
        change = change_around(instant, zone) if str(zone) == str(self._zone) else None
        if change and change.is_gap and self._gap == "end" and instant == change.at:
            return set(self._walls_within(change.start, change.stop + TICK))
        if change and change.is_gap and self._gap == "shift":
            readings = wall_at(instant, change.before), wall_at(instant, change.after)
            return {wall for wall in readings if any(self._walls_within(wall, wall + TICK))}
        return set()

    def _own_zone(self) -> tzinfo:
        return self._zone

    def _key(self) -> tuple[object, ...]:
        return self._arguments(), str(self._zone), self._gap, self._fold

    def __repr__(self) -> str:
        gap = f", gap={self._gap!r}" if self._gap != self._usual[0] else ""
        fold = f", fold={self._fold!r}" if self._fold != self._usual[1] else ""
        return f"{type(self).__name__}({self._arguments()}, tz={str(self._zone)!r}{gap}{fold})"

    def __str__(self) -> str:
        gap = f"; {_GAPS[self._gap]}" if self._gap != self._usual[0] else ""
        fold = f"; {_FOLDS[self._fold]}" if self._fold != self._usual[1] else ""
        return f"{self._words()} ({self._zone}{gap}{fold})"


@lru_cache(maxsize=256)
def times_of_day(hours: frozenset[int], minutes: frozenset[int], seconds: frozenset[int]) -> tuple[int, ...]:
    """Every combination, as sorted seconds since midnight."""
    return tuple(
        sorted(hour * 3600 + minute * 60 + second for hour in hours for minute in minutes for second in seconds)
    )
