"""What the dispatcher knows of each job. Only its thread writes this, though a claim uses `upkeep` and `line`."""

from datetime import datetime

from deadpool.executor.dispatch.upkeep import Upkeep
from deadpool.executor.runners.runner import Runner
from deadpool.store import Queue


class JobState:
    def __init__(self, queue: Queue, runner: Runner, upkeep: Upkeep) -> None:
        self.queue, self.spec, self.runner, self.upkeep = queue, queue.spec, runner, upkeep
        queue.is_locked = False
        self.line = runner.line(queue.spec)
        self.may_have_due_rows = False
        """Whether a claim might find something."""
        self.may_have_new_rows = False
        """Whether rows may have arrived that no claim has looked at."""
        self.may_have_scheduled_run = False
        """Whether a claim for the runner's reserve might find something."""
        self.is_claiming = False
        self.claim_began_at = 0.0
        self.oldest_due_at: datetime | None = None
        self.due_since: float | None = None
        """Since when, on the monotonic clock, it has had rows that only this worker's room keeps from starting."""
        self.blocked = False
        """Whether a limit stopped its last claim."""
        self.lacks_slot = False
        """Whether that limit was its `concurrency`. A poll clears this, since the rows may have gone."""
        self.wake_at: datetime | None = None
        """When its next row that we know of falls due."""
        self.last_turn = 0

    def wake(self) -> None:
        self.may_have_due_rows = self.may_have_new_rows = True
        self.may_have_scheduled_run = self.spec.is_scheduled

    def note_slot_freed(self) -> None:
        if self.blocked or self.is_claiming:  # A claim that is under way may have counted before the slot was free.
            self.may_have_due_rows, self.may_have_scheduled_run = True, self.spec.is_scheduled

    def wake_by(self, at: datetime | None) -> None:
        if at and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at
