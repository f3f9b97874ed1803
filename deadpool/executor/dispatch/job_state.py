"""What the dispatcher knows of each job. Only the dispatcher's thread reads or writes it."""

from datetime import datetime

from deadpool.executor.runners.runner import Runner
from deadpool.store import Queue


class JobState:
    def __init__(self, queue: Queue, runner: Runner) -> None:
        self.queue, self.spec, self.runner = queue, queue.spec, runner
        self.line = runner.line(queue.spec)
        self.may_have_due_rows = False
        """Whether a claim might find something."""
        self.may_have_new_rows = False
        """Whether rows may have arrived that no claim has looked at."""
        self.blocked = False
        """Whether a limit stopped its last claim."""
        self.wake_at: datetime | None = None
        """When its next row that we know of falls due."""
        self.last_turn = 0

    def wake(self) -> None:
        self.may_have_due_rows = self.may_have_new_rows = True

    def wake_by(self, at: datetime | None) -> None:
        if at and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at
