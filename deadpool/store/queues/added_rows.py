"""Inserts the rows that attempts have added, given as plain values."""

import functools
import itertools
from collections.abc import Sequence
from operator import attrgetter

from sqlalchemy import Insert, Table, insert, literal_column
from sqlalchemy.schema import sort_tables

from deadpool.grouping import grouped
from deadpool.model.claim import Outcome, RowValues
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.changes import Assignments


def of(outcomes: Sequence[Outcome]) -> list[RowValues]:
    return [row for each in outcomes if each.changes for row in each.changes.added]


def split(outcomes: Sequence[Outcome], own: Table) -> tuple[list[RowValues], list[RowValues]]:
    """The added rows that go before the UPDATE of the jobs' own rows, and those that go after it.

    An edit may refer to a row of a parent table. Any other row may depend on the edit, by a constraint or a trigger.
    """
    rows = of(outcomes)
    if not rows or not any(each.changes and each.changes.own for each in outcomes):
        return rows, []
    is_parent = grouped(rows, lambda row: row.columns.table in _ancestors(own))
    return is_parent.get(True, []), is_parent.get(False, [])


def write(transaction: Transaction, rows: Sequence[RowValues]) -> None:
    """Parents go first, and each table's rows in their order."""
    by_table, can_return = grouped(rows, attrgetter("columns.table")), transaction.connection.dialect.insert_returning
    for table in _parents_first(tuple(by_table)):
        for columns, alike in itertools.groupby(by_table[table], attrgetter("columns")):
            parameters = [dict(zip(columns.parameters, each.values, strict=True)) for each in alike]
            transaction.execute(_insert(columns, can_return and len(parameters) > 1), parameters).close()


def topics(outcomes: Sequence[Outcome]) -> set[int]:
    """The topics of the intents that these outcomes add."""
    return {row.columns.topic for row in of(outcomes)} - {None}


@functools.lru_cache
def _ancestors(table: Table) -> set[Table]:
    found: set[Table] = set()
    newest = {table}
    while newest := {key.referred_table for each in newest for key in each.foreign_key_constraints} - found - {table}:
        found |= newest
    return found


@functools.lru_cache
def _parents_first(tables: tuple[Table, ...]) -> Sequence[Table]:
    return sort_tables(tables) if tables[1:] else tables


@functools.lru_cache
def _insert(columns: Assignments, is_for_many: bool) -> Insert:
    statement = insert(columns.table).values(columns.values).inline()
    # Only with RETURNING does SQLAlchemy make one statement of many rows.
    return statement.returning(literal_column("1")) if is_for_many and columns.table.implicit_returning else statement
