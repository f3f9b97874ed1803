"""Time zones by name, and the clock changes in them.

A *wall time* is a naive datetime: what a clock in the zone reads.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from deadpool.schedules.instants import DAY, EPOCH, SECOND, ScheduleError

_ZERO = timedelta(0)
_WALL_EPOCH = EPOCH.replace(tzinfo=None)
_MACHINE_ZONES = {"localtime", "posixrules"}  # Files in the zone directory that differ from worker to worker.


def parse_zone(value: object, what: str) -> tzinfo:
    """The zone for a ZoneInfo or an IANA name. Anything else raises an error that calls the value `what`."""
    if value is UTC or isinstance(value, ZoneInfo):
        return UTC if str(value) == "UTC" else value
    if not isinstance(value, str):
        found = "missing" if value is None else repr(value)
        raise ScheduleError(
            f"{what} is {found}; use a ZoneInfo or an IANA name, such as tz='Europe/Amsterdam' or 'UTC'"
        )
    if zone := _find_zone(value):
        return zone
    raise ScheduleError(f"{what} is {value!r}, which is not an IANA time zone; {_suggestion(value)}")


@lru_cache(maxsize=1024)  # ZoneInfo itself keeps only eight zones loaded.
def _find_zone(name: str) -> tzinfo | None:
    if _normalized(name) == "utc":
        return UTC
    if name not in _MACHINE_ZONES:
        with suppress(KeyError, ValueError, OSError):
            return ZoneInfo(name)
    spelling = zone_names().get(_normalized(name))
    return ZoneInfo(spelling) if spelling else None


def _normalized(name: str) -> str:
    """A zone's name in lower case, with underscores for spaces."""
    return "/".join("_".join(part.split()) for part in name.lower().split("/"))


@cache
def zone_names() -> dict[str, str]:
    """Maps each IANA name in lower case to its proper spelling, in sorted order."""
    return {name.lower(): name for name in sorted(available_timezones() - _MACHINE_ZONES)}


def _suggestion(name: str) -> str:
    known = {plain.rpartition("/")[2]: spelling for plain, spelling in zone_names().items()} | zone_names()
    nearest = get_close_matches(_normalized(name[:100]), known, n=1, cutoff=0.75)
    return f"did you mean {known[nearest[0]]!r}?" if nearest else "use a name such as 'Europe/Amsterdam' or 'UTC'"


def offset_at(instant: datetime, zone: tzinfo) -> timedelta:
    return instant.astimezone(zone).utcoffset() or _ZERO


def wall_at(instant: datetime, offset: timedelta) -> datetime:
    """The wall time of an instant at a UTC offset."""
    return _WALL_EPOCH + (instant - EPOCH + offset)


def instant_at(wall: datetime, offset: timedelta) -> datetime:
    """The instant of a wall time at a UTC offset."""
    return EPOCH + (wall - _WALL_EPOCH - offset)


def wall_in(instant: datetime, zone: tzinfo) -> datetime:
    """The wall time of an instant in a zone."""
    return wall_at(instant, offset_at(instant, zone))


def offsets_of(wall: datetime, zone: tzinfo) -> tuple[timedelta, timedelta]:
    """The offsets before and after the change that skips or repeats `wall`; equal if none does."""
    return zone.utcoffset(wall) or _ZERO, zone.utcoffset(wall.replace(fold=1)) or _ZERO


class Change(NamedTuple):
    """A clock change. It skips (a gap) or repeats (a fold) the wall times from `start` up to `stop`."""

    at: datetime
    before: timedelta  # The UTC offset until `at`.
    after: timedelta  # The UTC offset from `at` on.

    @property
    def is_gap(self) -> bool:
        return self.after > self.before

    @property
    def length(self) -> timedelta:
        return abs(self.after - self.before)

    @property
    def start(self) -> datetime:
        return wall_at(self.at, min(self.before, self.after))

    @property
    def stop(self) -> datetime:
        return self.start + self.length


def change_between(early: datetime, late: datetime, zone: tzinfo) -> Change:
    """Find the change between two instants whose offsets differ. Zones do not list theirs, so bisect."""
    before = offset_at(early, zone)
    early, late = early.replace(microsecond=0), late.replace(microsecond=0)
    while (seconds := (late - early) // SECOND) > 1:
        middle = early + seconds // 2 * SECOND
        early, late = (middle, late) if offset_at(middle, zone) == before else (early, middle)
    return Change(late, before, offset_at(late, zone))


def changes(zone: tzinfo, years: range) -> list[Change]:
    """A zone's changes in some years. Two within a week that undo each other may be missed."""
    start, stop = datetime(years.start, 1, 1, tzinfo=UTC), datetime(years.stop, 1, 1, tzinfo=UTC)
    weeks = [start + timedelta(days) for days in range(0, (stop - start).days + 7, 7)]
    readings = pairwise((week, offset_at(week, zone)) for week in weeks)
    return [change_between(early, late, zone) for (early, before), (late, after) in readings if before != after]


def change_at_wall(wall: datetime, zone: tzinfo) -> Change | None:
    """The change that skips or repeats a wall time, if any."""
    before, after = offsets_of(wall, zone)
    if before == after:
        return None
    return change_between(instant_at(wall, max(before, after)), instant_at(wall, min(before, after)), zone)


def change_around(instant: datetime, zone: tzinfo) -> Change | None:
    """The fold that an instant is in, or the gap that ended less than its own length ago."""
    offset, yesterday = offset_at(instant, zone), offset_at(instant - DAY, zone)
    return change_at_wall(wall_at(instant, min(offset, yesterday)), zone)


def first_instant(wall: datetime, zone: tzinfo) -> datetime:
    """The first instant at which the zone's clocks read `wall` or later."""
    change = change_at_wall(wall, zone)
    return change.at if change and change.is_gap else instant_at(wall, offsets_of(wall, zone)[0])
