"""A slow, plain model of wall-clock schedules: look at the clock once a minute. It shares no code with Deadpool."""

from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo

MINUTE = timedelta(minutes=1)


def at(text):
    """An instant from ISO text; UTC unless it has an offset."""
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def upcoming(schedule, after, count):
    found, instant = [], at(after) if isinstance(after, str) else after
    while len(found) < count and (instant := schedule.next_after(instant)):
        found.append(instant)
    return found


def assert_fires(schedule, after, *expected):
    assert upcoming(schedule, after, len(expected)) == [at(text) for text in expected if text]
    if expected[-1] is None:
        assert len(upcoming(schedule, after, len(expected))) == len(expected) - 1


@cache
def clock_readings(zone, start, end):
    instants = (start + step * MINUTE for step in range((end - start) // MINUTE + 1))
    return [(instant, instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None)) for instant in instants]


def watch_the_clock(matches, zone, start, end, gap, fold):
    """The instants in (start, end] at which a job runs whose wall times satisfy `matches`."""
    readings = clock_readings(zone, start, end)
    runs, sightings = set(), {}
    for (_, previous), (instant, wall) in pairwise(readings):
        jumped_over = [previous + step * MINUTE for step in range(1, (wall - previous) // MINUTE)]
        for index, missing in enumerate(jumped_over):
            if matches(missing) and gap != "skip":
                runs.add(instant + index * MINUTE if gap == "shift" else instant)
        if matches(wall):
            sightings.setdefault(wall, []).append(instant)
    for instants in sightings.values():
        runs.update({"first": instants[:1], "last": instants[-1:], "both": instants}[fold])
    return sorted(run for run in runs if run <= end)
