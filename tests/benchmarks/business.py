"""What streams and stages cost: a claim as they grow, parking, and one busy stream."""

import threading
import time

from deadpool import Deadpool, Stage
from deadpool.rules.streams import PARKED_AT
from tests.benchmarks.claims import PAST, cycle
from tests.benchmarks.trials import KINDS, Modulo, analyze, application, fill, medians, trial
from tests.business.shop import Deliver, Delivery, Invoice, Shop, add_rows, deliver_to
from tests.support.app import states

PARKED = {"job_due_at": PARKED_AT, "job_scheduled_for": PAST}
BLOCKED = -1


def shop(url):
    Shop.metadata.create_all(engine := application(url))
    return engine


def block_a_stream(engine):
    add_rows(engine, Delivery, {"endpoint": BLOCKED, "job_state": "failed", "job_finished_at": PAST})


def claim_among_streams(url, streams, blocked):
    """200,000 rows in streams that can move, and some more behind a failed row."""
    block_a_stream(engine := shop(url))
    fill(engine, Delivery, blocked, endpoint=BLOCKED, **PARKED)
    deliver_to(engine, *range(streams))
    fill(engine, Delivery, 200_000 - streams, endpoint=Modulo(streams), **PARKED)
    analyze(engine, Delivery.__tablename__)
    return cycle(url, Delivery)


def claim_beside_a_stage(url, backlog):
    fill(engine := shop(url), Invoice, backlog, stage="render", job_due_at=PAST)
    fill(engine, Invoice, 4000, stage="mail")
    analyze(engine, Invoice.__tablename__)
    return cycle(url, Invoice, stage=Stage("mail"))


def busy_stream(url, count=1000):
    """Rows a second on a running worker. `drain()` would add a poll after each row."""
    reached_last = threading.Event()
    fill(engine := shop(url), Delivery, count, endpoint=1)
    pool = Deadpool(url, [job := Deliver(lambda row, run: len(job.seen) == count and reached_last.set())])
    pool.migrate()
    began = time.perf_counter()
    with pool:
        assert reached_last.wait(300)
        took = time.perf_counter() - began
    assert states(engine, Delivery) == {"done": count} and job.seen == sorted(job.seen)
    return count / took


def parking(url, count=50_000):
    engine, pool = shop(url), Deadpool(url, [Deliver()])
    block_a_stream(engine)
    fill(engine, Delivery, count, endpoint=BLOCKED)
    pool.migrate()
    began = time.perf_counter()
    pool.drain()
    took = time.perf_counter() - began
    assert states(engine, Delivery)["pending"] == count and not pool.status()[0].lag
    return count / took


def main():
    for kind in KINDS:
        plain = trial(kind, claim_among_streams, 100, 0)
        for name, small, large in (
            ("1,000,000 parked rows", plain, trial(kind, claim_among_streams, 100, 1_000_000)),
            ("100,000 streams", plain, trial(kind, claim_among_streams, 100_000, 0)),
            ("1,000,000 rows at another stage", *(trial(kind, claim_beside_a_stage, n) for n in (0, 1_000_000))),
        ):
            print(f"{kind}, a claim with {name}: {small:.1f} -> {large:.1f} ms ({large / small:.2f}x)", flush=True)
        print(f"{kind}, parking: {trial(kind, parking):,.0f} rows a second", flush=True)
    for kind, rate in medians({kind: (kind, busy_stream) for kind in KINDS}).items():
        print(f"{kind}, one busy stream: {rate:,.0f} rows a second", flush=True)
