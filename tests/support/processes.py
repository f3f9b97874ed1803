"""Real worker processes. Their jobs and functions are pickled, so define those in a module such as support.jobs."""

import json
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

from deadpool import Deadpool
from tests.support import entries
from tests.support.forks import Fork, state_of
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]


def run_script(script, folder):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Processes:
    def __init__(self, url, folder):
        self.url, self.folder, self.started = url, Path(folder), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()

    def start(self, *jobs, url=None, prepare=(), call=Deadpool.run, **options):
        """Start a process that calls each function in `prepare`, builds a pool of `jobs`, and passes it to `call`.

        Options are the pool's, with times in seconds.
        """
        log = self.folder / f"worker-{len(self.started)}.log"
        arguments = url or self.url, jobs, prepare, call, {"poll": 0.05} | options
        self.started.append(
            Fork(entries.work, *arguments, log=log, environment={"JOURNAL": str(self.folder / "journal")})
        )
        return self.started[-1]

    def start_many(self, count, *jobs, **options):
        """Start workers together, and wait until all are up."""
        workers = [self.start(*jobs, **options) for _ in range(count)]
        for worker in workers:
            self.wait_until_up(worker)
        return workers

    def wait_until_up(self, worker):
        until(lambda: " started with " in worker.log.read_text() or worker.poll() is not None)
        assert " started with " in worker.log.read_text(), worker.log.read_text()
        return worker

    def stop(self, *workers):
        for worker in workers:
            worker.send_signal(signal.SIGTERM)
        for worker in workers:
            assert worker.wait(60) == 0, worker.log.read_text()

    def freeze(self, worker):
        """SIGSTOP the worker. On SQLite, not while it has the write lock, which would stop everyone."""
        with ExitStack() as stack:
            if self.url.startswith("sqlite"):
                database = sqlite3.connect(self.url.removeprefix("sqlite:///"), timeout=60)
                stack.enter_context(closing(database)).execute("BEGIN IMMEDIATE")
            worker.send_signal(signal.SIGSTOP)
            until(lambda: state_of(worker.pid) == "stopped")

    def journal(self, kind):
        """What the jobs noted outside the database, in order."""
        path = self.folder / "journal"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, whole_lines) if entry["kind"] == kind]

    def open_gate(self):
        (self.folder / "journal.gate").touch()
