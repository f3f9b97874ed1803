"""Other transactions' locks, and the application's constraints."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sqlalchemy import Engine, delete, event, insert, select, text, true, update

from deadpool import IntentJob, Snooze
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.scripted import Each, InBatches
from tests.support.waiting import DAY, HOUR, PATIENCE, START, seconds, until


def test_an_outcome_waits_for_the_applications_lock_without_holding_others_back(make_pool, engine, kind):
    if kind == "sqlite":
        pytest.skip("SQLite has no row locks")

    class Held(IntentJob[Task]):
        def perform(self, task, run):
            if task.id == 1:
                application.execute(select(Task.id).where(Task.id == 1).with_for_update())

    add(engine, Task, 20)
    with engine.connect() as application, make_pool(Held()):
        until(lambda: states(engine, Task) == {"done": 19, "running": 1})
        application.rollback()
        until(lambda: states(engine, Task) == {"done": 20})
    assert {row.job_attempts for row in rows(engine, Task)} == {1}


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_a_drain_waits_for_a_row_that_its_own_late_renewal_has_locked(make_pool, engine):
    renewing, recorded, has_locked, may_commit = (threading.Event() for _ in range(4))
    attempts, claims_while_locked = [], itertools.count(1)

    class Twice(IntentJob[Task]):
        def eligible(self):
            if attempts and states(engine, Task) == {"pending": 1}:
                recorded.set()
                has_locked.wait(PATIENCE)
                if next(claims_while_locked) == 5:
                    may_commit.set()
            return true()

        def perform(self, task, run):
            renewing.wait(PATIENCE)
            attempts.append(run)
            if len(attempts) == 1:
                raise Snooze(seconds(0))

    def hold_the_renewal(when, reached, go_on):
        def listener(connection, cursor, statement, *_):
            if statement.startswith("SELECT tasks.id, tasks.job_version, tasks.job_worker") and "LOCKED" in statement:
                reached.set()
                go_on.wait(PATIENCE)

        event.listen(Engine, when, listener)
        stack.callback(event.remove, Engine, when, listener)
        stack.callback(go_on.set)

    add(engine, Task)
    with ExitStack() as stack:
        hold_the_renewal("before_cursor_execute", renewing, recorded)
        hold_the_renewal("after_cursor_execute", has_locked, may_commit)
        make_pool(Twice(), lease=seconds(3)).drain()
    assert states(engine, Task) == {"done": 1} and has_locked.is_set()


@pytest.fixture
def database_error():
    """An event that is set when any statement fails."""
    failed = threading.Event()

    def note(context):
        failed.set()

    event.listen(Engine, "handle_error", note)
    yield failed
    event.remove(Engine, "handle_error", note)


def cancel_through_an_error(pool, database_error, remove_its_cause):
    pool.status(), database_error.clear()
    with ThreadPoolExecutor(1) as operator:
        cancelling = operator.submit(pool.cancel, Each, 1)
        assert database_error.wait(PATIENCE)
        remove_its_cause()
        cancelling.result()
    return pool.get(Each, 1).state


def test_a_transaction_that_waited_too_long_for_a_lock_is_run_again(make_pool, engine, database_error):
    add(engine, Task)
    (pool := make_pool(Each())).migrate()
    with engine.connect() as application:
        application.execute(update(Task).values(note="locked"))
        assert cancel_through_an_error(pool, database_error, application.rollback) == "cancelled"


RAISE_WHILE_THERE_IS_AN_EFFECT = {
    "mysql": [
        "CREATE TRIGGER fault BEFORE UPDATE ON tasks FOR EACH ROW IF EXISTS (SELECT 1 FROM effects) "
        "THEN SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = {}; END IF"
    ],
    "postgres": [
        "CREATE FUNCTION fault() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF EXISTS (SELECT FROM effects) "
        "THEN RAISE SQLSTATE '{}'; END IF; RETURN NEW; END $$",
        "CREATE TRIGGER fault BEFORE UPDATE ON tasks FOR EACH ROW EXECUTE FUNCTION fault()",
    ],
}


def raise_while_there_is_an_effect(engine, kind, code):
    """Returns the function that ends this."""

    def remove_the_effect():
        with engine.begin() as connection:
            connection.execute(delete(Effect))

    with engine.begin() as connection:
        connection.execute(insert(Effect).values(what="fault"))
        for statement in RAISE_WHILE_THERE_IS_AN_EFFECT[kind]:
            connection.exec_driver_sql(statement.format(code))
    return remove_the_effect


@pytest.mark.parametrize(("kind", "code"), [("mysql", 1021), ("postgres", "53100")], indirect=["kind"])
def test_a_full_disk_during_recovery_is_not_taken_for_the_rows_refusal(simulate, engine, caplog, kind, code):
    dying = simulate(Each(lambda task, run: run.sleep(100)))
    add(engine, Task)
    dying.advance(seconds(1))
    free_some_space = raise_while_there_is_an_effect(engine, kind, code)
    peer = simulate(Each(), start=dying.now)
    peer.advance(HOUR)
    assert [(row.job_state, row.job_recoveries) for row in rows(engine, Task)] == [("running", 0)]
    assert "recovering rows of tasks failed" in caplog.text
    free_some_space()
    peer.advance(HOUR)
    assert [(row.job_state, row.job_recoveries) for row in rows(engine, Task)] == [("done", 1)]


@pytest.mark.parametrize(
    ("kind", "code"),
    [("mysql", 1213), ("mysql", 1020), ("postgres", "40P01"), ("postgres", "40001")],
    indirect=["kind"],
)
def test_a_transaction_that_lost_a_deadlock_or_a_conflict_is_run_again(make_pool, engine, database_error, kind, code):
    add(engine, Task)
    remove_the_effect = raise_while_there_is_an_effect(engine, kind, code)
    assert cancel_through_an_error(make_pool(Each()), database_error, remove_the_effect) == "cancelled"


def test_steering_a_row_that_stays_locked_is_refused_with_the_cause(make_pool, engine):
    add(engine, Task)
    (pool := make_pool(Each(), lease=seconds(1))).migrate()
    with engine.connect() as application:
        application.execute(update(Task).values(note="locked"))
        with pytest.raises(ValueError, match=r"Each 1 is locked.*nothing was changed"):
            pool.cancel(Each, 1)
    assert states(engine, Task) == {"pending": 1}


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_a_job_that_inserts_a_child_row_does_not_keep_its_neighbours_from_renewing(simulate, engine):
    def work(task, run):
        if task.id == 1:
            run.session.execute(text("INSERT INTO children VALUES (1)"))
        run.sleep(300)

    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE children (task integer, FOREIGN KEY (task) REFERENCES tasks (id))"))
    sim = simulate(Each(work))
    add(engine, Task, 3)
    sim.advance(seconds(299))
    assert all(row.job_lease_until > sim.now for row in rows(engine, Task)[1:])
    sim.advance(seconds(1))
    assert [(row.job_state, row.job_attempts) for row in rows(engine, Task)] == [("done", 1)] * 3


def test_a_row_that_may_not_be_pending_again_fails_and_its_neighbours_are_recovered(simulate, engine, kind):
    class Mourned(Each):
        def gave_up(self, task, run, error):
            run.session.add(Effect(what=f"gave up on {task.id}"))

    if_pending = "IF(job_state = 'pending', note, NULL)"
    with engine.begin() as connection:
        if kind == "mysql":
            connection.execute(text(f"ALTER TABLE tasks ADD queued varchar(100) AS ({if_pending}) UNIQUE"))
        else:
            connection.execute(text("CREATE UNIQUE INDEX queued ON tasks (note) WHERE job_state = 'pending'"))
    dying = simulate(Mourned(lambda task, run: run.sleep(100)))
    add(engine, Task, note="a"), add(engine, Task, note="b")
    dying.advance(seconds(1))
    add(engine, Task, note="a", job_due_at=START + DAY)
    simulate(Mourned(), start=dying.now, raise_errors=False).advance(HOUR)
    assert [row.job_state for row in rows(engine, Task)] == ["failed", "done", "pending"]
    assert "refuses to have it pending" in rows(engine, Task)[0].job_error and effects(engine) == ["gave up on 1"]


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_a_claim_takes_no_more_than_it_asked_for_though_the_planner_expects_one_row(make_pool, engine):
    add(engine, Task)
    with engine.begin() as connection:
        connection.execute(text("ANALYZE tasks"))
    add(engine, Task, 29)
    make_pool(job := InBatches().using(batch_size=3)).drain()
    assert [len(batch) for batch in job.seen] == [3] * 10


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_a_claim_that_was_given_up_takes_no_rows_when_its_table_comes_free(make_pool, engine):
    claims, has_ended = itertools.count(1), threading.Event()
    under_way = text(
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state = 'active' "
        "AND starts_with(query, 'WITH dp_due')"
    )

    def no_claim_is_under_way():
        with engine.connect() as connection:
            return not connection.execute(under_way).first()

    def free_the_table_before_the_server_hears(connection, cursor, statement, *_):
        if "pg_terminate_backend" in statement:
            has_ended.wait(PATIENCE)
        elif statement.startswith("WITH dp_due"):
            if (number := next(claims)) == 1:
                migration.execute(text("LOCK TABLE tasks IN SHARE MODE"))
            elif number == 2:
                migration.rollback()
                until(no_claim_is_under_way)
                has_ended.set()

    add(engine, Task, 3)
    event.listen(Engine, "before_cursor_execute", free_the_table_before_the_server_hears)
    try:
        with engine.connect() as migration, make_pool(Each(), lease=seconds(3)):
            until(lambda: states(engine, Task) == {"done": 3})
    finally:
        event.remove(Engine, "before_cursor_execute", free_the_table_before_the_server_hears)
    assert has_ended.is_set() and {(row.job_attempts, row.job_recoveries) for row in rows(engine, Task)} == {(1, 0)}
