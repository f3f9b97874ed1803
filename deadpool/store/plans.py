"""Each job's place in its schedule, and the ledger rows that moving it on creates."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import Update, insert, select, update

from deadpool.model.intent import DONE, PENDING, RUNNING
from deadpool.store.database import reads, writes
from deadpool.store.dialects import Dialect
from deadpool.store.grouping import grouped
from deadpool.store.link import Link, Query
from deadpool.store.queue import in_state
from deadpool.store.tables import jobs, ledger


class Plan(NamedTuple):
    """A job's row, as far as the planner cares."""

    name: str
    version: int
    paused: bool
    resumed_at: datetime | None
    schedule: str | None
    first_seen_at: datetime | None
    planned_to: datetime | None
    next_at: datetime | None


PLAN_COLUMNS = [jobs.c[name] for name in Plan._fields]
_MOVED = ("resumed_at", "schedule", "first_seen_at", "planned_to", "next_at")


@dataclass(slots=True)
class Move:
    """A new plan, to replace the stored one of the same version, and the rows that go with it."""

    plan: Plan
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def result(self) -> Plan:
        """The stored plan, once this move has been made."""
        return self.plan._replace(version=self.plan.version + 1)


def new_row(job: str, origin: str, scheduled_for: datetime, **columns: Any) -> dict[str, Any]:
    """The columns of a new ledger row. Every row names the same ones, so that many make one INSERT."""
    times = {"job_scheduled_for": scheduled_for, "job_due_at": scheduled_for, "job_finished_at": None}
    plain = {"job_state": PENDING, "impatient": False, "missed": 0, "missed_until": None, "reason": None}
    return {"job": job, "origin": origin, "payload": None, "job_error": None, **times, **plain, **columns}


@writes
def advance(link: Link, moves: Sequence[Move]) -> tuple[list[Plan], list[tuple[Any, dict[str, Any]]]]:
    """Make the moves that no other worker has made first.

    Returns every plan as it now stands, and the id and columns of each new row that records a skip.
    """
    locking, moving = _statements(link.dialect)
    locked = link.execute(locking, {"names": [move.plan.name for move in moves]}).all()
    stored = {row.name: Plan(*row[:-1]) for row in locked}
    backfilled_to = {row.name: row.backfilled_to for row in locked}
    won = [move for move in moves if move.plan.name in stored and stored[move.plan.name].version == move.plan.version]
    stored |= {move.plan.name: move.result for move in won}
    for values, alike in grouped((move.plan for move in won), attrgetter(*_MOVED)).items():
        link.execute(moving, dict(zip(_MOVED, values, strict=True), names=[plan.name for plan in alike]))
    rows = [row for move in won for row in _not_backfilled(link, move.rows, backfilled_to[move.plan.name])]
    skips = [(add(link, row), row) for row in rows if row["missed"]]
    if pending := [row for row in rows if not row["missed"]]:
        link.insert_many(ledger, pending)
    return list(stored.values()), skips


@functools.cache
def _statements(dialect: Dialect) -> tuple[Query, Update]:
    named = dialect.among(jobs.c.name, "names")
    locking = select(*PLAN_COLUMNS, jobs.c.backfilled_to).where(named).order_by(jobs.c.name).with_for_update()
    return locking, update(jobs).where(named).values(version=jobs.c.version + 1)


def add(link: Link, row: dict[str, Any]) -> int:
    key = link.execute(insert(ledger), row).inserted_primary_key
    assert key is not None
    return int(key[0])


def covered(link: Link, job: str, start: datetime, end: datetime) -> set[datetime]:
    """The instants in this range that have a row that is done or still to run."""
    c = ledger.c
    rows = select(c.job_scheduled_for).where(c.job == job, in_state(c, PENDING, RUNNING, DONE))
    return set(link.execute(rows.where(c.job_scheduled_for.between(start, end))).scalars())


def _not_backfilled(link: Link, rows: list[dict[str, Any]], backfilled_to: datetime | None) -> list[dict[str, Any]]:
    if not rows or backfilled_to is None or rows[0]["job_scheduled_for"] > backfilled_to:
        return rows
    taken = covered(link, rows[0]["job"], rows[0]["job_scheduled_for"], backfilled_to)
    return [row for row in rows if row["missed"] or row["job_scheduled_for"] not in taken]


@reads
def first_seen_at(link: Link, job: str) -> datetime | None:
    return link.execute(select(jobs.c.first_seen_at).where(jobs.c.name == job)).scalar()


@reads
def last_scheduled(link: Link, job: str) -> tuple[bool, datetime | None]:
    """Whether the schedule has made any row for this job, and when the latest one ended, if it has."""
    c = ledger.c
    latest = select(c.job_finished_at).where(c.job == job, c.origin == "schedule")
    row = link.execute(latest.order_by(c.job_scheduled_for.desc()).limit(1)).first()
    return row is not None, row[0] if row else None
