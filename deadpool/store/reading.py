"""Rows and their attempts, for people to look at."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, select

from deadpool.model.columns import MYSQL, is_plain
from deadpool.model.intent import PENDING, RUNNING, SKIPPED, STATES, job_columns
from deadpool.model.records import AttemptRecord, Occurrence
from deadpool.model.spec import Spec
from deadpool.model.text import from_json
from deadpool.store.database import reads
from deadpool.store.link import Link, Query, Record
from deadpool.store.lookup import RowId, find
from deadpool.store.outcomes import row_key
from deadpool.store.queue import Queue, in_state, queue_of, signer
from deadpool.store.tables import attempts, ledger

MOST_ATTEMPTS = 1000


@reads
def occurrences(
    link: Link, specs: Sequence[Spec], state: str | None, since: datetime | None, until: datetime | None, limit: int
) -> list[Occurrence]:
    """The newest rows of one intent job, or of any number of ledger jobs."""
    queue = queue_of(specs[0], link.dialect)
    c, by_name, states = queue.c, {spec.name: spec for spec in specs}, [state] if state else STATES
    rows = _columns(queue).limit(limit)
    # Each part is a stretch of one index, so that none depends on the size of the table.
    if queue.model:
        # An intent's key need not say how new it is.
        times = {each: c.job_due_at if each in (PENDING, RUNNING) else c.job_finished_at for each in states}
        parts = [(when, [in_state(c, each), *_between(when, since, until)]) for each, when in times.items()]
    elif since or until:
        rows = _through(rows, "instant")
        within = [*_between(c.job_scheduled_for, since, until), *([in_state(c, state)] if state else [])]
        parts = [(c.job_scheduled_for, [c.job == job, *within]) for job in by_name]
    elif state or len(specs) == 1:
        rows = _through(rows, "state")
        parts = [(c.id, [c.job == job, in_state(c, each)]) for job in by_name for each in states]
    else:
        parts = [(c.id, [c.job.in_(by_name)])]
    found = [
        (getattr(row, newness.name) or row.job_due_at, row)
        for newness, conditions in parts
        for row in link.execute(rows.where(*conditions).order_by(newness.desc()))
    ]
    by_key = is_plain(queue.key.type)  # Another type's values need not have an order.
    found.sort(key=lambda pair: (pair[0], pair[1][0] if by_key else 0), reverse=True)
    return [_occurrence(specs[0] if queue.model else by_name[row.job], row) for _, row in found[:limit]]


@reads
def get(link: Link, spec: Spec, id: RowId) -> Occurrence:
    row = find(link, spec, _columns(queue_of(spec, link.dialect)), id)
    found = _occurrence(spec, row)
    told = select(*(attempts.c[name] for name in AttemptRecord.__annotations__))
    told = told.where(attempts.c.job == spec.name, attempts.c.row_key == row_key(found.id))
    newest_first = link.execute(told.order_by(attempts.c.id.desc()).limit(MOST_ATTEMPTS)).mappings().all()
    history = [AttemptRecord(**each) for each in reversed(newest_first)]
    if history and history[-1].attempt == found.attempt and found.state != RUNNING and (found.error or not spec.model):
        found = replace(found, reason=found.reason or (history[-1].reason if found.state != PENDING else None))
    elif found.attempt and found.state != PENDING:
        history.append(_latest_attempt(found, row.job_worker))
    return replace(found, attempts=tuple(history))


def _columns(queue: Queue) -> Query:
    times = {"job_due_at": queue.due_at, "job_scheduled_for": queue.scheduled_for}
    names = [each.name for each in (job_columns() if queue.model else ledger.c) if each is not queue.key]
    return select(queue.key, *(times.get(name, queue.c[name]) for name in names))


def _through(rows: Query, index: str) -> Query:
    # Asked for the newest few, MySQL would rather walk the whole primary key backwards.
    for dialect in MYSQL:
        rows = rows.with_hint(ledger, f"FORCE INDEX (ix_{ledger.name}_{index})", dialect)
    return rows


def _between(column: ColumnElement[Any], since: datetime | None, until: datetime | None) -> list[Any]:
    return [*([column >= since] if since else []), *([column <= until] if until else [])]


def _occurrence(spec: Spec, row: Record) -> Occurrence:
    in_ledger = spec.model is None
    declined = "declined" if row.job_state == SKIPPED and row.job_attempts else None
    return Occurrence(
        id=row[0],
        job=spec.name,
        state=row.job_state,
        reason=row.reason if in_ledger else declined,
        trigger=row.origin if in_ledger else "intent",
        scheduled_for=(row.job_scheduled_for or row.job_due_at).astimezone(spec.zone),
        due_at=row.job_due_at,
        started_at=row.started_at if in_ledger else None,
        finished_at=row.job_finished_at if row.job_state != PENDING else None,
        attempt=row.job_attempts,
        error=row.job_error,
        payload=from_json(row.payload) if in_ledger else None,
        missed=row.missed if in_ledger else 0,
        missed_until=row.missed_until.astimezone(spec.zone) if in_ledger and row.missed_until else None,
    )


def _latest_attempt(found: Occurrence, worker: str | None) -> AttemptRecord:
    return AttemptRecord(
        attempt=found.attempt,
        state=found.state,
        reason=found.reason,
        worker=worker and signer(worker),
        started_at=found.started_at,
        finished_at=found.finished_at,
        error=None if found.state == RUNNING else found.error,
        trace_id=None,
    )
