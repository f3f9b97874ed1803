"""Every example runs, as its reader would run it."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from fastapi.testclient import TestClient

from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[1] / "examples"


def python(*arguments, folder, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=EXAMPLES / folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_quickstart_repeats_retries_times_out_and_shares_rows():
    output = python("quickstart.py", folder=".")
    assert re.search(r"Heartbeat ran for \d\d:\d\d:\d\d, ", output)
    assert re.search(r"FetchRates ended done\n.*ConnectionError.*\n.*ConnectionError.*\n  attempt 3: done", output)
    assert re.search(r"SlowReport ended failed\n.*JobTimeout", output)
    assert re.search(r"finished 8,000 rows\n  worker 1: .*\n  worker 2: ", output)


def test_the_month_end_example_passes_its_own_tests():
    assert "3 passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", ".", folder="month_end")


def test_the_notification_service_migrates_and_keeps_its_quotas(url):
    def run(*arguments):
        return python("-m", *arguments, folder="notifications", DATABASE_URL=url)

    run("alembic", "upgrade", "head"), run("seed")
    sent = run("deadpool", "run", "app:pool", "--drain")
    assert [sent.count(f"@{account}.example.com") for account in (1, 2, 3)] == [100, 1, 0]
    assert [job["pending"] for job in json.loads(run("deadpool", "status", "--app", "app:pool", "--json"))] == [4950, 3]
    run("alembic", "check")


def test_the_fastapi_example_confirms_an_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = importlib.util.spec_from_file_location("fastapi_app", EXAMPLES / "fastapi_app.py")
    monkeypatch.setitem(sys.modules, spec.name, example := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(example)
    with TestClient(example.app) as client:
        id = client.post("/orders").json()
        assert until(lambda: client.get(f"/orders/{id}/confirmed").json()) is True
