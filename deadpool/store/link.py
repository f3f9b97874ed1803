"""A connection, as the store's statements use it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Connection,
    CursorResult,
    Row,
    Select,
    Table,
    Update,
    bindparam,
    cast,
    func,
    insert,
    select,
)
from sqlalchemy.sql import Executable

from deadpool.model.columns import DatabaseNow
from deadpool.model.errors import SetupError
from deadpool.store.clock import Clock
from deadpool.store.dialects import Dialect

_NOW = select(DatabaseNow())

if TYPE_CHECKING:  # SQLAlchemy 2.0 cannot evaluate these.
    Query = Select[*tuple[Any, ...]]
    Record = Row[*tuple[Any, ...]]
else:
    Query, Record = Select, Row


@dataclass(slots=True)
class Link:
    """A connection in use, with what statements need to know about the database."""

    connection: Connection
    dialect: Dialect
    clock: Clock

    def execute(self, statement: Executable, parameters: Any = None) -> "CursorResult[*tuple[Any, ...]]":
        """Run a statement. An UPDATE of the rows in `dp_keys` raises if it has matched more rows than those."""
        result = self.connection.execute(statement, parameters)
        named = parameters.get("dp_keys") if isinstance(parameters, dict) else None
        if named is not None and isinstance(statement, Update) and result.rowcount > len(named):
            raise shared_key(statement.table.description, named)
        return result

    def insert_many(self, table: Table, rows: list[dict[str, Any]]) -> None:
        """Insert rows that all name the same columns, with one statement."""
        if not self.dialect.arrays or len(rows) == 1:
            self.execute(insert(table), rows)
            return
        values: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
        # A column that is the same in every row is sent once. One list must remain, to give the number of rows.
        same = [name for name, each in values.items() if each.count(each[0]) == len(rows)][: len(values) - 1]
        values |= {name: rows[0][name] for name in same}
        statement = _insert_arrays(table, tuple(values), tuple(same))
        self.execute(statement, {f"dp_{name}": value for name, value in values.items()})

    def read_clock(self) -> datetime:
        return self.clock.read(self.database_time)

    def database_time(self) -> datetime:
        return self.execute(_NOW).scalar_one()  # type: ignore[no-any-return]


def shared_key(table: str, keys: Sequence[object]) -> SetupError:
    which = f"the id {keys[0]!r}" if len(keys) == 1 else "an id"
    return SetupError(f"several rows of {table} have {which}, so none was changed; give each row an id of its own")


@functools.lru_cache
def _insert_arrays(table: Table, columns: tuple[str, ...], same: tuple[str, ...]) -> Executable:
    def source(name: str) -> ColumnElement[Any]:
        if name in same:
            return cast(bindparam(f"dp_{name}", type_=table.c[name].type), table.c[name].type)
        return func.unnest(bindparam(f"dp_{name}", type_=ARRAY(table.c[name].type)))

    return insert(table).from_select(columns, select(*map(source, columns)))
