"""After ANALYZE, SQLite expects each state to be as common as the commonest. That must not make it scan a table."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from sqlalchemy import Engine, event
from starlette.testclient import TestClient

from deadpool import AtMost, Daily, Deadline, IntentJob
from deadpool.web import dashboard
from tests.business.shop import Deliver, Delivery, add_rows, deliver_to
from tests.support.app import Task
from tests.support.waiting import DAY, HOUR, START

pytestmark = pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
NOW = datetime.now(UTC)


class Plain(IntentJob[Task]):
    deadline, keep = Deadline(HOUR), 400 * DAY

    def perform(self, task, run):
        pass


class Recurring(IntentJob[Task]):
    deadline = Deadline(HOUR)

    def recurrence(self, task):
        return Daily("09:00", tz="UTC")

    def perform(self, task, run):
        pass


@contextmanager
def never_scanning(engine, table):
    """Gives the statements that have read the table, after an ANALYZE."""

    def hear(connection, cursor, statement, parameters, *_):
        if statement.startswith("SELECT") and f"FROM {table}" in statement and not statement.endswith("0 = 1"):
            heard[statement] = parameters

    with engine.begin() as connection:
        connection.exec_driver_sql("ANALYZE")
    event.listen(Engine, "before_cursor_execute", hear)
    try:
        yield (heard := {})
    finally:
        event.remove(Engine, "before_cursor_execute", hear)
    with engine.connect() as connection:
        plans = {sql: connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", heard[sql]).all() for sql in heard}
    scans = [sql for sql, plan in plans.items() if any(step.detail.startswith(f"SCAN {table}") for step in plan)]
    assert not scans, "\n".join(scans)


def test_after_analyze_running_rows_are_still_found_by_an_index(simulate, shop):
    add_rows(shop, Delivery, *[{"endpoint": 1, "job_due_at": START + DAY}] * 2000)
    deliver_to(shop, 2)
    with never_scanning(shop, "deliveries") as heard:
        simulate(Deliver().using(concurrency=AtMost(5))).advance(DAY / 2)
    of_running_rows = [sql for sql in heard if "deliveries.job_lease_until IS NOT NULL" in sql]
    assert len(of_running_rows) >= 3, "the poll, the limit's count and the streams' heads"


@pytest.mark.parametrize("job_class", [Plain, Recurring])
@pytest.mark.parametrize("row", [{}, {"job_state": "done", "job_finished_at": NOW}])
def test_after_analyze_an_operator_never_scans_a_table_whose_rows_are_in_one_state(make_pool, engine, job_class, row):
    add_rows(engine, Task, *[{"job_due_at": NOW + DAY, "job_scheduled_for": NOW + DAY, **row}] * 2000)
    pool = make_pool(job := job_class())
    client = TestClient(dashboard(pool), base_url="http://localhost", client=("127.0.0.1", 50000))
    with never_scanning(engine, "tasks") as heard:
        pool.drain()
        assert pool.status()[0].overdue == pool.retry_failed(job) == 0 and pool.health().ok
        for state in ("running", "failed", "skipped", "cancelled"):
            assert pool.occurrences(job, state=state) == []
        for page in ("/", f"/job?job={job_class.__name__}", f"/job?job={job_class.__name__}&state=running"):
            assert client.get(page).status_code == 200
    assert any("tasks.job_state = 'failed'" in sql for sql in heard)
