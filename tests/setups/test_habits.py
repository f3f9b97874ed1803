"""Python as people write it: contexts, forks, exits, exception groups, decorators and logging."""

import asyncio
import functools
import logging
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
import tenacity
from sqlalchemy import select
from sqlalchemy.ext.asyncio import create_async_engine

from deadpool import Daily, Deadpool, GiveUp, IntentJob, Job, PolicyError, Retry, Snooze
from tests.setups.jobs import TENANT, Forks, Frozen, Quits, SetsTenant, SetsTenantAsync, Talks
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.databases import async_url
from tests.support.scripted import Each, Scripted, run_once, write
from tests.support.waiting import DAY, HOUR, MINUTE, PATIENCE, START, reaches, seconds

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
ISOLATIONS = pytest.mark.parametrize("isolation", ["thread", "process"])


@on_sqlite
@ISOLATIONS
@pytest.mark.parametrize("job", [SetsTenant(), SetsTenantAsync()], ids=["plain", "async"])
def test_each_attempt_starts_in_an_empty_context(make_pool, job, isolation):
    pool = make_pool(job.using(isolation=isolation, concurrency=None), threads=1, tasks=1)
    for _ in range(12):
        pool.submit(job)
    pool.drain()
    assert [row.state for row in pool.occurrences()] == ["done"] * 12


@on_sqlite
@pytest.mark.parametrize("job", [SetsTenant(), SetsTenantAsync()], ids=["plain", "async"])
def test_a_simulated_attempt_starts_in_an_empty_context_too(simulate, job):
    sim, token = simulate(job), TENANT.set("the test's")
    sim.pool.submit(job), sim.pool.submit(job)
    try:
        sim.advance(MINUTE)
    finally:
        TENANT.reset(token)
    assert [row.state for row in sim.pool.occurrences()] == ["done"] * 2


@on_sqlite
@ISOLATIONS
def test_a_process_that_a_job_forks_can_be_terminated(make_pool, processes, engine, isolation):
    pool = make_pool(Forks())
    id = pool.submit(Forks)
    processes.start(Forks().using(isolation=isolation))
    reaches(pool, Forks, id, "done")
    assert effects(engine) == ["exit code -15"]


@on_sqlite
@ISOLATIONS
def test_an_exit_in_a_subtask_fails_that_attempt_alone(make_pool, isolation):
    with make_pool(Quits().using(isolation=isolation)) as pool:
        row = reaches(pool, Quits, pool.submit(Quits, True), "failed")
        reaches(pool, Quits, pool.submit(Quits, False), "done")
    assert (row.reason, row.attempt) == ("error", 1) and row.error.startswith("SystemExit: bad configuration")


@on_sqlite
def test_an_exit_in_a_failure_hook_does_not_run_the_job_again(make_pool, engine):
    class Exits(Scripted):
        def gave_up(self, run, error):
            raise SystemExit(1)

    row = run_once(make_pool, Exits(write("never", KeyError("original"))))
    assert (row.state, row.attempt, row.error[:8]) == ("failed", 1, "KeyError")


def group(*errors):
    return ExceptionGroup("in a TaskGroup", errors)


@on_sqlite
@pytest.mark.parametrize(
    ("raised", "on", "left", "writes_stay"),
    [
        (group(ConnectionError()), ConnectionError, ("pending", "error", MINUTE), False),
        (group(group(ConnectionError()), TimeoutError()), OSError, ("pending", "error", MINUTE), False),
        (group(ConnectionError(), KeyError()), ConnectionError, ("failed", "error", None), False),
        (group(KeyError()), ExceptionGroup, ("pending", "error", MINUTE), False),
        (
            group(OSError(7, "")),
            tenacity.retry_if_exception(lambda e: e.errno == 7),
            ("pending", "error", MINUTE),
            False,
        ),
        (group(KeyError()), tenacity.retry_if_not_exception_type(KeyError), ("failed", "error", None), False),
        (group(Snooze(HOUR), group(Snooze(DAY))), KeyError, ("pending", "snooze", DAY), True),
        (group(Snooze(HOUR), ConnectionError()), ConnectionError, ("pending", "error", MINUTE), False),
        (group(Snooze(HOUR), GiveUp()), Exception, ("failed", "gave_up", None), True),
        (group(ConnectionError(), GiveUp()), Exception, ("failed", "gave_up", None), False),
    ],
)
def test_an_exception_group_counts_as_the_errors_in_it(simulate, engine, raised, on, left, writes_stay):
    job = Scripted(write("kept", raised)).using(failure=Retry(3, wait=MINUTE, on=on))
    sim = simulate(job, raise_errors=False)
    id = sim.pool.submit(job)
    sim.advance(seconds(1))
    row = sim.pool.get(job, id)
    assert (row.state, row.attempts[0].reason, row.due_at - START or None) == left
    assert effects(engine) == ["kept"] * writes_stay


def passes_through(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def anonymous(function):
    return lambda *arguments: function(*arguments)


def runs_it(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return asyncio.run(function(*arguments))

    return wrapper


@pytest.mark.parametrize("decorator", [passes_through, anonymous])
def test_an_async_perform_behind_a_plain_decorator_has_its_async_session(make_pool, url, engine, decorator):
    class Decorated(IntentJob[Task]):
        @decorator
        async def perform(self, task, run):
            task.note = str(await run.async_session.scalar(select(7)))
            await run.checkpoint()
            run.async_session.add(Effect(what=f"task {task.id}"))
            if task.id == 1:
                raise KeyError

        def gave_up(self, task, run, error):
            run.session.add(Effect(what=f"gave up after {run.session.scalar(select(Task.note).filter_by(id=1))}"))

    add(engine, Task, 3)
    make_pool(Decorated(), threads=1, async_engine=create_async_engine(async_url(url))).drain()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [("failed", "7"), ("done", "7"), ("done", "7")]
    assert effects(engine) == ["gave up after 7", "task 2", "task 3"]


@on_sqlite
def test_its_timeout_cancels_it_and_a_warning_names_the_decorator(make_pool, caplog):
    class Slow(Job):
        timeout = seconds(0.3)

        @passes_through
        async def perform(self, run):
            try:
                await asyncio.sleep(PATIENCE)
            except asyncio.CancelledError:
                cancelled.set()
                raise

    cancelled = threading.Event()
    assert run_once(make_pool, Slow()).reason == "timeout" and cancelled.is_set()
    assert "Slow.perform is async behind a plain decorator" in caplog.text


@on_sqlite
@pytest.mark.parametrize("decorator", [passes_through, runs_it])
def test_a_decorated_async_perform_may_still_block(make_pool, engine, decorator):
    class Blocks(Job):
        @decorator
        async def perform(self, run):
            run.session.add(Effect(what="first"))
            run.checkpoint(), run.sleep(0)

    assert (run_once(make_pool, Blocks()).state, effects(engine)) == ("done", ["first"])


@on_sqlite
@pytest.mark.parametrize("decorator", [passes_through, anonymous])
def test_a_generator_behind_a_decorator_is_not_taken_for_done(make_pool, decorator):
    class Yields(Job):
        @decorator
        def perform(self, run):
            yield

    row = run_once(make_pool, Yields())
    assert row.state == "failed" and "remove its yield" in row.error


@on_sqlite
def test_rows_are_not_deleted_when_a_decorated_async_archive_has_not_run(simulate, engine, caplog):
    class Archives(Each):
        keep = HOUR

        @passes_through
        async def archive(self, tasks, session): ...

    sim = simulate(Archives())
    add(engine, Task)
    sim.advance(DAY)
    assert states(engine, Task) == {"done": 1} and "cannot be async" in caplog.text


class Setting(property):
    pass


@dataclass(slots=True)
class Slotted(Scripted):
    timeout: timedelta = MINUTE


class Described(Scripted):
    timeout = Setting(lambda self: MINUTE)


@pytest.mark.parametrize("job", [Slotted(), Described()], ids=["slot", "descriptor"])
def test_using_replaces_a_policy_however_it_is_declared(job):
    twin = job.using(timeout=HOUR).using(name="twin")
    assert (twin.timeout, twin.name, job.timeout) == (HOUR, "twin", MINUTE)


@on_sqlite
def test_a_frozen_slots_dataclass_keeps_every_replacement_even_in_a_child(make_pool, engine):
    run_once(make_pool, Frozen().using(name="twin").using(recoveries=2).using(isolation="process"))
    assert effects(engine) == ["twin 2"]


@on_sqlite
@pytest.mark.parametrize("payload", [None, "hang"])
def test_an_isolated_jobs_output_is_not_lost(make_pool, monkeypatch, capfd, payload):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    run_once(make_pool, Talks().using(timeout=seconds(2 if payload else PATIENCE)), payload)
    assert "printed a line\nprinted part of one" in capfd.readouterr().out


@on_sqlite
def test_an_isolated_jobs_log_records_reach_the_workers_handlers(make_pool, caplog):
    caplog.set_level(logging.INFO, "shop")
    run_once(make_pool, Talks())
    logged, caught = (each for each in caplog.records if each.name == "shop")
    assert (logged.getMessage(), logged.levelname, logged.order) == ("logged this", "INFO", 7)
    assert caught.getMessage() == "caught" and "KeyError: 'with a traceback'" in caplog.text


@on_sqlite
def test_a_logger_that_dictconfig_has_turned_off_is_turned_on_again(make_pool, engine, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("deadpool"), "disabled", True)
    run_once(make_pool, Scripted(write("never", ValueError("no such account"))))
    assert "no such account" in caplog.text


def laughs(depth):
    return functools.reduce(lambda inner, _: [inner] * 10, range(depth), "ha")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: pool.submit("Scripted", laughs(12)), "over the limit of 1 MiB"),
        (lambda pool: pool.submit("Scripted", ["x" * 2**20] * 10**6), "over the limit of 1 MiB"),
        (lambda pool: pool.backfill("Scripted", datetime.min.replace(tzinfo=UTC), START), "give the first day to run"),
    ],
)
def test_an_enormous_request_is_refused(tmp_path, call, message):
    with pytest.raises(ValueError, match=message):
        call(Deadpool(f"sqlite:///{tmp_path}/app.db", [Scripted().using(repeat=Daily("09:00", tz="UTC"))]))


def test_an_enormous_number_of_threads_is_refused():
    with pytest.raises(PolicyError, match=r"threads is 1000000; use at most 10,000"):
        Deadpool("sqlite:///unused.db", [], threads=10**6)
