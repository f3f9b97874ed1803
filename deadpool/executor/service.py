"""A worker on real threads: starting it, and stopping it cleanly."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable

from deadpool.executor.attempt import SHUTDOWN, Stop
from deadpool.executor.runners import Tasks, Threads
from deadpool.executor.watchdog import SHUTDOWN_GRACE
from deadpool.executor.worker import Worker
from deadpool.model.errors import JobCancelled
from deadpool.store import hints

log = logging.getLogger("deadpool")


class Routine:
    """Calls `step` on a thread of its own: again after the seconds that it returns, or when the bell rings."""

    def __init__(
        self, worker: Worker, name: str, step: Callable[[], float], bell: threading.Event, longest: float = math.inf
    ) -> None:
        self._setting, self._name, self._step, self._bell, self._longest = worker.setting, name, step, bell, longest
        self.stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"deadpool-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self.stopped.set()
        self._bell.set()

    def join(self, until: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(max(0, until - time.monotonic()))

    def _run(self) -> None:
        while True:
            self._bell.clear()
            if self.stopped.is_set():
                return
            try:
                wait = min(self._step(), self._longest)
            except Exception as error:
                self._setting.reporter.trouble(f"the {self._name}", error)
                self.stopped.wait(min(self._setting.poll_seconds, self._setting.lease_seconds / 10))
                continue
            if wait > 0:
                self._bell.wait(None if wait == math.inf else wait)


class Service:
    """Starts at once."""

    def __init__(self, worker: Worker, event_loop: asyncio.AbstractEventLoop | None) -> None:
        self.worker = worker
        setting, holdings, lanes = worker.setting, worker.holdings, worker.lanes.values()
        self._runners: list[Threads | Tasks] = [Threads(setting, holdings, worker.threads)]
        if any(lane.spec.is_async for lane in lanes):
            self._runners.append(Tasks(setting, holdings, worker.tasks, event_loop))
        self._listening = Routine(worker, "listener", self._listen, threading.Event())
        self._claiming = Routine(worker, "loop", lambda: min(worker.step(), worker.loop.until_poll()), worker.loop.bell)
        self._sweeping = Routine(worker, "sweeper", worker.sweeper.step, worker.sweeper.bell)
        self._supporting = [
            Routine(worker, "recorder", holdings.recorder.step, holdings.recorder.bell),
            Routine(worker, "keeper", worker.keeper.step, worker.keeper.bell, setting.lease_seconds / 3),
            Routine(worker, "watchdog", worker.watchdog.step, worker.watchdog.bell, worker.watchdog.longest_nap),
            Routine(worker, "heartbeat", worker.heartbeat.step, worker.heartbeat.bell),
        ]
        hints.LISTENERS.add(worker.loop)
        for routine in (*self._supporting, self._sweeping, self._listening, self._claiming):
            routine.start()
        log.info("worker %s started with %d job(s)", setting.worker, len(lanes))

    def stop(self, hurry: threading.Event) -> None:
        """Claim nothing new, hand back what has not started, wait for the rest, then cancel it."""
        worker, setting = self.worker, self.worker.setting
        began, patience = time.monotonic(), setting.database.patience
        hints.LISTENERS.discard(worker.loop)
        for routine in (self._claiming, self._listening, self._sweeping):
            routine.stop()
        self._hand_back()
        self._claiming.join(began + patience)
        self._wait_for_work(began + setting.options.shutdown_timeout.total_seconds(), hurry)
        for attempt in worker.holdings.active():
            if not attempt.cause:
                attempt.interrupt(Stop(SHUTDOWN, JobCancelled("the worker is stopping")), time.monotonic())
        worker.watchdog.bell.set()
        self._wait_for_work(time.monotonic() + SHUTDOWN_GRACE + 1, threading.Event())
        self._close(time.monotonic() + 1)
        log.info("worker %s stopped", setting.worker)

    def _listen(self) -> float:
        loop, database = self.worker.loop, self.worker.setting.database
        if database.dialect.notifies:
            # What was committed while we were not listening is found by one more look.
            hints.listen(database, loop, self._listening.stopped, connected=loop.look_soon)
        return math.inf

    def _hand_back(self) -> None:
        for lane in self.worker.lanes.values():
            self.worker.holdings.hand_back(lane)

    def _wait_for_work(self, until: float, hurry: threading.Event) -> None:
        holdings = self.worker.holdings
        while True:
            holdings.emptied.clear()
            self._hand_back()
            if not holdings.active() or hurry.is_set() or time.monotonic() >= until:
                return
            holdings.emptied.wait(min(0.05, until - time.monotonic()))

    def _close(self, until: float) -> None:
        for routine in self._supporting:
            routine.stop()
        for runner in self._runners:
            runner.close()
        for routine in (*self._supporting, self._sweeping, self._listening):
            routine.join(until)
        # The database may be what went wrong, and a row that is left expires by itself.
        leaving = threading.Thread(target=self._leave, name="deadpool-leave", daemon=True)
        leaving.start()
        leaving.join(1)

    def _leave(self) -> None:
        try:
            self.worker.heartbeat.leave()
        except Exception as error:
            self.worker.setting.reporter.trouble("leaving", error)
