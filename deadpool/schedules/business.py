"""Business days: dropping the instants on closed days, or rolling them to an open one."""

from collections.abc import Container, Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from heapq import merge
from threading import RLock

from deadpool.schedules.base import Builtin, Schedule, intended_walls, walk, zone_of
from deadpool.schedules.combinations import Refinement
from deadpool.schedules.instants import DAY, EARLIEST, TICK, ScheduleError, ascending, shifted
from deadpool.schedules.text import WEEKDAYS, Weekdays, choice, listed, parse_weekdays
from deadpool.schedules.zones import change_between, first_instant, offset_at, wall_in

_LONGEST_CLOSURE = 366  # More closed days in a row than this is an error.
_MOST_DROPPED_DAYS = 2000  # If this many days with instants are closed, with no open one between, the search fails.

# A container that fills itself on demand can answer "open" to one thread while another is still filling that year.
_holidays_lock = RLock()


class BusinessDays(Refinement):
    """The schedule that `on_business_days` returns."""

    __slots__ = ("_holidays", "_roll", "_weekend")

    def __init__(self, base: Schedule, holidays: Container[date], weekend: Weekdays, roll: str | None) -> None:
        self._base = base
        self._holidays = _checked_holidays(holidays)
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
            own = walk(
                self._base, max(start, _start_of_day(day, zone) - TICK), min(end, _start_of_day(day + DAY, zone) - TICK)
            )
            rolled = (self._rolled_instants(source, day, start, zone) for source in self._days_rolled_to(day))
            for instant in ascending(merge(own, *rolled), start):
                if instant > end:
                    return
                yield instant
                start = instant

    def _open_days(self, start: datetime, horizon: datetime, zone: tzinfo) -> Iterator[date]:
        """The open days, from about `start` on, that have instants of their own or rolled to them."""
        day, dropped = wall_in(start, zone).date(), 0
        if self._roll == "next":
            day = min([day, *self._closed_days_beside(day, -DAY)])
        while instant := next(walk(self._base, _start_of_day(day, zone) - TICK, horizon), None):
            day = max(day, wall_in(instant, zone).date())
            if self._roll or not self._is_closed(day):
                step = -DAY if self._roll == "previous" else DAY
                day += len(self._closed_days_beside(day - step, step)) * step
                yield day
                day, dropped = max([day, *self._days_rolled_to(day)]), 0
            elif (dropped := dropped + 1) > _MOST_DROPPED_DAYS:
                raise ScheduleError(f"'{self._base}' never falls on a business day; check the holidays or give roll=")
            day += DAY

    def _days_rolled_to(self, day: date) -> list[date]:
        """The closed days whose instants roll to the open day `day`."""
        return self._closed_days_beside(day, -DAY if self._roll == "next" else DAY) if self._roll else []

    def _closed_days_beside(self, day: date, step: timedelta) -> list[date]:
        """The closed days in a row just after `day`, or just before it if `step` is negative; nearest first."""
        closed: list[date] = []
        while self._is_closed(day := day + step):
            closed.append(day)
            if len(closed) > _LONGEST_CLOSURE:
                raise ScheduleError(f"'{self}' finds no open day within a year of {closed[0]}; check the holidays")
        return closed

    def _is_closed(self, day: date) -> bool:
        with _holidays_lock:
            return day.weekday() in self._weekend or day in self._holidays

    def _rolled_instants(self, source: date, target: date, start: datetime, zone: tzinfo) -> Iterator[datetime]:
        """The instants of the closed day `source`, in order, moved to the same times of day on `target`."""
        before_day = _start_of_day(source, zone) - TICK
        end_of_day = _start_of_day(source + DAY, zone) - TICK
        since = max(before_day, first_instant(wall_in(start, zone) - (target - source), zone))

        def moved(wall: datetime) -> datetime:
            return first_instant(datetime.combine(target, wall.time()), zone)

        def moved_range(after: datetime, until: datetime) -> Iterator[datetime]:
            return (moved(wall_in(at, zone)) for at in walk(self._base, max(after, since), until))

        if offset_at(before_day, zone) == offset_at(end_of_day, zone):
            return moved_range(before_day, end_of_day)
        # Around a clock change, times of day are out of order, and 02:30 may have run at 03:00. It must roll as 02:30,
        # or it would not merge with the open day's own 02:30.
        change = change_between(before_day, end_of_day, zone)
        early, late = max(before_day, change.at - change.length - TICK), min(end_of_day, change.at + change.length)
        intended = (intended_walls(self._base, at, zone) or [wall_in(at, zone)] for at in walk(self._base, early, late))
        return merge(
            moved_range(before_day, early),
            sorted(moved(wall) for walls in intended for wall in walls),
            moved_range(late, end_of_day),
        )

    def _compared_values(self) -> tuple[object, ...]:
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
        return self._text_with_base(words)


def _start_of_day(day: date, zone: tzinfo) -> datetime:
    return first_instant(datetime.combine(day, time()), zone)


def _checked_holidays(holidays: Container[date]) -> Container[date]:
    """Return `holidays`, or raise if it could never match a date. A copy of a lazy container would be empty."""
    if isinstance(holidays, str | bytes) or not isinstance(holidays, Container):
        raise ScheduleError(f"on_business_days' holidays is {holidays!r}; use a container of dates, such as a set")
    if isinstance(holidays, list | tuple | set | frozenset) or type(holidays) is dict:
        for day in holidays:
            if not isinstance(day, date) or isinstance(day, datetime):
                raise ScheduleError(f"on_business_days' holidays holds {day!r}; use dates, such as date(2030, 12, 25)")
    return holidays
