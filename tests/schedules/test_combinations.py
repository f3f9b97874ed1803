import os
import subprocess
import sys
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import holidays
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deadpool import Cron, Daily, Every, Monthly, Once, ScheduleError, Weekly
from deadpool.testing import instants
from tests.schedules.reference import MINUTE, assert_fires, at, upcoming

DAY = timedelta(days=1)
NINE = Daily("09:00", tz="UTC")


def test_a_union_runs_a_shared_instant_once():
    schedule = NINE | Daily("10:00", "11:00", tz="Europe/Paris") | Once(at("2026-01-01T09:30"))
    assert_fires(schedule, "2026-01-01", "2026-01-01T09:00", "2026-01-01T09:30", "2026-01-01T10:00", "2026-01-02T09:00")


def test_only_sees_local_time():
    schedule = Daily("00:30", tz="Asia/Tokyo").only(lambda local: local.day == 1)
    assert_fires(schedule, "2026-01-02", "2026-02-01T00:30+09:00")


def test_only_crosses_a_weekend_of_seconds():
    schedule = Every(timedelta(seconds=1)).only(lambda local: local.weekday() < 5 and 9 <= local.hour < 17)
    assert_fires(schedule, "2026-01-02T16:59:59", "2026-01-05T09:00")


def test_only_waits_decades_for_a_rare_day():
    schedule = NINE.only(lambda local: (local.month, local.day, local.weekday()) == (2, 29, 0))
    assert_fires(schedule, "2072-03-01", "2112-02-29T09:00")


@pytest.mark.parametrize("base", [Every(timedelta(seconds=1)), NINE, Cron("@yearly", tz="UTC")], ids=str)
def test_only_gives_up_on_a_predicate_that_never_matches(base):
    with pytest.raises(ScheduleError, match="in a row"):
        base.only(lambda local: False).next_after(at("2026-01-01"))


def test_during_includes_both_ends():
    start, end = at("2026-01-02T09:00"), at("2026-01-03T09:00")
    assert_fires(NINE.during(start, end), "2020-01-01", "2026-01-02T09:00", "2026-01-03T09:00", None)


def test_during_ends_a_fruitless_search():
    start, end = at("2026-01-02T09:00"), at("2026-01-03T09:00")
    assert NINE.only(lambda local: False).during(end=end).next_after(start) is None


@pytest.mark.parametrize("most", [timedelta(seconds=10), MINUTE, DAY])
def test_jitter_delays_every_instant_and_loses_none(most):
    base = Every(MINUTE).during(at("2026-01-01"), at("2026-01-01T03:00"))
    plain, jittered = upcoming(base, "2025-01-01", 500), upcoming(base.jitter(most), "2025-01-01", 500)
    delays = [late - due for due, late in zip(plain, jittered, strict=True)]
    assert all(timedelta(0) <= delay <= most for delay in delays)
    assert len(set(delays)) > 170
    assert max(delays) > min(most, MINUTE) * 0.9


def test_jitter_is_the_same_in_another_process():
    expression = "Every(timedelta(hours=1)).jitter(timedelta(minutes=9)).next_after(datetime(2026, 1, 1, tzinfo=UTC))"
    code = f"from datetime import *; from deadpool.schedules import Every; print({expression})"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert at(output.strip()) == Every(60 * MINUTE).jitter(9 * MINUTE).next_after(at("2026-01-01"))


def test_closed_days_are_dropped():
    schedule = NINE.on_business_days({date(2026, 1, 4)}, weekend="fri-sat")
    assert_fires(schedule, "2026-01-01", "2026-01-01T09:00", "2026-01-05T09:00")


def test_a_holiday_container_that_fills_lazily_is_asked_for_each_year():
    schedule = Monthly(25, at="09:00", tz="UTC").on_business_days(holidays.country_holidays("US"), roll="next")
    assert_fires(schedule, "2031-12-01", "2031-12-26T09:00")


def test_the_last_business_day_of_the_month():
    schedule = Monthly(-1, at="18:00", tz="Asia/Kolkata").on_business_days({date(2026, 2, 27)}, roll="previous")
    assert_fires(schedule, "2026-01-01", "2026-01-30T18:00+05:30", "2026-02-26T18:00+05:30", "2026-03-31T18:00+05:30")


def test_an_instant_that_rolled_forward_is_found_after_its_own_day():
    schedule = Monthly(31, at="18:00", tz="UTC").on_business_days(roll="next")
    assert_fires(schedule, "2026-02-02T17:59", "2026-02-02T18:00", "2026-03-02T18:00")


@pytest.mark.parametrize("gap", ["end", "shift"])
def test_a_time_missing_on_sunday_merges_with_mondays(gap):
    schedule = Daily("02:30", tz="Europe/Paris", gap=gap).during(start=at("2026-01-01")).on_business_days(roll="next")
    assert_fires(schedule, "2026-03-28", "2026-03-30T02:30+02:00", "2026-03-31T02:30+02:00")


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["next", "previous", None]), st.sets(st.integers(-6, 6), max_size=5))
def test_business_days_agree_with_moving_each_instant_by_hand(data, roll, closed_offsets):
    zone = ZoneInfo(data.draw(st.sampled_from(["America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])))
    start = data.draw(instants(zone))
    closed = {start.date() + offset * DAY for offset in closed_offsets}
    base = Weekly("sat", at="23:30", tz=zone) | Daily("08:00", tz=zone) | Every(timedelta(minutes=437))
    expected = set()
    for instant in base.between(start - 20 * DAY, start + 25 * DAY):
        local = instant.astimezone(zone)
        while roll and (local.weekday() > 4 or local.date() in closed):
            local += DAY if roll == "next" else -DAY
        if local.weekday() < 5 and local.date() not in closed:
            expected.add(at(local.isoformat()))
    expected = sorted(instant for instant in expected if start < instant <= start + 5 * DAY)
    schedule = base.on_business_days(closed, roll=roll)
    assert list(schedule.between(start, start + 5 * DAY)) == expected
    assert upcoming(schedule, start, len(expected)) == expected


class Always:
    def __contains__(self, day):
        return True


@pytest.mark.parametrize("roll", [None, "next", "previous"])
def test_a_calendar_with_no_open_day_ends_in_an_error(roll):
    with pytest.raises(ScheduleError, match="check the holidays"):
        NINE.on_business_days(Always(), roll=roll).next_after(at("2026-01-01"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NINE.only("weekdays"), "predicate is 'weekdays'"),
        (lambda: NINE.during(at("2027-01-01"), at("2026-01-01")), "swap them"),
        (lambda: NINE.during(datetime(2026, 1, 1)), "during's start .* no time zone"),
        (lambda: NINE.during(), "neither"),
        (lambda: NINE.jitter(30), "most is 30"),
        (lambda: NINE.on_business_days("US"), "holidays is 'US'"),
        (lambda: NINE.on_business_days(iter([])), "container of dates"),
        (lambda: NINE.on_business_days(["2026-12-25"]), "holds '2026-12-25'"),
        (lambda: NINE.on_business_days([datetime(2026, 12, 25)]), "use dates"),
        (lambda: NINE.on_business_days(weekend="mon-sun"), "whole week"),
        (lambda: NINE.on_business_days(roll="forward"), "roll is 'forward'; use 'next' or 'previous'"),
        (lambda: Weekly("sat", at="9am", tz="UTC").on_business_days(), "never falls on a business day"),
    ],
)
def test_a_bad_combination_is_refused_with_the_fix(build, message):
    with pytest.raises(ScheduleError, match=message):
        build()
