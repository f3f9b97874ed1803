"""`run.session` commits with the row's completion, or not at all."""

import pytest
from sqlalchemy import create_engine, insert, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from deadpool import GiveUp, Retry, Snooze
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.scripted import Each, Scripted, run_once, write
from tests.support.waiting import DAY, seconds


def commit_by_hand(run):
    run.session.add(Effect(what="early"))
    run.session.commit()


def commit_by_block(run):
    with run.session.begin():
        run.session.add(Effect(what="early"))


def commit_the_connection(run):
    run.session.execute(insert(Effect).values(what="early"))
    run.session.connection().commit()


@pytest.mark.parametrize("step", [commit_by_hand, commit_by_block, commit_the_connection])
def test_committing_by_hand_raises_and_points_to_checkpoint(make_pool, engine, step):
    assert "run.checkpoint()" in run_once(make_pool, Scripted(step)).error
    assert effects(engine) == []


def test_a_savepoint_or_a_closed_session_neither_commits_nor_loses_work(make_pool, engine):
    def step(run):
        with run.session as session, session.begin_nested():
            session.add(Effect(what=f"attempt {run.attempt}"))
        if run.attempt == 1:
            raise OSError

    run_once(make_pool, Scripted(step, step).using(failure=Retry(2, wait=seconds(0))))
    assert effects(engine) == ["attempt 2"]


def test_a_job_may_roll_back_and_carry_on(make_pool, engine):
    def step(run):
        with pytest.raises(IntegrityError):
            run.session.execute(text("INSERT INTO effects (id, what) VALUES (1, 'a'), (1, 'b')"))
        run.session.rollback()
        run.session.add(Effect(what="second thoughts"))

    assert run_once(make_pool, Scripted(step)).state == "done"
    assert effects(engine) == ["second thoughts"]


def test_a_write_that_fails_at_the_commit_fails_the_attempt(make_pool, engine):
    row = run_once(make_pool, Scripted(lambda run: run.session.add(Effect(what=None))))
    assert row.state == "failed" and row.error.startswith(("IntegrityError", "OperationalError"))


def test_the_session_is_transactional_on_an_autocommit_engine(make_pool, url, engine):
    autocommit = create_engine(url, isolation_level="AUTOCOMMIT")
    run_once(make_pool, Scripted(write("never", ValueError())), database=autocommit)
    autocommit.dispose()
    assert effects(engine) == []


def test_the_session_is_read_committed_whatever_the_engine_says(make_pool, url, engine):
    def step(run):
        run.session.scalars(select(Effect)).all()
        with Session(engine) as other, other.begin():
            other.add(Effect(what="meanwhile"))
        assert run.session.scalars(select(Effect.what)).all() == ["meanwhile"]

    strict = create_engine(url, isolation_level="SERIALIZABLE")
    assert run_once(make_pool, Scripted(step), database=strict).error is None
    strict.dispose()


def test_a_checkpoint_survives_the_failure_of_its_attempt(make_pool, engine):
    def first(run):
        run.session.add(Effect(what="page 1"))
        run.checkpoint({"page": 1})
        write("page 2, undone", OSError())(run)

    job = Scripted(first, write("page 2")).using(failure=Retry(2, wait=seconds(0)))
    run_once(make_pool, job)
    assert job.runs[1].state == {"page": 1}
    assert effects(engine) == ["page 1", "page 2"]


@pytest.mark.parametrize("commits", [True, False])
def test_submit_joins_the_callers_transaction_even_on_first_use(make_pool, engine, commits):
    pool = make_pool(Scripted(write("ran")))
    with Session(engine) as session:
        session.add(Effect(what="order"))
        session.flush()
        pool.submit(Scripted, session=session)
        session.commit() if commits else session.rollback()
    pool.drain()
    assert effects(engine) == (["order", "ran"] if commits else [])


def test_a_job_submits_another_with_its_own_completion(make_pool, engine):
    def chain(run):
        pool.submit("next", session=run.session)
        if run.attempt == 1:
            raise OSError

    first = Scripted(chain, chain).using(failure=Retry(2, wait=seconds(0)))
    pool = make_pool(first, Scripted(write("next ran")).using(name="next"))
    pool.submit(first)
    pool.drain()
    assert [row.state for row in pool.occurrences("next")] == ["done"]


def test_one_rows_session_never_leaks_into_the_next(make_pool, engine):
    sessions = []

    def work(task, run):
        assert list(run.session) == [task]
        if task.id % 3 == 0:
            sessions.append(run.session)
        elif task.id % 3 == 1:
            task.note = "undone"
            raise ValueError

    add(engine, Task, 30)
    make_pool(Each(work), threads=1).drain()
    assert states(engine, Task) == {"done": 20, "failed": 10}
    assert {row.note for row in rows(engine, Task)} == {None} and len(set(map(id, sessions))) == 10


def duplicate_by_flush(session):
    session.add(Effect(id=1, what="again"))
    session.flush()


def duplicate_by_statement(session):
    session.execute(insert(Effect).values(id=1, what="again"))


@pytest.mark.parametrize("duplicate", [duplicate_by_flush, duplicate_by_statement])
@pytest.mark.parametrize(
    ("signal", "left"), [(GiveUp("a duplicate"), ("failed", "gave_up")), (Snooze(DAY), ("pending", "snooze"))]
)
def test_give_up_and_snooze_hold_after_a_database_error_that_the_job_caught(make_pool, engine, duplicate, signal, left):
    def step(run):
        with pytest.raises(IntegrityError):
            duplicate(run.session)
        raise signal

    with engine.begin() as connection:
        duplicate_by_statement(connection)
    row = run_once(make_pool, Scripted(step).using(failure=Retry(5, wait=seconds(0))))
    assert [(each.state, each.reason) for each in row.attempts] == [left]


def test_a_snooze_whose_writes_are_refused_at_the_commit_is_a_failure(make_pool, engine):
    def step(run):
        run.session.add(Effect(what=None))
        raise Snooze(DAY)

    assert run_once(make_pool, Scripted(step)).state == "failed"


def test_a_failed_statement_in_handle_failure_does_not_run_the_job_again(make_pool, engine):
    class Clumsy(Scripted):
        def handle_failure(self, run, error):
            duplicate_by_statement(run.session), duplicate_by_statement(run.session)

    row = run_once(make_pool, Clumsy(write("x", KeyError("original"))))
    assert (row.state, row.attempt, row.error[:8], effects(engine)) == ("failed", 1, "KeyError", [])
