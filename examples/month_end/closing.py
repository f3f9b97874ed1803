"""Close the books on the last business day of each month, at 18:00 in Kolkata."""

from datetime import timedelta
from typing import Protocol

import holidays

from deadpool import CatchUp, Job, Monthly, Retry, Run

HOLIDAYS = holidays.country_holidays("IN")
MONTH_END = Monthly(-1, at="18:00", tz="Asia/Kolkata").on_business_days(HOLIDAYS, roll="previous")


class Books(Protocol):
    def close(self, year: int, month: int, *, key: str) -> None: ...


class CloseBooks(Job):
    repeat = MONTH_END
    misfire = CatchUp(12)  # A month that was missed must still be closed.
    failure = Retry(max_attempts=10, wait=timedelta(minutes=30), on=ConnectionError)
    recoveries = 10

    def __init__(self, books: Books) -> None:
        self.books = books

    def perform(self, run: Run) -> None:
        # scheduled_for is in Kolkata's time, and is the same however late or often this runs.
        self.books.close(run.scheduled_for.year, run.scheduled_for.month, key=run.key)
