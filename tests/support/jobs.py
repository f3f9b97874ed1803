"""Jobs for worker processes. They note what they do in a journal, which no rollback can undo."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from datetime import datetime, timedelta

from deadpool import AtMost, Every, IntentJob, Job, Quota, Rate, Retry, SkipMissed
from tests.support.app import Effect, Message, Task
from tests.support.waiting import DAY, seconds


def note(kind, run=None, **fields):
    if run:
        fields |= {"job": run.job, "id": run.id, "attempt": run.attempt, "key": run.key}
        fields |= {"scheduled_for": run.scheduled_for.timestamp(), "claimed": run.started_at.timestamp()}
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps({"kind": kind, "pid": os.getpid(), "at": time.monotonic(), **fields}) + "\n")


def wait_for_gate(sleep=time.sleep):
    while not os.path.exists(os.environ["JOURNAL"] + ".gate"):
        sleep(0.02)


class Record(IntentJob[Task]):
    """Leaves one effect for each row."""

    def perform(self, task, run):
        run.session.add(Effect(what=str(task.id)))


class Tick(Job):
    repeat = Every(timedelta(milliseconds=250))

    def __init__(self, lasts=0.0):
        self.lasts = lasts

    def perform(self, run):
        note("start", run)
        time.sleep(self.lasts)
        run.session.add(Effect(what=f"{run.job} {run.scheduled_for}"))
        note("end", run)


class Gated(Job):
    """Its first attempt waits for the test, deaf to being stopped."""

    def perform(self, run):
        note("start", run, state=run.state)
        if run.attempt == 1:
            wait_for_gate()
        run.session.add(Effect(what=f"attempt {run.attempt}"))
        note("end", run)

    def gave_up(self, run, error):
        note("gave_up", run, error=type(error).__name__)


class Export(Job):
    """Commits a page at a time, and waits for the test after each third."""

    def perform(self, run):
        for page in range(run.state or 0, 9):
            run.session.add(Effect(what=f"page {page}"))
            run.checkpoint(page + 1)
            if page % 3 == 2:
                note("waiting", run)
                wait_for_gate(run.sleep)


class Killer(IntentJob[Task]):
    """A row whose note is "kill" kills its worker."""

    def perform(self, task, run):
        note("start", run)
        if task.note == "kill":
            os.kill(os.getpid(), signal.SIGKILL)

    def gave_up(self, task, run, error):
        run.session.add(Effect(what=f"gave up on {task.id}: {type(error).__name__}"))


class BatchKiller(IntentJob[Task]):
    gave_up = Killer.gave_up

    def perform_batch(self, batch, run):
        for task in batch:
            note("start", id=task.id)
        if any(task.note == "kill" for task in batch):
            os.kill(os.getpid(), signal.SIGKILL)


class Metered(IntentJob[Message]):
    """Account 1 has a rate, account 2 a number at once, and account 3 is held."""

    def quota(self, tenant, session):
        return {1: Quota(rate=Rate(20, per=seconds(1))), 2: Quota(at_most=3), 3: Quota(rate=Rate(0, seconds(1)))}[
            tenant
        ]

    def perform(self, message, run):
        note("start", run, account=message.account)
        time.sleep(0.05 if message.account == 2 else 0)
        note("end", run, account=message.account)


class Locker(IntentJob[Task]):
    """The first row's attempt keeps that row locked, and on SQLite the whole database, until the test says so."""

    def perform(self, task, run):
        if task.id == 1:
            task.note = "locked"
            run.session.flush()
        note("start", run)
        wait_for_gate(run.sleep)


class Isolated(Job):
    """Misbehaves as its payload says, in a child process."""

    isolation = "process"

    def perform(self, run):
        run.session.add(Effect(what=f"{run.payload} {run.attempt}"))
        run.session.flush()
        grandchild = (
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"]) if run.payload == "hang" else None
        )
        note("start", run, grandchild=grandchild and grandchild.pid)
        if run.payload == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ctypes.PyDLL(None).sleep(120)  # PyDLL keeps the GIL.
        elif run.payload == "segfault" and run.attempt == 1:
            ctypes.string_at(0)
        elif run.payload == "raise":
            raise type("Unpicklable", (Exception,), {})("from the child")

    def gave_up(self, run, error):
        note("gave_up", run, error=type(error).__name__)


class IsolatedBatches(IntentJob[Task]):
    isolation = "process"

    def perform_batch(self, batch, run):
        for task in batch:
            task.note = str(os.getpid())
            if task.id == 2:
                batch.fail(task, ValueError("alone"))


class IsolatedAsync(IntentJob[Task]):
    isolation = "process"

    async def perform(self, task, run):
        task.note = str(os.getpid())
        run.async_session.add(Effect(what="async"))


class Single(Job):
    concurrency = AtMost(1)

    def perform(self, run):
        note("start", run)
        time.sleep(0.02)
        run.session.add(Effect(what=str(run.id)))
        note("end", run)


class SingleRows(IntentJob[Task]):
    concurrency = AtMost(1)

    def perform(self, task, run):
        Single().perform(run)


def remove_guard():
    """Sabotage: let a completion match its row by key alone."""
    from deadpool.store.queues.table import QueueTable

    def build(table, *arguments, build=QueueTable.__init__, **named):
        build(table, *arguments, **named)
        table.guarded_state_change = table.update_raising_version.where(
            table.among_ids, (table.guard | table.among_ids)
        )

    QueueTable.__init__ = build


def ignore_cancel_requests():
    """Be a worker that has not seen the request yet."""
    from deadpool.executor.attempts.tracker import AttemptTracker

    AttemptTracker.cancel = lambda tracker, request: None


def skew_clock(by=180):
    """Put `time.time()`, and `datetime.now()` in every module of Deadpool, `by` seconds ahead."""

    class AcceptsRealDatetimes(type):
        def __instancecheck__(cls, value):  # Or Deadpool's isinstance checks would refuse every datetime.
            return isinstance(value, datetime)

    class Skewed(datetime, metaclass=AcceptsRealDatetimes):
        def __new__(cls, *arguments, **options):  # Drivers convert a value by its exact type.
            return datetime(*arguments, **options)

        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + seconds(by)

    real_time = time.time
    time.time = lambda: real_time() + by
    for name, module in list(sys.modules.items()):
        if name.startswith("deadpool.") and getattr(module, "datetime", None) is datetime:
            module.datetime = Skewed


def fork_after_start(pool):
    """A server that starts its pool and then forks: the child submits, stops its copy of the pool, and exits."""
    pool.start()
    pool.submit("Tick")
    pool.drain()
    if (child := os.fork()) == 0:
        pool.submit("Tick")
        pool.stop()
        sys.exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    pool.submit("Tick")
    pool.drain()
    pool.stop()


class HangsBesideAMissedRow(IntentJob[Task]):
    """Its first batch hangs. A row's note says whether `may_run` declines it."""

    misfire, timeout, failure = SkipMissed(), seconds(2), Retry(2, wait=seconds(0))

    def recurrence(self, task):
        return Every(DAY, anchor=task.job_scheduled_for)

    def may_run(self, task, run):
        return task.note != "declined"

    def perform_batch(self, batch, run):
        if run.attempt == 1:
            run.sleep(600)
        run.session.add_all(Effect(what=task.note) for task in batch)
