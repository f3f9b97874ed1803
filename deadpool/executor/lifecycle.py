"""The life of a pool's worker, as a state machine: ready, start, wait, stop."""

import enum
import functools
import logging
import os
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from deadpool.executor.inbox import DrainRequested
from deadpool.executor.options import Options
from deadpool.executor.reporting import logs
from deadpool.executor.signals import Signals
from deadpool.executor.worker import Worker
from deadpool.executor.worker_threads import WorkerThreads
from deadpool.model.spec import Spec
from deadpool.model.validation import require_finished
from deadpool.store import Store


class State(enum.Enum):
    STOPPED = enum.auto()
    WAITING_FOR_READY = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()


TRANSITIONS = {
    State.STOPPED: {State.WAITING_FOR_READY},
    State.WAITING_FOR_READY: {State.STARTING, State.STOPPED},
    # A start that has failed in the background waits, and is tried again.
    State.STARTING: {State.RUNNING, State.STOPPING, State.WAITING_FOR_READY},
    State.RUNNING: {State.STOPPING},
    State.STOPPING: {State.STOPPED},
}


class Lifecycle:
    """Starts and stops a pool's one worker. Any thread may call any method at any time.

    Whoever moves the state to STARTING, or from RUNNING to STOPPING, does the slow work without the lock, and makes
    the next move. Each start has a number, by which a thread can tell that the start it works for has been stopped.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reset()

    def _reset(self) -> None:
        self._pid, self._lock, self._check_lock = os.getpid(), threading.Condition(), threading.RLock()
        self._state, self._starts, self._signals = State.STOPPED, 0, Signals()
        self._threads: WorkerThreads | None = None
        self._busy_thread: threading.Thread | None = None
        self.start_error: Exception | None = None
        """Why the last start in the background failed."""

    @contextmanager
    def checking_if_stopped(self) -> Iterator[bool]:
        """Whether there is no worker, once any stop is over. Other callers wait while the block starts one."""
        self._reset_if_forked()
        with self._check_lock:
            with self._lock:
                # A signal handler may have interrupted this very thread's stop, and must not wait for that.
                if self._busy_thread is not threading.current_thread():
                    self._lock.wait_for(lambda: self._state is not State.STOPPING)
            yield self._state is State.STOPPED

    @property
    def worker(self) -> Worker | None:
        self._reset_if_forked()
        threads = self._threads
        return threads.worker if threads else None

    def start(
        self, specs: Collection[Spec], options: Options, event_loop: AbstractEventLoop | None, signals: Signals
    ) -> None:
        """Start the worker at once if the application is ready, and otherwise in the background when it is."""
        self._reset_if_forked()
        for spec in specs:
            if spec.isolation == "process":
                spec.pickled()
        logs.log.disabled = False  # dictConfig and fileConfig turn off every logger that exists, unless told not to.
        with self._lock:
            if self._state is not State.STOPPED:
                raise RuntimeError("this pool is already running")
            self._move(State.WAITING_FOR_READY)
            self._starts += 1
            number, self._signals = self._starts, signals
        launch = functools.partial(self._launch, number, lambda: self._build(specs, options, event_loop))
        try:
            if _is_ready(options):
                launch()
                return
        except BaseException:
            self._stop(number)
            raise
        logs.write(logging.INFO, "waiting until the application is ready")
        arguments = number, options, launch
        threading.Thread(target=self._launch_when_ready, args=arguments, name="deadpool-ready", daemon=True).start()

    def stop(self) -> None:
        """Return once the worker has stopped, whatever state it is in."""
        self._reset_if_forked()
        self._stop(self._starts)

    def wait(self, *, until_drained: bool) -> None:
        """Block until the worker is told to stop, or with `until_drained`, until nothing is due or running."""
        number, signals, drained, asked = self._starts, self._signals, threading.Event(), False
        while self._is_wanted(number) and not signals.received and not drained.is_set():
            if until_drained and not asked and (worker := self.worker):
                worker.inbox.send(DrainRequested(drained))
                asked = True
            # A signal handler only sets a flag, since it could be interrupting the holder of any lock. So this polls.
            drained.wait(0.2 if asked or not until_drained else 0.02)
        if drained.is_set() and (worker := self.worker):
            worker.events.queue.flush(lambda: bool(signals.received))

    def _move(self, to: State) -> None:
        """Make a transition. The caller holds the lock."""
        assert to in TRANSITIONS[self._state], f"a worker cannot go from {self._state} to {to}"
        self._state = to
        if to is State.STOPPED:
            self._threads = self.start_error = None
        self._lock.notify_all()

    def _is_wanted(self, number: int) -> bool:
        """Whether the start with this number is the current one, and has not been told to stop."""
        return self._starts == number and self._state not in (State.STOPPING, State.STOPPED)

    def _build(self, specs: Collection[Spec], options: Options, event_loop: AbstractEventLoop | None) -> WorkerThreads:
        queues = self._store.open(specs)
        for warning in self._store.check_engines(specs):
            logs.write(logging.WARNING, "%s", warning)
        return WorkerThreads(self._store, queues, options, event_loop)

    def _launch(self, number: int, build: Callable[[], WorkerThreads]) -> None:
        with self._lock:
            if not self._is_wanted(number):
                return
            self._move(State.STARTING)
            self._busy_thread = threading.current_thread()
        threads = None
        try:
            threads = build()
            with self._lock:
                if self._state is State.STARTING:
                    threads.start()
                    self._threads, self.start_error = threads, None
                    self._move(State.RUNNING)
                    return
        except BaseException:
            self._abandon_launch(threads)
            raise
        self._abandon_launch(threads)

    def _abandon_launch(self, threads: WorkerThreads | None) -> None:
        """Undo a start that has failed, or that was told to stop meanwhile."""
        try:
            if threads:
                threads.stop(lambda: True)
        finally:
            with self._lock:
                self._move(State.STOPPED if self._state is State.STOPPING else State.WAITING_FOR_READY)

    def _launch_when_ready(self, number: int, options: Options, launch: Callable[[], None]) -> None:
        def is_over() -> bool:
            return not self._is_wanted(number) or self._state is State.RUNNING

        while True:
            with self._lock:
                if self._lock.wait_for(is_over, options.poll_seconds):
                    return
            try:
                if _is_ready(options):
                    launch()
                self.start_error = None
            except Exception as error:
                self.start_error = error if self._is_wanted(number) else None
                logs.write(logging.ERROR, "the worker cannot start, and will try again", error=error)

    def _stop(self, number: int) -> None:
        with self._lock:
            if self._starts != number or self._state is State.STOPPED:
                return
            if self._state is State.WAITING_FOR_READY:
                self._move(State.STOPPED)
                return
            if self._state is not State.RUNNING:
                if self._state is State.STARTING:
                    self._move(State.STOPPING)
                # The thread that is starting or stopping the worker finishes the stop. It must not wait for itself.
                if self._busy_thread is not threading.current_thread():
                    self._lock.wait_for(lambda: self._starts != number or self._state is State.STOPPED)
                return
            self._move(State.STOPPING)
            threads, signals, self._busy_thread = self._threads, self._signals, threading.current_thread()
        try:
            assert threads is not None
            threads.stop(lambda: signals.received > 1)
        finally:
            with self._lock:
                self._move(State.STOPPED)

    def _reset_if_forked(self) -> None:
        if self._pid != os.getpid():  # A fork has none of its parent's threads.
            self._reset()


def _is_ready(options: Options) -> bool:
    try:
        return options.ready is None or bool(require_finished(options.ready(), "ready"))
    except Exception as error:
        logs.write(logging.WARNING, "ready() raised, which counts as not ready", error=error)
        return False
