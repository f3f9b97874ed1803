"""Builds a worker's parts, and gives each what it needs."""

import os
import secrets
import socket
from collections.abc import Callable, Sequence

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.attempts.watchdog import Watchdog
from deadpool.executor.dispatch.claimer import Claimer
from deadpool.executor.dispatch.dispatcher import Dispatcher
from deadpool.executor.dispatch.job_state import JobState
from deadpool.executor.dispatch.planner import Planner
from deadpool.executor.dispatch.recovery import Recovery
from deadpool.executor.inbox import Inbox
from deadpool.executor.maintenance.health import Heartbeat, WorkerProblems
from deadpool.executor.maintenance.leases import LeaseRenewer
from deadpool.executor.maintenance.outages import Outages, Prober
from deadpool.executor.maintenance.pruner import Pruner
from deadpool.executor.options import Options
from deadpool.executor.reporting.events import Events
from deadpool.executor.reporting.tracing import Tracer
from deadpool.executor.runners.runner import Runners
from deadpool.store import Queue, Store, WorkerRecord

MakeRunners = Callable[[AttemptTracker, Inbox, Tracer], Runners]


class Worker:
    """One running pool in one process. Building it registers it and its jobs in the database, and starts no thread.

    `WorkerThreads` calls its parts' `step()` on threads, and a `Simulation` calls them in turn.
    """

    def __init__(
        self, store: Store, queues: Sequence[Queue], options: Options, events: Events, make_runners: MakeRunners
    ) -> None:
        # Host and process repeat in containers; the random part keeps a restarted worker from being its predecessor.
        self.id = f"{socket.gethostname()[:50]}:{os.getpid()}:{secrets.token_hex(4)}"
        self.events, clock, specs = events, store.clock, [queue.spec for queue in queues]
        record = WorkerRecord(self.id, store.workers.register(queues), [spec.name for spec in specs], [])

        self.inbox, tracer, outages = Inbox(), Tracer(), Outages(store, specs)
        self.tracker = AttemptTracker(clock, options, events, self.inbox, outages)
        self.runners = make_runners(self.tracker, self.inbox, tracer)
        self.renewer = LeaseRenewer(clock, options, events, self.tracker)
        self.prober = Prober(store, events, self.inbox, outages, self.tracker, self.runners)
        self.pruner = Pruner(store, queues, options, events)

        jobs = {queue.spec.name: JobState(queue, self.runners.for_perform(queue.spec)) for queue in queues}
        self.dispatcher = Dispatcher(
            jobs=jobs,
            inbox=self.inbox,
            poller=store.poller(queues),
            planner=Planner(store, specs, record, events),
            recovery=Recovery(clock, options, self.id, jobs, self.tracker, self.runners),
            claimer=Claimer(clock, options, self.id, jobs, events, self.tracker, outages),
            tracker=self.tracker,
            renewer=self.renewer,
            tracer=tracer,
            events=events,
            clock=clock,
            options=options,
        )
        self.problems = WorkerProblems(self.id, clock, options, self.dispatcher, self.tracker, outages)
        self.heartbeat = Heartbeat(store, options, record, events, self.problems)
        self.watchdog = Watchdog(store, options, specs, self.tracker, self.runners, self.renewer, self.heartbeat)
        self.heartbeat.step()
