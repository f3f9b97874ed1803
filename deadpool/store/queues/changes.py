"""Reads a session's unflushed work as plain values, which any connection can write, and write again.

That is far quicker than a flush, and is done only where nobody could tell the difference. All of the application's
code that a flush would call, such as defaults and types, is called here, on the attempt's own thread.
"""

import enum
import functools
import json
import sys
from collections.abc import Callable, Collection, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, cast
from uuid import UUID

from sqlalchemy import JSON, Column, ColumnDefault, Dialect, Table, TypeDecorator, UniqueConstraint, bindparam
from sqlalchemy.orm import MANYTOONE, InstanceState, Mapper, Session
from sqlalchemy.orm.attributes import instance_dict, instance_state
from sqlalchemy.types import TypeEngine

from deadpool.model.claim import Changes, Claim, RowValues
from deadpool.model.intent import Intent, job_columns
from deadpool.store.db import unit_of_work
from deadpool.store.queues.grouped_updates import parameter_for
from deadpool.store.wakeups import topic_of

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta})
_OURS = frozenset(column.name for column in job_columns())


class NeedsFlush(Exception):
    """The work is more than plain values can stand for."""


class Assignments:
    """Some columns of one table, as a statement sets them. There is one for each set, so identity compares them."""

    def __init__(self, mapper: Mapper[Any], columns: Sequence["_Column"], in_sql: dict[Column[Any], Any]) -> None:
        self.table = cast(Table, mapper.local_table)
        self.model_name = f"{mapper.base_mapper.class_.__module__}.{mapper.base_mapper.class_.__name__}"
        self.parameters = [parameter_for(each.column) for each in columns]
        bound = zip(columns, self.parameters, strict=True)
        self.values = in_sql | {each.column: bindparam(name, type_=each.stored_type) for each, name in bound}
        self.topic = topic_of(self.table.name) if issubclass(mapper.class_, Intent) else None
        """Whose workers to wake when such a row is added."""


def read(session: Session, claims: Sequence[Claim], dialect: Dialect, *, may_add: bool) -> dict[Claim, Changes]:
    """Each claim's changes, with any added rows as the first's, or else `NeedsFlush`. It changes nothing."""
    modified, added, deleted = unit_of_work.unflushed(session)
    own = {
        claim: state for claim in claims if claim.row is not None and (state := instance_state(claim.row)) in modified
    }
    if deleted or len(own) < len(modified) or (added and not may_add):
        raise NeedsFlush
    try:
        edits = {claim: _model(state.mapper, dialect).edits(state, claim.row) for claim, state in own.items()}
        # One row may take a value that another gives up, and only a flush writes them in the order of their ids.
        if len(edits) > 1 and any(each and each[0].sets_unique_column for each in edits.values()):
            raise NeedsFlush
        new_rows = [_model(state.mapper, dialect).new_row(state) for state in added]
        # Defaults come last, so that a counter's is seldom called for a row that is then flushed after all.
        changes = {claim: Changes(each[0].with_defaults(each[1]), ()) for claim, each in edits.items() if each}
        if rows := [layout.with_defaults(values) for layout, values in new_rows]:
            changes[claims[0]] = Changes(changes[claims[0]].own if claims[0] in changes else None, rows)
    except Exception:  # If the application's code has raised it, the flush will again, in SQLAlchemy's words.
        raise NeedsFlush from None
    return changes


class _Column:
    """Turns a column's values into what `stored_type`, which is one of SQLAlchemy's own, can send."""

    def __init__(self, column: Column[Any], dialect: Dialect) -> None:
        self.column, self._dialect = column, dialect
        self._conversions: list[Callable[[Any, Dialect], Any]] = []
        type_: TypeEngine[Any] = column.type.dialect_impl(dialect)
        while isinstance(type_, TypeDecorator) and not _overrides(type_, "bind_processor", "bind_expression"):
            if _overrides(type_, "process_bind_param"):
                self._conversions.append(type_.process_bind_param)
            type_ = type_.impl_instance
        self.stored_type = type_ if self._conversions else column.type
        self._is_json = isinstance(type_, JSON)
        self._is_known = type(type_).__module__.startswith("sqlalchemy.") and not isinstance(type_, TypeDecorator)
        if self._is_json and unit_of_work.has_own_json_serializer(dialect):
            self._is_known = False

    def stored(self, value: Any) -> Any:
        if not self._is_known:
            raise NeedsFlush
        for convert in self._conversions:
            value = convert(value, self._dialect)
        if self._is_json:
            return json.loads(json.dumps(value))  # A copy, since the job may go on to change it.
        if type(value) not in _IMMUTABLE and not isinstance(value, enum.Enum):
            raise NeedsFlush
        return value


class _Layout(NamedTuple):
    """The columns that a job has given values, followed by those that get Python-side defaults."""

    assignments: Assignments
    defaults: list[tuple[_Column, Any]]
    sets_unique_column: bool

    def with_defaults(self, given: list[Any]) -> RowValues:
        for column, default in self.defaults:
            # With no context to give, a default that reads one raises.
            given.append(column.stored(default.arg(_NoContext()) if default.is_callable else default.arg))
        return RowValues(self.assignments, tuple(given))


class _NoContext:
    def __getattr__(self, name: str) -> None:
        raise NeedsFlush

    def __bool__(self) -> bool:
        raise NeedsFlush


class _Model:
    """What a flush would send for the rows of one mapped class."""

    def __init__(self, mapper: Mapper[Any], dialect: Dialect) -> None:
        self._mapper, table = mapper, mapper.persist_selectable
        self._is_simple = isinstance(table, Table) and mapper.version_id_col is None
        self._of_table = [_Column(each, dialect) for each in table.c if isinstance(each, Column)]
        by_column: dict[object, _Column] = {each.column: each for each in self._of_table}
        properties = (each for each in mapper.column_attrs if len(each.columns) == 1)
        self._columns = {each.key: by_column[each.columns[0]] for each in properties if each.columns[0] in by_column}
        # A flush may have to pass a change of these on to the rows that refer to them.
        referred_to = (each.local_columns for each in mapper.relationships if each.direction is not MANYTOONE)
        fixed = {*table.primary_key, *mapper.primary_key}.union(*referred_to)
        self._unique = _under_unique_indexes(table) if isinstance(table, Table) else set()
        self._editable = {
            key: each
            for key, each in self._columns.items()
            if each.column not in fixed and each.column.name not in _OURS
        }
        self._layouts: dict[tuple[bool, tuple[_Column, ...]], _Layout] = {}

    def edits(self, state: InstanceState[Any], row: object) -> tuple[_Layout, list[Any]] | None:
        """None if every attribute that was set has the value that it had."""
        events = self._mapper.dispatch
        if not self._is_simple or events.before_update or events.after_update:
            raise NeedsFlush
        now, columns, values = instance_dict(row), [], []
        for key, before in unit_of_work.values_before(state).items():
            column = self._editable[key]
            if column.column.type.compare_values(now[key], before) is not True:
                columns.append(column)
                values.append(column.stored(now[key]))
        return (self._layout(tuple(columns), is_new=False), values) if columns else None

    def new_row(self, state: InstanceState[Any]) -> tuple[_Layout, list[Any]]:
        mapper, given, columns, values = self._mapper, state.dict, [], []
        our_listeners = int(issubclass(mapper.class_, Intent))
        has_listeners = mapper.dispatch.before_insert or len(mapper.dispatch.after_insert) > our_listeners
        if not self._is_simple or mapper.inherits or has_listeners or _is_kept_by_job(state):
            raise NeedsFlush
        if not given.keys().isdisjoint(mapper.relationships.keys()):
            raise NeedsFlush
        for key, each in self._columns.items():
            column, value = each.column, given.get(key)
            if value is None and not (key in given and column.type.should_evaluate_none):
                has_default = column.default is not None or column.server_default is not None
                if has_default or column is column.table.autoincrement_column or column.type.should_evaluate_none:
                    continue
                if not column.nullable:  # Some servers refuse that only in an INSERT of one row.
                    raise NeedsFlush
            columns.append(each)
            values.append(each.stored(value))
        return self._layout(tuple(columns), is_new=True), values

    def _layout(self, given: tuple[_Column, ...], *, is_new: bool) -> _Layout:
        if (layout := self._layouts.get((is_new, given))) is None:
            in_python, in_sql = _defaults([each for each in self._of_table if each not in given], is_new=is_new)
            assignments = Assignments(self._mapper, [*given, *(each for each, _ in in_python)], in_sql)
            sets_unique_column = any(each.column in self._unique for each in given)
            layout = self._layouts[is_new, given] = _Layout(assignments, in_python, sets_unique_column)
        return layout


_model = functools.cache(_Model)


def _defaults(
    columns: Collection[_Column], *, is_new: bool
) -> tuple[list[tuple[_Column, Any]], dict[Column[Any], Any]]:
    """These columns' `default` or `onupdate`: those that Python works out, and those that are SQL."""
    in_python, in_sql = [], {}
    for each in columns:
        default = each.column.default if is_new else each.column.onupdate
        if default is None or (is_new and default.is_sequence):
            continue
        if not isinstance(default, ColumnDefault):
            raise NeedsFlush
        if not default.is_clause_element:
            in_python.append((each, default))
        elif "select" in str(default.arg).lower():  # It would not see the other rows of its statement.
            raise NeedsFlush
        else:
            in_sql[each.column] = default.arg
    return in_python, in_sql


def _under_unique_indexes(table: Table) -> set[Column[Any]]:
    """The columns whose change could break a unique index. A partial one's condition may be text, naming any column."""
    indexes = [each for each in table.indexes if each.unique]
    if any(name.endswith("_where") for each in indexes for name in each.dialect_kwargs):
        return set(table.c)
    constraints = [each for each in table.constraints if isinstance(each, UniqueConstraint)]
    return set[Column[Any]]().union(*(each.columns for each in indexes), *(each.columns for each in constraints))


def _is_kept_by_job(state: InstanceState[Any]) -> bool:
    """Whether anything but its session refers to a new object, and so might look for its id after the commit."""
    row, unshared = state.obj(), object()
    return sys.getrefcount(row) - sys.getrefcount(unshared) > unit_of_work.references_to_new_row(state)


def _overrides(type_: TypeDecorator[Any], *methods: str) -> bool:
    return any(getattr(type(type_), name) is not getattr(TypeDecorator, name) for name in methods)
