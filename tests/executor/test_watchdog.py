"""Timeouts and cancels, for jobs on threads."""

import threading
from contextlib import contextmanager

import pytest

from deadpool import Every, IntentJob, Job, JobTimeout, Retry
from tests.support.app import Effect, Task, add, effects, rows
from tests.support.scripted import Blocking
from tests.support.waiting import PATIENCE, reaches, seconds, until


def test_a_timeout_goes_through_the_failure_policy_and_commits_nothing(make_pool, engine):
    job = Blocking(polite=True).using(timeout=seconds(0.1), failure=Retry(2, wait=seconds(0), on=JobTimeout))
    pool = make_pool(job)
    id = pool.submit(job)
    pool.drain()
    row = pool.get(job, id)
    assert (row.state, row.reason, row.attempt, effects(engine)) == ("failed", "timeout", 2, [])
    assert job.errors == [(JobTimeout, True)] * 2 and row.error.startswith("JobTimeout")


def test_a_job_that_swallows_its_timeout_still_cannot_commit(make_pool, engine):
    class Stubborn(Job):
        timeout = seconds(0.1)

        def perform(self, run):
            run.session.add(Effect(what="late"))
            until(lambda: run.cancelled)
            with pytest.raises(JobTimeout):
                run.checkpoint()

    pool = make_pool(Stubborn())
    id = pool.submit(Stubborn)
    pool.drain()
    assert (pool.get(Stubborn, id).reason, effects(engine)) == ("timeout", [])


class Dawdling(Job):
    """One of its methods returns only after the attempt has been stopped and abandoned."""

    concurrency = None

    def __init__(self, slow):
        self.slow, self.calls, self.began, self.release = slow, [], threading.Event(), threading.Event()

    def note(self, method):
        self.calls.append(method)
        if method == self.slow and not self.began.is_set():
            self.began.set()
            assert self.release.wait(PATIENCE)

    @contextmanager
    def around_attempt(self, run):
        self.note("around_attempt")
        yield

    def may_run(self, run):
        self.note("may_run")
        return True

    def perform(self, run):
        self.note("perform")
        raise ValueError

    def handle_failure(self, run, error):
        self.note("handle_failure")

    def gave_up(self, run, error):
        self.note("gave_up")


@pytest.mark.parametrize("slow", ["around_attempt", "may_run", "handle_failure"])
def test_once_an_attempt_is_stopped_none_of_its_further_methods_is_called(make_pool, slow):
    with make_pool(job := Dawdling(slow)) as pool:
        id = pool.submit(job)
        assert job.began.wait(PATIENCE)
        pool.cancel(job, id)
        until(lambda: "abandoned" in str(pool.health().problems))
        job.release.set()
        until(lambda: pool.health().ok)
    assert job.calls[-1] == slow


def test_a_deaf_thread_under_no_limit_fails_at_once_and_is_replaced(make_pool, engine, caplog):
    job, quick = Blocking().using(timeout=seconds(0.1), concurrency=None), Blocking().using(name="quick")
    quick.release.set()
    with make_pool(job, quick, threads=1) as pool:
        assert "abandoned" in reaches(pool, job, pool.submit(job), "failed").error
        assert "abandoned" in pool.health().problems[0]
        until(lambda: "abandoned" in caplog.text)
        until(lambda: "abandoned" in str(make_pool(job).health().problems))
        id = reaches(pool, quick, pool.submit(quick), "done").id
        job.release.set()
        until(lambda: pool.health().ok)
    assert effects(engine) == [f"{id}.1"]


def test_a_deaf_thread_under_a_limit_keeps_its_slot_until_it_exits(make_pool, engine):
    job = Blocking().using(timeout=seconds(1.5))  # The second row has to finish within it, on a busy machine too.
    with make_pool(job) as pool:
        first, second = pool.submit(job), pool.submit(job)
        until(lambda: "abandoned" in (pool.get(job, first).error or ""))
        assert reaches(pool, job, pool.trigger(job), "skipped").reason == "overlap"
        assert (pool.get(job, first).state, pool.get(job, second).attempt) == ("running", 0)
        job.release.set()
        reaches(pool, job, second, "done")
        assert reaches(pool, job, first, "failed").reason == "timeout"
    assert effects(engine) == [f"{second}.1"]


def test_an_abandoned_threads_locks_are_freed(make_pool, engine):
    release = threading.Event()

    class Hogging(IntentJob[Task]):
        timeout = seconds(0.2)

        def perform(self, task, run):
            task.note = "never"
            run.session.flush()
            release.wait(PATIENCE)

    add(engine, Task)
    make_pool(Hogging()).drain()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [("failed", None)]
    release.set()


def test_hooks_that_hang_after_a_timeout_do_not_hold_the_row_for_ever(make_pool, engine):
    class Hopeless(Blocking):
        timeout = seconds(0.1)
        recoveries = 0

        def gave_up(self, run, error):
            self.release.wait(PATIENCE)

    with make_pool(job := Hopeless(polite=True)) as pool:
        assert reaches(pool, job, pool.submit(job), "failed").reason == "timeout"
        job.release.set()


def test_a_cancelled_job_cannot_commit_and_keeps_its_slot_until_it_exits(make_pool, engine):
    with make_pool(job := Blocking()) as pool:
        first, second = pool.submit(job), pool.submit(job)
        job.wait_for_start()
        pool.cancel(job, first)
        assert reaches(pool, job, pool.trigger(job), "skipped").reason == "overlap"
        assert pool.get(job, second).attempt == 0
        with pytest.raises(ValueError, match="still running"):
            pool.retry(job, first)
        job.release.set()
        reaches(pool, job, second, "done")
    assert (pool.get(job, first).state, effects(engine)) == ("cancelled", [f"{second}.1"])


def test_cancelling_one_row_of_a_running_batch_leaves_the_others_to_run_again(make_pool, engine):
    class Batches(IntentJob[Task]):
        def perform_batch(self, batch, run):
            if len(batch) == 3:
                pool.cancel(self, 2)
            run.session.add_all(Effect(what=str(task.id)) for task in batch)

    add(engine, Task, 3)
    (pool := make_pool(Batches())).drain()
    assert [(row.job_state, row.job_attempts) for row in rows(engine, Task)] == [
        ("done", 1),
        ("cancelled", 1),
        ("done", 1),
    ]
    assert sorted(effects(engine)) == ["1", "3"]


def test_with_no_thread_free_a_fast_schedule_builds_no_backlog(make_pool, engine):
    hog, fast = Blocking(), Blocking().using(name="fast", repeat=Every(seconds(0.1)))
    pool = make_pool(hog, fast, threads=1)
    pool.submit(hog), pool.pause(fast)  # Or the schedule might be first to take the only thread.
    with pool:
        hog.wait_for_start()
        pool.resume(fast)
        # Instants that a stalled worker plans together all wait their turn, so look for a stretch without a stall.
        until(lambda: sum(row.state == "skipped" for row in pool.occurrences(fast, limit=12)) >= 10, pause=0.1)
        hog.release.set(), fast.release.set()


def test_an_abandoned_thread_that_returns_does_not_disturb_the_hooks(make_pool, engine):
    release = threading.Event()

    class Late(IntentJob[Task]):
        timeout = seconds(1.5)

        def perform(self, task, run):
            release.wait(PATIENCE)

        def handle_failure(self, task, run, error):
            release.set()
            until(lambda: pool.health().ok)

        def gave_up(self, task, run, error):
            task.note = "mourned"

    add(engine, Task)
    (pool := make_pool(Late())).drain()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [("failed", "mourned")]
