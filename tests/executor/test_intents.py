"""Intent rows on real threads, one at a time and in batches."""

import enum
import threading
import uuid
import weakref
from datetime import UTC, datetime

import pytest
from sqlalchemy import Enum, ForeignKey, String, create_engine, func, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, object_session, relationship

from deadpool import AtMost, GiveUp, Intent, IntentJob, Job, Retry, Snooze
from tests.support.app import Effect, Message, Task, add, effects, rows, states
from tests.support.scripted import Each, InBatches
from tests.support.waiting import PATIENCE, seconds, until


def test_the_row_belongs_to_the_runs_session(make_pool, engine):
    belongs = []
    add(engine, Task, 2)
    make_pool(Each(lambda task, run: belongs.append(object_session(task) is run.session))).drain()
    assert belongs == [True, True]


def test_a_plain_insert_is_an_enqueue(make_pool, engine):
    def work(task, run):
        assert (run.id, run.trigger) == (task.id, "intent")
        task.note = task.note.upper()

    with engine.begin() as connection:
        connection.execute(text("INSERT INTO tasks (note) VALUES ('a'), ('b')"))
    make_pool(Each(work)).drain()
    assert [(row.note, row.job_state, row.job_attempts, row.job_error) for row in rows(engine, Task)] == [
        ("A", "done", 1, None),
        ("B", "done", 1, None),
    ]
    assert all(row.job_scheduled_for == row.job_due_at <= row.job_finished_at for row in rows(engine, Task))


def test_a_row_for_later_waits(make_pool, engine):
    add(engine, Task, job_due_at=datetime(2099, 1, 1, tzinfo=UTC))
    make_pool(job := Each()).drain()
    assert job.seen == []


def test_a_naive_due_time_is_refused(engine):
    with pytest.raises(Exception, match=r"naive.*time zone"):
        add(engine, Task, job_due_at=datetime(2099, 1, 1))


def test_eligible_filters_and_order_ranks(make_pool, engine):
    class Picky(Each):
        def eligible(self):
            return Task.note.not_in(select(Effect.what))

        def order(self):
            return [Task.note.desc()]

    for note in "badc":
        add(engine, Task, note=note)
    with Session(engine) as session, session.begin():
        session.add(Effect(what="c"))
    make_pool(job := Picky(), threads=1).drain()
    assert job.seen == [3, 1, 2]
    assert (rows(engine, Task)[3].job_state, rows(engine, Task)[3].job_version) == ("pending", 0)


def test_an_eligible_that_raises_affects_its_own_job_only(make_pool, engine):
    class Broken(Each):
        def eligible(self):
            raise RuntimeError("bad condition")

    class Fine(IntentJob[Message]):
        def perform(self, message, run):
            pass

    add(engine, Task), add(engine, Message)
    with make_pool(Broken(), Fine()) as pool:
        pool.drain()
        assert "bad condition" in pool.health().problems[0]
    assert (states(engine, Task), states(engine, Message)) == ({"pending": 1}, {"done": 1})


def test_hooks_take_the_row_first(make_pool, engine):
    class Hooked(Each):
        def may_run(self, task, run):
            return task.note != "decline"

        def handle_failure(self, task, run, error):
            assert task.note == "fail", "the failed attempt's change is gone"
            return seconds(0) if run.attempt < 2 else None

        def gave_up(self, task, run, error):
            task.note = f"gave up at {run.attempt}"

    def work(task, run):
        task.note = "changed"
        raise ValueError

    add(engine, Task, note="decline"), add(engine, Task, note="fail")
    (pool := make_pool(Hooked(work))).drain()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [
        ("skipped", "decline"),
        ("failed", "gave up at 2"),
    ]
    assert pool.get(Hooked, 1).reason == "declined"
    assert [(each.attempt, each.state) for each in pool.get(Hooked, 2).attempts] == [(1, "pending"), (2, "failed")]


def test_gave_up_for_one_row_outlasts_the_failure_of_its_batch(make_pool, engine):
    class Doomed(InBatches):
        def may_run(self, task, run):
            if task.id == 1:
                raise GiveUp("never")
            return True

        def gave_up(self, task, run, error):
            task.note = type(error).__name__

    add(engine, Task, 2)
    make_pool(Doomed(lambda batch, run: 1 / 0)).drain()
    assert [row.note for row in rows(engine, Task)] == ["GiveUp", "ZeroDivisionError"]


def test_a_batch_is_one_call_with_a_key_for_each_row(make_pool, engine):
    def work(batch, run):
        run.session.add_all(Effect(what=batch.key(task)) for task in batch)

    add(engine, Task, 25)
    make_pool(job := InBatches(work).using(batch_size=10), threads=1).drain()
    assert [len(each) for each in job.seen] == [10, 10, 5]
    assert len(set(effects(engine))) == 25 and states(engine, Task) == {"done": 25}


def test_batches_that_are_claimed_together_stand_or_fall_apart(make_pool, engine):
    together, claimed_at = threading.Barrier(3), set()

    def work(batch, run):
        claimed_at.add(run.started_at)
        together.wait(PATIENCE)
        run.session.add_all(Effect(what=str(task.id)) for task in batch)
        if run.id == 4:
            raise ValueError

    add(engine, Task, 7)
    make_pool(job := InBatches(work).using(batch_size=3)).drain()
    assert (sorted(job.seen), len(claimed_at)) == ([[1, 2, 3], [4, 5, 6], [7]], 1)
    assert [row.job_state for row in rows(engine, Task)] == ["done"] * 3 + ["failed"] * 3 + ["done"]
    assert sorted(effects(engine)) == ["1", "2", "3", "7"]


@pytest.mark.parametrize("count", [40, 45])
def test_a_worker_with_nothing_left_to_do_keeps_no_objects_of_its_batches(make_pool, engine, count):
    objects = weakref.WeakSet()
    add(engine, Task, count)
    with make_pool(InBatches(lambda batch, run: objects.update(batch)).using(batch_size=10), threads=1) as pool:
        pool.drain()
        until(lambda: not objects)
    assert states(engine, Task) == {"done": count}


def test_nor_does_one_that_was_stopped_in_the_middle_of_a_backlog(make_pool, engine):
    objects = weakref.WeakSet()
    add(engine, Task, 2000)
    with make_pool(job := InBatches(lambda batch, run: objects.update(batch)).using(batch_size=5), threads=1):
        until(lambda: len(job.seen) > 3)
    until(lambda: not objects)


def test_batch_fail_fails_one_row_and_its_writes_stay(make_pool, engine):
    def work(batch, run):
        for task in batch:
            task.note = "seen"
            if task.id == 2:
                batch.fail(task, ValueError("no such address"))

    add(engine, Task, 3)
    make_pool(InBatches(work)).drain()
    assert [(row.job_state, row.note) for row in rows(engine, Task)] == [
        (s, "seen") for s in ("done", "failed", "done")
    ]
    assert rows(engine, Task)[1].job_error == "ValueError: no such address"


def test_after_a_batch_raises_its_rows_are_retried_singly(make_pool, engine):
    keys = []

    def work(batch, run):
        keys.extend(batch.key(task) for task in batch)
        run.session.add_all(Effect(what=str(task.id)) for task in batch)
        if any(task.id == 3 for task in batch):
            raise ValueError

    add(engine, Task, 4)
    make_pool(job := InBatches(work).using(failure=Retry(2, wait=seconds(0)))).drain()
    assert job.seen[0] == [1, 2, 3, 4] and sorted(job.seen[1:]) == [[1], [2], [3], [4]]
    assert (sorted(effects(engine)), len(set(keys))) == (["1", "2", "4"], 4)
    assert states(engine, Task) == {"done": 3, "failed": 1}


def test_may_run_sets_single_rows_of_a_batch_aside(make_pool, engine):
    class Choosy(InBatches):
        def may_run(self, task, run):
            if task.id > 3:
                raise [Snooze(seconds(3600)), GiveUp("never"), KeyError()][task.id - 4]
            return task.id != 2

    add(engine, Task, 6)
    make_pool(job := Choosy()).drain()
    assert job.seen == [[1, 3]]
    assert [row.job_state for row in rows(engine, Task)] == ["done", "skipped", "done", "pending", "failed", "failed"]


def test_slow_rows_spread_over_all_threads_and_leave_the_rest_unclaimed(make_pool, engine):
    together, release = threading.Barrier(5), threading.Event()
    add(engine, Task, 100)

    def work(task, run):
        if not release.is_set():
            together.wait(PATIENCE)
            release.wait(PATIENCE)

    with make_pool(Each(work), threads=4):
        together.wait(PATIENCE)
        assert states(engine, Task) == {"running": 4, "pending": 96}
        release.set()


def test_rows_claimed_ahead_go_back_when_the_job_turns_slow(make_pool, engine):
    release = threading.Event()
    add(engine, Task, 100)
    with make_pool(job := Each(lambda task, run: task.id > 5 and release.wait(PATIENCE)), threads=1):
        until(lambda: len(job.seen) == 6)
        until(lambda: states(engine, Task) == {"done": 5, "running": 1, "pending": 94})
        assert {row.job_attempts for row in rows(engine, Task)[6:]} == {0}
        release.set()


def test_one_busy_job_does_not_starve_another(make_pool, engine):
    begun_before = []

    class Nightly(Job):
        def perform(self, run):
            begun_before.append(len(busy.seen))

    add(engine, Task, 1000)
    busy = Each(lambda task, run: run.sleep(0.05))
    with make_pool(busy, Nightly(), threads=2) as pool:
        until(lambda: len(busy.seen) > 4)
        pool.submit(Nightly)
        assert until(lambda: begun_before)[0] < 500


def test_handlers_that_use_up_the_applications_connections_do_not_stop_coordination(make_pool, url, engine):
    tight = create_engine(url, pool_size=1, max_overflow=0)
    add(engine, Task, 20)
    with tight.connect():
        make_pool(Each(), database=tight).drain()
    tight.dispose()
    assert states(engine, Task) == {"done": 20}


class Other(DeclarativeBase):
    pass


class Colour(enum.Enum):
    red = "red"


class Owner(Other):
    __tablename__ = "owners"
    id: Mapped[int] = mapped_column(primary_key=True)


class ByUuid(Intent, Other):
    __tablename__ = "by_uuid"
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    owner_id: Mapped[int] = mapped_column(ForeignKey("owners.id"))
    owner: Mapped[Owner] = relationship(lazy="joined")


class ByText(Intent, Other):
    __tablename__ = "by_text"
    code: Mapped[str] = mapped_column("key", String(40), primary_key=True, default=lambda: f"'{uuid.uuid4()}%")
    owner_id: Mapped[int] = mapped_column(ForeignKey("owners.id"))
    owner: Mapped[Owner] = relationship()
    version: Mapped[int] = mapped_column(default=7, onupdate=8)


class Painted(Intent, Other):
    __tablename__ = "painted"
    id: Mapped[int] = mapped_column(primary_key=True)
    colour: Mapped[Colour] = mapped_column(Enum(Colour, native_enum=False, length=10))


@pytest.mark.parametrize("model", [ByUuid, ByText])
def test_uuid_and_text_keys_and_relationships_work(make_pool, engine, model):
    seen = []

    class Visit(IntentJob[model]):
        def perform(self, row, run):
            seen.append((run.id, row.owner.id))

    Other.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        owner = Owner(id=5)
        session.add_all(model(owner=owner) for _ in range(30))
    (pool := make_pool(Visit())).drain()
    assert states(engine, model) == {"done": 30} and {owner for _, owner in seen} == {5}
    assert pool.get(Visit, str(seen[0][0])).id == seen[0][0]


def test_a_workers_own_writes_do_not_fire_the_applications_onupdate(make_pool, engine):
    class Visit(IntentJob[ByText]):
        def perform(self, row, run):
            assert row.owner.id == 5

    Other.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        owner = Owner(id=5)
        session.add_all(ByText(owner=owner) for _ in range(30))
    make_pool(Visit()).drain()
    assert states(engine, ByText) == {"done": 30}
    with engine.connect() as connection:
        assert connection.scalar(select(func.count()).where(ByText.version == 8)) == 0, "onupdate is the application's"


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("limit", [None, AtMost(5)], ids=["unlimited", "limited"])
def test_a_row_that_cannot_be_loaded_fails_alone(make_pool, engine, batched, limit):
    class One(IntentJob[Painted]):
        concurrency = limit

        def perform(self, row, run):
            assert row.colour is Colour.red

    class Many(IntentJob[Painted]):
        concurrency = limit

        def perform_batch(self, batch, run):
            assert {row.colour for row in batch} == {Colour.red}

    Other.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO painted (colour) VALUES ('red'), ('mauve'), ('red')"))
    (pool := make_pool(job := Many() if batched else One())).drain()
    assert [pool.get(job, id).state for id in (1, 2, 3)] == ["done", "failed", "done"]
    assert "mauve" in pool.get(job, 2).error
