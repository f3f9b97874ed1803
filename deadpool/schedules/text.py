"""Reads times of day and weekdays as people type them, and writes times and durations as text.

A parameter named `what` is what an error message calls the value, such as "Daily's time".
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time, timedelta

from deadpool.schedules.instants import TICK, ScheduleError

Times = str | time | Iterable[str | time]
Weekdays = str | Iterable[str]

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_TIME = re.compile(r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)? ?(?:([ap])\.?m\.?)?", re.ASCII)
_NAMED_TIMES = {"midnight": "00:00", "noon": "12:00"}
_MICROSECONDS_IN = {"day": 86_400_000_000, "hour": 3_600_000_000, "minute": 60_000_000, "second": 1_000_000}


def checked_rule_text(value: object, what: str, example: str, most_kib: int = 64) -> str:
    """The text of a cron expression or an RRULE, trimmed. Raises if it is no string, or too long."""
    if not isinstance(value, str):
        raise ScheduleError(f"{what} is {value!r}; use a string, such as {example!r}")
    if len(value.encode(errors="replace")) > most_kib * 1024:
        raise ScheduleError(f"{what} is over {most_kib} KiB ({value[:40]!r}...); shorten it")
    return value.lstrip("\ufeff").strip()


def choice(value: object, choices: Sequence[str], what: str) -> str:
    """The one of `choices` that `value` spells, in any case. Raises if there is none."""
    if isinstance(value, str) and (word := value.strip().lower()) in choices:
        return word
    raise ScheduleError(f"{what} is {value!r}; use {listed(map(repr, choices), 'or')}")


def parse_times(values: object, what: str) -> tuple[int, ...]:
    """Read times of day, as sorted seconds since midnight."""
    if isinstance(values, tuple) and len(values) == 1:
        values = values[0]
    return _parse_times_in_text(values, what) if isinstance(values, str) else _parse_times(values, what)


def _parse_times(values: object, what: str) -> tuple[int, ...]:
    times = {_parse_time(value, what) for value in _items(values)}
    if not times:
        raise ScheduleError(f"{what} is missing; give a time of day, such as '07:00'")
    return tuple(sorted(times))


# A job's `recurrence` builds a schedule for every run of every row.
_parse_times_in_text = functools.lru_cache(maxsize=2048)(_parse_times)


def _parse_time(value: object, what: str) -> int:
    if isinstance(value, time):
        if value.tzinfo or value.microsecond:
            raise ScheduleError(f"{what} is {value!r}; use a time in whole seconds, and give its zone as tz=")
        return value.hour * 3600 + value.minute * 60 + value.second
    text = " ".join(value.lower().split()) if isinstance(value, str) else ""
    if match := _TIME.fullmatch(_NAMED_TIMES.get(text, text)):
        hour, rest, am_or_pm = int(match[1]), int(match[2] or 0) * 60 + int(match[3] or 0), match[4]
        if am_or_pm and 1 <= hour <= 12:
            return (hour % 12 + (12 if am_or_pm == "p" else 0)) * 3600 + rest
        if not am_or_pm and match[2] and hour < 24:  # A bare "7" could be morning or evening.
            return hour * 3600 + rest
    raise ScheduleError(f"{what} is {value!r}; write a time from '00:00' to '23:59:59', such as '07:00' or '7pm'")


def parse_weekdays(values: object, what: str) -> tuple[int, ...]:
    """Read weekdays' names and ranges of them, as sorted numbers from 0 for Monday."""
    days: set[int] = set()
    for value in _items(values):
        ends = re.split("[-\N{EN DASH}]", value, maxsplit=1) if isinstance(value, str) else [""]
        first, last = _weekday(ends[0]), _weekday(ends[-1])
        if first is None or last is None:  # A number is refused too: conventions differ on which day is 0 or 1.
            raise ScheduleError(f"{what} is {value!r}; name the day, such as 'mon', 'Monday' or 'mon-fri'")
        days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    return tuple(sorted(days))


def _weekday(text: str) -> int | None:
    text = text.strip().rstrip(".").title()
    return next((day for day, name in enumerate(WEEKDAYS) if len(text) > 1 and f"{name}s".startswith(text)), None)


def _items(value: object) -> Iterator[object]:
    """Flatten one value, a list of them, or text with commas."""
    if isinstance(value, str):
        yield from (item.strip() for item in value.split(","))
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        for item in value:
            yield from _items(item)
    elif value is not None:
        yield value


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    """Join words as in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


@functools.lru_cache(maxsize=1024)
def clock_text(seconds: int) -> str:
    """Seconds since midnight as "07:00", or as "07:00:30" if the seconds are not zero."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}" + (f":{seconds % 60:02}" if seconds % 60 else "")


def instant_text(instant: datetime) -> str:
    return f"{instant.replace(tzinfo=None).isoformat(' ')} UTC"


def duration_text(duration: timedelta) -> str:
    words, left = [], duration // TICK
    for unit, size in _MICROSECONDS_IN.items():
        whole, left = divmod(left, size)
        amount = f"{whole}.{left:06}".rstrip("0") if unit == "second" and left else str(whole)
        if amount != "0":
            words.append(f"{amount} {unit}" + ("" if amount == "1" else "s"))
    return " ".join(words)
