"""The jobs of the application that the commands are pointed at."""

from datetime import UTC, datetime, timedelta

from deadpool import Daily, IntentJob, Job, Retry
from tests.support.app import Effect, Task

NASTY = "[bold]no rates[/bold] \x1b[2J"


class Rates(Job):
    # It has ended, so that no instant can fall due during a test.
    repeat = Daily("07:00", tz="Europe/Amsterdam").during(end=datetime(2025, 1, 1, tzinfo=UTC))

    def perform(self, run):
        run.session.add(Effect(what=run.scheduled_for.isoformat()))


class Broken(Job):
    failure = Retry(2, wait=timedelta(0))

    def perform(self, run):
        raise ConnectionError(NASTY)


class Tasks(IntentJob[Task]):
    def perform(self, task, run):
        task.note = "done"


JOBS = [Rates(), Broken(), Tasks()]
