"""Async jobs, hooks and sessions."""

import asyncio

import pytest
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from deadpool import IntentJob, Job, Retry
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.databases import async_url
from tests.support.scripted import run_once
from tests.support.waiting import HOUR, PATIENCE, reaches, seconds, until


@pytest.fixture
def async_engine(url):
    return create_async_engine(async_url(url))


class Awaiting(Job):
    def __init__(self, work):
        self.work = work

    async def perform(self, run):
        await self.work(run)


def test_the_async_session_keeps_the_same_promise(make_pool, engine, async_engine):
    async def work(run):
        if run.state is None:
            run.async_session.add(Effect(what="checkpointed"))
            await run.checkpoint("half")
        count = await run.async_session.scalar(select(func.count(Effect.id)))
        run.async_session.add(Effect(what=f"attempt {run.attempt} saw {count}"))
        await run.async_session.flush()
        if run.attempt == 1:
            await run.async_session.commit()

    row = run_once(make_pool, Awaiting(work).using(failure=Retry(2, wait=seconds(0))), async_engine=async_engine)
    assert "run.checkpoint()" in row.attempts[0].error
    assert effects(engine) == ["checkpointed", "attempt 2 saw 1"]


@pytest.mark.parametrize(
    ("misuse", "fix"),
    [
        (lambda run: run.sleep(1), "asyncio.sleep"),
        (lambda run: run.session, "run.async_session"),
        (lambda run: run.async_session, "async_engine="),
    ],
)
def test_blocking_calls_say_what_to_use(make_pool, misuse, fix):
    async def work(run):
        misuse(run)

    assert fix in run_once(make_pool, Awaiting(work)).error.splitlines()[0]


def test_a_timeout_cancels_the_task_and_async_hooks_follow(make_pool, engine, async_engine):
    unwound = []

    class Slow(Job):
        timeout = seconds(0.5)

        async def may_run(self, run):
            return True

        async def perform(self, run):
            run.async_session.add(Effect(what="never"))
            await run.async_session.flush()
            try:
                await asyncio.sleep(PATIENCE)
            except asyncio.CancelledError:
                unwound.append(run.cancelled)
                raise

        async def handle_failure(self, run, error):
            return seconds(0) if run.attempt == 1 else None

        async def gave_up(self, run, error):
            run.async_session.add(Effect(what=type(error).__name__))

    row = run_once(make_pool, Slow(), async_engine=async_engine)
    assert (row.state, row.attempt, unwound, effects(engine)) == ("failed", 2, [True, True], ["JobTimeout"])


@pytest.mark.parametrize("with_async_engine", [True, False])
def test_async_intents_change_their_rows_at_most_tasks_at_once(make_pool, engine, async_engine, with_async_engine):
    together, most = asyncio.Barrier(15), []

    class Rows(IntentJob[Task]):
        running = 0

        async def perform(self, task, run):
            self.running += 1
            most.append(self.running)
            await together.wait()
            self.running -= 1
            task.note = "changed"

    add(engine, Task, 30)
    make_pool(Rows(), tasks=15, threads=1, async_engine=async_engine if with_async_engine else None).drain()
    assert (max(most), states(engine, Task)) == (15, {"done": 30})
    assert {row.note for row in rows(engine, Task)} == {"changed"}


def test_an_async_batch_changes_its_rows(make_pool, engine, async_engine):
    class Batches(IntentJob[Task]):
        async def perform_batch(self, batch, run):
            for task in batch:
                task.note = "batched"

    add(engine, Task, 3)
    make_pool(Batches(), async_engine=async_engine).drain()
    assert {row.note for row in rows(engine, Task)} == {"batched"}


def test_a_sync_job_may_have_an_async_hook(make_pool, engine, async_engine):
    class Plain(Job):
        def perform(self, run):
            raise ValueError

        async def gave_up(self, run, error):
            await asyncio.sleep(0)
            run.session.add(Effect(what="mourned"))

    run_once(make_pool, Plain(), async_engine=async_engine)
    assert effects(engine) == ["mourned"]


def test_async_with_runs_jobs_on_the_callers_loop(make_pool, engine, async_engine):
    loops = []

    async def work(run):
        loops.append(asyncio.get_running_loop())

    async def main():
        async with make_pool(Awaiting(work), async_engine=async_engine) as pool:
            await asyncio.to_thread(reaches, pool, Awaiting, pool.submit(Awaiting), "done")
        await async_engine.dispose()
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_submit_joins_an_async_session(make_pool, engine, async_engine):
    payloads = []

    async def work(run):
        payloads.append(run.payload)

    async def main():
        async with make_pool(Awaiting(work), async_engine=async_engine) as pool:
            async with AsyncSession(async_engine) as session:
                await pool.submit(Awaiting, "rolled back", session=session)
                await session.rollback()
                id = await pool.submit(Awaiting, "committed", session=session)
                await session.commit()
            await asyncio.to_thread(reaches, pool, Awaiting, id, "done")
        await async_engine.dispose()

    asyncio.run(main())
    assert payloads == ["committed"]


def test_a_task_that_passes_its_deadline_without_awaiting_still_ends(make_pool, engine, async_engine):
    async def work(run):
        await run.async_session.execute(select(1))
        until(lambda: run.cancelled)

    row = run_once(make_pool, Awaiting(work).using(timeout=seconds(0.5)), async_engine=async_engine)
    assert (row.state, row.reason) == ("failed", "timeout")


def test_a_lazy_load_fails_the_attempt_and_is_not_taken_for_an_outage(make_pool, engine, async_engine):
    class Lazy(IntentJob[Task]):
        async def perform(self, task, run):
            run.async_session.expire(task)
            return task.note

    add(engine, Task)
    make_pool(Lazy(), async_engine=async_engine).drain()
    (row,) = rows(engine, Task)
    assert (row.job_state, row.job_attempts) == ("failed", 1) and "cannot load lazily" in row.job_error


@pytest.mark.parametrize("first", ["odd", "usual"])
def test_an_async_hook_that_writes_and_raises_leaves_the_rows_readable(make_pool, engine, async_engine, first):
    class Down(IntentJob[Task]):
        async def perform_batch(self, batch, run):
            raise ConnectionError

        async def handle_failure(self, task, run, error):
            note, task.note = task.note, "tried"
            await run.async_session.flush()
            return {"usual": HOUR}[note]

        async def gave_up(self, task, run, error):
            task.note += ", and given up"

    for note in (first, "odd", "usual"):
        add(engine, Task, note=note)
    make_pool(Down(), async_engine=async_engine).drain()
    left = {"odd": ("failed", 1, "odd, and given up"), "usual": ("pending", 1, "tried")}
    assert [(row.job_state, row.job_attempts, row.note) for row in rows(engine, Task)] == [
        left[note] for note in (first, "odd", "usual")
    ]


def test_a_pool_can_start_again_on_another_event_loop(make_pool, url, engine):
    async def work(run):
        run.async_session.add(Effect(what="ran"))
        await run.async_session.flush()

    async def serve():
        ids = [pool.submit(job) for _ in range(3)]
        async with pool:
            await asyncio.to_thread(pool.drain)
        return [(row.state, row.attempt) for row in (pool.get(job, id) for id in ids)]

    job = Awaiting(work).using(concurrency=None)
    pool = make_pool(job, async_engine=create_async_engine(async_url(url), pool_size=1, max_overflow=0))
    assert [asyncio.run(serve()) for _ in range(2)] == [[("done", 1)] * 3] * 2
