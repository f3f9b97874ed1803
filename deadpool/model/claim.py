"""The values that cross the layers: a claim on a row, why its attempt was stopped, and what becomes of the row."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from deadpool.model.errors import JobCancelled
from deadpool.model.intent import PENDING

_claim_numbers = itertools.count(1)
NOT_LOADED = ""
"""Stands for a payload or a checkpoint that is too large to be read before its attempt starts."""


class Position(NamedTuple):
    """What a row is for and when it is due, with its counts."""

    scheduled_for: datetime | None
    due_at: datetime
    attempts: int = 0
    recoveries: int = 0
    state: str = PENDING
    error: str | None = None
    """Kept only for a row that has ended."""


class Detour(NamedTuple):
    """A recurring row is running an earlier instant again, on request."""

    record_id: int
    returns_to: Position
    next_retry: tuple[datetime, int] | None
    """A further instant that it has been asked to run first, and the attempts that this has had."""


class Missed(NamedTuple):
    """A stretch of instants that will not run, and that one skipped row or record stands for."""

    first: datetime
    until: datetime
    instants: int
    """0 if they could not be counted."""
    reason: str
    noted_at: datetime
    note: str | None

    def __str__(self) -> str:
        return self.note or f"missed {self.instants:,} instant(s)"


@dataclass(slots=True, eq=False)
class Claim:
    """A worker's right to one row. `id`, `version` and `token` are what the guard checks on every later write."""

    job: str
    id: Any
    version: int
    token: str
    attempt: int
    recoveries: int
    scheduled_for: datetime
    claimed_at: datetime
    trigger: str = "intent"
    payload: str | None = None
    checkpoint: str | None = None
    first_started_at: datetime | None = None
    due_at: datetime | None = None
    tenant: Any = None
    stream: Any = None
    """The row's stream, as it is stored."""
    unique_key: str | None = None
    trace_parent: str | None = None
    """The span that submitted the row."""
    pauses: Sequence[tuple[datetime, datetime]] = ()
    """For a recurring row: when each of its job's pauses since its instant began and ended, in order."""
    detour: Detour | None = None
    already_had: frozenset[datetime] = frozenset()
    """For a recurring row: its current or later instants that have ended already, as after an early retry."""
    is_performed: bool = False
    """For a recurring row: whether its instant has succeeded already, although the row could not move on from it."""
    row: Any = None
    """The application's object, once an intent has been loaded."""
    read_at: float = 0.0
    """When the row was last read, on the monotonic clock. 0 until it has been."""
    cancelled: bool = False
    """Whether a cancel has marked the row, and so raised its version."""
    cancel_requested: bool = False
    """Whether a cancel is waiting for the row's lock, which the claim's own attempt may hold."""

    @property
    def is_untouched(self) -> bool:
        """Whether the row has never started, and nobody has asked for it by hand. Either moves its due time."""
        by_itself = self.trigger not in ("trigger", "backfill") and self.due_at == self.scheduled_for
        return by_itself and self.attempt <= 1 and not self.recoveries


def new_claim_token(worker_id: str) -> str:
    """Make the token that one claim writes to `job_worker`.

    The worker's id alone would not do: a row that is deleted while it runs may be followed by one with the same id,
    which the same worker claims at the same version.
    """
    return f"{worker_id}/{next(_claim_numbers)}"


def worker_id_of(claim_token: str) -> str:
    """The worker's id, which is what stays in `job_worker` once the attempt has ended."""
    return claim_token.partition("/")[0]


class ClaimStatus(enum.Enum):
    """What the database says of a claim now."""

    VALID_AND_LOCKED = "it still holds, and the transaction that asked has locked the row"
    VALID = "it still holds, but no lock was asked for, or another transaction has it: most likely the job's own"
    CANCELLED = "the row has been cancelled, and this worker must record that"
    ENDED = "this worker has already written the row's outcome"
    LOST = "the row has been recovered or deleted"


class ClaimCheck(NamedTuple):
    """A claim's status, and its row's `job_state`, if the row exists."""

    status: ClaimStatus
    state: str | None


ERROR = "error"
"""The job's changes were refused after its code had returned."""
TIMEOUT = "timeout"
CRASH = "crash"
"""An isolated job's process died."""
WORKER_LOST = "worker_lost"
"""The attempt could not finish: its worker died, or it alone lost its connection."""
FAILURE_REASONS = ("error", "timeout", "gave_up", "crash", WORKER_LOST)
"""The reasons of an attempt that has failed, whether or not its row is tried again."""
OUTAGE = "outage"
"""The database failed others too, or the lease could not be renewed."""
SHUTDOWN = "shutdown"
CLAIM_LOST = "taken"
"""One of the attempt's rows was cancelled, or recovered by another worker."""


class Stop(NamedTuple):
    """Why an attempt was interrupted: one of the reasons above, and the error that the job is shown."""

    reason: str
    error: Exception
    job_was_called: bool = True
    """False only if it is certain that none of the job's code ran."""
    table_was_locked: bool = False
    """For an outage: whether it was of this job's table alone, as during a migration."""

    @classmethod
    def claim_lost(cls) -> "Stop":
        return cls(CLAIM_LOST, JobCancelled("the row was cancelled, or recovered by another worker"))


class RowValues(NamedTuple):
    """Values for some columns of one row. Only the store looks inside."""

    columns: Any
    values: tuple[Any, ...]


class Changes(NamedTuple):
    """Session work as plain values: what the job has changed in its own row, and the rows that it has added."""

    own: RowValues | None
    added: Sequence[RowValues]


@dataclass(slots=True, eq=False)
class Outcome:
    """What becomes of a row."""

    claim: Claim
    state: str
    reason: str | None = None
    error: str | None = None
    due_at: datetime | None = None
    spent: bool = True
    """Whether the attempt counts in `job_attempts`."""
    recoveries: int | None = None
    moves_to: Position | None = None
    """Where a row that is not finished goes from here: to its next instant, or to the start of its next stage."""
    is_performed: bool = False
    """Whether a recurring row's instant has succeeded, although the row fails, since its schedule is now invalid."""
    holds_tenant: bool = False
    """Whether all of the tenant's rows are to wait until `due_at`."""
    missed: Missed | None = None
    """The instants that it passes over on the way. If the outcome is `skipped`, they may start with its own."""
    began: float | None = None
    """When the attempt started, on the monotonic clock."""
    duration: float | None = None
    trace_id: str | None = None
    exception: BaseException | None = None
    is_logged: bool = False
    """Whether its attempt has logged it, as it does a failure."""
    changes: Changes | None = None
    """What is written together with it, under the same guard."""
    queued_at: float = 0.0
    """When it was left to the recorder, on the monotonic clock."""

    @property
    def row_state(self) -> str:
        """The state that is stored. A recurring row is pending again, however its attempt ended."""
        return self.moves_to.state if self.moves_to else self.state

    @property
    def is_missed(self) -> bool:
        """Whether the row's own instant is among those `missed`."""
        return self.missed is not None and self.missed.first == self.claim.scheduled_for
