"""Checks that the application's tables have what intents need. Changing them is for its own migrations."""

from collections.abc import Iterable
from operator import attrgetter

from sqlalchemy import inspect, select
from sqlalchemy.engine import Inspector

from deadpool.model.errors import SetupError
from deadpool.model.intent import DONE, PENDING, indexes_of, job_columns, stage_column, stream_columns
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.intents import IntentQueue
from deadpool.store.queues.table import count_up_to, in_state

LONG_BACKLOG = 20_000
BYPASS = "give the worker's role BYPASSRLS, or a policy of its own with USING (true)"


def check(transaction: Transaction, queue: IntentQueue) -> list[str]:
    """Raise if the table lacks our columns, return warnings, and tell the queue of its indexes and triggers."""
    inspector, table = inspect(transaction.connection), queue.table
    schema, id = transaction.connection.schema_for_object(table.table), table.id.name
    _check_columns(inspector, queue, schema)
    primary = inspector.get_pk_constraint(table.name, schema)["constrained_columns"]
    queue.ids_are_unique = primary == [id]
    queue.loader.may_use_returning = transaction.dialect.returns_updated_rows(transaction.connection, table.table)
    named = {tuple(each["column_names"]): each["name"] for each in inspector.get_indexes(table.name, schema)}
    present, wanted = [tuple(primary), *named], indexes_of(queue.mapper, attrgetter("name"))
    for_deadline = (*wanted[0].columns, "job_scheduled_for")
    queue.has_deadline_index = for_deadline in present
    if queue.streams:
        queue.streams.index = named.get(wanted[-1].columns)
    if queue.tenant_column is not None:
        finished = wanted[1].columns
        queue.lists_tenants_by_index = (*finished[:-1], queue.tenant_column.name, finished[-1]) in present
    warnings = [
        f"has no index on ({', '.join(index.columns)}), so claims will slow down as it grows; "
        "add it with `alembic revision --autogenerate`"
        for index in wanted
        if index.columns not in present
    ]
    if not any(columns[:1] == (id,) for columns in present):
        warnings.append(f"has no index that starts with {id}, so every write will slow down as it grows; add one")
    if queue.spec.deadline and not queue.has_deadline_index and _has_slow_backlog(transaction, queue):
        warnings.append(
            f"has {LONG_BACKLOG:,} or more pending rows, so checking the deadline is slow; "
            f"add an index on ({', '.join(for_deadline)}) to its model"
        )
    may_hide, _ = transaction.dialect.row_security(transaction.connection, table.table)
    if may_hide:
        warnings.append(f"has row-level security, and rows that it hides from the worker will never run; {BYPASS}")
    return [f"{queue.spec.name}: table {table.table.fullname} {warning}" for warning in warnings]


def wholly_hidden(transaction: Transaction, queues: Iterable[IntentQueue]) -> list[str]:
    problems = []
    for queue in queues:
        table = queue.table.table
        may_hide, has_rows = transaction.dialect.row_security(transaction.connection, table)
        if may_hide and has_rows and not transaction.execute(select(table.c.job_state).limit(1)).first():
            hidden = f"row-level security hides every row of {table.fullname} from the worker"
            problems.append(f"{queue.spec.name}: {hidden}; {BYPASS}")
    return problems


def _has_slow_backlog(transaction: Transaction, queue: IntentQueue) -> bool:
    if not transaction.dialect.has_slow_lookups:
        return False
    pending = select(queue.table.id).where(in_state(queue.table.c, PENDING), *queue.table.in_stage)
    return bool(transaction.execute(select(count_up_to(pending, LONG_BACKLOG))).scalar() == LONG_BACKLOG)


def _check_columns(inspector: Inspector, queue: IntentQueue, schema: str | None) -> None:
    job, name = queue.spec.name, queue.table.name
    if not inspector.has_table(name, schema):
        raise SetupError(f"{job} works on the table {name}, which does not exist; run your migrations or create_all()")
    defaults = {column["name"]: column["default"] for column in inspector.get_columns(name, schema)}
    if missing := [column.name for column in job_columns() if column.name not in defaults]:
        raise SetupError(
            f"{job} works on the table {name}, which lacks {', '.join(missing)}; add them in an Alembic "
            f"migration with {_advice_on_adopting(queue)}"
        )
    if queue.table.dialect.is_foreign_default(default := defaults["job_due_at"] or ""):
        raise SetupError(
            f"the default of {name}.job_due_at is {default}, which is another database's SQL; "
            "in its migration, write server_default=deadpool.alembic.database_now()"
        )


def _advice_on_adopting(queue: IntentQueue) -> str:
    """Old rows are usually history. But a recurring row that is adopted as done would never run again."""
    existing, effect = (PENDING, "starts the schedules of") if queue.spec.recurrence else (DONE, "will never run")
    arguments: dict[str, object] = {"existing": existing}
    if queue.tenant_column is not None:
        arguments["tenant"] = str(queue.tenant_column.name)
    if stream := [str(each.name) for each in stream_columns(queue.mapper) if each is not queue.table.id]:
        arguments["stream"] = tuple(stream) if len(stream) > 1 else stream[0]
    if (stage := stage_column(queue.mapper)) is not None:
        arguments["stage"] = str(stage.name)
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items()).replace("'", '"')
    return f'deadpool.alembic.adopt(op, "{queue.table.name}", {listed}), which {effect} the rows that it has now'
