"""The runner for plain and isolated jobs."""

import contextvars
import queue
import threading
import time

from deadpool.executor.attempts.attempt import FAILURE_HOOKS, Attempt, Result
from deadpool.executor.attempts.perform import Performer
from deadpool.executor.attempts.run_host import RunHost
from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.inbox import Inbox
from deadpool.executor.options import Options
from deadpool.executor.reporting.tracing import Tracer
from deadpool.executor.runners.process import Child
from deadpool.executor.runners.runner import Runner
from deadpool.model.spec import Spec
from deadpool.store import Store


class ThreadRunner(Runner):
    """Runs attempts on daemon threads, so that one which hangs cannot keep the process from exiting."""

    def __init__(
        self,
        size: int,
        store: Store,
        options: Options,
        tracker: AttemptTracker,
        inbox: Inbox,
        tracer: Tracer,
        task_runner: Runner,
    ) -> None:
        super().__init__(size, store, options, tracker, inbox, tracer)
        self._task_runner = task_runner
        self._keep_working: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """Each item wakes one idle thread: to look for attempts, or with False to end."""
        self._missing_threads: list[None] = []
        """One item for each thread that is yet to be replaced."""
        self._children: list[Child] = []
        self._idle_children: list[Child] = []

    def start(self) -> None:
        for _ in range(self.size):
            self._start_thread()

    def close(self) -> None:
        for _ in range(self.size):
            self._keep_working.put(False)
        for child in self._children:
            child.close()

    def _wake(self, count: int) -> None:
        if self._take_missing_thread():
            self._start_missing_thread()
        for _ in range(min(count, self.size - self._keep_working.qsize())):
            self._keep_working.put(True)

    def _replace_thread(self) -> None:
        self._missing_threads.append(None)
        self._wake(1)

    def _runner_for_failure_hooks(self, spec: Spec) -> Runner:
        return self._task_runner if spec.is_async else self

    def _execute(self, attempt: Attempt) -> Result:
        tracker = self._tracker
        if attempt.spec.isolation == "thread" or attempt.kind is FAILURE_HOOKS:
            return Performer(RunHost(self._store, self._lease, attempt, tracker.uncommitted), tracker.log).run()
        tracker.uncommitted.wait(attempt, threading.get_ident(), time.sleep)
        try:
            child = self._idle_children.pop()
        except IndexError:
            child = Child(self._store, self._lease)
            self._children.append(child)
        result = child.run(attempt)
        self._idle_children.append(child)
        return result

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name="deadpool-job", daemon=True).start()

    def _start_missing_thread(self) -> None:
        try:
            self._start_thread()
        except RuntimeError as error:  # The process is at its limit of threads, so the next `_wake` tries again.
            self._missing_threads.append(None)
            self._tracker.trouble("replacing a job's thread", error)

    def _take_missing_thread(self) -> bool:
        """Whether a thread is missing. If so, the caller must start one, or be that thread."""
        try:
            self._missing_threads.pop()
        except IndexError:
            return False
        return True

    def _work(self) -> None:
        while self._keep_working.get():
            while attempt := self._next_attempt():
                # A copy of any other context would share what is in it, such as a scoped session, among attempts.
                contextvars.Context().run(self._run, attempt)
                if attempt.was_replaced and not self._take_missing_thread():
                    self._wake(1)  # Another thread works in this one's stead, and may be idle.
                    return
