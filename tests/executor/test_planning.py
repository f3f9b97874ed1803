"""Schedules become ledger rows, on a virtual clock and a real database."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from deadpool import AfterEach, AtMost, CatchUp, Cron, Daily, Every, Job, Once, Retry, RunLatest, Schedule, SkipMissed
from tests.support.waiting import DAY, HOUR, MINUTE, START, seconds


class Noting(Job):
    def __init__(self, lasts=0):
        self.lasts, self.instants, self.began = lasts, [], []

    def perform(self, run):
        self.instants.append(run.scheduled_for)
        self.began.append(run.now() - START)
        run.sleep(self.lasts)


def ledger(sim, job="Noting"):
    return [(row.scheduled_for - START, row.reason or row.state) for row in sim.pool.occurrences(job, limit=1000)[::-1]]


def test_scheduled_for_is_in_the_schedules_zone(simulate):
    sim = simulate(job := Noting().using(repeat=Daily("07:00", tz="Pacific/Auckland")))
    sim.advance(DAY)
    assert [(at.isoformat(), at.tzinfo) for at in job.instants] == [
        ("2030-01-08T07:00:00+13:00", ZoneInfo("Pacific/Auckland"))
    ]
    assert sim.pool.occurrences()[0].scheduled_for.isoformat() == "2030-01-08T07:00:00+13:00"
    assert sim.pool.status()[0].next_at == job.instants[0] + DAY


def test_a_weekly_job_whose_worker_restarts_daily_runs_on_days_7_14_and_21(simulate):
    sim = simulate(job := Noting().using(repeat=Every(7 * DAY), delay=7 * DAY))
    for _ in range(22):
        sim.advance(DAY - MINUTE)
        sim.outage(MINUTE)
    assert job.began == [7 * DAY, 14 * DAY, 21 * DAY]


@pytest.mark.parametrize(
    ("repeat", "delay", "minutes"),
    [
        (Every(HOUR), 10 * MINUTE, [10, 70, 130]),
        (Every(HOUR), timedelta(0), [0, 60, 120]),
        (Cron("0 * * * *", tz="UTC"), 70 * MINUTE, [70, 120]),
        (AfterEach(HOUR), None, [0, 65, 130]),
        (AfterEach(HOUR), 30 * MINUTE, [30, 95]),
        (Once(START + HOUR), None, [60]),
        (Once(START - HOUR), None, []),
    ],
)
def test_delay_gives_the_first_run_and_repeat_the_rest(simulate, repeat, delay, minutes):
    sim = simulate(job := Noting(lasts=300).using(repeat=repeat, delay=delay))
    sim.advance(150 * MINUTE)
    assert job.began == [each * MINUTE for each in minutes]


def test_a_submitted_job_waits_its_delay_unless_at_is_given(simulate):
    sim = simulate(job := Noting().using(delay=HOUR))
    sim.pool.submit(job), sim.pool.submit(job, at=START + MINUTE), sim.pool.trigger(job)
    sim.advance(DAY)
    assert job.began == [timedelta(0), MINUTE, HOUR]


@pytest.mark.parametrize(("misfire", "caught_up"), [(SkipMissed(), 0), (RunLatest(), 1), (CatchUp(5), 5)])
def test_a_per_second_job_down_for_a_day_yields_one_skipped_row(simulate, caplog, misfire, caught_up):
    sim = simulate(job := Noting().using(repeat=Every(seconds(1)), misfire=misfire))
    sim.outage(DAY)
    sim.advance(timedelta(0))
    ran = 61 + caught_up  # Those within the grace period are merely late.
    (skipped,) = sim.pool.occurrences(state="skipped")
    assert job.instants == [START + DAY - seconds(n) for n in reversed(range(ran))]
    assert (skipped.reason, skipped.missed, skipped.error) == ("misfire", 86_400 - ran, None)
    assert (skipped.scheduled_for, skipped.missed_until) == (START + seconds(1), job.instants[0] - seconds(1))
    assert [record.levelname for record in caplog.records if "misfire" in record.getMessage()] == ["WARNING"]


def test_a_count_that_is_too_long_to_make_says_at_least(simulate):
    sim = simulate(Noting().using(repeat=Cron("* * * * *", tz="UTC")))
    sim.outage(365 * DAY)
    sim.advance(timedelta(0))
    assert "at least 100,000" in sim.pool.occurrences(state="skipped")[0].error


def test_a_restart_across_the_due_instant_still_runs_it(simulate):
    sim = simulate(Noting().using(repeat=Daily("03:00", tz="UTC")))
    sim.outage(5 * HOUR)
    sim.advance(timedelta(0))
    assert ledger(sim) == [(3 * HOUR, "done")]


@pytest.mark.parametrize(
    ("limit", "began", "overlaps"),
    [
        (AtMost(1), [1, 4], 4),
        (AtMost(2), [1, 2, 4, 5], 2),
        (AtMost(1, wait=True), [1, 3.5, 6], 0),
        (None, range(1, 7), 0),
    ],
)
def test_a_job_that_outruns_its_schedule(simulate, limit, began, overlaps):
    sim = simulate(job := Noting(lasts=150).using(repeat=Every(MINUTE), concurrency=limit))
    sim.advance(6 * MINUTE)
    assert job.began == [each * MINUTE for each in began]
    assert [outcome for _, outcome in ledger(sim)].count("overlap") == overlaps and len(ledger(sim)) == 6


def test_jobs_that_name_one_key_share_the_limit(simulate):
    first = Noting(lasts=10).using(repeat=Every(HOUR), concurrency=AtMost(1, key="bank"))
    waiter = Noting().using(
        name="waiter", repeat=Every(HOUR, START + seconds(1)), concurrency=AtMost(1, "bank", wait=True)
    )
    sim = simulate(first, first.using(name="second"), waiter)
    sim.advance(HOUR + MINUTE)
    assert sorted(ledger(sim) + ledger(sim, "second")) == [(HOUR, "done"), (HOUR, "overlap")]
    assert waiter.began[-1] == HOUR + seconds(10)


def test_a_schedule_that_raises_or_goes_backwards_affects_its_own_job_only(simulate):
    class Broken(Schedule):
        def next_after(self, instant):
            return START + HOUR

    sim = simulate(Noting().using(name="broken", repeat=Broken()), fine := Noting().using(repeat=Every(HOUR)))
    sim.advance(3 * HOUR)
    assert len(fine.instants) == 3 and "planning broken fails" in str(sim.pool.health().problems)


def test_instants_that_pass_during_a_pause_are_recorded_and_not_run(simulate):
    sim = simulate(job := Noting().using(repeat=Every(HOUR)))
    sim.advance(HOUR)
    sim.pool.pause(job)
    submitted = sim.pool.submit(job)
    sim.advance(3 * HOUR + seconds(1))
    assert (sim.pool.get(job, submitted).state, sim.pool.status()[0].paused) == ("pending", True)
    sim.pool.resume(job)
    sim.advance(HOUR)
    assert ledger(sim) == [(HOUR, "done"), (HOUR, "done"), (2 * HOUR, "paused"), (5 * HOUR, "done")]
    assert sim.pool.occurrences(state="skipped")[0].missed == 3


def test_the_wait_between_retries_is_stored_and_survives_a_restart(simulate):
    class Failing(Noting):
        failure = Retry(3, wait=HOUR)

        def perform(self, run):
            super().perform(run)
            raise OSError

    sim = simulate(job := Failing(), raise_errors=False)
    sim.pool.submit(job)
    sim.advance(MINUTE), sim.outage(MINUTE), sim.advance(DAY)
    assert job.began == [timedelta(0), HOUR, 2 * HOUR]


# Deploys. Each simulation is a worker of its own on the one database.


def at(hour, minute=0, day=7):
    return datetime(2030, 1, day, hour, minute, tzinfo=UTC)


def test_a_job_moved_from_1330_to_1600_at_1220_next_runs_at_1600_today(simulate):
    simulate(Noting().using(repeat=Daily("13:30", tz="UTC")), start=at(12, day=6)).advance(DAY)
    new = simulate(job := Noting().using(repeat=Daily("16:00", tz="UTC")), start=at(12, 20))
    new.advance(DAY)
    assert job.instants == [at(16)]


def test_a_changed_schedule_never_applies_to_the_past(simulate):
    simulate(Noting().using(repeat=Daily("23:00", tz="UTC"))).advance(HOUR)
    new = simulate(job := Noting().using(repeat=Every(HOUR), misfire=CatchUp(100)), start=at(12, 20))
    new.advance(HOUR)
    assert job.instants == [at(13)] and len(new.pool.occurrences()) == 1


@pytest.mark.parametrize(
    ("times", "ran"), [(("07:00", "01:00"), [at(7)]), (("07:00", "07:01"), [at(7)]), (("06:00",), [])]
)
def test_an_instant_that_passes_during_a_deploy_runs_if_both_schedules_have_it(simulate, times, ran):
    simulate(Noting().using(repeat=Daily("07:00", tz="UTC"))).advance(HOUR)
    new = simulate(job := Noting().using(repeat=Daily(*times, tz="UTC")), start=at(7) + seconds(20))
    new.advance(seconds(30))
    assert job.instants == ran


def test_a_schedule_that_is_respelt_during_an_outage_loses_no_instant(simulate):
    simulate(Noting().using(repeat=Daily("07:00", tz="UTC"))).advance(HOUR)
    job = Noting().using(repeat=Cron("0 7 * * *", tz="UTC"), misfire=CatchUp(10))
    simulate(job, start=START + 3 * DAY).advance(MINUTE)
    assert job.instants == [at(7), at(7) + DAY, at(7) + 2 * DAY]


def test_a_changed_lambda_is_noticed(simulate):
    simulate(Noting().using(repeat=Every(HOUR).only(lambda t: t.hour == 20))).advance(HOUR)
    new = simulate(job := Noting().using(repeat=Every(HOUR).only(lambda t: t.hour == 5)), start=at(2))
    new.advance(DAY)
    assert job.instants == [at(5)]


def test_the_newest_workers_schedule_wins_also_in_a_rollback(simulate):
    def side_by_side(minutes, *sims):
        for _ in range(minutes * 3):
            for sim in sims:
                sim.advance(seconds(20))

    def worker(every, start):
        return simulate(Noting().using(repeat=Every(every * MINUTE)), start=START + seconds(start))

    old = worker(2, 0)
    side_by_side(5, old)
    new = worker(3, 301)
    side_by_side(8, old, new)
    rolled_back = worker(2, 782)
    side_by_side(6, old, new, rolled_back)
    assert ledger(old) == [(each * MINUTE, "done") for each in (2, 4, 6, 9, 12, 14, 16, 18)]


def test_an_old_worker_takes_its_schedule_back_when_the_new_one_has_gone(simulate):
    old = simulate(job := Noting().using(repeat=Every(HOUR)))
    simulate(Noting().using(repeat=Every(DAY)), start=START + seconds(1))
    old.advance(seconds(30)), old.advance(5 * MINUTE), old.advance(2 * HOUR)
    assert job.began == [HOUR, 2 * HOUR]


def test_a_removed_schedule_stops(simulate):
    simulate(Noting().using(repeat=Every(HOUR)))
    new = simulate(job := Noting(), start=START + MINUTE)
    new.advance(DAY)
    assert (job.began, new.pool.status()[0].next_at) == ([], None)


def test_a_removed_jobs_rows_are_left_alone(simulate):
    old = simulate(Noting(), Noting().using(name="removed"))
    id = old.pool.submit("removed")
    simulate(job := Noting(), start=START + MINUTE).advance(DAY)
    assert (job.began, old.pool.get("removed", id).state) == ([], "pending")


def test_a_clock_that_steps_back_repeats_nothing(simulate):
    simulate(Noting().using(repeat=Every(HOUR))).advance(3 * HOUR)
    stepped_back = simulate(Noting().using(repeat=Every(HOUR)), start=START + MINUTE)
    stepped_back.advance(4 * HOUR)
    assert ledger(stepped_back) == [(n * HOUR, "done") for n in (1, 2, 3, 4)]


def test_a_long_recovered_run_does_not_hold_up_other_recovered_rows(simulate):
    long, short = Noting(lasts=3000), Noting().using(name="short", repeat=AfterEach(MINUTE), delay=seconds(1))
    sim = simulate(long, short)
    sim.pool.submit(long)
    sim.advance(timedelta(0))
    sim.crash_next("before")
    sim.advance(10 * MINUTE)
    assert len(long.began) == 2 and len(short.began) > 5
