"""Keeps each stream's rows in order, by parking those that are behind another and unparking each in its turn.

Claiming, parking and unparking hold the job's lock. An outcome does not, so its stream is unparked after it commits:
a row that is parked before then is found, and one that is looked at afterwards is not parked. A sweep makes up for a
worker that dies in between, and for rows that the application deletes or takes out of their stream.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    Integer,
    Update,
    bindparam,
    case,
    exists,
    func,
    literal,
    literal_column,
    null,
    select,
    union_all,
)

from deadpool.grouping import in_slices
from deadpool.model.claim import Claim, Outcome
from deadpool.model.column_types import Clamped, as_it_is_stored
from deadpool.model.intent import FAILED, PENDING
from deadpool.rules.limits import Demand
from deadpool.rules.streams import PARKED_AFTER_MOVE_AT, PARKED_AT, PARKED_TIMES, Head, behind_another
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record, skipping_locked
from deadpool.store.queues import candidates, limits
from deadpool.store.queues.table import earliest, in_state, is_claimed

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

STREAMS_IN_A_STATEMENT = 32
STREAMS_AT_ONCE = 1000
SMALL_PAGE, LARGE_PAGE = 200, 5000
_ONE = literal_column("1", Integer)


class LockedHeads(NamedTuple):
    """The pending rows that are next in some streams. `rows` has those that this transaction could lock."""

    rows: list[Record]
    ids: dict[Any, Any]
    """Each head's id, by the stream that was asked for. The row's own stream may differ from that in letter case."""


def unparked_due_time(c: Any) -> ColumnElement[Any]:
    """`rules.streams.due_in_its_turn` for an UPDATE, with the time in the parameter `dp_now`."""
    now = bindparam("dp_now", type_=c.job_due_at.type)
    was_due_at_instant = (c.job_due_at == PARKED_AT) & (c.job_scheduled_for < now)
    is_parked = c.job_due_at.between(*PARKED_TIMES)
    return case((was_due_at_instant, c.job_scheduled_for), (is_parked, now), else_=Clamped(c.job_due_at))


class StreamRows:
    """One job's streams. Any thread may call `note_ended`, which is one atomic operation."""

    def __init__(self, queue: "Queue", columns: Sequence[Column[Any]]) -> None:
        self._queue, self._table = queue, queue.table
        self.index: str | None = None
        """The name of the index on the streams, once it has been found."""
        self.column, self._order = as_it_is_stored(columns[0]), columns[1:]
        self._may_be_null = columns[0].nullable
        self._to_unpark: set[Any] = set()
        self._first_pending_of = functools.cache(self._first_pending_of_each)

    def heads(self, transaction: Transaction, streams: Collection[Any]) -> dict[Any, Head]:
        """Running rows are read first, then failed ones, then pending ones, since a row may move that way meanwhile."""
        if not (streams := set(streams) - {None}):
            return {}
        heads = {stream: Head(id, False) for stream, id in transaction.execute(self._claimed_rows) if stream in streams}
        for stream in self._may_be_held_by_failure(transaction, streams - heads.keys()):
            for id, state in transaction.execute(self._first_pending_or_failed, {"dp_stream_0": stream}):
                heads[stream] = Head(id, state == PENDING)
        first = self.first_pending(transaction, streams - heads.keys())
        return heads | {stream: Head(id, True) for stream, id in first.items()}

    def first_pending(self, transaction: Transaction, streams: Collection[Any]) -> dict[Any, Any]:
        """For each of these streams that has a pending row, the id of its first."""
        first = {}
        for some in in_slices(list(streams), STREAMS_IN_A_STATEMENT):
            size = 1 << (len(some) - 1).bit_length()  # A power of two, so that few statements are ever compiled.
            parameters = {f"dp_stream_{each}": some[min(each, len(some) - 1)] for each in range(size)}
            ids = transaction.execute(self._first_pending_of(size), parameters).one()
            first.update({stream: id for stream, id in zip(some, ids, strict=False) if id is not None})
        return first

    def park_those_behind(
        self, transaction: Transaction, locked: Sequence[Claim], known_heads: Mapping[Any, Any]
    ) -> list[Claim]:
        """`known_heads` has, for some streams, the id of the row that this transaction has already found to be next."""
        table, c = self._table, self._table.c
        in_doubt = {each.stream for each in locked if known_heads.get(each.stream) != each.id}
        if behind := behind_another(locked, self.heads(transaction, in_doubt)):
            own_time = Clamped(func.coalesce(c.job_scheduled_for, c.job_due_at))
            # In two statements, since MySQL would let one assignment see the other's result.
            parking, ids = table.update_keeping_version.where(table.among_ids), {"dp_ids": [each.id for each in behind]}
            transaction.execute(parking.where(c.job_scheduled_for.is_(None)).values(job_scheduled_for=own_time), ids)
            parked_at, after_move_at = (literal(at, c.job_due_at.type) for at in (PARKED_AT, PARKED_AFTER_MOVE_AT))
            is_at_its_instant = (c.job_scheduled_for == Clamped(c.job_due_at)) | (c.job_due_at == parked_at)
            due_at = case((is_at_its_instant, parked_at), else_=after_move_at)
            transaction.execute(parking.values(job_due_at=due_at), ids)
        return behind

    def park_ahead(self, of: Demand | None = None) -> bool:
        """Park the rows that the coming claims would find behind another. Returns whether there may be more.

        With a tenant's demand, only its rows are read, since many rows of others may be due before them.
        """
        return self._park_page(SMALL_PAGE, of) > SMALL_PAGE // 2 and self._park_page(LARGE_PAGE, of) > 0

    def note_ended(self, outcomes: Sequence[Outcome]) -> None:
        """Note outcomes that have been committed, after which their streams may move on."""
        self._to_unpark.update([each.claim.stream for each in outcomes])

    @contextmanager
    def taking_ended(self) -> Iterator[list[Any]]:
        """Some of the streams that were noted, for a transaction to unpark. If that fails, they are noted again."""
        ended = [self._to_unpark.pop() for _ in range(min(len(self._to_unpark), STREAMS_AT_ONCE))]
        try:
            yield ended
        except BaseException:
            self._to_unpark.update(ended)
            raise

    def unpark_ended(self, *, claim_follows: bool = False) -> None:
        """Unpark the streams that were noted, except for as many as a claim would in its own transaction."""
        for _ in range(STREAMS_AT_ONCE if claim_follows else 0, len(self._to_unpark), STREAMS_AT_ONCE):
            with self.taking_ended() as ended:
                self.unpark(ended)

    def unpark(self, streams: Collection[Any]) -> None:
        """Make the first row of each of these streams due again, unless the stream is held."""

        def write(transaction: Transaction) -> None:
            now = self._lock(transaction)
            self.make_due(transaction, self.lock_heads(transaction, streams, now).rows, now)

        if set(streams) - {None}:
            self._queue.database.write(write)

    def lock_heads(self, transaction: Transaction, streams: Collection[Any], now: datetime) -> LockedHeads:
        """Lock the pending rows whose turn it is, unless another has them locked. The caller has the job's lock."""
        if len(streams) == 1 and None not in streams:  # A busy stream waits for each statement, so it gets only one.
            (stream,) = streams
            first = transaction.execute(self._locking_first_pending, {"dp_stream_0": stream, "dp_now": now}).first()
            if first is None or first.job_state != PENDING:
                return LockedHeads([], {})
            if first.dp_failed_id is None:
                return LockedHeads([first], {stream: first[0]})
        ids = {stream: head.id for stream, head in self.heads(transaction, streams).items() if head.is_pending}
        return LockedHeads(self._lock_pending(transaction, list(ids.values()), now), ids)

    def make_due(self, transaction: Transaction, locked: Sequence[Record], now: datetime) -> None:
        """Unpark those of these rows that are parked."""
        if parked := [row[0] for row in locked if row.job_due_at in PARKED_TIMES]:
            transaction.execute(self._unparking, {"dp_ids": parked, "dp_now": now})

    def sweep(self, after: Any) -> Any:
        """Note the streams of one page that are waiting for nothing. Returns where the next page starts, or None."""
        if after is None and self._may_be_null:
            self._unpark_those_in_no_stream()

        def read(transaction: Transaction) -> Any:
            page = transaction.dialect.next_tenants(
                transaction.connection, self._first_of_next_stream, self.column, after, SMALL_PAGE
            )
            heads = self.heads(transaction, [stream for stream, due_at in page if due_at in PARKED_TIMES])
            self._to_unpark.update([stream for stream, head in heads.items() if head.is_pending])
            return page[-1][0] if len(page) == SMALL_PAGE else None

        return self._queue.database.read_unless_locked(read)

    def _unpark_those_in_no_stream(self) -> None:
        table, c, database = self._table, self._table.c, self._queue.database
        in_no_stream = select(table.id).where(self.column.is_(None))
        is_parked = in_state(c, PENDING), *table.in_stage, c.job_due_at.between(*PARKED_TIMES)
        # No index has both conditions, so the search is made only if each has some row.
        firsts = select(self._first(in_no_stream, PENDING).scalar_subquery(), earliest(c.job_due_at, *is_parked))

        def read(transaction: Transaction) -> Sequence[Any]:
            if None in transaction.execute(firsts).one():
                return []
            return transaction.execute(in_no_stream.where(*is_parked).limit(LARGE_PAGE)).scalars().all()

        if ids := database.read_unless_locked(read):
            now = database.clock.now()
            database.write(lambda each: self.make_due(each, self._lock_pending(each, ids, now), now))

    def _lock_pending(self, transaction: Transaction, ids: Sequence[Any], now: datetime) -> list[Record]:
        found = transaction.execute(self._locking_by_ids, {"dp_ids": ids, "dp_now": now}) if ids else ()
        return [row for row in found if row.job_state == PENDING]

    def _may_be_held_by_failure(self, transaction: Transaction, streams: set[Any]) -> set[Any]:
        assert self._queue.spec.streams is not None
        if self._queue.spec.streams.skip_failed:
            return set()
        if len(streams) <= 1:  # Reading one stream's head shows a failed row too, with one statement less.
            return streams
        return streams.intersection(
            transaction.execute(self._streams_with_failed_rows, {"dp_streams": [*streams]}).scalars()
        )

    def _park_page(self, size: int, of: Demand | None) -> int:
        queue, table, c = self._queue, self._table, self._table.c

        def write(transaction: Transaction) -> int:
            now = self._lock(transaction)
            if of is None:
                is_due = in_state(c, PENDING), *table.in_stage, c.job_due_at <= bindparam("dp_now")
                due = select(*table.claim_columns).where(*is_due).order_by(c.job_due_at)
                rows = table.lock_first(transaction, due, size, {"dp_now": now})
            else:
                rows = candidates.due_for(transaction, queue, of, size, now)
            scheduled = [row for row in rows if row.job_scheduled_for or not queue.spec.schedules_new_rows]
            claims = [queue.to_claim(row, "", now) for row in scheduled]
            streams = set(list(dict.fromkeys(each.stream for each in claims))[:STREAMS_AT_ONCE])
            return len(self.park_those_behind(transaction, [each for each in claims if each.stream in streams], {}))

        return queue.database.write(write)

    def _lock(self, transaction: Transaction) -> datetime:
        limits.lock(transaction, [Demand(self._queue.spec, 0)])
        return transaction.clock.now()

    def _first(self, rows: Query, state: str, number: int | None = None) -> Query:
        """The first row in this state: of the stream in the parameter with this number, or else of any."""
        table, same = self._table, list[ColumnElement[bool]]()
        if number is not None:
            stream = bindparam(f"dp_stream_{number}", type_=self.column.type)
            same = table.dialect.equal_in_index_order(self.column, stream)
        rows = rows.where(in_state(table.c, state), *table.in_stage, *same)
        return self._on_index(rows).order_by(self.column, *self._order).limit(_ONE)

    def _first_pending_of_each(self, count: int) -> Query:
        return select(*(self._first(select(self._table.id), PENDING, each).scalar_subquery() for each in range(count)))

    @functools.cached_property
    def _claimed_rows(self) -> Query:
        return select(self.column, self._table.id).where(is_claimed(self._table.c), *self._table.in_stage)

    @functools.cached_property
    def _streams_with_failed_rows(self) -> Query:
        among = self.column.in_(bindparam("dp_streams", type_=self.column.type, expanding=True))
        return self._on_index(select(self.column).where(in_state(self._table.c, FAILED), among, *self._table.in_stage))

    @functools.cached_property
    def _locking_by_ids(self) -> Query:
        return skipping_locked(self._heads.where(self._table.among_ids), self._table.id)

    @functools.cached_property
    def _heads(self) -> Query:
        """The query for heads as candidates. It also says whether the job is paused, and whether any row is due.

        The state is no condition, since the planner might then look among all the pending rows.
        """
        table, c = self._table, self._table.c
        paused = candidates.is_paused(self._queue, literal(self._queue.spec.name)).label("dp_is_paused")
        is_due = in_state(c, PENDING), *table.in_stage, c.job_due_at <= bindparam("dp_now")
        any_due = earliest(c.job_due_at, *is_due).correlate(None).is_not(None).label("dp_any_row_is_due")
        return select(*table.claim_columns, c.job_state, paused, any_due).where(*table.in_stage)

    @functools.cached_property
    def _locking_first_pending(self) -> Query:
        """Locks the stream's first pending row, unless one is claimed, and names any failed row that may be ahead.

        The subqueries lock nothing, and so pass over nothing.
        """
        table, streams = self._table, self._queue.spec.streams
        assert streams is not None
        first, failed = (self._first(select(table.id), each, 0).correlate(None) for each in (PENDING, FAILED))
        same = table.dialect.equal_in_index_order(self.column, bindparam("dp_stream_0", type_=self.column.type))
        is_running = exists().where(is_claimed(table.c), *table.in_stage, *same).correlate(None)
        failed_id = (null() if streams.skip_failed else failed.scalar_subquery()).label("dp_failed_id")
        head = self._heads.add_columns(failed_id).where(table.id == first.scalar_subquery(), ~is_running)
        return skipping_locked(head, table.id)

    @functools.cached_property
    def _unparking(self) -> Update:
        table = self._table
        return table.update_keeping_version.where(table.among_ids).values(job_due_at=unparked_due_time(table.c))

    @functools.cached_property
    def _first_of_next_stream(self) -> Query:
        due_at = Clamped(self._table.c.job_due_at).label("due_at")
        return self._first(select(self.column.label("stream"), due_at), PENDING)

    @functools.cached_property
    def _first_pending_or_failed(self) -> Query:
        rows = select(self._table.id.label("id"), self._table.c.job_state, *(each.label(None) for each in self._order))
        both = union_all(*(select(self._first(rows, state, 0).subquery()) for state in (PENDING, FAILED))).subquery()
        return select(*both.c[:2]).order_by(*both.c[2:]).limit(_ONE)

    def _on_index(self, rows: Query) -> Query:
        return self._table.dialect.index_hint(rows, self._table.table, self.index) if self.index else rows
