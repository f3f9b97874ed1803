"""Times of day on every day, on some weekdays, or on one day of the month."""

import re
from calendar import monthrange
from collections.abc import Container, Iterator
from datetime import date, tzinfo

from deadpool.schedules.instants import DAY, ScheduleError
from deadpool.schedules.text import WEEKDAYS, Times, Weekdays, clock_text, listed, parse_times, parse_weekdays
from deadpool.schedules.wallclock import DayTimes, Fold, Gap, WallClock


class Daily(WallClock):
    """Each day at `times` ("07:00", "7pm" or a `time`) on the clocks of `tz`, which is required.

    A time that a clock change skips runs when the gap ends; `gap="skip"` drops it and `gap="shift"` moves it by the
    gap's length. A time that occurs twice runs the first time, unless `fold` is "last" or "both".
    """

    __slots__ = ("_times",)

    def __init__(self, *times: Times, tz: str | tzinfo | None = None, gap: Gap = "end", fold: Fold = "first") -> None:
        self._times = parse_times(times, "Daily's time")
        super().__init__(tz, gap, fold)

    def _days(self, first: date) -> Iterator[DayTimes]:
        while True:
            yield first, self._times
            first += DAY

    def _repr_arguments(self) -> str:
        return ", ".join(repr(clock_text(time)) for time in self._times)

    def _words(self) -> str:
        return f"daily at {listed(map(clock_text, self._times))}"


class Weekly(WallClock):
    """On `days` ("mon", "Friday" or "mon-fri") at the time or times `at`. The other options are `Daily`'s."""

    __slots__ = ("_times", "_weekdays")

    def __init__(
        self, *days: Weekdays, at: Times, tz: str | tzinfo | None = None, gap: Gap = "end", fold: Fold = "first"
    ) -> None:
        self._weekdays = parse_weekdays(days, "Weekly's day")
        if not self._weekdays:
            raise ScheduleError("Weekly's day is missing; name one or more, such as Weekly('mon', 'thu', ...)")
        self._times = parse_times(at, "Weekly's at")
        super().__init__(tz, gap, fold)

    def _days(self, first: date) -> Iterator[DayTimes]:
        while True:
            if first.weekday() in self._weekdays:
                yield first, self._times
            first += DAY

    def _falls_only_on(self, weekdays: Container[int]) -> bool:
        return all(day in weekdays for day in self._weekdays)

    def _repr_arguments(self) -> str:
        days = ", ".join(repr(WEEKDAYS[day][:3].lower()) for day in self._weekdays)
        return f"{days}, at={', '.join(map(clock_text, self._times))!r}"

    def _words(self) -> str:
        return f"every {listed(WEEKDAYS[day] for day in self._weekdays)} at {listed(map(clock_text, self._times))}"


class Monthly(WallClock):
    """On `day` of each month at the time or times `at`. The other options are `Daily`'s.

    A day that a short month lacks becomes its last. -1 is the last day, and -2 the day before.
    """

    __slots__ = ("_day", "_times")

    def __init__(
        self, day: int | str, *, at: Times, tz: str | tzinfo | None = None, gap: Gap = "end", fold: Fold = "first"
    ) -> None:
        self._day = _day_of_month(day)
        self._times = parse_times(at, "Monthly's at")
        super().__init__(tz, gap, fold)

    def _days(self, first: date) -> Iterator[DayTimes]:
        month = first.replace(day=1)
        while True:
            _, length = monthrange(month.year, month.month)
            day = month.replace(day=min(self._day, length) if self._day > 0 else max(length + 1 + self._day, 1))
            if day >= first:
                yield day, self._times
            month += length * DAY

    def _repr_arguments(self) -> str:
        return f"{self._day}, at={', '.join(map(clock_text, self._times))!r}"

    def _words(self) -> str:
        day = "the last day" if self._day == -1 else f"day {abs(self._day)}" + (" from the end" * (self._day < 0))
        return f"monthly on {day} at {listed(map(clock_text, self._times))}"


def _day_of_month(value: object) -> int:
    text = str(value).strip().lower() if isinstance(value, int | str) else ""
    match = re.fullmatch(r"(-?\d\d?)(?:st|nd|rd|th)?", "-1" if text == "last" else text)
    if not match or not 1 <= abs(int(match[1])) <= 31:
        raise ScheduleError(f"Monthly's day is {value!r}; use 1 to 31, or count from the end with -1 for the last day")
    return int(match[1])
