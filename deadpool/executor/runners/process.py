"""The worker's side of an isolated attempt, which runs in a child that is killed with its process group."""

import atexit
import multiprocessing
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any

from deadpool.executor.attempts.attempt import Attempt, Result
from deadpool.executor.runners import process_logs
from deadpool.executor.runners.process_main import (
    BeginCommit,
    Connected,
    LeftOut,
    LoadJob,
    ResumeRunning,
    RunAttempt,
    serve,
)
from deadpool.model.claim import CRASH, Stop
from deadpool.model.errors import WorkerLost
from deadpool.model.spec import Spec
from deadpool.model.text import summarize
from deadpool.store import Backend, Store

STARTUP_LIMIT = 60.0
# Leads the child's process group, and kills it when the worker's end of the pipe closes, however the worker died.
# A thread in the child could not: the job may hold the GIL.
SENTINEL = ["/bin/sh", "-c", "trap '' INT TERM HUP; read _; kill -s KILL 0"]


class Child:
    """The worker's side of one child. The process starts when first needed, and again after it has died."""

    def __init__(self, store: Store, lease: timedelta) -> None:
        self._store, self._lease, self._owner_pid = store, lease, os.getpid()
        self._process: BaseProcess | None = None
        self._sentinel: subprocess.Popen[bytes] | None = None
        self._loaded_jobs: set[str] = set()
        self._backend: Backend | None = None

    def run(self, attempt: Attempt) -> Result:
        self._backend = None
        attempt.started_at = None  # Starting a child does not count against the job's timeout.
        try:
            if self._process is None or not self._process.is_alive():
                self.close()
                self._spawn()
            with attempt.waking(self._kill):
                self._load(attempt.spec)
                result = self._converse(attempt)
        except Exception as error:
            code = self.close()
            self._store.end_backend(self._backend)
            how = f"exit code {code}" if isinstance(error, EOFError | OSError) else summarize(error)
            return attempt.stop or Stop(CRASH, WorkerLost(f"the job's process died ({how})"))
        if attempt.stop:
            self.close()  # A kill may be on its way, and must not hit the next attempt.
        if isinstance(result, Stop):
            return result
        claims = {claim.id: claim for claim in attempt.claims}  # The outcomes have come back with copies of them.
        return type(result)([replace(each, claim=claims[each.claim.id]) for each in result.outcomes])

    def close(self) -> int | None:
        """Kill the child and all that it started. Returns its exit code."""
        if self._owner_pid != os.getpid():  # A fork of the worker is exiting, and the child is not its own.
            return None
        self._kill()
        process, sentinel, self._process, self._sentinel = self._process, self._sentinel, None, None
        atexit.unregister(self.close)
        if sentinel:
            sentinel.communicate()
        if process is None or process.pid is None:
            return None
        process.join()
        return process.exitcode

    def _load(self, spec: Spec) -> None:
        if spec.name not in self._loaded_jobs:
            self._pipe.send(LoadJob(spec.pickled(), process_logs.levels()))
            if problem := self._receive(STARTUP_LIMIT):
                raise WorkerLost(f"it could not load the job: {problem}")
            self._loaded_jobs.add(spec.name)

    def _converse(self, attempt: Attempt) -> Result:
        """Have the child run the attempt, and make the moves that it asks for, since the watchdog is here."""
        clock = self._store.clock
        attempt.started_at = clock.monotonic()
        if attempt.stop:
            raise attempt.stop.error
        self._pipe.send(RunAttempt(attempt.claims, attempt.trace_parent, clock.now()))
        while isinstance(message := self._receive(None), BeginCommit | ResumeRunning | Connected | LeftOut):
            if isinstance(message, Connected):
                self._backend = message.backend
            elif isinstance(message, LeftOut):
                attempt.note_left_out(message.ids)
            elif isinstance(message, ResumeRunning):
                attempt.resume_running()
            else:
                attempt.begin_commit(clock.monotonic() + self._store.longest_commit)
                self._pipe.send(message)
        return message  # type: ignore[no-any-return]

    def _spawn(self) -> None:
        if os.name == "posix":
            self._sentinel = subprocess.Popen(SENTINEL, stdin=subprocess.PIPE, process_group=0)
        context, self._loaded_jobs = multiprocessing.get_context("spawn"), set()
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._sentinel and self._sentinel.pid, self._store.address(), self._lease
        self._process = context.Process(target=serve, args=arguments, name="deadpool-child")
        self._process.start()
        theirs.close()
        atexit.register(self.close)  # Or multiprocessing would wait for the child at exit.

    def _receive(self, limit: float | None) -> Any:
        while isinstance(message := self._next_message(limit), process_logs.Logged):
            with suppress(Exception):  # A filter or a handler that raises is no reason to kill the job.
                message.handle()
        return message

    def _next_message(self, limit: float | None) -> Any:
        # A grandchild may keep the pipe open after the child has died, so the child itself is watched too.
        waited = 0.0
        while not self._pipe.poll(0.1):
            waited += 0.1
            if self._process is None or not self._process.is_alive():
                raise EOFError
            if limit and waited > limit:
                raise WorkerLost(f"it was killed, since it had not loaded the job after {limit:g} s")
        return self._pipe.recv()

    def _kill(self) -> None:
        if sentinel := self._sentinel:
            with suppress(OSError):
                os.killpg(sentinel.pid, signal.SIGKILL)
        if (process := self._process) and process.pid:
            with suppress(OSError):
                process.kill()  # It may not have joined the group yet.
