"""Finding one job's rows, and one of them by the id that somebody gave."""

import uuid
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Uuid, literal

from deadpool.model.errors import NotFound
from deadpool.model.spec import Spec
from deadpool.store.link import Link, Query, Record
from deadpool.store.queue import queue_of
from deadpool.store.tables import ledger


def scope_of(spec: Spec) -> list[ColumnElement[bool]]:
    """What narrows a queue's rows to this job's."""
    return [] if spec.model else [ledger.c.job == spec.name]


def find(link: Link, spec: Spec, rows: Query, id: object) -> Record:
    """The job's row with this id, which may be as it was typed on a command line."""
    column = queue_of(spec, link.dialect).key
    key = _as_key(column, id)
    if key is not None and (row := link.execute(rows.where(column == key, *scope_of(spec))).first()):
        return row
    raise NotFound(f"{spec.name} has no row with the id {id!r}")


def _as_key(column: ColumnElement[Any], id: object) -> Any:
    """None if no row could have this id."""
    stored = getattr(column.type, "impl_instance", column.type)
    try:
        if isinstance(stored, Uuid):
            parsed = uuid.UUID(str(id).strip())
            return parsed if stored.as_uuid else str(parsed)
        if stored.python_type is int:
            return literal(number, BigInteger) if abs(number := int(str(id))) < 2**63 else None
    except ValueError:
        return None
    return str(id) if stored is column.type and stored.python_type is str else id
