"""Checks that the application's tables have what intents need. Changing them is for its own migrations."""

from collections.abc import Iterable

from sqlalchemy import inspect
from sqlalchemy.engine import Inspector

from deadpool.model.errors import SetupError
from deadpool.model.intent import job_columns, job_indexes
from deadpool.model.spec import Spec
from deadpool.store.database import reads
from deadpool.store.link import Link
from deadpool.store.queue import Queue, queue_of


@reads
def check_intents(link: Link, specs: Iterable[Spec]) -> list[str]:
    """Raise if an intent table lacks our columns. Missing indexes only cost speed, and are returned as warnings."""
    inspector = inspect(link.connection)
    warnings = []
    for spec in specs:
        if spec.model:
            queue = queue_of(spec, link.dialect)
            schema = link.connection.schema_for_object(queue.table)
            _check_columns(inspector, spec, queue, schema)
            present = [tuple(index["column_names"]) for index in inspector.get_indexes(queue.table.name, schema)]
            warnings += [
                f"{spec.name}: table {queue.table.fullname} has no index on ({', '.join(index.columns)}), so claims "
                "will slow down as it grows; add it with `alembic revision --autogenerate`"
                for index in job_indexes(queue.table.name, None if queue.tenant is None else queue.tenant.name)
                if index.columns not in present
            ]
    return warnings


def _check_columns(inspector: Inspector, spec: Spec, queue: Queue, schema: str | None) -> None:
    name = queue.table.name
    if not inspector.has_table(name, schema):
        raise SetupError(
            f"{spec.name} works on the table {name}, which does not exist; run your migrations or create_all()"
        )
    present = {column["name"]: column["default"] for column in inspector.get_columns(name, schema)}
    if missing := [column.name for column in job_columns() if column.name not in present]:
        raise SetupError(
            f"{spec.name} works on the table {name}, which lacks {', '.join(missing)}; add them in an Alembic "
            f'migration with deadpool.alembic.adopt(op, "{name}", existing="done")'
        )
    # Only SQLite accepts a default that calls a function which it does not have.
    if queue.dialect.one_writer and "_timestamp(" in (default := present["job_due_at"] or ""):
        raise SetupError(
            f"the default of {name}.job_due_at is {default}, which is another database's SQL; "
            "in its migration, write server_default=deadpool.alembic.database_now()"
        )
