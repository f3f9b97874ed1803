"""Checks that the application's tables have what intents need. Changing them is for its own migrations."""

from collections.abc import Iterable

from sqlalchemy import inspect, select
from sqlalchemy.engine import Inspector

from deadpool.model.errors import SetupError
from deadpool.model.intent import job_columns, job_indexes
from deadpool.model.spec import Spec
from deadpool.store.database import Database, reads
from deadpool.store.link import Link
from deadpool.store.queue import Queue, queue_of

BYPASS = "give the worker's role BYPASSRLS, or a policy of its own with USING (true)"


def check_intents(database: Database, specs: Iterable[Spec]) -> list[str]:
    """Raise if an intent table lacks our columns. What only costs speed, or may be meant, is returned as warnings."""
    return [warning for spec in specs if spec.model for warning in _check_table(database, database, spec)]


@reads
def hidden_rows(link: Link, specs: Iterable[Spec]) -> list[str]:
    """A sentence for each job whose table has rows, none of which the worker's role may see."""
    queues = {spec.name: queue_of(spec, link.dialect) for spec in specs if spec.model}
    return [
        f"{job}: row-level security hides every row of {queue.table.fullname} from the worker; {BYPASS}"
        for job, queue in queues.items()
        if all(link.dialect.row_security(link.connection, queue.table))
        and not link.execute(select(queue.c.job_state).limit(1)).first()
    ]


@reads
def _check_table(link: Link, database: Database, spec: Spec) -> list[str]:
    inspector, queue = inspect(link.connection), queue_of(spec, link.dialect)
    name, schema, key = queue.table.name, link.connection.schema_for_object(queue.table), queue.key.name
    _check_columns(inspector, spec, queue, schema)
    indexes = inspector.get_indexes(name, schema)
    primary = inspector.get_pk_constraint(name, schema)["constrained_columns"]
    if primary != [key]:
        database.unenforced_keys.add(queue.table)
    present = [tuple(primary), *(tuple(index["column_names"]) for index in indexes)]
    wanted = [
        index.columns for index in job_indexes(name, None if queue.tenant_column is None else queue.tenant_column.name)
    ]
    warnings = [
        f"has no index on ({', '.join(columns)}), so claims will slow down as it grows; "
        "add it with `alembic revision --autogenerate`"
        for columns in wanted
        if columns not in present
    ]
    if not any(columns[:1] == (key,) for columns in present):
        warnings.append(f"has no index that starts with {key}, so every write will slow down as it grows; add one")
    if link.dialect.row_security(link.connection, queue.table)[0]:
        warnings.append(f"has row-level security, and rows that it hides from the worker will never run; {BYPASS}")
    return [f"{spec.name}: table {queue.table.fullname} {warning}" for warning in warnings]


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
