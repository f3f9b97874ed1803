"""What attempts run on: threads, or tasks on one event loop.

Each attempt starts in an empty context. A copy of any other would share what is in it, such as a scoped session.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from deadpool.executor.attempt import Attempt, Ending
from deadpool.executor.children import Child
from deadpool.executor.crew import Crew
from deadpool.executor.event_loops import run_to_end
from deadpool.executor.execution import execute
from deadpool.executor.holdings import Holdings
from deadpool.executor.setting import Setting
from deadpool.store import bridge

T = TypeVar("T")


def _execute_here(setting: Setting, attempt: Attempt) -> Ending:
    return execute(attempt.lane.spec, setting.database, setting.lease, attempt)


class Threads:
    """Daemon threads, so that one which hangs cannot keep the process from exiting."""

    def __init__(self, setting: Setting, holdings: Holdings, crew: Crew) -> None:
        self._setting, self._holdings, self._crew = setting, holdings, crew
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._children: list[Child] = []
        self._idle_children: list[Child] = []
        self._threads: list[threading.Thread] = []
        crew.on_work, crew.on_abandon = self._call, self._add_thread
        for _ in range(crew.size):
            self._add_thread()

    def close(self) -> None:
        for _ in self._threads:
            self._calls.put(False)
        for child in self._children:
            child.close()

    def _call(self, waiting: int) -> None:
        for _ in range(min(waiting, self._crew.size - self._calls.qsize())):
            self._calls.put(True)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="deadpool-job", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _serve(self) -> None:
        while self._calls.get():
            while attempt := self._crew.take():
                if not contextvars.Context().run(self._holdings.carry, attempt, self._execute):
                    return

    def _execute(self, attempt: Attempt) -> Ending:
        # Hooks that follow a kill run here: the child may be what is broken.
        if attempt.lane.spec.isolation == "process" and not attempt.cause:
            return self._in_child(attempt)
        return _execute_here(self._setting, attempt)

    def _in_child(self, attempt: Attempt) -> Ending:
        try:
            child = self._idle_children.pop()
        except IndexError:
            child = Child(self._setting)
            self._children.append(child)
        ending = child.execute(attempt)
        self._idle_children.append(child)
        return ending


class Tasks:
    """Tasks on the caller's event loop, or else on one of our own."""

    def __init__(self, setting: Setting, holdings: Holdings, crew: Crew, loop: asyncio.AbstractEventLoop | None):
        self._setting, self._holdings, self._crew = setting, holdings, crew
        self._tasks: set[asyncio.Task[bool]] = set()
        self._own: threading.Thread | None = None
        self._closed = asyncio.Event()
        self._loop = loop or asyncio.new_event_loop()
        if loop is None:
            self._own = threading.Thread(target=self._run_own_loop, name="deadpool-async", daemon=True)
            self._own.start()
        crew.on_work = lambda _: self._soon(self._fill)
        crew.on_abandon = lambda: self._soon(self._fill)

    def close(self) -> None:
        if self._own:
            self._soon(self._closed.set)
            self._own.join(1)

    def call(self, work: Callable[[], T]) -> T:
        """From another thread, run work that awaits through SQLAlchemy's greenlet on this loop."""
        return asyncio.run_coroutine_threadsafe(bridge.greenlet_spawn(work), self._loop).result()

    def _run_own_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            run_to_end(runner.get_loop(), self._closed.wait())
            # Its connections belong to this loop, and would be of no use on the next start's.
            if engine := self._setting.database.async_engine:
                runner.run(engine.dispose())

    def _soon(self, callback: Callable[[], object]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)

    def _fill(self) -> None:
        abandoned = sum(each.crew is self._crew for each in self._holdings.abandoned.copy())
        while len(self._tasks) - abandoned < self._crew.size and (attempt := self._crew.take()):
            carrying = bridge.greenlet_spawn(self._holdings.carry, attempt, self._execute)
            task = self._loop.create_task(carrying, context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._ended)

    def _execute(self, attempt: Attempt) -> Ending:
        task = asyncio.current_task()
        assert task is not None
        attempt.on_stop = lambda: self._soon(lambda: attempt.on_stop and task.cancel())
        return _execute_here(self._setting, attempt)

    def _ended(self, task: asyncio.Task[bool]) -> None:
        self._tasks.discard(task)
        self._fill()
