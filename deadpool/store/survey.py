"""The poll: two statements that tell a worker all that is due, however many jobs it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, ScalarSelect, bindparam, select
from sqlalchemy.exc import DBAPIError

from deadpool.model.columns import DatabaseNow
from deadpool.model.intent import CANCELLED, PENDING
from deadpool.store.database import Database
from deadpool.store.link import Link, Query
from deadpool.store.plans import PLAN_COLUMNS, Plan
from deadpool.store.queue import Queue, first, in_state, is_held
from deadpool.store.tables import jobs, ledger
from deadpool.store.tidying import Tidier


class Backlog(NamedTuple):
    """When a job's oldest pending row is due, and its first that is not due yet."""

    oldest: datetime | None
    upcoming: datetime | None


@dataclass(slots=True)
class Findings:
    plans: dict[str, Plan] = field(default_factory=dict)
    backlogs: dict[str | Queue, Backlog] = field(default_factory=dict)
    """By job for the ledger, and by queue for intents."""
    first_expiry: dict[Queue, datetime | None] = field(default_factory=dict)
    cancels: bool = False
    """Whether any running row has been cancelled."""
    errors: dict[Queue, Exception] = field(default_factory=dict)


class Survey:
    """The statements for one worker's queues, built once."""

    def __init__(self, database: Database, queues: Sequence[Queue]) -> None:
        self._database, self._queues = database, queues
        self._jobs = select(*PLAN_COLUMNS, *_backlog(ledger.c, ledger.c.job == jobs.c.name))
        self._all = _of_queues(queues)
        as_text = [queue for queue in queues if queue.model and database.dialect.one_writer]
        self._tidiers = {
            each: Tidier(database, each) for each in as_text if each.table.dialect_options["sqlite"]["with_rowid"]
        }

    def take(self) -> Findings:
        findings = Findings()
        self._database.read(lambda link: self._read_jobs(link, findings))
        try:
            self._read_queues(self._all, self._queues, findings)
        except Exception as error:
            # An UPDATE may have left a time that cannot be read.
            for tidier in () if isinstance(error, DBAPIError) else self._tidiers.values():
                tidier.start_over()
            self._read_each_queue(findings)
        return findings

    def _read_each_queue(self, findings: Findings) -> None:
        """One table that has been dropped or altered must not stop the jobs of the others."""
        for queue in self._queues:
            try:
                self._read_queues(_of_queues([queue]), [queue], findings)
            except Exception as error:
                findings.errors[queue] = error

    def _read_jobs(self, link: Link, findings: Findings) -> None:
        for row in link.execute(self._jobs, {"dp_now": link.clock.now()}).all():
            findings.plans[row[0]] = Plan(*row[:-2])
            findings.backlogs[row[0]] = Backlog(*row[-2:])

    def _read_queues(self, statement: Query, queues: Sequence[Queue], findings: Findings) -> None:
        values: list[Any] = []

        def ask(link: Link) -> Any:
            values[:] = link.execute(statement, {"dp_now": link.clock.now()}).one()
            return values.pop(0)

        for queue in self._tidiers.keys() & queues:
            self._tidiers[queue].tidy()
        self._database.read(lambda link: link.clock.read(lambda: ask(link)))
        for queue in queues:
            findings.first_expiry[queue] = values.pop(0)
            findings.cancels |= values.pop(0) is not None
            if queue.model:
                findings.backlogs[queue] = Backlog(values.pop(0), values.pop(0))


def _backlog(c: Any, *scope: ColumnElement[bool]) -> list[ScalarSelect[Any]]:
    pending = (in_state(c, PENDING), *scope)
    return [first(c.job_due_at, *pending), first(c.job_due_at, *pending, c.job_due_at > bindparam("dp_now"))]


def _of_queues(queues: Sequence[Queue]) -> Query:
    columns: list[ColumnElement[Any]] = [DatabaseNow()]
    for queue in queues:
        c = queue.c
        columns += [first(c.job_lease_until, is_held(c)), first(c.job_lease_until, is_held(c), in_state(c, CANCELLED))]
        columns += _backlog(c) if queue.model else []
    return select(*columns)
