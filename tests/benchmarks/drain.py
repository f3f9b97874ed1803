"""Rows a second, from a full table to every row recorded done, with the worker's start and stop included."""

import logging
import time
from datetime import timedelta

from deadpool import Deadpool, IntentJob, Quota, Rate
from tests.benchmarks import peers
from tests.benchmarks.trials import KINDS, SPAWN, Modulo, analyze, application, fill, medians
from tests.support.app import Message, Task, states

ROWS = 60_000


class EachRow(IntentJob[Task]):
    def perform(self, task, run):
        pass


class Batches(IntentJob[Task]):
    def perform_batch(self, batch, run):
        for _ in batch:
            pass


class ChangesItsRow(IntentJob[Task]):
    def perform(self, task, run):
        task.note = "changed"


class ChangesItsBatch(IntentJob[Task]):
    def perform_batch(self, batch, run):
        for task in batch:
            task.note = "changed"


class Waits(IntentJob[Task]):
    def perform(self, task, run):
        time.sleep(0.05)


class WithQuotas(IntentJob[Message]):
    def quota(self, tenant, session):
        return Quota(rate=Rate(1_000_000, per=timedelta(minutes=1)), at_most=1000)

    def perform(self, message, run):
        pass


class Complaints(logging.Handler):
    """A lost race is logged as a failed claim, so a run with no complaint lost none."""

    def emit(self, record):
        self.heard = True


def work(url, job, threads, batch_size, together):
    logging.getLogger("deadpool").addHandler(complaints := Complaints(logging.WARNING))
    pool = Deadpool(url, [job().using(batch_size=batch_size)], threads=threads)
    pool.migrate()
    together.wait()
    pool.drain()
    together.wait()
    assert not hasattr(complaints, "heard")


def drain(url, job, count=ROWS, workers=1, threads=10, batch_size=1000):
    engine, model = application(url), Message if job is WithQuotas else Task
    fill(engine, model, count, **({"account": Modulo(1000)} if model is Message else {}))
    analyze(engine, model.__tablename__)
    together = SPAWN.Barrier(workers + 1)
    processes = [SPAWN.Process(target=work, args=(url, job, threads, batch_size, together)) for _ in range(workers)]
    for process in processes:
        process.start()
    together.wait()
    began = time.perf_counter()
    together.wait()
    took = time.perf_counter() - began
    for process in processes:
        process.join()
    assert states(engine, model) == {"done": count} and not any(process.exitcode for process in processes)
    return count / took


def main():
    trials = {
        **{f"PgQueuer, batch {n}": ("postgres", peers.pgqueuer_drain, 30_000, n) for n in (200, 1000, 3000)},
        "Procrastinate": ("postgres", peers.procrastinate_drain, 1500),
        **{f"Huey, {n} thread(s)": ("sqlite", peers.huey_drain, 5000, n) for n in (1, 4)},
        "postgres, perform_batch, batch_size 500": ("postgres", drain, Batches, ROWS, 1, 10, 500),
        "postgres, perform, batch_size 500": ("postgres", drain, EachRow, ROWS, 1, 10, 500),
        "postgres, 2 workers": ("postgres", drain, EachRow, ROWS, 2),
        "postgres, 8 workers": ("postgres", drain, EachRow, ROWS, 8),
        "postgres, 1,000 tenants": ("postgres", drain, WithQuotas),
    }
    for kind in KINDS:
        count = ROWS // 2 if kind == "mysql" else ROWS
        trials[f"{kind}, perform_batch"] = kind, drain, Batches, count
        trials[f"{kind}, perform"] = kind, drain, EachRow, count
        trials[f"{kind}, perform_batch changes its rows"] = kind, drain, ChangesItsBatch, 10_000
        trials[f"{kind}, perform changes its row"] = kind, drain, ChangesItsRow, 2000
        trials[f"{kind}, perform waits 50 ms, 100 threads"] = kind, drain, Waits, 4000, 1, 100
    rate = medians(trials)
    for name, value in rate.items():
        print(f"{name:<48}{value:>9,.0f} a second")
    pgqueuer, huey = (max(value for name, value in rate.items() if name.startswith(peer)) for peer in ("PgQ", "Huey"))
    for name, beside, other in (
        ("postgres, perform_batch", "PgQueuer's best", pgqueuer),
        ("postgres, perform", "PgQueuer's best", pgqueuer),
        ("postgres, 1,000 tenants", "no tenants", rate["postgres, perform"]),
        ("sqlite, perform", "Huey's best", huey),
        ("postgres, 8 workers", "2 workers", rate["postgres, 2 workers"]),
    ):
        print(f"{name} / {beside}: {rate[name] / other:.2f}x")
