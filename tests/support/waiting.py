"""Waiting for something to become true, never for time to pass."""

import time
from datetime import UTC, datetime, timedelta

PATIENCE = 60
START = datetime(2030, 1, 7, tzinfo=UTC)  # A Monday.
MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)


def seconds(count):
    return timedelta(seconds=count)


QUICK = {"poll": seconds(0.05), "shutdown_timeout": seconds(10)}


def until(condition, patience=PATIENCE, pause=0.02):
    """The condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def reaches(pool, job, id, state):
    """The row, once it is in this state."""
    return until(lambda: (row := pool.get(job, id)).state == state and row)
