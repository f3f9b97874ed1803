"""Runs a worker's parts on threads, and stops them in the order that loses no work."""

import logging
import math
import os
import socket
import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from contextlib import closing

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.attempts.watchdog import SHUTDOWN_GRACE
from deadpool.executor.daemon_threads import DaemonThreads
from deadpool.executor.inbox import Inbox, PollRequested
from deadpool.executor.maintenance.troubles import Activity
from deadpool.executor.options import Options
from deadpool.executor.periodic import PeriodicThread
from deadpool.executor.reporting import logs
from deadpool.executor.reporting.events import Events
from deadpool.executor.reporting.tracing import Tracer
from deadpool.executor.runners.runner import Runners
from deadpool.executor.runners.tasks import TaskRunner
from deadpool.executor.runners.threads import ThreadRunner
from deadpool.executor.worker import Worker
from deadpool.model.text import headline
from deadpool.store import Queue, Store

CLAIM_GRACE = 2.0


class WorkerThreads:
    """A worker and its threads. `Lifecycle` calls `start` at most once, and `stop` once."""

    def __init__(
        self, store: Store, queues: Sequence[Queue], options: Options, event_loop: AbstractEventLoop | None
    ) -> None:
        def make_runners(tracker: AttemptTracker, inbox: Inbox, tracer: Tracer) -> Runners:
            tasks = TaskRunner(options.tasks, store, options, tracker, inbox, tracer, event_loop)
            return Runners(ThreadRunner(options.threads, store, options, tracker, inbox, tracer, tasks), tasks)

        def thread(name: str, step: Callable[[], float], wakeup: threading.Event, longest: float) -> PeriodicThread:
            pause = options.pause_after_error
            return PeriodicThread(name, step, wakeup, worker.troubles, wait_after_error=pause, longest_wait=longest)

        self._store, self._options, self._queues = store, options, queues
        self._bulkhead_threads = DaemonThreads("bulkhead")
        self.worker = worker = Worker(store, queues, options, Events, make_runners, self._bulkhead_threads)
        self._dispatcher = thread("dispatcher", self._dispatch, worker.inbox.wakeup, math.inf)
        self._listener = thread("listener", self._listen, threading.Event(), math.inf)
        self._stop_sender, self._stop_receiver = socket.socketpair()
        """The listener waits on a socket, and so only another socket can wake it."""
        self._until_the_stop = [self._listener, thread("pruner", worker.pruner.step, worker.pruner.wakeup, math.inf)]
        if any(queue.spec.deadline for queue in queues):
            self._until_the_stop.append(thread("deadlines", worker.deadlines.step, worker.deadlines.wakeup, math.inf))
        self._until_the_end = [
            thread("recorder", worker.tracker.recorder.step, worker.tracker.recorder.wakeup, math.inf),
            thread("renewer", worker.renewer.step, worker.renewer.wakeup, options.lease_seconds / 3),
            thread("watchdog", worker.watchdog.step, worker.tracker.interrupted, worker.watchdog.longest_wait),
            thread("prober", worker.prober.step, worker.prober.wakeup, 1.0),
            thread("heartbeat", worker.heartbeat.step, worker.heartbeat.wakeup, math.inf),
        ]

    def start(self) -> None:
        runners = self.worker.runners
        runners.threads.start()
        if any(queue.spec.is_async for queue in self._queues):
            runners.tasks.start()
        self.worker.events.queue.start()
        self._store.wakeups.subscribe(self.worker)
        for thread in (*self._until_the_end, *self._until_the_stop, self._dispatcher):
            thread.start()
        if os.getpid() == 1 and any(queue.spec.isolation == "process" for queue in self._queues):
            warning = "the worker is PID 1, so what its isolated jobs leave stays as zombies; run it under an init"
            logs.write(logging.WARNING, warning)
        logs.write(logging.INFO, "worker %s started with %d job(s)", self.worker.id, len(self._queues))

    def stop(self, in_a_hurry: Callable[[], bool]) -> None:
        """Claim nothing new, release what has not started, wait for the rest, then cancel it."""
        worker, began = self.worker, time.monotonic()
        worker.dispatcher.claimer.stop()
        for thread in (self._dispatcher, *self._until_the_stop):
            thread.stop()
        self._stop_sender.send(b".")
        worker.runners.release_waiting()
        self._dispatcher.join(began + self._store.patience)
        self._end_claims(began + CLAIM_GRACE)
        self._wait_for_attempts(began + self._options.shutdown_timeout.total_seconds(), in_a_hurry)
        worker.tracker.interrupt_for_shutdown()
        self._wait_for_attempts(time.monotonic() + SHUTDOWN_GRACE + 1, lambda: False)
        self._store.wakeups.unsubscribe(worker)
        self._end_threads(time.monotonic() + 1)
        for queue in self._queues:
            queue.note_stop()
        worker.events.log.write_counts()
        # On a thread, since the database may be what went wrong. A worker's row that is left expires by itself.
        leaving = threading.Thread(target=self._leave, name="deadpool-leave", daemon=True)
        leaving.start()
        leaving.join(1)
        worker.events.queue.close(in_a_hurry)
        logs.write(logging.INFO, "worker %s stopped", worker.id)

    def _leave(self) -> None:
        self.worker.heartbeat.leave()
        self.worker.unpark_streams()

    def _dispatch(self) -> float:
        return min(self.worker.dispatcher.step(), self.worker.dispatcher.until_poll())

    def _listen(self) -> float:
        """Pass on other processes' wake-ups. The poll finds what they miss, so a failure is only a warning."""
        try:
            with closing(self._store.wakeups.listen(self._stop_receiver)) as batches:
                for count, topics in enumerate(batches):
                    if self._listener.stopped.is_set():
                        break
                    if not count:
                        self.worker.inbox.send(PollRequested())  # To find what was committed while nobody listened.
                    for topic in topics:
                        self.worker.wake_up(topic)
                    self._listener.note_progress()
        except Exception as error:
            if self._listener.stopped.is_set():
                return math.inf
            self.worker.events.trouble("the listener", error)
            self.worker.troubles.warn(Activity("listening for wake-ups"), f"fails: {headline(error)}")
            return self._options.pause_after_error
        return math.inf

    def _end_claims(self, at: float) -> None:
        """A claim that waits for a locked table would otherwise get its rows when no worker is left to run them."""
        threads = self.worker.dispatcher.claimer.threads_in_claims
        while threads and time.monotonic() < at:
            time.sleep(0.005)
        self._store.give_up(threads.copy())

    def _wait_for_attempts(self, until: float, in_a_hurry: Callable[[], bool]) -> None:
        tracker = self.worker.tracker
        while True:
            tracker.emptied.clear()
            self.worker.runners.release_waiting()
            has_work = self.worker.dispatcher.claimer.threads_in_claims or tracker.active()
            if not has_work or in_a_hurry() or time.monotonic() >= until:
                return
            tracker.emptied.wait(min(0.05, until - time.monotonic()))

    def _end_threads(self, until: float) -> None:
        for thread in self._until_the_end:
            thread.stop()
        for runner in self.worker.runners:
            runner.close()
        self._bulkhead_threads.shutdown()
        for thread in (*self._until_the_end, *self._until_the_stop):
            thread.join(until)
        self._stop_sender.close()
        self._stop_receiver.close()
        self._bulkhead_threads.wait_until_idle(until - time.monotonic())
