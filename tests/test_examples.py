"""Every example runs as its reader would run it, and so does each of release 0.1's."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests.support import entries
from tests.support.forks import Fork
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def python_m(tmp_path):
    def run(*arguments):
        process = Fork(entries.module, *arguments, log=tmp_path / "out", errors=tmp_path / "err")
        assert process.wait() == 0, process.log.read_text() + (tmp_path / "err").read_text()
        return process.log.read_text()

    return run


def test_the_quickstart_repeats_retries_times_out_and_shares_rows(release):
    output = subprocess.check_output([sys.executable, release / "examples/quickstart.py"], text=True)
    assert re.search(r"Heartbeat ran for \d\d:\d\d:\d\d, ", output)
    assert re.search(r"FetchRates ended done\n.*ConnectionError.*\n.*ConnectionError.*\n  attempt 3: done", output)
    assert re.search(r"SlowReport ended failed\n.*JobTimeout", output)
    assert re.search(r"finished 8,000 rows\n  worker 1: .*\n  worker 2: ", output)


@pytest.mark.parametrize(("example", "tests"), [("billing", 10), ("webhooks", 5)])
def test_an_example_passes_its_own_tests(python_m, monkeypatch, kind, example, tests):
    monkeypatch.chdir(EXAMPLES / example)
    monkeypatch.setenv("DEADPOOL_TEST_KIND", kind)
    on_server = [] if kind == "sqlite" else ["--noconftest", "-p", "tests.support.example_database"]
    assert f"{tests} passed" in python_m("pytest", "-q", "-p", "no:cacheprovider", *on_server, ".")


def test_the_month_end_example_passes_its_own_tests(python_m, release, monkeypatch):
    monkeypatch.chdir(release / "examples/month_end")
    assert "3 passed" in python_m("pytest", "-q", "-p", "no:cacheprovider", ".")


def test_the_notification_service_migrates_and_keeps_its_quotas(python_m, release, url, monkeypatch):
    monkeypatch.chdir(release / "examples/notifications")
    monkeypatch.setenv("DATABASE_URL", url)
    python_m("alembic", "upgrade", "head"), python_m("seed")
    sent = python_m("deadpool", "run", "app:pool", "--drain")
    assert [sent.count(f"@{account}.example.com") for account in (1, 2, 3)] == [100, 1, 0]
    statuses = json.loads(python_m("deadpool", "status", "--app", "app:pool", "--json"))
    assert [job["pending"] for job in statuses] == [4950, 3]
    python_m("alembic", "check")


def test_the_fastapi_example_confirms_an_order(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = importlib.util.spec_from_file_location("fastapi_app", release / "examples/fastapi_app.py")
    monkeypatch.setitem(sys.modules, spec.name, example := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(example)
    with TestClient(example.app) as client:
        id = client.post("/orders").json()
        assert until(lambda: client.get(f"/orders/{id}/confirmed").json()) is True
