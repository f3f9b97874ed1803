"""Which jobs exist, and which workers are alive to run them."""

import json
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import delete, or_, select, update

from deadpool.model.spec import Spec
from deadpool.store.database import reads, writes
from deadpool.store.link import Link
from deadpool.store.queue import queue_of
from deadpool.store.tables import jobs, limits, workers

REMEMBERED = timedelta(minutes=10)
"""How long the row of a worker that has fallen silent is kept."""


class Peer(NamedTuple):
    id: str
    started_at: datetime
    jobs: list[str]
    problems: list[str]


@writes
def register(link: Link, specs: Collection[Spec]) -> datetime:
    """Give each job its row and its limits' rows, and return the time."""
    # Workers that start together write in the same order, and so cannot deadlock.
    rows = [_job_row(link, spec) for spec in sorted(specs, key=lambda spec: spec.name)]
    if rows:
        link.execute(link.dialect.upsert(jobs, replace=("limit_key", "table_schema", "table_name", "batched")), rows)
    if names := sorted({name for spec in specs for name in spec.locks}):
        link.execute(link.dialect.upsert(limits), [{"name": name} for name in names])
    return link.read_clock()


@writes
def beat(link: Link, me: Peer, life: timedelta, successes: Mapping[str, datetime]) -> None:
    """Show that a worker is alive, and note when its intent jobs last succeeded."""
    row = {"id": me.id, "jobs": json.dumps(me.jobs), "problems": json.dumps(me.problems), "started_at": me.started_at}
    upsert = link.dialect.upsert(workers, replace=("problems", "expires_at"))
    link.execute(upsert, row | {"expires_at": link.clock.now() + life})
    _note_successes(link, successes)


@writes
def leave(link: Link, worker: str, successes: Mapping[str, datetime]) -> None:
    link.execute(delete(workers).where(workers.c.id == worker))
    _note_successes(link, successes)


@reads
def peers(link: Link) -> list[Peer]:
    """The workers that are alive."""
    alive = link.execute(select(workers).where(workers.c.expires_at > link.read_clock()))
    return [Peer(row.id, row.started_at, json.loads(row.jobs), json.loads(row.problems)) for row in alive]


def served_lately(link: Link) -> set[str]:
    """The jobs of the workers that are alive, or that may only have been held up."""
    rows = link.execute(select(workers.c.jobs).where(workers.c.expires_at > link.clock.now() - REMEMBERED))
    return {job for (its_jobs,) in rows for job in json.loads(its_jobs)}


def _note_successes(link: Link, successes: Mapping[str, datetime]) -> None:
    last = jobs.c.last_success_at
    for job, at in sorted(successes.items()):
        link.execute(update(jobs).where(jobs.c.name == job, or_(last.is_(None), last < at)).values(last_success_at=at))


def _job_row(link: Link, spec: Spec) -> dict[str, Any]:
    table = queue_of(spec, link.dialect).table
    return {
        "name": spec.name,
        "limit_key": spec.shared_key,
        "table_schema": link.connection.schema_for_object(table) if spec.model else None,
        "table_name": table.name if spec.model else None,
        "batched": spec.batched,
    }
