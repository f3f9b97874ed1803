"""Every write after the claim proves that the row is still its own."""

import pytest
from sqlalchemy import delete, text, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from deadpool import Intent, IntentJob
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.scripted import Each
from tests.support.waiting import MINUTE, START, seconds


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("theft", [{"job_version": Task.job_version + 1}, {"job_worker": "a peer"}])
def test_the_guard_alone_refuses_a_stale_owner(make_pool, engine, theft, writes):
    class Robbed(IntentJob[Task]):
        def perform(self, task, run):
            with engine.begin() as connection:
                connection.execute(update(Task).values(theft))
            if writes:
                run.session.add(Effect(what="stale"))

    add(engine, Task)
    heard = []
    make_pool(Robbed(), on_event=heard.append).drain()
    assert (states(engine, Task), effects(engine), [each.state for each in heard]) == ({"running": 1}, [], ["lost"])


DELETES = {
    "object": lambda session, task: session.delete(task),
    "statement": lambda session, task: session.execute(delete(Task).where(Task.id == task.id)),
    "plain SQL": lambda session, task: session.execute(text("DELETE FROM tasks")),
}


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("how", DELETES)
def test_a_job_may_delete_its_own_row_while_it_is_the_owner(make_pool, engine, how, stale):
    def work(task, run):
        with engine.begin() as connection:
            connection.execute(update(Task).values(job_version=Task.job_version + int(stale)))
        DELETES[how](run.session, task)
        run.session.add(Effect(what="once"))

    add(engine, Task)
    make_pool(job := Each(work)).drain()
    assert (job.seen, len(rows(engine, Task)), effects(engine)) == (([1], 1, []) if stale else ([1], 0, ["once"]))


def test_the_applications_own_edit_does_not_void_the_claim(make_pool, engine):
    def work(task, run):
        with engine.begin() as connection:
            connection.execute(update(Task).values(note="edited meanwhile"))

    add(engine, Task)
    make_pool(Each(work)).drain()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [("done", "edited meanwhile")]


@pytest.mark.parametrize("writes", [True, False])
def test_an_attempt_cannot_finish_a_new_row_that_has_its_deleted_rows_key(simulate, engine, writes):
    def work(task, run):
        note = task.note
        run.sleep(5)
        if writes:
            run.session.add(Effect(what=note))

    sim = simulate(Each(work))
    add(engine, Task, id=1, note="old")
    sim.advance(seconds(1))
    with engine.begin() as connection:
        connection.execute(delete(Task))
    add(engine, Task, id=1, note="new")
    sim.advance(MINUTE)
    assert (rows(engine, Task)[0].job_finished_at, effects(engine)) == (START + seconds(6), ["new"] * writes)


def test_a_row_and_its_attempts_name_the_worker_alike_while_it_runs_and_after(simulate, engine):
    sim = simulate(job := Each(lambda task, run: run.sleep(5)))
    add(engine, Task)
    sim.advance(seconds(1))
    (running,) = sim.pool.get(job, 1).attempts
    add(engine, Task)
    sim.advance(MINUTE)
    assert {row.job_worker for row in rows(engine, Task)} == {running.worker}


class Other(DeclarativeBase):
    pass


class Versioned(Intent, Other):
    __tablename__ = "versioned"
    id: Mapped[int] = mapped_column(primary_key=True)
    edits: Mapped[int] = mapped_column(default=0)
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}


def test_the_claim_leaves_the_applications_own_version_counter_alone(simulate, engine):
    class Editing(IntentJob[Versioned]):
        def perform(self, row, run):
            row.edits += row.id == 1

    sim = simulate(Editing())
    with Session(engine, expire_on_commit=False) as session:
        session.add_all([Versioned(id=1), read_before_the_claim := Versioned(id=2)])
        session.commit()
        sim.advance(MINUTE)
        read_before_the_claim.edits = 7
        session.commit()
    assert [(row.job_state, row.edits, row.version) for row in rows(engine, Versioned)] == [
        ("done", 1, 2),
        ("done", 7, 2),
    ]
