"""Connections that drop, hang or lead somewhere else."""

import re
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
from sqlalchemy import bindparam, create_engine, make_url, text
from sqlalchemy.exc import OperationalError

from deadpool import AtMost, IntentJob, Job
from tests.faults.proxy import Proxy
from tests.faults.servers import execute
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.jobs import Record, Tick
from tests.support.scripted import Each
from tests.support.waiting import PATIENCE, reaches, seconds, until

pytestmark = pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)


class Work(IntentJob[Task]):
    """Rows whose note is "write" leave an effect; the others have their outcome written in a group."""

    recoveries = 20

    def __init__(self):
        self.calls = Counter()

    def perform(self, task, run):
        self.calls[task.id] += 1
        if task.note == "write":
            run.session.add(Effect(what=str(task.id)))


def all_done(engine):
    until(lambda: set(states(engine, Task)) == {"done"})
    written = [str(row.id) for row in rows(engine, Task) if row.note == "write"]
    assert sorted(filter(str.isdigit, effects(engine))) == sorted(written)


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


@pytest.mark.parametrize("lose_reply", [False, True], ids=["statement lost", "reply lost"])
def test_a_connection_dropped_at_each_statement_of_claim_and_finish(make_pool, engine, proxy, lose_reply):
    def two_rows():
        for note in ("write", None):
            add(engine, Task, note=note)
            all_done(engine)

    def steps_of_a_round():
        proxy.seen.clear()
        two_rows()
        return list(proxy.seen)

    with make_pool(job := Work().using(concurrency=AtMost(5)), database=proxy.url, lease=seconds(1.5)):
        two_rows()
        # A step that only one round has, such as a look at a lease that was renewed late, is no part of a row's way.
        first, second = steps_of_a_round(), steps_of_a_round()
        steps = [
            step
            for step in first
            if step in second and not any(word in str(step) for word in ("workers", "deadpool_jobs"))
        ]
        assert sum(now.startswith("COMMIT") for _, now in steps) and len(steps) >= 8
        assert sum(now.startswith("UPDATE tasks") for _, now in steps) >= 3, "the claim, and both ways to finish"
        for step in steps:
            proxy.break_at(step.__eq__, lose_reply=lose_reply)
            two_rows()
            # A poll need not fall within these two rows' time. Every statement of a transaction does.
            assert proxy.sprung.is_set() or (not step[0] and step[1].startswith("SELECT")), step
            proxy.trap = None
    assert {job.calls[row.id] for row in rows(engine, Task) if row.note is None} == {1}, "its write alone is repeated"


@pytest.mark.parametrize("note", ["write", None])
def test_a_completion_whose_reply_is_lost_counts_once(make_pool, engine, proxy, note):
    class Unlucky(Work):
        def perform(self, task, run):
            super().perform(task, run)
            proxy.break_at(lambda step: step[0].startswith("UPDATE tasks") and step[1] == "COMMIT", lose_reply=True)

    heard = []
    add(engine, Task, note=note)
    make_pool(job := Unlucky(), database=proxy.url, on_event=heard.append).drain()
    all_done(engine)
    assert proxy.sprung.is_set() and (job.calls, [event.state for event in heard]) == ({1: 1}, ["done"])


def test_a_completion_whose_commit_is_lost_is_written_again(make_pool, engine, proxy):
    class Unlucky(Work):
        def perform(self, task, run):
            super().perform(task, run)
            proxy.break_at(lambda step: step[0].startswith("UPDATE tasks") and step[1] == "COMMIT", lose_reply=False)

    add(engine, Task)
    make_pool(job := Unlucky(), database=proxy.url).drain()
    assert proxy.sprung.is_set() and (job.calls, states(engine, Task)) == ({1: 1}, {"done": 1})


def test_on_a_link_that_hangs_the_job_is_stopped_in_time_and_the_worker_reconnects(make_pool, engine, proxy):
    class Patient(Job):
        def perform(self, run):
            if not ended:
                proxy.admits = False  # Or a renewal that happened to open a new connection would get through.
                proxy.hang()
                try:
                    run.sleep(PATIENCE)
                finally:
                    proxy.admits = True
                    ended.append((run.cancelled, run.now() - run.started_at))

    ended = []
    direct = make_pool(Patient())
    id = direct.submit(Patient)
    with make_pool(Patient(), database=proxy.url, lease=seconds(2)):
        assert reaches(direct, Patient, id, "done").attempts[0].reason == "outage"
    assert ended[0][0] and ended[0][1] < seconds(PATIENCE)


def test_a_pooled_connection_that_hangs_is_replaced_before_a_job_uses_it(make_pool, engine, proxy):
    with make_pool(job := Work(), database=proxy.url, lease=seconds(12), threads=1):
        for _ in range(2):
            add(engine, Task, note="write")
            all_done(engine)
            proxy.hang()
        proxy.cut()
    assert job.calls == {1: 1, 2: 1}


IDENTIFYING = rb"pg_backend_pid|connection_id"


@pytest.mark.parametrize("statement", [IDENTIFYING, rb"lock_wait_timeout|LISTEN"])
def test_a_link_that_hangs_while_it_is_being_set_up_is_replaced(make_pool, engine, proxy, statement):
    with make_pool(Work(), database=proxy.url, lease=seconds(2)) as pool:
        pool.drain()
        proxy.hangs_at = statement
        proxy.cut()
        until(lambda: proxy.hung >= 3)
        proxy.hangs_at = None
        add(engine, Task, 3)
        all_done(engine)
        until(lambda: pool.health().ok)


def test_so_is_one_that_drops_there(make_pool, proxy):
    make_pool().migrate()
    pool = make_pool(Tick(), database=proxy.url)
    proxy.break_at(lambda step: re.search(IDENTIFYING, step[1].encode()), lose_reply=True)
    assert pool.get(Tick, pool.submit(Tick)).state == "pending" and proxy.sprung.is_set()


def test_so_is_one_that_hangs_for_a_job_with_no_timeout(make_pool, engine, proxy):
    class Connects(Work):
        timeout = None

        def perform(self, task, run):
            proxy.hangs_at = None if self.calls else IDENTIFYING
            super().perform(task, run)
            run.session.flush()

    with make_pool(Connects(), database=proxy.url, lease=seconds(12)):
        add(engine, Task, note="write")
        until(lambda: proxy.hung)
        proxy.hangs_at = None
        all_done(engine)


def test_a_worker_that_hangs_inside_a_claim_does_not_keep_the_limits_lock(make_pool, engine, proxy):
    frozen, thaw = threading.Event(), threading.Event()

    class Freezing(Work):
        def eligible(self):
            return Task.id > bindparam("least", callable_=freeze)

    def freeze():  # Called as the query for candidates is sent, with the limit's row locked.
        frozen.set()
        proxy.hang()
        thaw.wait(PATIENCE)
        return 0

    limited = {"name": "Work", "concurrency": AtMost(1)}
    add(engine, Task, note="write")
    with make_pool(Freezing().using(**limited), database=proxy.url, lease=seconds(2)) as stuck:
        stuck._store.cut_hung_connections = lambda: None  # A frozen process has no watchdog either.
        assert frozen.wait(PATIENCE)
        with make_pool(Work().using(**limited)):
            all_done(engine)
        proxy.cut(), thaw.set()


def test_work_that_is_running_outlives_a_database_restart(make_pool, url, engine, server):
    started, restarted = threading.Event(), threading.Event()

    class Across(Work):
        def perform(self, task, run):
            started.set()
            assert restarted.wait(PATIENCE)
            super().perform(task, run)

    add(engine, Task, note="write"), add(engine, Task)
    with make_pool(job := Across()) as pool:
        assert started.wait(PATIENCE)
        server.stop()
        assert "unreachable" in pool.health().problems[-1]
        server.start()
        engine.dispose(), restarted.set()
        add(engine, Task, note="write")
        all_done(engine)
        until(lambda: pool.health().ok)
    assert set(job.calls.values()) == {1}


@contextmanager
def read_only(url, server, kind):
    """Connections that are opened inside this block stay read-only for good, as those to a demoted primary do."""

    def set_to(on):
        on_postgres = f"ALTER DATABASE {make_url(url).database} SET default_transaction_read_only = {on}"
        execute(server.url, on_postgres if kind == "postgres" else f"SET GLOBAL tx_read_only = {on}")

    set_to(True)
    try:
        yield
    finally:
        set_to(False)


def test_the_loop_survives_a_primary_turned_read_only(make_pool, url, engine, server, proxy, kind, caplog):
    with make_pool(Work(), database=proxy.url), engine.connect() as writable:
        with read_only(url, server, kind):
            proxy.cut()
            writable.execute(Task.__table__.insert(), {"note": "write"}), writable.commit()
            until(lambda: "read-only" in caplog.text.lower().replace("read only", "read-only"))
        all_done(engine)


def test_a_connection_that_has_turned_read_only_is_not_used_again(make_pool, url, server, kind):
    make_pool().migrate()
    pool = make_pool(Tick())
    with read_only(url, server, kind), pytest.raises(OperationalError, match=r"(?i)read.only"):
        pool.submit(Tick)
    assert pool.get(Tick, pool.submit(Tick)).state == "pending"


def test_an_exhausted_connection_pool_delays_jobs_but_loses_no_lease(make_pool, url, engine):
    tight = create_engine(url, pool_size=1, max_overflow=0)
    add(engine, Task, 5, note="write"), add(engine, Task, 5)
    with tight.connect() as taken, make_pool(Work(), database=tight, lease=seconds(4)):
        with taken:
            until(lambda: states(engine, Task)["done"] >= 5)
            leases = {row.job_lease_until for row in rows(engine, Task)} - {None}
            until(lambda: not leases & {row.job_lease_until for row in rows(engine, Task)})
        all_done(engine)
    tight.dispose()
    assert {row.job_attempts for row in rows(engine, Task)} == {1}


def test_pgbouncer_in_transaction_mode(make_pool, processes, url, engine, start_server, kind):
    if kind != "postgres":
        pytest.skip("PgBouncer is for PostgreSQL")
    bouncer = start_server("pgbouncer", behind=url)
    workers = processes.start_many(2, Record().using(concurrency=AtMost(6)), Tick(), url=bouncer.url)
    add(engine, Task, 300, note="write")
    all_done(engine)
    until(lambda: processes.journal("end"))
    processes.stop(*workers)
    assert not any("ERROR" in worker.log.read_text() for worker in workers)


def test_a_connection_that_the_server_has_only_just_ended_is_replaced(make_pool, engine, kind):
    own_id, end, is_alive = {
        "postgres": ("pg_backend_pid()", "SELECT pg_terminate_backend({})", "pg_stat_activity WHERE pid = {}"),
        "mysql": ("connection_id()", "KILL {}", "information_schema.processlist WHERE id = {}"),
    }[kind]
    used = []

    def end_the_last_and_connect(task, run):
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            for id in used[-1:]:
                connection.exec_driver_sql(end.format(id))
                listed = text(f"SELECT 1 FROM {is_alive.format(id)}")
                until(lambda listed=listed: not connection.scalar(listed), pause=0)
        used.append(run.session.scalar(text(f"SELECT {own_id}")))

    add(engine, Task, 10)
    make_pool(job := Each(end_the_last_and_connect), threads=1).drain()
    assert (job.seen, states(engine, Task)) == (list(range(1, 11)), {"done": 10})
