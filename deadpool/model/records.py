"""What a pool reports about its jobs."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, kw_only=True)
class AttemptRecord:
    """One attempt, and the state in which it left its row. A long series of snoozes is one record, with `times`."""

    attempt: int
    state: str
    reason: str | None
    worker: str | None
    started_at: datetime | None
    finished_at: datetime | None
    error: str | None
    trace_id: str | None
    times: int = 1


@dataclass(frozen=True, kw_only=True)
class Occurrence:
    """A ledger row, an intent row, or the record of a recurring row's failed or skipped instant.

    A skipped row that stands for many instants has their number in `missed`; they range from `scheduled_for`
    to `missed_until`. The number is 0 if an invalid schedule kept them from being counted. Only `Deadpool.get` fills
    `attempts`.
    """

    id: Any
    job: str
    state: str
    reason: str | None
    trigger: str
    scheduled_for: datetime
    due_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    attempt: int
    error: str | None
    payload: Any
    missed: int
    missed_until: datetime | None
    attempts: tuple[AttemptRecord, ...] = ()
    tenant: Any = None
    stage: Any = None
    """The value of the row's `__stage__` column."""
    blocked_by: Any = None
    """For a pending row, the id of another row that holds its stream."""
    checkpoint: Any = None
    """The state that `run.checkpoint` last saved."""


class InstantRecord(Occurrence):
    """The record of a recurring row's instant, as against the row itself."""


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """How a job stands. Counts stop at 100,000; `lag` is how long its oldest due work has waited."""

    name: str
    paused: bool
    next_at: datetime | None
    pending: int
    running: int
    failed: int
    lag: timedelta
    last_success_at: datetime | None
    workers: int
    overdue: int = 0
    """How much of its work is not done, and past the job's `Deadline`."""
    paused_tenants: tuple[Any, ...] = ()
    """Those that `pause_tenant` or a `Snooze` holds, up to 1,000."""
    condition: str = "ok"
    """The first that applies: "paused", "overdue", "no_worker", "failing" (its latest attempt failed) or "ok"."""


class NextUp(NamedTuple):
    """The next thing that will happen to a job. For "held" it is the end of a tenant's hold, which may have none."""

    at: datetime | None
    kind: Literal["run", "retry", "held"]


@dataclass(frozen=True, kw_only=True)
class WorkerRecord:
    """A live worker, as its last heartbeat told of it. `release` is None for a worker of Deadpool 0.1."""

    id: str
    started_at: datetime
    jobs: list[str]
    release: str | None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Health:
    """Whether all is well, with one sentence for each thing that is wrong, and for each that only deserves a look."""

    ok: bool
    problems: list[str]
    warnings: list[str] = field(default_factory=list, compare=False)


class _WithException:
    # In a slot and out of the state, so that `vars`, `asdict` and pickle see only plain values.
    __slots__ = ("_exception",)

    @property
    def exception(self) -> BaseException | None:
        """What the attempt failed with, if it did and this process has that. An isolated job's stays in its child."""
        return getattr(self, "_exception", None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True, kw_only=True)
class Event(_WithException):
    """An outcome, as `on_event` hears of it.

    `state` is what the row became, "pending" for a retry, a snooze or a recovery, and `reason` says why.
    An attempt that found its row taken over has the state "lost".
    """

    job: str
    id: Any
    state: str
    reason: str | None
    attempt: int
    scheduled_for: datetime
    duration: timedelta | None
    error: str | None
    tenant: Any = None
