"""Time arithmetic: pure values that say when, with no clock and no I/O."""

from deadpool.schedules.base import Schedule, anchored, count_between, following, newest_between, zone_of
from deadpool.schedules.calendars import Daily, Monthly, Weekly
from deadpool.schedules.cron import Cron
from deadpool.schedules.elapsed import Every, Once
from deadpool.schedules.instants import ScheduleError, utc
from deadpool.schedules.rrule import RRule

__all__ = [
    "Cron",
    "Daily",
    "Every",
    "Monthly",
    "Once",
    "RRule",
    "Schedule",
    "ScheduleError",
    "Weekly",
    "anchored",
    "count_between",
    "following",
    "newest_between",
    "utc",
    "zone_of",
]
