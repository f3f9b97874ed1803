"""What goes wrong for one row of a group is that row's alone."""

import threading
from contextlib import closing

import pytest
from sqlalchemy import Engine, delete, event, insert, select, text, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import create_async_engine

from deadpool import IntentJob, Retry
from tests.faults.cluster import Cluster
from tests.faults.proxy import Proxy
from tests.groups.conftest import ROWS
from tests.support.app import Effect, Message, Task, add, effects, rows, states
from tests.support.databases import async_url
from tests.support.scripted import Each
from tests.support.waiting import HOUR, PATIENCE, reaches, seconds, until

on_servers = pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
IDS = range(1, ROWS + 1)


def change_and_add(task, run):
    task.note = f"note {task.id}"
    run.session.add(Effect(id=task.id, what=str(task.id)))


def written(engine):
    """The ids of the rows whose changes are there. No row may have only some of its own."""
    changed = [row.id for row in rows(engine, Task) if row.note == f"note {row.id}"]
    assert changed == [int(what) for what in effects(engine) if what.isdigit()]
    return changed


def test_attempts_that_never_connect_share_their_statements(make_pool, engine, together):
    add(engine, Task, ROWS)
    make_pool(Each(together.perform(change_and_add)), threads=ROWS).drain()
    assert (written(engine), states(engine, Task), together.wrote_in_groups) == (list(IDS), {"done": ROWS}, True)


def test_a_broken_constraint_fails_its_row_by_its_policy_and_no_neighbour_runs_again(make_pool, engine, together):
    class Policy(Each):
        def handle_failure(self, task, run, error):
            heard.append((task.id, task.note, type(error), threading.current_thread().name))
            return HOUR if task.id == 5 else None

        def gave_up(self, task, run, error):
            run.session.add(Effect(id=100, what=f"gave up on {task.id}"))

    add(engine, Task, ROWS)
    with engine.begin() as connection:
        connection.execute(insert(Effect), [{"id": 5, "what": "taken"}, {"id": 9, "what": "taken"}])
    heard, events = [], []
    (pool := make_pool(Policy(together.perform(change_and_add)), threads=ROWS, on_event=events.append)).drain()
    assert sorted(heard) == [(id, None, IntegrityError, "deadpool-job") for id in (5, 9)]
    assert sorted(together.performed) == sorted(each.id for each in events) == list(IDS)
    assert written(engine) == [id for id in IDS if id not in (5, 9)] and "gave up on 9" in effects(engine)
    assert [(row.state, row.attempt) for row in (pool.get(Policy, 5), pool.get(Policy, 9))] == [
        ("pending", 1),
        ("failed", 1),
    ]


def test_of_two_rows_that_add_the_same_key_one_fails(make_pool, engine, together):
    add(engine, Task, ROWS)
    work = together.perform(lambda task, run: run.session.add(Effect(id=max(task.id, 2), what="added")))
    make_pool(Each(work), threads=ROWS).drain()
    assert (states(engine, Task), len(effects(engine))) == ({"done": ROWS - 1, "failed": 1}, ROWS - 1)


def test_a_row_that_is_cancelled_recovered_or_deleted_takes_only_its_own_changes(make_pool, engine, together):
    def interfere():
        with engine.begin() as connection:
            raising = update(Task).values(job_version=Task.job_version + 1)
            connection.execute(raising.where(Task.id == 3).values(job_state="cancelled"))
            connection.execute(raising.where(Task.id == 4).values(job_state="failed", job_worker=None))
            connection.execute(delete(Task).where(Task.id == 5))

    add(engine, Task, ROWS)
    together.all_started = threading.Barrier(ROWS, interfere)
    make_pool(Each(together.perform(change_and_add)), threads=ROWS, poll=HOUR).drain()
    assert written(engine) == [id for id in IDS if id not in (3, 4, 5)] and sorted(together.performed) == list(IDS)
    assert states(engine, Task) == {"done": ROWS - 3, "cancelled": 1, "failed": 1}


def test_an_outcome_is_written_while_later_rows_still_wait_to_run(make_pool, engine):
    def work(task, run):
        change_and_add(task, run)
        if task.id == 3:
            until(lambda: "2" in effects(engine))
            versions.append(rows(engine, Task)[3].job_version)

    add(engine, Task, 4)
    versions = []
    make_pool(Each(work), threads=1).drain()
    assert versions[0] < 2  # Putting row 4 back for having waited too long would have forced a write.


def test_an_outcomes_wait_counts_from_its_arrival_and_not_from_when_the_recorder_is_free(url, engine):
    def work(task, run):
        if task.id > 10:  # These keep later rows waiting, so that nothing hurries the recorder.
            run.sleep(1)

    add(engine, Task, 20)
    with closing(Cluster(url, [Each(work)])) as cluster:
        node = cluster.nodes[0]
        node.start()
        for part in ("dispatcher", "runner", "recorder", "dispatcher", "runner"):
            node.step(part)
        for seconds_passed, done in ((0.03, 5), (0.02, 10)):
            cluster.pass_time(seconds_passed)
            node.worker.tracker.recorder.step()
            assert states(engine, Task)["done"] == done


def test_a_row_that_swallows_its_timeout_adds_nothing(make_pool, engine, together):
    def late(task, run):
        change_and_add(task, run)
        until(lambda: task.id != 2 or run.cancelled)

    add(engine, Task, ROWS)
    make_pool(Each(together.perform(late)).using(timeout=seconds(3)), threads=ROWS).drain()
    assert written(engine) == [id for id in IDS if id != 2] and states(engine, Task) == {"done": ROWS - 1, "failed": 1}


@on_servers
@pytest.mark.parametrize("lock", [insert(Effect).values(id=7, what="7"), update(Task).where(Task.id == 7).values(id=7)])
def test_a_lock_holds_up_only_the_row_that_waits_for_it(make_pool, engine, together, lock):
    add(engine, Task, ROWS)
    with engine.connect() as holder:
        together.all_started = threading.Barrier(ROWS, lambda: holder.execute(lock))
        with make_pool(Each(together.perform(change_and_add)), threads=ROWS) as pool:
            until(lambda: states(engine, Task) == {"done": ROWS - 1, "running": 1})
            holder.rollback()
            reaches(pool, Each, 7, "done")
    assert written(engine) == sorted(together.performed) == list(IDS)


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_on_sqlite_a_group_waits_for_another_writer_as_a_group(make_pool, engine, together):
    def note_try(connection, cursor, sql, *_):
        if together.ended and sql.startswith(("BEGIN", "INSERT")):
            tries.append(threading.current_thread().name)

    add(engine, Task, ROWS)
    tries, pool = [], make_pool(Each(together.perform(change_and_add)), threads=ROWS)
    event.listen(Engine, "before_cursor_execute", note_try)
    try:
        with engine.connect() as holder:
            together.all_started = threading.Barrier(ROWS, lambda: holder.execute(insert(Effect).values(what="other")))
            with pool:
                until(lambda: len(tries) > 20)
                holder.rollback()
                pool.drain()
    finally:
        event.remove(Engine, "before_cursor_execute", note_try)
    assert written(engine) == list(IDS) and "deadpool-job" not in tries


@on_servers
def test_changes_that_wait_for_a_lock_time_out(make_pool, engine):
    add(engine, Task)
    with engine.connect() as holder:
        holder.execute(insert(Effect).values(id=1, what="never"))
        (pool := make_pool(Each(change_and_add).using(timeout=seconds(1)))).drain()
    assert ("JobTimeout" in pool.get(Each, 1).error, states(engine, Task), written(engine)) == (True, {"failed": 1}, [])


@on_servers
@pytest.mark.parametrize("lose_reply", [False, True])
def test_a_group_whose_commit_is_lost_is_written_once_and_nothing_runs_again(make_pool, url, engine, lose_reply):
    def work(task, run):
        run.session.add(Effect(what=str(task.id)))
        proxy.break_at(lambda step: step[0].startswith("UPDATE tasks") and step[1] == "COMMIT", lose_reply=lose_reply)

    add(engine, Task)
    with Proxy(url) as proxy:
        make_pool(job := Each(work), database=proxy.url, on_event=(events := []).append).drain()
        assert proxy.sprung.is_set()
    assert (effects(engine), job.seen, [each.state for each in events]) == (["1"], [1], ["done"])


class CountOrAdd(IntentJob[Task]):
    """Each third row counts what the others have added. Rows that wait too long go back, so their order can change."""

    def __init__(self, refused=None):
        self.added, self.refused, self.counts = int(refused is not None), refused, []

    def perform(self, task, run):
        if not self.adds(task, run.session):
            self.counts.append((len(run.session.scalars(select(Effect)).all()), self.added))

    def adds(self, task, session):
        if task.id % 3:
            session.add(Effect(id=task.id, what="added"))
            self.added += task.id != self.refused
        return task.id % 3

    def assert_counted_rightly(self, times):
        assert len(self.counts) == times and all(found == added for found, added in self.counts), self.counts


def test_an_attempt_that_connects_sees_what_its_thread_added_before(make_pool, engine):
    add(engine, Task, 30)
    make_pool(job := CountOrAdd(), threads=1).drain()
    job.assert_counted_rightly(10)


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_with_one_thread_that_holds_even_when_a_spare_thread_takes_over(make_pool, engine):
    class Announcing(CountOrAdd):
        def perform(self, task, run):
            started.append(task.id)
            super().perform(task, run)

    started = []
    with make_pool(job := Announcing(), threads=1), engine.connect() as application:
        for adding in range(1, 25, 3):
            application.execute(insert(Effect).values(id=adding, what="in the way"))
            for id in (adding, adding + 2):
                add(engine, Task, id=id)
                until(lambda: id in started)  # noqa: B023
            application.rollback()
            until(lambda: set(states(engine, Task)) == {"done"})
    job.assert_counted_rightly(8)


def test_so_does_a_task(make_pool, url, engine):
    class Awaiting(CountOrAdd):
        async def perform(self, task, run):
            if not self.adds(task, run.async_session):
                self.counts.append((len((await run.async_session.scalars(select(Effect))).all()), self.added))

    add(engine, Task, 30)
    make_pool(job := Awaiting(), tasks=1, async_engine=create_async_engine(async_url(url))).drain()
    job.assert_counted_rightly(10)


def test_with_one_thread_it_does_not_wait_for_ever_behind_a_row_that_is_refused(make_pool, engine):
    with engine.begin() as connection:
        connection.execute(insert(Effect).values(id=5, what="taken"))
    add(engine, Task, 9)
    make_pool(job := CountOrAdd(refused=5).using(failure=Retry(1)), threads=1).drain()
    job.assert_counted_rightly(3)
    assert states(engine, Task) == {"done": 8, "failed": 1}


def test_with_one_thread_a_counter_counts_every_row(make_pool, engine):
    def count(task, run):
        task.note = "counted"
        if task.id % 2:
            run.session.get(Effect, 1).at += 1

    with engine.begin() as connection:
        connection.execute(insert(Effect).values(id=1, what="counter", at=0))
    add(engine, Task, 40)
    make_pool(Each(count), threads=1).drain()
    assert (rows(engine, Effect)[0].at, {row.note for row in rows(engine, Task)}) == (20, {"counted"})


def test_an_intent_that_is_added_wakes_its_job(make_pool, engine):
    class Next(IntentJob[Message]):
        def perform(self, message, run):
            ran.set()

    ran = threading.Event()
    with make_pool(Each(lambda task, run: run.session.add(Message())), Next(), poll=HOUR) as pool:
        pool.drain()
        with engine.begin() as connection:
            connection.execute(text("INSERT INTO tasks (job_state) VALUES ('failed')"))
        pool.retry(Each, 1)
        assert ran.wait(PATIENCE)
