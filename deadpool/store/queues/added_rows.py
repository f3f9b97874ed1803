"""Inserts the rows that attempts have added, given as plain values."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from sqlalchemy import Insert, Table, insert, literal_column
from sqlalchemy.exc import NoReferenceError
from sqlalchemy.schema import sort_tables

from deadpool.grouping import grouped
from deadpool.model.claim import Outcome, RowValues
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.changes import Assignments


def of(outcomes: Sequence[Outcome]) -> list[RowValues]:
    return [row for each in outcomes if each.changes for row in each.changes.added]


def split(outcomes: Sequence[Outcome]) -> tuple[list[RowValues], list[RowValues]]:
    """The added rows that go before the UPDATE of the jobs' own rows, and those that go after it."""
    rows = of(outcomes)
    edits = (each.changes.own for each in outcomes if each.changes and each.changes.own)
    if not rows or (edit := next(edits, None)) is None:
        return rows, []
    goes_first = grouped(rows, lambda row: _goes_before(row.columns, edit.columns))
    return goes_first.get(True, []), goes_first.get(False, [])


def write(transaction: Transaction, rows: Sequence[RowValues]) -> None:
    """Parents go first, and each table's rows in their order."""
    if not rows:
        return
    by_table, can_return = grouped(rows, attrgetter("columns.table")), transaction.connection.dialect.insert_returning
    for table in _parents_first(tuple(by_table)):
        for columns, alike in itertools.groupby(by_table[table], attrgetter("columns")):
            parameters = [dict(zip(columns.parameters, each.values, strict=True)) for each in alike]
            transaction.execute(_insert(columns, can_return and len(parameters) > 1), parameters).close()


def topics(outcomes: Sequence[Outcome]) -> set[int]:
    """The topics of the intents that these outcomes add."""
    return {row.columns.topic for row in of(outcomes)} - {None}


@functools.lru_cache
def _goes_before(added: Assignments, edited: Assignments) -> bool:
    """An edit may refer to a parent, and a child may depend on the edit. Other models go by name, as in a flush."""
    if added.table in _ancestors(edited.table):
        return True
    return edited.table not in _ancestors(added.table) and added.model_name < edited.model_name


def _ancestors(table: Table) -> set[Table]:
    found, unvisited = {table}, [table]
    while unvisited:
        for key in unvisited.pop().foreign_keys:
            with suppress(NoReferenceError):  # The worker need not have imported every model.
                unvisited += {key.column.table} - found
                found.add(key.column.table)
    return found - {table}


@functools.lru_cache
def _parents_first(tables: tuple[Table, ...]) -> Sequence[Table]:
    return sort_tables(tables) if tables[1:] else tables


@functools.lru_cache
def _insert(columns: Assignments, is_for_many: bool) -> Insert:
    statement = insert(columns.table).values(columns.values).inline()
    # Only with RETURNING does SQLAlchemy make one statement of many rows.
    return statement.returning(literal_column("1")) if is_for_many and columns.table.implicit_returning else statement
