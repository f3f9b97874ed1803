"""Four jobs and two workers on a scratch SQLite file. Run it with `make demo`."""

import logging
import multiprocessing
import tempfile
import time
from collections import Counter
from datetime import timedelta

from sqlalchemy import create_engine, insert, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import Deadpool, Every, Intent, IntentJob, Job, Retry, Run


class Base(DeclarativeBase):
    pass


class Notification(Intent, Base):
    """The application's own table. Inserting a row is all it takes to enqueue it."""

    __tablename__ = "notifications"
    id: Mapped[int] = mapped_column(primary_key=True)
    address: Mapped[str]


class Heartbeat(Job):
    """Repeats. Both workers know it, yet each instant runs once."""

    repeat = Every(timedelta(seconds=1))

    def perform(self, run: Run) -> None:
        pass


class FetchRates(Job):
    """Fails twice, and is retried."""

    failure = Retry(max_attempts=5, wait=timedelta(seconds=0.5), on=ConnectionError)

    def perform(self, run: Run) -> None:
        if run.attempt < 3:
            raise ConnectionError("the bank is not answering")


class SlowReport(Job):
    """Would take an hour, but the watchdog stops it."""

    timeout = timedelta(seconds=1)

    def perform(self, run: Run) -> None:
        run.sleep(3600)


class SendNotifications(IntentJob[Notification]):
    """Works through the table."""

    def perform(self, notification: Notification, run: Run) -> None:
        time.sleep(0.01)  # Stands for the mail server.


def make_pool(url: str) -> Deadpool:
    return Deadpool(url, [Heartbeat(), FetchRates(), SlowReport(), SendNotifications()], poll=timedelta(seconds=0.2))


def work(url: str) -> None:
    logging.disable()  # The report below says it all.
    make_pool(url).run()


def report(pool: Deadpool, by_worker: Counter[str]) -> None:
    beats = pool.occurrences(Heartbeat, state="done")[::-1]
    print("\nHeartbeat ran for", ", ".join(f"{beat.scheduled_for:%H:%M:%S}" for beat in beats))
    for job in (FetchRates, SlowReport):
        row = pool.get(job, pool.occurrences(job)[0].id)
        print(f"\n{row.job} ended {row.state}")
        for attempt in row.attempts:
            print(f"  attempt {attempt.attempt}: {(attempt.error or attempt.state).splitlines()[0]}")
    print(f"\nSendNotifications finished {by_worker.total():,} rows")
    for number, count in enumerate(by_worker.values(), start=1):
        print(f"  worker {number}: {count:,}")


def main(folder: str) -> None:
    url = f"sqlite:///{folder}/app.db"
    engine, pool = create_engine(url), make_pool(url)
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(insert(Notification), [{"address": f"user{n}@example.com"} for n in range(8000)])
    pool.submit(FetchRates)
    pool.submit(SlowReport)

    print("Starting two workers...")
    workers = [multiprocessing.get_context("spawn").Process(target=work, args=(url,)) for _ in range(2)]
    for worker in workers:
        worker.start()
    while any(job.pending or job.running for job in pool.status()) and all(each.is_alive() for each in workers):
        time.sleep(0.2)
    for worker in workers:
        worker.terminate()
        worker.join()

    with engine.connect() as connection:
        report(pool, Counter(connection.scalars(select(Notification.job_worker).filter_by(job_state="done"))))
    pool.stop()
    engine.dispose()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
