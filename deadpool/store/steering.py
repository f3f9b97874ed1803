"""An operator's changes to rows and jobs."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import and_, select, update
from sqlalchemy.exc import DBAPIError

from deadpool.model.errors import Refused
from deadpool.model.intent import CANCELLED, DONE, FAILED, PENDING, RUNNING
from deadpool.model.spec import Spec
from deadpool.store import placing
from deadpool.store.database import Database, writes
from deadpool.store.link import Link, Query, Record
from deadpool.store.locking import lock_first
from deadpool.store.lookup import RowId, find, scope_of
from deadpool.store.queue import Queue, in_state, queue_of
from deadpool.store.tables import jobs

BATCH = 1000


@contextmanager
def refused_if_locked(database: Database, spec: Spec, id: object) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        if not database.is_contention(error):
            raise
        raise Refused(
            f"{spec.name} {id} is locked by a transaction, such as that of a running job which has flushed its writes; "
            "nothing was changed, so try again when that has ended"
        ) from error


@writes
def retry(link: Link, spec: Spec, id: RowId) -> None:
    queue, row = _lock(link, spec, id)
    now = link.read_clock()
    if row.job_state == DONE:
        again = "insert a new row" if spec.model else "use trigger"
        raise Refused(f"{spec.name} {row[0]} is done, and finished work is not retried; to run it again, {again}")
    if queue.model is None and row.missed > 1:
        raise Refused(f"{spec.name} {row[0]} stands for {row.missed:,} instants; to run them, use backfill")
    _refuse_if_held(spec, row, now)
    _change(link, queue, [row[0]], _pending(queue, min(now, row.job_due_at) if row.job_state == PENDING else now))


def retry_failed(database: Database, spec: Spec) -> int:
    queue = queue_of(spec, database.dialect)
    # Rows that fail again meanwhile are not taken a second time.
    now = database.read(Link.read_clock)
    failed = select(queue.key).where(in_state(queue.c, FAILED), queue.c.job_finished_at <= now, *scope_of(spec))
    return _change_all(database, queue, failed, _pending(queue, now))


@writes
def cancel(link: Link, spec: Spec, id: RowId) -> None:
    queue, row = _lock(link, spec, id)
    if row.job_state not in (PENDING, RUNNING, CANCELLED):
        raise Refused(f"{spec.name} {row[0]} is {row.job_state}; only pending or running work can be cancelled")
    if row.job_state != CANCELLED:
        # A running row ends when its worker has stopped it. The new version already bars that worker's commit.
        finished_at = link.read_clock() if row.job_state == PENDING else None
        _change(link, queue, [row[0]], {"job_state": CANCELLED, "job_finished_at": finished_at})


def reschedule(database: Database, spec: Spec, id: RowId, at: datetime | None, place: placing.Placer) -> None:
    queue = queue_of(spec, database.dialect)
    recurs = "recurrence" in spec.hooks
    now = database.read(Link.read_clock)
    values = _pending(queue, at or now) | {"job_scheduled_for": at or now}
    if at is None and spec.places_rows:
        claim = queue.claim_from(database.write(lambda link: _lock(link, spec, id))[1], spec.name, "", now)
        claim.scheduled_for = now
        values |= placing.placed_values(placing.decide(database, spec, [claim], place)[0], now)

    def move(link: Link) -> None:
        _, row = _lock(link, spec, id)
        _refuse_if_held(spec, row, now)
        if row.job_state != PENDING and not recurs:
            raise Refused(f"{spec.name} {row[0]} is {row.job_state}, and only pending work can be moved; use retry")
        changes = values | ({"job_attempts": 0, "job_recoveries": 0} if recurs else {})
        # Work that has been started keeps its key, and a schedule's occurrence stays the one for its instant.
        if not recurs and (row.job_attempts or row.job_worker or (queue.model is None and row.origin != "submit")):
            del changes["job_scheduled_for"]
        _change(link, queue, [row[0]], changes)

    database.write(move)


def resume(database: Database, spec: Spec) -> None:
    pause = select(jobs.c.resumed_at).where(jobs.c.name == spec.name, jobs.c.paused)
    has_instants = spec.model and (spec.repeat or "recurrence" in spec.hooks)
    if has_instants and (paused := database.read(lambda link: link.execute(pause).first())):
        _pass_over(database, spec, paused[0])
    set_paused(database, spec.name, False)


@writes
def set_paused(link: Link, job: str, paused: bool) -> None:
    link.execute(link.dialect.upsert(jobs), {"name": job})
    values = {"paused": paused, "version": jobs.c.version + 1, "resumed_at": link.read_clock()}
    link.execute(update(jobs).where(jobs.c.name == job, jobs.c.paused != paused).values(values))


def _pass_over(database: Database, spec: Spec, since: datetime | None) -> None:
    """Make the intents whose instant has passed since then new again, so that they are placed at their next one."""
    queue, now = queue_of(spec, database.dialect), database.read(Link.read_clock)
    c, anew = queue.c, now - (spec.delay or timedelta(0))
    unplaced = and_(c.job_scheduled_for.is_(None), c.job_due_at < anew)
    missed = and_(c.job_scheduled_for == c.job_due_at, *([c.job_due_at > since] if since else []))
    rows = select(queue.key).where(in_state(c, PENDING), c.job_due_at <= now, c.job_attempts == 0, unplaced | missed)
    _change_all(database, queue, rows, {"job_scheduled_for": None, "job_due_at": anew})


def _lock(link: Link, spec: Spec, id: RowId) -> tuple[Queue, Record]:
    queue = queue_of(spec, link.dialect)
    c = queue.c
    columns = [*queue.claim_columns, c.job_state, c.job_worker, c.job_lease_until, *([] if queue.model else [c.missed])]
    return queue, find(link, spec, select(*columns).with_for_update(key_share=True), id)


def _refuse_if_held(spec: Spec, row: Record, now: datetime) -> None:
    if row.job_state == RUNNING or (row.job_state == CANCELLED and row.job_lease_until and row.job_lease_until > now):
        raise Refused(f"{spec.name} {row[0]} is still running; wait for it to end")


def _pending(queue: Queue, due_at: datetime) -> dict[str, Any]:
    values = {"job_state": PENDING, "job_due_at": due_at, "job_finished_at": None, "job_lease_until": None}
    return values | ({} if queue.model else {"reason": None})


def _change(link: Link, queue: Queue, keys: list[Any], values: dict[str, Any]) -> int:
    patient = {} if queue.model else {"impatient": False}
    return link.execute(queue.change().where(queue.keys), values | patient | {"dp_keys": keys}).rowcount


def _change_all(database: Database, queue: Queue, rows: Query, values: dict[str, Any]) -> int:
    """Change rows a batch at a time, until the query, which the change must take them out of, finds none."""

    def batch(link: Link) -> int:
        keys = [row[0] for row in lock_first(link, queue, rows, BATCH)]
        return _change(link, queue, keys, values) if keys else 0

    return sum(iter(lambda: database.write(batch), 0))
