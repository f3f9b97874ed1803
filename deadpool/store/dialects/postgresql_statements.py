"""PostgreSQL's quicker statements: arrays, the one-statement claim, lateral candidates and the tenant skip scan."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Integer,
    LargeBinary,
    Table,
    Text,
    TypeDecorator,
    Update,
    any_,
    bindparam,
    case,
    cast,
    exists,
    func,
    literal,
    literal_column,
    select,
    text,
    true,
)
from sqlalchemy import Dialect as DriverDialect
from sqlalchemy.dialects import postgresql
from sqlalchemy.engine import BindTyping
from sqlalchemy.sql import Executable
from sqlalchemy.types import TypeEngine

from deadpool.model.column_types import is_plain, may_ignore_case
from deadpool.model.intent import OTHER_STATES, PENDING
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.store.dialects.base import (
    MOST,
    ColumnNames,
    Dialect,
    Query,
    Record,
    first_after,
    on_conflict,
    skipping_locked,
)

BLOATED_AT = 10_000
"""With this many dead rows, each poll would read some 50 pages."""
_IS_IN_TIME = text("(SELECT clock_timestamp() < now() + interval '2 seconds')")
"""False for a claim that has waited for a locked table for most of the least `patience`, which is three seconds.

The worker may have cut that claim's connection. The statement would still commit, and nobody would run its rows.
"""
_on_conflict = functools.lru_cache(on_conflict)


def quoted(*names: str | None) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names if name)


class _IntegerList(TypeDecorator[list[int]]):
    """An array literal, which takes a tenth of the time that a driver needs to write a list."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: list[int] | None, dialect: object) -> str:
        return "{" + ",".join(map(str, value or ())) + "}"


class PostgresqlStatements(Dialect):
    """Only plain types go into arrays: there, a type that converts its values may not send what it sends alone."""

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        return column == any_(bindparam(parameter, type_=ARRAY(column.type)))

    def among_ids(self, id: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        if not is_plain(id.type):
            return super().among_ids(id, parameter)
        ids: ColumnElement[Any] = bindparam(parameter, type_=ARRAY(id.type))
        if isinstance(id.type, Integer):
            ids = cast(cast(bindparam(parameter, type_=_IntegerList), Text), ARRAY(BigInteger))
        # Shown a long list, the planner would scan a table that it believes to be small.
        return id == any_(cast(select(ids).scalar_subquery(), ids.type))

    def exactly(self, column: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        # Not for all text, since the planner takes the further condition to leave next to no rows.
        return [column, cast(column, Text).collate("C")] if may_ignore_case(column.type, "postgresql") else [column]

    def equal_in_index_order(self, column: ColumnElement[Any], value: ColumnElement[Any]) -> list[ColumnElement[bool]]:
        # Told that it is equal, the planner drops it from the order, and may walk the primary key instead.
        return [column >= value, column <= value]

    def byte_length(self, column: ColumnElement[Any]) -> ColumnElement[int]:
        return func.octet_length(column if isinstance(column.type, LargeBinary) else cast(column, Text), type_=Integer)

    def takes_for_text(self, type_: TypeEngine[Any], driver: DriverDialect) -> bool:
        return not (driver.bind_typing is BindTyping.RENDER_CASTS and type_.dialect_impl(driver).render_bind_cast)

    def seeking_pending(self, state: Column[str]) -> list[ColumnElement[bool]]:
        # The planner drops a condition that the index's own implies, and then cannot seek by the columns after it.
        return [state == any_(literal_column(f"ARRAY[(SELECT '{PENDING}')]"))]

    def writes_if_bloated(self, table: Table, schema_map: Mapping[Any, Any] | None) -> ColumnElement[Any]:
        id = func.to_regclass(literal(quoted((schema_map or {}).get(table.schema, table.schema), table.name), Text))
        writes = func.pg_stat_get_tuples_inserted(id) + func.pg_stat_get_tuples_updated(id)
        return case((func.pg_stat_get_dead_tuples(id) > BLOATED_AT, writes))

    def walks_keys_for_ties(self) -> bool:
        return True

    def pending_on_tenant_index(self, state: Column[str]) -> list[ColumnElement[bool]]:
        # With "pending" hidden in a subquery, the planner cannot use the due index. See OTHER_STATES.
        pending = select(literal_column(f"'{PENDING}'")).scalar_subquery()
        return [state == pending, state.op("NOT IN", is_comparison=True)(literal_column(OTHER_STATES))]

    def upsert(self, table: Table, *, replace: ColumnNames = (), add: ColumnNames = ()) -> Executable:
        return on_conflict(postgresql.insert(table), replace, add)

    def insert_many(self, connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
        if len(rows) == 1:
            super().insert_many(connection, table, rows)
        else:
            connection.execute(*_insert_of(table, rows))

    def upsert_many(
        self,
        connection: Connection,
        table: Table,
        rows: list[dict[str, Any]],
        *,
        replace: ColumnNames,
        add: ColumnNames,
    ) -> None:
        if len(rows) == 1:
            super().upsert_many(connection, table, rows, replace=replace, add=add)
        else:
            statement, arrays = _insert_of(table, rows)
            connection.execute(_on_conflict(statement, replace, add), arrays)

    def insert_with_ids(self, connection: Connection, table: Table, rows: list[dict[str, Any]]) -> list[int]:
        if len(rows) == 1:
            return super().insert_with_ids(connection, table, rows)
        statement, arrays = _insert_of(table, rows)
        return sorted(connection.execute(statement.returning(table.c.id), arrays).scalars())

    def claim_at_once(self, due: Query, mark: Update, id: Column[Any], runs_alone: str) -> Update | None:
        if not is_plain(id.type):
            return None
        needed = due.with_only_columns(id, id.table.c[runs_alone])
        # Not knowing the limit, the planner favours the plan that starts fastest, however stale its statistics.
        first = skipping_locked(needed.limit(select(MOST).scalar_subquery()), id)
        # The outer limit keeps the estimated cost below that at which the server would compile the query.
        rows = select(first.subquery()).limit(literal_column(str(MOST_AT_ONCE))).cte("dp_due")
        # As an array, the ids are read once. With IN, the planner may run the subquery again and take too many.
        ids = func.array(select(rows.c[0]).scalar_subquery())
        return mark.where(id == any_(ids), ~exists().where(rows.c[runs_alone] > literal_column("0")), _IS_IN_TIME)

    def candidates_of_many(
        self, due_of: Callable[[ColumnElement[Any]], Query], id: Column[Any], tenant: ColumnElement[Any]
    ) -> Query | None:
        if not is_plain(tenant.type) or may_ignore_case(tenant.type, "postgresql"):
            return None
        lists = cast(bindparam("dp_tenants"), ARRAY(tenant.type)), cast(bindparam("dp_shares"), ARRAY(Integer))
        shares = (
            func.unnest(*lists).table_valued("tenant", "share", with_ordinality="place").render_derived("dp_demands")
        )
        rows = skipping_locked(due_of(shares.c.tenant), id).limit(shares.c.share).correlate(shares).lateral()
        return select(rows, shares.c.place).select_from(shares.join(rows, true()))

    def next_tenants(
        self, connection: Connection, first_rows: Query, tenant: ColumnElement[Any], after: Any, most: int
    ) -> list[Record]:
        return list(connection.execute(_skip_scan(first_rows, tenant, after is None, most), {"dp_after": after}))


@functools.lru_cache
def _skip_scan(first_rows: Query, tenant: ColumnElement[Any], from_start: bool, most: int) -> Query:
    found = select(first_after(first_rows, tenant, from_start).subquery()).cte("dp_hops", recursive=True)
    following = first_rows.where(tenant > found.c[0]).correlate(found).lateral()
    return select(found.union_all(select(following).select_from(found.join(following, true())))).limit(most)


def _insert_of(table: Table, rows: list[dict[str, Any]]) -> tuple[postgresql.Insert, dict[str, Any]]:
    values: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    # A column that is the same in every row is sent once. One list must remain, to give the number of rows.
    same = [name for name, each in values.items() if each.count(each[0]) == len(rows)][: len(values) - 1]
    values |= {name: rows[0][name] for name in same}
    statement = _insert_arrays(table, tuple(values), tuple(same))
    return statement, {f"dp_{name}": value for name, value in values.items()}


@functools.lru_cache
def _insert_arrays(table: Table, columns: ColumnNames, same: ColumnNames) -> postgresql.Insert:
    def source(name: str) -> ColumnElement[Any]:
        if name in same:
            return cast(bindparam(f"dp_{name}", type_=table.c[name].type), table.c[name].type)
        return func.unnest(bindparam(f"dp_{name}", type_=ARRAY(table.c[name].type)))

    return postgresql.insert(table).from_select(columns, select(*map(source, columns)))
