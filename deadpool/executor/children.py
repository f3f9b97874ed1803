"""Process isolation: attempts run in a spawned child, which is killed with its process group."""

import atexit
import multiprocessing
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from typing import Any

from deadpool.executor import child_logs
from deadpool.executor.attempt import CRASH, Attempt, Ending, Stop
from deadpool.executor.isolated import Load, Order, Seal, serve
from deadpool.executor.setting import Setting
from deadpool.model.errors import WorkerLost
from deadpool.model.text import summarize

STARTUP_LIMIT = 60.0
# Leads the child's process group, and kills it when the worker's end of the pipe closes, however the worker died.
# A thread in the child could not: the job may hold the GIL.
SENTINEL = ["/bin/sh", "-c", "trap '' INT TERM HUP; read _; kill -s KILL 0"]


class Child:
    """The worker's side of one child. The process starts when first needed, and again after it has died."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._pid = setting, os.getpid()
        self._process: BaseProcess | None = None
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
            self._pipe.send(Order(attempt.claims, attempt.trace_id, clock.now()))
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
        outcomes = [replace(each, claim=claims[each.claim.key]) for each in reply.outcomes]
        return Ending(outcomes, reply.written, reply.stop)

    def close(self) -> int | None:
        """Kill the child and all that it started. Returns its exit code."""
        if self._pid != os.getpid():  # A fork of the worker is exiting, and the child is not its own.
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

    def _prepare(self, attempt: Attempt) -> None:
        if self._process is None or not self._process.is_alive():
            self.close()
            self._spawn()
        attempt.on_stop = self._kill
        spec = attempt.lane.spec
        if spec.name not in self._known:
            self._pipe.send(Load(spec.pickled(), child_logs.levels()))
            if problem := self._receive(STARTUP_LIMIT):
                raise WorkerLost(f"it could not load the job: {problem}")
            self._known.add(spec.name)

    def _spawn(self) -> None:
        if os.name == "posix":
            self._sentinel = subprocess.Popen(SENTINEL, stdin=subprocess.PIPE, process_group=0)
        context, self._known = multiprocessing.get_context("spawn"), set()
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._sentinel and self._sentinel.pid, self._setting.database.address(), self._setting.lease
        self._process = context.Process(target=serve, args=arguments, name="deadpool-child")
        self._process.start()
        theirs.close()
        atexit.register(self.close)  # Or multiprocessing would wait for the child at exit.

    def _receive(self, limit: float | None) -> Any:
        while isinstance(message := self._next_message(limit), child_logs.Logged):
            message.handle()
        return message

    def _next_message(self, limit: float | None) -> Any:
        # A grandchild may keep the pipe open after the child has died, so the child itself is watched too.
        waited = 0.0
        while not self._pipe.poll(0.1):
            waited += 0.1
            if self._process is None or not self._process.is_alive() or waited > (limit or waited):
                raise EOFError
        return self._pipe.recv()

    def _kill(self) -> None:
        if sentinel := self._sentinel:
            with suppress(OSError):
                os.killpg(sentinel.pid, signal.SIGKILL)
        if (process := self._process) and process.pid:
            with suppress(OSError):
                process.kill()  # It may not have joined the group yet.
