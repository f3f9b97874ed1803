"""Several worker processes on one database."""

import itertools
import signal
from collections import Counter

import pytest
from sqlalchemy import text

from deadpool import Deadpool
from tests.support import jobs
from tests.support.app import Message, Task, add, effects, rows, states
from tests.support.waiting import reaches, seconds, until


def most_at_once(starts, ends):
    steps = sorted([(each["at"], 1) for each in starts] + [(each["at"], -1) for each in ends])
    return max(itertools.accumulate(step for _, step in steps))


@pytest.mark.timeout(420)  # 10,000 transactions take minutes on a busy machine.
def test_four_workers_give_each_of_10000_rows_its_effect_exactly_once(processes, engine, make_pool):
    workers = processes.start_many(4, jobs.Record(), threads=4, poll=0.5)
    add(engine, Task, 9_999)
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO tasks (note) VALUES ('plain SQL')"))
    pool = make_pool(jobs.Record())
    until(lambda: (status := pool.status()[0]).pending + status.running == 0, patience=400, pause=0.5)
    processes.stop(*workers)
    assert Counter(effects(engine)) == {str(id): 1 for id in range(1, 10_001)}
    assert {(row.job_state, row.job_attempts) for row in rows(engine, Task)} == {("done", 1)}
    assert len({row.job_worker for row in rows(engine, Task)}) > 1


def test_eight_workers_that_start_together_on_an_empty_database_all_come_up(processes, make_pool):
    workers = processes.start_many(8, jobs.Tick().using(repeat=None), threads=1)
    assert make_pool(jobs.Tick()).status()[0].workers == 8
    processes.stop(*workers)


def test_four_workers_fire_each_instant_once_and_never_overlap_under_a_limit(processes, engine, make_pool):
    workers = processes.start_many(4, jobs.Tick().using(concurrency=None), jobs.Tick(0.6).using(name="Slow"))
    before = len(processes.journal("end"))
    until(lambda: len(processes.journal("end")) >= before + 16)
    processes.stop(*workers)
    pool = make_pool(jobs.Tick(), jobs.Tick().using(name="Slow"))
    for job in ("Tick", "Slow"):
        ledger = pool.occurrences(job, limit=10_000)[::-1]
        assert {b.scheduled_for - a.scheduled_for for a, b in itertools.pairwise(ledger)} == {seconds(0.25)}
        done = sorted(f"{job} {row.scheduled_for}" for row in ledger if row.state == "done")
        assert sorted(each for each in effects(engine) if each.startswith(job)) == done
    starts, ends = ([each for each in processes.journal(kind) if each["job"] == "Slow"] for kind in ("start", "end"))
    assert most_at_once(starts, ends) == 1
    assert {row.reason for row in pool.occurrences("Slow", state="skipped")} == {"overlap"}
    assert len({each["key"] for each in processes.journal("start")}) == len(processes.journal("start"))


def test_a_peer_takes_over_from_a_killed_worker_with_attempt_two(processes, engine, make_pool):
    pool = make_pool(jobs.Gated())
    id = pool.trigger("Gated")
    victim = processes.start(jobs.Gated(), lease=2)
    until(lambda: processes.journal("start"))
    victim.kill()
    peer = processes.start(jobs.Gated(), lease=6)
    row = reaches(pool, "Gated", id, "done")
    first, second = processes.journal("start")
    assert (second["pid"], second["attempt"]) == (peer.pid, 2)
    assert (second["key"], second["scheduled_for"]) == (first["key"], first["scheduled_for"])
    assert [(each.state, each.reason) for each in row.attempts] == [("pending", "worker_lost"), ("done", None)]
    assert effects(engine) == ["attempt 2"]


def test_a_short_lived_drain_waits_for_its_second_look_at_an_expired_row(processes, engine, make_pool):
    pool = make_pool(jobs.Gated())
    id = pool.submit("Gated")
    victim = processes.start(jobs.Gated(), lease=1)
    until(lambda: processes.journal("start"))
    victim.kill()
    until(lambda: pool.status()[0].workers == 0 and lease_has_run_out(pool, engine))
    assert processes.start(jobs.Gated(), lease=6, call=Deadpool.drain).wait(60) == 0
    assert pool.get("Gated", id).state == "done"


def lease_has_run_out(pool, engine):
    now = {"sqlite": "strftime('%Y-%m-%d %H:%M:%f', 'now')", "mysql": "utc_timestamp(6)"}.get(engine.name, "now()")
    with engine.connect() as connection:
        return connection.scalar(text(f"SELECT job_lease_until < {now} FROM deadpool_occurrences"))


def test_a_worker_frozen_past_its_lease_commits_nothing_and_carries_on(processes, engine, make_pool, kind):
    pool = make_pool(jobs.Gated())
    id = pool.submit("Gated")
    stale = processes.start(jobs.Gated(), lease=2)
    until(lambda: processes.journal("start"))
    processes.freeze(stale)
    peer = processes.start(jobs.Gated(), lease=6)
    finished = reaches(pool, "Gated", id, "done")
    processes.stop(peer)
    processes.open_gate()
    stale.send_signal(signal.SIGCONT)
    until(lambda: "lost" in stale.log.read_text())
    assert (effects(engine), pool.get("Gated", id)) == (["attempt 2"], finished)
    reaches(pool, "Gated", pool.submit("Gated"), "done")


def test_four_workers_hold_each_tenant_to_its_quota(processes, engine):
    workers = processes.start_many(4, jobs.Metered())
    for account in (1, 2, 3):
        add(engine, Message, 1000, account=account)
    until(lambda: sum(each["account"] == 1 for each in processes.journal("start")) > 80)
    processes.stop(*workers)
    claimed = sorted(each["claimed"] for each in processes.journal("start") if each["account"] == 1)
    assert min(later - earlier for earlier, later in zip(claimed, claimed[20:], strict=False)) >= 1 - 1e-6
    starts, ends = ([each for each in processes.journal(kind) if each["account"] == 2] for kind in ("start", "end"))
    assert most_at_once(starts, ends) == 3
    assert {row.job_version for row in rows(engine, Message) if row.account == 3} == {0}
    assert set(states(engine, Message)) == {"done", "pending"}


def test_an_export_resumes_across_deploys_without_spending_attempts(processes, engine, make_pool):
    pool = make_pool(jobs.Export())
    id = pool.submit("Export")
    for deploy in (1, 2):
        worker = processes.start(jobs.Export(), shutdown_timeout=0)
        until(lambda deploy=deploy: len(processes.journal("waiting")) == deploy)
        processes.stop(worker)
        assert (pool.get("Export", id).state, pool.get("Export", id).attempt) == ("pending", 0)
    processes.open_gate()
    processes.start(jobs.Export())
    assert reaches(pool, "Export", id, "done").attempt == 1
    assert effects(engine) == [f"page {page}" for page in range(9)]


def test_cancel_reaches_a_job_on_another_worker(processes, engine, make_pool):
    pool = make_pool(jobs.Export())
    id = pool.submit("Export")
    processes.start(jobs.Export())
    until(lambda: processes.journal("waiting"))
    pool.cancel("Export", id)
    row = until(lambda: (row := pool.get("Export", id)).finished_at and row, patience=15)  # Sooner than a renewal.
    assert (row.state, [each.state for each in row.attempts], len(effects(engine))) == ("cancelled", ["cancelled"], 3)


def test_a_hung_thread_does_not_keep_the_process_from_exiting(processes, engine, make_pool):
    pool = make_pool(jobs.Gated())
    id = pool.submit("Gated")
    worker = processes.start(jobs.Gated(), shutdown_timeout=0)
    until(lambda: processes.journal("start"))
    processes.stop(worker)
    assert pool.get("Gated", id).state == "running", "it never stopped, so it is left to its lease"
