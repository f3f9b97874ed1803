"""What SQLAlchemy and psycopg reach with no job library at all: no lease, no guard and no timeout."""

import time
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import bindparam, func, insert, select, text, update
from sqlalchemy.orm import Session

from tests.benchmarks.trials import analyze, application, fill
from tests.support.app import Effect, Task, states

BATCH = 500
FINISH = text("UPDATE tasks SET job_state = 'done', job_finished_at = now() WHERE id = ANY(CAST(:ids AS int[]))")


def timed(url, count, drain):
    fill(engine := application(url), Task, count)
    with engine.begin() as connection:
        connection.execute(insert(Effect), {"what": "changed"})
    analyze(engine)
    began = time.perf_counter()
    drain(engine)
    took = time.perf_counter() - began
    assert states(engine, Task) == {"done": count}
    return count / took


def batches(url, count):
    """One statement claims a batch and returns its objects, while another thread marks the last batch done."""
    due = select(Task.id).where(text("job_state = 'pending'")).order_by(Task.job_due_at).limit(BATCH)
    ids = func.array(due.with_for_update(skip_locked=True).scalar_subquery())
    mark = update(Task.__table__).where(Task.id == func.any(ids))
    mark = mark.values(job_state="running", job_scheduled_for=Task.job_due_at, job_lease_until=func.now())
    claim = select(Task).from_statement(mark.returning(*Task.__table__.c))

    def drain(engine):
        def finish(ids):
            with engine.connect() as connection:
                connection.execute(FINISH, {"ids": "{" + ",".join(map(str, ids)) + "}"})

        engine = engine.execution_options(isolation_level="AUTOCOMMIT")
        with ThreadPoolExecutor(1) as recorder, Session(engine) as session:
            while tasks := session.scalars(claim).all():
                recorder.submit(finish, [task.id for task in tasks])

    return timed(url, count, drain)


def reads_then_changes(url, count, threads):
    """A transaction for each row, which nothing has claimed or loaded."""
    change = update(Task.__table__).where(Task.id == bindparam("task")).values(job_state="done")

    def drain(engine):
        def work(id):
            with Session(engine) as session, session.begin():
                session.execute(change, {"task": id, "note": session.get(Effect, 1).what})

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(1, count + 1)))

    return timed(url, count, drain)
