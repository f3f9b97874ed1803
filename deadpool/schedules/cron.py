"""Cron expressions. cronsim reads the fields and finds the days."""

import re
from collections.abc import Container, Iterator
from datetime import UTC, date, datetime, time, tzinfo
from functools import lru_cache
from itertools import islice

from cronsim import CronSim, CronSimError

from deadpool.schedules.instants import DAY, ScheduleError
from deadpool.schedules.text import WEEKDAYS, checked_rule_text, listed
from deadpool.schedules.wallclock import DayTimes, Fold, Gap, WallClock, times_of_day

_FIELDS = {  # Name: how many values it has, and what they are.
    "second": (60, "0-59"),
    "minute": (60, "0-59"),
    "hour": (24, "0-23"),
    "day-of-month": (31, "1-31, L or LW"),
    "month": (12, "1-12 or JAN-DEC"),
    "day-of-week": (7, "0-7, SUN-SAT, 5L or FRI#2"),
}
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MONTHS = "January February March April May June July August September October November December"
_LONG_NAMES = re.compile("|".join([*WEEKDAYS, *_MONTHS.split()]).upper())
_SAMPLE_TIME = datetime(2040, 1, 1)  # Where trial searches start. Earlier, a zone's past rules could affect the answer.


class Cron(WallClock):
    """A cron expression on the clocks of `tz`, which is required. It has five fields, or six with `seconds=True`.

    If the minute or hour field starts with `*` it follows real time through a clock change (`gap="skip"`,
    `fold="both"`). Otherwise it names fixed times, which behave as `Daily`'s do.
    """

    __slots__ = ("_fields", "_seconds")

    def __init__(
        self,
        text: str,
        *,
        tz: str | tzinfo | None = None,
        seconds: bool = False,
        gap: Gap | None = None,
        fold: Fold | None = None,
    ) -> None:
        if not isinstance(seconds, bool):
            raise ScheduleError(f"Cron's seconds is {seconds!r}; use True for six fields with the seconds first")
        self._fields = _parse(checked_rule_text(text, "Cron's text", "30 7 * * mon-fri"), seconds)
        self._seconds = seconds
        real_time = self._fields[1].startswith("*") or self._fields[2].startswith("*")
        super().__init__(tz, gap, fold, ("skip", "both") if real_time else ("end", "first"))
        if self.next_after(_SAMPLE_TIME.replace(tzinfo=UTC)) is None:
            raise ScheduleError(f"Cron {text!r} never fires in {self._zone}; check its days against its months")

    def _days(self, first: date) -> Iterator[DayTimes]:
        times = _times(*self._fields[:3])
        while day := _first_day(self._fields[3:], first):
            yield day, times
            first = day + DAY

    def _falls_only_on(self, weekdays: Container[int]) -> bool:
        sample = islice(self._days(date(2000, 1, 1)), 50)
        return all(day.weekday() in weekdays for day, _ in sample)

    def _repr_arguments(self) -> str:
        return f"{' '.join(self._fields)!r}, seconds=True" if self._seconds else repr(" ".join(self._fields[1:]))

    def _words(self) -> str:
        words = CronSim(" ".join(self._fields), _SAMPLE_TIME).explain()
        return words[0].lower() + words[1:]


@lru_cache(maxsize=1024)
def _parse(text: str, seconds: bool) -> tuple[str, ...]:
    """Split an expression into six checked fields, seconds first, in the spelling that cronsim reads."""
    fields = re.sub(r",\s+", ",", text).upper().split()
    if text.startswith("@"):
        if text.lower() not in _NICKNAMES:
            raise ScheduleError(f"Cron's text is {text!r}; use five fields, {listed(_NICKNAMES, 'or')}")
        fields = ["0", *_NICKNAMES[text.lower()].split()]
    elif len(fields) != (6 if seconds else 5):
        fix = (
            "write six, seconds first, or leave seconds=True out" if seconds else "write five, or six with seconds=True"
        )
        raise ScheduleError(f"Cron {text!r} has {len(fields)} fields; {fix}")
    elif not seconds:
        fields.insert(0, "0")
    return tuple(_checked_field(name, value, text) for name, value in zip(_FIELDS, fields, strict=True))


def _checked_field(name: str, typed: str, text: str) -> str:
    """Check one field of the expression `text`, and return it in the spelling that cronsim reads."""
    size, allowed = _FIELDS[name]
    problem = f"Cron {text!r}: the {name} field is {typed!r}"
    value = "*" if typed == "?" and name.startswith("day") else _LONG_NAMES.sub(lambda word: word[0][:3], typed)
    if name == "day-of-week":
        value = re.sub(r"\b(?!SUN|0+-)(\w+)-(?:SUN|0)\b", r"\1-7", value)
    try:
        CronSim(" ".join(value if other == name else "*" for other in _FIELDS), _SAMPLE_TIME)
    except (CronSimError, ValueError, RecursionError):
        raise ScheduleError(f"{problem}; use {allowed}, with * for any, lists, rising ranges and /steps") from None
    if any(int(step) > size for step in re.findall(r"/(\d+)", value)):
        raise ScheduleError(f"{problem}, but a step restarts after {size} values; use Every(timedelta(...))")
    return value


@lru_cache(maxsize=256)
def _times(second: str, minute: str, hour: str) -> tuple[int, ...]:
    """The times of day that three fields allow, as sorted seconds since midnight."""
    parsed = CronSim(f"{second} {minute} {hour} * * *", _SAMPLE_TIME)
    return times_of_day(frozenset(parsed.hours), frozenset(parsed.minutes), frozenset(parsed.seconds))


@lru_cache(maxsize=4096)
def _first_day(day_fields: tuple[str, ...], first: date) -> date | None:
    """The first day from `first` on that the three day fields allow, or None if there is none."""
    before_first = datetime.combine(first - DAY, time.max)
    try:
        return next(CronSim(" ".join(("0 0", *day_fields)), before_first)).date()
    except (StopIteration, CronSimError):  # Each field is valid alone, so the error means a day that no month has.
        return None
