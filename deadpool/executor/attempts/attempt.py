"""One call of a job's code on its claims, as a state machine, and what running it can come to."""

import enum
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from deadpool.model.claim import Claim, Outcome, Stop
from deadpool.store import Backend, Queue, RunSession


@dataclass(slots=True)
class Recorded:
    """The attempt has committed these outcomes together with its session's work."""

    outcomes: Sequence[Outcome]


@dataclass(slots=True)
class Unrecorded:
    """The attempt has not connected, and leaves these outcomes, with any changes, for the recorder to write."""

    outcomes: Sequence[Outcome]


Result = Recorded | Unrecorded | Stop


class Kind(enum.StrEnum):
    PERFORM = enum.auto()
    FAILURE_HOOKS = enum.auto()
    """An earlier attempt was stopped, and only the job's `handle_failure` and `gave_up` are left to run."""
    COMMIT = enum.auto()
    """An earlier attempt's changes could not be written in their group, and are to be written alone."""


class State(enum.StrEnum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    COMMITTING = enum.auto()
    STOPPING = enum.auto()
    ABANDONED = enum.auto()
    RECORDING = enum.auto()


# Looking a member up on its enum is slow in Python 3.11, and each attempt would do that a dozen times.
PERFORM, FAILURE_HOOKS, COMMIT = Kind
WAITING, RUNNING, COMMITTING, STOPPING, ABANDONED, RECORDING = State

# Nothing leads from STOPPING or ABANDONED to COMMITTING: an attempt that has been stopped cannot commit.
TRANSITIONS = {
    WAITING: {RUNNING, STOPPING, RECORDING},
    RUNNING: {COMMITTING, STOPPING, RECORDING},
    COMMITTING: {COMMITTING, RUNNING, STOPPING, RECORDING},  # It runs on if its commit fails.
    STOPPING: {ABANDONED, RECORDING},
    ABANDONED: {RECORDING},
    RECORDING: set(),
}


class Attempt:
    """The state that the job's thread, the watchdog and the renewer share. Times are on the monotonic clock."""

    __slots__ = (
        "_commit_until",
        "_lock",
        "_on_stop",
        "claimed_at",
        "claims",
        "earlier_stop",
        "is_flushing",
        "kind",
        "left_out",
        "queue",
        "renewed_at",
        "session",
        "spec",
        "started_at",
        "state",
        "stop",
        "stopped_at",
        "trace_parent",
        "unwritten",
        "was_abandoned",
        "was_replaced",
    )

    def __init__(self, queue: Queue, claims: list[Claim], claimed_at: float, earlier_stop: Stop | None = None) -> None:
        self.queue, self.spec, self.claims = queue, queue.spec, claims
        self.kind = FAILURE_HOOKS if earlier_stop else PERFORM
        self.earlier_stop = earlier_stop
        """For failure hooks, the stop that they are asked about."""
        self.unwritten: Outcome | None = None
        """For a commit, what it is to write."""
        self._lock = threading.Lock()

        # Changed only under the lock.
        self.state = WAITING
        self.stop: Stop | None = None
        self.stopped_at = math.inf
        self.was_abandoned = False
        self.was_replaced = False
        """Whether another thread has been started in place of its own, which ends when its code returns."""
        self._commit_until = -math.inf

        # Written only by the thread that runs the attempt.
        self.started_at: float | None = None
        """When its timeout began to count."""
        self.session: RunSession | None = None
        self.is_flushing = False
        """Whether the job's code has returned, and its session's work is being written."""
        self.left_out: Collection[object] = ()
        """The ids of a batch's rows that its code is not given, such as those that are to be skipped."""
        self.trace_parent: str | None = None
        """Its own span, if it has one, in W3C's form."""
        self._on_stop: Callable[[], object] | None = None

        self.claimed_at = claimed_at
        self.renewed_at = claimed_at
        """When the lease was last known to be safe for its whole length. Written only by the renewer."""

    def to_commit(self, unwritten: Outcome) -> "Attempt":
        """The attempt that writes this one's outcome alone."""
        commit = Attempt(self.queue, self.claims, self.renewed_at)
        commit.kind, commit.unwritten = COMMIT, unwritten
        return commit

    def start(self, now: float) -> bool:
        """Begin running. Returns False if the attempt was interrupted while it waited."""
        self.started_at = now
        with self._lock:
            return self._move(RUNNING)

    def begin_commit(self, until: float) -> None:
        """Take the right to commit, which nothing interrupts before `until`, or raise the reason why it is too late."""
        with self._lock:
            if not self._move(COMMITTING):
                assert self.stop is not None
                raise self.stop.error
            self._commit_until = until

    def resume_running(self) -> None:
        """Give up the right to commit, in order to run more of the job's code."""
        with self._lock:
            self._move(RUNNING)

    @property
    def trace_id(self) -> str | None:
        return self.trace_parent and self.trace_parent.split("-")[1]

    @property
    def is_running(self) -> bool:
        """Whether it has started, and its result has not been reported."""
        return self.state not in (WAITING, RECORDING)

    @property
    def is_scheduled_run(self) -> bool:
        return self.claims[0].trigger == "schedule"

    @property
    def protected_until(self) -> float:
        """The time before which `interrupt` does nothing, because the attempt is committing."""
        return self._commit_until if self.state is COMMITTING else -math.inf

    def interrupt(self, stop: Stop, now: float) -> bool:
        """Tell the code to stop. Returns False if it has been told already, is committing, or has returned."""
        with self._lock:
            if now < self.protected_until or not self._move(STOPPING):
                return False
            self.stop, self.stopped_at = stop, now
        if wake := self._on_stop:
            wake()
        return True

    def abandon(self, stop: Stop) -> bool:
        """Give up on code that was told to stop and has not. Returns False if it has just returned."""
        with self._lock:
            if not self._move(ABANDONED):
                return False
            self.stop, self.was_abandoned = stop, True
            return True

    def mark_replaced(self) -> bool:
        """Returns False if it has been replaced already, or is not running."""
        with self._lock:
            if self.was_replaced or not self.is_running:
                return False
            self.was_replaced = True
            return True

    def note_left_out(self, ids: Collection[object]) -> None:
        """Hear which rows the batch will run without. A child passes that on to the worker."""
        self.left_out = ids

    def note_backend(self, backend: Backend | None) -> None:
        """Hear that the session has connected. That matters only in a child, which may be killed."""

    def begin_recording(self) -> bool:
        """Become the one thread that reports the result. Of the job's and the watchdog, only the first gets True."""
        with self._lock:
            return self._move(RECORDING)

    @contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Have `wake` called, from another thread, if the attempt is interrupted inside this block."""
        earlier, self._on_stop = self._on_stop, wake
        try:
            yield
        finally:
            self._on_stop = earlier

    def sleep(self, seconds: float) -> None:
        """Wait this long, or until the attempt is interrupted."""
        interrupted = threading.Event()
        with self.waking(interrupted.set):
            if not self.stop:
                interrupted.wait(seconds)

    def _move(self, to: State) -> bool:
        """Make a transition, if it is allowed. The caller holds the lock."""
        if to not in TRANSITIONS[self.state]:
            return False
        self.state = to
        return True
