"""What all runners share: attempts wait here, and start by priority, and then from each job in turn."""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from deadpool.executor.attempts.attempt import COMMIT, FAILURE_HOOKS, PERFORM, Attempt, Result
from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.inbox import ROOM_FREED, Inbox
from deadpool.executor.options import Options
from deadpool.executor.reporting.tracing import Tracer
from deadpool.grouping import taken_from
from deadpool.model.claim import WORKER_LOST, Stop
from deadpool.model.errors import WorkerLost
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.rules import failures
from deadpool.store import QueueTable, Store

T = TypeVar("T")


class Line:
    """One job's attempts that wait for a runner, and how long its attempts have been taking."""

    __slots__ = ("has_scheduled_runs", "low_water", "pace", "paused_at", "priority", "started_at", "waiting")

    def __init__(self, spec: Spec) -> None:
        self.has_scheduled_runs, self.priority = spec.is_scheduled, spec.priority
        self.started_at = -math.inf
        """When the job's latest attempt started."""
        self.paused_at = -math.inf
        """When this process last paused the job. No attempt that was claimed before then may start."""
        self.waiting: deque[Attempt] = deque()
        self.low_water = 0
        """With no more than this many waiting, the dispatcher is told that there is room."""
        self.pace: float | None = None
        """A moving average, in seconds. Threads update it with no lock, since a lost sample does no harm."""

    def oldest_claimed_at(self) -> float:
        try:
            return self.waiting[0].claimed_at
        except IndexError:
            return math.inf


class Places:
    """Room for a number of attempts. It has no lock, since each change is one atomic operation."""

    def __init__(self, size: int) -> None:
        self.size, self._free = size, [None] * size
        self.holders: set[Attempt] = set()

    def fill(self, next_attempt: Callable[[], Attempt | None]) -> Attempt | None:
        """If a place is free, give it to the next attempt, if there is one."""
        try:
            self._free.pop()
        except IndexError:
            return None
        if attempt := next_attempt():
            self.holders.add(attempt)
        else:
            self._free.append(None)
        return attempt

    def vacate(self, attempt: Attempt) -> None:
        try:
            self.holders.remove(attempt)
        except KeyError:
            return
        self._free.append(None)

    @property
    def free(self) -> int:
        return len(self._free)


class Runner(ABC):
    """The threads or tasks on which attempts run, each in an empty context.

    Any thread may call it. Each operation on a deque is atomic, so starting an attempt needs no lock.
    """

    def __init__(
        self, size: int, store: Store, options: Options, tracker: AttemptTracker, inbox: Inbox, tracer: Tracer
    ) -> None:
        self.places, self.reserve = Places(size), Places(0)
        """The reserve is for scheduled runs, when all other places are held."""
        self._spare = Places(1)
        """For a commit, which the attempts in all other places may be waiting for."""
        self.has_unscheduled_jobs = self._has_priorities = False
        self.room_is_wanted = False
        """Whether a job is waiting to claim. The dispatcher sets it before it looks at how much room there is."""
        self._store, self._lease = store, options.lease
        self._tracker, self._inbox, self._tracer = tracker, inbox, tracer
        self.running: set[Attempt] = set()
        self._lines: dict[Spec, Line] = {}
        self._busy_lines: deque[Line] = deque()
        """The lines that have attempts waiting. The lock is for adding one, and for taking out an empty one."""
        self._lock = threading.Lock()
        self._failure_hooks: deque[Attempt] = deque()
        self._commits: deque[Attempt] = deque()

    @property
    def size(self) -> int:
        return self.places.size + self.reserve.size + self._spare.size

    @property
    def idle_places(self) -> int:
        """How many ordinary places are free and have no attempt waiting for them."""
        return max(self.places.free - sum(len(line.waiting) for line in self.waiting_lines()), 0)

    @property
    def needs_reserve(self) -> bool:
        """Whether scheduled runs could be crowded out: by other jobs, or by submitted or backfilled runs."""
        if not self.reserve.size:
            return False
        return self.has_unscheduled_jobs or not all(each.is_scheduled_run for each in self.places.holders.copy())

    def start(self) -> None:  # noqa: B027
        """Start the runner's own threads."""

    def close(self) -> None:  # noqa: B027
        """End them, without waiting for code that hangs."""

    def call(self, work: Callable[[], T]) -> T:
        """Call a function where this runner's attempts use the database, and wait for its result."""
        return work()

    @abstractmethod
    def _wake(self, count: int) -> None:
        """See that up to this many idle threads or tasks call `_next_attempt` and `_run`."""

    @abstractmethod
    def _replace_thread(self) -> None:
        """Make up for a thread or task whose attempt has given up its place."""

    @abstractmethod
    def _execute(self, attempt: Attempt) -> Result:
        """Run the attempt's code."""

    def _call_soon(self, callback: Callable[[], object]) -> None:
        """Call a quick function where this runner's attempts use the database."""
        callback()

    def _runner_for_failure_hooks(self, spec: Spec) -> "Runner":
        return self

    def line(self, spec: Spec) -> Line:
        return self._lines.get(spec) or self._lines.setdefault(spec, Line(spec))

    def waiting_lines(self) -> list[Line]:
        return [line for line in self._busy_lines.copy() if line.waiting]

    def add(self, line: Line, attempts: Iterable[Attempt], low_water: int) -> None:
        with self._lock:
            line.low_water = low_water
            self._has_priorities |= bool(line.priority)
            line.waiting.extend(attempts)
            if line not in self._busy_lines:
                self._busy_lines.append(line)
        self._wake(len(line.waiting) + self.reserve.size)

    def add_follow_up(self, attempt: Attempt) -> None:
        """Queue failure hooks or a commit, ahead of all jobs' lines."""
        (self._commits if attempt.kind is COMMIT else self._failure_hooks).append(attempt)
        self._wake(1)

    def release(self, line: Line) -> None:
        """Put back the rows of a line's attempts, for other workers to take."""
        unstarted = list(taken_from(line.waiting))
        line.pace = None
        self._tracker.release(unstarted)

    def set_aside(self, table: QueueTable) -> None:
        """Give others the places of the attempts whose table is locked, since those will wait for as long as it is."""
        for attempt in self.running.copy():
            if attempt.queue.table is table:
                self._replace(attempt)

    def abandon(self, attempt: Attempt, stop: Stop) -> bool:
        """Stop waiting for code that was told to stop and has not. Returns False if it has just returned."""
        if not self._tracker.abandon(attempt, stop):
            return False
        self.running.discard(attempt)
        self._replace(attempt)
        if not failures.keeps_slot(attempt.spec, stop, in_failure_hooks=attempt.kind is FAILURE_HOOKS):
            self._conclude(attempt, stop, others_wait=False)
        self._inbox.send(ROOM_FREED)
        return True

    def _replace(self, attempt: Attempt) -> None:
        if attempt.mark_replaced():
            self._vacate(attempt)
            self._replace_thread()
        if session := attempt.session:
            self._call_soon(session.leave_pool)

    def _vacate(self, attempt: Attempt) -> None:
        if attempt in self.places.holders:
            self.places.vacate(attempt)
        else:
            (self.reserve if attempt in self.reserve.holders else self._spare).vacate(attempt)

    def _next_attempt(self) -> Attempt | None:
        """The next attempt to run, if any is waiting and there is a place for it."""
        # These loop, since a thread that held a place only to look may have kept another from an attempt just added.
        while self._commits and (self._spare.free or self.places.free):
            if attempt := self._spare.fill(self._pop_commit) or self.places.fill(self._pop_commit):
                return attempt
        while (self._failure_hooks or self._busy_lines) and self.places.free:
            if attempt := self.places.fill(self._pop_in_turn):
                return attempt
        while self.reserve.free and self.needs_reserve and self._first_scheduled_run():
            if attempt := self.reserve.fill(self._pop_scheduled_run):
                return attempt
        return None

    def _pop_commit(self) -> Attempt | None:
        with suppress(IndexError):
            return self._commits.popleft()
        return None

    def _first_scheduled_run(self) -> Attempt | None:
        lines = (line for line in self._busy_lines.copy() if line.has_scheduled_runs)
        return next((each for line in lines for each in line.waiting.copy() if each.is_scheduled_run), None)

    def _pop_scheduled_run(self) -> Attempt | None:
        if attempt := self._first_scheduled_run():
            with suppress(ValueError):  # Another thread has just started or released it.
                self.line(attempt.spec).waiting.remove(attempt)
                return attempt
        return None

    def _pop_in_turn(self) -> Attempt | None:
        while self._failure_hooks or self._busy_lines:
            line = None
            try:
                if self._failure_hooks:
                    return self._failure_hooks.popleft()
                if self._has_priorities:
                    line = sorted(self._busy_lines.copy(), key=lambda each: (-each.priority, each.started_at))[0]
                else:
                    line = self._busy_lines[0]
                    self._busy_lines.rotate(-1)
                return line.waiting.popleft()
            except IndexError:
                self._drop_if_empty(line)
        return None

    def _run(self, attempt: Attempt) -> None:
        """Run an attempt that has a place, and pass its result on."""
        clock, line = self._store.clock, self.line(attempt.spec)
        if attempt.claimed_at < line.paused_at and attempt.kind is PERFORM:
            self._tracker.release([attempt])
        if not self._tracker.start(attempt, began := clock.monotonic()):
            self._vacate(attempt)
            return
        line.started_at = began
        self.running.add(attempt)
        try:
            result = self._tracer.around(attempt, self._execute)
        except BaseException as error:  # Such as its task being cancelled by someone else. The row must not be left.
            result = attempt.stop or Stop(WORKER_LOST, WorkerLost(summarize(error)))
        if attempt.kind is PERFORM:
            took = clock.monotonic() - began
            line.pace = took if (pace := line.pace) is None else 0.8 * pace + 0.2 * took
        self.running.discard(attempt)
        try:
            self._conclude(attempt, result, others_wait=bool(line.waiting))
        finally:  # Only now, so that the next attempt in this place knows of any changes that it must wait for.
            self._vacate(attempt)
        if attempt.was_abandoned:
            self._tracker.abandoned.discard(attempt)
        if attempt.was_abandoned or (self.room_is_wanted and len(line.waiting) in (0, line.low_water)):
            self._inbox.send(ROOM_FREED)

    def _conclude(self, attempt: Attempt, result: Result, *, others_wait: bool) -> None:
        for hooks in self._tracker.conclude(attempt, result, others_wait=others_wait):
            self._runner_for_failure_hooks(attempt.spec).add_follow_up(hooks)

    def _drop_if_empty(self, line: Line | None) -> None:
        with self._lock:
            if line and not line.waiting:
                # Not deque.remove, which fails if another thread rotates meanwhile.
                self._busy_lines = deque(each for each in self._busy_lines.copy() if each is not line)


class Runners(NamedTuple):
    """A worker's two runners."""

    threads: Runner
    tasks: Runner

    def keep_reserves(self, specs: Collection[Spec]) -> None:
        """Give one more place to each runner that has scheduled jobs. Call it before `start`."""
        for runner in self:
            are_scheduled = [spec.is_scheduled for spec in specs if self.for_perform(spec) is runner]
            runner.reserve, runner.has_unscheduled_jobs = Places(int(any(are_scheduled))), not all(are_scheduled)

    def for_perform(self, spec: Spec) -> Runner:
        """An isolated job's attempt takes a thread, which waits for the child."""
        return self.tasks if spec.is_async and spec.isolation == "thread" else self.threads

    def for_follow_up(self, spec: Spec) -> Runner:
        """Failure hooks and commits run in the worker even for an isolated job, whose child may be what is broken."""
        return self.tasks if spec.is_async else self.threads

    def release_waiting(self) -> None:
        """Put back all the rows that have not started."""
        for runner in self:
            for line in runner.waiting_lines():
                runner.release(line)
