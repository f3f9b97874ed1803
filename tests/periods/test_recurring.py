"""Each instant of a recurring row is run, or is on record."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import delete, update

from deadpool import (
    CatchUp,
    Cron,
    Daily,
    Deadline,
    Every,
    IntentJob,
    Monthly,
    PolicyError,
    Retry,
    RRule,
    RunLatest,
    SkipMissed,
    Weekly,
)
from tests.support.app import Effect, Message, Task, add, effects
from tests.support.jobs import HangsBesideAMissedRow
from tests.support.scripted import Each, Scripted
from tests.support.waiting import DAY, HOUR, MINUTE, START


def day(number):
    return START + number * DAY


class Renew(IntentJob[Message]):
    """Daily at midnight. It fails on the days in `failing`, and declines those in `declining`."""

    def __init__(self, failing=(), declining=()):
        self.failing, self.declining, self.keys, self.hours = set(failing), set(declining), [], []

    def recurrence(self, message):
        every = Every(int(message.note or 24) * HOUR, anchor=START)
        return every.during(end=day(2)) if message.account == 2 else every

    def may_run(self, message, run):
        return (run.scheduled_for - START).days not in self.declining

    def perform(self, message, run):
        self.keys.append(run.key)
        self.hours.append((run.scheduled_for - START) / HOUR)
        if (number := (run.scheduled_for - START).days) in self.failing:
            raise OSError("declined")
        run.session.add(Effect(what=str(number)))


class RenewInBatches(Renew):
    perform = IntentJob.perform

    def perform_batch(self, batch, run):
        for message in batch:
            Renew.perform(self, message, run)


@pytest.fixture
def start(simulate, engine):
    def start(job=None, account=7, **policy):
        sim = simulate((job or Renew()).using(name="Renew", **policy), raise_errors=False)
        add(engine, Message, account=account)
        sim.advance(HOUR)
        return sim

    return start


def billed(engine):
    return list(map(int, effects(engine)))


def on_record(sim, state):
    found = sim.pool.occurrences("Renew", state=state)
    return sorted(((each.scheduled_for - START).days, each.missed, each.reason) for each in found)


@pytest.mark.parametrize("job", [Renew, RenewInBatches])
@pytest.mark.parametrize(
    ("misfire", "ran", "skipped"),
    [
        (None, [1, 7], [(2, 5, "misfire")]),
        (RunLatest(), [6, 7], [(1, 5, "misfire")]),
        (SkipMissed(), [7], [(1, 6, "misfire")]),
        (CatchUp(3), [4, 5, 6, 7], [(1, 3, "misfire")]),
        (CatchUp(6), [1, 2, 3, 4, 5, 6, 7], []),
    ],
)
def test_after_an_outage_misfire_says_which_instants_run(start, engine, caplog, job, misfire, ran, skipped):
    sim = start(job(), misfire=misfire)
    sim.outage(6 * DAY)
    sim.advance(DAY)
    assert (billed(engine), on_record(sim, "skipped")) == (ran, skipped)
    assert [f"missed {count} instant" in caplog.text for _, count, _ in skipped] == [True] * len(skipped)


@pytest.mark.parametrize(
    ("misfire", "ran", "skipped"),
    [
        (None, [4], [(1, 3, "paused")]),
        (CatchUp(9), [4], [(1, 3, "paused")]),
        (CatchUp(9, after_pause=True), [1, 2, 3, 4], []),
        (CatchUp(2, after_pause=True), [2, 3, 4], [(1, 1, "misfire")]),
    ],
)
def test_a_pauses_instants_are_skipped_unless_they_are_to_be_caught_up(start, engine, misfire, ran, skipped):
    sim = start(misfire=misfire)
    sim.pool.pause("Renew")
    sim.advance(3 * DAY)
    sim.pool.resume("Renew")
    sim.advance(DAY)
    assert (billed(engine), on_record(sim, "skipped")) == (ran, skipped)


def test_what_was_missed_before_a_pause_is_still_caught_up(start, engine):
    sim = start(misfire=CatchUp(2))
    sim.outage(2 * DAY)
    sim.pool.pause("Renew")
    sim.advance(5 * DAY)
    sim.pool.resume("Renew")
    sim.advance(DAY)
    assert (billed(engine), on_record(sim, "skipped")) == ([1, 2, 8], [(3, 5, "paused")])


def test_a_scheduled_job_catches_up_after_a_pause_too(simulate):
    job = Scripted(*[lambda run: None] * 9).using(repeat=Every(DAY), misfire=CatchUp(2, after_pause=True))
    (sim := simulate(job)).pool.pause(job)
    sim.advance(3 * DAY + HOUR)
    sim.pool.resume(job)
    sim.advance(HOUR)
    assert [run.scheduled_for for run in job.runs] == [day(2), day(3)]


def test_a_failed_instant_is_on_record_with_its_rows_id_and_tenant(start):
    sim = start(Renew(failing=[1], declining=[2]), failure=Retry(2, wait=MINUTE))
    sim.advance(3 * DAY)
    (failed,) = sim.pool.occurrences("Renew", state="failed")
    assert (failed.id, failed.tenant, failed.scheduled_for, failed.attempt, failed.reason) == (1, 7, day(1), 2, "error")
    assert failed.error.startswith("OSError: declined") and sim.pool.status()[0].failed == 1
    assert on_record(sim, "skipped") == [(2, 0, "declined")] and len(sim.pool.occurrences("Renew")) == 1


@pytest.mark.parametrize("misfire", [None, SkipMissed(), CatchUp(12)])
def test_retry_runs_the_failed_instant_with_its_key_and_no_later_one_early(start, engine, misfire):
    sim = start(job := Renew(failing=[1]), misfire=misfire)
    sim.advance(DAY)
    job.failing.clear()
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    assert (billed(engine), job.keys[0], sim.pool.status()[0].failed) == ([1], job.keys[1], 0)
    sim.advance(2 * DAY)
    assert billed(engine) == [1, 2, 3]


def test_a_retry_that_fails_again_leaves_one_record(start):
    sim = start(Renew(failing=[1]))
    sim.advance(DAY)
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    assert [each.attempt for each in sim.pool.occurrences("Renew", state="failed")] == [2]
    assert sim.pool.get("Renew", 1).scheduled_for == day(2)


def test_any_instant_of_a_skipped_stretch_can_be_run(start, engine):
    sim = start(misfire=SkipMissed())
    sim.outage(6 * DAY)
    sim.advance(HOUR)
    sim.pool.retry("Renew", 1, scheduled_for=day(3).astimezone(ZoneInfo("Asia/Tokyo")))
    sim.pool.retry("Renew", "1", scheduled_for=day(6))
    sim.advance(DAY)
    assert (billed(engine), on_record(sim, "skipped")) == ([3, 6, 7], [(1, 2, "misfire"), (4, 2, "misfire")])
    with pytest.raises(LookupError, match="no failed or skipped instant"):
        sim.pool.retry("Renew", 1, scheduled_for=day(3))
    with pytest.raises(ValueError, match="no such instant"):
        sim.pool.retry("Renew", 1, scheduled_for=day(1) + HOUR)


@pytest.mark.parametrize(("misfire", "count", "ran"), [(None, 0, [3]), (CatchUp(12), 2, [3, 1, 2])])
def test_retry_failed_covers_instants_only_under_a_misfire_policy(start, engine, misfire, count, ran):
    sim = start(job := Renew(failing=[1, 2]), misfire=misfire)
    sim.advance(3 * DAY)
    job.failing.clear()
    assert sim.pool.retry_failed("Renew") == count
    sim.advance(HOUR)
    assert (billed(engine), sim.pool.get("Renew", 1).scheduled_for) == (ran, day(4))


@pytest.mark.parametrize(("account", "state"), [(7, "cancelled"), (2, "done")])
def test_a_row_that_has_ended_runs_a_failed_instant_and_stays_ended(start, engine, account, state):
    sim = start(job := Renew(failing=[1]), account)
    sim.advance(2 * DAY)
    if state == "cancelled":
        sim.pool.cancel("Renew", 1)
    job.failing.clear()
    sim.pool.retry("Renew", 1, scheduled_for=day(1))
    sim.advance(3 * DAY)
    assert (billed(engine), sim.pool.get("Renew", 1).state) == ([2, 1], state)


def test_under_catch_up_a_failure_stays_until_it_is_dismissed_even_without_its_row(start, engine):
    sim = start(Renew(failing=[1], declining=[2]), misfire=CatchUp(3))
    sim.advance(33 * DAY)
    assert (on_record(sim, "failed"), on_record(sim, "skipped")) == ([(1, 0, "error")], [])
    with engine.begin() as connection:
        connection.execute(delete(Message))
    sim.pool.cancel("Renew", 1, scheduled_for=day(1))
    assert (on_record(sim, "cancelled"), sim.pool.status()[0].failed) == ([(1, 0, "error")], 0)


def test_otherwise_records_last_for_keep(start):
    sim = start(Renew(failing=[1, 3]), keep=2 * DAY)
    sim.advance(4 * DAY)
    assert on_record(sim, "failed") == [(3, 0, "error")]


def test_a_reschedule_puts_the_due_instant_that_it_drops_on_record(start, engine):
    sim = start()
    sim.outage(DAY)
    change_schedule(sim, engine, 48)
    sim.advance(DAY)
    assert (billed(engine), on_record(sim, "skipped")) == ([2], [(1, 1, "rescheduled")])


def set_hours(engine, hours):
    with engine.begin() as connection:
        connection.execute(update(Message).values(note=hours))


def change_schedule(sim, engine, hours):
    set_hours(engine, str(hours))
    sim.pool.reschedule("Renew", 1)


@pytest.mark.parametrize("owed_for", ["an outage", "a retry"])
def test_under_catch_up_a_reschedule_drops_no_instant_that_is_owed(start, engine, owed_for):
    sim = start(job := Renew(failing=[1]), misfire=CatchUp(12), failure=Retry(2, wait=4 * DAY))
    (sim.outage if owed_for == "an outage" else sim.advance)(4 * DAY)
    job.failing.clear()
    change_schedule(sim, engine, 48)
    sim.advance(2 * DAY)
    assert (billed(engine), on_record(sim, "skipped")) == ([1, 2, 4, 6], [])


def test_under_catch_up_a_reschedule_still_moves_an_instant_that_has_not_come(start, engine):
    change_schedule(sim := start(misfire=CatchUp(12)), engine, 48)
    sim.advance(2 * DAY)
    assert billed(engine) == [2]


def test_under_catch_up_a_reschedule_does_not_start_a_new_row_before_its_due_time(simulate, engine):
    sim = simulate(Renew().using(misfire=CatchUp(12)))
    add(engine, Message, job_due_at=day(3))
    change_schedule(sim, engine, 12)
    change_schedule(sim, engine, 48)
    sim.advance(4 * DAY)
    assert billed(engine) == [4]


@pytest.mark.parametrize("call", ["retry", "retry_failed", "reschedule"])
def test_a_new_row_whose_schedule_was_invalid_catches_up_once_that_is_mended(simulate, engine, call):
    sim = simulate(Renew().using(misfire=CatchUp(12)), raise_errors=False)
    add(engine, Message, note="often")
    sim.advance(2 * DAY + HOUR)
    set_hours(engine, "24")
    getattr(sim.pool, call)("Renew", *([] if call == "retry_failed" else [1]))
    sim.advance(DAY)
    assert billed(engine) == [1, 2, 3]


@pytest.mark.parametrize("tries_too_soon", [False, True])
@pytest.mark.parametrize("breaks_on", [0, 1])
def test_under_catch_up_a_row_that_failed_for_its_schedule_owes_all_since(simulate, engine, breaks_on, tries_too_soon):
    sim = simulate(Renew().using(misfire=CatchUp(12)), raise_errors=False)
    add(engine, Message)
    if breaks_on:
        sim.advance(DAY + HOUR)
    set_hours(engine, "often")
    sim.advance(day(4) + HOUR - sim.now)
    if tries_too_soon:
        sim.pool.reschedule("Renew", 1)
    change_schedule(sim, engine, 24)
    sim.pool.retry_failed("Renew")
    sim.advance(DAY)
    assert sorted(billed(engine)) == [1, 2, 3, 4, 5]


def test_a_row_that_has_failed_for_its_schedule_is_overdue(start, engine):
    sim = start(deadline=Deadline(HOUR))
    set_hours(engine, "often")
    sim.advance(2 * DAY)
    assert (sim.pool.get("Renew", 1).state, sim.pool.status()[0].overdue) == ("failed", 1)


def test_a_row_that_has_run_does_not_wait_the_delay_again_when_it_is_rescheduled(start, engine):
    sim = start(delay=2 * DAY)
    sim.advance(3 * DAY)
    sim.pool.reschedule("Renew", 1)
    sim.advance(DAY)
    assert billed(engine) == [3, 4]


def test_a_reschedule_repeats_nothing_that_a_worker_runs_meanwhile(simulate, engine):
    class Overtaken(Renew):
        misfire, calls_until_the_worker_runs = CatchUp(12), 0

        def recurrence(self, message):
            self.calls_until_the_worker_runs -= 1
            if not self.calls_until_the_worker_runs:
                sim.advance(MINUTE)
            return super().recurrence(message)

    sim = simulate(job := Overtaken())
    add(engine, Message, job_due_at=day(-2) - HOUR)
    job.calls_until_the_worker_runs = 2
    sim.pool.reschedule(job, 1)
    sim.advance(MINUTE)
    assert billed(engine) == [-2, -1, 0]


def test_a_retry_that_a_deleted_row_never_ran_rewinds_no_later_row_with_its_id(start, engine):
    sim = start(job := Renew(failing=[1, 5]), misfire=CatchUp(12))
    sim.advance(DAY)
    sim.pool.retry("Renew", 1)
    with engine.begin() as connection:
        connection.execute(delete(Message))
    sim.advance(2 * DAY)
    add(engine, Message, id=1)
    sim.advance(2 * DAY)
    job.failing.clear()
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    assert (billed(engine), on_record(sim, "failed")) == ([4, 5], [(1, 0, "error")])


def test_a_row_whose_skipped_last_instant_is_retried_is_done(start, engine):
    sim = start(account=2, misfire=SkipMissed())
    sim.advance(DAY)
    sim.outage(2 * DAY)
    sim.advance(HOUR)
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    assert (billed(engine), sim.pool.get("Renew", 1).state) == ([1, 2], "done")


@pytest.mark.parametrize("misfire", [None, CatchUp(12)])
@pytest.mark.parametrize("how", [{}, {"failing": [1]}, {"declining": [1]}])
@pytest.mark.parametrize("then", ["reschedule", "a denser schedule", "an earlier time", "a mended schedule"])
def test_an_instant_that_has_run_early_does_not_come_again(start, engine, misfire, how, then):
    sim = start(job := Renew(**how), misfire=misfire)
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    for each in (job.failing, job.declining, job.hours):
        each.clear()
    if then == "a mended schedule":
        change_schedule(sim, engine, "often")
        set_hours(engine, "24")
        sim.pool.retry("Renew", 1, scheduled_for=sim.pool.get("Renew", 1).scheduled_for)
    elif then == "an earlier time":
        sim.pool.reschedule("Renew", 1, at=START + 12 * HOUR)
    else:
        change_schedule(sim, engine, 12 if then == "a denser schedule" else 24)
    sim.advance(2 * DAY)
    hours = {"a denser schedule": [12, 36, 48], "an earlier time": [12, 48]}.get(then, [48])
    assert job.hours == hours
    assert sim.pool.occurrences("Renew", state="done") == []


def test_an_instant_that_has_run_early_is_in_no_skipped_stretch(start, engine):
    sim = start(misfire=SkipMissed())
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    change_schedule(sim, engine, 12)
    sim.outage(DAY + 12 * HOUR)
    sim.advance(HOUR)
    assert on_record(sim, "skipped") == [(0, 2, "misfire")]
    with pytest.raises(ValueError, match="no such instant"):
        sim.pool.retry("Renew", 1, scheduled_for=day(1))
    sim.pool.retry("Renew", 1, scheduled_for=day(1) + 12 * HOUR)


class BreaksItsSchedule(Renew):
    def perform(self, message, run):
        super().perform(message, run)
        if run.scheduled_for == day(2):
            message.note = "often"


@pytest.mark.parametrize("call", ["retry", "retry_failed", "reschedule"])
@pytest.mark.parametrize("misfire", [None, CatchUp(12)])
def test_an_instant_that_has_broken_its_rows_schedule_is_not_run_again(start, engine, call, misfire):
    sim = start(BreaksItsSchedule(), misfire=misfire, delay=DAY + HOUR, deadline=Deadline(HOUR))
    sim.advance(4 * DAY)
    row = sim.pool.get("Renew", 1)
    assert (row.state, "often" in row.error, sim.pool.status()[0].overdue) == ("failed", True, 1)
    assert [each[0] for each in on_record(sim, "failed")] == [2]
    set_hours(engine, "24")
    getattr(sim.pool, call)("Renew", *([] if call == "retry_failed" else [1]))
    sim.advance(day(6) + HOUR - sim.now)
    ran, skipped = ([2, 3, 4, 5, 6], []) if misfire else ([2, 5, 6], [(3, 2)])
    assert (billed(engine), [each[:2] for each in on_record(sim, "skipped")]) == (ran, skipped)
    assert on_record(sim, "failed") == []


def test_a_row_whose_broken_schedule_is_mended_by_ending_it_is_done(start, engine):
    class MayEnd(BreaksItsSchedule):
        def recurrence(self, message):
            return None if message.note == "0" else super().recurrence(message)

    sim = start(MayEnd(), misfire=CatchUp(12))
    sim.advance(3 * DAY)
    set_hours(engine, "0")
    sim.pool.retry("Renew", 1)
    sim.advance(2 * DAY)
    assert (billed(engine), sim.pool.get("Renew", 1).state) == ([1, 2], "done")
    with pytest.raises(ValueError, match="is already past"):
        sim.pool.reschedule("Renew", 1, at=day(1))


def test_a_row_with_an_invalid_schedule_keeps_the_instants_that_it_owes_through_a_reschedule(start, engine):
    sim = start(misfire=RunLatest())
    sim.outage(3 * DAY)
    for _ in ("while it is pending", "once it has failed"):
        change_schedule(sim, engine, "often")
        sim.advance(HOUR)
    change_schedule(sim, engine, 24)
    assert (on_record(sim, "failed"), on_record(sim, "skipped")) == ([(1, 0, "error")], [(2, 2, "rescheduled")])


def test_a_row_that_failed_with_no_instant_has_those_that_it_is_moved_over_on_record(start, engine):
    sim = start(misfire=CatchUp(12))
    change_schedule(sim, engine, "often")
    sim.advance(3 * DAY)
    set_hours(engine, "24")
    sim.pool.reschedule("Renew", 1, at=day(4))
    assert on_record(sim, "skipped") == [(1, 3, "rescheduled")]


@pytest.mark.parametrize("call", ["retry", "retry_failed"])
def test_a_row_with_no_instant_that_starts_as_new_has_those_that_it_never_had_on_record(start, engine, call):
    sim = start()
    change_schedule(sim, engine, "often")
    sim.advance(3 * DAY)
    set_hours(engine, "24")
    getattr(sim.pool, call)("Renew", *([] if call == "retry_failed" else [1]))
    sim.advance(DAY)
    assert (billed(engine), on_record(sim, "skipped")) == ([4], [(1, 3, "rescheduled")])


@pytest.mark.parametrize("way", ["moved", "cancelled and rescheduled", "retried too soon"])
def test_a_time_that_a_row_leaves_behind_with_an_invalid_schedule_is_on_record_and_can_be_run(start, engine, way):
    sim = start()
    if way == "retried too soon":
        change_schedule(sim, engine, "often")
    sim.outage(3 * DAY)
    set_hours(engine, "often")
    if way == "moved":
        sim.pool.reschedule("Renew", 1, at=day(4))
    elif way == "retried too soon":
        sim.pool.retry("Renew", 1)
    else:
        sim.pool.cancel("Renew", 1)
        sim.pool.reschedule("Renew", 1)
    (uncounted,) = (each for each in sim.pool.occurrences("Renew", state="skipped") if not each.missed)
    assert uncounted.scheduled_for < day(2) < day(3) < uncounted.missed_until and "invalid" in uncounted.error
    with pytest.raises(ValueError, match="schedule is invalid"):
        sim.pool.retry("Renew", 1, scheduled_for=day(2))
    set_hours(engine, "24")
    with pytest.raises(ValueError, match="no such instant"):
        sim.pool.retry("Renew", 1, scheduled_for=uncounted.scheduled_for)
    for number in (2, 3):
        sim.pool.retry("Renew", 1, scheduled_for=day(number))
        sim.advance(MINUTE)
    with pytest.raises(LookupError, match="no failed or skipped instant"):
        sim.pool.retry("Renew", 1, scheduled_for=day(2))
    assert billed(engine) == [2, 3]
    sim.pool.cancel("Renew", 1, scheduled_for=uncounted.scheduled_for)
    assert [each.scheduled_for for each in sim.pool.occurrences("Renew", state="cancelled") if each.reason] == [
        uncounted.scheduled_for
    ]


def test_what_a_row_with_no_instant_still_owes_after_a_reschedule_is_not_on_record_as_well(simulate, engine):
    sim = simulate(Renew().using(misfire=CatchUp(12)), raise_errors=False)
    add(engine, Message, note="often")
    sim.outage(3 * DAY + HOUR)
    sim.pool.reschedule("Renew", 1)
    set_hours(engine, "24")
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    assert (billed(engine), on_record(sim, "skipped")) == ([1, 2, 3], [])


def test_a_schedule_that_raises_when_it_is_used_does_not_keep_other_rows_from_being_retried(simulate, engine):
    class Lazy(Renew):
        def recurrence(self, message):
            return Daily("00:00", tz="UTC").only(lambda instant, note=message.note: int(note) > 0)

    sim = simulate(Lazy(), raise_errors=False)
    for _ in range(2):
        add(engine, Message, note="often")
    sim.advance(2 * DAY + HOUR)
    with engine.begin() as connection:
        connection.execute(update(Message).where(Message.id == 2).values(note="24"))
    assert sim.pool.retry_failed("Lazy") == 2
    assert sorted((each.id, each.missed) for each in sim.pool.occurrences("Lazy", state="skipped")) == [(1, 0), (2, 2)]


def test_a_new_row_runs_the_instant_that_a_deleted_one_with_its_id_ran_early(start, engine):
    sim = start()
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    with sim.session() as session:
        session.execute(delete(Message))
        session.add(Message(id=1))
        session.commit()
    sim.advance(DAY)
    assert billed(engine) == [1, 1]


def test_a_row_that_had_ended_and_is_cancelled_during_a_retry_does_not_run_its_last_instant_again(start, engine):
    sim = start(job := Renew(failing=[1]), account=2, misfire=CatchUp(12))
    sim.advance(3 * DAY)
    job.failing.clear()
    sim.pool.retry("Renew", 1, scheduled_for=day(1))
    sim.pool.cancel("Renew", 1)
    for _ in ("the failed instant", "the last one"):
        sim.pool.retry("Renew", 1)
        sim.advance(DAY)
    assert (billed(engine), sim.pool.get("Renew", 1).state) == ([2, 1], "done")


@pytest.mark.parametrize("is_dismissed", [False, True])
@pytest.mark.parametrize("call", ["retry", "reschedule"])
def test_a_row_that_is_cancelled_during_a_retry_keeps_its_place_however_long(start, engine, call, is_dismissed):
    sim = start(job := Renew(failing=[1]), misfire=RunLatest())
    sim.advance(3 * DAY)
    job.failing.clear()
    sim.pool.retry("Renew", 1)
    sim.pool.cancel("Renew", 1)
    if is_dismissed:
        sim.pool.cancel("Renew", 1, scheduled_for=day(1))
    sim.advance(40 * DAY)
    getattr(sim.pool, call)("Renew", 1)
    sim.advance(DAY)
    # The failure's record has expired, so a retry runs the instant that the row was waiting for.
    ran, skipped = ([2, 3, 4, 43, 44], [(5, 38)]) if call == "retry" else ([2, 3, 44], [])
    assert (billed(engine), [each[:2] for each in on_record(sim, "skipped")]) == (ran, skipped)
    assert [on_record(sim, state) for state in ("failed", "cancelled")] == [[], []]


def test_retry_takes_up_a_cancelled_row_with_its_failed_instant_and_no_later_one_early(start, engine):
    sim = start(job := Renew(failing=[1]))
    sim.advance(DAY)
    job.failing.clear()
    sim.pool.cancel("Renew", 1)
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    assert billed(engine) == [1]
    sim.advance(DAY)
    assert billed(engine) == [1, 2]


def test_under_a_misfire_policy_a_row_cannot_be_moved_back_over_instants_that_it_has_had(start, engine):
    sim = start(misfire=CatchUp(12))
    sim.pool.reschedule("Renew", 1, at=day(-1))
    sim.advance(2 * DAY)
    sim.pool.retry("Renew", 1)
    sim.advance(HOUR)
    for at in (day(1) - HOUR, day(2), day(2) + MINUTE, day(3)):
        with pytest.raises(ValueError, match="is already past"):
            sim.pool.reschedule("Renew", 1, at=at)
    sim.pool.reschedule("Renew", 1, at=sim.now - MINUTE / 2)
    sim.advance(2 * DAY)
    assert billed(engine) == [-1, 0, 1, 2, 3, 2, 4]


def test_an_instant_that_a_deleted_row_was_to_run_again_can_be_dismissed(start, engine):
    sim = start(Renew(failing=[1]), misfire=CatchUp(12))
    sim.advance(DAY)
    sim.pool.retry("Renew", 1)
    with engine.begin() as connection:
        connection.execute(delete(Message))
    sim.pool.cancel("Renew", 1, scheduled_for=day(1))
    assert on_record(sim, "cancelled") == [(1, 0, "error")]


def test_a_row_that_has_no_recoveries_goes_on_to_its_next_instants_after_a_crash(start, engine):
    sim = start(recoveries=0)
    sim.crash_next("before")
    sim.advance(3 * DAY)
    assert (billed(engine), on_record(sim, "failed")) == ([2, 3], [(1, 0, "worker_lost")])


def test_skipped_instants_are_events(make_pool, engine):
    add(engine, Message, job_due_at=START - 3650 * DAY, job_scheduled_for=START - 3650 * DAY)
    make_pool(Renew(), on_event=(events := []).append).drain()
    assert [(each.state, each.reason, each.id) for each in events] == [("done", None, 1), ("skipped", "misfire", 1)]


def test_so_is_a_failed_instant_and_it_is_logged(make_pool, engine, caplog):
    instant = datetime.now(UTC)
    add(engine, Message, job_due_at=instant, job_scheduled_for=instant)
    make_pool(Renew(failing=[(instant - START).days]), on_event=(events := []).append).drain()
    assert [(each.state, each.id, each.scheduled_for) for each in events[:1]] == [("failed", 1, instant)]
    assert f"Renew 1, attempt 1: failed (error): OSError: declined (for {instant.isoformat()})" in caplog.text


def test_misfire_needs_a_recurrence(make_pool):
    with pytest.raises(PolicyError, match="but no recurrence"):
        make_pool(Each().using(misfire=CatchUp(3)))


def test_schedules_show_their_zone():
    zone = "Asia/Tokyo"
    made = [
        Daily("07:00", tz=zone).jitter(MINUTE) | Every(HOUR),
        Weekly("mon", at="07:00", tz=zone).on_business_days(),
        Monthly(1, at="07:00", tz=zone),
        Cron("0 7 * * *", tz=zone),
        RRule("FREQ=DAILY", start=datetime(2030, 1, 1), tz=zone),
    ]
    assert ({each.tz for each in made}, Every(HOUR).tz) == ({ZoneInfo(zone)}, None)


def test_a_subclass_may_set_its_own_tz():
    class Office(Daily):
        def __init__(self):
            super().__init__("09:00", tz=UTC)
            self.tz = "ours"

    assert Office().tz == "ours"


def test_cancelling_a_retry_keeps_the_failure_that_the_row_had_ended_with(start):
    sim = start(Renew(failing=[1, 2]), account=2, misfire=CatchUp(12), keep=5 * DAY)
    sim.advance(3 * DAY)
    sim.pool.retry("Renew", 1, scheduled_for=day(1))
    sim.pool.cancel("Renew", 1)
    sim.advance(10 * DAY)
    assert sorted(each[0] for each in on_record(sim, "failed")) == [1, 2]


@pytest.mark.parametrize("again", [{}, {"scheduled_for": day(2)}])
def test_a_last_instant_whose_retry_was_cancelled_runs_once_however_often_it_is_retried(start, engine, again):
    sim = start(account=2, misfire=SkipMissed())
    sim.advance(DAY)
    sim.outage(2 * DAY)
    sim.advance(HOUR)
    sim.pool.retry("Renew", 1)
    sim.pool.cancel("Renew", 1)
    for arguments in (again, {}):
        sim.pool.retry("Renew", 1, **arguments)
        sim.advance(HOUR)
    assert (billed(engine), on_record(sim, "skipped")) == ([1, 2], [])


def test_a_row_that_has_ended_by_skipping_cannot_be_moved_back_to_those_instants(start):
    sim = start(account=2, misfire=SkipMissed())
    sim.outage(3 * DAY)
    sim.advance(HOUR)
    for each in (1, 2):
        with pytest.raises(ValueError, match="is already past"):
            sim.pool.reschedule("Renew", 1, at=day(each))


@pytest.mark.parametrize("before", ["its first run", "a crash is over", "its schedule is mended"])
def test_reschedule_does_not_begin_a_rows_delay_again(start, engine, before):
    sim = start(misfire=RunLatest(), delay=7 * DAY + HOUR, recoveries=0)
    sim.advance((6 if before == "its first run" else 7) * DAY + 12 * HOUR)
    if before == "a crash is over":
        sim.crash_next("before")
        sim.advance(DAY)
    elif before == "its schedule is mended":
        change_schedule(sim, engine, "often")
    change_schedule(sim, engine, 24)
    sim.advance(day(10) - sim.now)
    assert billed(engine) == ([9, 10] if before == "a crash is over" else [8, 9, 10])


def test_the_instants_after_a_failed_last_run_are_on_record_once_however_often_it_is_retried(start):
    sim = start(Renew(failing=[1]), account=2)
    sim.outage(3 * DAY)
    for _ in range(2):
        sim.advance(HOUR)
        sim.pool.retry_failed("Renew")
    assert on_record(sim, "skipped") == [(2, 1, "misfire")]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_batch_that_times_out_costs_the_rows_that_were_left_out_of_it_nothing(make_pool, engine, isolation):
    now = datetime.now(UTC)
    for note, instant in {"missed": now - 6 * HOUR, "declined": now, "on time": now}.items():
        add(engine, Task, note=note, job_due_at=instant, job_scheduled_for=instant)
    (pool := make_pool(job := HangsBesideAMissedRow().using(isolation=isolation))).drain()
    assert effects(engine) == ["on time"]
    assert {each.id: each.reason for each in pool.occurrences(job, state="skipped")} == {1: "misfire", 2: "declined"}
    assert "timeout" not in [each.reason for id in (1, 2) for each in pool.get(job, id).attempts]
