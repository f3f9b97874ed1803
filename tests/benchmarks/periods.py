"""A week's outage of 100,000 daily rows, and `status()` with a deadline at a million rows."""

import logging
import statistics
import time
from datetime import UTC, datetime, timedelta
from timeit import repeat

from sqlalchemy import Index, case, literal, text, update

from deadpool import CatchUp, Daily, Deadline, Deadpool, IntentJob
from tests.benchmarks.drain import EachRow
from tests.benchmarks.footprint import peak_memory
from tests.benchmarks.trials import KINDS, analyze, apart, application, fill, trial
from tests.support.app import Task
from tests.support.waiting import DAY, HOUR, MINUTE

MISSED, CAUGHT_UP = 7, 2
BACKLOGS = {
    "on time": (HOUR,),
    "overdue": (DAY,),
    "overdue and scattered": (DAY, True),
    "all pending, recurring, overdue and scattered": (DAY, True, True),
    "the same, with the index for deadlines": (DAY, True, True, True),
}


class Renew(IntentJob[Task]):
    misfire, runs = CatchUp(CAUGHT_UP), 0

    def __init__(self, at):
        self.schedule = Daily(f"{at:%H:%M}", tz="UTC")

    def recurrence(self, task):
        return self.schedule

    def perform(self, task, run):
        self.runs += 1


def catch_up(url, first_missed):
    logging.getLogger("deadpool").addHandler(logging.NullHandler())  # Each skip is a warning.
    began = time.perf_counter()
    Deadpool(url, [job := Renew(first_missed)], threads=1).drain()
    return job.runs, time.perf_counter() - began, peak_memory()


def outage(url, rows):
    first_missed = datetime.now(UTC).replace(second=0, microsecond=0) - (MISSED - 1) * DAY - HOUR
    fill(engine := application(url), Task, rows, job_due_at=first_missed, job_scheduled_for=first_missed)
    runs, seconds, memory = apart(catch_up, url, first_missed)
    with engine.connect() as connection:
        recorded = connection.scalar(text("SELECT sum(missed) FROM deadpool_instants"))
    assert (runs, recorded) == (CAUGHT_UP * rows, (MISSED - CAUGHT_UP) * rows)
    return seconds, memory


def status(url, late_by, is_scattered=False, all_recur=False, has_index=False):
    """Half of the rows, or all, have been due for this long: in the order of their ids, or not. The rest are done."""
    engine, now, done = application(url), datetime.now(UTC), 0 if all_recur else 500_000
    fill(engine, Task, done, job_state="done", job_finished_at=now - DAY)
    fill(engine, Task, 1_000_000 - done, job_due_at=now - late_by, job_scheduled_for=now - late_by)
    with engine.begin() as connection:
        if is_scattered:  # Each of a hundred due times has its rows all over the table.
            times = {n: literal(now - late_by - n * MINUTE, Task.job_due_at.type) for n in range(100)}
            due_at = case(times, value=Task.id % 100)
            connection.execute(update(Task).where(Task.job_state == "pending").values(job_due_at=due_at))
        if has_index:
            Index("ix_tasks_job_deadline", Task.job_state, Task.job_due_at, Task.job_scheduled_for).create(connection)
    analyze(engine, Task.__tablename__)
    logging.getLogger("deadpool").addHandler(logging.NullHandler())  # On MariaDB, it asks for the index.
    pool = Deadpool(url, [(Renew(now) if all_recur else EachRow()).using(deadline=Deadline(timedelta(hours=4)))])
    assert bool(pool.status()[0].overdue) == (late_by == DAY)
    return statistics.median(repeat(pool.status, number=1, repeat=15)) * 1000


def main():
    for kind in KINDS:
        for name, backlog in BACKLOGS.items():
            print(f"{kind}, status() with a deadline, {name}: {trial(kind, status, *backlog):.0f} ms", flush=True)
        for rows in (10_000, 100_000):
            seconds, memory = trial(kind, outage, rows)
            print(f"{kind}, a week's outage of {rows:,} daily rows: {seconds:.0f} s, peak {memory:.0f} MB", flush=True)
