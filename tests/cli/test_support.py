"""Helping one customer, and finding out what is wrong with a row or a job."""

import json
import re
from datetime import UTC, datetime

import pytest
from sqlalchemy import Column, Integer, String, update
from sqlalchemy.orm import DeclarativeBase

from deadpool import Daily, Every, Intent, IntentJob, Retry, Stage
from tests.business.shop import Entry, Shop, add_rows
from tests.cli.jobs import Broken
from tests.looking.jobs import Send
from tests.periods.test_recurring import Renew
from tests.support import jobs
from tests.support.app import Message, add, rows
from tests.support.waiting import DAY, HOUR, MINUTE, reaches, until

PAST = datetime(2020, 1, 1, 7, 0, 0, 250_000, tzinfo=UTC)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture
def customers(engine, write_app):
    """Tenants 7, 8 and NULL each have rows that failed on three days."""
    write_app([Send(), Broken()])
    for day in range(3):
        for account in (7, 8, None):
            add(engine, Message, account=account, job_state="failed", job_finished_at=PAST + day * DAY)


def test_list_shows_the_tenant_and_filters_by_the_time_that_it_shows(call, customers):
    heading, *listed = words(call("list", "Send", "--tenant", " 7").ok)
    assert heading == "Job Id State Tenant Finished or due Attempts Took Note"
    assert listed[1:] == [f"Send {id} failed 7 2020-01-0{day} 07:00:00 UTC 0 -" for id, day in [(4, 2), (1, 1)]]
    shown = "2020-01-02 07:00:00 UTC"
    assert words(call("list", "--tenant", 7, "--since", shown, "--until", shown).ok)[1:] == [listed[1]]
    assert [row["id"] for row in json.loads(call("list", "--tenant", "(none)", "--json").ok)] == [9, 6, 3]
    assert "Tenant (none)" in words(call("show", "Send", 9).ok)
    assert "cannot be a tenant of Send" in call("list", "--tenant", "acme").refusal


def test_list_says_how_to_reach_older_rows(call, customers):
    ids, further = [], []
    for _ in range(3):
        result = call("list", "Send", "--limit", 4, "--json", *further)
        ids += [row["id"] for row in json.loads(result.ok)]
        further = result.err.split()[-2:]
    assert (ids, further) == ([9, 8, 7, 6, 5, 4, 3, 2, 1], [])


def test_retry_failed_takes_what_the_same_filters_list(call, customers, engine):
    assert call("retry", "Send", "--failed", "--tenant", 9).ok == "Queued 0 failed row(s) of Send.\n"
    assert "Queued 2 " in call("retry", "Send", "--failed", "--tenant", 7, "--since", "2020-01-02").ok
    assert [row.id for row in rows(engine, Message) if row.job_state == "pending"] == [4, 7]


def test_a_hold_shows_on_its_tenants_rows_and_resume_names_the_row_that_snoozed(call, customers, engine):
    snoozed = {"job_scheduled_for": PAST, "job_due_at": datetime.now(UTC) + HOUR}
    add(engine, Message, account=7, **snoozed), add(engine, Message, account=8, **snoozed)
    add(engine, Message, account=7, job_due_at=datetime.now(UTC) + DAY)
    call("pause", "Send", "--tenant", 7)
    assert [each.split()[1] for each in words(call("list", "Send").ok) if "its tenant is held" in each] == ["12", "10"]
    assert "Waits for the hold on its tenant to end" in words(call("show", "Send", 10).ok)
    assert "1 tenant(s) are held" in call("status", "Send").err
    (note,) = call("resume", "Send", "--tenant", 7).err.splitlines()
    assert "row 10 still waits" in note and "`retry Send 10` runs it now" in note


def test_a_hold_that_has_run_out_does_not_show(call, customers, engine):
    add(engine, Message, account=7)
    call("pause", "Send", "--tenant", 7)
    assert "hold on its tenant" in call("show", "Send", 10).ok
    with engine.begin() as connection:  # As a Snooze leaves it, until a worker prunes it.
        connection.exec_driver_sql("UPDATE deadpool_holds SET expires_at = '2020-01-01 00:00:00.000000'")
    assert "hold on its tenant" not in call("show", "Send", 10).ok
    assert "its tenant is held" not in call("list", "Send").ok


def test_a_held_tenant_waits_until_it_is_resumed(call, customers):
    assert "no pending rows" in call("pause", "Send", "--tenant", 7).err
    assert "the tenant 7 is held" in call("retry", "Send", 1, 2).err
    assert call("run", "--drain").ok == "Finished: 1 done.\n"
    assert {"Held tenants 7", "Next when a tenant is resumed"} <= set(words(call("status", "Send").ok))
    assert "1 tenant(s) are still held" in call("resume", "Send").err
    assert call("resume", "Send", "--tenant", 7) == (0, "Resumed the tenant 7 of Send.\n", "")
    assert call("run", "--drain").ok == "Finished: 1 done.\n"


def test_tenants_beyond_the_first_ten_can_be_reached(call, customers, engine):
    add_rows(engine, Message, *({"account": account} for account in [*range(12), 11]))
    first = call("status", "Send")
    assert words(first.ok)[-11:-8] == ["Tenant Pending", "11 2", "0 1"] and "--tenants 100" in first.err
    rest = call("status", "Send", "--tenants", 100, "--json")
    assert (len(json.loads(rest.ok)["tenants"]), rest.err) == (12, "")


def test_tenants_and_ids_never_drive_the_terminal(call, install_app, engine):
    class Base(DeclarativeBase):
        pass

    class Note(Intent, Base):
        __tablename__, __tenant__ = "notes", "owner"
        id, owner, number = Column(String(40), primary_key=True), Column(String(40)), Column(Integer)

    class Notes(IntentJob[Note]):
        def perform(self, note, run): ...

    Base.metadata.create_all(engine)
    add_rows(engine, Note, {"id": (nasty := "[red]\x1b[2J"), "owner": nasty})
    install_app([Notes()])
    commands = [
        ("pause", "--tenant", nasty),
        ("status",),
        ("list",),
        ("show", nasty),
        ("cancel", nasty),
        ("retry", nasty),
    ]
    for command, *arguments in commands:
        result = call(command, "Notes", *arguments)
        assert re.search(r"\[red\]\\(x|u00)1b\[2J", result.ok) and "\x1b" not in result.out + result.err, command
    shown = words(call("status", "Notes").ok)[-1].removesuffix(" 1")
    assert [row["id"] for row in json.loads(call("list", "--tenant", shown, "--json").ok)] == [nasty]


@pytest.fixture
def stream_of_two(install_app, engine):
    """The job Check has one stream, in which row b is behind row a."""

    class Check(IntentJob[Entry]):
        stage = Stage("check")

        def perform(self, entry, run): ...

    Shop.metadata.create_all(engine)
    add_rows(engine, Entry, *({"id": id, "account": 7, "book": "cash", "position": n} for n, id in enumerate("ab")))
    install_app([Check()])


def test_show_and_list_name_the_stage_and_the_row_that_holds_the_stream(call, stream_of_two):
    assert {"Stage check", "Waits behind row a", "Tenant 7"} <= set(words(call("show", "Check", "b").ok))
    assert call("list", "Check").ok.count("waits behind row a") == 1


def test_a_retry_says_when_its_row_must_wait_behind_another(call, stream_of_two):
    assert call("cancel", "Check", "b").ok
    assert "Check b will wait behind row a" in call("retry", "Check", "b").err
    assert "behind" not in call("reschedule", "Check", "a").err


def test_status_shows_the_retry_that_comes_before_the_next_instant(call, install_app):
    nightly = Daily(f"{datetime.now(UTC) + 19 * HOUR:%H:%M}", tz="UTC")
    with install_app([Broken().using(repeat=nightly, failure=Retry(2, wait=30 * MINUTE))]) as pool:
        id = pool.trigger("Broken")
        row = until(lambda: (row := pool.get("Broken", id)).error and row)
        line = words(call("status").ok)[1]
    assert re.match(rf"Broken failing never {row.due_at:%Y-%m-%d %H:%M:%S} UTC \(retry in \d\d min\) 1 ", line), line
    assert words(call("status").ok)[1].startswith("Broken no worker ")


def test_a_retry_of_a_recurring_row_says_which_instant_runs(call, install_app, simulate, engine):
    class Fractional(Renew):
        def recurrence(self, message):
            return Every(DAY, anchor=PAST)

        def perform(self, message, run):
            assert run.scheduled_for.day != 2

    job = Fractional().using(name="Renew", failure=Retry(1))
    sim = simulate(job, start=PAST + HOUR, raise_errors=False)
    add(engine, Message)
    sim.advance(2 * DAY)
    with engine.begin() as connection:
        connection.execute(
            update(Message).values(job_due_at=PAST + 36_500 * DAY, job_scheduled_for=PAST + 36_500 * DAY)
        )
    pool = install_app([job])
    assert "has no misfire policy" in call("retry", "Renew", "--failed").err
    instant = re.search("instant (.*?);", call("list", "Renew", "--state", "failed").ok)[1]
    assert instant == "2020-01-02 07:00:00.250000 UTC"
    assert call("retry", "Renew", 1, "--scheduled-for", instant).ok == f"Queued Renew 1 for {instant}.\n"
    pool.drain()
    assert call("cancel", "Renew", 1, "--scheduled-for", instant).ok == f"Dismissed Renew 1 for {instant}.\n"
    assert (
        "no failed instant to run again, so its next instant, 2119-12-08 07:00:00 UTC, runs early"
        in call("retry", "Renew", 1).ok
    )


def test_a_retry_of_a_failed_instant_announces_nothing_early(call, install_app, simulate, engine):
    sim = simulate(job := Renew(failing={1}).using(failure=Retry(1)), raise_errors=False)
    add(engine, Message)
    sim.advance(DAY + HOUR)
    install_app([job])
    assert call("retry", "Renew", 1).ok == "Queued Renew 1.\n"


def test_a_running_row_whose_worker_has_died_is_a_warning(call, write_app, make_pool, processes, engine):
    write_app([jobs.Export()])
    pool = make_pool(jobs.Export())
    id, worker = pool.submit("Export"), processes.start(jobs.Export(), lease=3)
    reaches(pool, "Export", id, "running")
    until(lambda: processes.journal("waiting") and pool.workers())
    assert f":{worker.pid}:" in call("workers").ok
    alive = call("show", "Export", id)
    assert {"State running", "Checkpoint 3"} <= set(words(alive.ok)) and not alive.err
    worker.kill()
    assert "has died" in until(lambda: call("show", "Export", id).err, pause=0.2)
    assert "running (worker dead)" in call("list").ok and "1 (1 on a dead worker)" in call("status").ok
    assert (call("workers").ok, call("workers", "--json").ok) == ("No worker is alive.\n", "[]\n")
