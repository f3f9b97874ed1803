"""Tenants at full size: a backlog's share of its allowance, a lone row behind a million, and 100,000 digests."""

import tempfile
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

from sqlalchemy import case, update

from deadpool import Daily, Deadpool, IntentJob
from deadpool.testing import Simulation
from tests.benchmarks.trials import KINDS, application, fill, trial
from tests.support.app import Message, Task, add
from tests.support.jobs import Metered
from tests.support.processes import Processes

SECONDS, CUSTOMERS = 10, 100_000
ZONES = ["America/New_York", "America/Los_Angeles", "Europe/London", "Asia/Kolkata", "America/Havana"]


def share_of_allowance(url):
    """Four workers, and a tenant that may have 20 a second."""
    engine = application(url)
    with tempfile.TemporaryDirectory() as folder, Processes(url, folder) as processes:
        workers = processes.start_many(4, Metered(), poll=1)
        for account in (1, 2, 3):
            fill(engine, Message, 5000, account=account)
        time.sleep(SECONDS + 2)
        processes.stop(*workers)
        claimed = sorted(each["claimed"] for each in processes.journal("start") if each["account"] == 1)
    return 20 * SECONDS / (claimed[20 * SECONDS] - claimed[0]) / 20


def claims_until_lone_row(url):
    engine, calls, found = application(url), [], threading.Event()

    class Watch(IntentJob[Message]):
        recoveries = 0  # One claim at a time, so that calls count claims.

        def perform_batch(self, batch, run):
            calls.append({message.account for message in batch})
            if len(calls) == 3:
                add(engine, Message, account=2)
            if 2 in calls[-1]:
                found.set()

    fill(engine, Message, 1_000_000, account=1)
    with Deadpool(url, [Watch()], threads=1):
        assert found.wait(60)
    return next(n for n, accounts in enumerate(calls[3:], start=1) if 2 in accounts)


def digests(url):
    """Two days, in the second of which North America's clocks change. Returns the seconds that they took."""
    sent = Counter()

    class Digest(IntentJob[Task]):
        def recurrence(self, task):
            return Daily("08:00", tz=task.note)

        def perform(self, task, run):
            assert run.now() == run.scheduled_for and run.scheduled_for.hour == 8
            sent[task.id, run.scheduled_for.day] += 1

    start = datetime(2030, 3, 9, tzinfo=UTC)
    fill(engine := application(url), Task, CUSTOMERS, job_due_at=start)
    with engine.begin() as connection:
        connection.execute(update(Task).values(note=case(dict(enumerate(ZONES)), value=Task.id % len(ZONES))))
    began = time.perf_counter()
    with Simulation([Digest()], start=start, database=url) as sim:
        sim.advance(timedelta(days=2))
    assert len(sent) == 2 * CUSTOMERS and set(sent.values()) == {1}
    return time.perf_counter() - began


def main():
    for kind in KINDS:
        print(f"{kind}: a backlog got {trial(kind, share_of_allowance):.1%} of its allowance", flush=True)
        print(f"{kind}: a lone row behind 1,000,000 came in claim {trial(kind, claims_until_lone_row)}", flush=True)
        print(f"{kind}: {CUSTOMERS:,} customers got one digest a day, in {trial(kind, digests):.0f} s", flush=True)
