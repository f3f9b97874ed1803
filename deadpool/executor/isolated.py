"""What runs inside a child process: it learns jobs and runs their attempts, as the worker's messages say."""

import asyncio
import contextvars
import functools
import io
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from multiprocessing.connection import Connection

from deadpool.executor import signals
from deadpool.executor.attempt import Control, Ending
from deadpool.executor.child_logs import Forwarder
from deadpool.executor.event_loops import run_to_end
from deadpool.executor.execution import execute
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.store import bridge
from deadpool.store.database import Address, Database
from deadpool.store.queue import Claim


@dataclass(frozen=True)
class Load:
    """The worker's request to load a pickled job, and the levels of its loggers."""

    job: bytes
    log_levels: dict[str, int]


@dataclass(frozen=True)
class Order:
    """The worker's request to run an attempt."""

    claims: list[Claim]
    trace_id: str | None
    now: datetime


@dataclass(frozen=True)
class Seal:
    """The child's request to commit."""


class _Pipe:
    """The child's end. Any of the job's threads may send a log record."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()
        self.receive = connection.recv

    def send(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)


class _Remote(Control):
    """A control whose watchdog is in the worker."""

    def __init__(self, order: Order, pipe: _Pipe) -> None:
        super().__init__(order.claims)
        self.trace_id, self._pipe = order.trace_id, pipe

    def seal(self, until: float) -> None:
        super().seal(until)
        self._pipe.send(Seal())
        self._pipe.receive()


def serve(connection: Connection, group: int | None, address: Address, lease: timedelta) -> None:
    """Answer each message: a job to load with why it cannot be, if so, and an order with its ending."""
    if group:
        os.setpgid(0, group)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A child ends by being killed, which flushes nothing.
    pipe, specs, open_database = _Pipe(connection), dict[str, Spec](), functools.cache(address.open)
    forwarder = Forwarder(pipe.send)
    # A service manager signals every process, but only the worker says when a job stops.
    with suppress(EOFError), asyncio.Runner() as runner, signals.handled_by(lambda *_: None):
        while True:
            message = pipe.receive()
            if isinstance(message, Order):
                open_database().clock.set(message.now)
                arguments = specs[message.claims[0].job], open_database(), lease, _Remote(message, pipe), runner
                pipe.send(contextvars.Context().run(_run, *arguments))
                continue
            try:
                spec = Spec.unpickled(message.job)
                open_database()
            except Exception as error:
                pipe.send(summarize(error))
            else:
                specs[spec.name] = spec
                forwarder.install(message.log_levels)
                pipe.send(None)


def _run(spec: Spec, database: Database, lease: timedelta, control: Control, runner: asyncio.Runner) -> Ending:
    run = functools.partial(execute, spec, database, lease, control)
    ending = run_to_end(runner.get_loop(), bridge.greenlet_spawn(run)) if spec.is_async else run()
    for each in ending.outcomes:
        each.exception = None  # The application's exceptions need not pickle.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # The job may have closed or replaced it.
            stream.flush()
    return ending
