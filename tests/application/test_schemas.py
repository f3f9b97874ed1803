"""Two applications in one database."""

import pytest
from sqlalchemy import inspect, make_url, text
from sqlalchemy.orm import Session

from deadpool import AtMost, Deadpool, PolicyError
from tests.application.plumbing import Cleanup
from tests.support.app import Task, add, effects, states
from tests.support.scripted import Each, Scripted, run_once

on_servers = pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
on_postgres = pytest.mark.parametrize("kind", ["postgres"], indirect=True)


@pytest.fixture
def schemas(url, engine, kind):
    """Two names. On MySQL they are databases, and so must be the test's own."""
    yield (names := [f"{make_url(url).database} Shop", f"{make_url(url).database}_crm"])
    with engine.begin() as connection:
        for name in names if kind == "mysql" else ():
            connection.exec_driver_sql(f"DROP DATABASE IF EXISTS `{name}`")


@on_servers
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_pools_in_two_schemas_share_no_rows_however_submit_is_called(make_pool, engine, kind, schemas, isolation):
    pools = {
        name: make_pool(Cleanup(name).using(isolation=isolation), schema=schema)
        for name, schema in {"shop": schemas[0], "crm": schemas[1], "plain": None}.items()
    }
    for pool in pools.values():
        pool.migrate()
    for name, pool in pools.items():
        pool.submit(Cleanup, name)
        with Session(engine.execution_options(schema_translate_map={None: schemas[1], schemas[0]: None})) as session:
            pool.submit_many(Cleanup, [name, name], session=session)
            session.commit()
        with engine.connect() as connection, Session(connection) as session:
            connection.exec_driver_sql(f"{'SET search_path =' if kind == 'postgres' else 'USE'} {schemas[1]}")
            pool.submit(Cleanup, name, session=session)
            connection.commit()
            connection.invalidate()
    for pool in pools.values():
        pool.drain()
    assert effects(engine) == [f"{name} ran {name}" for name in pools for _ in range(4)]


@on_servers
def test_a_job_of_one_pool_submits_to_the_other(make_pool, engine, schemas):
    (crm := make_pool(Cleanup("crm"), schema=schemas[1])).migrate()
    job = Scripted(lambda run: crm.submit(Cleanup, "for crm", session=run.session)).using(name="Cleanup")
    assert run_once(make_pool, job, schema=schemas[0]).state == "done"
    crm.drain()
    assert (len(job.runs), effects(engine)) == (1, ["crm ran for crm"])


@on_servers
def test_intents_stay_in_the_applications_schema_and_pauses_in_the_pools(make_pool, engine, schemas):
    add(engine, Task, 3)
    make_pool(Each(), schema=schemas[1]).pause(Each)
    (pool := make_pool(Each().using(concurrency=AtMost(2, key="shared")), schema=schemas[0])).drain()
    assert states(engine, Task) == {"done": 3} and pool.health().ok and pool.get(Each, 1).attempt == 1
    assert not any(each.startswith("deadpool_") for each in inspect(engine).get_table_names())


@on_postgres
@pytest.mark.parametrize("own_schema", [True, False])
def test_the_completion_finds_its_tables_after_the_job_has_changed_the_search_path(make_pool, engine, own_schema):
    def work_elsewhere(run):
        run.session.execute(text("SET LOCAL search_path = tenant"))
        run.session.execute(text("INSERT INTO orders VALUES (1)"))

    with engine.begin() as connection:
        connection.exec_driver_sql("""
            CREATE SCHEMA tenant; CREATE TABLE tenant.orders (n int); CREATE TABLE tenant.audit (n int);
            CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO audit VALUES (1); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON tenant.orders INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION audit()
        """)
    add(engine, Task)
    pool = make_pool(
        Scripted(work_elsewhere), Each(lambda _, run: work_elsewhere(run)), schema="jobs" if own_schema else None
    )
    id = pool.submit(Scripted)
    pool.drain()
    assert (pool.get(Scripted, id).state, states(engine, Task)) == ("done", {"done": 1})
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM tenant.audit")) == 2


@on_postgres
@pytest.mark.parametrize("third_runs", ["SELECT 1", "SET LOCAL search_path = tenant", None])
def test_each_completion_has_the_workers_search_path_and_an_idle_limit(make_pool, engine, third_runs):
    def work(task, run):
        connection = run.session.connection()
        if statement := third_runs if task.id == 3 else "SELECT 1":
            connection.exec_driver_sql(statement)
        task.note = "changed"

    with engine.begin() as connection:
        connection.exec_driver_sql("""
            CREATE SCHEMA tenant;
            CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
                INSERT INTO effects (what) VALUES (current_setting('idle_in_transaction_session_timeout'));
                RETURN NULL;
            END$$;
            CREATE TRIGGER audit AFTER UPDATE ON tasks FOR EACH ROW WHEN (new.job_state = 'done')
            EXECUTE FUNCTION audit()
        """)
    add(engine, Task, 5)
    make_pool(job := Each(work), threads=1).drain()
    assert (job.seen, states(engine, Task)) == ([1, 2, 3, 4, 5], {"done": 5})
    assert len(limits := effects(engine)) == 5 and "0" not in limits


@on_servers
def test_the_completion_ignores_a_schema_map_that_the_job_has_set(make_pool, engine):
    def map_elsewhere(run):
        run.session.connection(execution_options={"schema_translate_map": {None: "nowhere"}})

    assert run_once(make_pool, Scripted(map_elsewhere)).state == "done"


@pytest.mark.parametrize(
    ("url", "schema", "message"),
    [
        ("sqlite:///app.db", "jobs", "SQLite has no schemas"),
        ("postgresql://localhost/shop", "", "use a name"),
        ("postgresql://localhost/shop", "x" * 64, "up to 63 bytes"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(url, schema, message):
    with pytest.raises(PolicyError, match=message):
        Deadpool(url, [], schema=schema)
