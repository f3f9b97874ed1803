"""Times as people type them."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo

from deadpool.model.errors import Refused
from deadpool.schedules import utc
from deadpool.schedules.instants import shifted
from deadpool.schedules.zones import first_instant, offsets_of

# Narrower than fromisoformat, which reads the offset in "2026-01-02+01:00" as a time of day.
_TIME = re.compile(
    r"(?P<day>\d{4}-?\d\d-?\d\d)"
    r"(?:[T ](?P<clock>\d\d(?::?\d\d(?P<seconds>:?\d\d(?P<fraction>[.,]\d+)?)?)?)"
    r" ?(?:(?:UTC|GMT)?(?P<offset>Z|[+-]\d\d(?::?\d\d){0,2})|(?P<name>[A-Z]{2,5}))?)?"
)


def read_time(text: str, zone: tzinfo, *, end: bool = False) -> datetime:
    """A typed time, in `zone` unless it has an offset. It may be as `time_text` prints it.

    A date alone is that day's first instant. With `end` it is the day's last, and a time with seconds lasts
    through its second, since a row that is shown at 07:00:00 may be from a fraction of a second later.
    """
    tidy = " ".join(text.upper().split())
    if tidy == "NOW":
        return datetime.now(UTC)
    if not (match := _TIME.fullmatch(_padded(tidy))):
        unordered = re.match(r"\d\d?[-/.]\d\d?[-/.]\d", tidy)
        cause = "is ambiguous: day and month could be either way round" if unordered else "is not an ISO 8601 time"
        raise Refused(f"{text!r} {cause}; write 2026-01-31, 2026-01-31T07:00 or 2026-01-31T07:00+01:00")
    offset = "Z" if match["name"] in ("UTC", "GMT") else match["offset"]
    try:
        wall = datetime.fromisoformat(f"{match['day']}T{match['clock'] or time.min}{offset or ''}")
        if match["clock"] is None:
            return first_instant(wall + timedelta(1), zone) - timedelta.resolution if end else first_instant(wall, zone)
    except (ValueError, OverflowError) as error:
        raise Refused(f"{text!r} is not a time: {error}") from None
    at = utc(
        wall if offset else _named(wall, zone, match["name"]) if match["name"] else _in_zone(wall, zone), "the time"
    )
    is_whole_second = end and match["seconds"] and not match["fraction"]
    return shifted(at, timedelta(seconds=1) - timedelta.resolution) if is_whole_second else at


def _padded(text: str) -> str:
    """The text with a date such as 2026/1/5, and an hour such as 7:00, spelt as ISO 8601 has them."""
    text = re.sub(r"^(\d{4})([-/.])(\d\d?)\2(\d\d?)(?!\d),?", lambda day: f"{day[1]}-{day[3]:0>2}-{day[4]:0>2}", text)
    return re.sub(r"(?<=[T ])(?=\d:)", "0", text)


def _named(wall: datetime, zone: tzinfo, name: str) -> datetime:
    """An abbreviation such as CST means different zones to different people, so only the job's own are read."""
    readings = [wall.replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
    for reading in readings:
        if (reading.tzname() or "").upper() == name:
            return reading
    raise Refused(
        f"{name} is not the job's zone, which at {wall} is {readings[0].tzname()}; "
        f"leave it out to mean {readings[0].tzname()}, or write {name}'s offset from UTC in its place, such as +05:30"
    )


def _in_zone(wall: datetime, zone: tzinfo) -> datetime:
    before, after = offsets_of(wall, zone)
    if before == after:
        return wall.replace(tzinfo=zone)
    cause = "does not exist" if before < after else "occurs twice"
    either = " or ".join(wall.replace(tzinfo=zone, fold=fold).isoformat() for fold in (0, 1))
    raise Refused(f"{wall} {cause} in {zone}, because the clocks change; write {either}")
