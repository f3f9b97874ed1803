"""What schedule arithmetic costs. Run: python tests/benchmarks/schedules.py"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from timeit import repeat

from deadpool.schedules import Cron, Daily, Every, RRule, ScheduleError, count_between, newest_between

NOW = datetime(2026, 6, 1, 12, tzinfo=UTC)
ZONE = "Europe/Amsterdam"
IMPOSSIBLE = (
    "FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30",
    "FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30",
    "FREQ=SECONDLY;BYSETPOS=2",
    "FREQ=MINUTELY;INTERVAL=120;BYHOUR=1",
    "FREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR,SA,SU;BYSETPOS=8",
)


def report(label, call, number=1):
    seconds = min(repeat(call, number=number, repeat=5)) / number
    print(f"{label:<72}{seconds * 1000:>10.3f} ms")


def refused(call):
    with suppress(ScheduleError):
        call()
        raise AssertionError("this should have been refused")


def main():
    report("build a Daily and ask it once", lambda: Daily("07:00", tz=ZONE).next_after(NOW), 2000)
    report("build a Cron and ask it once", lambda: Cron("0 7 * * 1-5", tz=ZONE).next_after(NOW), 2000)
    for age, start in (("a day", datetime(2026, 5, 31)), ("ten years", datetime(2016, 6, 1))):
        rule = RRule("FREQ=MINUTELY", start=start, tz=ZONE)
        report(f"next_after on a minutely RRULE {age} old", partial(rule.next_after, NOW), 2000)
    for text in IMPOSSIBLE:
        report(f"refuse {text}", partial(refused, partial(RRule, text, start=datetime(2026, 1, 1), tz=ZONE)))
    never = Every(timedelta(seconds=1)).only(lambda local: False)
    report("give up on a per-second .only() that never matches", partial(refused, partial(never.next_after, NOW)))
    each_second = Cron("* * * * * *", seconds=True, tz=ZONE)
    for days in (1, 365):
        outage = each_second, NOW - timedelta(days), NOW
        report(f"count a per-second cron over {days} days", partial(count_between, *outage))
        report(f"find its newest 10 in {days} days", partial(newest_between, *outage, 10), 100)


if __name__ == "__main__":
    main()
