"""The kit, used as an application would use it."""

import asyncio
import subprocess
import sys

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from deadpool import AtMost, CatchUp, Daily, Deadpool, Every, IntentJob, Job, JobCancelled, Retry, RunLatest, SkipMissed
from deadpool.testing import Simulation, faults, make_run
from tests.support.app import Base, Effect, Task
from tests.support.waiting import DAY, HOUR, MINUTE, START, seconds


class Charge(IntentJob[Task]):
    recoveries = 10

    def __init__(self, safe):
        self.safe, self.charges = safe, {}

    def perform(self, task, run):
        self.charges[run.key if self.safe else len(self.charges)] = task.id
        run.session.add(Effect(what="receipt"))


def charges_and_receipts(history, safe):
    with Simulation([job := Charge(safe)], start=START) as sim:
        with sim.session() as session, session.begin():
            session.add(Task())
        sim.play(history)
        return len(job.charges), sim.session().query(Effect).count()


def test_a_job_that_charges_twice_after_a_crash_is_caught_and_the_history_shrunk():
    smallest = find(faults(), lambda history: charges_and_receipts(history, safe=False)[0] > 1)
    assert repr(smallest) == "[crash_next('after')]"


@settings(max_examples=25)
@given(faults())
def test_a_job_that_uses_its_key_charges_once_whatever_goes_wrong(history):
    assert charges_and_receipts(history, safe=True) == (1, 1)


class Calling(Job):
    def __init__(self, work):
        self.work = work

    def perform(self, run):
        self.work(run)


@pytest.mark.parametrize(("when", "attempts"), [("before", [2]), ("after", [1, 2])])
def test_a_crash_is_recovered_after_the_lease_and_spends_no_retry(when, attempts):
    seen = []

    def work(run):
        seen.append(run.attempt)
        if run.attempt == 2:
            raise OSError

    with Simulation([Calling(work).using(failure=Retry(2, wait=seconds(0)))], start=START) as sim:
        id = sim.pool.submit(Calling)
        sim.crash_next(when=when)
        sim.advance(MINUTE)
        assert sim.pool.get(Calling, id).state == "running"
        sim.advance(MINUTE)
        assert (seen, sim.pool.get(Calling, id).state) == ([*attempts, 3], "done")


def test_sleep_spends_virtual_time_and_the_watchdog_keeps_it():
    with Simulation([Calling(lambda run: run.sleep(7200))], start=START, raise_errors=False) as sim:
        id = sim.pool.submit(Calling)
        sim.advance(DAY)
        row = sim.pool.get(Calling, id)
        assert (row.reason, row.finished_at, sim.now) == ("timeout", START + HOUR, START + DAY)


def test_a_final_error_and_any_assertion_reach_the_test():
    def fail(run):
        assert run.payload != "assert", "in the job"
        raise KeyError(run.attempt)

    with Simulation([Calling(fail).using(failure=Retry(2, wait=HOUR))], start=START) as sim:
        sim.pool.submit(Calling)
        sim.advance(MINUTE)
        with pytest.raises(KeyError, match="2"):
            sim.advance(DAY)
        sim.pool.submit(Calling, "assert")
        with pytest.raises(AssertionError, match="in the job"):
            sim.advance(MINUTE)


def test_async_and_isolated_jobs_run_in_place_with_no_threads():
    class Async(Job):
        repeat, isolation = Daily("07:00", tz="UTC"), "process"

        async def perform(self, run):
            run.async_session.add(Effect(what=str(run.now())))

    with Simulation([Async()], start=START, metadata=Base.metadata) as sim:
        sim.advance(DAY)
        assert [each.what for each in sim.session().query(Effect)] == ["2030-01-07 07:00:00+00:00"]


def test_an_async_job_under_an_async_test_is_refused_with_the_fix():
    class Async(Job):
        async def perform(self, run):
            pass

    async def test():
        Simulation([Async()], start=START)

    with pytest.raises(RuntimeError, match="make the test a plain def"):
        asyncio.run(test())


def test_the_applications_own_pool_submits_to_the_simulation_through_its_sessions(tmp_path):
    def chain(run):
        if run.payload is None:
            application.submit(Calling, "chained", session=run.session)

    application = Deadpool(f"sqlite:///{tmp_path}/production.db", [job := Calling(chain)])
    with Simulation([job], start=START) as sim:
        with sim.session() as session, session.begin():
            application.submit(Calling, session=session)
        sim.advance(HOUR)
        assert [(row.state, row.scheduled_for) for row in sim.pool.occurrences()] == [("done", START)] * 2
    assert list(tmp_path.iterdir()) == []


def test_a_session_left_writing_is_named_as_the_cause():
    with Simulation([Calling(print)], start=START, metadata=Base.metadata) as sim:
        sim.pool.submit(Calling)
        (session := sim.session()).add(Effect(what="open"))
        session.flush()
        with pytest.raises(RuntimeError, match="commit or close your session"):
            sim.advance(HOUR)


def test_make_run_serves_perform_directly():
    run = make_run(scheduled_for=START, payload=(1, 2))
    run.sleep(5), run.checkpoint({"page": 2})
    assert (run.now(), run.payload, run.state, run.key) == (
        START + seconds(5),
        [1, 2],
        {"page": 2},
        make_run(scheduled_for=START).key,
    )


def test_make_run_refuses_a_naive_time():
    with pytest.raises(ValueError, match=r"scheduled_for .* no time zone"):
        make_run(scheduled_for=START.replace(tzinfo=None))


def test_make_run_can_make_a_cancelled_run():
    with pytest.raises(JobCancelled):
        make_run(cancelled=True).check()


def test_a_run_made_with_no_session_says_how_to_give_one():
    with pytest.raises(RuntimeError, match=r"make_run\(session="):
        make_run().session  # noqa: B018


def test_importing_deadpool_imports_no_test_tool_and_starts_no_thread():
    check = "import sys, threading, deadpool; assert threading.active_count() == 1\n"
    check += "assert not {'hypothesis', 'pytest'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


class Ledger(RuleBasedStateMachine):
    """Whatever happens, each instant is run or counted as missed exactly once, and the limit holds."""

    sim = None

    @precondition(lambda self: self.sim is None)
    @rule(
        misfire=st.sampled_from([RunLatest(), SkipMissed(), CatchUp(3)]),
        limit=st.builds(AtMost, st.integers(1, 2), wait=st.booleans()),
        lasts=st.sampled_from([0, 100, 700]),
    )
    def deploy(self, misfire, limit, lasts):
        self.limit, self.lasts, self.running, self.submitted, self.failing = limit, lasts, 0, [], False
        job = Calling(self.work).using(repeat=Every(5 * MINUTE), misfire=misfire, concurrency=limit)
        self.sim = Simulation([job], start=START, metadata=Base.metadata, raise_errors=False)
        self.most_running = 0

    def work(self, run):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            run.sleep(self.lasts)
        finally:
            self.running -= 1
        run.session.add(Effect(what=str(run.id)))
        if self.failing:
            raise OSError

    @precondition(lambda self: self.sim)
    @rule()
    def submit(self):
        self.submitted.append(self.sim.pool.submit(Calling))

    @precondition(lambda self: self.sim)
    @rule(span=st.integers(0, 1500), failing=st.booleans())
    def advance(self, span, failing):
        self.failing = failing
        self.sim.advance(seconds(span))

    @precondition(lambda self: self.sim)
    @rule(span=st.integers(0, 5000))
    def outage(self, span):
        self.sim.outage(seconds(span))
        self.sim.advance(seconds(0))

    @precondition(lambda self: self.sim)
    @rule(when=st.sampled_from(["before", "after"]))
    def crash(self, when):
        self.sim.crash_next(when)

    @precondition(lambda self: self.sim)
    @rule()
    def retry(self):
        for row in self.sim.pool.occurrences(state="failed", limit=1):
            self.sim.pool.retry(Calling, row.id)

    @precondition(lambda self: self.sim)
    @invariant()
    def each_instant_is_accounted_for_once(self):
        rows = self.sim.pool.occurrences(limit=10_000)
        instants = [
            row.scheduled_for + n * 5 * MINUTE
            for row in rows
            if row.trigger == "schedule"
            for n in range(row.missed or 1)
        ]
        assert sorted(instants) == list(Every(5 * MINUTE).between(START, self.sim.now))
        assert sorted(row.id for row in rows if row.trigger == "submit") == self.submitted
        with self.sim.session() as session:
            effects = sorted(int(each.what) for each in session.query(Effect))
        assert effects == sorted(row.id for row in rows if row.state == "done")
        assert max(self.most_running, sum(row.state == "running" for row in rows)) <= self.limit.n

    def teardown(self):
        if self.sim:
            self.sim.__exit__()


TestLedger = Ledger.TestCase
TestLedger.settings = settings(max_examples=20, stateful_step_count=15)
