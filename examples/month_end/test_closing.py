"""Run with `python -m pytest` from this folder."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from closing import HOLIDAYS, MONTH_END, CloseBooks
from hypothesis import given, settings
from hypothesis import strategies as st

from deadpool.testing import Simulation, check_schedule, faults

quick = settings(derandomize=True, deadline=None, max_examples=15)


class FakeBooks:
    """Like the real service, it ignores a key that it has seen."""

    def __init__(self):
        self.closed = {}

    def close(self, year, month, *, key):
        self.closed[key] = (year, month)


def test_the_schedule_keeps_the_laws():
    check_schedule(MONTH_END, shortest_gap=timedelta(days=21), longest_gap=timedelta(days=38))


@quick
@given(st.datetimes(datetime(2020, 1, 1), datetime(2034, 1, 1), timezones=st.just(UTC)))
def test_it_fires_on_the_last_open_day_of_a_month(instant):
    at = MONTH_END.next_after(instant).astimezone(ZoneInfo("Asia/Kolkata"))
    from_then = [at.date() + timedelta(days=n) for n in range(31)]
    open_days = [day for day in from_then if day.month == at.month and day.weekday() < 5 and day not in HOLIDAYS]
    assert (at.hour, open_days) == (18, [at.date()])


@quick
@given(faults(longest=timedelta(days=40)))
def test_every_month_is_closed_once_whatever_goes_wrong(history):
    books, start = FakeBooks(), datetime(2030, 1, 1, tzinfo=UTC)
    with Simulation([CloseBooks(books)], start=start) as sim:
        sim.play(history)
        sim.advance(start.replace(year=2031) - sim.now)
    assert sorted(books.closed.values()) == [(2030, month) for month in range(1, 13)]
