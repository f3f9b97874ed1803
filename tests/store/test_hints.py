"""A commit wakes workers, with no poll."""

import queue
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import create_engine, event, func, insert, select
from sqlalchemy.orm import Session

from deadpool import IntentJob, Job
from deadpool.executor.inbox import PollRequested, WakeUp
from deadpool.store.wakeups import topic_of
from tests.faults.cluster import Cluster
from tests.support.app import Base, Task, effects, states
from tests.support.databases import fresh_database
from tests.support.jobs import Record
from tests.support.waiting import PATIENCE, START, seconds, until

NEVER = 3600


def test_a_commit_wakes_a_worker_in_this_process_without_a_poll(make_pool, engine):
    ran = queue.Queue()

    class Rows(IntentJob[Task]):
        def perform(self, task, run):
            ran.put(task.note)

    class Submitted(Job):
        def perform(self, run):
            ran.put(run.payload)

    with make_pool(Rows(), Submitted(), poll=seconds(NEVER)) as pool:
        for note in ("first", "second"):
            pool.drain()
            with Session(engine) as session, session.begin():
                session.add(Task(note=note))
            assert ran.get(timeout=PATIENCE) == note
            pool.submit(Submitted, note)
            assert ran.get(timeout=PATIENCE) == note


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_on_postgres_a_commit_wakes_another_process(processes, engine):
    processes.start_many(1, Record(), poll=NEVER)
    for count in range(1, 6):
        with Session(engine) as session, session.begin():
            session.add(Task())
        until(lambda count=count: len(effects(engine)) == count)


@pytest.mark.parametrize("heard", [WakeUp(topic_of("tasks")), PollRequested()], ids=["wake-up", "began to listen"])
def test_a_commit_too_soon_after_a_wake_up_to_send_its_own_is_found_without_waiting_for_the_poll(url, engine, heard):
    class Rows(IntentJob[Task]):
        def perform(self, task, run):
            pass

    def step_after(pause, message=None):
        cluster.pass_time(pause)
        if message:
            node.worker.inbox.send(message)
        node.worker.dispatcher.step()

    with closing(Cluster(url, [Rows()])) as cluster:
        node = cluster.nodes[0]
        node.start()
        step_after(0)
        step_after(0.1, WakeUp(topic_of("tasks")))
        step_after(0.045, heard)
        step_after(0.006)  # The poll that follows the first wake-up.
        with engine.begin() as connection:
            connection.execute(insert(Task), {"job_due_at": START})
        step_after(0.06)
        assert states(engine, Task) == {"running": 1}
        node.crash()


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_a_wake_up_in_one_database_does_not_stand_for_one_in_another(engine, tmp_path):
    with fresh_database("postgres", tmp_path) as url:
        other = create_engine(url)
        Base.metadata.create_all(other)
        address = other.url.set(drivername="postgresql").render_as_string(hide_password=False)
        with psycopg.connect(address, autocommit=True) as listener, Session(engine) as first, Session(other) as second:
            listener.execute("LISTEN deadpool")
            for session in (first, second):
                session.add(Task())
                session.flush()
            first.commit()
            second.commit()
            assert list(listener.notifies(timeout=PATIENCE, stop_after=1))
        other.dispose()


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_a_connection_that_dies_before_the_wake_up_fails_neither_its_commit_nor_the_next(url, engine, caplog):
    application = create_engine(url)
    with Session(application) as session:
        session.add(Task())
        backend = session.scalar(select(func.pg_backend_pid()))

        @event.listens_for(application, "commit", once=True)
        def commit_and_die(connection):
            connection.connection.commit()
            with engine.connect() as other:
                assert other.scalar(select(func.pg_terminate_backend(backend, PATIENCE * 1000)))

        session.commit()
        session.add(Task())
        session.commit()
    application.dispose()
    assert states(engine, Task) == {"pending": 2} and not caplog.text
