"""Lists a job's rows, newest first, a page at a time."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, column, literal, literal_column, select, true, type_coerce, union_all
from sqlalchemy.exc import DBAPIError

from deadpool.model.column_types import EARLIEST, LATEST, AsStored, as_it_is_stored, is_plain
from deadpool.model.intent import ENDED, PENDING
from deadpool.model.listing import RowFilter
from deadpool.model.records import InstantRecord, Occurrence
from deadpool.store.admin import history, tenants
from deadpool.store.admin.cursors import Cursor
from deadpool.store.admin.instants import listing as instant_listing
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues.instant_records import row_key
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.stretches import Stretch, Window


class Listed(NamedTuple):
    rows: list[Occurrence]
    next: Cursor | None
    """Where the list goes on, unless this is all of it."""
    looked_back_to: datetime | None = None


class _Source(NamedTuple):
    """The job's rows, or the records of their instants."""

    rows: Query
    table: Any
    keys: Sequence[ColumnElement[Any]]
    """What orders those that have one time."""
    stretches: list[Stretch]
    rest_of_top: ColumnElement[bool] | None


def occurrences(queue: Queue, wanted: RowFilter, start: Cursor | None, limit: int) -> list[Occurrence]:
    """Up to `limit` rows, however far back they are."""
    rows: list[Occurrence] = []
    while len(rows) < limit:
        listed = page(queue, wanted, start, limit - len(rows))
        rows += listed.rows
        if listed.next in (None, start):
            break
        start = listed.next
    return rows


def page(queue: Queue, wanted: RowFilter, start: Cursor | None, limit: int) -> Listed:
    """Up to `limit` rows, and fewer if it would take a long search to find more."""
    if wanted.until and wanted.until < LATEST and (start is None or start.at > wanted.until):
        start = Cursor(wanted.until + timedelta.resolution)
    if start and wanted.since and start.at < wanted.since:
        return Listed([], None)

    def read(transaction: Transaction) -> tuple[Sequence[Record], Sequence[Record], datetime | None]:
        top, sources = start and start.at, _sources(transaction, queue, wanted, start)
        # One row more than is wanted tells whether the list goes on.
        horizon = _horizon(transaction, queue, sources, Window(top, None, wanted.since), limit + 1)
        rows, *records = (
            _read(transaction, queue, each, Window(top, each.rest_of_top, horizon or wanted.since), limit + 1)
            for each in sources
        )
        return rows, records[0] if records else [], horizon

    rows, records, horizon = queue.database.read(read)
    # A worker mends such due times when it polls, but none may be alive.
    if any(row.job_state == PENDING and _is_misspelt(row.dp_listed_at, row.dp_listed_as_stored) for row in rows):
        with suppress(DBAPIError):  # The database may be open only for reading.
            queue.before_poll(after_failure=True)
        rows, records, horizon = queue.database.read(read)
    found = [_Found(Cursor(row.dp_listed_at, row.dp_key_0), row) for row in rows]
    found += [_Found(Cursor(each.dp_listed_at, each.row_key, each.scheduled_for), each) for each in records]
    found.sort(key=attrgetter("cursor.at"), reverse=True)  # Stable, so only the database ever compares ids.
    shown = _as_occurrences(queue, wanted, found[:limit])
    if len(found) > limit:
        return Listed(shown, found[limit - 1].cursor)
    return Listed(shown, Cursor(horizon) if horizon else None, horizon if len(found) < limit else None)


class _Found(NamedTuple):
    cursor: Cursor
    row: Record


def _is_misspelt(at: datetime, as_stored: object) -> bool:
    """Whether plain SQL has given SQLite a time that does not sort with ours, since it compares them as text."""
    return isinstance(as_stored, str) and as_stored != at.isoformat(" ", "microseconds")[:26]


def _sources(transaction: Transaction, queue: Queue, wanted: RowFilter, start: Cursor | None) -> list[_Source]:
    id, is_amid_rows = as_it_is_stored(queue.table.id), start and start.id is not None and not start.instant
    stretches = queue.stretches(transaction, wanted, tenants.conditions(queue, wanted.tenant))
    if wanted.since or wanted.until:
        stretches = [each for each in stretches if each.time is not None]
    rest = None
    if start and is_amid_rows:
        is_number = is_plain(queue.table.id.type) and isinstance(start.id, int)
        rest = id < literal(start.id, BigInteger if is_number else id.type)
    sources = [_Source(queue.occurrence_query(), queue.table.table, [id], stretches, rest)]
    if wanted.state and _lists_records(queue, wanted):
        table = transaction.tables.instants
        c, rest = table.c, true() if is_amid_rows else None
        if start and start.instant:
            rest = (c.row_key < start.id) | ((c.row_key == start.id) & (c.scheduled_for < start.instant))
        stretch = instant_listing.stretch(queue, wanted.state, wanted.tenant)
        sources.append(_Source(select(table), table, [c.row_key, c.scheduled_for], [stretch], rest))
    return sources


def _lists_records(queue: Queue, wanted: RowFilter) -> bool:
    return bool(queue.spec.recurrence) and wanted.state in ENDED


def _horizon(
    transaction: Transaction, queue: Queue, sources: list[_Source], window: Window, limit: int
) -> datetime | None:
    """The time back to which every stretch can be read at a bounded cost, or None if they can be read to the end."""
    depths = [
        depth
        for source in sources
        for stretch in source.stretches
        if (depth := stretch.time_at_depth(_rows_of(queue, source, stretch), window, limit)) is not None
    ]
    if not depths:
        return None
    found = select(*(depth.label(None) for depth in depths)).subquery().c
    times = transaction.execute(select(*found, *(type_coerce(each, AsStored()).label(None) for each in found))).one()
    pairs = zip(times[: len(depths)], times[len(depths) :], strict=True)
    return max((at for at, stored in pairs if at and at > EARLIEST and not _is_misspelt(at, stored)), default=None)


def _read(transaction: Transaction, queue: Queue, source: _Source, window: Window, limit: int) -> Sequence[Record]:
    """In one statement, so that a row that changes its state meanwhile is found just once."""
    keys = [key.label(f"dp_key_{number}") for number, key in enumerate(source.keys)]
    queries = [
        query
        for stretch in _with_ties_counted(transaction, source, window)
        for query in stretch.queries(_rows_of(queue, source, stretch).add_columns(*keys), source.keys, window, limit)
    ]
    # Only the outer SELECT names the columns, since SQLAlchemy is slow to copy them through each subquery.
    found = union_all(*(select(literal_column("*")).select_from(query.subquery()) for query in queries)).subquery()
    named = {each.name: column(each.name, each.type) for each in queries[0].selected_columns}
    as_stored = column("dp_listed_at", AsStored()).label("dp_listed_as_stored")
    in_order = (named[name].desc() for name in ("dp_listed_at", *(key.name for key in keys)))
    newest = select(*named.values(), as_stored).select_from(found).order_by(*in_order).limit(limit)
    return transaction.execute(newest).all()


def _with_ties_counted(transaction: Transaction, source: _Source, window: Window) -> list[Stretch]:
    """The stretches, each knowing at which of the window's ends it has few rows, if the planner needs telling."""
    ends = [at for at in (window.top if window.rest_of_top is not None else None, window.bottom) if at]
    crowds = {
        (number, at): stretch.crowd_at(source.rows, at)
        for number, stretch in enumerate(source.stretches)
        if transaction.dialect.walks_keys_for_ties() and stretch.time is not None and stretch.is_in_order
        for at in ends
        if EARLIEST < at < (stretch.ends_before or LATEST)
    }
    found = transaction.execute(select(*crowds.values())).one() if crowds else ()
    few = [key for key, crowd in zip(crowds, found, strict=True) if crowd is None]
    return [
        stretch._replace(few_at=[at for of, at in few if of == number])
        for number, stretch in enumerate(source.stretches)
    ]


def _rows_of(queue: Queue, source: _Source, stretch: Stretch) -> Query:
    return (
        queue.table.dialect.index_hint(source.rows, source.table, stretch.index_name)
        if stretch.index_name
        else source.rows
    )


def _as_occurrences(queue: Queue, wanted: RowFilter, found: list[_Found]) -> list[Occurrence]:
    rows = history.to_occurrences(queue, [each.row for each in found if not each.cursor.instant])
    if not (wanted.state and _lists_records(queue, wanted)):
        return rows
    records = instant_listing.to_occurrences(queue, [each.row for each in found if each.cursor.instant])
    # A row whose schedule ended in a skipped stretch is that stretch's first instant, which is listed in its place.
    on_record = instant_listing.on_record(queue, wanted.state, rows)
    next_row, next_record = iter(rows), iter(records)
    both = [next(next_record if each.cursor.instant else next_row) for each in found]
    return [
        each
        for each in both
        if isinstance(each, InstantRecord)
        or (row_key(queue, each.id), each.scheduled_for.astimezone(UTC)) not in on_record
    ]
