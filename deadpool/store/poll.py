"""The poll: two statements that tell a worker all that is due, however many jobs it has."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, select

from deadpool.model.column_types import DatabaseNow
from deadpool.model.intent import CANCELLED
from deadpool.rules.planning import Plan
from deadpool.store.db.database import Database
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query
from deadpool.store.plans import PLAN_COLUMNS
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.table import QueueTable, backlog_columns, earliest, in_state, is_claimed
from deadpool.store.schema.tables import jobs, ledger


class Backlog(NamedTuple):
    """When a job's oldest pending row is due, and its first that is not due yet."""

    oldest: datetime | None
    upcoming: datetime | None


@dataclass(slots=True)
class Poll:
    """What one poll found. Plans and backlogs are by job."""

    plans: dict[str, Plan] = field(default_factory=dict)
    backlogs: dict[str, Backlog] = field(default_factory=dict)
    first_expiry: dict[QueueTable, datetime | None] = field(default_factory=dict)
    any_cancelled: bool = False
    """Whether any running row has been cancelled."""
    errors: dict[QueueTable, Exception] = field(default_factory=dict)


class Poller:
    """The poll's statements for one worker's queues, built once."""

    def __init__(self, database: Database, queues: Collection[Queue]) -> None:
        self._database = database
        self._one_of_each_table = list({queue.table: queue for queue in queues}.values())
        self._jobs = select(*PLAN_COLUMNS, *backlog_columns(ledger.c, ledger.c.job == jobs.c.name))
        self._tables = _of_tables(self._one_of_each_table)

    def poll(self) -> Poll:
        poll = Poll()
        self._database.read(lambda transaction: self._read_jobs(transaction, poll))
        try:
            self._read_tables(self._tables, self._one_of_each_table, poll, after_failure=False)
        except Exception:
            # One table that has been dropped or altered must not stop the jobs of the others.
            for queue in self._one_of_each_table:
                try:
                    self._read_tables(_of_tables([queue]), [queue], poll, after_failure=True)
                except Exception as error:
                    poll.errors[queue.table] = error
        return poll

    def _read_jobs(self, transaction: Transaction, poll: Poll) -> None:
        for row in transaction.execute(self._jobs, {"dp_now": transaction.clock.now()}).all():
            poll.plans[row[0]] = Plan(*row[:-2])
            poll.backlogs[row[0]] = Backlog(*row[-2:])

    def _read_tables(self, query: Query, queues: Sequence[Queue], poll: Poll, *, after_failure: bool) -> None:
        values: list[Any] = []

        def read_time_and_values(transaction: Transaction) -> Any:
            time, *values[:] = transaction.execute(query, {"dp_now": transaction.clock.now()}).one()
            return time

        for queue in queues:
            queue.before_poll(after_failure=after_failure)
        self._database.read(lambda transaction: transaction.clock.read(lambda: read_time_and_values(transaction)))
        for queue in queues:
            poll.first_expiry[queue.table] = values.pop(0)
            poll.any_cancelled |= values.pop(0) is not None
            if queue.backlog_columns:
                poll.backlogs[queue.spec.name] = Backlog(values.pop(0), values.pop(0))


def _of_tables(queues: Sequence[Queue]) -> Query:
    columns: list[ColumnElement[Any]] = [DatabaseNow()]
    for queue in queues:
        c = queue.table.c
        columns.append(earliest(c.job_lease_until, is_claimed(c)))
        columns.append(earliest(c.job_lease_until, is_claimed(c), in_state(c, CANCELLED)))
        columns += queue.backlog_columns
    return select(*columns)
