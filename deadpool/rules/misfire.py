"""Which of the instants that have passed still run. A job's plan and a recurring row both ask here."""

import itertools
from datetime import datetime

from deadpool.model.claim import Missed
from deadpool.schedules import Schedule, count_between, newest_between

MISFIRE, PAUSED, EXPIRED, RESCHEDULED = "misfire", "paused", "expired", "rescheduled"


def pass_over(
    schedule: Schedule, first: datetime, end: datetime, spare: int, reason: str, now: datetime
) -> Missed | None:
    """The instants from `first` to `end`, except for the newest `spare` of them. None if that leaves none."""
    if sum(1 for _ in itertools.islice(schedule.between(first, end), spare)) < spare:
        return None
    until = [first, *newest_between(schedule, first, end, spare + 1)][-spare - 1]
    later, exact = count_between(schedule, first, until)
    if exact:
        return Missed(first, until, 1 + later, reason, now, None)
    return Missed(first, until, later, reason, now, f"missed at least {later:,} instants")
