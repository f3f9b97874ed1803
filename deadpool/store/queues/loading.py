"""Loads the application's objects for claimed intents."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Date,
    DateTime,
    Float,
    Integer,
    Numeric,
    Result,
    String,
    Time,
    Update,
    Uuid,
    func,
    select,
)
from sqlalchemy.exc import DataError, DBAPIError
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.sql import Executable

from deadpool.model.claim import Claim
from deadpool.model.column_types import is_built_in
from deadpool.model.intent import RUNNING
from deadpool.rules.allocation import ClaimRequest
from deadpool.store.db.database import Database
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Dialect, Query
from deadpool.store.queues.grouped_updates import Group
from deadpool.store.queues.plain_models import PlainModel, RecentObjects, plain_model
from deadpool.store.queues.table import BY_DUE_TIME_AND_ID, QueueTable, is_claimed

EAGER = ("joined", "selectin", "subquery", "immediate", False)
_SMALL_TYPES = (Boolean, Date, DateTime, Float, Integer, Numeric, Time, Uuid)
Hold = Callable[[Sequence[object]], None]
"""Given every object that was loaded: the rows, and what their relationships brought along."""
Pick = Callable[[Sequence[Any]], Any]
FRESH_FOR = 0.046
"""How old, in seconds, a row may be when its attempt gets it. The promise is 50 ms, when `perform` is called."""
USE_WITHIN = 0.036
"""A prefetch is sized so that its last row should be used this long after it was read."""
MOST_ROWS, WIDEST_ROW = 500, 32 * 1024
"""These keep what is read for waiting attempts within 16 MB. A row of more bytes is read by its own attempt."""
SENT_BY_CLAIM = ("job_worker", "job_lease_until")
SET_BY_CLAIM = ("job_state", "job_finished_at", *SENT_BY_CLAIM)
"""A claim knows these columns' values, so it need not read them back."""
LONGEST_WAIT = 1.0
"""How long an attempt waits for another's read, which may hang, before it reads its own row."""


@dataclass(slots=True)
class Prefetch:
    """Rows that were read together, and how quickly their attempts have used them."""

    read_at: float
    size: int
    """How many rows it was meant to have. It has fewer if fewer were claimed."""
    model: PlainModel | None = None
    rows: dict[Claim, Any] = field(default_factory=dict)
    """Those that have not been used: the values of the model's columns, or with no model the objects themselves."""
    known: dict[str, Any] = field(default_factory=dict)
    """The values of the attributes that the model does not read."""
    used: int = 1
    ready_at: float | None = None
    """When the read ended. On a crowded machine, a read of one row takes as long as a read of many."""
    last_used_at: float | None = None

    def take(self, claim: Claim) -> Any:
        """The claim's object, or None if its row is not here."""
        found = self.rows.pop(claim, None)
        return self.model.build(found, self.known) if self.model and found is not None else found

    def next_size(self, now: float) -> int:
        """How many rows the next prefetch should read.

        It grows by steps, so that a wrong guess is cheap, and shrinks by steps, since one stall says little.
        """
        if self.last_used_at is None:  # Only one attempt has started since, so go by the wait for the next.
            usable = 4.0 if now - (self.ready_at or self.read_at) < USE_WITHIN / 2 else 1.0
        elif not self.rows and self.used < self.size:  # It ran out of claims, which says nothing about the pace.
            usable = self.size
        else:
            usable = self.used * USE_WITHIN / max(self.last_used_at - self.read_at, 1e-6)
        return int(min(max(usable, self.size / 2), 4 * self.size, MOST_ROWS))


class Loader:
    """Loads one job's rows. While attempts start in quick succession, it prefetches the rows of the next ones.

    Every thread that runs the job uses it. One of them reads at a time, for all those that are waiting: if each read
    its own row when reads are slow, they would grow slower still. Taking a prefetched row is one atomic operation.
    """

    def __init__(self, database: Database, table: QueueTable, mapper: Mapper[Any]) -> None:
        self._database, self._mapper = database, mapper
        self._by_ids = select(mapper).where(table.among_ids)
        is_narrow = _is_narrow(mapper, database.dialect)
        self._narrow_by_ids, self._all_are_narrow = self._by_ids.where(*is_narrow), not is_narrow
        self.is_quick_to_read = self._all_are_narrow and all(is_built_in(each.type) for each in mapper.columns)
        """Whether a claim may read rows while it holds its locks. Wide rows, or a custom type, could take long."""
        self.may_use_returning = False
        """True once an UPDATE of the table is found to return its rows as a SELECT would."""
        self._table, self._id_key = table, mapper.get_property_by_column(table.id).key
        self._expected: dict[Claim, None] = {}
        self._read_ended, self._is_reading = threading.Condition(), False
        self._waiting: dict[Claim, tuple[Any, float] | None] = {}
        """For each attempt that waits for another's read: its row and when that was read, once it has been."""
        self._latest = Prefetch(-math.inf, 1)
        self._returned_by_claims: tuple[Prefetch, ...] = ()
        """The rows of the last two claims. A claim is made while the attempts of the one before it are starting."""
        self._last_claim_size = 0
        self.recent_objects = RecentObjects()

    def loads_eagerly(self) -> bool:
        mappers = self._mapper.self_and_descendants
        return any(each.lazy in EAGER for mapper in mappers for each in mapper.relationships)

    def expect(self, claims: Sequence[Claim]) -> None:
        self._expected.update(dict.fromkeys(claims))
        self._last_claim_size = len(claims)

    def forget(self, claim: Claim) -> None:
        self._expected.pop(claim, None)
        for each in (*self._returned_by_claims, self._latest):
            each.rows.pop(claim, None)

    def model_to_load_with_claim(self, request: ClaimRequest, *, is_batch: bool) -> PlainModel | None:
        """None unless an UPDATE can return whole objects, and those that must wait will be neither large nor stale."""
        are_used_quickly = request.rows <= MOST_ROWS and self._last_claim_size <= self._latest.size
        is_worth_it = request.starts_at_once if is_batch else self._all_are_narrow and are_used_quickly
        return plain_model(self._mapper, SET_BY_CLAIM) if is_worth_it and self.may_use_returning else None

    def load_with_claim(
        self, model: PlainModel, mark: Update, values: dict[str, Any], to_claim: Callable[[Any], Claim]
    ) -> list[Claim]:
        """Run an UPDATE that claims rows, and keep what it returns as a prefetch."""
        table, now = self._table, self._database.clock.monotonic()
        statement, (claim_record_of, due_time_and_id) = _returning(mark, model), _claim_columns_among(table, model)

        def read(transaction: Transaction) -> list[Any] | None:
            try:
                return _all_values(transaction.execute(statement, values))
            except Exception as error:
                if not _is_rows_fault(error):
                    raise
            return None

        if (returned := self._database.read(read)) is None:
            # The claims stand though a row cannot be read. Each attempt's own load shows which.
            ours = select(*table.claim_columns).where(is_claimed(table.c), table.c.job_worker == values["job_worker"])
            records = self._database.read(lambda transaction: transaction.execute(ours).all())
            return list(map(to_claim, sorted(records, key=BY_DUE_TIME_AND_ID)))
        returned.sort(key=due_time_and_id)
        claims = list(map(to_claim, map(claim_record_of, returned)))
        if claims:
            self._keep(dict(zip(claims, returned, strict=True)), now, model, values)
        return claims

    def load_while_marking(
        self, transaction: Transaction, model: PlainModel, values: Group, claims: Sequence[Claim]
    ) -> int:
        """Mark these claims' rows as running, keep them as a prefetch, and return how many there were."""
        table, now = self._table, self._database.clock.monotonic()
        result = transaction.execute(_returning(table.mark_running_if_unchanged, model), values)
        try:
            rows = self._by_claim(claims, model, result)
        except Exception as error:  # The claims stand though a row cannot be read. Each attempt's own load shows which.
            if not _is_rows_fault(error):
                raise
        else:
            self._keep(rows, now, model, values)
        return result.rowcount

    def use_prefetched(self, claims: Sequence[Claim]) -> bool:
        """Give new claims their rows, if all of those have been prefetched and are fresh. It never blocks."""
        # A row that is read a second time, after a rollback, must not come from before the attempt's own checkpoint.
        if claims[0].read_at:
            return False
        now = self._database.clock.monotonic()
        for prefetch in (*self._returned_by_claims, self._latest):
            if claims[0] in prefetch.rows and now - prefetch.read_at <= FRESH_FOR:
                break
        else:
            return False
        for claim in claims:
            if (row := prefetch.take(claim)) is None:
                return False
            claim.row, claim.read_at = row, prefetch.read_at
            self.recent_objects.kept.append(row)
            self._expected.pop(claim, None)
        prefetch.used, prefetch.last_used_at = prefetch.used + 1, now
        return True

    def load(self, claims: Sequence[Claim], hold: Hold) -> dict[Claim, Exception]:
        """Give the claims their rows. Returns those that cannot be read, such as one with a bad enum value.

        They are read in a plain session, so that no listener of the application's runs on coordination's connection.
        """
        if claims[0] in self._expected:
            self._load_with_next(claims[0])
            if claims[0].row is not None:
                return {}
        for claim in claims:
            self.forget(claim)
        return self._load_alone(claims, hold)

    def fetch(self, session: Session, claims: Sequence[Claim]) -> None:
        """Give each claim its row, read through the session's own connection."""
        now = self._database.clock.monotonic()
        for claim, row in self._rows_of(self._by_ids, session, claims).items():
            claim.row, claim.read_at = row, now

    def _keep(self, rows: dict[Claim, Any], read_at: float, model: PlainModel, sent: Group) -> None:
        known = {"job_state": RUNNING, "job_finished_at": None, **{name: sent[name] for name in SENT_BY_CLAIM}}
        self._returned_by_claims = (*self._returned_by_claims[-1:], Prefetch(read_at, len(rows), model, rows, known))
        self._latest.size = max(len(rows), self._latest.size)

    def _load_with_next(self, claim: Claim) -> None:
        def need_not_wait() -> bool:
            return self._use_awaited(claim) or self.use_prefetched([claim]) or not self._is_reading

        with self._read_ended:
            self._waiting[claim] = None
            self._read_ended.wait_for(need_not_wait, LONGEST_WAIT)
            del self._waiting[claim]
            is_reader = claim.row is None and not self._is_reading
            self._is_reading |= is_reader
        if is_reader:
            try:
                self._prefetch(claim)
            finally:
                with self._read_ended:
                    self._is_reading = False
                    self._read_ended.notify_all()
        self.forget(claim)

    def _use_awaited(self, claim: Claim) -> bool:
        awaited, self._waiting[claim] = self._waiting[claim], None
        if awaited is None or self._database.clock.monotonic() - awaited[1] > FRESH_FOR:
            return False
        claim.row, claim.read_at = awaited
        return True

    def _prefetch(self, claim: Claim) -> None:
        """Read the rows of this attempt, of those that are waiting, and of the next to start."""
        clock, started = self._database.clock, {claim: None, **self._waiting.copy()}
        began, model = clock.monotonic(), plain_model(self._mapper)
        self._latest = prefetch = Prefetch(began, self._latest.next_size(began), model)
        waiting = [each for each, awaited in started.items() if awaited is None]
        ahead = [each for each in list(self._expected)[: prefetch.size + len(started)] if each not in started]
        claims = [*waiting, *ahead[: max(prefetch.size - 1, 0)]][:MOST_ROWS]

        def read(transaction: Transaction) -> dict[Claim, Any]:
            if model:
                query, ids = _columns_only(self._narrow_by_ids, model), [each.id for each in claims]
                return self._by_claim(claims, model, transaction.execute(query, {"dp_ids": ids}))
            with Session(transaction.connection) as session:
                return self._rows_of(self._narrow_by_ids, session, claims)

        if prefetch.size > 1 or len(waiting) > 1:
            with suppress(Exception):  # Each attempt's own load then shows which row is at fault.
                rows, ended = self._database.read(read), clock.monotonic()
                # After a read that took longer than rows stay fresh, another would serve those who wait no better.
                read_at = ended if ended - began > FRESH_FOR else began
                with self._read_ended:
                    awaited = self._waiting.keys() & waiting & rows.keys()
                    prefetch.rows, prefetch.ready_at = rows, ended
                    claim.row, claim.read_at = prefetch.take(claim), began
                    for each in awaited:
                        self._waiting[each] = prefetch.take(each), read_at

    def _load_alone(self, claims: Sequence[Claim], hold: Hold) -> dict[Claim, Exception]:
        def read(transaction: Transaction) -> None:
            with Session(transaction.connection) as session:
                self.fetch(session, claims)
                hold(list(session.identity_map.values()))

        try:
            self._database.read(read)
        except Exception as error:
            if not _is_rows_fault(error):
                raise
            if len(claims) == 1:
                return {claims[0]: error}
            unreadable = {claim: bad for each in claims for claim, bad in self._load_alone([each], hold).items()}
            # Together again, since rows that share a parent must share its object too.
            return unreadable | self._load_alone([each for each in claims if each not in unreadable], hold)
        return {claim: LookupError("the row was deleted after it was claimed") for claim in claims if claim.row is None}

    def _by_claim(self, claims: Sequence[Claim], model: PlainModel, found: Result[Any]) -> dict[Claim, Any]:
        """Each claim's values of the model's columns, or None if its row was not found."""
        (id,) = model.positions_of([self._table.id])
        rows = {row[id]: row for row in _all_values(found)}
        return {claim: rows.get(claim.id) for claim in claims}

    def _rows_of(self, query: Query, session: Session, claims: Sequence[Claim]) -> dict[Claim, Any]:
        """Each claim's row, or None if the query does not find it."""
        if not claims:
            return {}
        id_of = attrgetter(self._id_key)
        found = session.scalars(query, {"dp_ids": [claim.id for claim in claims]})
        rows = {id_of(row): row for row in found.unique(id).all()}
        return {claim: rows.get(claim.id) for claim in claims}


def _is_rows_fault(error: Exception) -> bool:
    return isinstance(error, DataError) or not isinstance(error, DBAPIError)


@functools.lru_cache
def _returning(mark: Update, model: PlainModel) -> Executable:
    return mark.returning(*model.columns)


@functools.lru_cache
def _claim_columns_among(table: QueueTable, model: PlainModel) -> tuple[Pick, Pick]:
    """What picks out of a row of the model's columns the `claim_columns`, and what picks its due time and id."""
    positions = model.positions_of(table.claim_columns)
    return itemgetter(*positions), itemgetter(*BY_DUE_TIME_AND_ID(positions))


def _all_values(result: Result[Any]) -> list[tuple[Any, ...]]:
    """Each row as a tuple. It fetches a few at a time, since many `Row`s at once would start the garbage collector."""
    return [row[:] for rows in result.partitions(100) for row in rows]


@functools.lru_cache
def _columns_only(query: Query, model: PlainModel) -> Query:
    return query.with_only_columns(*model.columns)


def _is_narrow(mapper: Mapper[Any], dialect: Dialect) -> list[ColumnElement[bool]]:
    """The condition that a row's columns of unlimited size are small, if it has any besides our own."""
    loaded = (each.columns[0] for each in mapper.column_attrs if not each.deferred and each.key != "job_error")
    sizes = [func.coalesce(dialect.byte_length(each), 0) for each in loaded if _may_be_large(each)]
    return [functools.reduce(operator.add, sizes) <= WIDEST_ROW] if sizes else []


def _may_be_large(column: ColumnElement[Any]) -> bool:
    stored = getattr(column.type, "impl", column.type)
    if isinstance(stored, String):
        return stored.length is None or stored.length > 1000
    return isinstance(column, Column) and not isinstance(stored, _SMALL_TYPES)
