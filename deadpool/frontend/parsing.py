"""Times as people type them."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo

from deadpool.model.errors import Refused
from deadpool.schedules import utc
from deadpool.schedules.zones import first_instant, offsets_of

# Narrower than fromisoformat, which reads the offset in "2026-01-02+01:00" as a time of day.
_ISO = re.compile(r"(\d{4}-?\d\d-?\d\d)(?:[T ](\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?) ?(Z|[+-]\d\d(?::?\d\d)?)?)?")


def read_time(text: str, zone: tzinfo, *, end: bool = False) -> datetime:
    """A typed time, in `zone` unless it has an offset. A date alone is that day's first instant, or its `end`."""
    tidy = re.sub(r" ?UTC$", "Z", " ".join(text.upper().split()))
    if tidy == "NOW":
        return datetime.now(UTC)
    if not (match := _ISO.fullmatch(re.sub(r"(?<=[T ])(?=\d:)", "0", tidy))):
        unordered = re.match(r"\d\d?[-/.]\d\d?[-/.]\d", tidy)
        cause = "is ambiguous: day and month could be either way round" if unordered else "is not an ISO 8601 time"
        raise Refused(f"{text!r} {cause}; write 2026-01-31, 2026-01-31T07:00 or 2026-01-31T07:00+01:00")
    day, clock, offset = match.groups()
    try:
        wall = datetime.fromisoformat(f"{day}T{clock or time.min}{offset or ''}")
        if clock is None:
            return first_instant(wall + timedelta(1), zone) - timedelta.resolution if end else first_instant(wall, zone)
    except (ValueError, OverflowError) as error:
        raise Refused(f"{text!r} is not a time: {error}") from None
    return utc(wall if offset else _in_zone(wall, zone), "the time")


def _in_zone(wall: datetime, zone: tzinfo) -> datetime:
    before, after = offsets_of(wall, zone)
    if before == after:
        return wall.replace(tzinfo=zone)
    cause = "does not exist" if before < after else "occurs twice"
    either = " or ".join(wall.replace(tzinfo=zone, fold=fold).isoformat() for fold in (0, 1))
    raise Refused(f"{wall} {cause} in {zone}, because the clocks change; write {either}")
