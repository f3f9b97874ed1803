"""Questions about a stretch of time, at a cost that does not grow with its length."""

from datetime import datetime
from itertools import islice

from deadpool.schedules.base import Schedule, is_builtin, walk
from deadpool.schedules.elapsed import Every
from deadpool.schedules.instants import SECOND, shifted, utc

_MOST_COUNTED = 100_000  # More than a day of seconds.
_SPARE = 16  # Reading a few instants too many is cheaper than narrowing a window to the exact number.


def count_between(schedule: Schedule, start: datetime, end: datetime) -> tuple[int, bool]:
    """How many instants are in (start, end], and whether that is exact and not just "at least"."""
    start, end = utc(start, "start"), utc(end, "end")
    if isinstance(schedule, Every) and is_builtin(schedule):
        return max(schedule._steps_to(end) - schedule._steps_to(start), 0), True
    count = sum(1 for _ in islice(walk(schedule, start, end), _MOST_COUNTED + 1))
    return min(count, _MOST_COUNTED), count <= _MOST_COUNTED


def newest_between(schedule: Schedule, start: datetime, end: datetime, limit: int) -> list[datetime]:
    """The newest `limit` instants in (start, end], oldest first."""
    start, end = utc(start, "start"), utc(end, "end")
    newest: list[datetime] = []
    width = SECOND
    while end > start and (wanted := limit - len(newest)) > 0:
        since = max(start, shifted(end, -width))
        found = list(islice(walk(schedule, since, end), wanted + _SPARE))
        if len(found) == wanted + _SPARE:  # The window reached into a dense stretch: do not read all of it.
            width = (end - since) // 2
        else:
            newest, end, width = found[-wanted:] + newest, since, width * 2
    return newest
