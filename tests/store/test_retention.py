"""Deleting what is past keeping."""

from deadpool import Every, IntentJob, Job
from tests.support.app import Effect, Task, add, effects, rows, states
from tests.support.waiting import DAY, HOUR, START, seconds


class Rows(IntentJob[Task]):
    def perform(self, task, run):
        if task.note == "fail":
            raise OSError


class Idle(Job):
    def perform(self, run):
        pass


class Archived(Rows):
    keep = DAY
    broken = False

    def archive(self, tasks, session):
        session.add(Effect(what=f"archived {len(tasks)}"))
        session.flush()
        if self.broken:
            raise OSError


def test_keep_archives_and_deletes_in_small_batches_and_failed_rows_stay(simulate, engine):
    sim = simulate(job := Archived(), raise_errors=False)
    add(engine, Task, 600), add(engine, Task, note="fail")
    sim.advance(DAY - seconds(1))
    job.broken = True
    sim.advance(HOUR)
    assert (states(engine, Task), effects(engine)) == ({"done": 600, "failed": 1}, [])
    job.broken = False
    sim.advance(HOUR)
    assert (states(engine, Task), effects(engine)) == ({"failed": 1}, ["archived 500", "archived 100"])


def test_without_keep_the_applications_rows_are_never_deleted(simulate, engine):
    sim = simulate(Rows())
    add(engine, Task)
    sim.advance(3650 * DAY)
    assert states(engine, Task) == {"done": 1}


def test_a_row_that_a_constraint_keeps_does_not_keep_the_others(simulate, engine, caplog):
    class Kept(Rows):
        keep = HOUR

        def archive(self, tasks, session):
            session.add_all(Effect(what=task.note) for task in tasks)

    sim = simulate(Kept())
    add(engine, Task, 2, note="fine"), add(engine, Task), add(engine, Task, 2, note="fine")
    sim.advance(DAY)
    assert ([row.id for row in rows(engine, Task)], effects(engine)) == ([3], ["fine"] * 4)
    assert "deleting Kept's rows failed" in caplog.text


def test_old_rows_are_deleted_with_their_attempts_but_the_newest_stays(simulate, engine):
    sim = simulate(job := Idle().using(repeat=Every(HOUR).during(None, START + DAY), keep=5 * HOUR))
    waiting = sim.pool.submit(job, at=START + 400 * DAY)
    sim.advance(DAY)
    assert len(sim.pool.occurrences(state="done")) == 6
    sim.advance(100 * DAY)
    left = [(row.scheduled_for - START, row.state) for row in sim.pool.occurrences()]
    assert left == [(DAY, "done"), (400 * DAY, "pending")] and sim.pool.get(job, waiting)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM deadpool_attempts").scalar() == 1


def test_a_row_that_cannot_be_archived_does_not_keep_the_others_and_is_tried_again(simulate, engine):
    class Fussy(Rows):
        keep, known = HOUR, {"usual"}

        def archive(self, tasks, session):
            assert {task.note for task in tasks} <= self.known

    sim = simulate(job := Fussy(), raise_errors=False)
    add(engine, Task, note="odd"), add(engine, Task, 3, note="usual")
    sim.advance(DAY)
    assert [row.id for row in rows(engine, Task)] == [1]
    job.known = {"odd"}
    sim.advance(HOUR)
    assert rows(engine, Task) == []
