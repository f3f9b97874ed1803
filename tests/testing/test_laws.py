from datetime import UTC, datetime, time, timedelta
from itertools import count
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings

from deadpool import Cron, Daily, Every, Monthly, Schedule, ScheduleError
from deadpool.testing import check_schedule, schedules

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def schedule_from(function):
    """A user's schedule that gives no hint of its zone."""
    return type("Mine", (Schedule,), {"next_after": staticmethod(function)})()


def nightly(zone, clock, compare_in):
    def next_after(instant):
        today = instant.astimezone(ZoneInfo(zone)).date()
        candidates = (datetime.combine(today + days * DAY, clock, ZoneInfo(zone)) for days in count(-1))
        return next(at for at in candidates if at.astimezone(compare_in) > instant.astimezone(compare_in))

    return schedule_from(next_after)


REPEATED_TIMES = [
    ("America/New_York", time(1, 30)),
    ("Europe/Berlin", time(2, 1)),
    ("Australia/Lord_Howe", time(1, 45)),
    ("Pacific/Chatham", time(3)),
    ("America/Santiago", time(23, 59)),
]


@pytest.mark.parametrize(("zone", "clock"), REPEATED_TIMES)
def test_comparing_local_times_is_caught_in_a_zone_that_was_not_declared(zone, clock):
    with pytest.raises(AssertionError, match=r"strictly later|any instant before"):
        check_schedule(nightly(zone, clock, compare_in=ZoneInfo(zone)))


def test_the_counterexample_is_the_start_of_the_repeated_hour():
    with pytest.raises(AssertionError, match="strictly later") as caught:
        check_schedule(nightly("America/New_York", time(1, 30), compare_in=ZoneInfo("America/New_York")))
    assert "next_after(2024-11-03T06:00:00+00:00) is 2024-11-03T01:30:00-04:00" in str(caught.value)


def test_comparing_in_utc_passes():
    check_schedule(nightly("America/New_York", time(1, 30), compare_in=UTC), longest_gap=25 * HOUR)


def test_a_cron_for_the_31st_misses_short_months_and_monthly_does_not():
    with pytest.raises(AssertionError, match=r"(?s)longest_gap.*2024-01-31T00:00:00\+00:00 is followed by 2024-03-31"):
        check_schedule(Cron("0 0 31 * *", tz="UTC"), longest_gap=32 * DAY)
    check_schedule(Monthly(31, at="00:00", tz="UTC"), longest_gap=32 * DAY)
    check_schedule(Cron("0 0 L * *", tz="UTC"), longest_gap=32 * DAY)


def test_gap_bounds_are_in_real_time():
    schedule = Daily("12:00", tz="Europe/Paris")
    check_schedule(schedule, shortest_gap=23 * HOUR, longest_gap=25 * HOUR)
    with pytest.raises(AssertionError, match="shortest_gap"):
        check_schedule(schedule, shortest_gap=DAY)
    with pytest.raises(AssertionError, match="longest_gap"):
        check_schedule(schedule, longest_gap=DAY)


def test_one_long_gap_on_an_ordinary_day_is_found():
    schedule = Every(DAY).only(lambda local: (local.year, local.month, local.day) != (2026, 8, 12))
    with pytest.raises(AssertionError, match="2026-08-11T00:00:00"):
        check_schedule(schedule, longest_gap=DAY)


def test_a_failure_at_an_untidy_instant_is_shrunk():
    def next_after(instant):
        return instant if instant.astimezone(UTC).day == 17 else Every(HOUR).next_after(instant)

    with pytest.raises(AssertionError, match=r"Counterexample: datetime.datetime\(20\d\d, 1, 17, 0, 0, tz"):
        check_schedule(schedule_from(next_after))


calls = count(1)


@pytest.mark.parametrize(
    ("next_after", "law"),
    [
        (lambda instant: instant, "strictly later"),
        (lambda instant: datetime(2100, 1, 1), "aware"),
        (lambda instant: instant + next(calls) * HOUR, "repeatable"),
        (lambda instant: instant.astimezone(UTC) + HOUR, "any instant before"),
        (lambda instant: datetime.combine(instant.date() + DAY, time(), instant.tzinfo), "zone that the question"),
        (lambda instant: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_each_law_is_checked(next_after, law):
    with pytest.raises(AssertionError, match=law):
        check_schedule(schedule_from(next_after))


@settings(max_examples=10)
@given(schedules())
def test_the_check_runs_inside_a_hypothesis_test(schedule):
    check_schedule(schedule)


def test_bad_arguments_are_not_reported_as_broken_laws():
    with pytest.raises(TypeError, match="instance of a Schedule"):
        check_schedule(Daily)
    with pytest.raises(ScheduleError, match="longest_gap is 32"):
        check_schedule(Every(HOUR), longest_gap=32)
