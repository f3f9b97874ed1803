"""A worker on real threads: starting it, and stopping it cleanly."""

import asyncio
import logging
import math
import threading
import time

from deadpool.executor.routine import Routine
from deadpool.executor.runners import Tasks, Threads
from deadpool.executor.watchdog import SHUTDOWN_GRACE
from deadpool.executor.worker import Worker
from deadpool.store import hints

log = logging.getLogger("deadpool")


class Service:
    """Starts at once."""

    def __init__(self, worker: Worker, event_loop: asyncio.AbstractEventLoop | None) -> None:
        self.worker = worker
        setting, holdings, lanes = worker.setting, worker.holdings, worker.lanes.values()
        self._runners: list[Threads | Tasks] = [Threads(setting, holdings, worker.threads)]
        if any(lane.spec.is_async for lane in lanes):
            self._tasks = Tasks(setting, holdings, worker.tasks, event_loop)
            self._runners.append(self._tasks)
        self._listening = Routine(setting, "listener", self._listen, threading.Event())
        self._claiming = Routine(
            setting, "loop", lambda: min(worker.step(), worker.loop.until_poll()), worker.loop.bell
        )
        self._sweeping = Routine(setting, "sweeper", worker.sweeper.step, worker.sweeper.bell)
        self._supporting = [
            Routine(setting, "recorder", holdings.recorder.step, holdings.recorder.bell),
            Routine(setting, "keeper", worker.keeper.step, worker.keeper.bell, setting.lease_seconds / 3),
            Routine(setting, "watchdog", worker.watchdog.step, worker.watchdog.bell, worker.watchdog.longest_nap),
            Routine(setting, "prober", self._probe, holdings.outages.bell, 1.0),
            Routine(setting, "heartbeat", worker.heartbeat.step, worker.heartbeat.bell),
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
        self.worker.hand_back()
        self._claiming.join(began + patience)
        self._wait_for_work(began + setting.options.shutdown_timeout.total_seconds(), hurry)
        worker.holdings.cancel_all()
        worker.watchdog.bell.set()
        self._wait_for_work(time.monotonic() + SHUTDOWN_GRACE + 1, threading.Event())
        self._close(time.monotonic() + 1)
        log.info("worker %s stopped", setting.worker)

    def _probe(self) -> float:
        return self.worker.probe(lambda work: self._tasks.call(work))

    def _listen(self) -> float:
        loop, database = self.worker.loop, self.worker.setting.database
        if database.dialect.notifies:
            # What was committed while we were not listening is found by one more look.
            hints.listen(database, loop, self._listening.stopped, connected=loop.look_soon)
        return math.inf

    def _wait_for_work(self, until: float, hurry: threading.Event) -> None:
        holdings = self.worker.holdings
        while True:
            holdings.emptied.clear()
            self.worker.hand_back()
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
