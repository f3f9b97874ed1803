"""What is wrong with a worker, the heartbeat that tells other processes, and what `health()` makes of it all."""

import threading
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from deadpool.executor.attempts.tracker import AttemptTracker
from deadpool.executor.dispatch.dispatcher import Dispatcher
from deadpool.executor.maintenance import deadlines
from deadpool.executor.maintenance.outages import Outages
from deadpool.executor.maintenance.troubles import Troubles
from deadpool.executor.options import Options
from deadpool.executor.reporting.events import Events
from deadpool.grouping import grouped
from deadpool.model.errors import UsageError
from deadpool.model.records import WorkerRecord
from deadpool.model.spec import Spec
from deadpool.model.text import headline, printable
from deadpool.store import Clock, Queue, Store

MOST_ABANDONED_NAMED, MOST_FAILED_NAMED = 20, 5


class WorkerHealth:
    """Lists what is wrong with one worker. Any thread may ask."""

    def __init__(
        self,
        worker_id: str,
        clock: Clock,
        options: Options,
        *,
        dispatcher: Dispatcher,
        tracker: AttemptTracker,
        outages: Outages,
        troubles: Troubles,
        events: Events,
    ) -> None:
        self._worker_id, self._clock, self._stalled_after = worker_id, clock, options.stalled_after
        self._dispatcher, self._tracker, self._outages = dispatcher, tracker, outages
        self._troubles, self._event_queue = troubles, events.queue

    def problems(self) -> list[str]:
        abandoned, found = self._tracker.abandoned.copy(), []
        for spec, attempts in grouped(abandoned, lambda attempt: attempt.spec).items():
            named = attempts[:MOST_ABANDONED_NAMED]
            found += [f"{spec.name} {each.claims[0].id!r} was abandoned and is still running" for each in named]
            if self._tracker.has_too_many_abandoned(spec):
                found.append(f"{spec.name} claims nothing, since {len(attempts)} abandoned attempts are still running")
        for route in self._outages.down():
            if error := route.error:
                found.append(f"it cannot commit, and starts nothing: {headline(error)}")
        for outcome in self._tracker.recorder.oldest_unwritten():
            if (seconds := self._clock.monotonic() - outcome.queued_at) > self._stalled_after:
                found.append(f"{outcome.claim.job} has an outcome that has waited {seconds:.0f} s to be written")
        found += self._troubles.problems() + self._event_queue.problems() + self._dispatcher.stalls.problems
        return self._with_worker_id(found)

    def warnings(self) -> list[str]:
        found = self._troubles.warnings() + self._event_queue.warnings() + self._dispatcher.stalls.warnings
        return self._with_worker_id(found)

    def _with_worker_id(self, sentences: list[str]) -> list[str]:
        return [f"worker {self._worker_id}: {each}" for each in sentences]


class Heartbeat:
    """Shows other processes that this worker is alive, what is wrong with it, and when its intent jobs succeeded."""

    def __init__(
        self, store: Store, options: Options, worker: WorkerRecord, events: Events, health: WorkerHealth
    ) -> None:
        self._store, self._options, self._worker = store, options, worker
        self._events, self._health = events, health
        self._stored_successes: dict[str, datetime] = {}
        self.wakeup = threading.Event()

    def step(self) -> float:
        self._events.log.write_counts()
        worker = replace(self._worker, problems=self._health.problems(), warnings=self._health.warnings())
        successes = self._new_successes()
        self._store.workers.heartbeat(worker, self._options.lease, successes)
        self._stored_successes |= successes
        self._events.throughput.store(self._store)
        return min(self._options.lease_seconds / 3, 10)

    def leave(self) -> None:
        try:
            self._store.workers.leave(self._worker.id, self._new_successes())
            self._events.throughput.store(self._store)
        except Exception as error:
            self._events.trouble("leaving", error)

    def _new_successes(self) -> dict[str, datetime]:
        return {
            job: at for job, at in self._events.last_successes.copy().items() if at != self._stored_successes.get(job)
        }


def in_database(store: Store, specs: Collection[Spec], worker_here: str | None) -> tuple[list[str], list[str]]:
    """The problems and the warnings of the database, of these jobs' other workers, and of jobs that have none."""
    names = {spec.name for spec in specs}
    try:
        store.open()
        alive = store.workers.alive()
        served = {job for worker in alive for job in worker.jobs}
        of_intents = [store.queue(spec) for spec in specs if spec.model]
        # Any further look at a locked table would wait. If the lock lasts, the job's workers say so.
        locked = list(filter(store.schema.is_locked, of_intents))
        readable = [queue for queue in of_intents if queue not in locked]
        problems = [
            f"{queue.spec.name} has no live worker, and its table {queue.table.name} is locked"
            for queue in locked
            if queue.spec.name not in served
        ]
        problems += [each for queue in readable for each in _of_table(store, queue, queue.spec.name in served)]
        in_ledger = [store.queue(spec) for spec in specs if not spec.model]
        problems += _unserved(store, [queue for queue in in_ledger if queue.spec.name not in served])
        problems += [each for queue in in_ledger for each in _overdue(store, queue)]
        warnings = _of_old_workers(store, specs, alive)
    except UsageError as error:
        return [str(error)], []
    except Exception as error:
        return [f"the database is unreachable: {headline(error)}"], []
    others = [worker for worker in alive if worker.id != worker_here and names & set(worker.jobs)]
    problems += [each for worker in others for each in worker.problems]
    warnings += [each for worker in others for each in worker.warnings]
    warnings += [each for queue in readable for each in _blocked_streams(store, queue)]
    return problems, warnings + _orphans(store, names | served) + _orphaned_stages(store, specs, served)


def _of_table(store: Store, queue: Queue, has_worker: bool) -> list[str]:
    store.open([queue.spec])
    return (
        store.schema.hidden_tables([queue]) + ([] if has_worker else _unserved(store, [queue])) + _overdue(store, queue)
    )


def _overdue(store: Store, queue: Queue) -> list[str]:
    overdue = store.admin.overdue(queue) if queue.spec.deadline else None
    return [deadlines.sentence(queue.spec, overdue)] if overdue and overdue.number else []


def _unserved(store: Store, unserved: list[Queue]) -> list[str]:
    statuses = store.admin.statuses(unserved, cap=1) if unserved else []
    return [
        f"{each.name} has overdue work and no live worker"
        for each in statuses
        if not each.paused and (each.lag or each.running or store.admin.has_rerun_requests(each.name))
    ]


def _orphans(store: Store, known: set[str]) -> list[str]:
    try:
        names = store.admin.orphaned_names(known)
    except Exception as error:
        return [f"the rows of removed jobs cannot be read: {headline(error)}"]
    fix = "if it was renamed, register a job under that name until they are done"
    return [f"{printable(name)} has due rows, but no live worker has a job of that name; {fix}" for name in names]


def _orphaned_stages(store: Store, specs: Collection[Spec], served: set[str]) -> list[str]:
    warnings = []
    for alike in grouped([spec for spec in specs if spec.stage], lambda spec: spec.model).values():
        queues = list(map(store.queue, alike))
        table = queues[0].table.name
        try:
            stages = store.admin.orphaned_stages(queues, served)
        except Exception as error:
            warnings.append(f"the stages of {table} cannot be read: {headline(error)}")
        else:
            warnings += [
                f"{table} has due rows at the stage {each!r}, which no live worker has a job for" for each in stages
            ]
    return warnings


def _blocked_streams(store: Store, queue: Queue) -> list[str]:
    spec = queue.spec
    if not spec.streams or spec.streams.skip_failed:
        return []
    try:
        ids = store.admin.failed_heads(queue)
    except Exception as error:
        return [f"the streams of {spec.name} cannot be read: {headline(error)}"]
    named = ", ".join(printable(str(id)) for id in ids[:MOST_FAILED_NAMED])
    more = " and more" if len(ids) > MOST_FAILED_NAMED else ""
    waiting = f"{spec.name} has streams that wait for its failed row(s) {named}{more}; retry or cancel those"
    return [waiting] if ids else []


def _of_old_workers(store: Store, specs: Collection[Spec], alive: list[WorkerRecord]) -> list[str]:
    """A worker of 0.1 works on the same rows, and knows nothing of what later releases have added."""
    warnings = []
    for spec in specs:
        old = [worker.id for worker in alive if worker.release is None and spec.name in worker.jobs]
        if old and (new := _new_since_first_release(store, spec)):
            ignored = f"which its workers of Deadpool 0.1 ignore; upgrade {', '.join(old)}"
            warnings.append(f"{spec.name} has {' and '.join(new)}, {ignored}")
    return warnings


def _new_since_first_release(store: Store, spec: Spec) -> list[str]:
    uses = {
        "a deadline": spec.deadline,
        "a priority": spec.priority,
        "unique": spec.unique,
        "a stage": spec.stage,
        "streams": spec.streams,
        "a misfire policy": spec.catches_up_after_pause or (spec.model and spec.misfire),
        "a typed payload": spec.has_typed_payload,
        "held tenants": store.admin.held_tenants(store.queue(spec)),
        "requests to rerun rows": store.admin.has_rerun_requests(spec.name),
    }
    return [name for name, is_used in uses.items() if is_used]
