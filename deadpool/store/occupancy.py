"""Counting the rows that hold a concurrency limit's slots."""

from typing import Any

from sqlalchemy import ColumnElement, column, distinct, func, inspect, or_, select, table

from deadpool.model.spec import Spec
from deadpool.store import registry, tables
from deadpool.store.grouping import grouped
from deadpool.store.link import Link
from deadpool.store.lookup import scope_of
from deadpool.store.queue import Queue, is_held

HOLDING_COLUMNS = ("job_state", "job_worker", "job_finished_at", "job_lease_until")


def of_table(link: Link, source: Any, batched: bool, *conditions: ColumnElement[bool]) -> int:
    # Each batch under a limit has a signature of its own.
    units = func.count(distinct(source.c.job_worker)) if batched else func.count()
    return int(link.execute(select(units).where(is_held(source.c), *conditions)).scalar_one())


def of_key(link: Link, queue: Queue, spec: Spec) -> int:
    """Counts for every job that names this one's key, also those whose class this worker does not have."""
    ledger, jobs = tables.ledger, tables.jobs
    mine = link.connection.schema_for_object(queue.table), queue.table.name
    sharers = link.execute(select(jobs).where(jobs.c.limit_key == spec.shared_key, jobs.c.name != spec.name)).all()
    served = registry.served_lately(link) if sharers else set()
    count = of_table(link, queue.table, spec.batched, *scope_of(spec))
    # A renamed intent job has left its row, which names the same table as its successor's.
    for (schema, name), alike in grouped(sharers, lambda each: (each.table_schema, each.table_name)).items():
        names = {each.name for each in alike}
        # Nobody recovers the rows of a job that has been removed, so they count only while their leases last.
        if name is None:
            live = or_(ledger.c.job.in_(names & served), ledger.c.job_lease_until >= link.clock.now())
            count += of_table(link, ledger, False, ledger.c.job.in_(names), live)
        elif (schema, name) != mine and inspect(link.connection).has_table(name, schema):
            other = table(name, *(column(each, ledger.c[each].type) for each in HOLDING_COLUMNS), schema=schema)
            leased = [] if names & served else [other.c.job_lease_until >= link.clock.now()]
            batched = next((each for each in alike if each.name in served), alike[0]).batched
            count += of_table(link, other, batched, *leased)
    return count
