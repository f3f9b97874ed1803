"""From just before a commit in one process to the handler's start in another, idle one, on PostgreSQL."""

import asyncio
import time

from sqlalchemy.orm import Session

from deadpool import Deadpool, IntentJob
from tests.benchmarks import peers
from tests.benchmarks.trials import ROUNDS, SPAWN, application, medians, percentile
from tests.support.app import Task

SAMPLES, WARM_UP, PAUSE = 50, 10, 0.11


def deadpool_worker(url, started):
    class Note(IntentJob[Task]):
        def perform(self, task, run):
            started.send(time.monotonic())

    with Deadpool(url, [Note()]):
        started.send(None)
        time.sleep(3600)


def median_wait(url, worker, enqueue):
    """Once the worker is up, `enqueue` gives a function that commits one job and says when it began to."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=worker, args=(url, theirs))
    process.start()
    ours.recv()
    commit_one, waits = enqueue(), []
    for _ in range(WARM_UP + SAMPLES):
        time.sleep(PAUSE)
        began = commit_one()
        waits.append(ours.recv() - began)
    process.kill()
    return percentile(waits[WARM_UP:], 0.5) * 1000


def deadpool(url):
    engine = application(url)

    def commit_one():
        with Session(engine) as session:
            session.add(Task())
            session.flush()
            began = time.monotonic()
            session.commit()
        return began

    return median_wait(url, deadpool_worker, lambda: commit_one)


def pgqueuer(url):
    async def commit_one(connection, queries):
        async with connection.transaction():
            await queries.enqueue("job", None)
            return time.monotonic()

    def enqueue():
        connected = runner.run(peers.pgqueuer_on(url))
        return lambda: runner.run(commit_one(*connected))

    with asyncio.Runner() as runner:
        return median_wait(url, peers.pgqueuer_worker, enqueue)


def main():
    # Latency differs by up to 50% between worker processes, PgQueuer's too. So there are many short trials.
    p50 = medians({"Deadpool": ("postgres", deadpool), "PgQueuer": ("postgres", pgqueuer)}, rounds=3 * ROUNDS)
    print(*(f"{name} p50 {value:.2f} ms;" for name, value in p50.items()), f"{p50['Deadpool'] / p50['PgQueuer']:.2f}x")
