"""Process isolation: attempts run in a spawned child, which is killed with its process group."""

import asyncio
import atexit
import multiprocessing
import os
import pickle
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from deadpool.executor.attempt import CRASH, Attempt, Control, Ending, Stop
from deadpool.executor.execution import Execution
from deadpool.executor.setting import Setting
from deadpool.model.errors import WorkerLost
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.store import bridge
from deadpool.store.database import Address, Database

STARTUP_LIMIT = 60.0
# Leads the child's process group, and kills it when the worker's end of the pipe closes, however the worker died.
# A thread in the child could not: the job may hold the GIL.
SENTINEL = ["/bin/sh", "-c", "trap '' INT TERM HUP; read _; kill -s KILL 0"]


@dataclass(frozen=True)
class Seal:
    """The child's request to commit."""


class Child:
    """The worker's side of one child. The process starts when first needed, and again after it has died."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._process: Any = None
        self._sentinel: subprocess.Popen[bytes] | None = None
        self._known: set[str] = set()

    def execute(self, attempt: Attempt) -> Ending:
        clock = self._setting.clock
        try:
            attempt.started = None  # Starting a child does not count against the job's timeout.
            self._prepare(attempt)
            attempt.started = clock.monotonic()
            if attempt.stop:
                raise attempt.stop.error
            self._pipe.send((attempt.lane.spec.name, attempt.claims, attempt.trace_id, clock.now()))
            while isinstance(reply := self._receive(None), Seal):
                attempt.seal(clock.monotonic() + 2 * self._setting.database.patience)
                self._pipe.send(reply)
        except Exception as error:
            code = self.close()
            how = f"exit code {code}" if isinstance(error, EOFError | OSError) else summarize(error)
            return Ending(stop=attempt.stop or Stop(CRASH, WorkerLost(f"the job's process died ({how})")))
        finally:
            attempt.on_stop = None
        if attempt.stop:
            self.close()  # A kill may be on its way, and must not hit the next attempt.
        claims = {claim.key: claim for claim in attempt.claims}
        return replace(reply, outcomes=[replace(each, claim=claims[each.claim.key]) for each in reply.outcomes])  # type: ignore[no-any-return]

    def close(self) -> int | None:
        """Kill the child and all that it started. Returns its exit code."""
        self._kill()
        process, sentinel, self._process, self._sentinel = self._process, self._sentinel, None, None
        atexit.unregister(self.close)
        if sentinel:
            sentinel.communicate()
        if process is None or process.pid is None:
            return None
        process.join()
        return process.exitcode  # type: ignore[no-any-return]

    def _prepare(self, attempt: Attempt) -> None:
        if self._process is None or not self._process.is_alive():
            self.close()
            self._spawn()
        attempt.on_stop = self._kill
        spec = attempt.lane.spec
        if spec.name not in self._known:
            self._pipe.send(spec.pickled())
            if problem := self._receive(STARTUP_LIMIT):
                raise WorkerLost(f"it could not load the job: {problem}")
            self._known.add(spec.name)

    def _spawn(self) -> None:
        if os.name == "posix":
            self._sentinel = subprocess.Popen(SENTINEL, stdin=subprocess.PIPE, process_group=0)
        context, self._known = multiprocessing.get_context("spawn"), set()
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._sentinel and self._sentinel.pid, self._setting.database.address(), self._setting.lease
        self._process = context.Process(target=_serve, args=arguments, name="deadpool-child")
        self._process.start()
        theirs.close()
        atexit.register(self.close)  # Or multiprocessing would wait for the child at exit.

    def _receive(self, limit: float | None) -> Any:
        # A grandchild may keep the pipe open after the child has died, so the child itself is watched too.
        waited = 0.0
        while not self._pipe.poll(0.1):
            waited += 0.1
            if self._process is None or not self._process.is_alive() or waited > (limit or waited):
                raise EOFError
        return self._pipe.recv()

    def _kill(self) -> None:
        with suppress(OSError, AttributeError):
            os.killpg(self._sentinel.pid, signal.SIGKILL)  # type: ignore[union-attr]
        with suppress(OSError, AttributeError):
            self._process.kill()  # It may not have joined the group yet.


class _Remote(Control):
    """A control whose watchdog is in the worker."""

    pipe: Connection

    def seal(self, until: float) -> None:
        super().seal(until)
        self.pipe.send(Seal())
        self.pipe.recv()


def _serve(pipe: Connection, group: int | None, address: Address, lease: timedelta) -> None:
    if group:
        os.setpgid(0, group)
    # A service manager signals every process, but only the worker says when a job stops.
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, lambda *_: None)
    database, specs = address.open(), dict[str, Spec]()
    with suppress(EOFError), asyncio.Runner() as runner:
        while True:
            message = pipe.recv()
            pipe.send(
                _learn(specs, message)
                if isinstance(message, bytes)
                else _run(specs, message, database, lease, pipe, runner)
            )


def _learn(specs: dict[str, Spec], pickled: bytes) -> str | None:
    try:
        spec = Spec(pickle.loads(pickled))
    except Exception as error:
        return summarize(error)
    specs[spec.name] = spec
    return None


def _run(
    specs: dict[str, Spec], message: Any, database: Database, lease: timedelta, pipe: Connection, runner: asyncio.Runner
) -> Ending:
    job, claims, trace_id, now = message
    database.clock.read(lambda: now)
    control = _Remote(claims)
    control.pipe, control.trace_id = pipe, trace_id
    execution = Execution(specs[job], database, lease, control)
    ending = runner.run(bridge.greenlet_spawn(execution.execute)) if specs[job].is_async else execution.execute()
    # The application's exceptions need not pickle.
    for each in ending.outcomes:
        each.exception = None
    return ending
