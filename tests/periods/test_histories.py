"""Whatever happens, each instant of each recurring row is done exactly once, or is on record."""

import json
import os
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import MetaData, select, update

from deadpool import CatchUp, Deadline, Every, IntentJob, Retry, RunLatest, SkipMissed
from deadpool.testing import Simulation
from tests.support.app import Effect, Task, add, effects, rows
from tests.support.waiting import HOUR, MINUTE, START

IDS = (1, 2)
ids = st.sampled_from(IDS)
spans = st.integers(0, 20).map(lambda count: count * 17 * MINUTE)
POLICIES = [
    *({"misfire": each} for each in (None, RunLatest(), SkipMissed(), CatchUp(2), CatchUp(50, after_pause=True))),
    {"misfire": None, "deadline": Deadline(30 * MINUTE, expire=True)},
]
INVALID = "often"
MARKERS = ("early", "performed")


def hour_of(instant):
    return round((instant - START) / HOUR)


def every(hours):
    return Every(hours * HOUR, anchor=START)


def schedule_of(id, hours):
    """The second row's schedule ends."""
    return every(hours) if id == 1 else every(hours).during(end=START + 6 * HOUR)


class Hourly(IntentJob[Task]):
    """A row's note is the hours between its instants."""

    failure, recoveries = Retry(2, wait=25 * MINUTE), 1

    def __init__(self):
        self.failing, self.running, self.overlapped = set(), set(), False
        self.spoiling = set()

    def recurrence(self, task):
        return schedule_of(task.id, int(task.note))

    def perform(self, task, run):
        self.overlapped |= task.id in self.running
        self.running.add(task.id)
        try:
            run.sleep(20)
        finally:
            self.running.discard(task.id)
        run.session.add(Effect(what=f"{task.id} {hour_of(run.scheduled_for)}"))
        if task.id in self.spoiling:
            task.note = INVALID
        if task.id in self.failing:
            raise OSError


def machine_on(url, engine):
    class Periods(RuleBasedStateMachine):
        @initialize(policy=st.sampled_from(POLICIES))
        def begin(self, policy):
            (tables := MetaData()).reflect(engine)
            with engine.begin() as connection:
                for table in tables.tables.values():
                    if table.name not in ("deadpool_format", "deadpool_revision"):
                        connection.execute(table.delete())
            self.job = Hourly().using(**policy)
            self.sim = Simulation([self.job], start=START, database=url, raise_errors=False).__enter__()
            self.pool = self.sim.pool
            for id in IDS:
                add(engine, Task, id=id, note="1")
            self.sim.advance(MINUTE)
            (tables := MetaData()).reflect(engine, only=["deadpool_instants"])
            self.instants = tables.tables["deadpool_instants"].c
            self.hours_apart, self.cancelled = dict.fromkeys(IDS, 1), set()
            self.owed = set()  # Each instant that has come, as the row's id and the hour.
            self.asked_early = set()

        def teardown(self):
            if hasattr(self, "sim"):
                self.sim.__exit__()

        def row(self, id):
            return rows(engine, Task)[id - 1]

        def set_note(self, id, note):
            with engine.begin() as connection:
                connection.execute(update(Task).where(Task.id == id).values(note=str(note)))

        def let_pass(self, how, span):
            before, having_instants = self.sim.now, set(IDS) - self.cancelled
            how(span)
            for id in having_instants:
                passed = schedule_of(id, self.hours_apart[id]).between(before, self.sim.now)
                self.owed |= {(id, hour_of(each)) for each in passed}

        def ask(self, call, id, refusals=(), **arguments):
            """Whether the request was carried out. It may be refused only in these words, or for a row that runs."""
            row = self.row(id)
            is_claimed = row.job_state == "running" or (row.job_state == "cancelled" and row.job_lease_until)
            try:
                getattr(self.pool, call)(self.job, id, **arguments)
            except (LookupError, ValueError) as error:
                assert any(each in str(error) for each in [*refusals, *(["still running"] if is_claimed else [])]), (
                    error
                )
                return False
            if self.position(self.row(id)).state != "cancelled":
                self.cancelled.discard(id)
            return True

        def move(self, id, after):
            at = every(self.hours_apart[id]).next_after(after)
            is_taken = at <= self.sim.now or hour_of(at) in self.position(self.row(id)).marked
            return self.ask("reschedule", id, ["already past"] if is_taken else [], at=at)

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

        @rule(id=ids, by=st.sampled_from(["an edit", "perform"]))
        def spoil_or_mend_the_schedule(self, id, by):
            if self.row(id).note == INVALID:
                self.job.spoiling.discard(id)
                self.set_note(id, self.hours_apart[id])
            elif by == "perform":
                self.job.spoiling.add(id)
            else:
                self.set_note(id, INVALID)

        @rule(id=ids, back=st.integers(0, 6), call=st.sampled_from(["retry", "retry", "cancel"]))
        def retry_or_dismiss_an_instant(self, id, back, call):
            instant = START + (int((self.sim.now - START) / HOUR) - back) * HOUR
            on_record, row = covering(self.records(), id, hour_of(instant)), self.row(id)
            refusals = [] if on_record else ["no failed or skipped instant", "is done"]
            refusals += ["cannot run"] if any(map(is_stretch, on_record)) else []
            refusals += ["cancel the row"] if hour_of(instant) in self.position(row).retried else []
            self.ask(call, id, refusals, scheduled_for=instant)

        @rule(id=ids, wait=st.sampled_from([0, 1, 1]))
        def retry(self, id, wait):
            """With no failure to retry, this runs the row's next instant early."""
            self.ask("retry", id, ["is done"] if self.row(id).job_state == "done" else [])
            if (instant := self.row(id).job_scheduled_for) and instant > self.sim.now:
                self.asked_early.add((id, hour_of(instant)))
            if wait:
                self.let_pass(self.sim.advance, wait * MINUTE)

        @rule(id=ids)
        def cancel(self, id):
            has_ended = self.row(id).job_state in ("done", "failed", "skipped")
            assert self.ask("cancel", id, ["only pending or running"]) != has_ended
            if not has_ended:
                self.cancelled.add(id)

        @rule(id=ids)
        def reschedule(self, id):
            self.ask("reschedule", id)

        @precondition(lambda self: self.job.misfire)
        @rule(id=ids, span=spans)
        def move_back(self, id, span):
            self.move(id, self.sim.now - span)

        @rule(id=ids, hours=st.integers(1, 3))
        def edit(self, id, hours):
            """The instants that are due are settled first, since afterwards nobody can tell which they were."""
            if self.move(id, self.sim.now):
                self.set_note(id, hours)
                self.hours_apart[id] = hours
                self.ask("reschedule", id)

        @rule()
        def mend_everything_and_catch_up(self):
            """What counted as still to run does run."""
            owed = {(id, hour) for id, hour in self.owed if id not in self.cancelled}
            self.job.failing.clear()
            self.job.spoiling.clear()
            for id in IDS:
                self.set_note(id, self.hours_apart[id])
            self.pool.resume(self.job)
            for _ in range(2):
                self.let_pass(self.sim.advance, 3 * HOUR)
                self.pool.retry_failed(self.job)
            self.let_pass(self.sim.advance, 3 * HOUR)
            done, records = self.done(), self.records()
            assert [each for each in owed if not done[each] and not covering(records, *each)] == []

        @invariant()
        def each_instant_is_done_once_or_is_on_record_or_still_to_run(self):
            done, records = self.done(), self.records()
            assert set(done.values()) <= {1} and not self.job.overlapped
            for row in rows(engine, Task):
                position = self.position(row)
                for instant in (each for each in self.owed if each[0] == row.id):
                    on_record, hour = covering(records, *instant), instant[1]
                    stretches = sum(map(is_stretch, on_record))
                    places = done[instant] + (hour in position.retried) + len(on_record) - stretches
                    # A stretch may span an instant that had run early, which it does not count.
                    if not (places and instant in self.asked_early):
                        places += stretches
                    assert places in position.places_allowed(hour), (instant, done, on_record, position)

        def done(self):
            return Counter(tuple(map(int, each.split())) for each in effects(engine))

        def records(self):
            """Without the rows themselves, which have no reason. One that has ended has yet to leave its position."""
            states = ("failed", "skipped", "cancelled")
            listed = [each for state in states for each in self.pool.occurrences(self.job, state=state, limit=1000)]
            return [each for each in listed if each.reason]

        def position(self, row):
            c = self.instants
            with engine.connect() as connection:
                found = connection.execute(
                    select(c.scheduled_for, c.state, c.is_retried, c.returns_to).where(c.row_key == str(row.id))
                ).all()
            found = [(at.replace(tzinfo=at.tzinfo or START.tzinfo), *rest) for at, *rest in found]
            state, instant, due_at = row.job_state, row.job_scheduled_for, row.job_due_at
            if text := next((text for at, *_, text in found if at == instant and text), None):
                returns_to = json.loads(text)
                state = state if state == "cancelled" else returns_to["state"]
                instant, due_at = (
                    returns_to[name] and datetime.fromisoformat(returns_to[name])
                    for name in ("scheduled_for", "due_at")
                )
            hour = hour_of(instant or every(1).next_after(due_at))
            retried = {hour_of(at) for at, _, is_retried, _ in found if is_retried}
            return Position(state, hour, retried, {hour_of(at) for at, kind, *_ in found if kind in MARKERS})

    return Periods


class Position(NamedTuple):
    """Where a row stands, apart from any retries: the first hour that it has yet to have, those that it runs first,
    and those that it has noted as had."""

    state: str
    hour: int
    retried: set
    marked: set

    def places_allowed(self, hour):
        """How many times an instant that has come may be done, on record or being retried."""
        if hour < self.hour or hour in self.marked:
            return {1}
        if self.state in ("pending", "running"):
            return {0}
        if self.state in ("failed", "cancelled"):
            return {0, 1}  # The row stands for any that are not on record, until it is started again.
        return {0, 1} if (self.state, hour) == ("skipped", self.hour) else {1}


def is_stretch(record):
    return record.missed_until is not None and record.missed != 1


def covering(records, id, hour):
    instant = START + hour * HOUR
    return [
        each
        for each in records
        if each.id == id and each.scheduled_for <= instant <= (each.missed_until or each.scheduled_for)
    ]


def test_each_instant_of_each_row_is_accounted_for(url, engine):
    examples = int(os.environ.get("DEADPOOL_TEST_EXAMPLES", "12"))
    run_state_machine_as_test(machine_on(url, engine), settings=settings(max_examples=examples, stateful_step_count=25))
