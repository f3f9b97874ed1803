"""What runs inside a child process: it learns jobs and runs their attempts, as the worker's messages say."""

import asyncio
import os
import pickle
import signal
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from multiprocessing.connection import Connection

from deadpool.executor.attempt import Control, Ending
from deadpool.executor.execution import execute
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.store import bridge
from deadpool.store.database import Address, Database
from deadpool.store.queue import Claim


@dataclass(frozen=True)
class Order:
    """The worker's request to run an attempt."""

    claims: list[Claim]
    trace_id: str | None
    now: datetime


@dataclass(frozen=True)
class Seal:
    """The child's request to commit."""


class _Remote(Control):
    """A control whose watchdog is in the worker."""

    def __init__(self, order: Order, pipe: Connection) -> None:
        super().__init__(order.claims)
        self.trace_id, self._pipe = order.trace_id, pipe

    def seal(self, until: float) -> None:
        super().seal(until)
        self._pipe.send(Seal())
        self._pipe.recv()


def serve(pipe: Connection, group: int | None, address: Address, lease: timedelta) -> None:
    """Answer each message: a pickled job with why it cannot be loaded, if so, and an order with its ending."""
    if group:
        os.setpgid(0, group)
    # A service manager signals every process, but only the worker says when a job stops.
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, lambda *_: None)
    database, specs = address.open(), dict[str, Spec]()
    with suppress(EOFError), asyncio.Runner() as runner:
        while True:
            message = pipe.recv()
            if isinstance(message, Order):
                database.clock.set(message.now)
                pipe.send(_run(specs[message.claims[0].job], database, lease, _Remote(message, pipe), runner))
            else:
                pipe.send(_learn(specs, message))


def _learn(specs: dict[str, Spec], pickled: bytes) -> str | None:
    try:
        spec = Spec(pickle.loads(pickled))
    except Exception as error:
        return summarize(error)
    specs[spec.name] = spec
    return None


def _run(spec: Spec, database: Database, lease: timedelta, control: Control, runner: asyncio.Runner) -> Ending:
    arguments = spec, database, lease, control
    ending = runner.run(bridge.greenlet_spawn(execute, *arguments)) if spec.is_async else execute(*arguments)
    for each in ending.outcomes:
        each.exception = None  # The application's exceptions need not pickle.
    return ending
