"""Jobs that run in the test's own process, and do what it tells them."""

import threading

from deadpool import IntentJob, Job
from tests.support.app import Effect, Task
from tests.support.waiting import PATIENCE


class Scripted(Job):
    """Calls the next of its steps on each attempt."""

    def __init__(self, *steps):
        self.steps, self.runs = list(steps), []

    def perform(self, run):
        self.runs.append(run)
        self.steps.pop(0)(run)


def write(what, then=None):
    def step(run):
        run.session.add(Effect(what=what))
        run.session.flush()
        if then:
            raise then

    return step


def run_once(make_pool, job, payload=None, **options):
    pool = make_pool(job, **options)
    id = pool.submit(job.name, payload)
    pool.drain()
    return pool.get(job.name, id)


class Each(IntentJob[Task]):
    def __init__(self, work=lambda task, run: None):
        self.work, self.seen = work, []

    def perform(self, task, run):
        self.seen.append(task.id)
        self.work(task, run)


class InBatches(IntentJob[Task]):
    def __init__(self, work=lambda batch, run: None):
        self.work, self.seen = work, []

    def perform_batch(self, batch, run):
        self.seen.append([task.id for task in batch])
        self.work(batch, run)


class Blocking(Job):
    """Waits for `release`, deaf to the watchdog unless it is `polite`."""

    def __init__(self, polite=False):
        self.polite, self.errors = polite, []
        self.started, self.release, self.exited = threading.Semaphore(0), threading.Event(), threading.Event()

    def perform(self, run):
        run.session.add(Effect(what=f"{run.id}.{run.attempt}"))
        self.started.release()
        try:
            while not self.release.wait(0.01):
                if self.polite:
                    run.sleep(0.01)
        except Exception as error:
            self.errors.append((type(error), run.cancelled))
            raise
        finally:
            self.exited.set()

    def wait_for_start(self):
        assert self.started.acquire(timeout=PATIENCE)
