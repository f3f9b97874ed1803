"""Whatever happens, each instant of each recurring row is done exactly once, or is on record."""

import json
import os
from collections import Counter
from contextlib import suppress
from datetime import datetime

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from sqlalchemy import MetaData, select, update

from deadpool import CatchUp, Every, IntentJob, Retry, RunLatest, SkipMissed
from deadpool.testing import Simulation
from tests.support.app import Effect, Task, add, effects, rows
from tests.support.waiting import HOUR, MINUTE, START

ids = st.integers(1, 2)
spans = st.integers(0, 20).map(lambda count: count * 17 * MINUTE)
MISFIRES = [None, RunLatest(), SkipMissed(), CatchUp(2), CatchUp(50, after_pause=True)]


def hour_of(instant):
    return round((instant - START) / HOUR)


class Hourly(IntentJob[Task]):
    """A row's note is the hours between its instants."""

    failure, recoveries = Retry(2, wait=25 * MINUTE), 1

    def __init__(self):
        self.failing, self.running, self.overlapped = set(), set(), False

    def recurrence(self, task):
        return Every(int(task.note) * HOUR, anchor=START)

    def perform(self, task, run):
        self.overlapped |= task.id in self.running
        self.running.add(task.id)
        try:
            run.sleep(20)
        finally:
            self.running.discard(task.id)
        run.session.add(Effect(what=f"{task.id} {hour_of(run.scheduled_for)}"))
        if task.id in self.failing:
            raise OSError


def machine_on(url, engine):
    class Periods(RuleBasedStateMachine):
        @initialize(misfire=st.sampled_from(MISFIRES))
        def begin(self, misfire):
            (tables := MetaData()).reflect(engine)
            with engine.begin() as connection:
                for table in tables.tables.values():
                    if table.name not in ("deadpool_format", "deadpool_revision"):
                        connection.execute(table.delete())
            self.job = Hourly().using(misfire=misfire)
            self.sim = Simulation([self.job], start=START, database=url, raise_errors=False).__enter__()
            self.pool = self.sim.pool
            for id in (1, 2):
                add(engine, Task, id=id, note="1")
            self.sim.advance(MINUTE)
            self.owed, self.cancelled = {1: set(), 2: set()}, set()  # For each row, the hours that were its instants.

        def teardown(self):
            if hasattr(self, "sim"):
                self.sim.__exit__()

        def row(self, id):
            return rows(engine, Task)[id - 1]

        def let_pass(self, how, span):
            before = self.sim.now
            how(span)
            for row in rows(engine, Task):
                if row.id not in self.cancelled:
                    passed = Every(int(row.note) * HOUR, anchor=START).between(before, self.sim.now)
                    self.owed[row.id] |= set(map(hour_of, passed))

        @rule(span=spans)
        def advance(self, span):
            self.let_pass(self.sim.advance, span)

        @rule(span=spans)
        def outage(self, span):
            self.let_pass(self.sim.outage, span)

        @rule(when=st.sampled_from(["before", "after"]))
        def crash(self, when):
            self.sim.crash_next(when)

        @rule(call=st.sampled_from(["pause", "resume", "resume", "retry_failed"]))
        def steer(self, call):
            getattr(self.pool, call)(self.job)

        @rule(id=ids)
        def break_or_mend(self, id):
            self.job.failing ^= {id}

        @rule(id=ids, back=st.integers(0, 6), call=st.sampled_from(["retry", "retry", "cancel"]))
        def retry_or_dismiss_an_instant(self, id, back, call):
            instant = START + (int((self.sim.now - START) / HOUR) - back) * HOUR
            if self.row(id).job_state != "cancelled" or self.row(id).job_scheduled_for != instant:
                with suppress(LookupError, ValueError):
                    getattr(self.pool, call)(self.job, id, scheduled_for=instant)

        @rule(id=ids)
        def retry_a_failure(self, id):
            row = self.row(id)
            has_failure = any(each.id == id for each in self.pool.occurrences(self.job, state="failed"))
            if has_failure and row.job_error and row.job_state == "pending":
                self.pool.retry(self.job, id)

        @rule(id=ids)
        def cancel(self, id):
            self.pool.cancel(self.job, id)
            self.cancelled.add(id)

        @rule(id=ids)
        def reschedule(self, id):
            with suppress(ValueError):
                self.pool.reschedule(self.job, id)
                self.cancelled.discard(id)

        @rule(id=ids, hours=st.integers(1, 3))
        def edit(self, id, hours):
            """The instants that are due are settled first, since afterwards nobody can tell which they were."""
            with suppress(ValueError):
                next_instant = self.job.recurrence(self.row(id)).next_after(self.sim.now)
                self.pool.reschedule(self.job, id, at=next_instant)
                with engine.begin() as connection:
                    connection.execute(update(Task).where(Task.id == id).values(note=str(hours)))
                self.pool.reschedule(self.job, id)
                self.cancelled.discard(id)

        @invariant()
        def each_instant_is_done_once_or_is_on_record_or_still_to_run(self):
            done = Counter(tuple(map(int, each.split())) for each in effects(engine))
            assert set(done.values()) <= {1} and not self.job.overlapped
            records = [
                each
                for state in ("failed", "skipped", "cancelled")
                for each in self.pool.occurrences(self.job, state=state, limit=1000)
            ]
            for row in rows(engine, Task):
                to_run_from, retried = self.still_to_run(row)
                for hour in self.owed[row.id]:
                    covering = [
                        each
                        for each in records
                        if each.id == row.id
                        and hour_of(each.scheduled_for) <= hour <= hour_of(each.missed_until or each.scheduled_for)
                        and (each.state != "cancelled" or each.reason)
                    ]
                    places = done[row.id, hour] + len(covering) + (hour in retried) + (hour >= to_run_from)
                    assert places == 1, (row.id, hour, done, covering, retried, to_run_from)

        def still_to_run(self, row):
            """The hour that the row is waiting for, and the earlier ones that it has been asked to run first."""
            (tables := MetaData()).reflect(engine, only=["deadpool_instants"])
            c = tables.tables["deadpool_instants"].c
            with engine.connect() as connection:
                found = connection.execute(
                    select(c.scheduled_for, c.is_retried, c.returns_to).where(c.row_key == str(row.id))
                ).all()
            found = [(hour_of(at.replace(tzinfo=at.tzinfo or START.tzinfo)), *rest) for at, *rest in found]
            own = hour_of(row.job_scheduled_for)
            returns_to = next((text for hour, _, text in found if hour == own and text), None)
            waits_for = hour_of(datetime.fromisoformat(json.loads(returns_to)["scheduled_for"])) if returns_to else own
            return waits_for, {hour for hour, is_retried, _ in found if is_retried}

    return Periods


def test_each_instant_of_each_row_is_accounted_for(url, engine):
    examples = int(os.environ.get("DEADPOOL_TEST_EXAMPLES", "12"))
    run_state_machine_as_test(machine_on(url, engine), settings=settings(max_examples=examples, stateful_step_count=25))
