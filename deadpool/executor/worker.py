"""Builds a worker's parts, and gives each what it needs."""

import functools
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.attempts.watchdog import Watchdog
from deadpool.executor.bulkheads import Bulkheads
from deadpool.executor.dispatch.claimer import Claimer
from deadpool.executor.dispatch.dispatcher import Dispatcher
from deadpool.executor.dispatch.job_state import JobState
from deadpool.executor.dispatch.planner import Planner
from deadpool.executor.dispatch.recovery import Recovery
from deadpool.executor.dispatch.upkeep import Upkeep
from deadpool.executor.inbox import ROOM_FREED, Inbox, WakeUp
from deadpool.executor.maintenance.deadlines import DeadlineWatch
from deadpool.executor.maintenance.health import Heartbeat, WorkerHealth
from deadpool.executor.maintenance.leases import LeaseRenewer
from deadpool.executor.maintenance.outages import Outages, Prober
from deadpool.executor.maintenance.pruner import Pruner
from deadpool.executor.maintenance.troubles import Troubles
from deadpool.executor.options import Options
from deadpool.executor.reporting.events import Events
from deadpool.executor.reporting.tracing import Tracer
from deadpool.executor.runners.runner import Runners
from deadpool.model.records import WorkerRecord
from deadpool.model.release import release
from deadpool.store import CancelRequest, Clock, Queue, Store

MakeRunners = Callable[[AttemptTracker, Inbox, Tracer], Runners]
MakeEvents = Callable[[Clock, Options, Inbox], Events]


class Worker:
    """One running pool in one process. Building it registers it and its jobs in the database, and starts no thread.

    `WorkerThreads` calls its parts' `step()` on threads, and a `Simulation` calls them one after another.
    """

    def __init__(
        self,
        store: Store,
        queues: Sequence[Queue],
        options: Options,
        make_events: MakeEvents,
        make_runners: MakeRunners,
        bulkhead_threads: Executor,
    ) -> None:
        # Host and process repeat in containers; the random part keeps a restarted worker from being its predecessor.
        self.id = f"{socket.gethostname()[:50]}:{os.getpid()}:{secrets.token_hex(4)}"
        clock, specs = store.clock, [queue.spec for queue in queues]
        self._clock, self._queues = clock, queues
        started_at, names = store.workers.register(queues), [spec.name for spec in specs]
        record = WorkerRecord(id=self.id, started_at=started_at, jobs=names, release=release())

        self.inbox, tracer, outages = Inbox(), Tracer(), Outages(store, specs)
        self.events = events = make_events(clock, options, self.inbox)
        self.troubles = Troubles(clock, events, options.stalled_after)
        make_bulkheads = functools.partial(Bulkheads, bulkhead_threads, self.troubles)
        self.tracker = AttemptTracker(clock, options, events, self.inbox, outages, make_bulkheads)
        self.runners = make_runners(self.tracker, self.inbox, tracer)
        self.runners.keep_reserves(specs)
        self.renewer = LeaseRenewer(clock, options, make_bulkheads, self.tracker)
        self.prober = Prober(store, events, self.inbox, outages, self.tracker, self.runners)
        self.pruner = Pruner(store, queues, options, make_bulkheads)
        self.deadlines = DeadlineWatch(store, queues, options, make_bulkheads)

        jobs = {
            queue.spec.name: JobState(
                queue, self.runners.for_perform(queue.spec), Upkeep(queue, clock, self.tracker, options.poll_seconds)
            )
            for queue in queues
        }
        bulkheads = make_bulkheads(functools.partial(self.inbox.send, ROOM_FREED))
        self.dispatcher = Dispatcher(
            jobs=jobs,
            inbox=self.inbox,
            bulkheads=bulkheads,
            poller=store.poller(queues),
            planner=Planner(store, specs, record, events, bulkheads),
            recovery=Recovery(clock, options, self.id, jobs, self.tracker, self.runners, bulkheads),
            claimer=Claimer(clock, options, self.id, jobs, events, self.tracker, outages, bulkheads, self.troubles),
            tracker=self.tracker,
            renewer=self.renewer,
            tracer=tracer,
            clock=clock,
            options=options,
        )

        self.health = WorkerHealth(
            self.id,
            clock,
            options,
            dispatcher=self.dispatcher,
            tracker=self.tracker,
            outages=outages,
            troubles=self.troubles,
            events=events,
        )
        self.heartbeat = Heartbeat(store, options, record, events, self.health)
        self.watchdog = Watchdog(store, options, specs, self.tracker, self.runners, self.renewer, self.heartbeat)
        self.heartbeat.step()

    def unpark_streams(self) -> None:
        """At a stop: let other workers go on with the streams whose rows have ended since the last claim."""
        for queue in self._queues:
            with suppress(Exception):  # If this fails, another worker's periodic sweep unparks them.
                if queue.streams:
                    queue.streams.unpark_ended()

    # What the store tells the workers of its own process, from any thread

    def wake_up(self, topic: int) -> None:
        self.inbox.send(WakeUp(topic))

    def release_unstarted(self, topic: int) -> None:
        for queue in self._queues:
            if queue.topic == topic:
                runner = self.runners.for_perform(queue.spec)
                line = runner.line(queue.spec)
                line.paused_at = self._clock.monotonic()
                runner.release(line)

    def cancel(self, request: CancelRequest) -> None:
        self.tracker.cancel(request)
