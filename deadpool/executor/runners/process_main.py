"""The child's side of an isolated attempt: it loads jobs and runs their attempts, as the worker's messages say."""

import asyncio
import contextvars
import functools
import io
import os
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from multiprocessing.connection import Connection

from deadpool.executor import signals
from deadpool.executor.attempts.attempt import Attempt, Result
from deadpool.executor.attempts.perform import Performer
from deadpool.executor.attempts.run_host import RunHost
from deadpool.executor.event_loops import run_to_end
from deadpool.executor.reporting import tracing
from deadpool.executor.reporting.outcome_log import OutcomeLog
from deadpool.executor.runners.process_logs import Forwarder
from deadpool.model.claim import Claim, Stop
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.store import Address, Backend, Clock, Queue, Store, greenlet_spawn


@dataclass(frozen=True)
class LoadJob:
    """The worker's request to load a pickled job. The reply is None, or why it cannot be loaded."""

    job: bytes
    log_levels: dict[str, int]


@dataclass(frozen=True)
class RunAttempt:
    """The worker's request to run an attempt. The reply is its result."""

    claims: list[Claim]
    trace_parent: str | None
    now: datetime


class BeginCommit:
    """The child's request for the right to commit. The worker sends it back, or kills the child."""


class ResumeRunning:
    """The child gives that right up again."""


@dataclass(frozen=True)
class Connected:
    """The child's session has connected, to a backend that the worker must end if it kills the child."""

    backend: Backend | None


@dataclass(frozen=True)
class LeftOut:
    """The child is about to run a batch without these rows."""

    ids: Collection[object]


class _Pipe:
    """The child's end. Any of the job's threads may send a log record."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()
        self.receive = connection.recv

    def send(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)


class _ChildAttempt(Attempt):
    """A copy of the worker's attempt, which must ask the original before it commits."""

    def __init__(self, queue: Queue, request: RunAttempt, pipe: _Pipe) -> None:
        super().__init__(queue, request.claims, claimed_at=0.0)
        self.trace_parent, self._pipe = request.trace_parent, pipe

    def begin_commit(self, until: float) -> None:
        super().begin_commit(until)
        self._pipe.send(BeginCommit())
        self._pipe.receive()

    def note_left_out(self, ids: Collection[object]) -> None:
        self._pipe.send(LeftOut(ids))

    def note_backend(self, backend: Backend | None) -> None:
        self._pipe.send(Connected(backend))

    def resume_running(self) -> None:
        super().resume_running()
        self._pipe.send(ResumeRunning())


def serve(connection: Connection, group: int | None, address: Address, lease: timedelta) -> None:
    """Answer the worker's messages until it closes the pipe."""
    if group:
        os.setpgid(0, group)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A child ends by being killed, which flushes nothing.
    pipe, queues, open_store = _Pipe(connection), dict[str, Queue](), functools.cache(address.open)
    forwarder, log = Forwarder(pipe.send), OutcomeLog(Clock())
    # A service manager signals every process, but only the worker says when a job stops.
    with suppress(EOFError), asyncio.Runner() as runner, signals.handled_by(lambda *_: None):
        while True:
            message = pipe.receive()
            if isinstance(message, RunAttempt):
                open_store().clock.set(message.now)
                attempt = _ChildAttempt(queues[message.claims[0].job], message, pipe)
                pipe.send(contextvars.Context().run(_run, open_store(), lease, attempt, runner, log))
                continue
            try:
                spec = Spec.unpickled(message.job)
                forwarder.install(message.log_levels)
                queues[spec.name] = open_store().queue(spec)
            except Exception as error:
                pipe.send(summarize(error))
            else:
                pipe.send(None)


def _run(store: Store, lease: timedelta, attempt: Attempt, runner: asyncio.Runner, log: OutcomeLog) -> Result:
    attempt.start(store.clock.monotonic())
    performer, is_async = Performer(RunHost(store, lease, attempt), log), attempt.spec.is_async
    with tracing.under_workers_span(attempt.trace_parent):
        result = run_to_end(runner.get_loop(), greenlet_spawn(performer.run)) if is_async else performer.run()
    if not isinstance(result, Stop):
        for each in result.outcomes:
            each.exception = None  # The application's exceptions need not pickle.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # The job may have closed or replaced it.
            stream.flush()
    return result
