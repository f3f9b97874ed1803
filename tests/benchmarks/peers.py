"""The other libraries, each set up as its documentation advises for throughput, with durable storage."""

import asyncio
import json
import logging
import threading
import time
from datetime import UTC, datetime, timedelta

from sqlalchemy import make_url

WRITTEN = "SELECT (SELECT count(*) FROM tasks WHERE note <> 'a note') + (SELECT count(*) FROM effects WHERE id > 1)"


def dsn(url):
    return make_url(url).set(drivername="postgresql").render_as_string(hide_password=False)


async def pgqueuer_on(url):
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries

    connection = await asyncpg.connect(dsn(url))
    return connection, Queries(AsyncpgDriver(connection))


async def change_own_row(connections, id):
    await connections.execute("UPDATE tasks SET note = 'changed' WHERE id = $1", id)


async def add_a_row(connections, id):
    await connections.execute("INSERT INTO effects (what) VALUES ($1)", f"for {id}")


async def read_then_change(connections, id):
    async with connections.acquire() as connection:
        what = await connection.fetchval("SELECT what FROM effects WHERE id = 1")
        await connection.execute("UPDATE tasks SET note = $2 WHERE id = $1", id, what)


def pgqueuer_drain(url, count, batch_size, write=None):
    """Its handler writes through a pool of ten connections, to tables that have only the application's columns."""
    import asyncpg
    import uvloop
    from pgqueuer import QueueManager
    from pgqueuer.types import QueueExecutionMode

    async def drain():
        connection, queries = await pgqueuer_on(url)
        await queries.install()
        await connection.execute(f"""
            CREATE TABLE tasks (id serial PRIMARY KEY, note varchar(100));
            CREATE TABLE effects (id serial PRIMARY KEY, what varchar(200) NOT NULL, at float8);
            INSERT INTO tasks (note) SELECT 'a note' FROM generate_series(1, {count});
            INSERT INTO effects (what) VALUES ('changed')
        """)
        await queries.enqueue(["job"] * count, [None] * count, [0] * count)
        await connection.execute("ANALYZE")
        manager, connections = QueueManager(queries), await asyncpg.create_pool(dsn(url), min_size=10, max_size=10)

        @manager.entrypoint("job")
        async def job(job):
            if write:
                await write(connections, job.id)

        began = time.perf_counter()
        await manager.run(batch_size=batch_size, mode=QueueExecutionMode.drain)
        took = time.perf_counter() - began
        assert await connection.fetchval("SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'") == count
        assert await connection.fetchval(WRITTEN) == (count if write else 0)
        return count / took

    return uvloop.run(drain())


def pgqueuer_enqueue(url, payloads):
    import uvloop

    async def enqueue():
        _, queries = await pgqueuer_on(url)
        await queries.install()
        count, began = len(payloads), time.perf_counter()
        ids = await queries.enqueue(["job"] * count, [json.dumps(each).encode() for each in payloads], [0] * count)
        took = time.perf_counter() - began
        assert len(ids) == count
        return count / took

    return uvloop.run(enqueue())


def pgqueuer_worker(url, started):
    import uvloop
    from pgqueuer import QueueManager

    async def work():
        _, queries = await pgqueuer_on(url)
        await queries.install()
        manager = QueueManager(queries)

        @manager.entrypoint("job")
        async def job(_):
            started.send(time.monotonic())

        started.send(None)
        await manager.run()

    uvloop.run(work())


def procrastinate_drain(url, count):
    import procrastinate

    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=dsn(url), max_size=10))

    @app.task(name="job")
    async def job():
        pass

    async def drain():
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            await job.batch_defer_async(*[{}] * count)
            await app.connector.execute_query_async("ANALYZE")
            began = time.perf_counter()
            await app.run_worker_async(concurrency=10, wait=False, install_signal_handlers=False)
            took = time.perf_counter() - began
            assert len(list(await app.job_manager.list_jobs_async(status="succeeded"))) == count
            return count / took

    logging.disable(logging.WARNING)
    return asyncio.run(drain())


def huey_drain(url, count, workers):
    """Huey records nothing for a task that returns nothing, so its completions are counted in memory."""
    from huey import SqliteHuey
    from huey.signals import SIGNAL_COMPLETE

    huey, done, finished = SqliteHuey(filename=make_url(url).database, fsync=True), [], threading.Event()
    job = huey.task(name="job")(lambda: None)
    huey.signal(SIGNAL_COMPLETE)(lambda *_: done.append(1) or (len(done) == count and finished.set()))
    for _ in range(count):
        job()
    consumer = huey.create_consumer(workers=workers, periodic=False)
    began = time.perf_counter()
    consumer.start()
    finished.wait()
    took = time.perf_counter() - began
    consumer.stop()
    assert huey.pending_count() == 0
    return count / took


def do_nothing():
    pass


def apscheduler_each_second(url, jobs, warm_up, seconds):
    """The share of the window's instants that were run."""
    from apscheduler.events import EVENT_JOB_EXECUTED
    from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
    from apscheduler.schedulers.background import BackgroundScheduler

    logging.disable()
    scheduler = BackgroundScheduler(jobstores={"default": SQLAlchemyJobStore(url)}, timezone=UTC)
    instants = []
    scheduler.add_listener(lambda event: instants.append(event.scheduled_run_time.timestamp()), EVENT_JOB_EXECUTED)
    scheduler.start(paused=True)
    for _ in range(jobs):
        start = datetime.now(UTC) + timedelta(seconds=1)
        scheduler.add_job(do_nothing, "interval", seconds=1, misfire_grace_time=60, start_date=start)
    scheduler.resume()
    first = int(time.time()) + warm_up
    time.sleep(warm_up + seconds + 1.5)
    scheduler.shutdown(wait=False)
    return sum(first <= each < first + seconds for each in instants) / (jobs * seconds)
