"""Lets a migration give a SQLite table columns that only an empty table can be given.

SQLite adds a column whose default reads the clock only to an empty table. Alembic's way round that is to build a new
table from what it can reflect, which loses triggers, collations, AUTOINCREMENT and some indexes and constraints, and
then to drop the old one, which deletes the rows that cascade from it. Here the table stays, and its rows step aside.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

from deadpool.model.errors import SetupError

_COPY = "temp.deadpool_adopted_rows"


@contextmanager
def rows_set_aside(connection: Connection, name: str, schema: str | None, state: str) -> Iterator[None]:
    """Empty the table while the block adds the `job_*` columns, and then put its rows back with this `job_state`.

    No trigger fires, no foreign key acts, and an error leaves the table as it was.
    """
    table = _Table(connection, name, schema or "main")
    with _foreign_keys_off(table), _savepoint(connection):
        columns, triggers = ", ".join(table.stored_columns()), table.triggers()
        for home, trigger, _ in triggers:
            connection.exec_driver_sql(f"DROP TRIGGER {home}.{table.quote(trigger)}")
        connection.exec_driver_sql(f"CREATE TABLE {_COPY} AS SELECT {columns} FROM {table}")
        connection.exec_driver_sql(f"DELETE FROM {table}")
        yield
        connection.exec_driver_sql(f"INSERT INTO {table} ({columns}, job_state) SELECT *, ? FROM {_COPY}", (state,))
        connection.exec_driver_sql(f"DROP TABLE {_COPY}")
        for home, _, sql in triggers:  # SQLite stores each with these very words, and without its schema.
            connection.exec_driver_sql(sql.replace("CREATE TRIGGER ", f"CREATE TRIGGER {home}.", 1))


class _Table:
    """What SQLite knows of one table. As text, it is the table's quoted name."""

    def __init__(self, connection: Connection, name: str, schema: str) -> None:
        self.connection, self.name, self._names = connection, name, {"table": name, "schema": schema}
        self.quote = connection.dialect.identifier_preparer.quote_identifier
        self.schema = self.quote(schema)

    def __str__(self) -> str:
        return f"{self.schema}.{self.quote(self.name)}"

    def stored_columns(self) -> list[str]:
        """The quoted names of the columns that are not generated, after the rowid if there is one."""
        has_rowid = not self._read("SELECT name FROM pragma_index_info(:table, :schema)")
        columns = self._read("SELECT name FROM pragma_table_info(:table, :schema)")
        return [*(["_rowid_"] if has_rowid else []), *(self.quote(name) for (name,) in columns)]

    def triggers(self) -> list[tuple[str, str, str]]:
        """The schema, name and SQL of each, oldest first, since the order of creation decides the order of firing."""
        ours = "type = 'trigger' AND tbl_name = :table COLLATE NOCASE"
        return [
            (home, name, sql)
            for home in (self.schema, "temp")
            for name, sql in self._read(f"SELECT name, sql FROM {home}.sqlite_master WHERE {ours} ORDER BY rowid")
        ]

    def referrers(self) -> list[str]:
        """The tables that have a row whose foreign key points at this one."""
        keys = self._read(
            f'SELECT each.name, key."from" FROM {self.schema}.sqlite_master each, '
            "pragma_foreign_key_list(each.name, :schema) key "
            "WHERE each.type = 'table' AND key.\"table\" = :table COLLATE NOCASE"
        )
        any_row = "SELECT 1 FROM {}.{} WHERE {} IS NOT NULL LIMIT 1".format
        return sorted({name for name, key in keys if self._read(any_row(self.schema, *map(self.quote, (name, key))))})

    def _read(self, sql: str) -> list[Any]:
        return list(self.connection.exec_driver_sql(sql, self._names))


@contextmanager
def _foreign_keys_off(table: _Table) -> Iterator[None]:
    """Inside a transaction SQLite ignores this setting, and then no row may depend on the table's."""
    execute = table.connection.exec_driver_sql
    were_on = execute("PRAGMA foreign_keys").scalar()
    execute("PRAGMA foreign_keys = OFF")
    try:
        if execute("PRAGMA foreign_keys").scalar() and (referrers := table.referrers()):
            raise SetupError(
                f"rows of {', '.join(referrers)} refer to {table.name}, and inside a transaction SQLite cannot suspend "
                "their foreign keys; in env.py, use an Engine that does not set PRAGMA foreign_keys"
            )
        yield
    finally:
        execute(f"PRAGMA foreign_keys = {were_on}")


@contextmanager
def _savepoint(connection: Connection) -> Iterator[None]:
    """Not SQLAlchemy's, which after an error is never released, and so would leave a transaction open."""
    connection.exec_driver_sql("SAVEPOINT deadpool_adoption")
    try:
        yield
    except BaseException:
        connection.exec_driver_sql("ROLLBACK TO deadpool_adoption")
        raise
    finally:
        connection.exec_driver_sql("RELEASE deadpool_adoption")
