"""Updates rows that each have values of their own in a few statements, since each statement costs a round trip."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

from sqlalchemy import BindParameter, Column, ColumnElement, Update, bindparam, case
from sqlalchemy import Dialect as DriverDialect
from sqlalchemy.sql.visitors import replacement_traverse
from sqlalchemy.types import TypeEngine

from deadpool.grouping import grouped, in_slices
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects import Dialect

Group = Mapping[str, Any]
"""An UPDATE's parameters: `dp_ids`, those of its condition, and the columns that it sets."""
FEW_GROUPS = 3
LARGE_GROUP = 64
"""A group of this many rows is worth a statement of its own."""
ROWS_IN_A_STATEMENT = 128
_SAME_IF_EQUAL = frozenset({bool, int, str, bytes})


def exactly(value: object) -> Hashable:
    """What is equal only for values that are stored alike. Equal times, for one, may differ in their zone."""
    return (type(value), value) if type(value) in _SAME_IF_EQUAL else id(value)


def parameter_for(column: Column[Any]) -> str:
    """The name under which an UPDATE binds one of the application's columns, whose own name may be any text."""
    return f"dp_set_{column.table.c.keys().index(column.key)}"


def update_groups(transaction: Transaction, update: Update, id: Column[Any], groups: Sequence[Group]) -> int:
    """Run the UPDATE for each group, and return how many rows it matched in all."""
    alone = [group for group in groups if len(groups) <= FEW_GROUPS or len(group["dp_ids"]) >= LARGE_GROUP]
    matched = sum(transaction.execute(update, group).rowcount for group in alone)
    small = [group for group in groups if len(group["dp_ids"]) < LARGE_GROUP] if len(alone) < len(groups) else []
    for with_same_columns in grouped(small, frozenset).values():
        rows = [(each, group) for group in with_same_columns for each in group["dp_ids"]]
        for some in in_slices(rows, ROWS_IN_A_STATEMENT):
            matched += _update_together(transaction, update, id, some)
    return matched


def _update_together(transaction: Transaction, update: Update, id: Column[Any], rows: list[tuple[Any, Group]]) -> int:
    first = rows[0][1]
    differing = tuple(name for name in first if name != "dp_ids" and _differ([each[name] for _, each in rows]))
    parameters = {name: value for name, value in first.items() if name not in differing}
    parameters["dp_ids"] = [each for each, _ in rows]
    # Padded to a power of two with the last row, so that few statements are ever compiled.
    size = 1 << (len(rows) - 1).bit_length() if differing else 0
    for position in range(size):
        parameters[f"dp_id_{position}"], group = rows[min(position, len(rows) - 1)]
        parameters.update({f"dp_{name}_{position}": group[name] for name in differing})
    statement = _with_values_by_id(update, id, differing, size, transaction.dialect, transaction.connection.dialect)
    return transaction.execute(statement, parameters).rowcount


def _differ(values: list[Any]) -> bool:
    first = values[0]
    return any(each is not first and exactly(each) != exactly(first) for each in values)


@functools.lru_cache
def _with_values_by_id(
    update: Update, id: Column[Any], names: tuple[str, ...], size: int, dialect: Dialect, driver: DriverDialect
) -> Update:
    """The UPDATE, with a CASE on the row's id in place of each of these parameters."""
    is_row, c = [id == bindparam(f"dp_id_{position}", type_=id.type) for position in range(size)], id.table.c
    columns = {parameter_for(column): column for column in c}

    def by_id(name: str, type_: TypeEngine[Any]) -> ColumnElement[Any]:
        values = [(is_row[each], bindparam(f"dp_{name}_{each}", type_=type_)) for each in range(size)]
        # The ELSE is never reached, but says what type the values are, such as an enum.
        return case(*values, else_=columns.get(name) if dialect.takes_for_text(type_, driver) else None)

    def replace(element: Any, **_: Any) -> ColumnElement[Any] | None:
        if not isinstance(element, BindParameter):
            return None
        return by_id(element.key, element.type) if element.key in names else element

    with_values = update.values({name: by_id(name, c[name].type) for name in names if name in c})
    return cast(Update, replacement_traverse(with_values, {}, replace))
