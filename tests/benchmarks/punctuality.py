"""1,000 jobs, each due every second, on one worker and PostgreSQL."""

import time
from datetime import timedelta

from deadpool import Deadpool, Every, Job
from tests.benchmarks import peers
from tests.benchmarks.trials import ROUNDS, percentile, trial

JOBS, WARM_UP, SECONDS = 1000, 4, 10


def deadpool(url):
    """The share of the instants that were recorded done, and their p99 lateness in ms."""
    starts = []

    class Tick(Job):
        repeat = Every(timedelta(seconds=1))

        def perform(self, run):
            starts.append((run.scheduled_for.timestamp(), time.time()))

    with Deadpool(url, [Tick().using(name=f"tick-{n}") for n in range(JOBS)]) as pool:
        window = range(first := int(time.time()) + WARM_UP, first + SECONDS)
        time.sleep(WARM_UP + SECONDS + 0.5)
    done = sum(row.state == "done" and row.scheduled_for.timestamp() in window for row in pool.occurrences(limit=10**6))
    return done / (JOBS * SECONDS), percentile([at - due for due, at in starts if due in window], 0.99) * 1000


def main():
    for _ in range(ROUNDS):
        share, p99 = trial("postgres", deadpool)
        theirs = trial("postgres", peers.apscheduler_each_second, JOBS, WARM_UP, SECONDS)
        print(f"Deadpool ran {share:.1%} with p99 lateness {p99:.0f} ms; APScheduler ran {theirs:.1%}", flush=True)
