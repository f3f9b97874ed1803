"""Business days: dropping the instants on closed days, or rolling them to an open one."""

from collections.abc import Container, Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from heapq import merge
from threading import RLock

from deadpool.schedules.base import Builtin, Schedule, asked_for, walk, zone_of
from deadpool.schedules.combinations import Refinement
from deadpool.schedules.instants import DAY, EARLIEST, TICK, ScheduleError, ascending, shifted
from deadpool.schedules.text import WEEKDAYS, Weekdays, choice, listed, parse_weekdays
from deadpool.schedules.zones import change_between, first_instant, offset_at, wall_in

_LONGEST_CLOSURE = 366  # Days in a row.
_MOST_DROPPED = 2000  # Closed days in a row that have instants, before we conclude that all of them are.

# A container that fills itself on demand can answer "open" to one thread while another is still filling that year.
_asking = RLock()


class BusinessDays(Refinement):
    __slots__ = ("_holidays", "_roll", "_weekend")

    def __init__(self, base: Schedule, holidays: Container[date], weekend: Weekdays, roll: str | None) -> None:
        self._base = base
        self._holidays = _checked(holidays)
        self._weekend = parse_weekdays(weekend, "on_business_days' weekend")
        self._roll = None if roll is None else choice(roll, ("next", "previous"), "on_business_days' roll")
        if len(self._weekend) == len(WEEKDAYS):
            raise ScheduleError(f"on_business_days' weekend is {weekend!r}, the whole week; leave a day open")
        if not self._roll and isinstance(base, Builtin) and base._falls_only_on(self._weekend):
            raise ScheduleError(f"'{base}' never falls on a business day; change weekend= or give roll=")

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        start, zone = max(start, EARLIEST), zone_of(self._base)
        horizon = shifted(end, (_LONGEST_CLOSURE + 2) * DAY) if self._roll == "previous" else end
        for day in self._open_days(start, horizon, zone):
            own = walk(self._base, max(start, _dawn(day, zone) - TICK), min(end, _dawn(day + DAY, zone) - TICK))
            rolled = (self._rolled(source, day, start, zone) for source in self._rolling_to(day))
            for instant in ascending(merge(own, *rolled), start):
                if instant > end:
                    return
                yield instant
                start = instant

    def _open_days(self, start: datetime, horizon: datetime, zone: tzinfo) -> Iterator[date]:
        """The open days, from about `start` on, that have instants of their own or rolled to them."""
        day, dropped = wall_in(start, zone).date(), 0
        if self._roll == "next":
            day = min([day, *self._closed_run(day, -DAY)])
        while instant := next(walk(self._base, _dawn(day, zone) - TICK, horizon), None):
            day = max(day, wall_in(instant, zone).date())
            if self._roll or not self._is_closed(day):
                step = -DAY if self._roll == "previous" else DAY
                day += len(self._closed_run(day - step, step)) * step
                yield day
                day, dropped = max([day, *self._rolling_to(day)]), 0
            elif (dropped := dropped + 1) > _MOST_DROPPED:
                raise ScheduleError(f"'{self._base}' never falls on a business day; check the holidays or give roll=")
            day += DAY

    def _rolling_to(self, day: date) -> list[date]:
        return self._closed_run(day, -DAY if self._roll == "next" else DAY) if self._roll else []

    def _closed_run(self, day: date, step: timedelta) -> list[date]:
        """The closed days that adjoin `day` in one direction."""
        run: list[date] = []
        while self._is_closed(day := day + step):
            run.append(day)
            if len(run) > _LONGEST_CLOSURE:
                raise ScheduleError(f"'{self}' finds no open day within a year of {run[0]}; check the holidays")
        return run

    def _is_closed(self, day: date) -> bool:
        with _asking:
            return day.weekday() in self._weekend or day in self._holidays

    def _rolled(self, source: date, target: date, start: datetime, zone: tzinfo) -> Iterator[datetime]:
        """The instants of `source`, in order, at the same times of day on `target`."""
        eve, last = _dawn(source, zone) - TICK, _dawn(source + DAY, zone) - TICK
        since = max(eve, first_instant(wall_in(start, zone) - (target - source), zone))

        def moved(wall: datetime) -> datetime:
            return first_instant(datetime.combine(target, wall.time()), zone)

        def plainly(after: datetime, until: datetime) -> Iterator[datetime]:
            return (moved(wall_in(at, zone)) for at in walk(self._base, max(after, since), until))

        if offset_at(eve, zone) == offset_at(last, zone):
            return plainly(eve, last)
        # Around a clock change, times of day are out of order, and 02:30 may have run at 03:00. It must roll as 02:30,
        # or it would not merge with the open day's own 02:30.
        change = change_between(eve, last, zone)
        early, late = max(eve, change.at - change.length - TICK), min(last, change.at + change.length)
        asked = (asked_for(self._base, at, zone) or [wall_in(at, zone)] for at in walk(self._base, early, late))
        return merge(plainly(eve, early), sorted(moved(wall) for walls in asked for wall in walls), plainly(late, last))

    def _key(self) -> tuple[object, ...]:
        return self._base, self._weekend, self._roll, self._holidays

    def __hash__(self) -> int:
        return hash((self._base, self._weekend, self._roll))  # Most containers cannot be hashed.

    def __repr__(self) -> str:
        plain = type(self._holidays) in (list, tuple, set, frozenset)
        holidays = repr(self._holidays) if plain else f"<{type(self._holidays).__name__}>"
        weekend = tuple(WEEKDAYS[day][:3].lower() for day in self._weekend)
        return f"{self._base!r}.on_business_days({holidays}, weekend={weekend!r}, roll={self._roll!r})"

    def __str__(self) -> str:
        words = f"moved to the {self._roll} business day if closed" if self._roll else "on business days"
        if self._weekend != (5, 6):
            words += f" (weekend: {listed([WEEKDAYS[day] for day in self._weekend] or ['none'])})"
        return self._after_base(words)


def _dawn(day: date, zone: tzinfo) -> datetime:
    return first_instant(datetime.combine(day, time()), zone)


def _checked(holidays: Container[date]) -> Container[date]:
    """Refuse what would never match a date. The container is kept, not copied: a lazy one starts out empty."""
    if isinstance(holidays, str | bytes) or not isinstance(holidays, Container):
        raise ScheduleError(f"on_business_days' holidays is {holidays!r}; use a container of dates, such as a set")
    if isinstance(holidays, list | tuple | set | frozenset) or type(holidays) is dict:
        for day in holidays:
            if not isinstance(day, date) or isinstance(day, datetime):
                raise ScheduleError(f"on_business_days' holidays holds {day!r}; use dates, such as date(2030, 12, 25)")
    return holidays
