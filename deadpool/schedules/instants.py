"""Instants: aware datetimes in UTC, the only kind that is safe to compare and subtract."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

TICK = timedelta(microseconds=1)  # The smallest step between two datetimes.
SECOND = timedelta(seconds=1)
DAY = timedelta(days=1)

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FIRST = datetime.min.replace(tzinfo=UTC)
LAST = datetime.max.replace(tzinfo=UTC)
EARLIEST = FIRST + 3 * DAY  # Searches start no earlier, or looking a day back in some zone would overflow.


class ScheduleError(ValueError):
    """A schedule cannot be built as written, or broke its contract when asked."""


def utc(value: object, what: str) -> datetime:
    """Convert an aware datetime to UTC. Anything else raises an error that calls the value `what`."""
    if not isinstance(value, datetime):
        raise ScheduleError(f"{what} is {value!r}; use an aware datetime, such as datetime(2030, 1, 31, tzinfo=UTC)")
    if value.utcoffset() is None:
        raise ScheduleError(f"{what} is {value!r}, which has no time zone; add tzinfo=UTC or tzinfo=ZoneInfo(...)")
    try:
        return value.astimezone(UTC)
    except OverflowError:
        return FIRST if value.year == FIRST.year else LAST


def positive(value: object, what: str) -> timedelta:
    """Return `value` if it is a positive timedelta. Anything else raises an error that calls it `what`."""
    if not isinstance(value, timedelta) or value <= timedelta(0):
        raise ScheduleError(f"{what} is {value!r}; use a positive timedelta, such as timedelta(minutes=5)")
    return value


def shifted(instant: datetime, by: timedelta) -> datetime:
    """`instant + by`, or FIRST or LAST if that would overflow."""
    try:
        return instant + by
    except OverflowError:
        return LAST if by > timedelta(0) else FIRST


def ascending(instants: Iterable[datetime], after: datetime) -> Iterator[datetime]:
    """Keep each instant that is later than `after` and than the one before, which drops repeats."""
    for instant in instants:
        if instant > after:
            yield instant
            after = instant
