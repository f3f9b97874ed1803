import re
import threading
from datetime import UTC, datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from deadpool import IntentJob, Job
from deadpool.web import monitoring
from tests.support.app import Task, add
from tests.support.processes import ROOT
from tests.support.waiting import PATIENCE, seconds, until
from tests.web.jobs import Flaky, Steady


def scrape(client):
    """Each sample's value, under its name and then its labels' values in the order of their names."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("deadpool_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_outcomes_from_zero(make_pool, visit):
    pool = make_pool(Flaky(), Steady())
    client = visit(monitoring(pool))
    assert scrape(client)["outcomes_total", "Flaky", "error", "failed"] == 0
    pool.trigger("Flaky")
    id = pool.trigger("Steady")
    pool.drain()
    found = scrape(client)
    assert found["outcomes_total", "Flaky", "error", "failed"] == found["failed_rows", "Flaky"] == 1
    assert found["attempt_duration_seconds_count", "Steady"] == 1
    assert found["last_success_timestamp_seconds", "Steady"] == pool.get("Steady", id).finished_at.timestamp()
    assert ("last_success_timestamp_seconds", "Flaky") not in found


def test_overdue_work_shows_as_lag(make_pool, visit):
    pool = make_pool(Steady())
    client = visit(monitoring(pool))
    pool.submit("Steady", at=datetime(2020, 1, 1, tzinfo=UTC))
    found = scrape(client)
    assert found["pending_rows", "Steady"] == 1 and found["lag_seconds", "Steady"] > 365 * 86_400


def test_overdue_work_with_no_worker_degrades_health(make_pool, visit):
    pool = make_pool(Steady())
    client = visit(monitoring(pool))
    assert client.get("/health").status_code == 200
    pool.submit("Steady", at=datetime(2020, 1, 1, tzinfo=UTC))
    health = client.get("/health")
    assert (health.status_code, health.json()["problems"]) == (503, ["Steady has overdue work and no live worker"])


def test_metrics_are_still_served_without_the_database(make_pool, visit, tmp_path):
    client = visit(monitoring(make_pool(Steady(), database=f"sqlite:///{tmp_path}/missing/app.db")))
    found = scrape(client)
    assert found["database_up",] == 0 and ("pending_rows", "Steady") not in found
    assert client.get("/health").status_code == 503


def test_an_abandoned_thread_is_counted_until_it_returns(make_pool, visit):
    release = threading.Event()

    class Stuck(Job):
        timeout = seconds(0.05)

        def perform(self, run):
            release.wait(PATIENCE)

    pool = make_pool(Stuck())
    client = visit(monitoring(pool))
    pool.trigger("Stuck")
    pool.start()
    until(lambda: "abandoned" in client.get("/health").text)
    assert scrape(client)["abandoned_threads",] == 1
    release.set()
    until(lambda: scrape(client)["abandoned_threads",] == 0)


def test_a_lost_lease_is_counted(make_pool, visit, engine):
    class Overtaken(IntentJob[Task]):
        def perform(self, task, run):
            with engine.begin() as connection:
                connection.execute(update(Task).values(job_state="done", job_version=Task.job_version + 5))

    add(engine, Task)
    pool = make_pool(Overtaken())
    client = visit(monitoring(pool))
    pool.drain()
    found = scrape(client)
    assert (found["lost_leases_total", "Overtaken"], found["outcomes_total", "Overtaken", "", "done"]) == (1, 0)


@pytest.mark.parametrize("path", ["examples/alerts.yml", "docs/operating.md"])
def test_the_documented_metrics_exist(make_pool, visit, path):
    served = visit(monitoring(make_pool(Steady()))).get("/metrics").text
    named = set(re.findall(r"\bdeadpool_[a-z_]+", (ROOT / path).read_text()))
    assert "deadpool_overdue_rows" in named and named <= set(re.findall(r"# TYPE (\w+)", served))
