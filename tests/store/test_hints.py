"""A commit wakes workers, with no poll."""

import queue

import pytest
from sqlalchemy.orm import Session

from deadpool import IntentJob, Job
from tests.support.app import Task, effects
from tests.support.jobs import Record
from tests.support.waiting import PATIENCE, seconds, until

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
