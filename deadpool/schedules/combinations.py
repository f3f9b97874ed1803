"""Schedules made from other schedules."""

from collections.abc import Callable, Iterator
from copy import copy
from datetime import datetime, timedelta, tzinfo
from hashlib import sha256
from heapq import merge
from inspect import iscoroutinefunction
from itertools import chain, pairwise

from deadpool.schedules.base import Builtin, Schedule, anchored, intended_walls, newest_between, own_zone, walk, zone_of
from deadpool.schedules.instants import DAY, EPOCH, FIRST, LAST, TICK, ScheduleError, ascending, positive, shifted, utc
from deadpool.schedules.text import duration_text, instant_text

# Without a limit, `only` would search for ever with a predicate that accepts nothing. It raises after _MOST_REJECTED
# rejections in a row, or after _MANY_REJECTED that span more than _LONGEST_REJECTED.
_MOST_REJECTED = 600_000  # Nearly a week of seconds, or over a year of minutes.
_MANY_REJECTED, _LONGEST_REJECTED = 1000, 50 * 365 * DAY  # 29 February on a given weekday can take 40 years.


class Union(Builtin):
    """The schedule that `a | b` returns. Its zone is that of the first part that has one."""

    __slots__ = ("_parts",)
    _parts: tuple[Schedule, ...]

    def __init__(self, *parts: Schedule) -> None:
        self._parts = tuple(chain.from_iterable(part._parts if isinstance(part, Union) else [part] for part in parts))

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        return ascending(merge(*(walk(part, start, end) for part in self._parts)), start)

    def _own_zone(self) -> tzinfo | None:
        return next(filter(None, map(own_zone, self._parts)), None)

    def _anchored(self, at: datetime) -> Schedule:
        return Union(*(anchored(part, at) for part in self._parts))

    def _intended_walls(self, instant: datetime, zone: tzinfo) -> set[datetime]:
        return {wall for part in self._parts for wall in intended_walls(part, instant, zone)}

    def _compared_values(self) -> tuple[object, ...]:
        return self._parts

    def __repr__(self) -> str:
        return f"({' | '.join(map(repr, self._parts))})"

    def __str__(self) -> str:
        return " and ".join(f"({part})" if isinstance(part, Refinement) else str(part) for part in self._parts)


class Refinement(Builtin):
    """A schedule that drops or moves the instants of one other schedule, its `_base`."""

    __slots__ = ("_base",)
    _base: Schedule

    def _own_zone(self) -> tzinfo | None:
        return own_zone(self._base)

    def _anchored(self, at: datetime) -> Schedule:
        anchored_copy = copy(self)
        anchored_copy._base = anchored(self._base, at)
        return anchored_copy

    def _intended_walls(self, instant: datetime, zone: tzinfo) -> set[datetime]:
        return intended_walls(self._base, instant, zone)

    def _text_with_base(self, words: str) -> str:
        return f"({self._base}), {words}" if isinstance(self._base, Union) else f"{self._base}, {words}"


class Only(Refinement):
    """The schedule that `only` returns: the instants that a predicate accepts."""

    __slots__ = ("_predicate",)

    def __init__(self, base: Schedule, predicate: Callable[[datetime], object]) -> None:
        if not callable(predicate) or iscoroutinefunction(predicate):
            raise ScheduleError(f"only's predicate is {predicate!r}; use a plain function, such as lambda t: t.day > 7")
        self._base, self._predicate = base, predicate

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        zone, rejected = zone_of(self._base), 0
        for instant in walk(self._base, start, end):
            if self._predicate(instant.astimezone(zone)):
                yield instant
                start, rejected = instant, 0
                continue
            rejected += 1
            if rejected > _MANY_REJECTED and (rejected > _MOST_REJECTED or instant - start > _LONGEST_REJECTED):
                raise ScheduleError(
                    f"'{self}' rejected {rejected:,} instants in a row after {instant_text(start)}; "
                    "correct the predicate, start from a coarser schedule, or end the search with .during()"
                )

    def _compared_values(self) -> tuple[object, ...]:
        return self._base, self._predicate

    def __repr__(self) -> str:
        return f"{self._base!r}.only({getattr(self._predicate, '__name__', None) or repr(self._predicate)})"

    def __str__(self) -> str:
        name = getattr(self._predicate, "__name__", "")
        return self._text_with_base(f"only when {name if name.isidentifier() else 'a condition holds'}")


class During(Refinement):
    """The schedule that `during` returns: the instants between two bounds, both included."""

    __slots__ = ("_end", "_start")

    def __init__(self, base: Schedule, start: datetime | None, end: datetime | None) -> None:
        self._base = base
        self._start = None if start is None else utc(start, "during's start")
        self._end = None if end is None else utc(end, "during's end")
        if not self._start and not self._end:
            raise ScheduleError("during has neither a start nor an end; give one or both")
        if self._start and self._end and self._start > self._end:
            raise ScheduleError(f"during's start, {start}, is after its end, {end}; swap them")

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        start, end = max(start, shifted(self._start or FIRST, -TICK)), min(end, self._end or LAST)
        return walk(self._base, start, end) if start < end else iter(())

    def _compared_values(self) -> tuple[object, ...]:
        return self._base, self._start, self._end

    def __repr__(self) -> str:
        return f"{self._base!r}.during({self._start!r}, {self._end!r})"

    def __str__(self) -> str:
        sides = {"from": self._start, "until": self._end}
        return self._text_with_base(" ".join(f"{word} {instant_text(side)}" for word, side in sides.items() if side))


class Jitter(Refinement):
    """The schedule that `jitter` returns: each instant, delayed by an amount that depends on its hash.

    No instant is delayed as far as the next, so they keep their order and no two become one.
    """

    __slots__ = ("_most",)

    def __init__(self, base: Schedule, most: timedelta) -> None:
        self._base, self._most = base, positive(most, "jitter's most")

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        # The last instant before the range may be delayed into it.
        previous = newest_between(self._base, shifted(start, -self._most), start, 1)
        ahead = walk(self._base, start, shifted(end, self._most))
        for instant, successor in pairwise(chain(previous, ahead, [LAST])):
            delayed = self._delayed(instant, successor)
            if delayed > end:
                return
            if delayed > start:
                yield delayed

    def _delayed(self, instant: datetime, successor: datetime) -> datetime:
        choices = min(self._most // TICK + 1, max((successor - instant) // TICK, 1))
        # Workers of different releases must agree on this number: do not change how it is drawn.
        drawn = int.from_bytes(sha256(b"%d" % ((instant - EPOCH) // TICK)).digest())
        return instant + drawn % choices * TICK

    def _anchored(self, at: datetime) -> Schedule:
        base = anchored(self._base, at)
        # The job's first run is at the anchor itself. If that instant were kept and delayed, it would run again.
        return self if base == self._base else Jitter(base.during(shifted(at, TICK)), self._most)

    def _compared_values(self) -> tuple[object, ...]:
        return self._base, self._most

    def __repr__(self) -> str:
        return f"{self._base!r}.jitter({self._most!r})"

    def __str__(self) -> str:
        return self._text_with_base(f"up to {duration_text(self._most)} later")


def leaves(schedule: Schedule) -> list[Schedule]:
    """The schedules inside a combination that are not combinations themselves."""
    if isinstance(schedule, Union):
        return [leaf for part in schedule._parts for leaf in leaves(part)]
    return leaves(schedule._base) if isinstance(schedule, Refinement) else [schedule]
