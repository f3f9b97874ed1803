"""A stream's rows run one at a time, in order."""

import os
import re
import signal
import threading
from uuid import UUID

import pytest
from sqlalchemy import Engine, Integer, delete, event, func, insert, select, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import AtMost, Deadline, Deadpool, Every, Intent, IntentJob, PolicyError, Retry, Snooze, Streams
from deadpool.grouping import grouped
from tests.business.shop import Deliver, Delivery, Unreliable, add_rows, deliver_to
from tests.support.app import Effect, effects, states
from tests.support.scripted import Each
from tests.support.waiting import DAY, HOUR, MINUTE, PATIENCE, START, reaches, seconds, until

on_servers = pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)


def failing(*ids):
    return lambda delivery, run: 1 / (delivery.id not in ids or run.attempt > 1)


def test_a_streams_rows_take_turns_while_other_rows_run_beside_them(simulate, shop):
    began = {}
    sim = simulate(Deliver(lambda row, run: (began.update({row.id: (run.now() - START) / MINUTE}), run.sleep(60))))
    deliver_to(shop, 1, 1, 2, None, None, 1)
    sim.advance(HOUR)
    assert began == {1: 0, 2: 1, 6: 2, 3: 0, 4: 0, 5: 0}


def snooze_once(delivery, run):
    if delivery.id == 1 and run.now() == START:
        raise Snooze(HOUR)


@pytest.mark.parametrize(("work", "seen"), [(failing(1), [1, 1, 2, 3]), (snooze_once, [1, 1, 2, 3])])
def test_a_row_that_waits_holds_those_behind_it_which_are_no_lag(simulate, shop, work, seen):
    sim = simulate(job := Deliver(work).using(failure=Retry(2, wait=HOUR)))
    deliver_to(shop, 1, 1, 1)
    sim.advance(30 * MINUTE)
    (status,) = sim.pool.status()
    assert (job.seen, status.pending, status.lag.total_seconds(), sim.pool.get(job, 2).due_at) == ([1], 3, 0, START)
    sim.advance(HOUR)
    assert job.seen == seen


def test_so_does_one_that_is_not_due_yet(simulate, shop):
    sim = simulate(job := Deliver())
    add_rows(shop, Delivery, {"endpoint": 1, "job_due_at": START + DAY}, {"endpoint": 1, "job_due_at": START})
    sim.advance(HOUR)
    assert job.seen == []
    sim.advance(DAY)
    assert job.seen == [1, 2]


@pytest.mark.parametrize(("remedy", "seen"), [("retry", [1, 1, 2, 3]), ("cancel", [1, 2, 3]), ("delete", [1, 2, 3])])
def test_a_failed_row_holds_its_stream_until_it_is_dealt_with(simulate, shop, remedy, seen):
    sim = simulate(job := Deliver(failing(1)), raise_errors=False)
    deliver_to(shop, 1, 1, 1)
    sim.advance(DAY)
    assert (job.seen, sim.pool.status()[0].next_at) == ([1], None)
    if remedy == "delete":
        with shop.begin() as connection:
            connection.execute(delete(Delivery).where(Delivery.id == 1))
    else:
        getattr(sim.pool, remedy)(job, 1)
    sim.advance(MINUTE)
    assert job.seen == seen


def test_health_warns_of_each_failed_row_that_other_rows_wait_for(simulate, shop):
    sim = simulate(job := Deliver(failing(1, 3, 4, 6)), raise_errors=False)
    deliver_to(shop, 1, 1, 2, None, None, 3, 3)  # Row 3 is alone in its stream, and row 4 is in none.
    sim.advance(MINUTE)
    (warning,) = sim.pool.health().warnings
    assert re.fullmatch(r"Deliver has streams that wait for its failed row\(s\) (1, 6|6, 1); retry or .*", warning)
    sim.pool.retry(job, 1), sim.pool.cancel(job, 7)
    sim.advance(MINUTE)
    assert sim.pool.health().warnings == []


def test_that_warning_names_five_rows_and_leaves_health_ok(make_pool, shop):
    deliver_to(shop, *range(7), *range(7))
    with make_pool(Deliver(failing(*range(1, 8)))) as pool:
        pool.drain()
        health = pool.health()
    assert health.ok and re.search(r"row\(s\) (\d, ){4}\d and more;", "".join(health.warnings))


def test_no_stream_is_held_if_the_job_skips_failed_rows(simulate, shop):
    sim = simulate(job := Deliver(failing(1)).using(streams=Streams(skip_failed=True)), raise_errors=False)
    deliver_to(shop, 1, 1, 1)
    add_rows(shop, Delivery, {"endpoint": 1, "job_due_at": START + DAY})
    sim.advance(MINUTE)
    assert (job.seen, sim.pool.health().warnings) == ([1, 2, 3], [])


def test_a_worker_notices_by_itself_that_a_head_was_deleted(make_pool, shop):
    deliver_to(shop, 1, 1)
    with make_pool(Deliver(failing(1))) as pool:
        pool.drain()
        with shop.begin() as connection:
            connection.execute(delete(Delivery).where(Delivery.id == 1))
        reaches(pool, Deliver, 2, "done")


@pytest.mark.parametrize("endpoint", [None, 2])
def test_a_parked_row_that_is_taken_out_of_its_stream_runs(simulate, shop, endpoint):
    sim = simulate(job := Deliver(failing(1)), raise_errors=False)
    deliver_to(shop, 1, 1, 1)
    sim.advance(MINUTE)
    with shop.begin() as connection:  # As ON DELETE SET NULL does.
        connection.execute(update(Delivery).where(Delivery.id == 3).values(endpoint=endpoint))
    sim.advance(MINUTE)
    assert job.seen == [1, 3]


def test_a_retried_row_does_not_expire_for_having_been_parked(simulate, shop):
    sim = simulate(job := Deliver(failing(1)).using(deadline=Deadline(HOUR, expire=True)), raise_errors=False)
    deliver_to(shop, 1, 1, 1)
    sim.advance(MINUTE)
    sim.pool.cancel(job, 2)
    sim.advance(DAY)
    sim.pool.retry(job, 2)
    sim.advance(MINUTE)
    assert [(each.due_at, each.blocked_by) for each in sim.pool.occurrences(job, state="pending")] == [(START, 1)] * 2
    assert sim.pool.status()[0].next_at is None
    sim.pool.cancel(job, 1)
    sim.advance(MINUTE)
    assert (job.seen, sim.pool.get(job, 3).reason) == ([1, 2], "expired")


def test_the_next_row_does_not_start_beside_code_that_was_abandoned(make_pool, shop):
    may_end = threading.Event()
    job = Deliver(lambda row, run: row.id == 1 and may_end.wait(PATIENCE))
    deliver_to(shop, 1, 1)
    with make_pool(job := job.using(timeout=seconds(1), streams=Streams(skip_failed=True))) as pool:
        until(lambda: "abandoned" in (pool.get(job, 1).error or ""))
        found = pool.get(job, 1).state, job.seen.copy()
        may_end.set()
        assert found == ("running", [1])
        until(lambda: 2 in job.seen)


def test_a_stream_moves_on_without_a_poll(make_pool, shop):
    deliver_to(shop, *[1] * 30)
    with make_pool(job := Deliver(), poll=HOUR):
        until(lambda: len(job.seen) == 30)
    assert job.seen == list(range(1, 31))


@on_servers
@pytest.mark.parametrize("skip_failed", [False, True])
def test_a_head_that_the_application_has_locked_is_neither_waited_for_nor_passed(simulate, shop, skip_failed):
    job = Deliver(lambda row, run: run.sleep(60)).using(streams=Streams(skip_failed=skip_failed))
    sim = simulate(job)
    deliver_to(shop, 1, 1, 1)
    sim.advance(MINUTE / 2)
    with shop.begin() as connection:
        connection.execute(select(Delivery.id).where(Delivery.id == 2).with_for_update())
        add_rows(shop, Delivery, {"endpoint": 2, "job_due_at": START + 2 * MINUTE})
        sim.advance(5 * MINUTE)
        assert job.seen == [1, 4]
    sim.advance(HOUR)
    assert job.seen == [1, 4, 2, 3]


def test_a_pause_holds_the_row_whose_turn_has_come(simulate, shop):
    due_times = []
    sim = simulate(job := Deliver(lambda row, run: (due_times.append(row.job_due_at), run.sleep(60))))
    deliver_to(shop, 1, 1, 1)
    sim.advance(MINUTE / 2)
    sim.pool.pause(job)
    sim.advance(HOUR)
    assert job.seen == [1]
    sim.pool.resume(job)
    sim.advance(HOUR)
    assert (job.seen, due_times) == ([1, 2, 3], [START] * 3)


def test_a_busy_stream_does_not_pass_rows_that_were_due_before_its_next(simulate, shop):
    sim = simulate(job := Deliver(lambda row, run: run.sleep(60)).using(concurrency=AtMost(1)))
    times = [(1, 5), (1, 3), (1, 1), (2, 2), (3, 4)]
    add_rows(shop, Delivery, *({"endpoint": each, "job_due_at": START - ago * MINUTE} for each, ago in times))
    sim.advance(HOUR)
    assert job.seen == [1, 5, 2, 4, 3]


@pytest.mark.parametrize("kind", ["sqlite"], indirect=True)
def test_a_due_time_that_cannot_be_read_does_not_hold_up_other_streams(make_pool, shop):
    def add_bad_row(delivery, run):
        with shop.begin() as connection:
            connection.exec_driver_sql("INSERT INTO deliveries (endpoint, job_due_at) VALUES (2, '31/12/2040')")

    deliver_to(shop, 1, 1, 1, 1)
    with make_pool(job := Deliver(add_bad_row), poll=HOUR):
        until(lambda: job.seen == [1, 2, 3, 4])


def test_a_batch_has_one_row_of_each_stream(simulate, shop):
    class Batches(IntentJob[Delivery]):
        def perform_batch(self, batch, run):
            batches.append(sorted(each.id for each in batch))

    batches, sim = [], simulate(Batches())
    deliver_to(shop, 1, 2, 1, 2, 1)
    sim.advance(MINUTE)
    assert batches == [[1, 2], [3, 4], [5]]


def test_a_long_blocked_stream_does_not_hide_the_rows_behind_it(make_pool, shop):
    deliver_to(shop, *[1] * 6000, 2)
    (pool := make_pool(job := Deliver(failing(1)))).drain()
    assert (job.seen, pool.status()[0].lag.total_seconds()) == ([1, 6001], 0)


def test_a_row_that_commits_late_still_runs_and_never_beside_another(make_pool, shop, kind):
    def work(delivery, run):
        assert delivery.id != 2 or may_end.wait(PATIENCE)

    may_end = threading.Event()
    with shop.connect() as late, make_pool(job := Deliver(work)) as pool, make_pool(job):
        first = insert(Delivery).values(id=1, endpoint=1)
        if kind != "sqlite":  # There, an insert that is open keeps everyone else from writing.
            late.execute(first)
        add_rows(shop, Delivery, {"id": 2, "endpoint": 1}, {"id": 3, "endpoint": 1})
        until(lambda: job.seen)
        if kind == "sqlite":
            late.execute(first)
        late.commit()
        until(lambda: not pool.status()[0].lag and pool.status()[0].pending == 2)
        assert job.seen == [2]
        may_end.set()
        until(lambda: states(shop, Delivery) == {"done": 3})
    assert job.seen == [2, 1, 3]


@pytest.mark.parametrize("skip_failed", [False, True])
@pytest.mark.parametrize("statement", range(4))
def test_an_operators_retry_that_begins_during_the_next_rows_claim(make_pool, shop, skip_failed, statement):
    """On SQLite the retry has to wait for the claim's write lock."""

    def retry_meanwhile(connection, cursor, sql, *_):
        if threading.current_thread().name == "deadpool-bulkhead" and ("deadpool_limits" in sql or sent):
            sent.append(sql)
            if len(sent) == statement + 1:
                retrying.start()
                retrying.join(0.2)

    sent, overlaps = [], []
    job = Deliver(lambda row, run: overlaps.append(states(shop, Delivery)["running"]))
    job = job.using(streams=Streams(skip_failed=skip_failed))
    add_rows(shop, Delivery, {"endpoint": 1, "job_state": "failed", "job_finished_at": START})
    pool, retrying = make_pool(job, poll=HOUR), threading.Thread(target=make_pool(job).retry, args=(job, 1))
    pool.start(), pool.drain()
    deliver_to(shop, 1)
    event.listen(Engine, "before_cursor_execute", retry_meanwhile)
    try:
        pool.drain()
        retrying.join()
        pool.drain()
        pool.stop()
    finally:
        event.remove(Engine, "before_cursor_execute", retry_meanwhile)
    assert overlaps == [1, 1] and (job.seen == [1, 2] or skip_failed)


@on_servers
@pytest.mark.parametrize("skip_failed", [False, True])
@pytest.mark.parametrize("statement", range(6))
def test_a_retry_at_each_statement_of_the_next_rows_claim(make_pool, shop, skip_failed, statement):
    def work(delivery, run):
        overlaps.append(states(shop, Delivery)["running"])

    def retry_meanwhile(connection, cursor, sql, *_):
        if "deadpool_limits" in sql or sent:
            sent.append(sql)
            if len(sent) == statement + 2 and threading.current_thread().name == "deadpool-bulkhead":
                retry()

    def retry():
        retried.set()
        with shop.begin() as other:
            values = {"job_state": "pending", "job_finished_at": None, "job_version": 9}
            other.execute(Delivery.__table__.update().where(Delivery.id == 1).values(values))

    add_rows(shop, Delivery, {"endpoint": 1, "job_state": "failed", "job_finished_at": START})
    sent, overlaps, retried = [], [], threading.Event()
    pool = make_pool(job := Deliver(work).using(streams=Streams(skip_failed=skip_failed)), poll=HOUR)
    pool.start(), pool.drain()
    deliver_to(shop, 1)
    event.listen(Engine, "before_cursor_execute", retry_meanwhile)
    try:
        pool.drain()
    finally:
        event.remove(Engine, "before_cursor_execute", retry_meanwhile)
    if not retried.is_set():
        assert statement == 5, "only the last may lie beyond the claim's statements"
        retry()
    pool.drain()
    assert overlaps == [1, 1] and (job.seen == [1, 2] or skip_failed)


def test_four_workers_keep_each_stream_in_order_through_failures_kills_and_freezes(processes, shop):
    def count():
        with shop.connect() as connection:
            return connection.scalar(select(func.count(Effect.id)))

    rows = int(os.environ.get("DEADPOOL_TEST_STREAM_ROWS", "2000"))
    deliver_to(shop, *(number % (rows // 40) for number in range(rows)))
    workers = processes.start_many(4, Unreliable(), lease=3)
    for number, worker in enumerate(workers, 1):
        until(lambda: count() >= number * rows // 6, patience=170)  # noqa: B023
        if number % 2:
            worker.kill()
            processes.start(Unreliable(), lease=3)
        else:
            processes.freeze(worker)
            until(lambda: count() >= (number + 1) * rows // 6, patience=170)  # noqa: B023
            worker.send_signal(signal.SIGCONT)
    until(lambda: states(shop, Delivery) == {"done": rows}, patience=170, pause=0.2)
    delivered = grouped((tuple(map(int, each.split())) for each in effects(shop)), lambda each: each[0])
    assert {stream: [id for _, id in each] for stream, each in delivered.items()} == {
        stream: list(range(stream + 1, rows + 1, rows // 40)) for stream in range(rows // 40)
    }


def test_what_cannot_work_is_refused():
    class Recurring(Deliver):
        def recurrence(self, delivery):
            return Every(HOUR)

    class Base(DeclarativeBase):
        pass

    with pytest.raises(PolicyError, match="recurrence"):
        Deadpool("sqlite:///app.db", [Recurring()])
    with pytest.raises(PolicyError, match="its rows have none"):
        Deadpool("sqlite:///app.db", [Each().using(streams=Streams())])
    with pytest.raises(PolicyError, match="not an integer"):

        class Unordered(Intent, Base):
            __tablename__, __stream__ = "unordered", "endpoint"
            id: Mapped[UUID] = mapped_column(primary_key=True)
            endpoint: Mapped[int]


@pytest.mark.parametrize("typo", ["__streams__", "__stages__"])
def test_a_misspelt_setting_gets_a_warning(caplog, typo):
    class Base(DeclarativeBase):
        pass

    Row = type(
        "Row", (Intent, Base), {"__tablename__": "t", typo: "id", "id": mapped_column(Integer, primary_key=True)}
    )

    class Work(IntentJob[Row]):
        def perform(self, row, run):
            pass

    Deadpool("sqlite:///app.db", [Work()])
    assert f"Row has {typo}, which is not read; did you mean {typo[:-3]}__?" in caplog.text


def test_a_stop_that_overtakes_a_claim_logs_no_error(make_pool, shop, caplog):
    entered, has_stopped = threading.Event(), threading.Event()

    class Overtaken(Deliver):
        def eligible(self):
            if threading.current_thread() is not threading.main_thread():
                entered.set()
                has_stopped.wait(PATIENCE)
            return Delivery.id > 0

    deliver_to(shop, 1, 1)
    threads_before = set(threading.enumerate())
    with make_pool(Overtaken()):
        assert entered.wait(PATIENCE)
    has_stopped.set()
    until(lambda: set(threading.enumerate()) <= threads_before)
    assert [each.getMessage() for each in caplog.records if each.levelname == "ERROR"] == []
    assert states(shop, Delivery) == {"pending": 2}
