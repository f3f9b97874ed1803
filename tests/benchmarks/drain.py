"""Rows a second, from a full table to every row recorded done, with the worker's start and stop included."""

import logging
import time
from datetime import timedelta

from sqlalchemy import insert, text

from deadpool import Deadpool, IntentJob, Job, Quota, Rate
from tests.benchmarks import bare, peers
from tests.benchmarks.trials import KINDS, SPAWN, Modulo, analyze, application, fill, medians
from tests.support.app import Effect, Message, Task, states

ROWS = 30_000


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


class WritesItsOwnValue(IntentJob[Task]):
    def perform(self, task, run):
        task.note = f"changed {task.id}"


class AddsARow(IntentJob[Task]):
    def perform(self, task, run):
        run.session.add(Effect(what=f"for {task.id}"))


class ReadsThenChanges(IntentJob[Task]):
    def perform(self, task, run):
        task.note = run.session.get(Effect, 1).what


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
        print(self.format(record)[:500], flush=True)


def work(url, job, threads, together):
    logging.getLogger("deadpool").addHandler(complaints := Complaints(logging.WARNING))
    pool = Deadpool(url, [job()], threads=threads)
    pool.migrate()
    together.wait()
    pool.drain()
    together.wait()
    assert not hasattr(complaints, "heard")


def drain(url, job, count=ROWS, workers=1, threads=10):
    engine, model = application(url), Message if job is WithQuotas else Task
    fill(engine, model, count, **({"account": Modulo(1000)} if model is Message else {}))
    with engine.begin() as connection:
        connection.execute(insert(Effect), {"what": "changed"})
    analyze(engine, model.__tablename__)
    together = SPAWN.Barrier(workers + 1)
    processes = [SPAWN.Process(target=work, args=(url, job, threads, together)) for _ in range(workers)]
    for process in processes:
        process.start()
    together.wait()
    began = time.perf_counter()
    together.wait()
    took = time.perf_counter() - began
    for process in processes:
        process.join()
    assert states(engine, model) == {"done": count} and not any(process.exitcode for process in processes)
    with engine.connect() as connection:
        assert connection.scalar(text(peers.WRITTEN)) == (0 if job in (EachRow, Batches, Waits, WithQuotas) else count)
    return count / took


def submit_many(url, payloads):
    class Submitted(Job):
        def perform(self, run):
            pass

    pool = Deadpool(url, [Submitted()])
    pool.migrate()
    began = time.perf_counter()
    ids = pool.submit_many(Submitted, payloads)
    took = time.perf_counter() - began
    assert pool.get(Submitted, ids[-1]).payload == payloads[-1] and len(ids) == len(payloads)
    return len(payloads) / took


# Each handler, the rows that it drains, and the write that PgQueuer makes beside it.
HANDLERS = {
    "perform changes its row": (ChangesItsRow, ROWS, peers.change_own_row),
    "perform gives its row a value of its own": (WritesItsOwnValue, ROWS, peers.change_own_row),
    "perform adds a row": (AddsARow, ROWS, peers.add_a_row),
    "perform reads, then changes its row": (ReadsThenChanges, 4000, peers.read_then_change),
    "perform_batch changes each row": (ChangesItsBatch, ROWS, peers.change_own_row),
    "perform, nothing": (EachRow, ROWS, None),
    "perform_batch, nothing": (Batches, ROWS, None),
}
PGQUEUER_BATCHES = (200, 1000, 3000)


def main():
    payloads = [{"account": number} for number in range(ROWS)]
    trials = {
        "postgres, submit_many": ("postgres", submit_many, payloads),
        "PgQueuer, enqueue": ("postgres", peers.pgqueuer_enqueue, payloads),
        "Procrastinate": ("postgres", peers.procrastinate_drain, 1500),
        **{f"Huey, {n} thread(s)": ("sqlite", peers.huey_drain, 5000, n) for n in (1, 4)},
        "SQLAlchemy alone, batches": ("postgres", bare.batches, ROWS),
        **{
            f"SQLAlchemy alone, reads, {n} thread(s)": ("postgres", bare.reads_then_changes, 4000, n)
            for n in (1, 4, 10)
        },
        "postgres, 2 workers": ("postgres", drain, EachRow, ROWS, 2),
        "postgres, 8 workers": ("postgres", drain, EachRow, ROWS, 8),
        "postgres, 1,000 tenants": ("postgres", drain, WithQuotas),
    }
    for name, (job, count, write) in HANDLERS.items():
        trials |= {f"{kind}, {name}": (kind, drain, job, count // (2 if kind == "mysql" else 1)) for kind in KINDS}
        for size in PGQUEUER_BATCHES:
            count = 12_000 if write else ROWS
            trials[f"{pgqueuer_name(write)}, batch {size}"] = "postgres", peers.pgqueuer_drain, count, size, write
    trials |= {f"{kind}, perform waits 50 ms, 100 threads": (kind, drain, Waits, 4000, 1, 100) for kind in KINDS}
    rate = medians(trials)
    for name, value in sorted(rate.items()):
        print(f"{name:<52}{value:>9,.0f} a second")
    for name, beside in (
        *((f"postgres, {name}", pgqueuer_name(write)) for name, (_, _, write) in HANDLERS.items()),
        ("postgres, submit_many", "PgQueuer, enqueue"),
        ("postgres, 1,000 tenants", "postgres, perform, nothing"),
        ("sqlite, perform, nothing", "Huey"),
        ("postgres, 8 workers", "postgres, 2 workers"),
    ):
        best = max(value for other, value in rate.items() if other.startswith(beside))
        print(f"{name} / the best of {beside}: {rate[name] / best:.2f}x")


def pgqueuer_name(write):
    return f"PgQueuer, {write.__name__ if write else 'nothing'}"
