"""For applications whose migrations are Alembic's."""

from contextlib import nullcontext
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Column, ColumnElement, inspect

from deadpool.model.column_types import DatabaseNow
from deadpool.model.intent import DONE, PENDING, job_columns, job_indexes
from deadpool.store import TABLE_NAMES, rows_set_aside

__all__ = ["adopt", "database_now", "include_name", "render_item"]


def include_name(name: str | None, type_: str, parent_names: object = None) -> bool:
    """Pass as `context.configure(include_name=...)`, so that autogenerate does not drop Deadpool's own tables."""
    return not (type_ == "table" and name in TABLE_NAMES)


def render_item(type_: str, item: object, autogen_context: Any) -> str | Literal[False]:
    """Pass as `context.configure(render_item=...)`, so that a generated migration runs on every kind of database.

    Alembic itself would write the default of `job_due_at` in the SQL of the one that it was generated on.
    """
    if type_ != "server_default" or not isinstance(getattr(item, "arg", None), DatabaseNow):
        return False
    autogen_context.imports.add("import deadpool.alembic")
    return "deadpool.alembic.database_now()"


def database_now() -> ColumnElement[datetime]:
    """The default of `job_due_at`, for migrations: the database's clock, in UTC and with microseconds."""
    return DatabaseNow()


def adopt(
    op: Any,
    table: str,
    *,
    existing: Literal["done", "pending"],
    tenant: str | None = None,
    schema: str | None = None,
    stream: str | tuple[str, str] | None = None,
    stage: str | None = None,
) -> None:
    """Add the `Intent` columns and indexes to a table that has rows already.

    `existing` says whether those rows are history ("done") or work ("pending"). `tenant`, `stream` and `stage`
    name the columns behind the model's `__tenant__`, `__stream__` and `__stage__`.
    """
    if existing not in (DONE, PENDING):
        raise ValueError(f'existing is {existing!r}; use "done" to keep the rows as history, or "pending" to run them')
    context, (state, *others) = op.get_context(), job_columns()
    on_sqlite = context.dialect.name == "sqlite"
    if on_sqlite and context.as_sql:
        raise ValueError("on SQLite, adopt must read the table, so run this migration without --sql")
    with rows_set_aside(op.get_bind(), table, schema, existing) if on_sqlite else nullcontext():
        if on_sqlite:
            op.add_column(table, state, schema=schema)
        else:
            # The rows get their state from the first default, so none is rewritten and history is never pending.
            first = Column(state.name, state.type, nullable=False, server_default=existing)
            op.add_column(table, first, schema=schema)
            known = {"existing_type": state.type, "existing_nullable": False}
            op.alter_column(table, state.name, server_default=PENDING, schema=schema, **known)
        for column in others:
            op.add_column(table, column, schema=schema)
        for index in job_indexes(table, tenant, _with_primary_key(op, table, schema, stream), stage):
            op.create_index(index.name, table, list(index.columns), schema=schema, **index.options())


def _with_primary_key(op: Any, table: str, schema: str | None, stream: str | tuple[str, str] | None) -> tuple[str, ...]:
    if stream is None:
        return ()
    # A migration that only prints its SQL cannot look.
    is_offline = op.get_context().as_sql
    key = ["id"] if is_offline else inspect(op.get_bind()).get_pk_constraint(table, schema)["constrained_columns"]
    return *([stream] if isinstance(stream, str) else stream), "id" if "id" in key else key[0]
