"""Requests from the application and from operators: each opens the tables, does its work and wakes the workers."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from deadpool.model.column_types import is_plain
from deadpool.model.errors import NotFound, Refused
from deadpool.model.listing import ALL_TENANTS, Page, RowFilter
from deadpool.model.records import JobStatus, NextUp, Occurrence
from deadpool.rules.deadlines import Overdue
from deadpool.store import requests
from deadpool.store.admin import (
    blocked_streams,
    commands,
    cursors,
    history,
    listing,
    orphans,
    outlook,
    removed_jobs,
    status,
    submit,
    tenants,
)
from deadpool.store.db.database import Database
from deadpool.store.db.errors import Busy
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues import reruns
from deadpool.store.queues.first_instants import Decide
from deadpool.store.queues.ledger import LedgerQueue
from deadpool.store.queues.lookup import RowId, as_plain, find, read_id, stored_id
from deadpool.store.queues.queue import Queue
from deadpool.store.schema.migrations import Schema
from deadpool.store.wakeups import Wakeups
from deadpool.store.workers import Workers

T = TypeVar("T")


class Admin:
    def __init__(self, database: Database, schema: Schema, workers: Workers, wakeups: Wakeups) -> None:
        self._database, self._schema, self._workers, self._wakeups = database, schema, workers, wakeups

    def add(self, queue: Queue, occurrences_at: submit.OccurrencesAt) -> list[int]:
        """Add occurrences, all or none, and return their ids in order."""
        with self._changing(queue):
            return self._database.write(lambda each: LedgerQueue.insert(each, occurrences_at(each.read_clock())))

    def add_within(self, queue: Queue, occurrences_at: submit.OccurrencesAt, session: Session) -> list[int]:
        """`add`, in the caller's transaction."""
        return submit.within(
            self._schema, queue, lambda each: LedgerQueue.insert(each, occurrences_at(each.read_clock())), session
        )

    def rerun(self, queue: Queue, id: object, session: Session | None) -> None:
        """With a session, the row is not looked for, since that session may be about to add it."""
        job, column = queue.spec.name, queue.table.id
        if queue.spec.model and isinstance(id, queue.spec.model):
            raise NotFound(f"rerun takes the row's id, not the {type(id).__name__} itself")
        if session is None:
            with self._changing_row(queue, id) as row_id:
                found = stored_id(queue, row_id)
                self._database.write(lambda transaction: reruns.request(transaction, queue, found))
            return
        if id is None or (found := as_plain(column, id) if is_plain(column.type) else id) is None:
            raise NotFound(f"{job} has no row with the id {id!r}; a new row has its id after session.flush()")
        submit.within(self._schema, queue, lambda transaction: reruns.request(transaction, queue, found), session)

    def has_rerun_requests(self, job: str) -> bool:
        jobs = self._database.tables.jobs
        asked = select(jobs.c.name).where(jobs.c.name == job, reruns.has_rerun_request(self._database.tables))
        return self._database.read(lambda transaction: transaction.execute(asked).first()) is not None

    def pause_tenant(self, queue: Queue, tenant: object) -> None:
        tenant = self.read_tenant(queue, tenant)
        self._change_holds(queue, lambda transaction: queue.holds.add(transaction, tenant, None))

    def resume_tenant(self, queue: Queue, tenant: object) -> None:
        tenant = self.read_tenant(queue, tenant)
        self._change_holds(queue, lambda transaction: queue.holds.remove(transaction, tenant))

    def held_tenants(self, queue: Queue) -> tuple[Any, ...]:
        self._schema.open()
        return self._database.read(lambda transaction: tenants.held(transaction, queue))

    def backfill(self, queue: Queue, instants: Sequence[datetime]) -> list[int]:
        """Add an occurrence for each instant that is past, and has none that is done or still to run."""
        with self._changing(queue):
            return self._database.write(lambda transaction: submit.backfill(transaction, queue.spec.name, instants))

    def retry(self, queue: Queue, id: object, instant: datetime | None) -> None:
        with self._changing_row(queue, id) as row_id:
            commands.retry(queue, row_id, instant)

    def dismiss(self, queue: Queue, id: object, instant: datetime) -> None:
        """Mark the record of a recurring row's instant as cancelled."""
        with self._changing(queue):
            commands.dismiss(queue, id, instant)

    def retry_failed(self, queue: Queue, wanted: RowFilter) -> int:
        with self._changing(queue):
            return commands.retry_failed(queue, wanted)

    def cancel(self, queue: Queue, id: object, patience: float) -> None:
        """Cancel a row. If it is locked, ask its worker to stop its attempt, and keep trying for `patience` seconds."""
        deadline, asked = time.monotonic() + patience, None
        with self._changing_row(queue, id) as row_id, ExitStack() as stored:
            while True:
                with suppress(Busy):
                    return self._database.write(lambda each: commands.cancel(each, queue, row_id), within=0)
                if time.monotonic() > deadline:
                    so_far = "its worker was asked to stop it, and has not so far" if asked else "nothing was changed"
                    raise Refused(
                        f"{queue.spec.name} {id} is locked by a transaction that has not ended in {patience:.0f} s; "
                        f"{so_far}, so look at its state and try again"
                    )
                request = self._database.read(lambda transaction: commands.cancel_request(transaction, queue, row_id))
                if request and request != asked:
                    stored.enter_context(requests.stored(self._database, asked := request))
                    for worker in self._wakeups.subscribers():
                        worker.cancel(request)
                    self._wakeups.send(queue.topic)

    def reschedule(self, queue: Queue, id: object, at: datetime | None, first_instant: Decide) -> None:
        with self._changing_row(queue, id) as row_id:
            commands.reschedule(queue, row_id, at, first_instant)

    def pause(self, queue: Queue) -> None:
        with self._changing(queue):
            commands.set_paused(queue, True)
            for worker in self._wakeups.subscribers():
                worker.release_unstarted(queue.topic)

    def resume(self, queue: Queue) -> None:
        with self._changing(queue):
            commands.resume(queue)

    def forget(self, name: str) -> int:
        self._schema.open()
        self._database.read(Transaction.read_clock)
        return removed_jobs.forget(self._database, name)

    def get(self, queue: Queue, id: object) -> Occurrence:
        self._schema.open([queue])
        return history.get(queue, read_id(queue, id))

    def read_tenant(self, queue: Queue, tenant: object) -> Any:
        """The value of the tenant column that somebody means. `ALL_TENANTS` stays as it is."""
        if tenant is ALL_TENANTS:
            return tenant
        self._schema.open([queue])
        return tenants.read_tenant(queue, tenant)

    def occurrences(self, queue: Queue, wanted: RowFilter, before: Occurrence | None, limit: int) -> list[Occurrence]:
        self._schema.open([queue])
        return listing.occurrences(queue, wanted, cursors.after(queue, wanted, before) if before else None, limit)

    def page(self, queue: Queue, wanted: RowFilter, cursor: str | None, limit: int) -> Page:
        """As `occurrences`, at a bounded cost. The page does not know of a newer one."""
        self._schema.open([queue])
        rows, older, looked_back_to = listing.page(
            queue, wanted, None if cursor is None else cursors.from_text(queue, cursor), limit
        )
        return Page(rows, older and cursors.to_text(older), None, looked_back_to)

    def count_failed(self, queue: Queue, wanted: RowFilter) -> int:
        return self._look(queue, lambda each: commands.count_failed(each, queue, wanted, status.COUNT_CAP))

    def next_up(self, queue: Queue) -> NextUp | None:
        return self._look(queue, lambda transaction: outlook.next_up(transaction, queue))

    def ids_with_dead_worker(self, queue: Queue) -> set[Any]:
        self._schema.open()
        alive = {worker.id for worker in self._workers.alive()}
        return self._look(queue, lambda transaction: outlook.ids_with_dead_worker(transaction, queue, alive))

    def early_instant(self, queue: Queue, id: object) -> datetime | None:
        self._schema.open([queue])
        row_id = read_id(queue, id)
        return self._database.read(lambda transaction: outlook.early_instant(transaction, queue, row_id))

    def statuses(self, queues: Collection[Queue], cap: int = status.COUNT_CAP) -> list[JobStatus]:
        self._schema.open(queues)
        alive = self._workers.alive()
        return self._database.read(lambda transaction: status.statuses(transaction, queues, alive, cap))

    def overdue(self, queue: Queue) -> Overdue:
        return self._look(queue, lambda transaction: status.overdue_now(transaction, queue))

    def orphaned_names(self, known: Collection[str]) -> list[str]:
        """The names, apart from these, under which rows are due: those of jobs that were renamed or removed."""
        return self._database.read_unless_locked(lambda transaction: orphans.names_with_due_rows(transaction, known))

    def orphaned_stages(self, queues: Sequence[Queue], known: Collection[str]) -> list[str]:
        """The stages of these jobs' one table at which rows are due, apart from theirs and the known jobs'."""
        return self._database.read_unless_locked(lambda each: orphans.stages_with_due_rows(each, queues, known))

    def failed_heads(self, queue: Queue) -> list[Any]:
        """The ids of the latest failed rows that block others of their stream."""
        return self._database.read_unless_locked(lambda each: blocked_streams.failed_heads(each, queue))

    def backlog_by_tenant(self, queue: Queue, limit: int, offset: int, among: int) -> list[tuple[Any, int]]:
        """The tenants with most rows in the oldest `among` of the job's pending ones."""
        return self._look(queue, lambda transaction: status.backlog_by_tenant(transaction, queue, limit, offset, among))

    def latest_ended(self, queue: Queue, limit: int) -> list[Occurrence]:
        """The rows that ended last, newest first."""
        return self._look(queue, lambda transaction: history.latest_ended(transaction, queue, limit))

    def _look(self, queue: Queue, read: Callable[[Transaction], T]) -> T:
        self._schema.open([queue])
        return self._database.read(read)

    def _change_holds(self, queue: Queue, write: Callable[[Transaction], None]) -> None:
        with self._changing(queue):
            self._database.write(write)
            self._database.read(lambda transaction: queue.holds.refresh(transaction, are_any=True))

    @contextmanager
    def _changing(self, queue: Queue) -> Iterator[None]:
        self._schema.open([queue])
        yield
        self._wakeups.send(queue.topic)

    @contextmanager
    def _changing_row(self, queue: Queue, id: object) -> Iterator[RowId]:
        try:
            with self._changing(queue):
                yield (row_id := read_id(queue, id))
                if streams := queue.streams:  # The row may have been holding its stream.
                    with suppress(Busy, NotFound):
                        row = self._database.read(lambda each: find(each, queue, select(streams.column), row_id))
                        streams.unpark([row[0]])
        except Busy as error:
            raise Refused(
                f"{queue.spec.name} {id} is locked by a transaction, such as that of a running job which has flushed "
                "its writes; nothing was changed, so try again when that has ended"
            ) from error
